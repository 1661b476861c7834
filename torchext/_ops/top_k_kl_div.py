"""The Kullback-Leibler divergence from the log-probabilities of a few classes."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from torchext._ops.divergence import (
    DivergenceArguments,
    DivergenceParams,
    compute_divergence,
    parse_divergence,
)
from torchext._records import LogitShaped, RecordLayout
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout, raise_no_classes
from torchext._validation import PerRowInt, Reduction, check_tensor, get_compute_dtype, to_bool


class _TopKArguments(NamedTuple):
    log_probs: LogitShaped
    target_log_probs: LogitShaped
    params: DivergenceParams


def _append_remainder(log_probs: Tensor, dtype: torch.dtype) -> Tensor:
    """Append the log-probability of all other classes together."""
    probs = log_probs.double().exp()
    # Below the rounding error of the log-probabilities, the remainder is noise, by which its
    # gradient would divide. That error is proportional to the sum of p * (1 - p).
    variance = (probs.detach() * (1 - probs.detach())).sum(-1, keepdim=True)
    noise = variance.clamp_min(0) * torch.finfo(dtype).eps + torch.finfo(torch.float64).eps
    remainder = (1 - probs.sum(-1, keepdim=True)).clamp_min(noise)
    return torch.cat([log_probs.to(dtype), remainder.log().to(dtype)], -1)


def _compute_top_k_divergence(arguments: _TopKArguments, is_reversed: bool) -> Tensor:
    input, target, params = arguments
    if input.dim() == 0:
        raise_no_classes("log_probs", [])
    layout = RowLayout(input, -1, "log_probs")
    layout.check_same_shape("target_log_probs", target)
    is_padding, dtype = target == -inf, get_compute_dtype(input, target)
    if params.row_mask is not None:  # A NaN in a masked row must not reach its gradient.
        layout.check_per_row_integers(row_mask=params.row_mask)
        is_padding = is_padding | (layout.align_per_row("row_mask", params.row_mask) == 0)
    input = _append_remainder(input.masked_fill(is_padding, -inf), dtype)
    target = target if params.row_mask is None else target.masked_fill(is_padding, -inf)
    return compute_divergence(
        DivergenceArguments(input, _append_remainder(target, dtype), params), is_reversed
    )


_RULE = Rule(RecordLayout(_TopKArguments), _compute_top_k_divergence)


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
    params, is_reversed = parse_divergence(
        log_probs,
        temperature=1.0,
        softcap=None,
        target_softcap=None,
        row_mask=row_mask,
        reduction=reduction,
        beta=float(to_bool("reverse", reverse)),
    )
    return route(
        _RULE, _TopKArguments(log_probs, target_log_probs, params), is_reversed=is_reversed
    )
