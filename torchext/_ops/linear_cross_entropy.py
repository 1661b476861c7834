"""A linear layer and cross-entropy, without the full logits."""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, Literal, TypedDict, Unpack, overload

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
from torchext._linear.unfused import compute_small_logits
from torchext._ops.cross_entropy import parse_cross_entropy
from torchext._ops.cross_entropy_operators import (
    CROSS_ENTROPY,
    CROSS_ENTROPY_WITH_GRADIENT,
    CrossEntropyArguments,
    CrossEntropyParams,
    WithGradientArguments,
    check_params,
    decompose_cross_entropy,
)
from torchext._ops.reduce_targets import REDUCE_TARGETS, TargetArguments
from torchext._records import RecordLayout
from torchext._routing import Rule, make_overridable, route
from torchext._row_statistics import (
    RowOutputs,
    RowStatistics,
    unpack_row_statistics,
)
from torchext._sharding.collectives import (
    VocabShard,
)
from torchext._sharding.kernels import ShardParams
from torchext._targets import get_class_indices
from torchext._validation import (
    MEAN,
    NONE,
    PerRow,
    PerRowInt,
    Reduction,
    get_compute_dtype,
)

_FLOAT16_MAX, _MAX_LOG_CLASS_COUNT = 65504, 44
_PARAMS_LAYOUT = RecordLayout(CrossEntropyParams)


class CrossEntropyKernel:
    """A `ShardableKernel`."""

    target_head: Head | None = None

    def __init__(self, head: Head, params: CrossEntropyParams, shard: VocabShard) -> None:
        self.layout, self.params, self._shard = make_logit_layout(head), params, shard
        # A shard's `weight` has the classes of all shards, and `ShardKernel` checks it.
        check_params(self.layout, params._replace(weight=None) if shard.group_names else params)
        self.reduction = params.reduction
        self.compute_dtype = dtype = get_compute_dtype(self.layout.input, params.target)
        shape = self.layout.row_shape
        self.row_outputs = {"values": RowOutput(shape, dtype, is_differentiable=True)}
        if params.return_statistics:
            self.row_outputs["argmax"] = RowOutput(shape, torch.int64, ignored_value=-1)
            self.row_outputs["logsumexp"] = self.row_outputs["entropy"] = RowOutput(shape, dtype)
        self._selector = RowSelector(self.layout, _PARAMS_LAYOUT, params)

    def compute_inverse_divisor(self) -> Tensor:
        _, inverse_row_count = self._inverse_divisors
        return inverse_row_count

    def find_valid_rows(self) -> Tensor | None:
        params, get_flat = self.params, self._selector.get_flat
        weights = get_flat("row_mask"), None if params.return_statistics else get_flat("row_weight")
        conditions = [x != 0 for x in weights if x is not None]
        if not params.target.is_floating_point():
            conditions.append(params.target.long().flatten() != params.ignore_index)
        return reduce(torch.logical_and, conditions) if conditions else None

    def has_unit_gradients(self) -> bool:
        params = self.params
        if (
            params.weight is not None
            or params.row_weight is not None
            or params.target.is_floating_point()
        ):
            return False
        if not params.z_loss:
            return True
        if params.temperature_tensor is not None or self.layout.input.dtype != torch.float16:
            return False
        # z_loss adds 2 * z_loss * logsumexp times the softmax.
        max_logit = min(params.softcap or _FLOAT16_MAX, _FLOAT16_MAX) / params.temperature
        return 2 * params.z_loss * (max_logit + _MAX_LOG_CLASS_COUNT) < 32

    def compute_outputs(self, chunk: Chunk) -> RowOutputs:
        arguments = CrossEntropyArguments(
            chunk.logits, needs_saved_statistics=False, params=self._select_params(chunk.rows)
        )
        outputs = CROSS_ENTROPY.call_kernel(arguments)
        return _unpack_outputs(outputs.loss, outputs.row_statistics, outputs.loss.shape)

    def overwrite_with_gradient(
        self, chunk: Chunk, grad_outputs: GradOutputs, needs_grad: Names
    ) -> tuple[RowOutputs, KernelGradients]:
        output_mask = "target" in needs_grad, "temperature_tensor" in needs_grad
        grad_losses: Any = grad_outputs.grad_values
        outputs = CROSS_ENTROPY_WITH_GRADIENT.call_kernel(
            WithGradientArguments(
                chunk.logits, grad_losses, output_mask, self._select_params(chunk.rows)
            )
        )
        gradients = KernelGradients(outputs.grad_target, outputs.grad_temperature)
        return _unpack_outputs(outputs.loss, outputs.row_statistics, outputs.loss.shape), gradients

    def decompose(self, logits: Tensor) -> RowOutputs:
        outputs = decompose_cross_entropy(logits, self.params)
        return _unpack_outputs(outputs.loss, outputs.row_statistics, self.layout.row_shape)

    def select_shard_params(self, rows: Rows) -> ShardParams:
        return ShardParams(**self._select_params(rows)._asdict())

    @cached_property
    def _inverse_divisors(self) -> tuple[Tensor, ...]:
        """Of the targets' total weight, and of the valid row count."""
        params, labels = self.params, get_class_indices(self.params.target)
        arguments = TargetArguments(
            make_placeholder_rows(self, self._shard),
            labels,
            params.temperature_tensor,
            None if labels is None else params.weight,
            params.row_mask,
            ignore_index=params.ignore_index,
        )
        return REDUCE_TARGETS.call_kernel(arguments).unbind()

    @cached_property
    def _chunk_weight(self) -> Tensor | None:
        """With this weight, a mean's weighted terms and z_loss share one divisor, the row count."""
        params = self.params
        if params.weight is None or params.reduction != MEAN or params.target.is_floating_point():
            return params.weight
        inverse_total_weight, inverse_row_count = self._inverse_divisors
        ratio = (inverse_total_weight / inverse_row_count).nan_to_num(0)
        return params.weight.to(ratio.dtype) * ratio

    def _select_params(self, rows: Rows) -> CrossEntropyParams:
        return self._selector.select(rows, weight=self._chunk_weight, reduction=NONE)


def _unpack_outputs(
    loss: Tensor, row_statistics: Tensor | None, row_shape: Sequence[int]
) -> RowOutputs:
    if row_statistics is None:
        return RowOutputs(loss)
    return RowOutputs(loss, **unpack_row_statistics(row_statistics, row_shape)._asdict())


def _compute_unfused(head: HeadArguments, params: CrossEntropyParams) -> RowOutputs:
    logits = compute_small_logits(head)
    needs_saved_statistics = False  # The autograd.Function requests them.
    loss, row_statistics, _ = CROSS_ENTROPY.dispatch((logits, needs_saved_statistics) + params[:])
    return _unpack_outputs(loss, row_statistics, logits.shape[:-1])


_OPERATOR = LinearOperator(
    "linear_cross_entropy", CrossEntropyParams, CrossEntropyKernel, _compute_unfused
)


def _compute_loss(
    arguments: LinearArguments[CrossEntropyParams], shard: VocabShard | None = None
) -> Any:
    return _OPERATOR(arguments, shard).get_loss(arguments.params.return_statistics)


_RULE = Rule(_OPERATOR.layout, _compute_loss, can_shard_classes=True)


class _Keywords(TypedDict, total=False):
    linear_bias: Tensor | None
    weight: Tensor | None
    ignore_index: int | None
    reduction: Reduction
    label_smoothing: float
    temperature: PerRow
    softcap: float | None
    z_loss: float
    row_mask: PerRowInt | None
    row_weight: PerRow | None
    logit_scale: float
    logit_dtype: torch.dtype | None
    skip_ignored_rows: bool | None
    chunk_size: int | None
    options: Any


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_statistics: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_statistics: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Tensor, RowStatistics]: ...
@make_overridable
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    row_mask: PerRowInt | None = None,
    row_weight: PerRow | None = None,
    logit_scale: float = 1.0,
    logit_dtype: torch.dtype | None = None,
    skip_ignored_rows: bool | None = None,
    return_statistics: bool = False,
    chunk_size: int | None = None,
    options: Any = None,
) -> Tensor | tuple[Tensor, RowStatistics]:
    """`cross_entropy(F.linear(input, linear_weight, linear_bias), target, dim=-1)` in less memory.

    The backward pass cannot itself be differentiated.

    Args:
        input: Floating hidden states of shape `[..., H]`.
        linear_weight: `[classes, H]`, in the dtype of `input`.
        target: Class indices of shape `[...]`, or soft labels of shape `[..., classes]`.
        linear_bias: `[classes]`, in the dtype of `linear_weight`.
        weight, reduction, label_smoothing, temperature, softcap, z_loss, row_mask, row_weight,
            return_statistics: As for `cross_entropy`.
        ignore_index: None is -100.
        logit_scale: Multiplies the linear layer's output, before `softcap`.
        logit_dtype: `torch.float32` gives float32 logits for a 16-bit `input`, and then allows a
            float32 `linear_weight`.
        skip_ignored_rows: Leaves ignored and masked rows out of the matmuls. On CUDA that waits for
            the device, so None is True on CPU and False on CUDA.
        chunk_size: At most this many rows of logits exist at once. The default is about a fifth,
            or all of them where that needs less memory.
        options: A `torch.nn.LinearCrossEntropyOptions`, whose `batch_chunk_size` is the default
            `chunk_size`.

    Returns:
        What `cross_entropy` returns for the row shape `[...]`.

    >>> hidden, head = torch.zeros(2, 3, 8), torch.nn.Linear(8, 100, bias=False)
    >>> loss = torchext.linear_cross_entropy(hidden, head.weight, torch.randint(100, (2, 3)))
    >>> round(loss.item(), 4)
    4.6052
    """
    linear_weight, shard = split_weight_shard(linear_weight)
    head = parse_head(input, linear_weight, linear_bias, logit_dtype, logit_scale)
    params = parse_cross_entropy(
        input,
        target,
        weight,
        ignore_index=-100 if ignore_index is None else ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        temperature=temperature,
        softcap=softcap,
        z_loss=z_loss,
        row_mask=row_mask,
        row_weight=row_weight,
        return_statistics=return_statistics,
    )
    skip_ignored_rows = parse_skip_ignored_rows(skip_ignored_rows, input)
    chunk_size = parse_chunk_size(chunk_size, options)
    return route(_RULE, LinearArguments(head, params, skip_ignored_rows, chunk_size, shard))
