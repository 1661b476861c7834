"""softmax, log_softmax and softmin on generated shapes, strides, dtypes and options."""

from math import inf, nan

import pytest
import torch
from helpers import reference
from helpers.assertions import (
    RELATIVE_TOLERANCE,
    assert_close,
    assert_matches_reference,
    assert_values_equal,
)
from helpers.inputs import make_logits
from helpers.strategies import Case
from hypothesis import given, settings
from hypothesis import strategies as st

import torchext as te

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]


@given(data=st.data())
@settings(max_examples=150)
def test_softmax_modes(device, data):
    case = Case(data)
    name = case.choose_value("function", ["softmax", "log_softmax", "softmin"])
    options = case.draw_options(
        temperature=case.draw_temperature, mask=case.draw_mask, lengths=case.draw_lengths
    )
    # The gradient comes from the rounded result.
    rtol = RELATIVE_TOLERANCE[case.dtype] * (12 if case.dtype.itemsize == 2 else 4)
    x = case.draw_logits()
    atol = rtol * (
        4 * case.class_count**0.5
        if name == "log_softmax" and isinstance(options.get("temperature"), torch.Tensor)
        else 0.5
    )
    (y,) = assert_matches_reference(name, x, case.dim, **options, rtol=rtol, atol=atol)
    assert y.dtype == x.dtype
    assert y.stride() == torch.empty_like(x).stride()


@given(data=st.data())
@settings(max_examples=80)
def test_softcap_and_bias(device, data):
    case = Case(data)
    name = case.choose_value("function", ["softmax", "log_softmax", "softmin"])
    options = case.draw_options(
        temperature=case.draw_temperature,
        mask=case.draw_mask,
        lengths=case.draw_lengths,
        softcap=lambda: case.choose_value("softcap", [3.0, 50.0]),
    )
    x = case.draw_logits()
    if "softcap" not in options or case.draw_flag("has bias"):
        dtype = case.choose_value("bias dtype", [case.dtype, case.compute_dtype])
        bias = case.draw_layout(torch.randn(case.draw_mask_shape()).to(dtype))
        options["bias"] = bias.requires_grad_(case.draw_flag("bias has a gradient"))
        x.requires_grad_(not case.draw_flag("input has no gradient"))
    rtol = RELATIVE_TOLERANCE[case.dtype] * (12 if case.dtype.itemsize == 2 else 4)
    # The gradients of a bias and a temperature are sums that may cancel.
    atol = rtol * (x.numel() ** 0.5 if name == "log_softmax" else 0.5)
    (y,) = assert_matches_reference(name, x, case.dim, **options, rtol=rtol, atol=atol)
    assert y.dtype == x.dtype


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize(
    ("shape", "bias_shape"),
    [((2, 3, 8, 256), (3, 8, 256)), ((3, 20001), (20001,)), ((2, 20000), (2, 20000))],
)
def test_float32_accuracy_with_softcap_and_bias(device, name, shape, bias_shape):
    x, bias = make_logits(*shape, scale=20), make_logits(*bias_shape, scale=1)
    assert_matches_reference(name, x, -1, temperature=8.0, softcap=30.0, bias=bias)


def test_gradient_of_a_broadcast_bfloat16_bias_is_rounded_once(device):
    x, bias = make_logits(500, 8), make_logits(8, dtype=torch.bfloat16)
    assert_matches_reference("softmax", x, bias=bias)


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_extreme_biases_and_temperatures(device, is_decomposed):
    def compute_softmax(x, bias, **options):
        def function(x, bias):
            return te.softmax(x, bias=bias, **options)

        return (torch.vmap(function) if is_decomposed else function)(
            torch.tensor(x), torch.tensor(bias)
        )

    lowest = torch.finfo(torch.float32).min
    x = [[1.0, 1.0, 9.0], [1.0, 2.0, 3.0], [1.0, 2.0, 3.0], [-inf, inf, inf]]
    bias = [[0.0, 0.0, -inf], [-inf] * 3, [lowest] * 3, [5.0, 0.0, 0.0]]
    expected = [[0.5, 0.5, 0], [nan] * 3, [1 / 3] * 3, [0, 0.5, 0.5]]
    for temperature in 0.5, 8.0:
        y = compute_softmax(x, bias, temperature=temperature, softcap=5.0)
        assert_values_equal(y, expected)
    y = compute_softmax([[1e30, 2e30, 3e30]], [[0.0, 0.0, -inf]], temperature=1e-30)
    assert_values_equal(y, [[0, 1, 0]])


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_excluded_classes_add_nothing_to_gradients(device, name, create_graph):
    x = torch.tensor([[0.5, 1.0, nan, -inf, 2.0]], requires_grad=True)
    bias = torch.tensor([1.0, -1.0, nan, 0.0, -inf], requires_grad=True)
    temperature, grad_output = torch.tensor(0.7, requires_grad=True), torch.eye(5)[:1]
    options, leaves = {"temperature": temperature, "softcap": 3.0}, (x, bias, temperature)
    y = getattr(te, name)(x, bias=bias, mask=torch.arange(5) != 2, **options)
    expected = getattr(reference, name)(x[:, :2], bias=bias[:2], **options)
    for gradient, expected_gradient in zip(
        torch.autograd.grad(y, leaves, grad_output, create_graph=create_graph),
        torch.autograd.grad(expected[0, 0], leaves),
        strict=True,
    ):
        assert_close(gradient, expected_gradient, 2e-6)


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_lower_rank_needs_the_last_dim(name):
    x, value = torch.ones(3, 3, 3), torch.ones(3, 3, dtype=torch.bool if name == "mask" else None)
    assert_values_equal(te.softmax(x, 2, **{name: value})[0, 0], [1 / 3] * 3)
    for dim, argument in (1, value), (-1, value[:2]), (-1, value[None, None]):
        with pytest.raises(ValueError, match=f"^{name} must have a shape that broadcasts"):
            te.softmax(x, dim, **{name: argument})


def test_integer_bias_is_rejected():
    with pytest.raises(ValueError, match=r"^bias must be float16"):
        te.softmax(torch.ones(2, 3), bias=torch.ones(3, dtype=torch.bool))


def test_module_with_softcap_and_bias(device):
    x, bias = make_logits(2, 3, 5), make_logits(3, 5)
    module = te.nn.LogSoftmax(-1, temperature=2.0, softcap=3.0)
    expected = reference.log_softmax(x, temperature=2.0, softcap=3.0, bias=bias)
    assert_close(module(x, bias=bias), expected)
    assert "softcap=3.0" in repr(module)


@pytest.mark.parametrize("class_count", [5, 100, 4500])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_temperature_gradient_of_unusual_rows(device, name, class_count):
    x, grad_output = torch.randn(2, 7, class_count)
    lengths = torch.full((7,), class_count)
    x[0] += 1e4
    x[1, :-2], grad_output[1, :-2] = -inf, 0
    x[2, 3:], grad_output[2, 3:], lengths[2] = nan, nan, 3
    lengths[3] = 0
    x[4], grad_output[4, 2:] = -3e38, 0
    x[4, :2] = 3e38
    x[5, 1] = nan
    x[6] = -inf
    temperature = torch.full((7,), 0.7, requires_grad=True)
    y = getattr(te, name)(x, temperature=temperature, lengths=lengths)
    (actual,) = torch.autograd.grad(y, temperature, grad_output)

    def compute_expected(row, classes):
        divisor = temperature[row].detach().double().requires_grad_()
        output = getattr(torch, name)(x[row, classes].double() / divisor, 0)
        return torch.autograd.grad(output, divisor, grad_output[row, classes].double())[0].item()

    expected = list(map(compute_expected, range(3), [slice(None), slice(-2, None), slice(3)]))
    assert_values_equal(actual, [*expected, 0, 0, nan, nan], rtol=3e-5)


@pytest.mark.parametrize("class_count", [10, 300, 4500])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_temperature_gradient_of_padding_rows(device, name, has_bias, class_count):
    """An additive mask makes every logit of such a row, or every bias, equal and huge."""
    lowest = torch.finfo(torch.float32).min
    x = torch.tensor([[-1e9], [-1e30], [lowest], [3.0]]).repeat(1, class_count)
    bias = torch.tensor([[0], [0], [0], [lowest]]) if has_bias else None
    temperature = torch.tensor([[2.0], [0.3], [3.0], [2.0]], requires_grad=True)
    y = getattr(te, name)(x, temperature=temperature, bias=bias)
    (grad,) = torch.autograd.grad(y, temperature, torch.randn_like(y))
    assert grad.abs().max() < 1e-9


def test_decomposed_gradient_at_an_infinite_logit_with_a_bias(device):
    def compute_log_probs(x):
        return te.log_softmax(x, temperature=2.0, bias=torch.zeros(3))

    _, vjp = torch.func.vjp(compute_log_probs, torch.tensor([1.0, 1.0, -inf]))
    assert_values_equal(vjp(torch.ones(3))[0], [-0.25, -0.25, 0.5])
