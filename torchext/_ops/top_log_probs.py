"""The largest log-probabilities of each row."""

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
from torchext._decompositions import apply_softcap, find_nan_rows
from torchext._library import SymInt, define_op
from torchext._ops.log_prob import LOG_PROB_BACKWARD, LogProbOptions, decompose_log_prob
from torchext._row_layout import RowLayout, reduce_grad_temperature
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._validation import (
    PerRow,
    check_tensor,
    get_compute_dtype,
    parse_softcap,
    split_temperature,
    to_int,
)


class TopLogProbOptions(NamedTuple):
    k: SymInt
    temperature: float
    softcap: float


def _check_arguments(logits: Tensor, temperature_tensor: Tensor | None, k: int) -> RowLayout:
    layout = RowLayout(logits, -1, "logits")
    if logits.dim() == 0:
        raise ValueError("logits must have a class dimension, got shape []")
    if not 0 <= k <= layout.class_count:
        raise ValueError(f"k must be from 0 to the class count, {layout.class_count}, got {k}")
    layout.check_per_row_floats(temperature=temperature_tensor)
    return layout


def _infer_outputs(
    logits: Tensor, temperature_tensor: Tensor | None, options: TopLogProbOptions
) -> tuple[Tensor, Tensor, Tensor]:
    layout = _check_arguments(logits, temperature_tensor, options.k)
    shape, dtype = [*layout.row_shape, options.k], get_compute_dtype(logits)
    return (
        logits.new_empty(shape, dtype=dtype),
        logits.new_empty(shape, dtype=torch.int64),
        layout.allocate_statistics(2, dtype),
    )


# Returns the log-probabilities, their classes, and the statistics of the log_prob operator.
_TOP_LOG_PROBS = define_op(
    "top_log_probs(Tensor logits, Tensor? temperature_tensor, ...) -> (Tensor, Tensor, Tensor?)",
    TopLogProbOptions,
    _infer_outputs,
)


def _to_log_prob_options(options: TopLogProbOptions) -> LogProbOptions:
    return LogProbOptions(-1, False, options.temperature, options.softcap)


def _decompose_at_index(
    logits: Tensor, temperature_tensor: Tensor | None, index: Tensor, options: TopLogProbOptions
) -> Tensor:
    return decompose_log_prob(
        logits, index, temperature_tensor, None, None, None, -1, _to_log_prob_options(options)
    )[0]


def _decompose_top_log_probs(
    logits: Tensor, temperature_tensor: Tensor | None, options: TopLogProbOptions
) -> tuple[Tensor, Tensor]:
    _check_arguments(logits, temperature_tensor, options.k)
    x = apply_softcap(logits.detach().to(get_compute_dtype(logits)), options.softcap)
    order = x.masked_fill(find_nan_rows(x, -1), 0).argsort(dim=-1, descending=True, stable=True)
    index = order[..., : options.k].contiguous()
    return _decompose_at_index(logits, temperature_tensor, index, options), index


class TopLogProbsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, temperature_tensor: Tensor | None, options: TopLogProbOptions
    ) -> tuple[Tensor, Tensor]:
        arguments = logits, temperature_tensor, *options
        log_probs, index, statistics = call_below_autograd(_TOP_LOG_PROBS, arguments)
        ctx.save_for_backward(logits, temperature_tensor, index, statistics)
        ctx.options = options
        return log_probs, index

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor, _grad_index: Tensor) -> Gradients:
        logits, temperature_tensor, index, statistics = ctx.saved_tensors
        if is_backward_differentiated():
            return compute_vjp(
                ctx,
                lambda x, t, options: _decompose_at_index(x, t, index, options),
                (logits, temperature_tensor, ctx.options),
                [grad_log_probs],
            )
        tensors = logits, index, temperature_tensor, None, None, None, statistics
        options = ctx.needs_input_grad[:2], -1, *_to_log_prob_options(ctx.options)
        arguments = *tensors, grad_log_probs, None, *options
        grad_logits, per_row = call_below_autograd(LOG_PROB_BACKWARD, arguments)
        return grad_logits, reduce_grad_temperature(per_row, temperature_tensor, -1), None


_dispatch_top_log_probs = register_differentiable(
    _TOP_LOG_PROBS, TopLogProbOptions, TopLogProbsFunction, _decompose_top_log_probs
)


def top_log_probs(
    logits: Tensor, k: int, *, temperature: PerRow = 1.0, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """The `k` largest values of the log-softmax and their classes, without computing the rest.

    Args:
        logits: Logits, with classes along the last dimension.
        k: From 0 to the class count.
        temperature, softcap: As for `cross_entropy`.

    Both results have shape `[*row_shape, k]`, in descending order with ties to the lower index.

    >>> torchext.top_log_probs(torch.tensor([0.0, 1.0, 1.0, -torch.inf]), 2)
    (tensor([-0.8620, -0.8620]), tensor([1, 2]))
    """
    if type(logits) is not Tensor and needs_redirect(logits):
        return redirect_call(top_log_probs, locals())
    check_tensor("logits", logits)
    temperature, temperature_tensor = split_temperature(temperature, logits)
    options = TopLogProbOptions(to_int("k", k), temperature, parse_softcap(softcap))
    return _dispatch_top_log_probs((logits, temperature_tensor), options)[:2]
