"""Divergences between the softmaxes of two linear layers, without their full logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import call_below_autograd
from torchext._linear.arguments import LinearOptions, check_layer, parse_linear_options
from torchext._linear.chunked_loss import Chunk, ChunkedLoss, ChunkResults, Outputs
from torchext._linear.layer import LinearLayer
from torchext._linear.operator import LinearOperator
from torchext._ops.divergence import (
    DIVERGENCE,
    DIVERGENCE_BACKWARD_INPLACE,
    DivergenceOptions,
    decompose_divergence,
    parse_beta,
)
from torchext._ops.reduce_targets import reduce_targets
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._validation import (
    NONE,
    PerRow,
    PerRowInt,
    Reduction,
    get_compute_dtype,
    parse_reduction,
    parse_softcap,
    split_temperature,
    to_bool,
    to_integer_tensor,
)


class LinearDivergenceOptions(NamedTuple):
    reduction: int
    temperature: float
    beta: float | None
    is_reversed: bool  # The layer with gradients is the kernels' target.
    softcap: float
    target_softcap: float
    target_dtype: torch.dtype


class LinearDivergence(ChunkedLoss):
    name = "linear_divergence"
    tensor_schema = (
        "Tensor target_input, Tensor target_linear_weight, Tensor? target_linear_bias, "
        "Tensor? row_mask"
    )
    options_type = LinearDivergenceOptions
    layer_count = 2

    def __init__(
        self,
        tensors: Sequence[Any],
        linear_options: LinearOptions,
        options: LinearDivergenceOptions,
    ) -> None:
        super().__init__(tensors, linear_options, options)
        *_, input, weight, bias, self.row_mask = tensors
        target_options = linear_options._replace(dtype=options.target_dtype)
        self.layers.append(LinearLayer(input, weight, bias, target_options))
        self.layout.check_device("target_input", input)
        if list(input.shape[:-1]) != self.layout.row_shape:
            raise ValueError(
                f"target_input must have the row shape {self.layout.row_shape} of input, got shape "
                f"{list(input.shape)}"
            )
        if weight.shape[0] != self.layout.class_count:
            raise ValueError(
                f"target_linear_weight must have the {self.layout.class_count} classes of "
                f"linear_weight, got {weight.shape[0]}"
            )
        self.layout.check_per_row_integers(row_mask=self.row_mask)
        self.reduction = options.reduction
        self.compute_dtype = get_compute_dtype(self.layout.input, input)
        self._flat_row_mask = self.flatten_per_row("row_mask", self.row_mask)

    def allocate_row_outputs(self) -> Outputs:
        return (self.allocate_per_row(),)

    def check_data(self) -> Tensor:
        rows = self.make_placeholder_rows()
        return reduce_targets(rows, None, self.temperature_tensor, -1, None, self.row_mask)[1]

    def find_valid_rows(self) -> Tensor | None:
        return None if self._flat_row_mask is None else self._flat_row_mask != 0

    def has_unit_gradients(self) -> bool:
        """Only that of KL(p || q) by q's logits is a difference of two probabilities."""
        return self.options.beta is None and not self.options.is_reversed

    def compute_chunk(self, chunk: Chunk) -> Outputs:
        arguments = *self._select_tensors(chunk), *self._make_kernel_options(NONE)
        return call_below_autograd(DIVERGENCE, arguments)

    def differentiate_chunk(
        self, chunk: Chunk, grad_outputs: Outputs, output_mask: Sequence[bool]
    ) -> ChunkResults:
        losses, statistics = self.compute_chunk(chunk)
        tensors = *self._select_tensors(chunk), statistics, *grad_outputs
        kernel_mask = *self._order_sides(True, False), output_mask[0]
        arguments = *tensors, kernel_mask, *self._make_kernel_options(NONE)
        return ChunkResults([losses], call_below_autograd(DIVERGENCE_BACKWARD_INPLACE, arguments))

    def decompose(self) -> Outputs:
        logits = self._order_sides(*(layer.decompose() for layer in self.layers))
        options = self._make_kernel_options(self.reduction)
        return decompose_divergence(*logits, self.temperature_tensor, self.row_mask, options)

    def _order_sides[T](self, student: T, teacher: T) -> tuple[T, T]:
        return (teacher, student) if self.options.is_reversed else (student, teacher)

    def _make_kernel_options(self, reduction: int) -> DivergenceOptions:
        options = self.options
        caps = self._order_sides(options.softcap, options.target_softcap)
        return DivergenceOptions(-1, reduction, options.temperature, options.beta, *caps)

    def _select_tensors(self, chunk: Chunk) -> tuple[Tensor | None, ...]:
        per_row = map(chunk.select, (self.flat_temperature, self._flat_row_mask))
        return *self._order_sides(*chunk.logits), *per_row


_dispatch_linear_divergence = LinearOperator(LinearDivergence)


def _compute_linear_divergence(
    layer: tuple[Tensor, Tensor, Tensor | None],
    target_layer: tuple[Tensor, Tensor, Tensor | None],
    temperature: PerRow,
    softcaps: tuple[float | None, float | None],
    row_mask: PerRowInt | None,
    reduction: str,
    logit_dtype: torch.dtype | None,
    skip_ignored_rows: bool | None,
    chunk_size: int | None,
    beta: float | None,
    is_reversed: bool,
) -> Tensor:
    linear_options = parse_linear_options(*layer, 1.0, logit_dtype, skip_ignored_rows, chunk_size)
    target_dtype = check_layer(*target_layer, logit_dtype, "target_")
    temperature, temperature_tensor = split_temperature(temperature, layer[0])
    options = LinearDivergenceOptions(
        parse_reduction(reduction),
        temperature,
        beta,
        is_reversed,
        parse_softcap(softcaps[0]),
        parse_softcap(softcaps[1], "target_softcap"),
        target_dtype,
    )
    constants = [x if x is None else x.detach() for x in target_layer]
    row_mask = to_integer_tensor("row_mask", row_mask, layer[0])
    tensors = *layer, temperature_tensor, *constants, row_mask
    return _dispatch_linear_divergence(tensors, linear_options, options)[0]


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
    logit_dtype: torch.dtype | None = None,
    skip_ignored_rows: bool | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`softmax_kl_div` of two linear layers' logits, in less memory.

    The hidden sizes may differ, and the target side gets no gradient. `reverse=True` gives
    `KL(q || p)`. See `linear_cross_entropy` for the linear layers' arguments.

    >>> student, teacher = torch.zeros(3, 8), torch.ones(3, 1)
    >>> torchext.linear_kl_div(student, torch.randn(2, 8), teacher, torch.tensor([[0.0], [99.0]]))
    tensor(0.6931)
    """
    if needs_redirect(input) or needs_redirect(linear_weight):
        return redirect_call(linear_kl_div, locals())
    return _compute_linear_divergence(
        (input, linear_weight, linear_bias),
        (target_input, target_linear_weight, target_linear_bias),
        temperature,
        (softcap, target_softcap),
        row_mask,
        reduction,
        logit_dtype,
        skip_ignored_rows,
        chunk_size,
        None,
        to_bool("reverse", reverse),
    )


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
    logit_dtype: torch.dtype | None = None,
    skip_ignored_rows: bool | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`softmax_js_div` of two linear layers' logits, with the arguments of `linear_kl_div`.

    >>> hidden, weight = torch.ones(3, 1), torch.tensor([[0.0], [99.0]])
    >>> torchext.linear_js_div(hidden, weight, hidden, -weight)
    tensor(0.6931)
    """
    if needs_redirect(input) or needs_redirect(linear_weight):
        return redirect_call(linear_js_div, locals())
    return _compute_linear_divergence(
        (input, linear_weight, linear_bias),
        (target_input, target_linear_weight, target_linear_bias),
        temperature,
        (softcap, target_softcap),
        row_mask,
        reduction,
        logit_dtype,
        skip_ignored_rows,
        chunk_size,
        *parse_beta(beta),
    )
