"""The Kullback-Leibler divergence from the log-probabilities of a few classes."""

from math import inf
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
from torchext._decompositions import make_row_mask, reduce_losses
from torchext._operator import Operator
from torchext._records import LogitShaped, OutputMask, PerRowTensor, Values
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout, allocate_gradients, raise_no_classes
from torchext._torch_compat import get_fast_apply
from torchext._validation import (
    PerRowInt,
    Reduction,
    check_tensor,
    get_compute_dtype,
    parse_reduction,
    to_bool,
    to_integer_tensor,
)

_MIN_REMAINDER, _NOISE_FACTOR = 1e-30, 16


class _TopKArguments(NamedTuple):
    log_probs: LogitShaped
    target_log_probs: LogitShaped
    row_mask: PerRowTensor | None
    dim: int
    reduction: int
    is_reversed: bool


class _Outputs(NamedTuple):
    loss: Tensor
    saved_statistics: Tensor | None = None


class _BackwardArguments(NamedTuple):
    saved_statistics: Tensor
    grad_output: Tensor
    output_mask: OutputMask
    forward: _TopKArguments


class _Gradients(NamedTuple):
    log_probs: Tensor | None
    target_log_probs: Tensor | None


def _check_tensors(arguments: _TopKArguments) -> RowLayout:
    if arguments.log_probs.dim() == 0:
        raise_no_classes("log_probs", [])
    layout = RowLayout(arguments.log_probs, arguments.dim, "log_probs")
    layout.check_same_shape("target_log_probs", arguments.target_log_probs)
    layout.check_per_row_integers(row_mask=arguments.row_mask)
    return layout


def _infer_outputs(arguments: _TopKArguments) -> _Outputs:
    dtype = get_compute_dtype(arguments.log_probs, arguments.target_log_probs)
    return _Outputs(*_check_tensors(arguments).allocate_loss(arguments.reduction, 1, dtype))


def _infer_gradients(arguments: _BackwardArguments) -> _Gradients:
    like = arguments.forward.log_probs, arguments.forward.target_log_probs
    return _Gradients(*allocate_gradients(arguments.output_mask, like=like, dim=-1))


_TOP_K_KL_DIV = Operator("top_k_kl_div", _TopKArguments, _Outputs, _infer_outputs)
_BACKWARD = Operator(
    "top_k_kl_div_backward", _BackwardArguments, _Gradients, _infer_gradients, is_backward=True
)


def _compute_remainder(log_probs: Tensor) -> tuple[Tensor, Tensor]:
    """Also return whether it is only a rounding error. See TopKKlDiv in the C++."""
    is_large = log_probs.exp() > 0.5
    terms = torch.where(is_large, log_probs.expm1(), log_probs.exp())
    remainder = (1 - is_large.sum(-1, keepdim=True)) - terms.sum(-1, keepdim=True)
    error = terms.detach().abs().sum(-1, keepdim=True) * torch.finfo(terms.dtype).eps
    bounded = remainder.detach().clamp_min(error + _MIN_REMAINDER)
    is_noise = bounded < (error + _MIN_REMAINDER) * _NOISE_FACTOR
    return bounded + (remainder - remainder.detach()), is_noise


def _compute_remainder_term(log_p: Tensor, log_q: Tensor) -> Tensor:
    (p, _), (q, is_q_noise) = _compute_remainder(log_p), _compute_remainder(log_q)
    value = (p * (p.log() - q.log())).detach()
    # For the derivatives, this raises q to bound a ratio that has a rounding error in it.
    noise = _NOISE_FACTOR * torch.finfo(p.dtype).eps
    raised = torch.maximum(torch.where(p < noise, p, p * is_q_noise * (noise / 2)), q).detach()
    term = p * (p.log() - (raised + (q - q.detach())).log())
    return value + (term - term.detach())


def _decompose_top_k_kl_div(arguments: _TopKArguments) -> _Outputs:
    layout, sides = _check_tensors(arguments), (arguments.target_log_probs, arguments.log_probs)
    valid_rows, dtype = make_row_mask(layout, arguments.row_mask), get_compute_dtype(*sides)
    is_padding = (arguments.target_log_probs == -inf) | ~valid_rows
    sides = sides[::-1] if arguments.is_reversed else sides
    log_p, log_q = (x.to(dtype).masked_fill(is_padding, -inf) for x in sides)
    losses = (log_p.exp() * (log_p - log_q).masked_fill(log_p.exp() == 0, 0)).sum(-1, keepdim=True)
    losses = losses + _compute_remainder_term(log_p, log_q)
    losses = losses - losses.detach().clamp_max(0)  # Rounding must not make it negative.
    return _Outputs(reduce_losses(layout, losses, valid_rows, arguments.reduction))


_BACKWARD_CALL = BackwardCall(_TOP_K_KL_DIV, _BACKWARD)


class TopKKlDivFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Values:
        return run_and_save(ctx, _TOP_K_KL_DIV, values)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: None) -> Gradients:
        if is_backward_differentiated():
            return compute_vjp(ctx, _decompose_top_k_kl_div, [grad_loss])
        return _BACKWARD_CALL.compute_gradients(ctx, ctx.saved_tensors, grad_loss)


_TOP_K_KL_DIV.register_gradient(get_fast_apply(TopKKlDivFunction), _decompose_top_k_kl_div)


def _compute_loss(arguments: _TopKArguments) -> Tensor:
    loss, _ = _TOP_K_KL_DIV.dispatch(arguments)
    return loss


_RULE = Rule(_TOP_K_KL_DIV.layout, _compute_loss)


@make_overridable
def top_k_kl_div(
    log_probs: Tensor,
    target_log_probs: Tensor,
    *,
    reverse: bool = False,
    row_mask: PerRowInt | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`KL(target || input)` over K classes, with all other classes together as one more.

    Args:
        log_probs: A student's floating log-probabilities of K classes, along the last dimension.
        target_log_probs: A teacher's, of the same classes. An entry of `-inf` is padding, whatever
            `log_probs` has there.
        reverse: Gives `KL(input || target)`.
        row_mask, reduction: As for `softmax_kl_div`.

    Returns:
        What `softmax_kl_div` returns. Both arguments are differentiable.

    >>> student, teacher = torch.tensor([[0.25, 0.25]]), torch.tensor([[0.5, 0.5]])
    >>> torchext.top_k_kl_div(student.log(), teacher.log())
    tensor(0.6931)
    """
    check_tensor("log_probs", log_probs)
    check_tensor("target_log_probs", target_log_probs)
    arguments = _TopKArguments(
        log_probs,
        target_log_probs,
        to_integer_tensor("row_mask", row_mask, log_probs),
        dim=-1,
        reduction=parse_reduction(reduction),
        is_reversed=to_bool("reverse", reverse),
    )
    return route(_RULE, arguments)
