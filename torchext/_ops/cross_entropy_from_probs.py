"""Cross-entropy from probabilities."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import (
    BackwardCall,
    Gradients,
    compute_vjp,
    is_backward_differentiated,
    run_and_save,
)
from torchext._decompositions import reduce_losses
from torchext._operator import Operator
from torchext._ops.reduce_targets import get_checked_input
from torchext._records import LogitShaped, OutputMask, PerRowTensor, Values, make_record
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout, allocate_gradients
from torchext._targets import check_targets, compute_weighted_targets, get_class_indices
from torchext._torch_compat import get_fast_apply
from torchext._validation import (
    PerRowInt,
    Reduction,
    get_compute_dtype,
    parse_loss_tensors,
    parse_non_negative,
    parse_reduction,
    to_int,
)


class _FromProbsArguments(NamedTuple):
    input: LogitShaped
    target: LogitShaped
    weight: Tensor | None
    row_mask: PerRowTensor | None
    dim: int
    ignore_index: int
    reduction: int
    eps: float


class _Outputs(NamedTuple):
    loss: Tensor
    saved_statistics: Tensor | None = None


class _BackwardArguments(NamedTuple):
    saved_statistics: Tensor
    grad_output: Tensor
    output_mask: OutputMask
    forward: _FromProbsArguments


class _Gradients(NamedTuple):
    input: Tensor | None
    target: Tensor | None


def _infer_outputs(arguments: _FromProbsArguments) -> _Outputs:
    input, target = arguments.input, arguments.target
    layout = RowLayout(input, arguments.dim)
    check_targets(layout, target, arguments.weight, arguments.row_mask, arguments.ignore_index)
    return _Outputs(*layout.allocate_loss(arguments.reduction, 0, get_compute_dtype(input, target)))


def _infer_gradients(arguments: _BackwardArguments) -> _Gradients:
    forward = arguments.forward
    like = forward.input, forward.target
    return _Gradients(*allocate_gradients(arguments.output_mask, like=like, dim=forward.dim))


_FROM_PROBS = Operator("cross_entropy_from_probs", _FromProbsArguments, _Outputs, _infer_outputs)
_BACKWARD = Operator(
    "cross_entropy_from_probs_backward",
    _BackwardArguments,
    _Gradients,
    _infer_gradients,
    is_backward=True,
)


def _decompose_from_probs(arguments: _FromProbsArguments) -> _Outputs:
    target, row_mask, ignore_index = arguments.target, arguments.row_mask, arguments.ignore_index
    layout = RowLayout(arguments.input, arguments.dim)
    weighted_targets, divisor_terms, _ = compute_weighted_targets(
        layout, target, arguments.weight, row_mask, ignore_index, label_smoothing=0.0
    )
    probs = get_checked_input(
        layout, index=get_class_indices(target), row_mask=row_mask, ignore_index=ignore_index
    )
    probs = probs.to(weighted_targets.dtype).clamp_min(arguments.eps)
    probs = probs.masked_fill((weighted_targets == 0) & ~probs.log().isfinite(), 1)
    losses = -(weighted_targets * probs.log()).sum(arguments.dim, keepdim=True)
    return _Outputs(reduce_losses(layout, losses, divisor_terms, arguments.reduction))


_BACKWARD_CALL = BackwardCall(_FROM_PROBS, _BACKWARD)


class CrossEntropyFromProbsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Values:
        return run_and_save(ctx, _FROM_PROBS, values)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: None) -> Gradients:
        if is_backward_differentiated():
            return compute_vjp(ctx, _decompose_from_probs, [grad_loss])
        return _BACKWARD_CALL.compute_gradients(ctx, ctx.saved_tensors, grad_loss)


_FROM_PROBS.register_gradient(get_fast_apply(CrossEntropyFromProbsFunction), _decompose_from_probs)


def _compute_loss(arguments: _FromProbsArguments) -> Tensor:
    loss, _ = _FROM_PROBS.dispatch(arguments)
    return loss


_RULE = Rule(_FROM_PROBS.layout, _compute_loss)


@make_overridable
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

    Args:
        input: Floating probabilities, with classes along `dim`.
        target, weight, ignore_index, reduction, dim, row_mask: As for `cross_entropy`.
        eps: The smallest probability. Without it, a probability of 0 at the label gives `inf`.

    Returns:
        The loss, in the shape and dtype that `cross_entropy` gives.

    >>> torchext.cross_entropy_from_probs(torch.tensor([[0.25, 0.75]]), torch.tensor([0]))
    tensor(1.3863)
    """
    dim, row_mask = parse_loss_tensors(input, target, weight, dim, row_mask)
    ignore_index, eps = to_int("ignore_index", ignore_index), parse_non_negative("eps", eps)
    arguments = make_record(
        _FromProbsArguments,
        (input, target, weight, row_mask, dim, ignore_index, parse_reduction(reduction), eps),
    )
    return _compute_loss(arguments) if type(input) is Tensor else route(_RULE, arguments)
