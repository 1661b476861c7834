"""softmax, log_softmax and softmin."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import (
    BackwardCall,
    Gradients,
    arrange_gradients,
    compute_vjp,
    is_backward_differentiated,
    load_arguments,
    save_arguments,
)
from torchext._decompositions import (
    Softmax,
    apply_softcap,
    apply_threshold,
    invert_temperature,
    make_prefix_mask,
    multiply_or_zero,
)
from torchext._operator import Operator
from torchext._ops.reduce_targets import get_checked_input
from torchext._records import Broadcast, LogitShaped, PerRowTensor, make_record
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout, check_floating, reduce_grad_temperature
from torchext._torch_compat import get_fast_apply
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


class SoftmaxArguments(NamedTuple):
    input: LogitShaped
    temperature_tensor: PerRowTensor | None = None
    mask: Broadcast | None = None
    lengths: PerRowTensor | None = None
    threshold: PerRowTensor | None = None  # These two apply a sampler's filters.
    tie_end_index: PerRowTensor | None = None
    bias: Broadcast | None = None
    dtype: torch.dtype | None = None
    dim: int = -1
    mode: int = SOFTMAX
    temperature: float = 1.0
    softcap: float = 0.0


class _BackwardArguments(NamedTuple):
    grad_output: Tensor
    output: Tensor
    temperature_tensor: Tensor | None
    mask: Tensor | None
    lengths: Tensor | None
    input: Tensor | None  # Only `softcap` needs it.
    input_dtype: torch.dtype | None  # Each gradient is computed if it has a dtype.
    bias_dtype: torch.dtype | None
    dim: int
    mode: int
    temperature: float
    softcap: float


class _Gradients(NamedTuple):
    input: Tensor | None
    bias: Tensor | None  # It has the input's shape, and autograd sums it to that of the bias.


class _GradTemperatureArguments(NamedTuple):
    grad_output: Tensor
    forward: SoftmaxArguments


def _infer_output(arguments: SoftmaxArguments) -> Tensor:
    layout = RowLayout(arguments.input, arguments.dim)
    layout.check_per_row_floats(temperature=arguments.temperature_tensor)
    layout.check_per_row_integers(lengths=arguments.lengths)
    if arguments.mask is not None:
        layout.align_broadcast("mask", arguments.mask)
    if arguments.bias is not None:
        check_floating("bias", arguments.bias.dtype)
        layout.align_broadcast("bias", arguments.bias)
    check_floating("dtype", arguments.dtype or arguments.input.dtype)
    return torch.empty_like(arguments.input, dtype=arguments.dtype)


def _infer_gradients(arguments: _BackwardArguments) -> _Gradients:
    output, dtypes = arguments.output, (arguments.input_dtype, arguments.bias_dtype)
    return _Gradients(*(None if x is None else torch.empty_like(output, dtype=x) for x in dtypes))


def _infer_grad_temperature(arguments: _GradTemperatureArguments) -> Tensor:
    input, bias = arguments.forward.input, arguments.forward.bias
    dtype = get_compute_dtype(arguments.grad_output, input, input if bias is None else bias)
    return RowLayout(input, arguments.forward.dim).allocate_per_row(dtype)


SOFTMAX_OPERATOR = Operator("softmax", SoftmaxArguments, Tensor, _infer_output)
_BACKWARD = Operator(
    "softmax_backward", _BackwardArguments, _Gradients, _infer_gradients, is_backward=True
)
# Returns a gradient for each row.
_GRAD_TEMPERATURE = Operator(
    "softmax_grad_temperature", _GradTemperatureArguments, Tensor, _infer_grad_temperature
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


def _decompose_softmax(arguments: SoftmaxArguments) -> Tensor:
    input, bias = arguments.input, arguments.bias
    layout = RowLayout(input, arguments.dim)
    dtype = arguments.dtype or input.dtype
    check_floating("dtype", dtype)
    x = get_checked_input(
        layout, temperature_tensor=arguments.temperature_tensor, lengths=arguments.lengths
    )
    x = x.to(torch.promote_types(get_compute_dtype(input, input if bias is None else bias), dtype))
    x = apply_threshold(
        layout, -x if arguments.mode == SOFTMIN else x, arguments.threshold, arguments.tie_end_index
    )
    is_masked = _find_masked_classes(layout, arguments.mask, arguments.lengths)
    inverse = invert_temperature(
        layout, arguments.temperature, arguments.temperature_tensor, x.dtype
    )
    if arguments.softcap or bias is not None:
        x = apply_softcap(_fill_masked(x, is_masked, 0), arguments.softcap)
    if bias is not None:
        check_floating("bias", bias.dtype)
        x, inverse = _add_bias(x, layout.align_broadcast("bias", bias), inverse)
    softmax = Softmax(_mask_logits(x, is_masked, arguments.dim), arguments.dim, inverse)
    if arguments.mode == LOG_SOFTMAX:
        return _fill_masked(softmax.compute_log_probs(), is_masked, -inf).to(dtype)
    return _fill_masked(softmax.compute_probs(), is_masked, 0).to(dtype)


def _decompose_backward(
    arguments: SoftmaxArguments, output: Tensor, grad_output: Tensor
) -> _Gradients:
    """Return what the backward operator does, for a call without `softcap`."""
    dim, layout = arguments.dim, RowLayout(output, arguments.dim)
    y = output.to(get_compute_dtype(output))
    g = grad_output.to(y.dtype)
    if arguments.mode == LOG_SOFTMAX:
        is_masked = _find_masked_classes(layout, arguments.mask, arguments.lengths)
        g = _fill_masked(g, is_masked, 0)
        grad_logits = _fill_masked(g - y.exp() * g.sum(dim, keepdim=True), is_masked, 0)
    else:
        grad_logits = multiply_or_zero(y, g - multiply_or_zero(y, g).sum(dim, keepdim=True))
    inverse = invert_temperature(
        layout, arguments.temperature, arguments.temperature_tensor, y.dtype
    )
    return _Gradients(
        grad_logits * (-inverse if arguments.mode == SOFTMIN else inverse), grad_logits
    )


_BACKWARD_CALL = BackwardCall(
    SOFTMAX_OPERATOR,
    _BACKWARD,
    ("grad_output", "input_dtype", "bias_dtype"),
    saved_names=["output"],
)
_LAYOUT = SOFTMAX_OPERATOR.layout


class SoftmaxFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Tensor:
        output = SOFTMAX_OPERATOR.call_flat_kernel(values)
        arguments = make_record(SoftmaxArguments, values)
        needs_grad = make_record(SoftmaxArguments, ctx.needs_input_grad)
        input, bias, bias_dtype = arguments.input, arguments.bias, None
        if bias is not None and needs_grad.bias:
            # A sum over broadcast dimensions is rounded once, after the last term.
            bias_dtype = bias.dtype if bias.shape == input.shape else get_compute_dtype(output)
        ctx.gradient_dtypes = input.dtype if needs_grad.input else None, bias_dtype
        ctx.needs_grad_temperature = needs_grad.temperature_tensor
        if not (arguments.softcap or needs_grad.temperature_tensor):  # The output is enough.
            values = (None,) + values[1:]
            values = values if bias is None else _LAYOUT.replace(values, bias=None)
        save_arguments(ctx, _LAYOUT, values, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        if is_backward_differentiated():
            arguments, output = load_arguments(ctx)
            if arguments.input is not None:
                return compute_vjp(ctx, _decompose_softmax, [grad_output], arguments)
            return arrange_gradients(
                ctx, _decompose_backward(arguments, output, grad_output)._asdict()
            )
        saved, dtypes = ctx.saved_tensors, ctx.gradient_dtypes
        gradients: Gradients = (None,) * len(_LAYOUT.fields)
        if dtypes != (None, None):
            gradients = _BACKWARD_CALL.compute_gradients(ctx, saved, grad_output, *dtypes)
        if not ctx.needs_grad_temperature:
            return gradients
        arguments, _ = load_arguments(ctx, saved)
        per_row = _GRAD_TEMPERATURE.call_kernel(_GradTemperatureArguments(grad_output, arguments))
        gradient = reduce_grad_temperature(per_row, arguments.temperature_tensor, arguments.dim)
        return _LAYOUT.replace(gradients, temperature_tensor=gradient)


SOFTMAX_OPERATOR.register_gradient(get_fast_apply(SoftmaxFunction), _decompose_softmax)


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


def _compute_softmax(arguments: SoftmaxArguments) -> Tensor:
    if (mask := arguments.mask) is not None:
        if mask.dtype.itemsize > 1:
            mask = mask != 0
        if mask.dim() != 1 or mask.numel() == 1:  # The operator accepts a vector along `dim`.
            mask = _expand_rank(mask, arguments.input, arguments.dim)
        arguments = arguments._replace(mask=mask)
    if (bias := arguments.bias) is not None:
        arguments = arguments._replace(bias=_expand_rank(bias, arguments.input, arguments.dim))
    return SOFTMAX_OPERATOR.dispatch(arguments)


_RULE = Rule(SOFTMAX_OPERATOR.layout, _compute_softmax, takes_jagged=True)


def _route_softmax(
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
    if type(input) is not Tensor:
        check_tensor("input", input)
    dim = get_default_softmax_dim(input) if dim is None else to_int("dim", dim)
    if dtype is not None:
        check_dtype(dtype)
    if mask is not None:
        check_tensor("mask", mask)
        if mask.is_floating_point():
            raise ValueError(f"mask must be boolean or integer, got {mask.dtype}")
    if bias is not None:
        check_tensor("bias", bias)
    if lengths is not None:
        lengths = to_integer_tensor("lengths", lengths, input)
    temperature_tensor = None
    if type(temperature) is not float or temperature != 1.0:
        temperature, temperature_tensor = split_temperature(temperature, input)
    dtype = dtype or get_probability_dtype(input)
    softcap = 0.0 if softcap is None else parse_softcap(softcap)
    threshold = tie_end_index = None
    arguments = make_record(
        SoftmaxArguments,
        (
            input,
            temperature_tensor,
            mask,
            lengths,
            threshold,
            tie_end_index,
            bias,
            dtype,
            dim,
            mode,
            temperature,
            softcap,
        ),
    )
    return _compute_softmax(arguments) if type(input) is Tensor else route(_RULE, arguments)


@make_overridable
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
        input: Floating logits. `-inf` marks a class with probability 0.
        dim: The class dimension. None is the last one, up to rank 2.
        dtype: The result's dtype.
        temperature: A scalar, or a differentiable tensor with one value or one for each row.
        mask: Zero masks a class. It broadcasts to `input`, and has its rank unless `dim` is last.
            It may also be a vector along `dim`.
        lengths: The number of leading classes that are unmasked in each row.
        softcap: Replaces `input` with `softcap * tanh(input / softcap)`.
        bias: Floating and differentiable, in any shape that `mask` may have. It may hold `-inf`.

    Returns:
        Probabilities in the shape of `input`, and in its dtype unless `dtype` is given. Masked
        classes get probability 0 and gradient 0, also in a fully masked row.

    >>> torchext.softmax(torch.tensor([[1.0, 2.0, 9.0]]), temperature=0.5, lengths=2)
    tensor([[0.1192, 0.8808, 0.0000]])
    """
    return _route_softmax(SOFTMAX, input, dim, dtype, temperature, mask, lengths, softcap, bias)


@make_overridable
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
    """The logarithm of `softmax`.

    Args:
        input, dim, dtype, temperature, mask, lengths, softcap, bias: As for `softmax`.

    Returns:
        Log-probabilities in the shape and dtype that `softmax` gives. Masked classes get `-inf`.

    >>> torchext.log_softmax(torch.zeros(3), mask=torch.tensor([True, False, True]))
    tensor([-0.6931,    -inf, -0.6931])
    """
    return _route_softmax(LOG_SOFTMAX, input, dim, dtype, temperature, mask, lengths, softcap, bias)


@make_overridable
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
    """`softmax` of `-input`.

    Args:
        input: Floating values. `+inf` marks a class with probability 0.
        dim, dtype, temperature, mask, lengths, softcap, bias: As for `softmax`.

    Returns:
        Probabilities in the shape and dtype that `softmax` gives.

    >>> torchext.softmin(torch.tensor([0.0, 1.0, torch.inf]))
    tensor([0.7311, 0.2689, 0.0000])
    """
    return _route_softmax(SOFTMIN, input, dim, dtype, temperature, mask, lengths, softcap, bias)
