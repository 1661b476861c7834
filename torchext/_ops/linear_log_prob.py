"""A linear layer and log_prob, without the full logits."""

from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from torchext._linear.arguments import (
    HeadArguments,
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
from torchext._linear.support_logits import SUPPORT_LOGITS, SupportArguments
from torchext._linear.unfused import (
    compute_small_logits,
    compute_small_support_logits,
    is_small,
    is_small_support,
)
from torchext._ops.cross_entropy_operators import (
    CROSS_ENTROPY,
    CrossEntropyArguments,
    CrossEntropyParams,
)
from torchext._ops.find_support import find_support
from torchext._ops.log_prob import (
    LOG_PROB,
    LOG_PROB_BACKWARD_INPLACE,
    LogProbArguments,
    LogProbBackwardArguments,
    LogProbParams,
    LogProbSupportArguments,
    compute_from_support_logits,
    compute_log_prob,
    compute_over_support,
    decompose_log_prob,
    flatten_index,
    parse_log_prob,
)
from torchext._ops.reduce_targets import REDUCE_TARGETS, TargetArguments
from torchext._records import RecordLayout, RowShaped, SymInt
from torchext._routing import Rule, make_overridable, route
from torchext._row_statistics import RowOutputs, unpack_row_statistics
from torchext._sharding.collectives import VocabShard
from torchext._sharding.kernels import ShardParams
from torchext._validation import NONE, PerRow, check_tensor

_PARAMS_LAYOUT = RecordLayout(LogProbParams)


class LinearLogProbParams(NamedTuple):
    """The flags request `RowOutputs` without gradients, which only unsharded fused calls have."""

    log_prob: LogProbParams
    return_argmax: bool = False
    return_mean_logit: bool = False
    return_log_sum_squares: bool = False


class _SupportArguments(NamedTuple):
    head: HeadArguments
    params: LogProbParams
    support: RowShaped
    skip_padding: bool
    chunk_size: SymInt


class LogProbKernel:
    """A `ShardableKernel`."""

    reduction = NONE
    target_head: Head | None = None

    def __init__(self, head: Head, options: LinearLogProbParams, shard: VocabShard) -> None:
        params, self._options = options.log_prob, options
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
        if options.return_argmax:
            self.row_outputs["argmax"] = RowOutput(self.layout.row_shape, torch.int64, -1)
        if options.return_mean_logit:
            self.row_outputs["mean_logit"] = RowOutput(self.layout.row_shape, dtype)
        if options.return_log_sum_squares:
            self.row_outputs["log_sum_squares"] = RowOutput(self.layout.row_shape, dtype)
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
        return self._index.shape[-1] == 1

    def compute_outputs(self, chunk: Chunk) -> RowOutputs:
        return self._compute_outputs(chunk.logits, self._selector.select(chunk.rows))

    def overwrite_with_gradient(
        self, chunk: Chunk, grad_outputs: GradOutputs, needs_grad: Names
    ) -> tuple[RowOutputs, KernelGradients]:
        params = self._selector.select(chunk.rows)
        outputs: Any = self._compute_outputs(chunk.logits, params)
        grad_log_probs, grad_entropy = grad_outputs
        arguments = LogProbBackwardArguments(
            chunk.logits,
            outputs.saved_statistics,
            None if grad_log_probs is None else grad_log_probs.reshape(outputs.values.shape),
            grad_entropy,
            output_mask=(True, "temperature_tensor" in needs_grad),
            params=params,
        )
        gradients = KernelGradients(
            temperature_tensor=LOG_PROB_BACKWARD_INPLACE.call_kernel(arguments)
        )
        return outputs, gradients

    def decompose(self, logits: Tensor) -> RowOutputs:
        outputs: Any = decompose_log_prob(
            LogProbArguments(logits, self.params._replace(index=self._index))
        )
        return RowOutputs(
            outputs.log_probs.reshape(self.row_outputs["values"].shape), outputs.entropy
        )

    def select_shard_params(self, rows: Rows) -> ShardParams:
        return self._selector.select(rows).to_shard_params()

    def _compute_outputs(self, logits: Tensor, params: Any) -> RowOutputs:
        log_probs, entropy, saved = LOG_PROB.call_kernel(LogProbArguments(logits, params))
        outputs, options = RowOutputs(log_probs, entropy, saved_statistics=saved), self._options
        if not (
            options.return_argmax or options.return_mean_logit or options.return_log_sum_squares
        ):
            return outputs

        def compute_statistics(**changes: Any) -> Any:
            loss_params = CrossEntropyParams(
                params.index[:, 0],
                return_statistics=True,
                ignore_index=params.ignore_index,
                temperature=params.temperature,
                softcap=params.softcap,
            )._replace(**changes)
            results: Any = CROSS_ENTROPY.call_kernel(
                CrossEntropyArguments(logits, False, loss_params)
            )
            return results.loss, unpack_row_statistics(results.row_statistics, results.loss.shape)

        # With uniform targets, the loss is the logsumexp less the mean logit.
        loss, statistics = compute_statistics(label_smoothing=float(options.return_mean_logit))
        outputs = outputs._replace(argmax=statistics.argmax)
        if options.return_mean_logit:
            outputs = outputs._replace(mean_logit=statistics.logsumexp - loss)
        if options.return_log_sum_squares:
            _, squares = compute_statistics(temperature=params.temperature / 2)
            outputs = outputs._replace(log_sum_squares=squares.logsumexp - 2 * statistics.logsumexp)
        return outputs


def _compute_unfused(head: HeadArguments, options: LinearLogProbParams) -> RowOutputs | None:
    index: Any = options.log_prob.index
    if index.ndim > head.input.ndim:  # The result would be a view, which limits in-place changes.
        return None
    result = compute_log_prob(LogProbArguments(compute_small_logits(head), options.log_prob))
    return RowOutputs(*result) if options.log_prob.return_entropy else RowOutputs(result)


LINEAR_LOG_PROB = LinearOperator(
    "linear_log_prob", LinearLogProbParams, LogProbKernel, _compute_unfused
)


def _compute_log_prob(
    arguments: LinearArguments[LinearLogProbParams], shard: VocabShard | None = None
) -> Any:
    outputs = LINEAR_LOG_PROB(arguments, shard)
    return outputs.values if outputs.entropy is None else (outputs.values, outputs.entropy)


def compute_log_prob_over_support(
    head: HeadArguments,
    params: LogProbParams,
    support: Tensor,
    skip_padding: bool,
    chunk_size: int = 0,
) -> Any:
    if not chunk_size and is_small(head, support):
        logits = compute_small_logits(head)
        return compute_over_support(LogProbSupportArguments(logits, support, params))
    logits = Head(head).make_placeholder_logits()
    found = find_support(
        logits, support, flatten_index(logits, params.index, -1), params.ignore_index
    )
    if not chunk_size and is_small_support(head, support):
        logits = compute_small_support_logits(head, found.classes, found.is_padding)
    else:
        classes = found.classes.masked_fill(found.is_padding, -1)
        logits = SUPPORT_LOGITS(SupportArguments(head, classes, skip_padding, chunk_size))
    return compute_from_support_logits(logits, params, found)


_RULE = Rule(LINEAR_LOG_PROB.layout, _compute_log_prob, can_shard_classes=True)
_SUPPORT_RULE = Rule(RecordLayout(_SupportArguments), lambda x: compute_log_prob_over_support(*x))


class _Keywords(TypedDict, total=False):
    linear_bias: Tensor | None
    ignore_index: int
    temperature: PerRow
    softcap: float | None
    logit_scale: float
    logit_dtype: torch.dtype | None
    skip_ignored_rows: bool | None
    support: Tensor | None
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
    support: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`log_prob(F.linear(input, linear_weight, linear_bias), index)` in less memory.

    Args:
        input: Floating hidden states of shape `[..., H]`.
        linear_weight: `[classes, H]`, in the dtype of `input`.
        index: Class indices of shape `[...]`, which any further dimensions may follow.
        linear_bias, logit_scale, logit_dtype, skip_ignored_rows, chunk_size: As for
            `linear_cross_entropy`.
        ignore_index, temperature, softcap, return_entropy: As for `log_prob`.
        support: As for `log_prob`. Only its logits are computed, and `skip_ignored_rows` then
            also skips its padding.

    Returns:
        What `log_prob` returns for the row shape `[...]`.

    >>> torchext.linear_log_prob(torch.zeros(2, 8), torch.randn(4, 8), torch.tensor([3, -100]))
    tensor([-1.3863,  0.0000])
    """
    linear_weight, shard = split_weight_shard(linear_weight)
    head = parse_head(input, linear_weight, linear_bias, logit_dtype, logit_scale)
    check_tensor("index", index)
    params = parse_log_prob(
        input,
        index,
        dim=-1,
        temperature=temperature,
        softcap=softcap,
        ignore_index=ignore_index,
        return_entropy=return_entropy,
    )
    params = params._replace(index=index.detach()) if index.requires_grad else params
    chunking = parse_skip_ignored_rows(skip_ignored_rows, input), parse_chunk_size(chunk_size)
    if support is None:
        return route(_RULE, LinearArguments(head, LinearLogProbParams(params), *chunking, shard))
    check_tensor("support", support)
    if shard.group_names:
        raise ValueError("support must be None for a sharded vocabulary, got a tensor")
    return route(_SUPPORT_RULE, _SupportArguments(head, params, support, *chunking))
