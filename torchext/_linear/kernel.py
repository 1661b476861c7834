"""What the fused head's driver needs from a loss: its work on one chunk of logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchext._linear.head import Head, Names, Rows
from torchext._records import RecordLayout, Role
from torchext._row_layout import (
    RowLayout,
)
from torchext._row_statistics import RowOutputs
from torchext._sharding.collectives import (
    VocabShard,
)


class Chunk(NamedTuple):
    rows: Rows
    logits: Tensor
    target_logits: Tensor | None = None  # They are those of a kernel's `target_head`.


class RowOutput(NamedTuple):
    shape: Sequence[int]  # It starts with the row shape.
    dtype: torch.dtype
    ignored_value: int = 0
    is_differentiable: bool = False


class GradOutputs(NamedTuple):
    grad_values: Tensor | None = None
    grad_entropy: Tensor | None = None


class KernelGradients(NamedTuple):
    """Each gradient has the name of its argument."""

    target: Tensor | None = None
    temperature_tensor: Tensor | None = None  # It has a value for each row.


class ChunkKernel(Protocol):
    """One call of a loss. It has no loop.

    Its constructor checks the tensors without reading them, so that it also serves fake kernels.
    """

    layout: RowLayout  # That of the full logits.
    params: Any  # A record with `temperature` and `temperature_tensor`.
    reduction: int  # It applies to the output `values`.
    compute_dtype: torch.dtype
    row_outputs: dict[str, RowOutput]  # The keys are fields of `RowOutputs`.
    target_head: Head | None  # A second head, which gets no gradient.

    def compute_inverse_divisor(self) -> Tensor | None:
        """Raise for invalid data, with its index among all rows. Return a mean's 1 / divisor."""

    def find_valid_rows(self) -> Tensor | None:
        """Return False for each flattened row that need not be computed. None is all True."""

    def has_unit_gradients(self) -> bool:
        """Whether a row's largest gradient by a logit is of the order of 1, at temperature 1."""

    def compute_outputs(self, chunk: Chunk) -> RowOutputs:
        """Return the unreduced outputs of the chunk's rows."""

    def overwrite_with_gradient(
        self, chunk: Chunk, grad_outputs: GradOutputs, needs_grad: Names
    ) -> tuple[RowOutputs, KernelGradients]:
        """Write the gradient of `chunk.logits` over them."""

    def decompose(self, logits: Tensor) -> RowOutputs:
        """Return the reduced outputs from ATen calls on the full logits."""


def make_logit_layout(head: Head) -> RowLayout:
    return RowLayout(head.make_placeholder_logits(), -1, "the logits")


def make_placeholder_rows(kernel: ChunkKernel, shard: VocabShard) -> Tensor:
    """Return the `input` for `REDUCE_TARGETS`: all shards' classes, in the compute dtype."""
    layout = kernel.layout
    class_count = shard.vocab_size if shard.group_names else layout.class_count
    return layout.input.new_empty((), dtype=kernel.compute_dtype).expand(
        *layout.row_shape, class_count
    )


def flatten_rows(layout: RowLayout, tensor: Tensor) -> Tensor:
    """Merge the leading dimensions, which are the row shape."""
    return tensor.reshape(layout.row_count, *tensor.shape[len(layout.row_shape) :])


class RowSelector[Params]:
    """Takes a chunk's part of each tensor in a loss's record, according to its field's `Role`."""

    def __init__(
        self, layout: RowLayout, record_layout: RecordLayout[Params], params: Params
    ) -> None:
        self._layout, self._record_layout = layout, record_layout
        self._values = record_layout.to_dict(params)
        for field in record_layout.fields:
            if field.role is Role.PER_ROW and (tensor := self._values[field.name]) is not None:
                tensor = layout.align_per_row(field.get_public_name(), tensor)
                self._values[field.name] = (
                    tensor.expand(*layout.row_shape, 1).flatten() if tensor.dim() else tensor
                )

    def get_flat(self, name: str) -> Tensor | None:
        """Return a per-row tensor as a scalar, or with a value for each flattened row."""
        return self._values[name]

    def select(self, rows: Rows, **changes: Any) -> Params:
        values = self._values | changes
        for name, _, role in self._record_layout.fields:
            if role is None or values[name] is None:
                continue
            if role is Role.PER_ROW and values[name].dim():
                values[name] = values[name][rows]
            elif role in (Role.LOGIT_SHAPED, Role.ROW_SHAPED):
                values[name] = self._select_wide_rows(values[name], rows)
        return self._record_layout.from_dict(values)

    def _select_wide_rows(self, tensor: Tensor, rows: Rows) -> Tensor:
        """Flattening a sliced tensor first would copy its other rows too."""
        layout = self._layout
        if len(layout.row_shape) < 2 or tensor.is_contiguous() or not tensor.numel():
            return flatten_rows(layout, tensor)[rows]
        indices = torch.arange(layout.row_count, device=tensor.device)[rows]
        return tensor[torch.unravel_index(indices, layout.row_shape)]
