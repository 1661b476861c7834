"""Log-probabilities over a support: a short list of classes for each row."""

from math import inf
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchext._ops.reduce_targets import check_data
from torchext._row_layout import RowLayout


class Support(NamedTuple):
    """Each tensor has the row shape and then one more dimension."""

    classes: Tensor  # They are ascending. Padding is -1, and so are duplicates and ignored rows.
    index: Tensor  # It has the position in `classes` of each class index, or -1 for none.
    is_excluded: Tensor  # It marks each class index that is neither ignored nor in the support.
    padding_logit: Tensor  # It is -inf, and depends on the checks so that a compiler keeps them.

    def mask_logits(self, logits: Tensor) -> Tensor:
        """`logits` has one for each of `classes`."""
        return torch.where(self.classes >= 0, logits, self.padding_logit)

    def mask_log_probs(self, log_probs: Any) -> Tensor:
        return log_probs.masked_fill(self.is_excluded, -inf)


def _check_support(layout: RowLayout, support: Tensor) -> None:
    layout.check_device("support", support)
    if support.is_floating_point() or support.is_complex() or support.dtype == torch.bool:
        raise ValueError(f"support must have an integer dtype, got {support.dtype}")
    if support.dim() == 0 or list(support.shape[:-1]) != layout.row_shape:
        raise ValueError(
            f"support must have the row shape {layout.row_shape} of {layout.name} and then one "
            f"more dimension, got shape {list(support.shape)}"
        )


def parse_support(layout: RowLayout, support: Tensor, index: Tensor, ignore_index: int) -> Support:
    """`index` has at most the rank of the logits."""
    _check_support(layout, support)
    aligned = layout.align_indices("index", index, allow_multiple=True)
    indices = aligned.detach().movedim(layout.dim, -1).long().contiguous()
    support = support.long() if support.shape[-1] else F.pad(support.long(), (0, 1), value=-1)
    classes = support.clamp_min(-1).contiguous().sort().values
    highest = classes[..., -1]
    one = check_data(layout, index=index, ignore_index=ignore_index)
    one = one * check_data(layout, index=highest, ignore_index=-1)
    # This finds the first of equal classes, which is the one that remains.
    positions = torch.searchsorted(classes, indices).clamp_max(classes.shape[-1] - 1)
    is_ignored = indices == ignore_index
    is_excluded = (classes.gather(-1, positions) != indices) & ~is_ignored
    is_repeated = classes == F.pad(classes[..., :-1], (1, 0), value=-1)
    is_unused = is_repeated | is_ignored.all(-1, keepdim=True)
    return Support(
        classes.clamp_max(layout.class_count - 1).masked_fill(is_unused, -1),
        # An excluded index keeps a position, so that its row still has an entropy.
        positions.masked_fill(is_ignored | (highest < 0).unsqueeze(-1), -1),
        is_excluded,
        one * -inf,
    )
