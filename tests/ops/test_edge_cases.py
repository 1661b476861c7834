"""Inputs that have broken other kernels of this kind, each with its expected result."""

import math
from functools import partial
from math import inf, log, nan

import pytest
import torch
from helpers import reference
from helpers.assertions import assert_close, assert_matches_reference, assert_values_equal
from helpers.inputs import DTYPES, apply_layout, make_logits
from torch.autograd import forward_ad

import torchext
from torchext._torch_compat import is_transform_active

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]


@pytest.fixture(autouse=True, params=["kernel", "create_graph", "decomposition"])
def dispatch_path(request, monkeypatch):
    """Runs each test on the kernels, with create_graph=True, and as under torch.func."""
    if request.param == "create_graph":
        monkeypatch.setattr(torch.autograd, "grad", partial(torch.autograd.grad, create_graph=True))
    elif request.param == "decomposition":
        with forward_ad.dual_level():
            assert is_transform_active()
            yield
        return
    yield


def make_leaf(data, dtype=torch.float32):
    return torch.tensor(data, dtype=dtype, requires_grad=True)


def compute_gradient(result, x, grad_output=None):
    return torch.autograd.grad(result, x, grad_output, retain_graph=True)[0]


def test_float16_mean_does_not_overflow(device):
    x = torch.tensor([0.0, 10.0], dtype=torch.float16).repeat(8192, 1)
    loss = torchext.cross_entropy(x, torch.zeros(8192, dtype=torch.int64))
    assert loss.dtype == torch.float32
    assert_values_equal(loss, 10.0000454)


def test_float16_sum_of_exponentials(device):
    assert_values_equal(
        torchext.log_softmax(torch.zeros(70_000, dtype=torch.float16)).unique(), [-11.15625]
    )


def test_loss_scale_is_applied_before_rounding(device):
    x, labels = make_logits(4096, 50, dtype=torch.float16), torch.randint(50, (4096,))
    float64_input = x.detach().double().requires_grad_()
    scaled = compute_gradient(32768 * torchext.cross_entropy(x, labels), x)
    assert_close(
        scaled,
        compute_gradient(32768 * reference.cross_entropy(float64_input, labels), float64_input),
    )


def test_overflowed_grad_output_is_not_hidden(device):
    x = make_leaf([[1.0, 2.0]])
    assert (
        not compute_gradient(torchext.cross_entropy(x, torch.tensor([0])), x, torch.tensor(inf))
        .isfinite()
        .any()
    )


@pytest.mark.parametrize(
    ("dtype", "temperature"),
    [
        (torch.float16, 1e-4),
        (torch.float32, 1e-39),
        (torch.float32, 1e-300),
        (torch.float64, 5e-324),
    ],
)
def test_tiny_temperature(device, dtype, temperature):
    x = make_leaf([[11.0, 10.0]], dtype)
    y = torchext.softmax(x, temperature=temperature)
    assert_values_equal(y, [[1, 0]])
    assert_values_equal(compute_gradient(y, x, torch.tensor([[50.0, 7.0]], dtype=dtype)), [[0, 0]])
    loss = torchext.cross_entropy(x, torch.tensor([0]), temperature=temperature)
    assert_values_equal(loss, 0)
    assert_values_equal(compute_gradient(50 * loss, x), [[0, 0]])
    assert_values_equal(torchext.entropy(x, temperature=temperature), [0])


def test_huge_temperature(device):
    assert_values_equal(
        torchext.softmax(torch.tensor([1.0, 2.0, -inf]), temperature=1e300), [0.5, 0.5, 0]
    )


@pytest.mark.parametrize("offset", [1e8, -1e8, 3e38, torch.finfo().min])
def test_large_offset(device, offset):
    x = make_leaf([[offset, offset]])
    for target in torch.tensor([0]), torch.tensor([[1.0, 0.0]]):
        loss = torchext.cross_entropy(x, target)
        assert_values_equal(loss, log(2))
        assert_values_equal(compute_gradient(loss, x), [[-0.5, 0.5]])
    assert_values_equal(torchext.entropy(x), [log(2)])
    assert_values_equal(torchext.softmax_kl_div(x, -x), 0)


def test_accuracy_at_logits_near_ten_thousand(device):
    x, y = ((1e4 + torch.randn(4, 5000)).requires_grad_() for _ in range(2))
    assert_matches_reference("cross_entropy", x, torch.rand(4, 5000).softmax(-1))
    assert_matches_reference("softmax_kl_div", x, y)
    assert_matches_reference("entropy", x, rtol=2e-6)


@pytest.mark.parametrize("fill_value", [-inf, torch.finfo().min])
@pytest.mark.parametrize("flip", [False, True])
def test_masked_tile(device, fill_value, flip):
    x, expected = torch.full((1, 40_002), fill_value), torch.zeros(1, 40_002)
    span = slice(2) if flip else slice(-2, None)
    x[0, span], expected[0, span] = 0, 0.5
    assert torch.equal(torchext.softmax(x), expected)
    assert_values_equal(torchext.cross_entropy(x, expected), log(2))
    assert_values_equal(torchext.entropy(x), [log(2)])
    assert_values_equal(torchext.softmax_kl_div(x, x), 0)
    assert_values_equal(torchext.softmax_js_div(x, x), 0)


def test_zero_soft_label_on_neg_inf_logit(device):
    x = make_leaf([[0.0, 0.0, -inf]])
    loss = torchext.cross_entropy(x, torch.tensor([[0.5, 0.5, 0.0]]), softcap=5.0)
    assert_values_equal(loss, log(2))
    assert_values_equal(compute_gradient(loss, x), [[0, 0, 0]])


def test_weight_on_neg_inf_logit_gives_infinity(device):
    x = torch.tensor([[0.0, 0.0, -inf]])
    assert_values_equal(torchext.cross_entropy(x, torch.tensor([2])), inf)
    assert_values_equal(torchext.cross_entropy(x, torch.tensor([0]), label_smoothing=0.1), inf)
    assert_values_equal(torchext.softmax_kl_div(x, torch.tensor([[0.0, 0.0, -500.0]])), inf)


def test_entropy_with_neg_inf_logit(device):
    x = make_leaf([0.0, 0.0, -inf])
    entropy = torchext.entropy(x)
    assert_values_equal(entropy, log(2))
    assert_values_equal(compute_gradient(2 * entropy, x), [0, 0, 0])


@pytest.mark.parametrize("class_count", [2, 300])
@pytest.mark.parametrize("non_finite_value", [-inf, inf, nan])
def test_ignored_rows_have_zero_loss_and_gradient(device, non_finite_value, class_count):
    x = (
        torch.zeros(2, class_count)
        .index_fill(0, torch.tensor(0), non_finite_value)
        .requires_grad_()
    )
    temperature, row_mask = make_leaf([1.0, 1.0]), torch.tensor([False, True])
    soft, weight = (
        torch.eye(2, class_count),
        torch.ones(class_count).index_fill(0, torch.tensor(0), 0),
    )
    options = {"temperature": temperature, "softcap": 9.0}
    for loss in [
        torchext.cross_entropy(
            x, torch.tensor([-100, 1]), z_loss=0.1, label_smoothing=0.1, **options
        ),
        torchext.cross_entropy(x, torch.tensor([999, 1]), row_mask=row_mask, **options),
        torchext.cross_entropy(x, torch.tensor([0, 1]), weight, **options),
        torchext.cross_entropy(x, soft * row_mask[:, None], **options),
        torchext.cross_entropy(x, soft + x.detach(), row_mask=row_mask, **options),
        sum(torchext.log_prob(x, torch.tensor([-100, 1]), return_entropy=True, **options)).sum(),
        torchext.entropy(x, row_mask=row_mask, **options).sum(),
        torchext.softmax_kl_div(x, x + soft, row_mask=row_mask, temperature=temperature),
        torchext.softmax_js_div(x, x + soft, row_mask=row_mask, temperature=temperature),
    ]:
        assert loss.isfinite()
        for create_graph in False, True:
            for grad in torch.autograd.grad(
                loss, (x, temperature), retain_graph=True, create_graph=create_graph
            ):
                assert (grad[0] == 0).all()
                assert grad[1].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("class_count", [3, 5000])
def test_nan_stays_in_its_row(device, class_count, dtype):
    x = torch.zeros(4, class_count, dtype=dtype)
    x[0, -1], x[1, 1], x[2] = nan, inf, -inf
    x.requires_grad_()
    finite_logits, labels = torch.zeros_like(x), torch.zeros(4, dtype=torch.int64)
    for result in [
        torchext.softmax(x),
        torchext.log_softmax(x),
        torchext.cross_entropy(x, labels, reduction="none"),
        torchext.filtered_softmax(x),
        torchext.filtered_softmax(x, top_k=2, top_p=0.9),
        torchext.filtered_softmax(x, temperature=0),
        torchext.log_prob(x, labels),
        torchext.entropy(x),
        torchext.softmax_kl_div(x, finite_logits, reduction="none"),
        torchext.softmax_kl_div(finite_logits, x, reduction="none"),
        torchext.softmax_js_div(x, finite_logits, reduction="none"),
        torchext.softmax_js_div(finite_logits, x, reduction="none"),
    ]:
        assert result[:3].isnan().all()
        assert result[3].isfinite().all()
        grad = compute_gradient(result.sum(), x)
        assert grad[:3].isnan().any(-1).all()
        assert grad[3].isfinite().all()


@pytest.mark.parametrize(
    ("function", "masked_value"), [(torchext.softmax, 0), (torchext.log_softmax, -inf)]
)
def test_values_of_masked_classes_have_no_effect(device, function, masked_value):
    x = make_leaf([[0.0, nan], [nan, inf], [nan, 0.0]])
    y = function(x, lengths=torch.tensor([1, 0, 1]))
    assert_values_equal(
        y,
        [
            [1 if masked_value == 0 else 0, masked_value],
            [masked_value, masked_value],
            [nan, masked_value],
        ],
    )
    assert_values_equal(
        compute_gradient(y, x, torch.tensor([[1.0, nan], [inf, nan], [1.0, 1.0]])),
        [[0, 0], [0, 0], [nan, 0]],
    )


PER_ROW_LOSSES = {
    "hard_labels": lambda x, y, t: torchext.cross_entropy(
        x, torch.tensor([0, 1]), temperature=t, reduction="none", z_loss=0.1
    ),
    "soft_labels": lambda x, y, t: torchext.cross_entropy(x, y, temperature=t, reduction="none"),
    "log_prob": lambda x, y, t: torchext.log_prob(x, torch.tensor([0, 1]), temperature=t),
    "entropy": lambda x, y, t: torchext.entropy(x, temperature=t),
    "kl_div": lambda x, y, t: torchext.softmax_kl_div(x, y, temperature=t, reduction="none"),
    "js_div": lambda x, y, t: torchext.softmax_js_div(y, x, temperature=t, reduction="none"),
}


@pytest.mark.parametrize("non_finite_row", [[nan, 0.0], [inf, 0.0], [-inf, -inf]], ids=str)
@pytest.mark.parametrize("name", PER_ROW_LOSSES)
def test_nan_row_has_a_gradient_only_with_grad_output(device, name, non_finite_row):
    x, y, t = (
        make_leaf([non_finite_row, [0.0, 1.0]]),
        make_leaf([[0.3, 0.7]] * 2),
        make_leaf([2.0] * 2),
    )
    losses = PER_ROW_LOSSES[name](x, y, t)
    assert losses.isnan().tolist() == [True, False]
    for first_grad in 0.0, 1e-30, -3.0:
        grad_output = torch.tensor([first_grad, 1.0])
        for grad in torch.autograd.grad(losses, (x, y, t), grad_output, True, allow_unused=True):
            if grad is not None:
                assert (grad[0].isnan() if first_grad else grad[0] == 0).all()
                assert grad[1].isfinite().all()


@pytest.mark.parametrize("is_tensor", [False, True])
def test_weighted_logit_that_overflows_at_its_temperature(device, is_tensor):
    x, probs = make_leaf([[0.0, -3e38]]), torch.tensor([[0.875, 0.125]])
    options = {"temperature": torch.tensor(0.5) if is_tensor else 0.5}
    for loss in [
        torchext.cross_entropy(x, probs, **options),
        torchext.cross_entropy(x, torch.tensor([1]), probs[0], reduction="sum", **options),
        torchext.softmax_kl_div(x, probs.log() / 2, **options),
    ]:
        assert_values_equal(loss, 7.5e37)
        assert_values_equal(compute_gradient(loss, x), [[0.25, -0.25]])


def test_soft_labels_need_not_sum_to_one(device):
    assert_values_equal(
        torchext.cross_entropy(torch.tensor([[1.0, 2.0]]), torch.ones(1, 2)), 1.6265234
    )


def test_loss_is_computed_in_log_space(device):
    assert_values_equal(
        torchext.cross_entropy(torch.tensor([[0.0, -100.0]]), torch.tensor([1])), 100
    )


def test_probability_zero(device):
    x, label = make_leaf([[0.0, 1.0, 1e-42]]), torch.tensor([0])
    assert_values_equal(torchext.cross_entropy_from_probs(x, label), inf)
    assert_values_equal(torchext.cross_entropy_from_probs(x, label, eps=1e-3), log(1000))
    assert_values_equal(torchext.cross_entropy_from_probs(x, label + 2), -math.log(x[0, 2].item()))
    loss = torchext.cross_entropy_from_probs(x, torch.tensor([[0.0, 1.0, 0.0]]))
    assert_values_equal(loss, 0)
    assert_values_equal(compute_gradient(loss, x), [[0, -1, 0]])


@pytest.mark.parametrize("row_count", [0, 3])
def test_mean_of_zero_valid_rows(device, row_count):
    x = make_logits(row_count, 4)
    loss = torchext.cross_entropy(x, torch.full((row_count,), -100), torch.rand(4), z_loss=0.1)
    assert loss.item() == 0
    assert not compute_gradient(loss, x).any()


def test_input_is_not_overwritten(device):
    x = make_leaf([[0.0, 0.0]])
    (torchext.cross_entropy(x, torch.tensor([0])) + x.square().sum()).backward()
    assert_values_equal(x.grad, [[-0.5, 0.5]])
    assert_values_equal(x, [[0, 0]])


def test_second_backward(device):
    x = make_logits(3, 5)
    loss = torchext.cross_entropy(x, torch.tensor([0, 1, 2]))
    first = compute_gradient(loss, x, torch.tensor(1.0))
    assert torch.equal(compute_gradient(loss, x, torch.tensor(2.0)), 2 * first)


def test_per_row_grad_output(device):
    x = torch.zeros(2, 2, requires_grad=True)
    losses = torchext.cross_entropy(x, torch.tensor([0, 0]), reduction="none")
    assert_values_equal(
        compute_gradient(losses, x, torch.tensor([0.0, 1.0])), [[0, 0], [-0.5, 0.5]]
    )


def test_padding_lanes(device):
    x = torch.full((8193,), -20.0)
    samples, log_prob = torchext.sample(x, 200, return_log_prob=True)
    assert samples.max() < 8193
    assert_values_equal(log_prob.unique(), [-log(8193)])


@pytest.mark.parametrize("class_count", [5, 300])
def test_strided_labels_and_grad_output(device, class_count):
    x, labels = make_logits(class_count, 40).T, torch.randint(class_count, (80,))[::2]
    contiguous_x = x.detach().contiguous().requires_grad_()
    for function in [
        lambda x, labels: torchext.cross_entropy(x, labels, reduction="none"),
        lambda x, _: torchext.softmax(x),
    ]:
        output = function(contiguous_x, labels.contiguous())
        shifted = torch.randn(output.numel() + 1)[1:].view_as(output)
        for grad_output in shifted, shifted[:1].expand_as(output):
            expected = compute_gradient(
                output, contiguous_x, grad_output.clone(memory_format=torch.contiguous_format)
            )
            assert_close(compute_gradient(function(x, labels), x, grad_output), expected)
            assert_close(compute_gradient(output, contiguous_x, grad_output), expected)


def test_softmax_relative_error(device):
    x = torch.linspace(-48, 0, 9001)[torch.randperm(9001)]
    expected = reference.softmax(x, temperature=0.7)
    relative = torchext.softmax(x, temperature=0.7) / expected - 1
    assert relative[expected > 1e-30].abs().max() < 2e-5


def test_loss_near_zero_and_divergence_never_negative(device):
    x = torch.randn(64, 1000)
    for function in torchext.softmax_kl_div, torchext.softmax_js_div:
        losses = function(x, x + 3 + 1e-5 * torch.randn_like(x), reduction="none")
        assert ((losses >= 0) & (losses < 1e-6)).all()
    x[:, 0] = 20
    labels = torch.zeros(64, dtype=torch.int64)
    losses = torchext.cross_entropy(x, labels, reduction="none")
    assert (losses - reference.cross_entropy(x, labels, reduction="none")).abs().max() < 1e-6


@pytest.mark.parametrize("class_count", [3, 300])
def test_softcap_caps_positive_infinity(device, class_count):
    x = torch.zeros(3, class_count)
    x[:, 1] = torch.tensor([inf, 1e30, nan])
    x.requires_grad_()
    labels, options = torch.tensor([1, 1, 1]), {"softcap": 2.0}
    loss = log(math.exp(2) + class_count - 1) - 2
    assert_values_equal(
        torchext.cross_entropy(x, labels, reduction="none", **options), [loss, loss, nan]
    )
    for result in [
        torchext.cross_entropy(x, labels, reduction="none", z_loss=0.1, **options),
        torchext.softmax_with_cross_entropy(x, labels, **options)[1],
        torchext.log_prob(x, labels, **options),
        torchext.entropy(x, **options),
    ]:
        for output in result, compute_gradient(result.square().sum(), x):
            torch.testing.assert_close(output[0], output[1], rtol=0, atol=0)
            assert output[2].isnan().any()


def test_zero_soft_label_at_probability_zero_has_zero_gradient(device):
    target = make_leaf([[0.5, 0.0, 0.0]])
    for loss in [
        torchext.cross_entropy(torch.tensor([[0.0, 0.0, -inf]]), target),
        torchext.cross_entropy_from_probs(torch.tensor([[0.5, 0.5, 0.0]]), target),
    ]:
        assert_values_equal(compute_gradient(loss, target), [[log(2), log(2), 0]])


@pytest.mark.parametrize("layout", ["contiguous", "permuted"])
@pytest.mark.parametrize("class_count", [64, 1001, 4096])
def test_loss_near_zero_with_equal_small_terms(device, class_count, layout):
    """Equal terms near float32's epsilon all round the same way when they are added to 1."""
    label_logits = torch.arange(15, 21, 1 / 16)  # Includes 16.125.
    x = torch.zeros(len(label_logits), class_count)
    x[:, 0] = label_logits
    x, labels = apply_layout(x, layout), torch.zeros(len(x), dtype=torch.int64)
    one_hot = torch.nn.functional.one_hot(labels, class_count).float()
    expected = torch.log1p((class_count - 1) * (-label_logits.double()).exp())
    for losses in [
        torchext.cross_entropy(x, labels, reduction="none"),
        torchext.cross_entropy(x, one_hot, reduction="none"),
        -torchext.log_prob(x, labels),
        -torchext.log_prob(x, labels, return_entropy=True)[0],
        -torchext.log_softmax(x)[:, 0],
        torchext.softmax_kl_div(x, one_hot.log(), reduction="none"),
    ]:
        assert (losses - expected).abs().max() < 1e-6


# Scalar losses of a module, near-uniform logits x and y, and a distribution q.
NEAR_UNIFORM_LOSSES = {
    "log_softmax": lambda m, x, y, q, t: (m.log_softmax(x, temperature=t) * q).sum(),
    "softmax": lambda m, x, y, q, t: (m.softmax(x, temperature=t) * x).sum(),
    "softmin": lambda m, x, y, q, t: (m.softmin(x, temperature=t, lengths=40_000) * x).sum(),
    "cross_entropy": lambda m, x, y, q, t: m.cross_entropy(x, q, temperature=t),
    "log_prob": lambda m, x, y, q, t: m.log_prob(
        x, torch.arange(x.shape[1]).expand_as(x), temperature=t
    ).sum(),
    "entropy": lambda m, x, y, q, t: m.entropy(x, temperature=t).sum(),
    "kl_div": lambda m, x, y, q, t: m.softmax_kl_div(x, y, temperature=t),
    "js_div": lambda m, x, y, q, t: m.softmax_js_div(x, y, temperature=t),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NEAR_UNIFORM_LOSSES)
@pytest.mark.accuracy_only
def test_temperature_gradient_of_near_uniform_rows(backend, device, name, dtype):
    row_count = 16 if backend != "emulator" else 2 if name == "log_prob" else 6
    x, y = (0.02 * torch.randn(2, row_count, 50_257)).to(dtype)
    q = torch.randn(x.shape).softmax(-1).to(dtype)
    temperature, loss = make_leaf(1.0), NEAR_UNIFORM_LOSSES[name]
    actual = compute_gradient(loss(torchext, x, y, q, temperature), temperature)
    assert_close(actual, compute_gradient(loss(reference, x, y, q, temperature), temperature), 1e-6)


def test_uint64_seed_above_int64_range_is_repeatable(device):
    def sample_seeded(seeds, offset):
        seeds, offset = (torch.tensor(x, dtype=torch.uint64) for x in (seeds, offset))
        return torchext.sample(torch.zeros(3, 1000), 8, seed=seeds, offset=offset)

    seeds = [2**63 + 5, 2**63 + 6, 5]
    samples = sample_seeded(seeds, 0)
    assert torch.equal(sample_seeded(seeds, 0), samples)
    assert torch.equal(sample_seeded(seeds[0], 0)[0], samples[0])
    assert (
        len(
            torch.cat(
                [samples, sample_seeded(seeds, 2**63), sample_seeded(seeds, 2**63 + 1)]
            ).unique(dim=0)
        )
        == 9
    )


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_lowest_finite_logit_with_large_grad_output(device, temperature):
    x = make_leaf([1.0, 2.0, torch.finfo().min])
    y = torch.tensor([2.0, 0.5, torch.finfo().min])
    temperature = make_leaf(temperature)
    for name, others in ("entropy", ()), ("softmax_kl_div", (y,)), ("softmax_js_div", (y,)):
        actual, expected = (
            torch.autograd.grad(
                4 * getattr(module, name)(*others, x, temperature=temperature), (x, temperature)
            )
            for module in (torchext, reference)
        )
        torch.testing.assert_close(actual, expected)
    assert_values_equal(compute_gradient(4 * torchext.entropy(x), x), [0.7864477, -0.7864477, 0])


def test_gradient_of_soft_labels_alone(device):
    target = make_leaf([[0.5, 0.5]])
    loss, softmax = torchext.softmax_with_cross_entropy(torch.zeros(1, 2), target)
    assert_values_equal(compute_gradient(loss + softmax[0, 0], target), [[log(2), log(2)]])


def test_gradient_at_neg_inf_label_logit(device):
    x = make_leaf([[0.0, 0.0, -inf]])
    assert_values_equal(
        compute_gradient(torchext.cross_entropy(x, torch.tensor([2])), x), [[0.5, 0.5, -1]]
    )


def test_unused_class_weight_may_be_non_finite(device):
    x, weight = make_leaf([[0.0, 0.0], [0.0, 0.0]]), torch.tensor([nan, 2.0])
    loss = torchext.cross_entropy(x, torch.tensor([1, -100]), weight)
    assert_values_equal(loss, log(2))
    assert_values_equal(compute_gradient(loss, x), [[0.5, -0.5], [0, 0]])


def test_log_prob_of_weights_whose_sum_overflows(device):
    weights = torch.full((2,), 3e38)
    assert_values_equal(torchext.multinomial(weights, return_log_prob=True)[1], [-log(2)])


@pytest.mark.parametrize("name", ["softmax_kl_div", "softmax_js_div"])
def test_nan_in_one_divergence_argument_reaches_both_gradients(device, name):
    x, y = make_leaf([[0.0, 1.0]]), make_leaf([[nan, 1.0]])
    assert compute_gradient(getattr(torchext, name)(x, y), x).isnan().all()
    assert compute_gradient(getattr(torchext, name)(y, x), x).isnan().all()


def test_gradient_of_large_divergence(device):
    y = make_leaf([[0.0, -200.0]])
    assert_values_equal(
        compute_gradient(1.3 * torchext.softmax_kl_div(torch.tensor([[-2e5, 0.0]]), y), y), [[0, 0]]
    )


@pytest.mark.parametrize("dispatch_path", ["kernel"], indirect=True)
def test_empty_result_takes_no_loop_over_rows(device):
    x = torch.empty(2**40, 0, requires_grad=True)
    for function in torchext.softmax, torchext.log_softmax:
        assert torch.autograd.grad(function(x), x, x)[0].shape == x.shape
    assert torchext.sample(torch.ones(2).expand(2**40, 2), 0).shape == x.shape
