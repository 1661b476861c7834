"""The Kullback-Leibler divergence from the log-probabilities of a few classes."""

from math import inf

import torch
from torch import Tensor

from torchext._ops.divergence import softmax_kl_div
from torchext._routing import make_overridable
from torchext._row_layout import RowLayout, raise_no_classes
from torchext._validation import PerRowInt, Reduction, check_tensor, get_compute_dtype, to_bool


def _append_remainder(log_probs: Tensor, dtype: torch.dtype) -> Tensor:
    """Append the log-probability of all other classes together."""
    probs = log_probs.double().exp()
    # Below the rounding error of the log-probabilities, the remainder is noise, by which its
    # gradient would divide. That error is proportional to the sum of p * (1 - p).
    variance = (probs.detach() * (1 - probs.detach())).sum(-1, keepdim=True)
    noise = variance.clamp_min(0) * torch.finfo(dtype).eps + torch.finfo(torch.float64).eps
    remainder = (1 - probs.sum(-1, keepdim=True)).clamp_min(noise)
    return torch.cat([log_probs.to(dtype), remainder.log().to(dtype)], -1)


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
    if log_probs.dim() == 0:
        raise_no_classes("log_probs", [])
    layout = RowLayout(log_probs, -1, "log_probs")
    layout.check_same_shape("target_log_probs", target_log_probs)
    dtype = get_compute_dtype(log_probs, target_log_probs)
    is_padding = target_log_probs == -inf
    if isinstance(row_mask, Tensor):  # A NaN in a masked row must not reach its gradient.
        layout.check_per_row_integers(row_mask=row_mask)
        is_padding = is_padding | (layout.align_per_row("row_mask", row_mask) == 0)
    input, target = (
        _append_remainder(x.masked_fill(is_padding, -inf), dtype)
        for x in (log_probs, target_log_probs)
    )
    if to_bool("reverse", reverse):
        input, target = target, input
    return softmax_kl_div(input, target, dim=-1, row_mask=row_mask, reduction=reduction)
