"""softmax, log_softmax and softmin."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import (
    Gradients,
    call_below_autograd,
    compute_vjp,
    is_backward_differentiated,
    register_differentiable,
)
from torchext._decompositions import (
    Softmax,
    apply_softcap,
    apply_threshold,
    invert_temperature,
    make_prefix_mask,
    multiply_or_zero,
)
from torchext._library import define_op
from torchext._ops.reduce_targets import get_checked_input
from torchext._row_layout import RowLayout, check_floating, reduce_grad_temperature
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._validation import (
    PerRow,
    PerRowInt,
    check_dtype,
    check_tensor,
    get_compute_dtype,
    get_default_softmax_dim,
    get_probability_dtype,
    parse_softcap,
    split_temperature,
    to_int,
    to_integer_tensor,
)

SOFTMAX, LOG_SOFTMAX, SOFTMIN = range(3)  # The C++ enum SoftmaxMode.


class SoftmaxOptions(NamedTuple):
    dim: int
    mode: int
    temperature: float
    softcap: float = 0.0


def _infer_output(
    input: Tensor,
    temperature_tensor: Tensor | None,
    mask: Tensor | None,
    lengths: Tensor | None,
    threshold: Tensor | None,
    tie_end_index: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    options: SoftmaxOptions,
) -> Tensor:
    layout = RowLayout(input, options.dim)
    layout.check_per_row_floats(temperature=temperature_tensor)
    layout.check_per_row_integers(lengths=lengths)
    if mask is not None:
        layout.align_broadcast("mask", mask)
    if bias is not None:
        check_floating("bias", bias.dtype)
        layout.align_broadcast("bias", bias)
    check_floating("dtype", dtype or input.dtype)
    return torch.empty_like(input, dtype=dtype)


def _infer_gradients(grad_output: Tensor, output: Tensor, *others: Any) -> Gradients:
    *_, input_dtype, bias_dtype, _options = others
    return tuple(
        None if dtype is None else torch.empty_like(output, dtype=dtype)
        for dtype in (input_dtype, bias_dtype)
    )


def _infer_grad_temperature(grad_output: Tensor, input: Tensor, *others: Any) -> Tensor:
    *_, bias, options = others
    dtype = get_compute_dtype(grad_output, input, input if bias is None else bias)
    return RowLayout(input, options.dim).allocate_per_row(dtype)


_TENSORS = "Tensor? temperature_tensor, Tensor? mask, Tensor? lengths"
_INPUTS = f"Tensor input, {_TENSORS}, Tensor? threshold, Tensor? tie_end_index, Tensor? bias"
_SOFTMAX = define_op(
    f"softmax({_INPUTS}, ScalarType? dtype, ...) -> Tensor", SoftmaxOptions, _infer_output
)
# Returns the gradient of the input and that of the expanded bias, each if it has a dtype.
_SOFTMAX_BACKWARD = define_op(
    f"softmax_backward(Tensor grad_output, Tensor output, {_TENSORS}, Tensor? input, "
    "ScalarType? input_dtype, ScalarType? bias_dtype, ...) -> (Tensor?, Tensor?)",
    SoftmaxOptions,
    _infer_gradients,
)
# Returns a gradient for each row.
_SOFTMAX_GRAD_TEMPERATURE = define_op(
    f"softmax_grad_temperature(Tensor grad_output, {_INPUTS}, ...) -> Tensor",
    SoftmaxOptions,
    _infer_grad_temperature,
)


def _find_masked_classes(
    layout: RowLayout, mask: Tensor | None, lengths: Tensor | None
) -> Tensor | None:
    """Return True for each class that `mask` or `lengths` masks, or None without either."""
    is_masked = None if mask is None else layout.align_broadcast("mask", mask) == 0
    if lengths is not None:
        is_past_length = ~make_prefix_mask(layout, lengths)
        is_masked = is_past_length if is_masked is None else is_masked | is_past_length
    if is_masked is None:
        return None
    return is_masked.expand(layout.input.shape) if layout.input.dim() else is_masked.reshape(())


def _mask_logits(logits: Tensor, is_masked: Tensor | None, dim: int) -> Tensor:
    """A fully masked row becomes 0, so that its softmax is not NaN."""
    if is_masked is None:
        return logits
    fill_value = torch.where(is_masked.all(dim, keepdim=True), 0, -inf).to(logits.dtype)
    return torch.where(is_masked, fill_value, logits)


def _fill_masked(x: Tensor, is_masked: Tensor | None, value: float) -> Tensor:
    return x if is_masked is None else x.masked_fill(is_masked, value)


def _add_bias(x: Tensor, bias: Tensor, inverse: Tensor | float) -> tuple[Tensor, Tensor | float]:
    """Return `x * inverse + bias` as a product, so that a tiny temperature cannot overflow it."""
    factor = inverse.detach().clamp_min(1) if isinstance(inverse, Tensor) else max(inverse, 1.0)
    is_neg_inf, ratio = x == -inf, inverse / factor
    # At -inf, the product has a gradient with respect to x alone, since the other would be NaN.
    constant_ratio = ratio.detach() if isinstance(ratio, Tensor) else ratio
    scaled = torch.where(is_neg_inf, x * constant_ratio, x.masked_fill(is_neg_inf, 0) * ratio)
    return scaled + bias.to(x.dtype) / factor, factor


def _decompose_softmax(
    input: Tensor,
    temperature_tensor: Tensor | None,
    mask: Tensor | None,
    lengths: Tensor | None,
    threshold: Tensor | None,
    tie_end_index: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    options: SoftmaxOptions,
) -> Tensor:
    layout = RowLayout(input, options.dim)
    dtype = dtype or input.dtype
    check_floating("dtype", dtype)
    x = get_checked_input(layout, temperature_tensor=temperature_tensor, lengths=lengths)
    x = x.to(torch.promote_types(get_compute_dtype(input, input if bias is None else bias), dtype))
    x = apply_threshold(layout, -x if options.mode == SOFTMIN else x, threshold, tie_end_index)
    is_masked = _find_masked_classes(layout, mask, lengths)
    inverse = invert_temperature(layout, options.temperature, temperature_tensor, x.dtype)
    if options.softcap or bias is not None:
        x = apply_softcap(_fill_masked(x, is_masked, 0), options.softcap)
    if bias is not None:
        check_floating("bias", bias.dtype)
        x, inverse = _add_bias(x, layout.align_broadcast("bias", bias), inverse)
    softmax = Softmax(_mask_logits(x, is_masked, options.dim), options.dim, inverse)
    if options.mode == LOG_SOFTMAX:
        return _fill_masked(softmax.compute_log_probs(), is_masked, -inf).to(dtype)
    return _fill_masked(softmax.compute_probs(), is_masked, 0).to(dtype)


def _decompose_softmax_backward(
    grad_output: Tensor,
    output: Tensor,
    temperature_tensor: Tensor | None,
    mask: Tensor | None,
    lengths: Tensor | None,
    options: SoftmaxOptions,
) -> tuple[Tensor, Tensor]:
    """Return what the backward operator does, for a call without `softcap`."""
    dim, layout = options.dim, RowLayout(output, options.dim)
    y = output.to(get_compute_dtype(output))
    g = grad_output.to(y.dtype)
    if options.mode == LOG_SOFTMAX:
        is_masked = _find_masked_classes(layout, mask, lengths)
        g = _fill_masked(g, is_masked, 0)
        grad_logits = _fill_masked(g - y.exp() * g.sum(dim, keepdim=True), is_masked, 0)
    else:
        grad_logits = multiply_or_zero(y, g - multiply_or_zero(y, g).sum(dim, keepdim=True))
    inverse = invert_temperature(layout, options.temperature, temperature_tensor, y.dtype)
    return grad_logits * (-inverse if options.mode == SOFTMIN else inverse), grad_logits


class SoftmaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        temperature_tensor: Tensor | None,
        mask: Tensor | None,
        lengths: Tensor | None,
        threshold: Tensor | None,
        tie_end_index: Tensor | None,
        bias: Tensor | None,
        dtype: torch.dtype | None,
        options: SoftmaxOptions,
    ) -> Tensor:
        tensors = temperature_tensor, mask, lengths, threshold, tie_end_index
        output = call_below_autograd(_SOFTMAX, (input, *tensors, bias, dtype, *options))
        if ctx.needs_input_grad[1] or options.softcap:
            ctx.save_for_backward(output, input, bias, *tensors)
        else:
            ctx.save_for_backward(output, None, None, *tensors)
        ctx.input_dtype, ctx.options = input.dtype, options
        if bias is not None:
            # A sum over broadcast dimensions is rounded once, after the last term.
            ctx.grad_bias_dtype = (
                bias.dtype if bias.shape == input.shape else get_compute_dtype(output)
            )
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        """Autograd sums the bias's gradient over its broadcast dimensions."""
        output, input, bias, temperature_tensor, mask, lengths, threshold, tie_end_index = (
            ctx.saved_tensors
        )
        needs_grad_input, needs_grad_temperature, _, _, _, _, needs_grad_bias = (
            ctx.needs_input_grad[:7]
        )
        tensors, options = (temperature_tensor, mask, lengths), ctx.options
        grad_input = grad_temperature = grad_bias = None
        if is_backward_differentiated():
            if input is not None:
                inputs = input, *tensors, threshold, tie_end_index, bias, output.dtype, options
                return compute_vjp(ctx, _decompose_softmax, inputs, [grad_output])
            grad_input, grad_logits = _decompose_softmax_backward(
                grad_output, output, *tensors, options
            )
            grad_bias = grad_logits if needs_grad_bias else None
        elif needs_grad_input or needs_grad_bias:
            input_dtype = ctx.input_dtype if needs_grad_input else None
            bias_dtype = ctx.grad_bias_dtype if needs_grad_bias else None
            arguments = grad_output, output, *tensors, input, input_dtype, bias_dtype, *options
            grad_input, grad_bias = call_below_autograd(_SOFTMAX_BACKWARD, arguments)
        if needs_grad_temperature:
            arguments = grad_output, input, *tensors, threshold, tie_end_index, bias, *options
            per_row = call_below_autograd(_SOFTMAX_GRAD_TEMPERATURE, arguments)
            grad_temperature = reduce_grad_temperature(per_row, temperature_tensor, options.dim)
        return grad_input, grad_temperature, None, None, None, None, grad_bias, None, None


dispatch_softmax = register_differentiable(
    _SOFTMAX, SoftmaxOptions, SoftmaxFunction, _decompose_softmax
)


def _expand_rank(tensor: Tensor, input: Tensor, dim: int) -> Tensor:
    """Give a mask or bias the rank of `input`, if it may have a lower one."""
    rank = input.dim()
    if tensor.dim() >= rank or not -rank <= dim < rank:
        return tensor
    dim %= rank
    if dim == rank - 1:
        return tensor[(None,) * (rank - tensor.dim())]
    if tensor.shape == (input.shape[dim],):
        return tensor.view(*[1] * dim, input.shape[dim], *[1] * (rank - 1 - dim))
    return tensor


def _compute_softmax(
    mode: int,
    input: Tensor,
    dim: int | None,
    dtype: torch.dtype | None,
    temperature: PerRow,
    mask: Tensor | None,
    lengths: PerRowInt | None,
    softcap: float | None,
    bias: Tensor | None,
) -> Tensor:
    check_tensor("input", input)
    dim = get_default_softmax_dim(input) if dim is None else to_int("dim", dim)
    if dtype is not None:
        check_dtype(dtype)
    if mask is not None:
        check_tensor("mask", mask)
        if mask.is_floating_point():
            raise ValueError(f"mask must be boolean or integer, got {mask.dtype}")
        if mask.dtype.itemsize > 1:
            mask = mask != 0
        if mask.dim() != 1 or mask.numel() == 1:  # The operator accepts a vector along `dim`.
            mask = _expand_rank(mask, input, dim)
    if bias is not None:
        check_tensor("bias", bias)
        bias = _expand_rank(bias, input, dim)
    if lengths is not None:
        lengths = to_integer_tensor("lengths", lengths, input)
    temperature, temperature_tensor = split_temperature(temperature, input)
    dtype = dtype or get_probability_dtype(input)
    arguments = input, temperature_tensor, mask, lengths, None, None, bias, dtype
    return dispatch_softmax(
        arguments, SoftmaxOptions(dim, mode, temperature, parse_softcap(softcap))
    )


def softmax(
    input: Tensor,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    temperature: PerRow = 1.0,
    mask: Tensor | None = None,
    lengths: PerRowInt | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Softmax of `softcap(input) / temperature + bias` along `dim`.

    Args:
        input: Logits. `-inf` marks a class with probability 0.
        dim: The class dimension. None is the last one, up to rank 2.
        dtype: The result's dtype.
        temperature: A scalar, or a differentiable tensor with one value or one for each row.
        mask: Zero masks a class. It broadcasts to `input`, and has its rank unless `dim` is last.
            It may also be a vector along `dim`.
        lengths: The number of leading classes that are unmasked in each row.
        softcap: Replaces `input` with `softcap * tanh(input / softcap)`.
        bias: Floating and differentiable, in any shape that `mask` may have. It may hold `-inf`.

    Masked classes get probability 0 and gradient 0, also in a fully masked row.

    >>> torchext.softmax(torch.tensor([[1.0, 2.0, 9.0]]), temperature=0.5, lengths=2)
    tensor([[0.1192, 0.8808, 0.0000]])
    """
    if type(input) is not Tensor and needs_redirect(input):
        return redirect_call(softmax, locals())
    return _compute_softmax(SOFTMAX, input, dim, dtype, temperature, mask, lengths, softcap, bias)


def log_softmax(
    input: Tensor,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    temperature: PerRow = 1.0,
    mask: Tensor | None = None,
    lengths: PerRowInt | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """The logarithm of `softmax`, with the same arguments. Masked classes get `-inf`.

    >>> torchext.log_softmax(torch.zeros(3), mask=torch.tensor([True, False, True]))
    tensor([-0.6931,    -inf, -0.6931])
    """
    if type(input) is not Tensor and needs_redirect(input):
        return redirect_call(log_softmax, locals())
    return _compute_softmax(
        LOG_SOFTMAX, input, dim, dtype, temperature, mask, lengths, softcap, bias
    )


def softmin(
    input: Tensor,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    temperature: PerRow = 1.0,
    mask: Tensor | None = None,
    lengths: PerRowInt | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`softmax` of `-input`, with the same arguments. `+inf` marks a class with probability 0.

    >>> torchext.softmin(torch.tensor([0.0, 1.0, torch.inf]))
    tensor([0.7311, 0.2689, 0.0000])
    """
    if type(input) is not Tensor and needs_redirect(input):
        return redirect_call(softmin, locals())
    return _compute_softmax(SOFTMIN, input, dim, dtype, temperature, mask, lengths, softcap, bias)
