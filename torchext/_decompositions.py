"""The ATen building blocks of the decompositions, which serve `torch.func` and double backward.

Infinities are masked before they meet arithmetic, since autograd multiplies them by 0.
"""

from math import inf, nan

import torch
from torch import Tensor

from torchext._row_layout import RowLayout
from torchext._validation import MEAN, NONE


def invert_temperature(
    layout: RowLayout, scalar: float, tensor: Tensor | None, dtype: torch.dtype
) -> Tensor | float:
    """Return 1 / temperature, after the same clamping as in the kernels."""
    lowest = torch.finfo(dtype).tiny
    highest = 0.25 / lowest
    if tensor is None:
        return 1 / min(max(scalar, lowest), highest)
    tensor = layout.align_per_row("temperature", tensor)
    clamped = tensor.detach().to(dtype).clamp(lowest, highest)
    differentiable = clamped + (tensor - tensor.detach()).to(dtype)
    # The backward pass of a single reciprocal squares it, which overflows.
    return clamped / differentiable * clamped.reciprocal()


def find_row_max(x: Tensor, dim: int) -> Tensor:
    """Return each row's maximum as a constant. It is NaN if the row has NaN."""
    x = x.detach()
    return x.amax(dim, keepdim=True) if x.numel() else x.sum(dim, keepdim=True)


def apply_softcap(x: Tensor, softcap: float) -> Tensor:
    if not softcap:
        return x
    return softcap * torch.tanh(x / softcap) + x.detach().masked_fill(x != -inf, 0)


def find_nan_rows(x: Tensor, dim: int, softcap: float = 0.0) -> Tensor:
    """Return True for each row whose softmax is NaN."""
    return ~apply_softcap(find_row_max(x, dim), softcap).isfinite()


def make_nan_term(is_nan: Tensor, dim: int, *inputs: Tensor | float) -> Tensor:
    """Return NaN where `is_nan`, and 0 elsewhere, as a function of the rows of `inputs`.

    As in the kernels, its gradient is NaN unless grad_output is 0. Multiplying by NaN cannot do
    that, so the factors below first overflow any non-zero value and then multiply it by 0, in
    forward and in reverse order.
    """
    term = torch.where(
        is_nan, sum(x.sum(dim, True) if x.dim() else x for x in inputs if isinstance(x, Tensor)), 0
    )
    overflow = [torch.finfo(term.dtype).max] * 3
    for factor in *overflow, 0.0, *overflow:
        term = term * factor
    return torch.where(is_nan, term + nan, 0)


def block_zeros(x: Tensor) -> Tensor:
    """Return `x`, but pass no derivative through its zeros, not even an infinite one."""
    return x.masked_fill(x == 0, 0)


class Softmax:
    """The softmax of `x * inverse_temperature` along `dim`, which is `exp(logits) / sum_exp`."""

    def __init__(self, x: Tensor, dim: int, inverse_temperature: Tensor | float) -> None:
        row_max = find_row_max(x, dim)
        self._dim, self._inverse_temperature = dim, inverse_temperature
        self.shifted_input = x - row_max
        if isinstance(inverse_temperature, Tensor):
            self.logits, self._offset = self._scale(row_max, dim, inverse_temperature)
        else:
            self.logits = self.shifted_input * inverse_temperature
            self._offset = row_max * inverse_temperature
        self._isolate_maximum()
        self._exp = block_zeros(self.logits.exp())
        # Small terms lose their precision in a sum that includes the maximum's 1.
        ones = self._exp.detach().floor()
        tail_sum = (self._exp - ones).sum(dim, keepdim=True) + (ones.sum(dim, keepdim=True) - 1)
        tail_sum = tail_sum.masked_fill(tail_sum == -1, nan)  # A row without classes.
        self.sum_exp, self.log_sum_exp = 1 + tail_sum, tail_sum.log1p()

    def _isolate_maximum(self) -> None:
        """In a confident row, make the logits relative to the maximum's, which is 0.

        Its gradient is then the sum of the others', and not a difference of two values near 1.
        """
        constant = self.logits.detach()
        is_pivot = (constant == 0) & (constant.exp().sum(self._dim, keepdim=True) < 1.5)
        self._pivot = self.logits.masked_fill(~is_pivot, 0).sum(self._dim, keepdim=True)
        self.logits = (self.logits - self._pivot).masked_fill(is_pivot, 0)
        self._offset = self._offset + self._pivot

    def _scale(self, row_max: Tensor, dim: int, factor: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and what was subtracted from them.

        The derivative with respect to `factor` comes from a separate term of value 0, which is
        finite and centered as in the kernels.
        """
        constant = factor.detach()
        variation = factor - constant
        logits = self.shifted_input * constant
        finite = self.shifted_input.masked_fill(logits == -inf, 0)
        exp = logits.detach().exp()
        mean = (exp / exp.sum(dim, keepdim=True) * finite.detach()).sum(dim, keepdim=True)
        return (
            logits + (finite - mean) * variation,
            row_max * constant + (row_max + mean) * variation,
        )

    def split_overflow(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits with 0 for each weighted one that overflowed, and their weighted sum.

        As in the kernels, that sum is divided by the temperature last, so it can be finite.
        """
        is_overflow = (self.logits == -inf) & (self.shifted_input > -inf) & (weights != 0)
        weights = weights.masked_fill(~is_overflow, 0)
        terms = weights * self.shifted_input.masked_fill(~is_overflow, 0)
        weighted_sum = terms.sum(self._dim, keepdim=True) * self._inverse_temperature
        weighted_sum = weighted_sum - weights.sum(self._dim, keepdim=True) * self._pivot
        return self.logits.masked_fill(is_overflow, 0), weighted_sum

    def compute_probs(self) -> Tensor:
        return block_zeros(self._exp / self.sum_exp)

    def compute_log_probs(self) -> Tensor:
        return self.logits - self.log_sum_exp

    def compute_logsumexp(self) -> Tensor:
        return self._offset + self.log_sum_exp


def compute_expectation(probs: Tensor, value: Tensor, dim: int) -> Tensor:
    """Return `sum(probs * value)` for a softmax, whose zeros have no derivative either."""
    value = value.masked_fill(probs == 0, 0)
    # Centering keeps a large mean from cancelling in the softmax's backward pass.
    center = (probs * value).detach().sum(dim, keepdim=True).nan_to_num(0, 0, 0)
    return (probs * (value - center)).sum(dim, keepdim=True) + center


def multiply_or_zero(weight: Tensor, value: Tensor) -> Tensor:
    """weight * value, where a weight of 0 gives 0 even if the value is not finite."""
    return weight * torch.where((weight == 0) & ~value.isfinite(), 0, value)


def make_row_mask(layout: RowLayout, row_mask: Tensor | None) -> Tensor:
    """Return True for each valid row, with size 1 at `dim`."""
    shape = [*layout.row_shape[: layout.dim], 1, *layout.row_shape[layout.dim :]]
    valid_rows = torch.ones(shape, dtype=torch.bool, device=layout.input.device)
    if row_mask is None:
        return valid_rows
    return valid_rows & (layout.align_per_row("row_mask", row_mask) != 0)


def make_class_indices(layout: RowLayout) -> Tensor:
    indices = torch.arange(layout.class_count, device=layout.input.device)
    return layout.align_per_class("indices", indices)


def make_prefix_mask(layout: RowLayout, lengths: Tensor) -> Tensor:
    return make_class_indices(layout) < layout.align_per_row("lengths", lengths).long()


def apply_threshold(
    layout: RowLayout, x: Tensor, threshold: Tensor | None, tie_end_index: Tensor | None
) -> Tensor:
    """Mask the classes that a sampling filter removes."""
    if threshold is None or tie_end_index is None:
        return x
    threshold = layout.align_per_row("threshold", threshold)
    is_masked = (x < threshold) | ((x == threshold) & ~make_prefix_mask(layout, tie_end_index))
    # A row that cannot be sampled has the threshold +inf. Its gradient must be NaN, not masked.
    return x.masked_fill(is_masked & (threshold < inf), -inf)


def reduce_losses(
    layout: RowLayout, losses: Tensor, divisor_terms: Tensor, reduction: int
) -> Tensor:
    """Reduce per-row losses that have size 1 at `dim`."""
    if reduction == NONE:
        return losses.reshape(layout.row_shape)
    if reduction != MEAN:
        return losses.sum()
    divisor = divisor_terms.sum()
    return losses.sum().masked_fill(divisor == 0, 0) / divisor.masked_fill(divisor == 0, 1)
