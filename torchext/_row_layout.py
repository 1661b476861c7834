"""Checks tensors against the rows of an input, and allocates the outputs of fake kernels.

A valid eager call runs none of these checks. They run in fake kernels, in decompositions, and
after a C++ precondition has failed, to produce the message.
"""

import math
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from torchext._validation import NONE, get_compute_dtype

_FLOATING_DTYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64}
_INTEGER_DTYPES = {
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
}
DIVISOR_COUNT = 2  # A mean divides the loss by the total weight, and z_loss by the row count.


def check_floating(name: str, dtype: torch.dtype) -> None:
    if dtype not in _FLOATING_DTYPES:
        raise ValueError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}")


def check_integer(name: str, dtype: torch.dtype) -> None:
    if dtype not in _INTEGER_DTYPES and dtype != torch.bool:
        raise ValueError(f"{name} must have an integer or boolean dtype, got {dtype}")


def raise_no_classes(name: str, shape: list[int]) -> NoReturn:
    raise ValueError(
        f"{name} must have a last dimension with at least one class, got shape {shape}"
    )


class RowLayout:
    """An input as rows along `dim`.

    Each `align_*` method checks a tensor, and returns a view that broadcasts against the input.
    """

    def __init__(self, input: Tensor, dim: int, name: str = "input") -> None:
        check_floating(name, input.dtype)
        shape = list(input.shape) or [1]
        if not -len(shape) <= dim < len(shape):
            raise IndexError(
                f"dim must be in [{-len(shape)}, {len(shape) - 1}] for {name} of shape "
                f"{list(input.shape)}, got {dim}"
            )
        self.input, self.name = input, name
        self.dim = dim % len(shape)
        self.class_count = shape.pop(self.dim)
        self.row_shape = shape
        self.row_count = math.prod(shape)
        if type(self.row_count) is int and self.row_count >= 2**63:  # Possible with 0 classes.
            raise ValueError(
                f"{name} must have fewer than 2**63 rows, got shape {list(input.shape)}"
            )

    def check_device(self, name: str, tensor: Tensor) -> None:
        if tensor.device != self.input.device:
            raise ValueError(
                f"{name} must be on {self.input.device} like {self.name}, got {tensor.device}"
            )

    def check_same_shape(self, name: str, tensor: Tensor) -> None:
        check_floating(name, tensor.dtype)
        self.check_device(name, tensor)
        if tensor.shape != self.input.shape:
            raise ValueError(
                f"{name} must have the shape of {self.name}, {list(self.input.shape)}, got shape "
                f"{list(tensor.shape)}"
            )

    def check_per_row_floats(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            if tensor is not None:
                check_floating(name, tensor.dtype)
                self.align_per_row(name, tensor)

    def check_per_row_integers(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            if tensor is not None:
                check_integer(name, tensor.dtype)
                self.align_per_row(name, tensor)

    def align_per_row(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.numel() == 1:
            if not tensor.is_cpu:
                self.check_device(name, tensor)
            return tensor.reshape(())
        self.check_device(name, tensor)
        aligned = self._insert_class_dim(tensor)
        if not self._is_broadcastable(aligned) or aligned.shape[self.dim] != 1:
            raise ValueError(
                f"{name} must have one element, or a shape that broadcasts to the row shape "
                f"{self.row_shape} and has its rank (or one more, with size 1 at dim), got shape "
                f"{list(tensor.shape)}"
            )
        return aligned

    def align_per_class(self, name: str, tensor: Tensor) -> Tensor:
        self.check_device(name, tensor)
        if tensor.shape != (self.class_count,):
            raise ValueError(
                f"{name} must have one entry for each of {self.class_count} classes, got shape "
                f"{list(tensor.shape)}"
            )
        return tensor.view(self.class_count, *[1] * (len(self.row_shape) - self.dim))

    def align_broadcast(self, name: str, tensor: Tensor) -> Tensor:
        self.check_device(name, tensor)
        if tensor.shape == (self.class_count,):
            return self.align_per_class(name, tensor)
        if not self._is_broadcastable(tensor):
            raise ValueError(
                f"{name} must have a shape that broadcasts to {list(self.input.shape)}, and that "
                f"rank unless dim is last, or one entry for each of {self.class_count} classes, "
                f"got shape {list(tensor.shape)}, including any added leading dimensions"
            )
        return tensor

    def align_indices(self, name: str, indices: Tensor, *, allow_multiple: bool = False) -> Tensor:
        self.check_device(name, indices)
        if indices.dtype not in _INTEGER_DTYPES and indices.dtype not in _FLOATING_DTYPES:
            dtype_name = str(indices.dtype).removeprefix("torch.")
            raise ValueError(f"{name} must hold class indices, got {dtype_name}")
        aligned = self._insert_class_dim(indices)
        shape = list(aligned.shape)
        if (
            len(shape) != len(self.row_shape) + 1
            or (shape.pop(self.dim) != 1 and not allow_multiple)
            or shape != self.row_shape
        ):
            raise ValueError(
                f"{name} must have the row shape {self.row_shape} of {self.name} "
                f"{list(self.input.shape)}, whose classes are at dim "
                f"{self.dim}, got shape {list(indices.shape)}"
                + ": pass dim=-1 if the classes are last"
                * self._has_rows_before_last_dim(indices)
            )
        return aligned

    def allocate_per_row(self, dtype: torch.dtype) -> Tensor:
        return self.input.new_empty(self.row_shape, dtype=dtype)

    def allocate_statistics(self, statistic_count: int, dtype: torch.dtype) -> Tensor:
        return self.input.new_empty(statistic_count * self.row_count, dtype=dtype)

    def allocate_loss(
        self, reduction: int, statistic_count: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Return a loss and its saved statistics, which end with a reduction's inverse divisors."""
        if reduction == NONE:
            return self.allocate_per_row(dtype), self.allocate_statistics(statistic_count, dtype)
        size = statistic_count * self.row_count + DIVISOR_COUNT
        return self.input.new_empty((), dtype=dtype), self.input.new_empty(size, dtype=dtype)

    def _has_rows_before_last_dim(self, tensor: Tensor) -> bool:
        return tensor.shape == self.input.shape[:-1]

    def _insert_class_dim(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(self.dim) if tensor.dim() == len(self.row_shape) else tensor

    def _is_broadcastable(self, tensor: Tensor) -> bool:
        return tensor.dim() == self.input.dim() and all(
            size == input_size or size == 1
            for size, input_size in zip(tensor.shape, self.input.shape, strict=True)
        )


def allocate_gradients(
    output_mask: Sequence[bool], *, like: Sequence[Tensor], dim: int
) -> tuple[Tensor | None, ...]:
    """Allocate the gradients of `like` and, for one more flag, of each row's temperature."""
    gradients = [torch.empty_like(x) if output_mask[i] else None for i, x in enumerate(like)]
    if len(output_mask) > len(like):
        layout, dtype = RowLayout(like[0], dim), get_compute_dtype(*like)
        gradients.append(layout.allocate_per_row(dtype) if output_mask[-1] else None)
    return tuple(gradients)


def reduce_grad_temperature(
    per_row: Tensor | None, temperature: Tensor | None, dim: int
) -> Tensor | None:
    """Sum the rows' gradients over the rows that share a temperature."""
    if per_row is None or temperature is None:
        return None
    if temperature.numel() == 1:
        return per_row.sum().reshape(temperature.shape).to(temperature.device)
    if temperature.dim() > per_row.dim():
        per_row = per_row.unsqueeze(dim)
    return per_row.sum_to_size(temperature.shape)
