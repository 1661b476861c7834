"""A linear layer and log_prob, without the full logits."""

from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from torchext._linear.arguments import (
    LinearArguments,
    parse_chunk_size,
    parse_head,
    parse_skip_ignored_rows,
    split_weight_shard,
)
from torchext._linear.function import LinearOperator
from torchext._linear.head import Head, Names, Rows
from torchext._linear.kernel import (
    Chunk,
    GradOutputs,
    KernelGradients,
    RowOutput,
    RowSelector,
    make_logit_layout,
    make_placeholder_rows,
)
from torchext._ops.log_prob import (
    LOG_PROB,
    LOG_PROB_BACKWARD_INPLACE,
    LogProbArguments,
    LogProbBackwardArguments,
    LogProbParams,
    decompose_log_prob,
    parse_log_prob,
)
from torchext._ops.reduce_targets import REDUCE_TARGETS, TargetArguments
from torchext._records import RecordLayout
from torchext._routing import Rule, make_overridable, route
from torchext._row_statistics import RowOutputs
from torchext._sharding.collectives import VocabShard
from torchext._sharding.kernels import ShardParams
from torchext._validation import NONE, PerRow

_PARAMS_LAYOUT = RecordLayout(LogProbParams)


class LogProbKernel:
    """A `ShardableKernel`."""

    reduction = NONE
    target_head: Head | None = None

    def __init__(self, head: Head, params: LogProbParams, shard: VocabShard) -> None:
        self.layout, self.params, self._shard = make_logit_layout(head), params, shard
        self.layout.check_per_row_floats(temperature=params.temperature_tensor)
        index: Any = params.index
        row_rank = len(self.layout.row_shape)
        self._index = self.layout.align_indices(
            "index",
            index.flatten(row_rank) if index.dim() > row_rank else index.unsqueeze(-1),
            allow_multiple=True,
        )
        self.compute_dtype = dtype = head.compute_dtype
        self.row_outputs = {"values": RowOutput(index.shape, dtype, is_differentiable=True)}
        if params.return_entropy:
            self.row_outputs["entropy"] = RowOutput(
                self.layout.row_shape, dtype, is_differentiable=True
            )
        self._selector = RowSelector(
            self.layout, _PARAMS_LAYOUT, params._replace(index=self._index)
        )

    def compute_inverse_divisor(self) -> None:
        if self._index.is_cpu:  # Only there does an error name its row.
            rows, params = make_placeholder_rows(self, self._shard), self.params
            REDUCE_TARGETS.call_kernel(
                TargetArguments(
                    rows, self._index, params.temperature_tensor, ignore_index=params.ignore_index
                )
            )

    def find_valid_rows(self) -> Tensor:
        return (self._index.long() != self.params.ignore_index).any(-1).flatten()

    def has_unit_gradients(self) -> bool:
        return False

    def compute_outputs(self, chunk: Chunk) -> RowOutputs:
        outputs = LOG_PROB.call_kernel(
            LogProbArguments(chunk.logits, self._selector.select(chunk.rows))
        )
        return RowOutputs(outputs.log_probs, outputs.entropy)

    def overwrite_with_gradient(
        self, chunk: Chunk, grad_outputs: GradOutputs, needs_grad: Names
    ) -> tuple[RowOutputs, KernelGradients]:
        params = self._selector.select(chunk.rows)
        outputs: Any = LOG_PROB.call_kernel(LogProbArguments(chunk.logits, params))
        grad_log_probs, grad_entropy = grad_outputs
        arguments = LogProbBackwardArguments(
            chunk.logits,
            outputs.saved_statistics,
            None if grad_log_probs is None else grad_log_probs.reshape(outputs.log_probs.shape),
            grad_entropy,
            output_mask=(True, "temperature_tensor" in needs_grad),
            params=params,
        )
        gradients = KernelGradients(
            temperature_tensor=LOG_PROB_BACKWARD_INPLACE.call_kernel(arguments)
        )
        return RowOutputs(outputs.log_probs, outputs.entropy), gradients

    def decompose(self, logits: Tensor) -> RowOutputs:
        outputs: Any = decompose_log_prob(
            LogProbArguments(logits, self.params._replace(index=self._index))
        )
        return RowOutputs(
            outputs.log_probs.reshape(self.row_outputs["values"].shape), outputs.entropy
        )

    def select_shard_params(self, rows: Rows) -> ShardParams:
        return self._selector.select(rows).to_shard_params()


_OPERATOR = LinearOperator("linear_log_prob", LogProbParams, LogProbKernel)


def _compute_log_prob(
    arguments: LinearArguments[LogProbParams], shard: VocabShard | None = None
) -> Any:
    outputs = _OPERATOR(arguments, shard)
    return (outputs.values, outputs.entropy) if arguments.params.return_entropy else outputs.values


_RULE = Rule(_OPERATOR.layout, _compute_log_prob, can_shard_classes=True)


class _Keywords(TypedDict, total=False):
    linear_bias: Tensor | None
    ignore_index: int
    temperature: PerRow
    softcap: float | None
    logit_scale: float
    logit_dtype: torch.dtype | None
    skip_ignored_rows: bool | None
    chunk_size: int | None


@overload
def linear_log_prob(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    return_entropy: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def linear_log_prob(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    return_entropy: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Tensor, Tensor]: ...
@make_overridable
def linear_log_prob(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    logit_dtype: torch.dtype | None = None,
    skip_ignored_rows: bool | None = None,
    return_entropy: bool = False,
    chunk_size: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`log_prob(F.linear(input, linear_weight, linear_bias), index)` in less memory.

    Args:
        input: Floating hidden states of shape `[..., H]`.
        linear_weight: `[classes, H]`, in the dtype of `input`.
        index: Class indices of shape `[...]`, which any further dimensions may follow.
        linear_bias, logit_scale, logit_dtype, skip_ignored_rows, chunk_size: As for
            `linear_cross_entropy`.
        ignore_index, temperature, softcap, return_entropy: As for `log_prob`.

    Returns:
        What `log_prob` returns for the row shape `[...]`.

    >>> torchext.linear_log_prob(torch.zeros(2, 8), torch.randn(4, 8), torch.tensor([3, -100]))
    tensor([-1.3863,  0.0000])
    """
    linear_weight, shard = split_weight_shard(linear_weight)
    head = parse_head(input, linear_weight, linear_bias, logit_dtype, logit_scale)
    params = parse_log_prob(
        input,
        index,
        dim=-1,
        temperature=temperature,
        softcap=softcap,
        ignore_index=ignore_index,
        return_entropy=return_entropy,
    )
    params = params._replace(index=index.detach())
    skip_ignored_rows = parse_skip_ignored_rows(skip_ignored_rows, input)
    return route(
        _RULE, LinearArguments(head, params, skip_ignored_rows, parse_chunk_size(chunk_size), shard)
    )
