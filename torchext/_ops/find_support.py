"""Prepares a support, which lists the classes of each row's softmax, for a gather of its logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchext._operator import Operator
from torchext._records import LogitShaped, RowShaped, make_record
from torchext._row_layout import RowLayout


class _FindArguments(NamedTuple):
    logits: LogitShaped  # Its classes are last, and none of its elements is read.
    support: RowShaped
    index: RowShaped  # type: ignore[assignment]
    ignore_index: int


class Support(NamedTuple):
    """Each tensor has the row shape and then one more dimension. See csrc/math/find_support.h."""

    classes: Tensor
    is_padding: Tensor
    positions: Tensor  # It has that of each class index in `classes`, or -1 for none.
    is_excluded: Tensor


def _infer_support(arguments: _FindArguments) -> Support:
    layout, support = RowLayout(arguments.logits, -1, "logits"), arguments.support
    layout.check_device("support", support)
    if support.is_floating_point() or support.is_complex() or support.dtype == torch.bool:
        raise ValueError(f"support must have an integer dtype, got {support.dtype}")
    if support.dim() == 0 or list(support.shape[:-1]) != layout.row_shape:
        raise ValueError(
            f"support must have the row shape {layout.row_shape} of the logits and then one more "
            f"dimension, got shape {list(support.shape)}"
        )
    index_shape = layout.align_indices("index", arguments.index, allow_multiple=True).shape
    entry_shape = *layout.row_shape, torch.sym_max(support.shape[-1], 1)
    return Support(
        support.new_empty(entry_shape, dtype=torch.int64),
        support.new_empty(entry_shape, dtype=torch.bool),
        support.new_empty(index_shape, dtype=torch.int64),
        support.new_empty(index_shape, dtype=torch.bool),
    )


_FIND_SUPPORT = Operator("find_support", _FindArguments, Support, _infer_support)
_FIND_SUPPORT.register_batching_rule()


def find_support(logits: Tensor, support: Tensor, index: Tensor, ignore_index: int) -> Support:
    return make_record(Support, _FIND_SUPPORT.dispatch((logits, support, index, ignore_index)))
