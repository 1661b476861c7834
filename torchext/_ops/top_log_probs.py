"""The largest log-probabilities of each row."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import (
    BackwardCall,
    Gradients,
    compute_vjp,
    is_backward_differentiated,
    load_arguments,
    save_arguments,
)
from torchext._decompositions import apply_softcap, find_nan_rows
from torchext._operator import Operator
from torchext._ops.log_prob import (
    LOG_PROB_BACKWARD,
    LogProbArguments,
    LogProbParams,
    decompose_log_prob,
)
from torchext._records import LogitShaped, PerRowTensor, SymInt, Values
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout
from torchext._torch_compat import get_fast_apply
from torchext._validation import (
    PerRow,
    check_tensor,
    get_compute_dtype,
    parse_softcap,
    split_temperature,
    to_int,
)


class _TopArguments(NamedTuple):
    logits: LogitShaped
    temperature_tensor: PerRowTensor | None
    k: SymInt
    temperature: float
    softcap: float

    def to_log_prob_arguments(self, index: Tensor) -> LogProbArguments:
        params = LogProbParams(
            index, self.temperature_tensor, temperature=self.temperature, softcap=self.softcap
        )
        return LogProbArguments(self.logits, params)


class _Outputs(NamedTuple):
    log_probs: Tensor
    classes: Tensor
    saved_statistics: Tensor | None = None  # They are those of the log_prob operator.


def _check_arguments(arguments: _TopArguments) -> RowLayout:
    layout, k = RowLayout(arguments.logits, -1, "logits"), arguments.k
    if arguments.logits.dim() == 0:
        raise ValueError("logits must have a class dimension, got shape []")
    if not 0 <= k <= layout.class_count:
        raise ValueError(f"k must be from 0 to the class count, {layout.class_count}, got {k}")
    layout.check_per_row_floats(temperature=arguments.temperature_tensor)
    return layout


def _infer_outputs(arguments: _TopArguments) -> _Outputs:
    layout, logits = _check_arguments(arguments), arguments.logits
    shape, dtype = [*layout.row_shape, arguments.k], get_compute_dtype(logits)
    return _Outputs(
        logits.new_empty(shape, dtype=dtype),
        logits.new_empty(shape, dtype=torch.int64),
        layout.allocate_statistics(2, dtype),
    )


_TOP_LOG_PROBS = Operator("top_log_probs", _TopArguments, _Outputs, _infer_outputs)


def _decompose_at(classes: Tensor, arguments: _TopArguments) -> Any:
    return decompose_log_prob(arguments.to_log_prob_arguments(classes)).log_probs


def _decompose_top_log_probs(arguments: _TopArguments) -> _Outputs:
    logits = _check_arguments(arguments).input
    x = apply_softcap(logits.detach().to(get_compute_dtype(logits)), arguments.softcap)
    order = x.masked_fill(find_nan_rows(x, -1), 0).argsort(dim=-1, descending=True, stable=True)
    classes = order[..., : arguments.k].contiguous()
    return _Outputs(_decompose_at(classes, arguments), classes)


_FIXED_PARAMS = {"dim": -1, "ignore_index": -1, "return_entropy": False}
_BACKWARD_CALL = BackwardCall(
    _TOP_LOG_PROBS,
    LOG_PROB_BACKWARD,
    given_names=("grad_output", *_FIXED_PARAMS),
    saved_names=("index", "saved_statistics"),
)


class TopLogProbsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Values:
        log_probs, classes, saved_statistics = _TOP_LOG_PROBS.call_flat_kernel(values)
        save_arguments(ctx, _TOP_LOG_PROBS.layout, values, classes, saved_statistics)
        return log_probs, classes, None

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor, *_: Any) -> Gradients:
        saved = ctx.saved_tensors
        if is_backward_differentiated():
            arguments, classes, _ = load_arguments(ctx, saved)
            return compute_vjp(ctx, partial(_decompose_at, classes), [grad_log_probs], arguments)
        return _BACKWARD_CALL.compute_gradients(ctx, saved, grad_log_probs, *_FIXED_PARAMS.values())


def _compute_top_log_probs(arguments: _TopArguments) -> tuple[Tensor, Tensor]:
    log_probs, classes, _ = _TOP_LOG_PROBS.dispatch(arguments)
    return log_probs, classes


_TOP_LOG_PROBS.register_gradient(get_fast_apply(TopLogProbsFunction), _decompose_top_log_probs)
_RULE = Rule(_TOP_LOG_PROBS.layout, _compute_top_log_probs)


@make_overridable
def top_log_probs(
    logits: Tensor, k: int, *, temperature: PerRow = 1.0, softcap: float | None = None
) -> tuple[Tensor, Tensor]:
    """The `k` largest values of the log-softmax and their classes, without computing the rest.

    Args:
        logits: Floating logits, with classes along the last dimension.
        k: From 0 to the class count.
        temperature, softcap: As for `cross_entropy`.

    Returns:
        The log-probabilities (float32, or float64 for float64 logits) and their int64 classes. Both
        have the shape `[*row_shape, k]`, in descending order with ties to the lower index.

    >>> torchext.top_log_probs(torch.tensor([0.0, 1.0, 1.0, -torch.inf]), 2)
    (tensor([-0.8620, -0.8620]), tensor([1, 2]))
    """
    check_tensor("logits", logits)
    temperature, temperature_tensor = split_temperature(temperature, logits)
    arguments = _TopArguments(
        logits, temperature_tensor, to_int("k", k), temperature, parse_softcap(softcap)
    )
    return _compute_top_log_probs(arguments) if type(logits) is Tensor else route(_RULE, arguments)
