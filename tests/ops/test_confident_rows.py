"""Rows whose label has a probability near 1, where 1 - p must not come from a subtraction."""

import pytest
import torch
from helpers import reference
from helpers.inputs import apply_layout
from helpers.shards import merge_shards

import torchext
from torchext._sharding.kernels import ShardParams

pytestmark = pytest.mark.each_instruction_set

# The label's logit exceeds the logsumexp of the others by these, so the last loss is about 1e-30.
MARGINS = [-3, 0, 0.5, 2, 5, 9, 13, 17, 24, 40, 55, 69]
RTOL = 1e-5


def make_rows(class_count, dtype=torch.float32, temperature=1.0, min_margin=-10):
    """The labels include the first and the last class."""
    margins = torch.tensor([x for x in MARGINS if x >= min_margin])
    labels = torch.linspace(0, class_count - 1, len(margins)).round().long()
    index, z = labels.unsqueeze(1), torch.randn(len(margins), class_count)
    label_logits = z.scatter(1, index, -torch.inf).logsumexp(1) + margins
    z = z.scatter(1, index, label_logits.unsqueeze(1))
    return (z * temperature).to(dtype).requires_grad_(), labels


def compute_expected_losses(z, labels):
    """log(1 + the sum of the other classes' odds against the label), which does not cancel."""
    index = labels.unsqueeze(1)
    log_odds = z.scatter(1, index, -torch.inf).logsumexp(1) - z.gather(1, index).squeeze(1)
    return log_odds.exp().log1p()


def assert_rows_close(actual, expected, rtol=RTOL):
    """Bound each row's L2 error by that row's own norm."""
    actual, expected = (x.detach().double().reshape(len(x), -1) for x in (actual, expected))
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors <= rtol).all(), errors


def assert_losses_and_gradients(function, x, labels, is_decomposed=False, **options):
    grad_output = torch.rand(len(x)) + 0.5
    if is_decomposed:
        losses, compute_vjp = torch.func.vjp(function, x)
        (gradient,) = compute_vjp(grad_output)
    else:
        losses = function(x)
        (gradient,) = torch.autograd.grad(losses, x, grad_output)
    leaf = x.detach().double().requires_grad_()
    expected = compute_expected_losses(reference.compute_logits(leaf, 1, **options), labels)
    assert_rows_close(losses, expected)
    rtol = RTOL if x.dtype == torch.float32 else 2**-8
    assert_rows_close(gradient, *torch.autograd.grad(expected, leaf, grad_output.double()), rtol)


LOSSES = {
    "cross_entropy": lambda *x, **options: torchext.cross_entropy(*x, reduction="none", **options),
    "with_statistics": lambda *x, **options: torchext.cross_entropy(
        *x, reduction="none", return_statistics=True, **options
    )[0],
    "with_softmax": lambda *x, **options: torchext.softmax_with_cross_entropy(
        *x, reduction="none", **options
    )[0],
    "log_prob": lambda *x, **options: -torchext.log_prob(*x, **options),
    "with_entropy": lambda *x, **options: -torchext.log_prob(*x, return_entropy=True, **options)[0],
}


@pytest.mark.parametrize(
    ("class_count", "dtype", "layout", "temperature"),
    [
        (2, torch.float32, "contiguous", 1.0),
        (37, torch.float32, "contiguous", 0.7),
        (37, torch.float32, "permuted", 1.0),
        (1000, torch.float32, "sliced", 1.0),
        (1000, torch.bfloat16, "contiguous", 2.0),
        (1000, torch.float32, "stepped", 1.0),
        (9001, torch.float32, "contiguous", 1.0),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", LOSSES)
def test_losses(device, name, class_count, dtype, layout, temperature):
    x, labels = make_rows(class_count, dtype, temperature)
    x = apply_layout(x.detach(), layout).requires_grad_()
    function = lambda x: LOSSES[name](x, labels, temperature=temperature)  # noqa: E731
    assert_losses_and_gradients(function, x, labels, temperature=temperature)


@pytest.mark.accuracy_only
@pytest.mark.parametrize("row_index", [6, 11])
@pytest.mark.parametrize("name", ["cross_entropy", "log_prob"])
def test_one_long_row(device, name, row_index):
    """Several threads or blocks share it."""
    x, labels = (t[row_index : row_index + 1] for t in make_rows(300_000))
    assert_losses_and_gradients(lambda x: LOSSES[name](x, labels), x, labels)


@pytest.mark.parametrize("name", ["cross_entropy", "with_softmax", "log_prob"])
def test_decompositions(device, name):
    x, labels = make_rows(37)
    assert_losses_and_gradients(lambda x: LOSSES[name](x, labels), x, labels, is_decomposed=True)


def test_inplace_backward(device):
    x, labels = make_rows(1000)
    assert_losses_and_gradients(
        lambda x: LOSSES["cross_entropy"](x.clone(), labels, inplace_backward=True), x, labels
    )


@pytest.mark.parametrize("chunk_size", [None, 5])
@pytest.mark.parametrize("variant", ["sum", "none", "log_prob"])
def test_linear(device, variant, chunk_size):
    """With the identity as the weight, the matmuls are exact."""
    (x, labels), weight = make_rows(100), torch.eye(100)
    if variant == "log_prob":
        losses = -torchext.linear_log_prob(x, weight, labels, chunk_size=chunk_size)
    else:
        losses = torchext.linear_cross_entropy(
            x, weight, labels, reduction=variant, chunk_size=chunk_size
        )
    expected = compute_expected_losses(x.double(), labels)
    if variant != "sum":
        assert_rows_close(losses, expected)
    assert_rows_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (losses, expected)))


@pytest.mark.parametrize("is_log_prob", [False, True])
def test_sharded_classes(device, is_log_prob):
    x, labels = make_rows(1000)
    params = ShardParams(index=labels.unsqueeze(1)) if is_log_prob else ShardParams(labels)
    kernels, merged = merge_shards(x, [600, 0, 1, 399], params)
    expected = compute_expected_losses(x.double(), labels) * (-1 if is_log_prob else 1)
    assert_rows_close(merged.values, expected)
    arguments = merged.saved_statistics, torch.ones_like(merged.values), None, (True, False, False)
    gradient = torch.cat([shard.compute_gradients(*arguments)[0] for shard in kernels], 1)
    assert_rows_close(gradient, *torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize("class_count", [2, 1000, 9001])
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.7}, {"top_k": 5}, {"top_k": 5, "log_prob_of": "raw"}],
    ids=str,
)
def test_sample(device, class_count, options):
    temperature = options.get("temperature", 1.0)
    x, labels = make_rows(class_count, temperature=temperature, min_margin=13)
    samples, log_probs = torchext.sample(x, return_log_prob=True, **options)
    assert torch.equal(samples, labels)
    z = x.double() / temperature
    if "log_prob_of" not in options:
        z = z.masked_fill(~reference.make_class_mask(x, **options), -torch.inf)
    expected = -compute_expected_losses(z, labels)
    assert_rows_close(log_probs, expected)
    assert_rows_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (log_probs, expected)))


@pytest.mark.parametrize("class_count", [2, 1000, 9001])
@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial(device, class_count, replacement):
    x, labels = make_rows(class_count, min_margin=13)
    weights = x.detach().softmax(1).requires_grad_()
    samples, log_probs = torchext.multinomial(weights, 1, replacement, return_log_prob=True)
    assert torch.equal(samples.flatten(), labels)
    expected = -compute_expected_losses(weights.double().log(), labels)
    assert_rows_close(log_probs, expected)
    # The label's gradient is far below the others', so each entry has its own bound.
    gradients = (torch.autograd.grad(y.sum(), weights)[0] for y in (log_probs, expected))
    torch.testing.assert_close(*gradients, rtol=RTOL, atol=0)


@pytest.mark.parametrize(("class_count", "k"), [(2, 1), (1000, 1), (1000, 20), (9001, 3)])
def test_top_log_probs(device, class_count, k):
    x, labels = make_rows(class_count, min_margin=0.5)
    expected = -compute_expected_losses(x.double(), labels)
    assert_rows_close(torchext.top_log_probs(x, k)[0][:, 0], expected)
    assert_losses_and_gradients(lambda x: -torchext.top_log_probs(x, 1)[0][:, 0], x, labels)
