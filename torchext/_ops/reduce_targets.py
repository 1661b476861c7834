"""Checks per-row data without reading the logits, for chunked operators and decompositions."""

from typing import Any

import torch
from torch import Tensor

from torchext._autograd import call_below_autograd, is_traced_for_onnx, register_non_differentiable
from torchext._library import define_batching_rule, define_op
from torchext._row_layout import DIVISOR_COUNT, RowLayout, batch_per_row, move_batch_dim
from torchext._validation import get_compute_dtype

_REDUCE_TARGETS = define_op(
    "reduce_targets(Tensor input, Tensor? target, Tensor? temperature_tensor, Tensor? weight, "
    "Tensor? row_mask, Tensor? lengths, int dim, int ignore_index) -> Tensor",
    None,
    lambda input, *_: input.new_empty(DIVISOR_COUNT, dtype=get_compute_dtype(input)),
)


def reduce_targets(
    input: Tensor,
    target: Tensor | None,
    temperature_tensor: Tensor | None,
    ignore_index: int,
    weight: Tensor | None = None,
    row_mask: Tensor | None = None,
) -> Tensor:
    """Raise for invalid data, or return 1 / the targets' total weight and 1 / the valid row count.

    Both are 0 for zero valid rows. Of `input`, whose classes are last, no element is read.
    """
    tensors = input, target, temperature_tensor, weight, row_mask, None
    return call_below_autograd(_REDUCE_TARGETS, (*tensors, -1, ignore_index))


def _run_check(
    input: Tensor, index: Tensor | None, temperature_tensor: Tensor | None, *others: Any
) -> Tensor:
    weight = None
    call_below_autograd(_REDUCE_TARGETS, (input, index, temperature_tensor, weight, *others))
    return input.new_ones(())


# Raises for invalid data, or returns 1. Unlike the divisors, that is the same for each example
# under vmap.
_CHECK_DATA = define_op(
    "check_data(Tensor input, Tensor? index, Tensor? temperature_tensor, Tensor? row_mask, "
    "Tensor? lengths, int dim, int ignore_index) -> Tensor",
    None,
    lambda input, *_: input.new_ones(()),
    _run_check,
)
_dispatch_check_data = register_non_differentiable(_CHECK_DATA)


@define_batching_rule(_CHECK_DATA)
def _check_batched_data(
    info: Any, in_dims: tuple[int | None, ...], input: Tensor, index: Tensor | None, *others: Any
) -> tuple[Tensor, None]:
    input_batch_dim, index_batch_dim, *batch_dims = in_dims
    *per_row, dim, ignore_index = others
    input = move_batch_dim(input, input_batch_dim, info.batch_size)
    if index is not None:
        index = move_batch_dim(index, index_batch_dim, info.batch_size)
    per_row = [batch_per_row(x, d, input) for x, d in zip(per_row, batch_dims, strict=False)]
    return _dispatch_check_data(input, index, *per_row, dim + 1, ignore_index), None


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
    tensors = [
        x if x is None else x.detach() for x in (index, temperature_tensor, row_mask, lengths)
    ]
    input = torch.atleast_1d(layout.input.detach())
    return layout.input * _dispatch_check_data(input, *tensors, layout.dim, ignore_index)
