"""Divergences between the softmaxes of two sets of logits."""

from math import inf, log
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import (
    Gradients,
    call_below_autograd,
    compute_vjp,
    is_backward_differentiated,
    register_differentiable,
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
from torchext._library import define_op
from torchext._ops.reduce_targets import get_checked_input
from torchext._row_layout import RowLayout, allocate_gradients, reduce_grad_temperature
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._validation import (
    PerRow,
    PerRowInt,
    Reduction,
    check_tensor,
    check_unit_interval,
    get_compute_dtype,
    get_default_softmax_dim,
    parse_reduction,
    parse_softcap,
    split_temperature,
    to_int,
    to_integer_tensor,
)


class DivergenceOptions(NamedTuple):
    dim: int
    reduction: int
    temperature: float
    beta: float | None  # Jensen-Shannon with it, and Kullback-Leibler without.
    softcap: float
    target_softcap: float


_KL_STATISTIC_COUNT, _JS_STATISTIC_COUNT = 5, 6


def _check_tensors(
    input: Tensor,
    target: Tensor,
    temperature_tensor: Tensor | None,
    row_mask: Tensor | None,
    options: DivergenceOptions,
) -> RowLayout:
    layout = RowLayout(input, options.dim, "input_logits")
    layout.check_same_shape("target_logits", target)
    layout.check_per_row_floats(temperature=temperature_tensor)
    layout.check_per_row_integers(row_mask=row_mask)
    return layout


def _infer_outputs(input: Tensor, target: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, options = others
    statistic_count = _KL_STATISTIC_COUNT if options.beta is None else _JS_STATISTIC_COUNT
    layout = _check_tensors(input, target, *others)
    return layout.allocate_loss(
        options.reduction, statistic_count, get_compute_dtype(input, target)
    )


def _infer_gradients(input: Tensor, target: Tensor, *others: Any) -> Gradients:
    *_, output_mask, options = others
    return allocate_gradients(output_mask, like=(input, target), dim=options.dim)


_TENSORS = "Tensor input, Tensor target, Tensor? temperature_tensor, Tensor? row_mask"
DIVERGENCE = define_op(
    f"divergence({_TENSORS}, ...) -> (Tensor, Tensor?)", DivergenceOptions, _infer_outputs
)
_DIVERGENCE_BACKWARD = define_op(
    f"divergence_backward({_TENSORS}, Tensor statistics, Tensor grad_output, bool[] output_mask, "
    "...) -> (Tensor?, Tensor?, Tensor?)",
    DivergenceOptions,
    _infer_gradients,
)

# Writes the gradients of the logits over them, and returns that of each row's temperature.
DIVERGENCE_BACKWARD_INPLACE = define_op(
    "divergence_backward_(Tensor(a!) input, Tensor(b!) target, Tensor? temperature_tensor, "
    "Tensor? row_mask, Tensor statistics, Tensor grad_output, bool[] output_mask, ...) -> Tensor?",
    DivergenceOptions,
    lambda *arguments: _infer_gradients(*arguments)[-1],
)


def _compute_mixture_term(softmax: Softmax, weight: float, log_ratio: Tensor, dim: int) -> Tensor:
    """Return `weight * KL(softmax || mixture)`, given its log ratio to the other distribution."""
    probs = softmax.compute_probs()
    log_odds = log_ratio.masked_fill(probs == 0, 0) + log(weight / (1 - weight))
    log_ratio_to_mixture = torch.nn.functional.logsigmoid(log_odds) - log(weight)
    return weight * compute_expectation(probs, log_ratio_to_mixture, dim)


def decompose_divergence(
    input: Tensor,
    target: Tensor,
    temperature_tensor: Tensor | None,
    row_mask: Tensor | None,
    options: DivergenceOptions,
) -> tuple[Tensor]:
    layout = _check_tensors(input, target, temperature_tensor, row_mask, options)
    dim, beta, dtype = options.dim, options.beta, get_compute_dtype(input, target)
    valid_rows = make_row_mask(layout, row_mask)
    input = get_checked_input(layout, temperature_tensor=temperature_tensor)
    inverse = invert_temperature(layout, options.temperature, temperature_tensor, dtype)
    input, target = input.to(dtype), target.to(dtype)
    sides = (input, options.softcap), (target, options.target_softcap)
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
    loss = reduce_losses(layout, losses.masked_fill(~valid_rows, 0), valid_rows, options.reduction)
    return (loss,)


class DivergenceFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        temperature_tensor: Tensor | None,
        row_mask: Tensor | None,
        options: DivergenceOptions,
    ) -> tuple[Tensor]:
        tensors = input, target, temperature_tensor, row_mask
        loss, statistics = call_below_autograd(DIVERGENCE, tensors + options)
        ctx.save_for_backward(*tensors, statistics)
        ctx.options = options
        return (loss,)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> Gradients:
        input, target, temperature_tensor, row_mask, statistics = ctx.saved_tensors
        tensors, options = (input, target, temperature_tensor, row_mask), ctx.options
        if is_backward_differentiated():
            return compute_vjp(ctx, decompose_divergence, (*tensors, options), [grad_loss])
        output_mask = ctx.needs_input_grad[:3]
        arguments = *tensors, statistics, grad_loss, output_mask, *options
        grad_input, grad_target, per_row = call_below_autograd(_DIVERGENCE_BACKWARD, arguments)
        grad_temperature = reduce_grad_temperature(per_row, temperature_tensor, options.dim)
        return grad_input, grad_target, grad_temperature, None, None


_dispatch_divergence = register_differentiable(
    DIVERGENCE, DivergenceOptions, DivergenceFunction, decompose_divergence
)


def parse_beta(beta: float) -> tuple[float | None, bool]:
    """Return the operator's `beta`, and whether input and target trade places.

    At 0 and 1 the mixture formula is 0, and its limits after rescaling are the two KL divergences.
    """
    beta = check_unit_interval("beta", beta)
    return beta if 0.0 < beta < 1.0 else None, beta == 1.0


def _compute_divergence(
    input: Tensor,
    target: Tensor,
    dim: int | None,
    temperature: PerRow,
    row_mask: PerRowInt | None,
    reduction: str,
    softcap: float | None,
    target_softcap: float | None,
    beta: float | None,
    is_reversed: bool,
) -> Tensor:
    check_tensor("input_logits", input)
    check_tensor("target_logits", target)
    dim = get_default_softmax_dim(input) if dim is None else to_int("dim", dim)
    temperature, temperature_tensor = split_temperature(temperature, input)
    caps = parse_softcap(softcap), parse_softcap(target_softcap, "target_softcap")
    if is_reversed:
        RowLayout(input, dim, "input_logits").check_same_shape("target_logits", target)
        input, target, caps = target, input, (caps[1], caps[0])
    tensors = input, target, temperature_tensor, to_integer_tensor("row_mask", row_mask, input)
    options = DivergenceOptions(dim, parse_reduction(reduction), temperature, beta, *caps)
    return _dispatch_divergence(tensors, options)[0]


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
    """`KL(p || q)`, where `q` is the softmax of `input_logits` and `p` that of `target_logits`.

    Both are differentiable. "mean" sums over classes and averages over the valid
    rows. No factor of `temperature**2` is applied. `dim=None` is as for `softmax`. `softcap`
    caps the input and `target_softcap` the target, as in `cross_entropy`.

    >>> torchext.softmax_kl_div(torch.zeros(1, 2), torch.tensor([[0.0, -torch.inf]]))
    tensor(0.6931)
    """
    if type(input_logits) is not Tensor and needs_redirect(input_logits):
        return redirect_call(softmax_kl_div, locals())
    return _compute_divergence(
        input_logits,
        target_logits,
        dim,
        temperature,
        row_mask,
        reduction,
        softcap,
        target_softcap,
        None,
        False,
    )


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

    `beta=0` gives `KL(p || q)` and `beta=1` gives `KL(q || p)`. The other arguments are those of
    `softmax_kl_div`.

    >>> torchext.softmax_js_div(torch.tensor([-torch.inf, 0.0]), torch.tensor([0.0, -torch.inf]))
    tensor(0.6931)
    """
    if type(input_logits) is not Tensor and needs_redirect(input_logits):
        return redirect_call(softmax_js_div, locals())
    return _compute_divergence(
        input_logits,
        target_logits,
        dim,
        temperature,
        row_mask,
        reduction,
        softcap,
        target_softcap,
        *parse_beta(beta),
    )
