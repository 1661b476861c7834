"""Cross-entropy from logits, alone or with its softmax."""

from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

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
    block_zeros,
    find_nan_rows,
    invert_temperature,
    make_nan_term,
    multiply_or_zero,
    reduce_losses,
)
from torchext._inplace import OverwriteGuard, can_overwrite, check_overwritable
from torchext._library import define_op
from torchext._ops.reduce_targets import get_checked_input
from torchext._row_layout import RowLayout, allocate_gradients, reduce_grad_temperature
from torchext._row_statistics import (
    RowStatistics,
    allocate_row_statistics,
    decompose_row_statistics,
    unpack_row_statistics,
)
from torchext._targets import check_targets, compute_weighted_targets, get_class_indices
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._torch_compat import get_fast_apply, is_transform_active
from torchext._validation import (
    MEAN,
    NONE,
    SUM,
    PerRow,
    PerRowInt,
    Reduction,
    check_non_negative,
    check_unit_interval,
    get_compute_dtype,
    get_probability_dtype,
    parse_loss_tensors,
    parse_reduction,
    parse_row_weight,
    parse_softcap,
    split_temperature,
    to_bool,
    to_int,
)


class LossOptions(NamedTuple):
    """The last parameters of every cross-entropy schema. A C++ struct has the same name."""

    ignore_index: int = -100
    reduction: int = NONE
    temperature: float = 1.0
    label_smoothing: float = 0.0
    softcap: float = 0.0
    z_loss: float = 0.0


_DEFAULT_OPTIONS = tuple(LossOptions(reduction=code) for code in (NONE, MEAN, SUM))


def parse_loss_options(
    ignore_index: int,
    reduction: str,
    temperature: float,
    label_smoothing: float,
    softcap: float | None,
    z_loss: float,
) -> LossOptions:
    """`temperature` is the scalar of `split_temperature`."""
    code, are_floats = parse_reduction(reduction), type(label_smoothing) is float is type(z_loss)
    # Checking defaults and constructing the tuple would take a tenth of a small call's time.
    if softcap is None and are_floats and label_smoothing == 0.0 and z_loss == 0.0:
        if type(ignore_index) is int and ignore_index == -100 and temperature == 1.0:
            return _DEFAULT_OPTIONS[code]
        softcap = 0.0
    else:
        label_smoothing = check_unit_interval("label_smoothing", label_smoothing)
        softcap, z_loss = parse_softcap(softcap), check_non_negative("z_loss", z_loss)
    ignore_index = to_int("ignore_index", ignore_index)
    return LossOptions(ignore_index, code, temperature, label_smoothing, softcap, z_loss)


def get_statistic_count(target: Tensor, options: LossOptions) -> int:
    """Each row saves row_max, tail_sum and, if its targets are dense, target_weight_sum."""
    return 3 if target.is_floating_point() or options.label_smoothing else 2


def _infer_outputs(
    input: Tensor,
    target: Tensor,
    temperature_tensor: Tensor | None,
    weight: Tensor | None,
    row_mask: Tensor | None,
    row_weight: Tensor | None,
    return_statistics: bool,
    save_statistics: bool,
    dim: int,
    options: LossOptions,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    layout, dtype = RowLayout(input, dim), get_compute_dtype(input, target)
    layout.check_per_row_floats(temperature=temperature_tensor, row_weight=row_weight)
    check_targets(layout, target, weight, row_mask, options.ignore_index)
    statistic_count = get_statistic_count(target, options)
    loss, statistics = layout.allocate_loss(options.reduction, statistic_count, dtype)
    row_statistics = allocate_row_statistics(layout, dtype) if return_statistics else None
    return loss, row_statistics, statistics if save_statistics else None


def _infer_outputs_with_softmax(input: Tensor, *others: Any) -> tuple[Tensor, Tensor, Any]:
    *tensors, dtype, dim, options = others
    loss, _, statistics = _infer_outputs(input, *tensors, False, True, dim, options)  # type: ignore[call-arg]
    return loss, torch.empty_like(input, dtype=dtype), statistics


def _infer_gradients(input: Tensor, target: Tensor, *others: Any) -> Gradients:
    *_, output_mask, dim, _options = others
    return allocate_gradients(output_mask, like=(input, target), dim=dim)


def _infer_inplace_gradients(input: Tensor, target: Tensor, *others: Any) -> Gradients:
    *_, output_mask, dim, _options = others
    _, *gradients = allocate_gradients([False, *output_mask], like=(input, target), dim=dim)
    empty = partial(input.new_empty, 0, dtype=get_compute_dtype(input, target))
    return tuple(empty() if gradient is None else gradient for gradient in gradients)


def _infer_loss_and_gradient(input: Tensor, target: Tensor, *others: Any) -> Gradients:
    *_, return_statistics, output_mask, dim, _options = others
    layout, dtype = RowLayout(input, dim), get_compute_dtype(input, target)
    _, *gradients = allocate_gradients([False, *output_mask], like=(input, target), dim=dim)
    row_statistics = allocate_row_statistics(layout, dtype) if return_statistics else None
    return layout.allocate_per_row(dtype), row_statistics, *gradients


_TENSORS = (
    "Tensor target, Tensor? temperature_tensor, Tensor? weight, Tensor? row_mask, "
    "Tensor? row_weight"
)

# Returns the loss, the packed row statistics, and the statistics for the backward pass.
CROSS_ENTROPY = define_op(
    f"cross_entropy(Tensor input, {_TENSORS}, bool return_statistics, bool save_statistics, "
    "int dim, ...) -> (Tensor, Tensor?, Tensor?)",
    LossOptions,
    _infer_outputs,
)
# Returns the loss, the softmax and the statistics.
_SOFTMAX_WITH_CROSS_ENTROPY = define_op(
    f"softmax_with_cross_entropy(Tensor input, {_TENSORS}, ScalarType? dtype, int dim, ...) "
    "-> (Tensor, Tensor, Tensor?)",
    LossOptions,
    _infer_outputs_with_softmax,
)
# Returns the gradients of the input, the target and each row's temperature.
CROSS_ENTROPY_BACKWARD = define_op(
    f"cross_entropy_backward(Tensor input, {_TENSORS}, Tensor statistics, Tensor grad_output, "
    "Tensor? grad_softmax, bool[] output_mask, int dim, ...) -> (Tensor?, Tensor?, Tensor?)",
    LossOptions,
    _infer_gradients,
)
# Writes the first of those over the input. An unneeded gradient has 0 elements.
_CROSS_ENTROPY_BACKWARD_INPLACE = define_op(
    f"cross_entropy_backward_(Tensor(a!) input, {_TENSORS}, Tensor statistics, "
    "Tensor grad_output, bool[] output_mask, int dim, ...) -> (Tensor, Tensor)",
    LossOptions,
    _infer_inplace_gradients,
)
# Writes the input's gradient over it. Returns each row's loss, the packed row statistics, and the
# gradients of the target and each row's temperature.
CROSS_ENTROPY_WITH_GRADIENT = define_op(
    f"cross_entropy_with_gradient_(Tensor(a!) input, {_TENSORS}, Tensor grad_output, "
    "bool return_statistics, bool[] output_mask, int dim, ...) "
    "-> (Tensor, Tensor?, Tensor?, Tensor?)",
    LossOptions,
    _infer_loss_and_gradient,
)


def decompose_cross_entropy(
    input: Tensor,
    target: Tensor,
    temperature_tensor: Tensor | None,
    weight: Tensor | None,
    row_mask: Tensor | None,
    row_weight: Tensor | None,
    return_statistics: bool,
    save_statistics: bool,
    dim: int,
    options: LossOptions,
) -> tuple[Tensor, Tensor | None]:
    layout = RowLayout(input, dim)
    weighted_targets, row_weights, valid_rows = compute_weighted_targets(
        layout, target, weight, row_mask, options.ignore_index, options.label_smoothing
    )
    factor = valid_rows.to(weighted_targets.dtype)
    if row_weight is not None:
        layout.check_per_row_floats(row_weight=row_weight)
        row_weight = layout.align_per_row("row_weight", row_weight.detach()).to(factor.dtype)
        factor = multiply_or_zero(factor, row_weight)
        weighted_targets = weighted_targets.masked_fill(factor == 0, 0)
    x = get_checked_input(
        layout,
        index=get_class_indices(target),
        temperature_tensor=temperature_tensor,
        row_mask=row_mask,
        ignore_index=options.ignore_index,
    ).to(weighted_targets.dtype)
    inverse = invert_temperature(layout, options.temperature, temperature_tensor, x.dtype)
    is_nan = find_nan_rows(x, dim, options.softcap)
    softmax = Softmax(apply_softcap(x.masked_fill(is_nan, 0), options.softcap), dim, inverse)
    logits, overflow_sum = softmax.split_overflow(weighted_targets)
    terms = multiply_or_zero(weighted_targets.masked_fill(is_nan, 0), logits - softmax.log_sum_exp)
    # A row of weight 0 must not produce NaN. If finite, it still gives soft labels a gradient.
    is_used = factor != 0 if options.z_loss else (weighted_targets != 0).any(dim, keepdim=True)
    nan_term = make_nan_term(is_nan & is_used, dim, x, inverse, block_zeros(weighted_targets))
    losses = -(terms.sum(dim, keepdim=True) + overflow_sum - nan_term)
    loss = reduce_losses(layout, factor * losses, row_weights, options.reduction)
    if options.z_loss:
        terms = options.z_loss * softmax.compute_logsumexp().masked_fill(factor == 0, 0).square()
        loss = loss + reduce_losses(
            layout, factor * (terms + nan_term), valid_rows, options.reduction
        )
    if not return_statistics:
        return loss, None
    return loss, decompose_row_statistics(layout, softmax, valid_rows, is_nan)


def _decompose_with_softmax(
    input: Tensor,
    target: Tensor,
    temperature_tensor: Tensor | None,
    weight: Tensor | None,
    row_mask: Tensor | None,
    row_weight: Tensor | None,
    dtype: torch.dtype | None,
    dim: int,
    options: LossOptions,
) -> tuple[Tensor, Tensor]:
    loss, _ = decompose_cross_entropy(
        input, target, temperature_tensor, weight, row_mask, row_weight, False, False, dim, options
    )
    inverse = invert_temperature(
        RowLayout(input, dim), options.temperature, temperature_tensor, loss.dtype
    )
    softmax = Softmax(apply_softcap(input.to(loss.dtype), options.softcap), dim, inverse)
    return loss, softmax.compute_probs().to(dtype or input.dtype)


def _compute_gradients(
    ctx: Any, grad_loss: Tensor | None, grad_softmax: Tensor | None
) -> Gradients:
    saved = _, _, temperature_tensor, _, _, _, statistics = ctx.saved_tensors
    if grad_loss is None:
        grad_loss = statistics.new_zeros(())
    output_mask = ctx.needs_input_grad[:3]
    arguments = *saved, grad_loss, grad_softmax, output_mask, ctx.dim, *ctx.options
    grad_input, grad_target, per_row = call_below_autograd(CROSS_ENTROPY_BACKWARD, arguments)
    grad_temperature = reduce_grad_temperature(per_row, temperature_tensor, ctx.dim)
    return grad_input, grad_target, grad_temperature, None, None, None, None, None, None, None


class CrossEntropyFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        temperature_tensor: Tensor | None,
        weight: Tensor | None,
        row_mask: Tensor | None,
        row_weight: Tensor | None,
        return_statistics: bool,
        save_statistics: bool,
        dim: int,
        options: LossOptions,
    ) -> tuple[Tensor, Tensor | None]:
        tensors = input, target, temperature_tensor, weight, row_mask, row_weight
        arguments = *tensors, return_statistics, True, dim, *options
        loss, row_statistics, statistics = call_below_autograd(CROSS_ENTROPY, arguments)
        ctx.save_for_backward(*tensors, statistics)
        ctx.dim, ctx.options = dim, options
        if return_statistics:
            ctx.mark_non_differentiable(row_statistics)
        return loss, row_statistics

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Any) -> Gradients:
        if is_backward_differentiated():
            *tensors, _statistics = ctx.saved_tensors
            arguments = *tensors, False, False, ctx.dim, ctx.options
            return compute_vjp(ctx, decompose_cross_entropy, arguments, [grad_loss])
        return _compute_gradients(ctx, grad_loss, None)


class InplaceCrossEntropyFunction(CrossEntropyFunction):
    """Overwrites the input with its gradient."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, *others: Any) -> tuple[Tensor, Tensor | None]:
        ctx.guard = OverwriteGuard(input)
        return CrossEntropyFunction.forward(ctx, input, *others)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: Any) -> Gradients:
        needs_grad_input, *output_mask = ctx.needs_input_grad[:3]
        if not needs_grad_input or is_backward_differentiated() or is_compiling():
            return CrossEntropyFunction.backward(ctx, grad_loss, None)
        saved = input, _target, temperature_tensor, *_others = ctx.saved_tensors
        if not ctx.guard.can_overwrite(input):
            return CrossEntropyFunction.backward(ctx, grad_loss, None)
        arguments = *saved, grad_loss, output_mask, ctx.dim, *ctx.options
        gradients = call_below_autograd(_CROSS_ENTROPY_BACKWARD_INPLACE, arguments)
        ctx.guard.mark_overwritten(input)
        grad_target, grad_temperature = (
            x if is_needed else None for x, is_needed in zip(gradients, output_mask, strict=True)
        )
        grad_temperature = reduce_grad_temperature(grad_temperature, temperature_tensor, ctx.dim)
        return input.detach(), grad_target, grad_temperature, *[None] * 7


class SoftmaxWithCrossEntropyFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        temperature_tensor: Tensor | None,
        weight: Tensor | None,
        row_mask: Tensor | None,
        row_weight: Tensor | None,
        dtype: torch.dtype | None,
        dim: int,
        options: LossOptions,
    ) -> tuple[Tensor, Tensor]:
        tensors = input, target, temperature_tensor, weight, row_mask, row_weight
        arguments = *tensors, dtype, dim, *options
        loss, softmax, statistics = call_below_autograd(_SOFTMAX_WITH_CROSS_ENTROPY, arguments)
        ctx.save_for_backward(*tensors, statistics)
        ctx.dtype, ctx.dim, ctx.options = dtype, dim, options
        ctx.set_materialize_grads(False)
        return loss, softmax

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, grad_softmax: Tensor | None) -> Gradients:
        if is_backward_differentiated():
            *tensors, _statistics = ctx.saved_tensors
            arguments = *tensors, ctx.dtype, ctx.dim, ctx.options
            return compute_vjp(ctx, _decompose_with_softmax, arguments, [grad_loss, grad_softmax])
        return _compute_gradients(ctx, grad_loss, grad_softmax)


_dispatch_cross_entropy = register_differentiable(
    CROSS_ENTROPY, LossOptions, CrossEntropyFunction, decompose_cross_entropy
)
_dispatch_with_softmax = register_differentiable(
    _SOFTMAX_WITH_CROSS_ENTROPY,
    LossOptions,
    SoftmaxWithCrossEntropyFunction,
    _decompose_with_softmax,
)
_apply_inplace = get_fast_apply(InplaceCrossEntropyFunction)


class _Keywords(TypedDict, total=False):
    ignore_index: int
    reduction: Reduction
    label_smoothing: float
    dim: int | None
    temperature: PerRow
    softcap: float | None
    z_loss: float
    row_mask: PerRowInt | None
    row_weight: PerRow | None
    inplace_backward: bool


@overload
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = ...,
    *,
    return_statistics: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = ...,
    *,
    return_statistics: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Tensor, RowStatistics]: ...
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    row_mask: PerRowInt | None = None,
    row_weight: PerRow | None = None,
    inplace_backward: bool = False,
    return_statistics: bool = False,
) -> Tensor | tuple[Tensor, RowStatistics]:
    """A drop-in for `torch.nn.functional.cross_entropy`. The loss is float32 for 16-bit input.

    Args:
        input: Logits.
        target: Integer class indices, in the row shape or with size 1 at `dim`; or floating soft
            labels in the shape of `input`, which are differentiable and need not sum to 1.
        weight: One weight for each class.
        ignore_index: Rows with this label are ignored.
        reduction: "none", "mean" or "sum". A mean over zero rows is 0.
        label_smoothing: The fraction of each label that is distributed over all classes.
        dim: The class dimension. None is 1, or 0 for a vector.
        temperature: A scalar, or a differentiable tensor with one value or one for each row.
        softcap: Logits become `softcap * tanh(input / softcap)` before the temperature.
        z_loss: Adds `z_loss * logsumexp(logits)**2` for each valid row.
        row_mask: Zero marks a row to ignore.
        row_weight: Multiplies each row's loss, and does not change the divisor of a mean.
        inplace_backward: In eager mode, the backward pass overwrites `input` with its gradient,
            unless another part of the graph may need it, as under checkpointing.
        return_statistics: Also return each row's argmax, logsumexp and entropy, without gradients.

    >>> logits = torch.tensor([[[2.0, 0.0], [0.0, 1.0]]])  # batch, position, class
    >>> torchext.cross_entropy(logits, torch.tensor([[0, -100]]), dim=-1)
    tensor(0.1269)
    """
    if type(input) is not Tensor and needs_redirect(input):
        return redirect_call(cross_entropy, locals())
    dim, row_mask = parse_loss_tensors(input, target, weight, dim, row_mask)
    temperature, temperature_tensor = split_temperature(temperature, input)
    options = parse_loss_options(
        ignore_index, reduction, temperature, label_smoothing, softcap, z_loss
    )
    if row_weight is not None:
        row_weight = parse_row_weight(row_weight, input)
    if return_statistics is not False:
        return_statistics = to_bool("return_statistics", return_statistics)
    arguments = (
        input,
        target,
        temperature_tensor,
        weight,
        row_mask,
        row_weight,
        return_statistics,
        False,  # The autograd.Function requests the statistics for the backward pass.
        dim,
    )
    if (
        inplace_backward is not False
        and to_bool("inplace_backward", inplace_backward)
        and not (is_compiling() or is_transform_active())
    ):
        check_overwritable(input, target)
        inplace_backward = can_overwrite(input, arguments[1:6])
    else:
        inplace_backward = False
    if inplace_backward:
        outputs = _apply_inplace(*arguments, options)
    else:
        outputs = _dispatch_cross_entropy(arguments, options)
    if not return_statistics:
        return outputs[0]
    row_shape = [size for d, size in enumerate(input.shape) if d != dim % input.dim()]
    return outputs[0], unpack_row_statistics(outputs[1], row_shape)


def softmax_with_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    row_mask: PerRowInt | None = None,
    row_weight: PerRow | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `cross_entropy` and the softmax of every row, from one read of `input`.

    Gradients flow through both results.

    >>> torchext.softmax_with_cross_entropy(torch.tensor([[2.0, 0.0]]), torch.tensor([0]))
    (tensor(0.1269), tensor([[0.8808, 0.1192]]))
    """
    if type(input) is not Tensor and needs_redirect(input):
        return redirect_call(softmax_with_cross_entropy, locals())
    dim, row_mask = parse_loss_tensors(input, target, weight, dim, row_mask)
    temperature, temperature_tensor = split_temperature(temperature, input)
    options = parse_loss_options(
        ignore_index, reduction, temperature, label_smoothing, softcap, z_loss
    )
    tensors = (
        input,
        target,
        temperature_tensor,
        weight,
        row_mask,
        parse_row_weight(row_weight, input),
    )
    outputs = _dispatch_with_softmax((*tensors, get_probability_dtype(input), dim), options)
    return outputs[:2]
