"""The softmax functions on jagged nested tensors, through their dense values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext._records import Field, RecordLayout, Role
from torchext._torch_compat import get_max_length, get_ragged_dim, wrap_jagged_like


def call_on_values(
    layout: RecordLayout[Any], compute: Callable[[Any], Tensor], arguments: Any
) -> Tensor:
    values = layout.to_dict(arguments)
    input, dim = arguments.input, arguments.dim
    rank = input.dim()
    if not -rank <= dim < rank or dim % rank == 0:
        raise IndexError(
            f"dim must be a dimension after the batch for a nested input of rank {rank}, got {dim}"
        )
    dim %= rank
    tensors = {
        field.name: _align(field, values[field.name], input, dim)
        for field in layout.fields
        if isinstance(values[field.name], Tensor)
    }
    if dim == get_ragged_dim(input):
        output = _call_on_padded(
            lambda x: compute(layout.from_dict(x)), values | tensors, input, dim
        )
    else:
        tensors = {name: _to_values(x, input) for name, x in tensors.items()}
        output = compute(layout.from_dict(values | tensors | {"dim": dim - 1}))
    return wrap_jagged_like(output, input)


def _align(field: Field, tensor: Tensor, input: Tensor, dim: int) -> Tensor:
    """Check an argument, and give it the rank of `input`, unless it is a scalar."""
    rank, shape = input.dim(), list(tensor.shape)
    if not tensor.is_nested and tensor.numel() == 1:
        return tensor.reshape(())
    if field.role is Role.PER_ROW:
        if tensor.is_nested and shape == [*input.shape[:dim], *input.shape[dim + 1 :]]:
            # A nested unsqueeze has no gradient if there are gaps between the sequences.
            tensor = wrap_jagged_like(tensor.values().unsqueeze(dim - 1), input)
        elif tensor.dim() == rank - 1:
            tensor = tensor.unsqueeze(dim)
    elif not tensor.is_nested and (tensor.dim() == 1 or dim == rank - 1):
        tensor = tensor.view(*[1] * (dim + 1 - tensor.dim()), *shape, *[1] * (rank - 1 - dim))
    ragged_dim = get_ragged_dim(input)
    ragged_size = input.shape[ragged_dim] if tensor.is_nested else 1
    if (
        tensor.dim() != rank
        or tensor.shape[0] not in (1, input.shape[0])
        or tensor.shape[ragged_dim] != ragged_size
    ):
        raise ValueError(
            f"{field.get_public_name()} must broadcast to the nested input of shape "
            f"{list(input.shape)}, with its offsets or with size 1 at the ragged dimension, got "
            f"shape {shape}"
        )
    return tensor


def _find_sequences(input: Any) -> tuple[Tensor, Tensor]:
    """Return the sequence of each index along the values' ragged dimension, and its position."""
    offsets = input.offsets()
    indices = torch.arange(input.values().shape[get_ragged_dim(input) - 1], device=input.device)
    sequences = torch.searchsorted(offsets[1:-1], indices, right=True)
    return sequences, indices - offsets[sequences]


def _to_values(tensor: Tensor, input: Tensor) -> Tensor:
    if tensor.is_nested:
        return tensor.values()
    if tensor.dim() == 0 or tensor.shape[0] == 1:
        return tensor.squeeze(0)
    sequences, _ = _find_sequences(input)
    return tensor[sequences].transpose(0, get_ragged_dim(input)).squeeze(0)


def _call_on_padded(
    compute: Callable[[dict[str, Any]], Tensor], arguments: dict[str, Any], input: Any, dim: int
) -> Tensor:
    """Each sequence is a row, so pad them to one length and mask the padding."""
    if input.lengths() is not None or arguments["lengths"] is not None:
        raise ValueError(f"with the ragged dim {dim}, lengths and input.lengths() must be None")
    offsets, max_length = input.offsets(), get_max_length(input)
    indices = offsets[:-1, None] + torch.arange(max_length, device=input.device)
    indices = indices.clamp_max(input.values().shape[dim - 1] - 1)
    padded = {
        name: x.values().movedim(dim - 1, 0)[indices].movedim(1, dim)
        for name, x in arguments.items()
        if isinstance(x, Tensor) and x.is_nested
    }
    lengths = offsets.diff().view(-1, *[1] * (input.dim() - 1))
    output = compute(arguments | padded | {"dim": dim, "lengths": lengths})
    sequences, positions = _find_sequences(input)
    positions = positions.clamp(0, max_length - 1)  # The offsets need not span the values.
    return output.movedim(dim, 1)[sequences, positions].movedim(0, dim - 1)
