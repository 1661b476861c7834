"""Checks per-row data without reading the logits, for chunked operators and decompositions."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchext._operator import Operator, is_traced_for_onnx
from torchext._records import LogitShaped, PerRowTensor, RowShaped
from torchext._row_layout import DIVISOR_COUNT, RowLayout
from torchext._validation import (
    get_compute_dtype,
)


class TargetArguments(NamedTuple):
    input: LogitShaped  # None of its elements is read.
    target: RowShaped | None = None
    temperature_tensor: PerRowTensor | None = None
    weight: Tensor | None = None
    row_mask: PerRowTensor | None = None
    lengths: PerRowTensor | None = None
    dim: int = -1
    ignore_index: int = -1


def _infer_inverse_divisors(arguments: TargetArguments) -> Tensor:
    return arguments.input.new_empty(DIVISOR_COUNT, dtype=get_compute_dtype(arguments.input))


# Raises for invalid data, or returns 1 / the targets' total weight and 1 / the valid row count.
# Both are 0 for zero valid rows.
REDUCE_TARGETS = Operator("reduce_targets", TargetArguments, Tensor, _infer_inverse_divisors)


def _make_one(arguments: TargetArguments) -> Tensor:
    return arguments.input.new_ones(())


def _check_data(arguments: TargetArguments) -> Tensor:
    REDUCE_TARGETS.call_kernel(arguments)
    return _make_one(arguments)


# Raises for invalid data, or returns 1, which unlike the divisors is the same for every example.
_CHECK_DATA = Operator("check_data", TargetArguments, Tensor, _make_one, _check_data)
_CHECK_DATA.register_batching_rule(
    lambda arguments: _CHECK_DATA(arguments._replace(dim=arguments.dim + 1)), output_dim=None
)


def get_checked_input(
    layout: RowLayout,
    *,
    index: Tensor | None = None,
    temperature_tensor: Tensor | None = None,
    row_mask: Tensor | None = None,
    lengths: Tensor | None = None,
    ignore_index: int = -1,
) -> Tensor:
    """Reject the same data as the kernels do, and return `layout.input`.

    The result depends on the check, so that a compiler cannot remove it.
    """
    if index is None and temperature_tensor is None and lengths is None:
        return layout.input
    layout.check_per_row_floats(temperature=temperature_tensor)
    layout.check_per_row_integers(row_mask=row_mask, lengths=lengths)
    if is_traced_for_onnx(layout.input):  # ONNX has no assertions.
        return layout.input
    arguments = TargetArguments(
        input=torch.atleast_1d(layout.input),
        target=index,
        temperature_tensor=temperature_tensor,
        row_mask=row_mask,
        lengths=lengths,
        dim=layout.dim,
        ignore_index=ignore_index,
    )
    return layout.input * _CHECK_DATA(arguments)
