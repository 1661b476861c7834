"""Divergences between the softmaxes of two linear layers, without their full logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._linear.arguments import (
    HeadArguments,
    LinearArguments,
    parse_chunk_size,
    parse_head,
    parse_skip_ignored_rows,
)
from torchext._linear.function import LinearOperator
from torchext._linear.head import Head, Names
from torchext._linear.kernel import (
    Chunk,
    GradOutputs,
    KernelGradients,
    RowOutput,
    RowSelector,
    make_logit_layout,
    make_placeholder_rows,
)
from torchext._linear.unfused import compute_small_logits, is_small
from torchext._ops.divergence import (
    DIVERGENCE,
    DIVERGENCE_BACKWARD_INPLACE,
    DivergenceArguments,
    DivergenceBackwardArguments,
    DivergenceParams,
    compute_divergence,
    decompose_divergence,
    parse_divergence,
)
from torchext._ops.log_prob import LOG_PROB, LogProbArguments, LogProbParams
from torchext._ops.reduce_targets import REDUCE_TARGETS, TargetArguments
from torchext._records import RecordLayout, RowShaped, make_record
from torchext._routing import Rule, make_overridable, route
from torchext._row_statistics import RowOutputs
from torchext._sharding.collectives import UNSHARDED, VocabShard
from torchext._validation import NONE, PerRow, PerRowInt, Reduction, get_compute_dtype, to_bool

_PARAMS_LAYOUT = RecordLayout(DivergenceParams)


class _LinearDivergenceParams(NamedTuple):
    target_input: RowShaped
    target_linear_weight: Tensor
    target_linear_bias: Tensor | None
    target_matmul_dtype: torch.dtype
    has_float32_target_logits: bool
    target_logit_scale: float
    is_reversed: bool  # The head with gradients is then the target of the divergence.
    return_entropy: bool  # It is that head's, has no gradient, and only a fused call returns it.
    divergence: DivergenceParams

    def get_target_head(self) -> HeadArguments:
        return HeadArguments(
            self.target_input,
            self.target_linear_weight,
            self.target_linear_bias,
            self.target_matmul_dtype,
            self.has_float32_target_logits,
            self.target_logit_scale,
        )


def make_divergence_params(
    teacher: HeadArguments,
    divergence: DivergenceParams,
    is_reversed: bool,
    return_entropy: bool = False,
) -> _LinearDivergenceParams:
    constants = [x.detach() if isinstance(x, Tensor) else x for x in teacher]
    return make_record(
        _LinearDivergenceParams, (*constants, is_reversed, return_entropy, divergence)
    )


class DivergenceKernel:
    """A `ChunkKernel`."""

    def __init__(self, head: Head, params: _LinearDivergenceParams, shard: VocabShard) -> None:
        self.layout, self.params = make_logit_layout(head), params.divergence
        input, self._is_reversed = params.target_input, params.is_reversed
        self.target_head: Any = Head(params.get_target_head())
        self.layout.check_device("target_input", input)
        if list(input.shape[:-1]) != self.layout.row_shape:
            raise ValueError(
                f"target_input must have the row shape {self.layout.row_shape} of input, got shape "
                f"{list(input.shape)}"
            )
        if self.target_head.class_count != self.layout.class_count:
            raise ValueError(
                f"target_linear_weight must have the {self.layout.class_count} classes of "
                f"linear_weight, got {self.target_head.class_count}"
            )
        self.layout.check_per_row_floats(temperature=self.params.temperature_tensor)
        self.layout.check_per_row_integers(row_mask=self.params.row_mask)
        self.reduction = self.params.reduction
        self.compute_dtype = get_compute_dtype(self.layout.input, input)
        self.row_outputs = {
            "values": RowOutput(self.layout.row_shape, self.compute_dtype, is_differentiable=True)
        }
        if params.return_entropy:
            self.row_outputs["entropy"] = RowOutput(self.layout.row_shape, head.compute_dtype)
        self._selector = RowSelector(self.layout, _PARAMS_LAYOUT, self.params)

    def compute_inverse_divisor(self) -> Tensor:
        arguments = TargetArguments(
            make_placeholder_rows(self, UNSHARDED),
            temperature_tensor=self.params.temperature_tensor,
            row_mask=self.params.row_mask,
        )
        _, inverse_row_count = REDUCE_TARGETS.call_kernel(arguments).unbind()
        return inverse_row_count

    def find_valid_rows(self) -> Tensor | None:
        row_mask = self._selector.get_flat("row_mask")
        return None if row_mask is None else row_mask != 0

    def has_unit_gradients(self) -> bool:
        """Only the gradient of KL(p || q) by q's logits is a difference of two probabilities."""
        return self.params.beta is None and not self._is_reversed

    def compute_outputs(self, chunk: Chunk) -> RowOutputs:
        loss = DIVERGENCE.call_kernel(self._select_arguments(chunk)).loss
        return RowOutputs(loss, self._compute_entropy(chunk))

    def overwrite_with_gradient(
        self, chunk: Chunk, grad_outputs: GradOutputs, needs_grad: Names
    ) -> tuple[RowOutputs, KernelGradients]:
        input, target, params = arguments = self._select_arguments(chunk)
        outputs: Any = DIVERGENCE.call_kernel(arguments)
        entropy = self._compute_entropy(chunk)
        grad_losses: Any = grad_outputs.grad_values
        output_mask = not self._is_reversed, self._is_reversed, "temperature_tensor" in needs_grad
        grad_temperature = DIVERGENCE_BACKWARD_INPLACE.call_kernel(
            DivergenceBackwardArguments(
                input, target, outputs.saved_statistics, grad_losses, output_mask, params
            )
        )
        return RowOutputs(outputs.loss, entropy), KernelGradients(
            temperature_tensor=grad_temperature
        )

    def decompose(self, logits: Tensor) -> RowOutputs:
        return RowOutputs(
            decompose_divergence(
                self._order_sides(logits, self.target_head.decompose(), self.params)
            ).loss
        )

    def _compute_entropy(self, chunk: Chunk) -> Tensor | None:
        if "entropy" not in self.row_outputs:
            return None
        divergence = self._selector.select(chunk.rows)
        params = LogProbParams(
            temperature_tensor=divergence.temperature_tensor,
            row_mask=divergence.row_mask,
            return_entropy=True,
            temperature=divergence.temperature,
            softcap=divergence.softcap,
        )
        return LOG_PROB.call_kernel(LogProbArguments(chunk.logits, params)).entropy

    def _select_arguments(self, chunk: Chunk) -> DivergenceArguments:
        return self._order_sides(
            chunk.logits, chunk.target_logits, self._selector.select(chunk.rows, reduction=NONE)
        )

    def _order_sides(
        self, student: Tensor, teacher: Any, params: DivergenceParams
    ) -> DivergenceArguments:
        arguments = DivergenceArguments(student, teacher, params)
        return arguments.swap_sides() if self._is_reversed else arguments


def _compute_unfused(head: HeadArguments, params: _LinearDivergenceParams) -> RowOutputs | None:
    target_head = params.get_target_head()
    if not is_small(target_head):
        return None
    logits, target_logits = compute_small_logits(head), compute_small_logits(target_head)
    arguments = DivergenceArguments(logits, target_logits, params.divergence)
    return RowOutputs(compute_divergence(arguments, params.is_reversed))


LINEAR_DIVERGENCE = LinearOperator(
    "linear_divergence", _LinearDivergenceParams, DivergenceKernel, _compute_unfused
)
_RULE = Rule(LINEAR_DIVERGENCE.layout, lambda arguments: LINEAR_DIVERGENCE(arguments).values)


def _route_divergence(
    student: HeadArguments,
    teacher: HeadArguments,
    divergence: DivergenceParams,
    is_reversed: bool,
    skip_ignored_rows: bool | None,
    chunk_size: int | None,
) -> Tensor:
    params = make_divergence_params(teacher, divergence, is_reversed)
    skip_ignored_rows = parse_skip_ignored_rows(skip_ignored_rows, student.input)
    return route(
        _RULE,
        LinearArguments(
            student, params, skip_ignored_rows, parse_chunk_size(chunk_size), UNSHARDED
        ),
    )


@make_overridable
def linear_kl_div(
    input: Tensor,
    linear_weight: Tensor,
    target_input: Tensor,
    target_linear_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    target_linear_bias: Tensor | None = None,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    target_softcap: float | None = None,
    reverse: bool = False,
    row_mask: PerRowInt | None = None,
    reduction: Reduction = "mean",
    logit_scale: float = 1.0,
    target_logit_scale: float = 1.0,
    logit_dtype: torch.dtype | None = None,
    skip_ignored_rows: bool | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`softmax_kl_div` of two linear layers' logits, in less memory.

    Args:
        input: Floating hidden states of shape `[..., H]`.
        linear_weight: `[classes, H]`, in the dtype of `input`.
        target_input, target_linear_weight: The teacher's, which may have another `H` and dtype,
            and get no gradient.
        linear_bias, target_linear_bias, logit_scale, target_logit_scale, logit_dtype,
            skip_ignored_rows, chunk_size: As for `linear_cross_entropy`.
        temperature, softcap, target_softcap, row_mask, reduction: As for `softmax_kl_div`.
        reverse: Gives `KL(q || p)` in place of `KL(p || q)`.

    Returns:
        What `softmax_kl_div` returns for the row shape `[...]`.

    >>> student, teacher = torch.zeros(3, 8), torch.ones(3, 1)
    >>> torchext.linear_kl_div(student, torch.randn(2, 8), teacher, torch.tensor([[0.0], [99.0]]))
    tensor(0.6931)
    """
    student = parse_head(input, linear_weight, linear_bias, logit_dtype, logit_scale)
    teacher = parse_head(
        target_input,
        target_linear_weight,
        target_linear_bias,
        logit_dtype,
        target_logit_scale,
        prefix="target_",
    )
    beta = float(to_bool("reverse", reverse))
    loss = parse_divergence(input, temperature, softcap, target_softcap, row_mask, reduction, beta)
    return _route_divergence(student, teacher, *loss, skip_ignored_rows, chunk_size)


@make_overridable
def linear_js_div(
    input: Tensor,
    linear_weight: Tensor,
    target_input: Tensor,
    target_linear_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    target_linear_bias: Tensor | None = None,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    target_softcap: float | None = None,
    beta: float = 0.5,
    row_mask: PerRowInt | None = None,
    reduction: Reduction = "mean",
    logit_scale: float = 1.0,
    target_logit_scale: float = 1.0,
    logit_dtype: torch.dtype | None = None,
    skip_ignored_rows: bool | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`softmax_js_div` of two linear layers' logits, in less memory.

    Args:
        input: Floating hidden states of shape `[..., H]`.
        linear_weight: `[classes, H]`, in the dtype of `input`.
        target_input, target_linear_weight: The teacher's, which may have another `H` and dtype,
            and get no gradient.
        linear_bias, target_linear_bias, temperature, softcap, target_softcap, row_mask, reduction,
            logit_scale, target_logit_scale, logit_dtype, skip_ignored_rows, chunk_size: As for
            `linear_kl_div`.
        beta: As for `softmax_js_div`.

    Returns:
        What `softmax_js_div` returns for the row shape `[...]`.

    >>> hidden, weight = torch.ones(3, 1), torch.tensor([[0.0], [99.0]])
    >>> torchext.linear_js_div(hidden, weight, hidden, -weight)
    tensor(0.6931)
    """
    student = parse_head(input, linear_weight, linear_bias, logit_dtype, logit_scale)
    teacher = parse_head(
        target_input,
        target_linear_weight,
        target_linear_bias,
        logit_dtype,
        target_logit_scale,
        prefix="target_",
    )
    loss = parse_divergence(input, temperature, softcap, target_softcap, row_mask, reduction, beta)
    return _route_divergence(student, teacher, *loss, skip_ignored_rows, chunk_size)
