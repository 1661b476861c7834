"""A loss's chunks over one shard of `linear_weight`.

The gradients of `input` and the temperature are this shard's parts, so the caller sums them over
the shards.
"""

from typing import Any, Protocol

from torch import Tensor

from torchext._linear.arguments import LinearArguments
from torchext._linear.head import Names, Rows
from torchext._linear.kernel import (
    Chunk,
    ChunkKernel,
    GradOutputs,
    KernelGradients,
    RowOutput,
    flatten_rows,
)
from torchext._row_statistics import (
    RowOutputs,
)
from torchext._sharding.collectives import gather_shards
from torchext._sharding.kernels import STATISTIC_COUNT, ShardKernels, ShardParams, check_shard
from torchext._sharding.loss import raise_unsupported_transform


class ShardableKernel(ChunkKernel, Protocol):
    def select_shard_params(self, rows: Rows) -> ShardParams:
        """Return the unreduced loss of `rows`."""


class ShardKernel:
    """Runs the sharded kernels in place of those of `local`, which checks and selects the tensors.

    The forward pass saves the merged statistics, so that the backward pass has no collective.
    """

    def __init__(
        self,
        local: ShardableKernel,
        arguments: LinearArguments[Any],
        saved_statistics: Tensor | None,
    ) -> None:
        self._local, self._arguments, self._saved_statistics = local, arguments, saved_statistics
        self.layout, self.params, self.reduction = local.layout, local.params, local.reduction
        self.compute_dtype, self.target_head = local.compute_dtype, local.target_head
        self.find_valid_rows, self.has_unit_gradients = (
            local.find_valid_rows,
            local.has_unit_gradients,
        )
        statistics = RowOutput([*self.layout.row_shape, STATISTIC_COUNT], self.compute_dtype)
        self.row_outputs = local.row_outputs | {"saved_statistics": statistics}

    def compute_inverse_divisor(self) -> Tensor | None:
        """Also compare the ranks' arguments, before the size of a collective depends on them."""
        if self._saved_statistics is not None:
            return self._local.compute_inverse_divisor()
        layout, shard = self.layout, self._arguments.shard
        inverse_divisor = failure = valid_rows = None
        try:
            check_shard(shard, getattr(self.params, "weight", None), "argmax" in self.row_outputs)
            inverse_divisor = self._local.compute_inverse_divisor()
            valid_rows = self.find_valid_rows() if self._arguments.skip_ignored_rows else None
        except Exception as error:
            failure = error
        row_count = (
            layout.row_count
            if valid_rows is None
            else valid_rows.to(layout.input.device).expand(layout.row_count).sum()
        )
        no_values = layout.input.new_empty(0, dtype=self.compute_dtype)
        gather_shards(no_values, shard, layout.class_count, row_count, failure)
        return inverse_divisor

    def compute_outputs(self, chunk: Chunk) -> RowOutputs:
        params = self._local.select_shard_params(chunk.rows)
        outputs: Any = ShardKernels(chunk.logits, params, self._arguments.shard).compute_outputs()
        return outputs._replace(
            argmax=outputs.argmax.long() if "argmax" in self.row_outputs else None,
            saved_statistics=outputs.saved_statistics.view(STATISTIC_COUNT, len(chunk.logits)).T,
        )

    def overwrite_with_gradient(
        self, chunk: Chunk, grad_outputs: GradOutputs, needs_grad: Names
    ) -> tuple[RowOutputs, KernelGradients]:
        outputs: Any = RowOutputs()
        if self._saved_statistics is None:
            outputs = self.compute_outputs(chunk)
            statistics = outputs.saved_statistics
        else:
            statistics = flatten_rows(self.layout, self._saved_statistics)[chunk.rows]
        grad_values, grad_entropy = grad_outputs
        params = self._local.select_shard_params(chunk.rows)
        if grad_values is not None and params.index is not None:
            grad_values = grad_values.reshape(params.index.shape)
        output_mask = [True, *(name in needs_grad for name in KernelGradients._fields)]
        gradients = ShardKernels(chunk.logits, params, self._arguments.shard).compute_gradients(
            statistics.T.flatten(), grad_values, grad_entropy, output_mask, is_inplace=True
        )
        return outputs, KernelGradients(gradients.target, gradients.temperature_tensor)

    def decompose(self, logits: Tensor) -> RowOutputs:
        raise_unsupported_transform()
