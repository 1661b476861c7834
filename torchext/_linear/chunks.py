"""Divides the rows of a fused head into chunks, and computes each chunk's logits."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchext._linear.head import Head, Names
from torchext._linear.kernel import Chunk, ChunkKernel, GradOutputs
from torchext._sharding.collectives import (
    VocabShard,
)
from torchext._validation import NONE

TARGET_CHUNK_COUNT = 5  # Each chunk reads and writes the weight's gradient once more.
MAX_CHUNK_ELEMENTS = 2**28  # 1 GiB of float32 logits.
MIN_CHUNK_ELEMENTS = 2**20  # Smaller chunks would cost more time than 4 MiB are worth.
MIN_CHUNK_ROWS = 128  # A matmul with fewer rows is limited by reading the weight.


def get_default_chunk_size(row_count: int, class_count: int) -> int:
    min_rows, max_rows = (
        x // max(class_count, 1) for x in (MIN_CHUNK_ELEMENTS, MAX_CHUNK_ELEMENTS)
    )
    return max(min(math.ceil(row_count / TARGET_CHUNK_COUNT), max_rows), min_rows, MIN_CHUNK_ROWS)


class ChunkPlan(NamedTuple):
    head: Head
    kernel: ChunkKernel
    skip_ignored_rows: bool
    chunk_size: int  # 0 selects the default.
    shard: VocabShard

    def is_single_chunk(self) -> bool:
        return self.kernel.layout.row_count <= self._get_max_chunk_size()

    def should_keep_logits(self, needs_grad: Names) -> bool:
        """Whether one chunk, saved for the backward pass, needs the least memory.

        It does with 16-bit tensors and few rows, since its gradients need no float32 copy.
        """
        row_count, chunk_size = self.kernel.layout.row_count, self._get_max_chunk_size()
        if row_count <= chunk_size or self.chunk_size:
            return row_count <= chunk_size
        class_count = self._get_chunking_class_count()
        row_bytes = sum(head.logit_dtype.itemsize for head in self._get_heads()) * class_count
        gradient_bytes, accumulator_bytes = self.head.count_gradient_bytes(needs_grad, class_count)
        rounding_bytes = gradient_bytes if gradient_bytes < accumulator_bytes else 0
        chunked_bytes = accumulator_bytes + max(chunk_size * row_bytes, rounding_bytes)
        return row_count * row_bytes + gradient_bytes <= chunked_bytes

    def select_rows(self, grad_outputs: GradOutputs | None = None) -> Tensor | None:
        """Return the indices of the rows to multiply, or None for all of them."""
        if not self.skip_ignored_rows:
            return None
        valid_rows, row_count = self.kernel.find_valid_rows(), self.kernel.layout.row_count
        # A matmul's rounding depends on its row count. So a backward pass must repeat the rows of
        # a forward pass that may have kept its logits, or that has saved the shards' statistics.
        must_repeat_rows = self.is_single_chunk() or self.shard.group_names
        if grad_outputs is not None and self.kernel.reduction == NONE and not must_repeat_rows:
            grads = [x.reshape(row_count, -1) for x in grad_outputs if x is not None]
            has_grad = torch.cat(grads, 1).any(1)
            valid_rows = has_grad if valid_rows is None else valid_rows & has_grad
        if valid_rows is None:
            return None
        indices = valid_rows.expand(row_count).nonzero().view(-1)
        return indices if len(indices) < row_count else None

    def iterate_chunks(self, grad_outputs: GradOutputs | None = None) -> Iterator[Chunk]:
        """Yield at least one chunk. They have nearly equal sizes, and share one buffer."""
        indices, heads = self.select_rows(grad_outputs), self._get_heads()
        row_count = self.kernel.layout.row_count if indices is None else len(indices)
        chunk_count = max(math.ceil(row_count / self._get_max_chunk_size()), 1)
        size = math.ceil(row_count / chunk_count)
        buffers = [head.allocate_logits(size) for head in heads]
        for start in range(0, max(row_count, 1), max(size, 1)):
            span = slice(start, start + size)
            rows = span if indices is None else indices[span]
            logits = buffers if chunk_count == 1 else [x[: row_count - start] for x in buffers]
            for head, output in zip(heads, logits, strict=True):
                head.compute_logits(rows, output)
            yield Chunk(rows, *logits)

    def count_flops(self, row_count: int, needs_grad: Names) -> int:
        head, *constant_heads = self._get_heads()
        constant_flops = sum(x.count_flops(row_count, needs_grad=()) for x in constant_heads)
        return head.count_flops(row_count, needs_grad) + constant_flops

    def _get_heads(self) -> list[Head]:
        return [head for head in (self.head, self.kernel.target_head) if head is not None]

    def _get_chunking_class_count(self) -> int:
        """Every rank must make the same chunks, because each chunk has a collective."""
        if self.shard.group_names:
            return math.ceil(self.shard.vocab_size / self.shard.count_shards())
        return self.head.class_count

    def _get_max_chunk_size(self) -> int:
        row_count, class_count = self.kernel.layout.row_count, self._get_chunking_class_count()
        return self.chunk_size or get_default_chunk_size(row_count, class_count)
