"""Turns the arguments of a call under `vmap` into those of one call with more rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext._records import Field, Role
from torchext._row_layout import raise_no_classes


def add_batch_dim(
    fields: Sequence[Field], values: Sequence[Any], batch_dims: Sequence[int | None], size: int
) -> list[Any]:
    """Give each tensor a leading batch dimension. The first tensor has the rows and the classes."""
    input = _move_batch_dim(values[0], batch_dims[0], size)
    if input.dim() == 1:
        raise_no_classes(fields[0].name, [])
    return [
        _batch_argument(field.role, value, batch_dim, input)
        for field, value, batch_dim in zip(fields, values, batch_dims, strict=True)
    ]


def _move_batch_dim(tensor: Tensor, batch_dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if batch_dim is None else tensor.movedim(batch_dim, 0)


def _batch_argument(role: Role | None, value: Any, batch_dim: int | None, input: Tensor) -> Any:
    size = input.shape[0]
    if role is Role.KEY and value is None:
        # Seeded rows ignore the keys' values, but are numbered within their key's example.
        return input.new_zeros(size, dtype=torch.int64)
    if role is None or value is None:
        return value
    if role is Role.PER_ROW and batch_dim is None and value.numel() == 1:
        return value
    tensor = _move_batch_dim(value, batch_dim, size)
    if role is Role.KEY:  # With a key for each example, each gets its unbatched samples.
        return tensor.flatten()
    if role is Role.PER_ROW and math.prod(tensor.shape[1:]) == 1:
        return tensor.reshape(size, *[1] * (input.dim() - 1))
    if role is Role.BROADCAST and tensor.dim() == 2:  # Each example has a vector.
        return tensor.view(size, *[1] * (input.dim() - 2), tensor.shape[1])
    return tensor
