"""top_k_kl_div."""

from math import inf, nan

import pytest
import torch
from helpers.assertions import assert_close, assert_matches_reference
from helpers.inputs import DTYPES, make_logits

import torchext

with_both_directions = pytest.mark.parametrize("reverse", [False, True])


def make_log_probs(dtype=torch.float32):
    return torch.randn(3, 4, 30).log_softmax(-1)[..., :6].to(dtype).requires_grad_()


@with_both_directions
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_matches_the_reference_with_padding(device, reverse, dtype, reduction):
    student, teacher = make_log_probs(dtype), make_log_probs(dtype)
    is_padding = (torch.rand(3, 4, 6) < 0.3).index_fill(0, torch.tensor(0), True)
    teacher.data[is_padding], student.data[is_padding] = -inf, nan
    options = {"reverse": reverse, "reduction": reduction, "row_mask": torch.rand(3, 4) < 0.8}
    assert_matches_reference("top_k_kl_div", student, teacher, atol=2e-7, **options)


@with_both_directions
@pytest.mark.parametrize("scale", [0.1, 3, 100])
def test_all_classes_give_the_full_divergence(device, reverse, scale):
    student, teacher = (make_logits(50, 9, scale=scale) for _ in range(2))
    log_probs = [torchext.log_softmax(x) for x in (student, teacher)]
    loss = torchext.top_k_kl_div(*log_probs, reverse=reverse)
    pair = (teacher, student) if reverse else (student, teacher)
    expected = torchext.softmax_kl_div(*(x.double() for x in pair))
    assert_close(loss, expected, 1e-5, atol=1e-6)
    gradients, expected = (torch.autograd.grad(x, (student, teacher)) for x in (loss, expected))
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-6)


@with_both_directions
@pytest.mark.each_instruction_set
@pytest.mark.memory_safety
def test_equal_arguments_give_zero(device, reverse):
    rows = [
        [-1.0, -2.0, -3.0],
        [0.0, -inf, -inf],
        [-inf] * 3,
        [-0.6, -0.6, -inf],
        [-1e-9, -30, -99],
    ]
    student, teacher = (torch.tensor(rows, requires_grad=True) for _ in range(2))
    losses = torchext.top_k_kl_div(student, teacher, reverse=reverse, reduction="none")
    gradients = torch.autograd.grad(losses.sum(), (student, teacher))
    assert not any(x.any() for x in (losses, *gradients))


def test_a_confident_student_keeps_its_remainder(device):
    student, teacher = torch.tensor([[-1e-9]]), torch.tensor([[0.5]]).log()
    assert_matches_reference("top_k_kl_div", student.requires_grad_(), teacher)


@pytest.mark.each_instruction_set
@pytest.mark.memory_safety
def test_masked_rows_may_be_nan(device):
    student = torch.tensor([[nan, nan], [-1.0, -2.0]], requires_grad=True)
    loss = torchext.top_k_kl_div(student, student.detach() - 1, row_mask=torch.tensor([0, 1]))
    assert loss > 0
    assert torch.autograd.grad(loss, student)[0][0].tolist() == [0, 0]


def test_shapes_must_match():
    with pytest.raises(ValueError, match="target_log_probs must have the shape of log_probs"):
        torchext.top_k_kl_div(torch.zeros(2, 3), torch.zeros(2, 4))


@with_both_directions
def test_positive_infinity_gives_nan(device, reverse):
    finite, infinite = torch.tensor([[-1.0, -2.0]]), torch.tensor([[inf, -2.0]])
    assert torchext.top_k_kl_div(infinite, finite, reverse=reverse).isnan()
    assert torchext.top_k_kl_div(finite, infinite, reverse=reverse).isnan()


def test_overconfident_student_is_corrected(device):
    """Its remainder is about ten rounding errors, and the teacher's is 0.55."""
    student, teacher = torch.zeros(2, 1000)
    student[:2], teacher[:2] = torch.tensor([20, 19.7]), 6
    log_probs = (torchext.log_prob(x, torch.arange(2)) for x in (student.requires_grad_(), teacher))
    (gradient,) = torch.autograd.grad(torchext.top_k_kl_div(*log_probs), student)
    assert gradient[2:].sum().item() == pytest.approx(-0.55, abs=0.1)
