"""Divergences between the softmaxes of two sets of logits."""

from math import inf, log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import (
    BackwardCall,
    Gradients,
    compute_vjp,
    is_backward_differentiated,
    run_and_save,
)
from torchext._decompositions import (
    Softmax,
    apply_softcap,
    compute_expectation,
    find_nan_rows,
    invert_temperature,
    make_nan_term,
    make_row_mask,
    reduce_losses,
)
from torchext._operator import Operator
from torchext._ops.reduce_targets import get_checked_input
from torchext._records import LogitShaped, OutputMask, PerRowTensor, Values, make_record
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout, allocate_gradients
from torchext._torch_compat import get_fast_apply
from torchext._validation import (
    PerRow,
    PerRowInt,
    Reduction,
    check_tensor,
    get_compute_dtype,
    get_default_softmax_dim,
    parse_reduction,
    parse_softcap,
    parse_unit_interval,
    split_temperature,
    to_int,
    to_integer_tensor,
)

_KL_STATISTIC_COUNT, _JS_STATISTIC_COUNT = 5, 6


class DivergenceParams(NamedTuple):
    """A divergence without its logits. `DivergenceRecord` in the C++ has the same fields."""

    temperature_tensor: PerRowTensor | None
    row_mask: PerRowTensor | None
    dim: int
    reduction: int
    temperature: float
    beta: float | None  # Jensen-Shannon with it, and Kullback-Leibler without.
    softcap: float
    target_softcap: float


class DivergenceArguments(NamedTuple):
    input_logits: LogitShaped
    target_logits: LogitShaped
    params: DivergenceParams

    def swap_sides(self) -> "DivergenceArguments":
        params = self.params
        params = params._replace(softcap=params.target_softcap, target_softcap=params.softcap)
        return DivergenceArguments(self.target_logits, self.input_logits, params)


class _Outputs(NamedTuple):
    loss: Tensor
    saved_statistics: Tensor | None = None


class DivergenceBackwardArguments(NamedTuple):
    input_logits: Tensor
    target_logits: Tensor
    saved_statistics: Tensor
    grad_output: Tensor
    output_mask: OutputMask
    params: DivergenceParams


class _Gradients(NamedTuple):
    input_logits: Tensor | None
    target_logits: Tensor | None
    temperature_tensor: Tensor | None  # It has a value for each row.


def _check_tensors(arguments: DivergenceArguments) -> RowLayout:
    layout = RowLayout(arguments.input_logits, arguments.params.dim, "input_logits")
    layout.check_same_shape("target_logits", arguments.target_logits)
    layout.check_per_row_floats(temperature=arguments.params.temperature_tensor)
    layout.check_per_row_integers(row_mask=arguments.params.row_mask)
    return layout


def _infer_outputs(arguments: DivergenceArguments) -> _Outputs:
    input, target, params = arguments
    statistic_count = _KL_STATISTIC_COUNT if params.beta is None else _JS_STATISTIC_COUNT
    layout, dtype = _check_tensors(arguments), get_compute_dtype(input, target)
    return _Outputs(*layout.allocate_loss(params.reduction, statistic_count, dtype))


def _infer_gradients(arguments: DivergenceBackwardArguments) -> _Gradients:
    like, dim = (arguments.input_logits, arguments.target_logits), arguments.params.dim
    return _Gradients(*allocate_gradients(arguments.output_mask, like=like, dim=dim))


DIVERGENCE = Operator("divergence", DivergenceArguments, _Outputs, _infer_outputs)
_BACKWARD = Operator(
    "divergence_backward",
    DivergenceBackwardArguments,
    _Gradients,
    _infer_gradients,
    is_backward=True,
)
# Writes the gradients of the logits over them, and returns that of each row's temperature.
DIVERGENCE_BACKWARD_INPLACE = Operator(
    "divergence_backward_",
    DivergenceBackwardArguments,
    Tensor | None,
    lambda arguments: _infer_gradients(arguments).temperature_tensor,
    mutates=["input_logits", "target_logits"],
)


def _compute_mixture_term(softmax: Softmax, weight: float, log_ratio: Tensor, dim: int) -> Tensor:
    """Return `weight * KL(softmax || mixture)`, given its log ratio to the other distribution."""
    probs = softmax.compute_probs()
    log_odds = log_ratio.masked_fill(probs == 0, 0) + log(weight / (1 - weight))
    log_ratio_to_mixture = torch.nn.functional.logsigmoid(log_odds) - log(weight)
    return weight * compute_expectation(probs, log_ratio_to_mixture, dim)


def decompose_divergence(arguments: DivergenceArguments) -> _Outputs:
    layout, (input, target, params) = _check_tensors(arguments), arguments
    dim, beta, dtype = params.dim, params.beta, get_compute_dtype(input, target)
    valid_rows = make_row_mask(layout, params.row_mask)
    input = get_checked_input(layout, temperature_tensor=params.temperature_tensor)
    inverse = invert_temperature(layout, params.temperature, params.temperature_tensor, dtype)
    input, target = input.to(dtype), target.to(dtype)
    sides = (input, params.softcap), (target, params.target_softcap)
    is_nan = torch.logical_or(*(find_nan_rows(x, dim, cap) for x, cap in sides))
    q, p = (
        Softmax(apply_softcap(x.masked_fill(is_nan | ~valid_rows, 0), cap), dim, inverse)
        for x, cap in sides
    )
    log_sum_ratio = (q.sum_exp / p.sum_exp).log()
    if beta is None:
        probs = p.compute_probs()
        q_logits, overflow_sum = q.split_overflow(probs)
        losses = compute_expectation(probs, p.logits - q_logits, dim) + log_sum_ratio - overflow_sum
        # A class that only q excludes makes the divergence infinite, even if p underflows.
        is_infinite = (p.shifted_input - q.shifted_input == inf).any(dim, keepdim=True)
        losses = losses + torch.where(is_infinite, inf, 0).to(dtype)
    else:
        log_ratio = p.logits - q.logits + log_sum_ratio
        losses = _compute_mixture_term(p, beta, log_ratio, dim)
        losses = losses + _compute_mixture_term(q, 1 - beta, -log_ratio, dim)
    # Rounding must not make it negative, but clamping must not flatten its minimum either.
    losses = losses - losses.detach().clamp_max(0)
    losses = losses + make_nan_term(is_nan, dim, input, target, inverse)
    loss = reduce_losses(layout, losses.masked_fill(~valid_rows, 0), valid_rows, params.reduction)
    return _Outputs(loss)


_BACKWARD_CALL = BackwardCall(DIVERGENCE, _BACKWARD)


class DivergenceFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Values:
        return run_and_save(ctx, DIVERGENCE, values)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, _: None) -> Gradients:
        if is_backward_differentiated():
            return compute_vjp(ctx, decompose_divergence, [grad_loss])
        return _BACKWARD_CALL.compute_gradients(ctx, ctx.saved_tensors, grad_loss)


DIVERGENCE.register_gradient(get_fast_apply(DivergenceFunction), decompose_divergence)


def parse_divergence(
    input: Tensor,
    temperature: PerRow,
    softcap: float | None,
    target_softcap: float | None,
    row_mask: PerRowInt | None,
    reduction: str,
    beta: float,
    dim: int = -1,
) -> tuple[DivergenceParams, bool]:
    """Also return whether input and target are swapped.

    At a `beta` of 0 or 1 the mixture formula is 0, and its rescaled limit is a KL divergence.
    """
    if type(beta) is not float or beta:
        beta = parse_unit_interval("beta", beta)
    temperature, temperature_tensor = split_temperature(temperature, input)
    params = make_record(
        DivergenceParams,
        (
            temperature_tensor,
            None if row_mask is None else to_integer_tensor("row_mask", row_mask, input),
            dim,
            parse_reduction(reduction),
            temperature,
            beta if 0.0 < beta < 1.0 else None,
            0.0 if softcap is None else parse_softcap(softcap),
            0.0 if target_softcap is None else parse_softcap(target_softcap, "target_softcap"),
        ),
    )
    return params, beta == 1.0


def compute_divergence(arguments: DivergenceArguments, is_reversed: bool) -> Tensor:
    if is_reversed:
        _check_tensors(arguments)  # After the swap, an error would name the other argument.
        arguments = arguments.swap_sides()
    loss, _ = DIVERGENCE.dispatch(DIVERGENCE.layout.flatten(arguments))
    return loss


_RULE = Rule(DIVERGENCE.layout, compute_divergence)


def _route_divergence(
    input: Tensor,
    target: Tensor,
    dim: int | None,
    temperature: PerRow,
    softcap: float | None,
    target_softcap: float | None,
    row_mask: PerRowInt | None,
    reduction: str,
    beta: float = 0.0,
) -> Tensor:
    if not type(input) is Tensor is type(target):
        check_tensor("input_logits", input)
        check_tensor("target_logits", target)
    dim = get_default_softmax_dim(input) if dim is None else to_int("dim", dim)
    params, is_reversed = parse_divergence(
        input, temperature, softcap, target_softcap, row_mask, reduction, beta, dim
    )
    arguments = make_record(DivergenceArguments, (input, target, params))
    if type(input) is Tensor:
        return compute_divergence(arguments, is_reversed)
    return route(_RULE, arguments, is_reversed=is_reversed)


@make_overridable
def softmax_kl_div(
    input_logits: Tensor,
    target_logits: Tensor,
    *,
    dim: int | None = None,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    target_softcap: float | None = None,
    row_mask: PerRowInt | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The Kullback-Leibler divergence `KL(p || q)` between two softmaxes. Both are differentiable.

    Args:
        input_logits: Floating logits, whose softmax is `q`.
        target_logits: Floating logits of the same shape, whose softmax is `p`.
        dim: The class dimension. None is the last one, up to rank 2.
        temperature: Divides both sides' logits. No factor of `temperature**2` is applied.
        softcap, target_softcap: Cap the input and the target, as in `cross_entropy`.
        row_mask: Zero marks a row to ignore.
        reduction: "none", "sum", or "mean", which averages over the valid rows.

    Returns:
        A scalar, or a tensor in the row shape for "none". It is float32, or float64 if either side
        is.

    >>> torchext.softmax_kl_div(torch.zeros(1, 2), torch.tensor([[0.0, -torch.inf]]))
    tensor(0.6931)
    """
    return _route_divergence(
        input_logits, target_logits, dim, temperature, softcap, target_softcap, row_mask, reduction
    )


@make_overridable
def softmax_js_div(
    input_logits: Tensor,
    target_logits: Tensor,
    *,
    dim: int | None = None,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    target_softcap: float | None = None,
    row_mask: PerRowInt | None = None,
    reduction: Reduction = "mean",
    beta: float = 0.5,
) -> Tensor:
    """`beta * KL(p || m) + (1 - beta) * KL(q || m)`, where `m = beta * p + (1 - beta) * q`.

    Args:
        input_logits: Floating logits, whose softmax is `q`.
        target_logits: Floating logits of the same shape, whose softmax is `p`.
        dim, temperature, softcap, target_softcap, row_mask, reduction: As for `softmax_kl_div`.
        beta: In [0, 1]. 0 gives `KL(p || q)`, and 1 gives `KL(q || p)`.

    Returns:
        The Jensen-Shannon divergence, in the shape and dtype that `softmax_kl_div` gives.

    >>> torchext.softmax_js_div(torch.tensor([-torch.inf, 0.0]), torch.tensor([0.0, -torch.inf]))
    tensor(0.6931)
    """
    return _route_divergence(
        input_logits,
        target_logits,
        dim,
        temperature,
        softcap,
        target_softcap,
        row_mask,
        reduction,
        beta,
    )
