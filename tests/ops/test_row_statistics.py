"""`return_statistics` and `row_weight` of cross_entropy."""

import pytest
import torch
from helpers.assertions import assert_close, assert_matches_reference, assert_values_equal

import torchext


def compute_statistics(x, labels, *, is_decomposed, **options):
    def call(x):
        return torchext.cross_entropy(x, labels, return_statistics=True, **options)

    return torch.func.vjp(call, x, has_aux=True)[2] if is_decomposed else call(x)[1]


@pytest.mark.memory_safety
@pytest.mark.each_instruction_set
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(70, 5), (9, 150), (4, 2051), (2, 20011), (2, 300, 9)], ids=str)
def test_statistics_with_ties(device, shape, dtype):
    """Few distinct values put the maximum in many tiles and threads."""
    x = torch.randn(shape).mul(2).round().clamp_max(5).to(dtype).requires_grad_()
    labels = torch.randint(shape[1], (shape[0], *shape[2:]))
    labels[1] = -100
    assert_matches_reference("cross_entropy", x, labels, temperature=0.7, return_statistics=True)


@pytest.mark.parametrize("class_count", [7, 4099])
def test_argmax_at_every_boundary(device, class_count):
    candidates = torch.tensor([0, 1, 3, 4, 7, 8, 255, 256, 2047, 2048, 4095, 4096, class_count - 1])
    expected = candidates[candidates < class_count]
    x = (torch.arange(class_count) >= expected[:, None]).float()
    _, statistics = torchext.cross_entropy(x, expected, return_statistics=True)
    assert statistics.argmax.tolist() == expected.tolist()


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_options(device, reduction, is_soft):
    x = torch.randn(3, 4, 150, requires_grad=True)
    target = torch.rand_like(x).div(75).requires_grad_() if is_soft else torch.randint(150, (3, 4))
    options = {
        "dim": -1,
        "reduction": reduction,
        "temperature": torch.rand(3, 1).add(0.5).requires_grad_(),
        "label_smoothing": 0.1,
        "softcap": 3.0,
        "z_loss": 0.01,
        "row_mask": torch.rand(3, 4) < 0.8,
        "row_weight": torch.tensor([[2.0, 0.0, -0.25, 1.0]]),
    }
    arguments = x, target, torch.rand(150)
    assert_matches_reference("cross_entropy", *arguments, **options, rtol=2e-6)
    assert_matches_reference("softmax_with_cross_entropy", *arguments, **options, rtol=2e-6)
    assert_matches_reference(
        "cross_entropy", *arguments, **options, return_statistics=True, rtol=2e-6
    )


@pytest.mark.parametrize("is_decomposed", [False, True])
@pytest.mark.parametrize("class_count", [3, 300])
def test_non_finite_rows(device, class_count, is_decomposed):
    x = torch.full((6, class_count), -torch.inf)
    x[0, 1:3], x[1, 1], x[2, 1], x[4], x[5, 2] = 0, torch.nan, torch.inf, torch.nan, 5
    labels = torch.tensor([1, 1, 1, 1, -100, 2])
    statistics = compute_statistics(x, labels, is_decomposed=is_decomposed)
    assert isinstance(statistics, torchext.RowStatistics)
    assert statistics.argmax.tolist() == [1, -1, -1, -1, -1, 2]
    assert_values_equal(statistics.logsumexp, [0.69314718, *[torch.nan] * 3, 0, 5])
    assert_values_equal(statistics.entropy, [0.69314718, *[torch.nan] * 3, 0, 0])


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_nan_row_of_weight_zero_counts_only_in_the_divisor(device, is_decomposed):
    x, labels = torch.tensor([[0.0, 0.0], [torch.nan, 0.0]]), torch.tensor([0, 1])

    def compute_loss(x):
        return torchext.cross_entropy(x, labels, row_weight=torch.tensor([3, 0]), z_loss=1.0)

    if is_decomposed:
        gradient, loss = torch.func.grad_and_value(compute_loss)(x)
    else:
        loss = compute_loss(x.requires_grad_())
        (gradient,) = torch.autograd.grad(loss, x)
    assert_values_equal(loss, 1.5 * (0.69314718 + 0.69314718**2))
    assert_values_equal(gradient, [[1.5 * 0.19314718, 1.5 * 1.19314718], [0, 0]])


def test_statistics_with_inplace_backward(device):
    leaf, labels = torch.randn(4, 9, requires_grad=True), torch.randint(9, (4,))
    x = leaf * 1
    loss, statistics = torchext.cross_entropy(
        x, labels, row_weight=2.0, inplace_backward=True, return_statistics=True
    )
    loss.backward()
    assert torch.equal(statistics.argmax, leaf.argmax(1))
    assert_close(x, (leaf.double().softmax(1) - torch.eye(9)[labels]) / 2)


@pytest.mark.parametrize(
    ("row_weight", "message"),
    [
        (torch.ones(3), "row_weight must have one element, or a shape"),
        (torch.ones(4, requires_grad=True), "row_weight must not require a gradient"),
    ],
)
def test_invalid_row_weight_raises(row_weight, message):
    with pytest.raises(ValueError, match=message):
        torchext.cross_entropy(torch.zeros(4, 9), torch.arange(4), row_weight=row_weight)


def test_too_many_classes_for_argmax_raises():
    x = torch.zeros(()).expand(1, 2**24 + 1)
    with pytest.raises(ValueError, match="return_statistics needs at most 16777216 classes"):
        torchext.cross_entropy(x, torch.tensor([0]), return_statistics=True)
