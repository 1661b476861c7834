"""Runs the kernels of a loss whose classes are sharded: reduce, gather, merge, and backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchext._operator import Operator
from torchext._records import OutputMask, SymInt
from torchext._row_layout import RowLayout, allocate_gradients
from torchext._row_statistics import MAX_CLASS_COUNT, RowOutputs
from torchext._sharding.collectives import VocabShard, gather_shards
from torchext._targets import check_targets
from torchext._validation import NONE, get_compute_dtype

_STATE = "argmax", "row_max", "sum_exp", "target_weight_sum", "target_dot_logits", "exp_dot_logits"
STATISTIC_COUNT = 4  # Each row saves row_max, tail_sum, mean_logit and target_weight_sum.


class ShardParams(NamedTuple):
    """`target` selects a cross-entropy, `index` log-probabilities, and neither the entropy.

    It has every field of `CrossEntropyParams`. `weight` has the classes of all shards.
    """

    target: Tensor | None = None
    index: Tensor | None = None  # type: ignore[assignment]
    temperature_tensor: Tensor | None = None
    weight: Tensor | None = None
    row_mask: Tensor | None = None
    row_weight: Tensor | None = None
    return_statistics: bool = False
    dim: int = -1
    ignore_index: int = -100
    reduction: int = NONE
    temperature: float = 1.0
    label_smoothing: float = 0.0
    softcap: float = 0.0
    z_loss: float = 0.0

    def get_labels(self) -> Tensor | None:
        if self.target is None:
            return self.index
        return None if self.target.is_floating_point() else self.target

    def get_compute_dtype(self, input: Tensor) -> torch.dtype:
        return get_compute_dtype(input, input if self.target is None else self.target)


class _KernelParams(NamedTuple):
    """`ShardRecord` in the C++ has the same fields. Here `loss.weight` is the shard's part."""

    weight_at_label: Tensor | None
    vocab_start: SymInt
    vocab_size: SymInt
    loss: ShardParams


class _ReduceArguments(NamedTuple):
    input: Tensor
    params: _KernelParams


class _ShardState(NamedTuple):
    fields: Tensor  # Those of `_STATE`, one after the other.
    label_logits: Tensor | None  # The shard's part of them.


class _MergeArguments(NamedTuple):
    """The first five tensors have the shards along `dim`."""

    row_max: Tensor
    sum_exp: Tensor
    target_weight_sum: Tensor
    target_dot_logits: Tensor
    exp_dot_logits: Tensor
    label_logits: Tensor | None
    argmax: Tensor | None
    params: _KernelParams


class _BackwardArguments(NamedTuple):
    input: Tensor
    saved_statistics: Tensor
    grad_output: Tensor | None
    grad_entropy: Tensor | None
    output_mask: OutputMask
    params: _KernelParams


class ShardGradients(NamedTuple):
    input: Tensor | None
    target: Tensor | None
    temperature_tensor: Tensor | None  # It has this shard's part for each row.


def check_shard(shard: VocabShard, weight: Tensor | None, return_argmax: bool) -> None:
    if shard.vocab_start < 0 or shard.vocab_size < 0:
        raise ValueError(
            "vocab_start and vocab_size must be at least 0, got "
            f"{shard.vocab_start} and {shard.vocab_size}"
        )
    if weight is not None and weight.shape != (shard.vocab_size,):
        raise ValueError(
            f"weight must have one entry for each of the {shard.vocab_size} classes of all shards, "
            f"got shape {list(weight.shape)}"
        )
    if return_argmax and shard.vocab_size > MAX_CLASS_COUNT:
        raise ValueError(
            f"return_statistics needs at most {MAX_CLASS_COUNT} classes, got {shard.vocab_size}"
        )


def check_tensors(input: Tensor, params: ShardParams) -> RowLayout:
    """`params.weight` is this shard's."""
    layout = RowLayout(input, params.dim)
    layout.check_per_row_floats(temperature=params.temperature_tensor, row_weight=params.row_weight)
    layout.check_per_row_integers(row_mask=params.row_mask)
    if params.target is not None:
        check_targets(layout, params.target, params.weight, params.row_mask, params.ignore_index)
    if params.index is not None:
        layout.align_indices("index", params.index, allow_multiple=True)
    return layout


class _MergedOutputs(NamedTuple):
    """These are the fields of `RowOutputs` that the merging kernel has."""

    values: Tensor | None
    entropy: Tensor | None
    argmax: Tensor | None
    logsumexp: Tensor | None
    saved_statistics: Tensor | None


def allocate_merged_outputs(layout: RowLayout, params: ShardParams) -> RowOutputs:
    dtype, values = params.get_compute_dtype(layout.input), None
    loss, saved_statistics = layout.allocate_loss(params.reduction, STATISTIC_COUNT, dtype)
    if params.target is not None:
        values = loss
    elif params.index is not None:
        values = loss.new_empty(params.index.shape)
    entropy, argmax, logsumexp = (
        layout.allocate_per_row(dtype) if params.return_statistics else None for _ in range(3)
    )
    return RowOutputs(values, entropy, argmax, logsumexp, saved_statistics=saved_statistics)


def _infer_state(arguments: _ReduceArguments) -> _ShardState:
    input, params = arguments.input, arguments.params.loss
    layout, labels = check_tensors(input, params), params.get_labels()
    fields = layout.allocate_statistics(len(_STATE), params.get_compute_dtype(input))
    return _ShardState(fields, None if labels is None else fields.new_empty(labels.shape))


def _infer_merged_outputs(arguments: _MergeArguments) -> _MergedOutputs:
    params = arguments.params.loss
    outputs = allocate_merged_outputs(RowLayout(arguments.row_max, params.dim), params)
    return _MergedOutputs(*(getattr(outputs, name) for name in _MergedOutputs._fields))


def _infer_gradients(arguments: _BackwardArguments) -> ShardGradients:
    input, params = arguments.input, arguments.params.loss
    like = input, input if params.target is None else params.target
    return ShardGradients(*allocate_gradients(arguments.output_mask, like=like, dim=params.dim))


_REDUCE = Operator("vocab_parallel_reduce", _ReduceArguments, _ShardState, _infer_state)
_MERGE = Operator("vocab_parallel_merge", _MergeArguments, _MergedOutputs, _infer_merged_outputs)
_BACKWARD = Operator(
    "vocab_parallel_backward",
    _BackwardArguments,
    ShardGradients,
    _infer_gradients,
    is_backward=True,
)
# Writes the gradient of `input` over it.
_BACKWARD_INPLACE = Operator(
    "vocab_parallel_backward_",
    _BackwardArguments,
    ShardGradients,
    _infer_gradients,
    mutates=["input"],
)


class ShardKernels:
    """The kernels for one shard of the logits."""

    def __init__(self, input: Tensor, params: ShardParams, shard: VocabShard) -> None:
        self._input, self._params, self._shard = input, params, shard
        self._layout = RowLayout(input, params.dim)

    def reduce(self) -> Tensor:
        """Return this shard's state and then its part of the labels' logits, as one vector."""
        params = self._params
        if params.temperature_tensor is not None:  # Its gradient needs the mean logit.
            params = params._replace(return_statistics=True)
        fields, label_logits = _REDUCE.call_kernel(
            _ReduceArguments(self._input, self._make_kernel_params(params))
        )
        return fields if label_logits is None else torch.cat([fields, label_logits.flatten()])

    def merge(self, states: Tensor) -> RowOutputs:
        """`states` has the result of `reduce` for each shard. The `argmax` output is floating."""
        layout, params, labels = self._layout, self._params, self._params.get_labels()
        packed, parts = states.tensor_split([len(_STATE) * layout.row_count], dim=1)
        packed = packed.view(len(states), len(_STATE), *layout.row_shape)
        fields = dict(zip(_STATE, packed.movedim(0, layout.dim + 1), strict=True))
        argmax = fields.pop("argmax")
        arguments = _MergeArguments(
            **fields,
            label_logits=None if labels is None else parts.sum(0).view(labels.shape),
            argmax=_merge_argmax(argmax, fields["row_max"], layout.dim)
            if params.return_statistics
            else None,
            params=self._make_kernel_params(params),
        )
        return RowOutputs(**_MERGE.call_kernel(arguments)._asdict())

    def compute_outputs(self) -> RowOutputs:
        layout, params, failure = self._layout, self._params, None
        try:
            check_shard(
                self._shard, params.weight, params.return_statistics and params.target is not None
            )
            state = self.reduce()
        except Exception as error:
            failure, labels = error, params.get_labels()
            size = len(_STATE) * layout.row_count + (0 if labels is None else labels.numel())
            state = self._input.new_empty(size, dtype=params.get_compute_dtype(self._input))
        states = gather_shards(state, self._shard, layout.class_count, layout.row_count, failure)
        return self.merge(states)

    def compute_gradients(
        self,
        saved_statistics: Tensor,
        grad_output: Tensor | None,
        grad_entropy: Tensor | None,
        output_mask: OutputMask,
        is_inplace: bool = False,
    ) -> ShardGradients:
        params = self._make_kernel_params(self._params)
        arguments = _BackwardArguments(
            self._input, saved_statistics, grad_output, grad_entropy, output_mask, params
        )
        return (_BACKWARD_INPLACE if is_inplace else _BACKWARD).call_kernel(arguments)

    def _make_kernel_params(self, params: ShardParams) -> _KernelParams:
        start, weight_at_label = self._shard.vocab_start, None
        if (weight := params.weight) is not None:
            if (labels := params.get_labels()) is not None:
                weight_at_label = select_label_weights(weight, labels)
            params = params._replace(weight=weight[start : start + self._layout.class_count])
        return _KernelParams(weight_at_label, start, self._shard.vocab_size, params)


def _merge_argmax(argmax: Tensor, row_max: Tensor, dim: int) -> Tensor:
    """Of the shards along `dim` that have the maximum, select the lowest class index."""
    return argmax.masked_fill(row_max < row_max.amax(dim, keepdim=True), torch.inf).amin(dim)


def select_label_weights(weight: Tensor, labels: Tensor) -> Tensor:
    """An ignored or invalid label gets the weight of some class."""
    return weight.take(labels.long().clamp(0, weight.numel() - 1))
