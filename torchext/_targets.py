"""The targets of a cross-entropy, for fake kernels and decompositions."""

import torch
from torch import Tensor

from torchext._decompositions import make_class_indices, make_row_mask, multiply_or_zero
from torchext._row_layout import RowLayout, check_floating
from torchext._validation import get_compute_dtype


def check_targets(
    layout: RowLayout,
    target: Tensor,
    weight: Tensor | None,
    row_mask: Tensor | None,
    ignore_index: int,
) -> None:
    layout.check_per_row_integers(row_mask=row_mask)
    if weight is not None:
        check_floating("weight", weight.dtype)
        layout.align_per_class("weight", weight)
    if not target.is_floating_point():
        layout.align_indices("target", target)
    elif ignore_index >= 0:
        raise ValueError(
            f"ignore_index must be negative with soft labels, got {ignore_index}: use row_mask to "
            "ignore rows"
        )
    elif target.shape != layout.input.shape:
        raise ValueError(
            f"target must have the shape of {layout.name}, {list(layout.input.shape)}, got shape "
            f"{list(target.shape)}: {target.dtype} means soft labels, not class indices"
        )
    else:
        layout.check_same_shape("target", target)


def get_class_indices(target: Tensor) -> Tensor | None:
    return None if target.is_floating_point() else target


def compute_weighted_targets(
    layout: RowLayout,
    target: Tensor,
    weight: Tensor | None,
    row_mask: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each class's weight in the loss, each row's term of a divisor, and the valid rows."""
    check_targets(layout, target, weight, row_mask, ignore_index)
    dtype = get_compute_dtype(layout.input, target)
    valid_rows = make_row_mask(layout, row_mask)
    weight = layout.input.new_ones(layout.class_count) if weight is None else weight
    weight = layout.align_per_class("weight", weight.to(dtype))
    if target.is_floating_point():
        targets, divisor_terms = target.to(dtype), valid_rows.to(dtype)
    else:
        labels = layout.align_indices("target", target).long()
        valid_rows = valid_rows & (labels != ignore_index)
        is_label = (labels == make_class_indices(layout)) & valid_rows
        label_weights = torch.where(is_label, weight, 0)
        targets, divisor_terms = is_label.to(dtype), label_weights.sum(layout.dim, keepdim=True)
        if not label_smoothing:
            return label_weights, divisor_terms, valid_rows
    targets = targets * (1 - label_smoothing) + label_smoothing / max(layout.class_count, 1)
    return multiply_or_zero(weight, targets).masked_fill(~valid_rows, 0), divisor_terms, valid_rows
