"""Cross-entropy from probabilities."""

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
from torchext._decompositions import reduce_losses
from torchext._library import define_op
from torchext._ops.reduce_targets import get_checked_input
from torchext._row_layout import RowLayout, allocate_gradients
from torchext._targets import check_targets, compute_weighted_targets, get_class_indices
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._validation import (
    PerRowInt,
    Reduction,
    check_non_negative,
    get_compute_dtype,
    parse_loss_tensors,
    parse_reduction,
    to_int,
)


class FromProbsOptions(NamedTuple):
    dim: int
    ignore_index: int
    reduction: int
    eps: float


def _infer_outputs(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    row_mask: Tensor | None,
    options: FromProbsOptions,
) -> tuple[Tensor, Tensor]:
    layout = RowLayout(input, options.dim)
    check_targets(layout, target, weight, row_mask, options.ignore_index)
    return layout.allocate_loss(options.reduction, 0, get_compute_dtype(input, target))


def _infer_gradients(input: Tensor, target: Tensor, *others: Any) -> Gradients:
    *_, output_mask, options = others
    return allocate_gradients(output_mask, like=(input, target), dim=options.dim)


_TENSORS = "Tensor input, Tensor target, Tensor? weight, Tensor? row_mask"
_FROM_PROBS = define_op(
    f"cross_entropy_from_probs({_TENSORS}, ...) -> (Tensor, Tensor?)",
    FromProbsOptions,
    _infer_outputs,
)
_FROM_PROBS_BACKWARD = define_op(
    f"cross_entropy_from_probs_backward({_TENSORS}, Tensor statistics, Tensor grad_output, "
    "bool[] output_mask, ...) -> (Tensor?, Tensor?)",
    FromProbsOptions,
    _infer_gradients,
)


def _decompose_from_probs(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    row_mask: Tensor | None,
    options: FromProbsOptions,
) -> tuple[Tensor]:
    layout = RowLayout(input, options.dim)
    weighted_targets, row_weights, _ = compute_weighted_targets(
        layout, target, weight, row_mask, options.ignore_index, label_smoothing=0.0
    )
    probs = get_checked_input(
        layout,
        index=get_class_indices(target),
        row_mask=row_mask,
        ignore_index=options.ignore_index,
    )
    probs = probs.to(weighted_targets.dtype).clamp_min(options.eps)
    probs = probs.masked_fill((weighted_targets == 0) & ~probs.log().isfinite(), 1)
    losses = -(weighted_targets * probs.log()).sum(options.dim, keepdim=True)
    return (reduce_losses(layout, losses, row_weights, options.reduction),)


class CrossEntropyFromProbsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None,
        row_mask: Tensor | None,
        options: FromProbsOptions,
    ) -> tuple[Tensor]:
        tensors = input, target, weight, row_mask
        loss, statistics = call_below_autograd(_FROM_PROBS, tensors + options)
        ctx.save_for_backward(*tensors, statistics)
        ctx.options = options
        return (loss,)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> Gradients:
        *tensors, statistics = ctx.saved_tensors
        if is_backward_differentiated():
            return compute_vjp(ctx, _decompose_from_probs, (*tensors, ctx.options), [grad_loss])
        output_mask = ctx.needs_input_grad[:2]
        arguments = *tensors, statistics, grad_loss, output_mask, *ctx.options
        grad_input, grad_target = call_below_autograd(_FROM_PROBS_BACKWARD, arguments)
        return grad_input, grad_target, None, None, None


_dispatch_from_probs = register_differentiable(
    _FROM_PROBS, FromProbsOptions, CrossEntropyFromProbsFunction, _decompose_from_probs
)


def cross_entropy_from_probs(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    dim: int | None = None,
    eps: float = 0.0,
    row_mask: PerRowInt | None = None,
) -> Tensor:
    """`-sum(target * log(max(input, eps)))` for probabilities `input`.

    A probability of 0 at the label gives `inf` unless `eps` is set. The other arguments are those
    of `cross_entropy`.

    >>> torchext.cross_entropy_from_probs(torch.tensor([[0.25, 0.75]]), torch.tensor([0]))
    tensor(1.3863)
    """
    if type(input) is not Tensor and needs_redirect(input):
        return redirect_call(cross_entropy_from_probs, locals())
    dim, row_mask = parse_loss_tensors(input, target, weight, dim, row_mask)
    options = FromProbsOptions(
        dim,
        to_int("ignore_index", ignore_index),
        parse_reduction(reduction),
        check_non_negative("eps", eps),
    )
    return _dispatch_from_probs((input, target, weight, row_mask), options)[0]
