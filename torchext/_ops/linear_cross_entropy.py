"""A linear layer and cross-entropy, without the full logits."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from torchext._autograd import call_below_autograd
from torchext._linear.arguments import LinearOptions, parse_linear_options, select_chunk_size
from torchext._linear.chunked_loss import Chunk, ChunkedLoss, ChunkResults, Outputs
from torchext._linear.operator import LinearOperator
from torchext._ops.cross_entropy import (
    CROSS_ENTROPY,
    CROSS_ENTROPY_WITH_GRADIENT,
    LossOptions,
    decompose_cross_entropy,
    parse_loss_options,
)
from torchext._ops.reduce_targets import reduce_targets
from torchext._row_statistics import RowStatistics, check_class_count, unpack_row_statistics
from torchext._targets import check_targets, get_class_indices
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._validation import (
    MEAN,
    NONE,
    PerRow,
    PerRowInt,
    Reduction,
    get_compute_dtype,
    parse_loss_tensors,
    parse_row_weight,
    split_temperature,
    to_bool,
)

_FLOAT16_MAX, _MAX_LOG_CLASS_COUNT = 65504, 44


class LinearLossOptions(NamedTuple):
    """The fields of `LossOptions`, and one more."""

    ignore_index: int
    reduction: int
    temperature: float
    label_smoothing: float
    softcap: float
    z_loss: float
    return_statistics: bool


class LinearCrossEntropy(ChunkedLoss):
    name = "linear_cross_entropy"
    tensor_schema = "Tensor target, Tensor? weight, Tensor? row_mask, Tensor? row_weight"
    options_type = LinearLossOptions
    output_count = 1 + len(RowStatistics._fields)

    def __init__(
        self, tensors: Sequence[Any], linear_options: LinearOptions, options: LinearLossOptions
    ) -> None:
        super().__init__(tensors, linear_options, LossOptions(*options[:-1]))
        *_, self.weight, self.row_mask, self.row_weight = tensors
        self.reduction, self.return_statistics = options.reduction, options.return_statistics
        check_targets(self.layout, self.target, self.weight, self.row_mask, options.ignore_index)
        self.layout.check_per_row_floats(row_weight=self.row_weight)
        if self.return_statistics:
            check_class_count(self.layout)
        self.compute_dtype = get_compute_dtype(self.layout.input, self.target)
        self._flat_row_mask = self.flatten_per_row("row_mask", self.row_mask)
        self._flat_row_weight = self.flatten_per_row("row_weight", self.row_weight)

    def allocate_row_outputs(self) -> Outputs:
        if not self.return_statistics:
            return self.allocate_per_row(), None, None, None
        losses, logsumexp, entropy = (self.allocate_per_row() for _ in range(3))
        return losses, self.allocate_per_row(-1, torch.int64), logsumexp, entropy

    def check_data(self) -> Tensor:
        labels = get_class_indices(self.target)
        label_weight = None if labels is None else self.weight
        inverse_total_weight, inverse_row_count = reduce_targets(
            self.make_placeholder_rows(),
            labels,
            self.temperature_tensor,
            self.options.ignore_index,
            label_weight,
            self.row_mask,
        ).unbind()
        if self.reduction == MEAN and label_weight is not None:
            # With this weight, the weighted terms and z_loss share one divisor, the row count.
            ratio = (inverse_total_weight / inverse_row_count).nan_to_num(0)
            self.weight = label_weight.to(ratio.dtype) * ratio
        return inverse_row_count

    def find_valid_rows(self) -> Tensor | None:
        weights = [self._flat_row_mask, None if self.return_statistics else self._flat_row_weight]
        conditions = [x != 0 for x in weights if x is not None]
        if not self.target.is_floating_point():
            conditions.append(self.target.long().flatten() != self.options.ignore_index)
        return reduce(torch.logical_and, conditions) if conditions else None

    def has_unit_gradients(self) -> bool:
        # z_loss adds 2 * z_loss * logsumexp times the softmax.
        max_logit = min(self.options.softcap or _FLOAT16_MAX, _FLOAT16_MAX)
        has_small_z_loss = not self.options.z_loss or (
            self.temperature_tensor is None
            and self.layers[0].logit_dtype == torch.float16
            and 2
            * self.options.z_loss
            * (max_logit / self.options.temperature + _MAX_LOG_CLASS_COUNT)
            < 32
        )
        is_weighted = self.weight is not None or self.row_weight is not None
        return has_small_z_loss and not (is_weighted or self.target.is_floating_point())

    def compute_chunk(self, chunk: Chunk) -> Outputs:
        arguments = (
            *self._select_tensors(chunk),
            self.return_statistics,
            False,
            *self._get_scalars(),
        )
        losses, row_statistics, _ = call_below_autograd(CROSS_ENTROPY, arguments)
        return _unpack_outputs(losses, row_statistics)

    def differentiate_chunk(
        self, chunk: Chunk, grad_outputs: Outputs, output_mask: Sequence[bool]
    ) -> ChunkResults:
        flags = self.return_statistics, output_mask[::-1]
        arguments = *self._select_tensors(chunk), *grad_outputs, *flags, *self._get_scalars()
        *outputs, grad_target, grad_temperature = call_below_autograd(
            CROSS_ENTROPY_WITH_GRADIENT, arguments
        )
        return ChunkResults(_unpack_outputs(*outputs), grad_temperature, grad_target)

    def decompose(self) -> Outputs:
        tensors = self.target, self.temperature_tensor, self.weight, self.row_mask, self.row_weight
        loss, row_statistics = decompose_cross_entropy(
            self.layers[0].decompose(), *tensors, self.return_statistics, False, -1, self.options
        )
        if row_statistics is None:
            return (loss,)
        return loss, *unpack_row_statistics(row_statistics, self.layout.row_shape)

    def _select_tensors(self, chunk: Chunk) -> tuple[Tensor | None, ...]:
        return (
            chunk.logits[0],
            self.select_wide_rows(self.target, chunk.rows),
            chunk.select(self.flat_temperature),
            self.weight,
            chunk.select(self._flat_row_mask),
            chunk.select(self._flat_row_weight),
        )

    def _get_scalars(self) -> tuple[Any, ...]:
        return -1, *self.options._replace(reduction=NONE)


def _unpack_outputs(losses: Tensor, row_statistics: Tensor | None) -> Outputs:
    if row_statistics is None:
        return (losses,)
    return losses, *unpack_row_statistics(row_statistics, losses.shape)


_dispatch_linear_cross_entropy = LinearOperator(LinearCrossEntropy)


def compute_linear_cross_entropy(
    dispatch: Callable[..., Sequence[Any]],
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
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
) -> Any:
    """Parse the arguments of `linear_cross_entropy`, for its operator or for that of a shard."""
    layer, chunk_size = (input, linear_weight, linear_bias), select_chunk_size(chunk_size, options)
    linear_options = parse_linear_options(
        *layer, logit_scale, logit_dtype, skip_ignored_rows, chunk_size
    )
    _, row_mask = parse_loss_tensors(input, target, weight, -1, row_mask)
    temperature, temperature_tensor = split_temperature(temperature, input)
    ignore_index = -100 if ignore_index is None else ignore_index
    loss_options = LinearLossOptions(
        *parse_loss_options(ignore_index, reduction, temperature, label_smoothing, softcap, z_loss),
        to_bool("return_statistics", return_statistics),
    )
    row_weight = parse_row_weight(row_weight, input)
    tensors = *layer, temperature_tensor, target, weight, row_mask, row_weight
    outputs = dispatch(tensors, linear_options, loss_options)
    return (outputs[0], RowStatistics(*outputs[1:4])) if return_statistics else outputs[0]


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
        input: Hidden states of shape `[..., H]`.
        ignore_index: None is -100.
        logit_scale: Multiplies the linear layer's output, before `softcap`.
        logit_dtype: `torch.float32` gives float32 logits for a 16-bit `input`, and then allows a
            float32 `linear_weight`.
        skip_ignored_rows: Leaves ignored and masked rows out of the matmuls. On CUDA that waits for
            the device, so None is True on CPU and False on CUDA.
        chunk_size: At most this many rows of logits exist at once; by default about a fifth.
        options: A `torch.nn.LinearCrossEntropyOptions`, whose `batch_chunk_size` is the default
            `chunk_size`.

    The other arguments are those of `cross_entropy`.

    >>> hidden, head = torch.zeros(2, 3, 8), torch.nn.Linear(8, 100, bias=False)
    >>> loss = torchext.linear_cross_entropy(hidden, head.weight, torch.randint(100, (2, 3)))
    >>> round(loss.item(), 4)
    4.6052
    """
    if needs_redirect(input) or needs_redirect(linear_weight):
        return redirect_call(linear_cross_entropy, locals())
    return compute_linear_cross_entropy(
        _dispatch_linear_cross_entropy,
        input,
        linear_weight,
        target,
        linear_bias=linear_bias,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        temperature=temperature,
        softcap=softcap,
        z_loss=z_loss,
        row_mask=row_mask,
        row_weight=row_weight,
        logit_scale=logit_scale,
        logit_dtype=logit_dtype,
        skip_ignored_rows=skip_ignored_rows,
        return_statistics=return_statistics,
        chunk_size=chunk_size,
        options=options,
    )
