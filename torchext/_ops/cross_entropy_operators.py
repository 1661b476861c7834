"""The operators of cross-entropy from logits, alone or with its softmax."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchext._autograd import (
    BackwardCall,
    Gradients,
    arrange_gradients,
    compute_vjp,
    get_output_mask,
    is_backward_differentiated,
    load_arguments,
    run_and_save,
)
from torchext._decompositions import (
    Softmax,
    apply_softcap,
    block_zeros,
    find_nan_rows,
    invert_temperature,
    make_nan_term,
    multiply_or_zero,
    reduce_losses,
)
from torchext._inplace import OverwriteGuard
from torchext._operator import Operator
from torchext._ops.reduce_targets import get_checked_input
from torchext._records import LogitShaped, OutputMask, PerRowTensor, Values
from torchext._row_layout import RowLayout, allocate_gradients
from torchext._row_statistics import (
    allocate_row_statistics,
    check_class_count,
    decompose_row_statistics,
)
from torchext._targets import check_targets, compute_weighted_targets, get_class_indices
from torchext._torch_compat import get_fast_apply
from torchext._validation import NONE, get_compute_dtype


class CrossEntropyParams(NamedTuple):
    """A cross-entropy without its logits. `CrossEntropyRecord` in the C++ has the same fields."""

    target: LogitShaped
    temperature_tensor: PerRowTensor | None = None
    weight: Tensor | None = None
    row_mask: PerRowTensor | None = None
    row_weight: PerRowTensor | None = None
    return_statistics: bool = False
    dim: int = -1
    ignore_index: int = -100
    reduction: int = NONE
    temperature: float = 1.0
    label_smoothing: float = 0.0
    softcap: float = 0.0
    z_loss: float = 0.0


class CrossEntropyArguments(NamedTuple):
    input: LogitShaped
    needs_saved_statistics: bool
    params: CrossEntropyParams


class CrossEntropyOutputs(NamedTuple):
    loss: Tensor
    row_statistics: Tensor | None = None  # See `unpack_row_statistics`.
    saved_statistics: Tensor | None = None


class WithSoftmaxArguments(NamedTuple):
    input: LogitShaped
    dtype: torch.dtype | None
    params: CrossEntropyParams


class _WithSoftmaxOutputs(NamedTuple):
    loss: Tensor
    softmax: Tensor
    saved_statistics: Tensor | None = None


class _BackwardArguments(NamedTuple):
    input: Tensor
    saved_statistics: Tensor
    grad_output: Tensor
    grad_softmax: Tensor | None
    output_mask: OutputMask
    params: CrossEntropyParams


class _Gradients(NamedTuple):
    input: Tensor | None
    target: Tensor | None
    temperature_tensor: Tensor | None  # It has a value for each row.


class _InplaceGradients(NamedTuple):
    """An unneeded one has 0 elements: PyTorch cannot functionalize an in-place None."""

    target: Tensor
    temperature_tensor: Tensor


class WithGradientArguments(NamedTuple):
    input: Tensor
    grad_output: Tensor
    output_mask: OutputMask  # For `target` and then `temperature_tensor`.
    params: CrossEntropyParams


class _WithGradientOutputs(NamedTuple):
    loss: Tensor  # It is never reduced.
    row_statistics: Tensor | None
    grad_target: Tensor | None
    grad_temperature: Tensor | None


def check_params(layout: RowLayout, params: CrossEntropyParams) -> None:
    layout.check_per_row_floats(temperature=params.temperature_tensor, row_weight=params.row_weight)
    check_targets(layout, params.target, params.weight, params.row_mask, params.ignore_index)
    if params.return_statistics:
        check_class_count(layout)


def _allocate_outputs(input: Tensor, params: CrossEntropyParams) -> CrossEntropyOutputs:
    layout, dtype = RowLayout(input, params.dim), get_compute_dtype(input, params.target)
    check_params(layout, params)
    # Each row saves row_max, tail_sum and, if its targets are dense, target_weight_sum.
    statistic_count = 3 if params.target.is_floating_point() or params.label_smoothing else 2
    loss, saved_statistics = layout.allocate_loss(params.reduction, statistic_count, dtype)
    row_statistics = allocate_row_statistics(layout, dtype) if params.return_statistics else None
    return CrossEntropyOutputs(loss, row_statistics, saved_statistics)


def _allocate_gradients(
    input: Tensor, params: CrossEntropyParams, output_mask: OutputMask
) -> _Gradients:
    return _Gradients(*allocate_gradients(output_mask, like=(input, params.target), dim=params.dim))


def _infer_outputs(arguments: CrossEntropyArguments) -> CrossEntropyOutputs:
    outputs = _allocate_outputs(arguments.input, arguments.params)
    return outputs if arguments.needs_saved_statistics else outputs._replace(saved_statistics=None)


def _infer_outputs_with_softmax(arguments: WithSoftmaxArguments) -> _WithSoftmaxOutputs:
    outputs = _allocate_outputs(arguments.input, arguments.params)
    softmax = torch.empty_like(arguments.input, dtype=arguments.dtype)
    return _WithSoftmaxOutputs(outputs.loss, softmax, outputs.saved_statistics)


def _infer_gradients(arguments: _BackwardArguments) -> _Gradients:
    return _allocate_gradients(arguments.input, arguments.params, arguments.output_mask)


def _infer_inplace_gradients(arguments: _BackwardArguments) -> _InplaceGradients:
    input, params = arguments.input, arguments.params
    _, *gradients = _allocate_gradients(input, params, [False, *arguments.output_mask])
    empty = partial(input.new_empty, 0, dtype=get_compute_dtype(input, params.target))
    return _InplaceGradients(*(empty() if x is None else x for x in gradients))


def _infer_loss_and_gradients(arguments: WithGradientArguments) -> _WithGradientOutputs:
    input, params = arguments.input, arguments.params
    outputs = _allocate_outputs(input, params._replace(reduction=NONE))
    _, *gradients = _allocate_gradients(input, params, [False, *arguments.output_mask])
    return _WithGradientOutputs(outputs.loss, outputs.row_statistics, *gradients)


CROSS_ENTROPY = Operator(
    "cross_entropy", CrossEntropyArguments, CrossEntropyOutputs, _infer_outputs
)
SOFTMAX_WITH_CROSS_ENTROPY = Operator(
    "softmax_with_cross_entropy",
    WithSoftmaxArguments,
    _WithSoftmaxOutputs,
    _infer_outputs_with_softmax,
)
_BACKWARD = Operator(
    "cross_entropy_backward", _BackwardArguments, _Gradients, _infer_gradients, is_backward=True
)
# These two write the gradient of `input` over it.
_BACKWARD_INPLACE = Operator(
    "cross_entropy_backward_",
    _BackwardArguments,
    _InplaceGradients,
    _infer_inplace_gradients,
    mutates=["input"],
)
CROSS_ENTROPY_WITH_GRADIENT = Operator(
    "cross_entropy_with_gradient_",
    WithGradientArguments,
    _WithGradientOutputs,
    _infer_loss_and_gradients,
    mutates=["input"],
)


def decompose_cross_entropy(input: Tensor, params: CrossEntropyParams) -> CrossEntropyOutputs:
    layout, dim = RowLayout(input, params.dim), params.dim
    weighted_targets, divisor_terms, valid_rows = compute_weighted_targets(
        layout,
        params.target,
        params.weight,
        params.row_mask,
        params.ignore_index,
        params.label_smoothing,
    )
    factor = valid_rows.to(weighted_targets.dtype)
    if (row_weight := params.row_weight) is not None:
        layout.check_per_row_floats(row_weight=row_weight)
        row_weight = layout.align_per_row("row_weight", row_weight.detach()).to(factor.dtype)
        factor = multiply_or_zero(factor, row_weight)
        weighted_targets = weighted_targets.masked_fill(factor == 0, 0)
    x = get_checked_input(
        layout,
        index=get_class_indices(params.target),
        temperature_tensor=params.temperature_tensor,
        row_mask=params.row_mask,
        ignore_index=params.ignore_index,
    ).to(weighted_targets.dtype)
    inverse = invert_temperature(layout, params.temperature, params.temperature_tensor, x.dtype)
    is_nan = find_nan_rows(x, dim, params.softcap)
    softmax = Softmax(apply_softcap(x.masked_fill(is_nan, 0), params.softcap), dim, inverse)
    logits, overflow_sum = softmax.split_overflow(weighted_targets)
    terms = multiply_or_zero(weighted_targets.masked_fill(is_nan, 0), logits - softmax.log_sum_exp)
    # A row of weight 0 must not produce NaN. If finite, it still gives soft labels a gradient.
    is_used = factor != 0 if params.z_loss else (weighted_targets != 0).any(dim, keepdim=True)
    nan_term = make_nan_term(is_nan & is_used, dim, x, inverse, block_zeros(weighted_targets))
    losses = -(terms.sum(dim, keepdim=True) + overflow_sum - nan_term)
    loss = reduce_losses(layout, factor * losses, divisor_terms, params.reduction)
    if params.z_loss:
        terms = params.z_loss * softmax.compute_logsumexp().masked_fill(factor == 0, 0).square()
        loss = loss + reduce_losses(
            layout, factor * (terms + nan_term), valid_rows, params.reduction
        )
    if not params.return_statistics:
        return CrossEntropyOutputs(loss)
    return CrossEntropyOutputs(loss, decompose_row_statistics(layout, softmax, valid_rows, is_nan))


def _decompose_loss(arguments: CrossEntropyArguments) -> CrossEntropyOutputs:
    return decompose_cross_entropy(arguments.input, arguments.params)


def _decompose_with_softmax(arguments: WithSoftmaxArguments) -> _WithSoftmaxOutputs:
    input, dtype, params = arguments
    loss, layout = decompose_cross_entropy(input, params).loss, RowLayout(input, params.dim)
    inverse = invert_temperature(layout, params.temperature, params.temperature_tensor, loss.dtype)
    softmax = Softmax(apply_softcap(input.to(loss.dtype), params.softcap), params.dim, inverse)
    return _WithSoftmaxOutputs(loss, softmax.compute_probs().to(dtype or input.dtype))


_LOSS_BACKWARD = BackwardCall(CROSS_ENTROPY, _BACKWARD)
_WITH_SOFTMAX_BACKWARD = BackwardCall(
    SOFTMAX_WITH_CROSS_ENTROPY, _BACKWARD, ("grad_output", "grad_softmax")
)


class CrossEntropyFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, needs_saved_statistics: bool, *params: Any) -> Values:
        needs_saved_statistics = True
        values = (input, needs_saved_statistics) + params
        outputs = _loss, row_statistics, _saved = run_and_save(ctx, CROSS_ENTROPY, values)
        if row_statistics is not None:
            ctx.mark_non_differentiable(row_statistics)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, *_: Any) -> Gradients:
        if is_backward_differentiated():
            return compute_vjp(ctx, _decompose_loss, [grad_loss])
        return _LOSS_BACKWARD.compute_gradients(ctx, ctx.saved_tensors, grad_loss)


class InplaceCrossEntropyFunction(torch.autograd.Function):
    """Overwrites the input with its gradient. It is never used with saved-tensor hooks."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, *values: Any) -> Values:
        ctx.guard = OverwriteGuard(input)
        return CrossEntropyFunction.forward(ctx, input, *values)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, *_: Any) -> Gradients:
        if is_backward_differentiated() or is_compiling():
            return CrossEntropyFunction.backward(ctx, grad_loss)
        (input, _needs_saved_statistics, params), saved_statistics = load_arguments(ctx)
        needs_grad_input, *output_mask = get_output_mask(ctx, _Gradients._fields)
        if not (needs_grad_input and ctx.guard.can_overwrite(input)):
            return CrossEntropyFunction.backward(ctx, grad_loss)
        arguments = _BackwardArguments(
            input,
            saved_statistics,
            grad_loss,
            grad_softmax=None,
            output_mask=output_mask,
            params=params,
        )
        gradients = _BACKWARD_INPLACE.call_kernel(arguments)._asdict() | {"input": input.detach()}
        ctx.guard.mark_overwritten(input)
        return arrange_gradients(ctx, gradients, params.temperature_tensor, params.dim)


class SoftmaxWithCrossEntropyFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Values:
        ctx.set_materialize_grads(False)
        outputs = loss, _softmax, _saved = run_and_save(ctx, SOFTMAX_WITH_CROSS_ENTROPY, values)
        ctx.loss_options = {"dtype": loss.dtype, "device": loss.device}
        return outputs

    @staticmethod
    def backward(
        ctx: Any, grad_loss: Tensor | None, grad_softmax: Tensor | None, _: None
    ) -> Gradients:
        if is_backward_differentiated():
            return compute_vjp(ctx, _decompose_with_softmax, [grad_loss, grad_softmax])
        grad_loss = torch.zeros((), **ctx.loss_options) if grad_loss is None else grad_loss
        return _WITH_SOFTMAX_BACKWARD.compute_gradients(
            ctx, ctx.saved_tensors, grad_loss, grad_softmax
        )


CROSS_ENTROPY.register_gradient(get_fast_apply(CrossEntropyFunction), _decompose_loss)
SOFTMAX_WITH_CROSS_ENTROPY.register_gradient(
    get_fast_apply(SoftmaxWithCrossEntropyFunction), _decompose_with_softmax
)
apply_inplace_cross_entropy = get_fast_apply(InplaceCrossEntropyFunction)
