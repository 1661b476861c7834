"""Computes a function of a linear layer's logits and its gradients, in chunks of rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import Gradients
from torchext._linear.arguments import LinearOptions
from torchext._linear.layer import LayerGradients, LinearLayer, Rows
from torchext._row_layout import RowLayout
from torchext._validation import MEAN, NONE

TARGET_CHUNK_COUNT = 5  # Each chunk reads and writes the weight's gradient once more.
MAX_CHUNK_ELEMENTS = 2**28  # 1 GiB of float32 logits.
MIN_CHUNK_ROWS = 128  # A matmul with fewer rows is limited by reading the weight.
_FLOAT16_LOSS_SCALE = 1024  # Gradients of the logits are within ±1, and float16 ends at 65504.

# input, linear_weight, linear_bias, temperature_tensor and the loss's first tensor.
DIFFERENTIABLE_COUNT = 5

type Outputs = Sequence[Tensor | None]


class Chunk(NamedTuple):
    rows: Rows
    logits: Sequence[Tensor]  # Of each layer.

    def select(self, tensor: Tensor | None) -> Tensor | None:
        """Take this chunk's part of a tensor of flattened rows. A scalar applies to every row."""
        return tensor if tensor is None or tensor.dim() == 0 else tensor[self.rows]


class ChunkResults(NamedTuple):
    outputs: Outputs
    grad_temperature: Tensor | None
    grad_target: Tensor | None = None


class ChunkedLoss(ABC):
    """One call of a linear operator. A subclass has the kernels for a chunk's logits.

    Its constructor checks the tensors without reading them, so that it also serves fake kernels.
    """

    name: ClassVar[str]
    tensor_schema: ClassVar[str]  # The parameters that follow temperature_tensor.
    options_type: ClassVar[Any]
    output_count: ClassVar[int] = 1
    differentiable_output_count: ClassVar[int] = 1  # They are the first.
    layer_count: ClassVar[int] = 1  # Only the first layer has gradients.
    saves_last_output: ClassVar[bool] = False  # The backward pass gets it as its last tensor.

    reduction = NONE  # Of the first output.

    def __init__(self, tensors: Sequence[Any], linear_options: LinearOptions, options: Any) -> None:
        input, weight, bias, self.temperature_tensor, self.target, *_ = tensors
        self.linear_options, self.options = linear_options, options
        self.layers = [LinearLayer(input, weight, bias, linear_options)]
        self.layout = RowLayout(self.layers[0].make_placeholder_logits(), -1, "the logits")
        self.layout.check_per_row_floats(temperature=self.temperature_tensor)
        self.compute_dtype = self.layers[0].compute_dtype

    @abstractmethod
    def allocate_row_outputs(self) -> Outputs:
        """Return the unreduced outputs, filled with the values of an ignored row."""

    @abstractmethod
    def check_data(self) -> Tensor | None:
        """Raise for invalid data, with its index among all rows. Return a mean's 1 / divisor."""

    @abstractmethod
    def find_valid_rows(self) -> Tensor | None:
        """Return False for each flattened row that need not be computed. None is all True."""

    @abstractmethod
    def compute_chunk(self, chunk: Chunk) -> Outputs:
        """Return the chunk's part of each row output."""

    @abstractmethod
    def differentiate_chunk(
        self, chunk: Chunk, grad_outputs: Outputs, output_mask: Sequence[bool]
    ) -> ChunkResults:
        """Also overwrite the first logits with their gradient.

        `output_mask` is for the temperature and the target.
        """

    @abstractmethod
    def decompose(self) -> Outputs:
        """Return the outputs from ATen calls on the full logits."""

    def has_unit_gradients(self) -> bool:
        """Whether a row's largest gradient by a logit is of the order of 1, at temperature 1."""
        return False

    def can_precompute_gradients(self) -> bool:
        """float16 has so little range that it needs a loss scale that suits every row."""
        if self.reduction == NONE:
            return False
        has_one_temperature = (
            self.temperature_tensor is None or self.temperature_tensor.numel() == 1
        )
        return self.layers[0].dtype != torch.float16 or (
            has_one_temperature and self.has_unit_gradients()
        )

    def get_nominal_class_count(self) -> int:
        """Return the class count that determines the chunks."""
        return self.layout.class_count

    @cached_property
    def flat_temperature(self) -> Tensor | None:
        return self.flatten_per_row("temperature", self.temperature_tensor)

    def make_placeholder_rows(self) -> Tensor:
        """Return the `input` for `reduce_targets`, whose result then has the compute dtype."""
        logits = self.layout.input
        return logits.new_empty((), dtype=self.compute_dtype).expand_as(logits)

    def flatten_per_row(self, name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        aligned = self.layout.align_per_row(name, tensor)
        return aligned.expand(*self.layout.row_shape, 1).flatten() if aligned.dim() else aligned

    def flatten_rows(self, tensor: Tensor) -> Tensor:
        """Merge the leading dimensions, which are the row shape."""
        return tensor.reshape(self.layout.row_count, *tensor.shape[len(self.layout.row_shape) :])

    def select_wide_rows(self, tensor: Tensor, rows: Rows) -> Tensor:
        """Return `flatten_rows(tensor)[rows]`, without copying a sliced tensor's other rows."""
        row_shape = self.layout.row_shape
        if len(row_shape) < 2 or tensor.is_contiguous() or not tensor.numel():
            return self.flatten_rows(tensor)[rows]
        indices = torch.arange(self.layout.row_count, device=tensor.device)[rows]
        return tensor[torch.unravel_index(indices, row_shape)]

    def allocate_per_row(self, value: int = 0, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.compute_dtype
        return self.layout.input.new_full(self.layout.row_shape, value, dtype=dtype)

    def get_differentiable_tensors(self) -> list[Tensor | None]:
        layer = self.layers[0]
        return [layer.input, layer.weight, layer.bias, self.temperature_tensor, self.target]

    def get_gradient_dtypes(
        self, output_mask: Sequence[bool], is_rounded: bool
    ) -> list[torch.dtype | None]:
        """A gradient is rounded to its tensor's dtype only after it is scaled and summed."""
        *layer_tensors, _temperature, target = self.get_differentiable_tensors()
        dtypes: list[torch.dtype | None] = [
            x.dtype if is_rounded and x is not None else self.layers[0].compute_dtype
            for x in layer_tensors
        ]
        dtypes += [self.compute_dtype, None if target is None else target.dtype]
        return [x if is_needed else None for x, is_needed in zip(dtypes, output_mask, strict=True)]

    def should_keep_logits(self, output_mask: Sequence[bool]) -> bool:
        """Whether one chunk, saved for the backward pass, needs the least memory.

        It does with 16-bit tensors and few rows, since its gradients need no float32 copy.
        """
        row_count, chunk_size = self.layout.row_count, self._get_max_chunk_size()
        if row_count <= chunk_size or self.linear_options.chunk_size:
            return row_count <= chunk_size
        layer, class_count = self.layers[0], self.get_nominal_class_count()
        hidden_size = layer.input.shape[-1]
        input_size = output_mask[0] * row_count * hidden_size
        weight_size = output_mask[1] * class_count * hidden_size
        row_bytes = sum(x.logit_dtype.itemsize for x in self.layers) * class_count
        gradient_bytes = input_size * layer.input.itemsize + weight_size * layer.weight.itemsize
        accumulator_bytes = (input_size + weight_size) * layer.compute_dtype.itemsize
        rounding_bytes = gradient_bytes if gradient_bytes < accumulator_bytes else 0
        chunked_bytes = accumulator_bytes + max(chunk_size * row_bytes, rounding_bytes)
        return row_count * row_bytes + gradient_bytes <= chunked_bytes

    def select_rows(self, grad_outputs: Outputs = ()) -> Tensor | None:
        """Return the indices of the rows to multiply, or None for all of them."""
        if not self.linear_options.skip_ignored_rows:
            return None
        valid_rows = self.find_valid_rows()
        # A single chunk's logits may have been kept for an earlier backward pass. A matmul's
        # rounding depends on its row count, so every pass must multiply those same rows.
        if self.reduction == NONE and grad_outputs and not self._is_single_chunk():
            grads = [x.reshape(self.layout.row_count, -1) for x in grad_outputs if x is not None]
            has_grad = torch.cat(grads, 1).any(1)
            valid_rows = has_grad if valid_rows is None else valid_rows & has_grad
        if valid_rows is None:
            return None
        indices = valid_rows.expand(self.layout.row_count).nonzero().view(-1)
        return indices if len(indices) < self.layout.row_count else None

    def compute_forward(self) -> tuple[Outputs, Sequence[Tensor]]:
        """Return the outputs and the last chunk's logits."""
        factor, outputs = self._compute_factor(), self.allocate_row_outputs()
        for chunk in self._iterate_chunks(self.select_rows()):
            self._store_rows(outputs, chunk.rows, self.compute_chunk(chunk))
        return self._reduce(outputs, factor), chunk.logits

    def precompute_gradients(
        self, output_mask: Sequence[bool]
    ) -> tuple[Outputs, Tensor, Gradients]:
        """For a reduced loss, return the outputs, a factor, and the gradients divided by that."""
        factor, outputs = self._compute_factor(), self.allocate_row_outputs()
        loss_scale = self._compute_loss_scale()
        chunks = self._iterate_chunks(self.select_rows())
        dtypes = self.get_gradient_dtypes(output_mask, is_rounded=False)
        gradients = self._differentiate(chunks, [loss_scale], dtypes, outputs)
        return (
            self._reduce(outputs, factor),
            (1 if factor is None else factor) / loss_scale,
            gradients,
        )

    def compute_backward(
        self, grad_outputs: Outputs, output_mask: Sequence[bool], logits: Sequence[Tensor] = ()
    ) -> Gradients:
        """Return the gradients. `logits` are those that the forward pass kept, if any."""
        if logits:
            rows = self.select_rows()
            chunks = iter([Chunk(slice(None) if rows is None else rows, logits)])
        else:
            chunks = self._iterate_chunks(self.select_rows(grad_outputs))
        if self.reduction == NONE:
            grad_outputs = [x if x is None else self.flatten_rows(x) for x in grad_outputs]
        elif (factor := self._compute_factor()) is not None:
            grad_outputs = [x if x is None else x * factor for x in grad_outputs]
        rounded = self.get_gradient_dtypes(output_mask, is_rounded=True)
        summed = self.get_gradient_dtypes(output_mask, is_rounded=self._is_single_chunk())
        gradients = self._differentiate(chunks, grad_outputs, [rounded[0], *summed[1:]], ())
        return tuple(x if x is None else x.to(y) for x, y in zip(gradients, rounded, strict=True))

    def _compute_factor(self) -> Tensor | None:
        """Return what multiplies the sum of the rows' losses, or None for 1."""
        factor = self.check_data()
        return factor if self.reduction == MEAN else None

    def _compute_loss_scale(self) -> Tensor:
        """Without a scale, float16 gradients would underflow before grad_output is known."""
        one = self.layout.input.new_ones((), dtype=self.compute_dtype)
        if self.layers[0].dtype != torch.float16 or not self.layout.input.numel():
            return one
        scale = one * (_FLOAT16_LOSS_SCALE * self.options.temperature)
        if self.temperature_tensor is None:
            return scale
        return scale * self.temperature_tensor.reshape(()).to(one.dtype)

    def _reduce(self, outputs: Outputs, factor: Tensor | None) -> Outputs:
        losses, *others = outputs
        if losses is None or self.reduction == NONE:
            return outputs
        return losses.sum() if factor is None else losses.sum() * factor, *others

    def _get_max_chunk_size(self) -> int:
        max_rows = MAX_CHUNK_ELEMENTS // max(self.get_nominal_class_count(), 1)
        default = min(math.ceil(self.layout.row_count / TARGET_CHUNK_COUNT), max_rows)
        return self.linear_options.chunk_size or max(default, MIN_CHUNK_ROWS)

    def _is_single_chunk(self) -> bool:
        return self.layout.row_count <= self._get_max_chunk_size()

    def _iterate_chunks(self, indices: Tensor | None) -> Iterator[Chunk]:
        """Yield at least one chunk. They have nearly equal sizes, and share one buffer."""
        row_count = self.layout.row_count if indices is None else len(indices)
        chunk_count = max(math.ceil(row_count / self._get_max_chunk_size()), 1)
        size = math.ceil(row_count / chunk_count)
        buffers = [layer.allocate_logits(size) for layer in self.layers]
        for start in range(0, max(row_count, 1), max(size, 1)):
            span = slice(start, start + size)
            rows = span if indices is None else indices[span]
            logits = buffers if chunk_count == 1 else [x[: row_count - start] for x in buffers]
            for layer, output in zip(self.layers, logits, strict=True):
                layer.compute_logits(rows, output)
            yield Chunk(rows, logits)

    def _differentiate(
        self,
        chunks: Iterator[Chunk],
        grad_outputs: Outputs,
        dtypes: Sequence[torch.dtype | None],
        outputs: Outputs,
    ) -> Gradients:
        *layer_dtypes, temperature_dtype, target_dtype = dtypes
        layer_gradients = LayerGradients(self.layers[0], layer_dtypes)
        row_gradients = (
            None if temperature_dtype is None else self.allocate_per_row(),
            None if target_dtype is None else self.target.new_zeros(self.target.shape),
        )
        output_mask = [x is not None for x in row_gradients]
        for chunk in chunks:
            chunk_grad_outputs = [chunk.select(x) for x in grad_outputs]
            chunk_outputs, *chunk_gradients = self.differentiate_chunk(
                chunk, chunk_grad_outputs, output_mask
            )
            self._store_rows(outputs, chunk.rows, chunk_outputs)
            self._store_rows(row_gradients, chunk.rows, chunk_gradients)
            layer_gradients.accumulate(chunk.rows, chunk.logits[0])
        return *layer_gradients.get_gradients(), *row_gradients

    def _store_rows(self, outputs: Outputs, rows: Rows, values: Outputs) -> None:
        for output, value in zip(outputs, values, strict=False):
            if output is not None and value is not None:
                output.view(self.layout.row_count, *value.shape[1:])[rows] = value
