"""Runs the kernels of a loss whose classes are sharded: reduce, gather, merge, and backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import Gradients, call_below_autograd
from torchext._library import define_op
from torchext._ops.cross_entropy import LossOptions
from torchext._row_layout import RowLayout, allocate_gradients
from torchext._row_statistics import MAX_CLASS_COUNT
from torchext._targets import check_targets
from torchext._validation import NONE, get_compute_dtype
from torchext.distributed._collectives import VocabShard, gather_shards

_STATE = "argmax", "row_max", "sum_exp", "target_weight_sum", "target_dot_logits", "exp_dot_logits"
STATISTIC_COUNT = 4  # Each row saves row_max, tail_sum, mean_logit and target_weight_sum.


class LossTensors(NamedTuple):
    """`target` selects a cross-entropy, `index` log-probabilities, and neither the entropy."""

    target: Tensor | None = None
    index: Tensor | None = None  # type: ignore[assignment]
    temperature_tensor: Tensor | None = None
    weight: Tensor | None = None
    row_mask: Tensor | None = None
    row_weight: Tensor | None = None

    def get_labels(self) -> Tensor | None:
        if self.target is None:
            return self.index
        return None if self.target.is_floating_point() else self.target

    def get_compute_dtype(self, input: Tensor) -> torch.dtype:
        return get_compute_dtype(input, input if self.target is None else self.target)


class MergedOutputs(NamedTuple):
    values: Any  # The loss or the log-probabilities.
    entropy: Any
    argmax: Any  # Floating.
    logsumexp: Any
    statistics: Any  # For the backward pass.


def check_shard(shard: VocabShard, weight: Tensor | None, with_argmax: bool) -> None:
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
    if with_argmax and shard.vocab_size > MAX_CLASS_COUNT:
        raise ValueError(
            f"return_statistics needs at most {MAX_CLASS_COUNT} classes, got {shard.vocab_size}"
        )


def check_tensors(input: Tensor, tensors: LossTensors, dim: int, options: LossOptions) -> RowLayout:
    """`tensors.weight` is this shard's."""
    layout = RowLayout(input, dim)
    layout.check_per_row_floats(
        temperature=tensors.temperature_tensor, row_weight=tensors.row_weight
    )
    layout.check_per_row_integers(row_mask=tensors.row_mask)
    if tensors.target is not None:
        check_targets(layout, tensors.target, tensors.weight, None, options.ignore_index)
    if tensors.index is not None:
        layout.align_indices("index", tensors.index, allow_multiple=True)
    return layout


def allocate_merged_outputs(
    layout: RowLayout, tensors: LossTensors, with_statistics: bool, reduction: int
) -> MergedOutputs:
    dtype, values = tensors.get_compute_dtype(layout.input), None
    loss, statistics = layout.allocate_loss(reduction, STATISTIC_COUNT, dtype)
    if tensors.target is not None:
        values = loss
    elif tensors.index is not None:
        values = loss.new_empty(tensors.index.shape)
    entropy, argmax, logsumexp = (
        layout.allocate_per_row(dtype) if with_statistics else None for _ in range(3)
    )
    return MergedOutputs(values, entropy, argmax, logsumexp, statistics)


def _define_kernel(name: str, parameters: str, outputs: str, infer_outputs: Any) -> Any:
    """`infer_outputs` takes the operator's own parameters, then the tensors, `dim` and options."""

    def run_fake_kernel(*arguments: Any) -> Any:
        *leading, _weight_at_label, dim, _vocab_start, _vocab_size, options = arguments
        count = len(LossTensors._fields)
        return infer_outputs(*leading[:-count], LossTensors(*leading[-count:]), dim, options)

    schema = (
        f"vocab_parallel_{name}({parameters}, {TENSOR_SCHEMA}, Tensor? weight_at_label, int dim, "
        f"SymInt vocab_start, SymInt vocab_size, ...) -> ({outputs})"
    )
    return define_op(schema, LossOptions, run_fake_kernel)


def _infer_state(
    input: Tensor, _with_statistics: bool, tensors: LossTensors, dim: int, options: LossOptions
) -> tuple[Tensor, Tensor | None]:
    layout, labels = check_tensors(input, tensors, dim, options), tensors.get_labels()
    state = layout.allocate_statistics(len(_STATE), tensors.get_compute_dtype(input))
    return state, None if labels is None else state.new_empty(labels.shape)


def _infer_merged_outputs(row_max: Tensor, *others: Any) -> tuple[Any, ...]:
    *_, with_statistics, tensors, dim, options = others
    layout = RowLayout(row_max, dim)
    return tuple(allocate_merged_outputs(layout, tensors, with_statistics, options.reduction))


def _infer_gradients(input: Tensor, *others: Any) -> Gradients:
    *_, output_mask, tensors, dim, _options = others
    like = input, input if tensors.target is None else tensors.target
    return allocate_gradients(output_mask, like=like, dim=dim)


TENSOR_SCHEMA = ", ".join(f"Tensor? {name}" for name in LossTensors._fields)
MERGED_OUTPUT_SCHEMA = ", ".join(["Tensor?"] * len(MergedOutputs._fields))
_GRADIENTS = "Tensor statistics, Tensor? grad_output, Tensor? grad_entropy, bool[] output_mask"

# Returns a shard's state, one field after the other, and its part of the labels' logits.
_REDUCE = _define_kernel(
    "reduce", "Tensor input, bool with_statistics", "Tensor, Tensor?", _infer_state
)
# Takes each field but argmax with the shards along `dim`.
_MERGE = _define_kernel(
    "merge",
    f"{', '.join(f'Tensor {name}' for name in _STATE[1:])}, Tensor? label_logits, "
    "Tensor? argmax, bool with_statistics",
    MERGED_OUTPUT_SCHEMA,
    _infer_merged_outputs,
)
# Returns the gradients of the input and the target, and a part of each row's temperature's.
_BACKWARD = _define_kernel(
    "backward", f"Tensor input, {_GRADIENTS}", "Tensor?, Tensor?, Tensor?", _infer_gradients
)
# Writes the first of those over the input.
_BACKWARD_INPLACE = _define_kernel(
    "backward_", f"Tensor(a!) input, {_GRADIENTS}", "Tensor?, Tensor?, Tensor?", _infer_gradients
)


class ShardKernels:
    """The kernels for one shard of the logits. `tensors.weight` has the classes of all shards."""

    def __init__(
        self, input: Tensor, tensors: LossTensors, dim: int, shard: VocabShard, options: LossOptions
    ) -> None:
        self._input, self._tensors, self._shard, self._options = input, tensors, shard, options
        self._layout = RowLayout(input, dim)

    def reduce(self, with_statistics: bool) -> Tensor:
        """Return this shard's state and then its part of the labels' logits, as one vector."""
        # The temperature's gradient is centered on the mean logit, which is one of the statistics.
        with_statistics |= self._tensors.temperature_tensor is not None
        arguments = self._input, with_statistics, *self._make_arguments()
        state, label_logits = call_below_autograd(_REDUCE, arguments)
        return state if label_logits is None else torch.cat([state, label_logits.flatten()])

    def merge(self, states: Tensor, with_statistics: bool) -> MergedOutputs:
        """`states` has the result of `reduce` for each shard."""
        layout, labels = self._layout, self._tensors.get_labels()
        fields, parts = states.tensor_split([len(_STATE) * layout.row_count], dim=1)
        fields = fields.view(len(states), len(_STATE), *layout.row_shape)
        argmax = _merge_argmax(fields[:, 0], fields[:, 1]) if with_statistics else None
        fields = fields[:, 1:].movedim(0, layout.dim + 1)
        label_logits = None if labels is None else parts.sum(0).view(labels.shape)
        arguments = *fields, label_logits, argmax, with_statistics, *self._make_arguments()
        return MergedOutputs(*call_below_autograd(_MERGE, arguments))

    def compute_outputs(self, with_statistics: bool) -> MergedOutputs:
        layout, tensors, failure = self._layout, self._tensors, None
        try:
            check_shard(self._shard, tensors.weight, with_statistics and tensors.target is not None)
            state = self.reduce(with_statistics)
        except Exception as error:
            failure, labels = error, tensors.get_labels()
            size = len(_STATE) * layout.row_count + (0 if labels is None else labels.numel())
            state = self._input.new_empty(size, dtype=tensors.get_compute_dtype(self._input))
        states = gather_shards(state, self._shard, layout.class_count, layout.row_count, failure)
        return self.merge(states, with_statistics)

    def compute_gradients(
        self,
        statistics: Tensor,
        grad_output: Tensor | None,
        grad_entropy: Tensor | None,
        output_mask: Sequence[bool],
        is_inplace: bool = False,
    ) -> Gradients:
        arguments = self._input, statistics, grad_output, grad_entropy, output_mask
        op = _BACKWARD_INPLACE if is_inplace else _BACKWARD
        return call_below_autograd(op, (*arguments, *self._make_arguments()))

    def _make_arguments(self) -> tuple[Any, ...]:
        tensors, weight_at_label = self._tensors, None
        start, size, _ = self._shard
        if (weight := tensors.weight) is not None:
            if (labels := tensors.get_labels()) is not None:
                weight_at_label = select_label_weights(weight, labels)
            tensors = tensors._replace(weight=weight[start : start + self._layout.class_count])
        return *tensors, weight_at_label, self._layout.dim, start, size, *self._options


def _merge_argmax(argmax: Tensor, row_max: Tensor) -> Tensor:
    """Of the shards along dimension 0 that have the maximum, select the lowest class index."""
    return argmax.masked_fill(row_max < row_max.amax(0), torch.inf).amin(0)


def select_label_weights(weight: Tensor, labels: Tensor) -> Tensor:
    """An ignored or invalid label gets the weight of some class."""
    return weight.take(labels.long().clamp(0, weight.numel() - 1))


def make_log_prob_options(ignore_index: int, temperature: float, softcap: float) -> LossOptions:
    return LossOptions(ignore_index, NONE, temperature, 0.0, softcap, 0.0)
