"""Log-probabilities of indexed classes, and entropy."""

from math import inf
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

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
    apply_threshold,
    compute_expectation,
    find_nan_rows,
    invert_temperature,
    make_nan_term,
    make_row_mask,
)
from torchext._operator import Operator
from torchext._ops.find_support import Support, find_support
from torchext._ops.reduce_targets import get_checked_input
from torchext._records import (
    LogitShaped,
    OutputMask,
    PerRowTensor,
    RecordLayout,
    RowShaped,
    Values,
    make_record,
)
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout, allocate_gradients
from torchext._sharding.collectives import VocabShard
from torchext._sharding.kernels import ShardParams
from torchext._sharding.loss import compute_shard_loss
from torchext._torch_compat import get_fast_apply
from torchext._validation import (
    PerRow,
    PerRowInt,
    check_tensor,
    get_compute_dtype,
    parse_softcap,
    split_temperature,
    to_bool,
    to_int,
    to_integer_tensor,
)


class LogProbParams(NamedTuple):
    """Log-probabilities without their logits. `LogProbRecord` in the C++ has the same fields."""

    index: RowShaped | None = None  # type: ignore[assignment]
    temperature_tensor: PerRowTensor | None = None
    row_mask: PerRowTensor | None = None
    threshold: PerRowTensor | None = None  # These two apply a sampler's filters.
    tie_end_index: PerRowTensor | None = None
    dim: int = -1
    ignore_index: int = -1
    return_entropy: bool = False
    temperature: float = 1.0
    softcap: float = 0.0

    def to_shard_params(self) -> ShardParams:
        return ShardParams(
            index=None if self.index is None else self.index.detach(),
            temperature_tensor=self.temperature_tensor,
            row_mask=self.row_mask,
            return_statistics=self.return_entropy,
            dim=self.dim,
            ignore_index=self.ignore_index,
            temperature=self.temperature,
            softcap=self.softcap,
        )


class LogProbArguments(NamedTuple):
    logits: LogitShaped
    params: LogProbParams


class LogProbSupportArguments(NamedTuple):
    logits: LogitShaped
    support: RowShaped
    params: LogProbParams


class _Outputs(NamedTuple):
    log_probs: Tensor | None
    entropy: Tensor | None
    saved_statistics: Tensor | None = None


class LogProbBackwardArguments(NamedTuple):
    logits: Tensor
    saved_statistics: Tensor
    grad_output: Tensor | None
    grad_entropy: Tensor | None
    output_mask: OutputMask
    params: LogProbParams


class _Gradients(NamedTuple):
    logits: Tensor | None
    temperature_tensor: Tensor | None  # It has a value for each row.


def _infer_outputs(arguments: LogProbArguments) -> _Outputs:
    logits, params = arguments
    layout, dtype = RowLayout(logits, params.dim, "logits"), get_compute_dtype(logits)
    layout.check_per_row_floats(temperature=params.temperature_tensor)
    layout.check_per_row_integers(row_mask=params.row_mask)
    if params.index is not None:
        layout.align_indices("index", params.index, allow_multiple=True)
    return _Outputs(
        None if params.index is None else logits.new_empty(params.index.shape, dtype=dtype),
        layout.allocate_per_row(dtype) if params.return_entropy else None,
        # Each row saves row_max, tail_sum and, for the entropy, its mean logit.
        layout.allocate_statistics(3 if params.return_entropy else 2, dtype),
    )


def _infer_gradients(arguments: LogProbBackwardArguments) -> _Gradients:
    like, dim = [arguments.logits], arguments.params.dim
    return _Gradients(*allocate_gradients(arguments.output_mask, like=like, dim=dim))


LOG_PROB = Operator("log_prob", LogProbArguments, _Outputs, _infer_outputs)
LOG_PROB_BACKWARD = Operator(
    "log_prob_backward", LogProbBackwardArguments, _Gradients, _infer_gradients, is_backward=True
)
# Writes the gradient of the logits over them, and returns that of each row's temperature.
LOG_PROB_BACKWARD_INPLACE = Operator(
    "log_prob_backward_",
    LogProbBackwardArguments,
    Tensor | None,
    lambda arguments: _infer_gradients(arguments).temperature_tensor,
    mutates=["logits"],
)


def decompose_log_prob(arguments: LogProbArguments) -> _Outputs:
    logits, params = arguments
    index, dim = params.index, params.dim
    layout = RowLayout(logits, dim, "logits")
    layout.check_per_row_integers(row_mask=params.row_mask)
    valid_rows = make_row_mask(layout, params.row_mask)
    if index is not None:
        indices = layout.align_indices("index", index, allow_multiple=True).long()
        is_ignored = indices == params.ignore_index
        valid_rows = ~is_ignored.all(dim, keepdim=True)
    x = get_checked_input(
        layout,
        index=index,
        temperature_tensor=params.temperature_tensor,
        ignore_index=params.ignore_index,
    )
    x = torch.atleast_1d(x).to(get_compute_dtype(x))
    x = apply_threshold(layout, x, params.threshold, params.tie_end_index).masked_fill(
        ~valid_rows, 0
    )
    inverse = invert_temperature(layout, params.temperature, params.temperature_tensor, x.dtype)
    is_nan = find_nan_rows(x, dim, params.softcap)
    softmax = Softmax(apply_softcap(x.masked_fill(is_nan, 0), params.softcap), dim, inverse)
    log_sum_exp = softmax.log_sum_exp
    log_probs = entropy = None
    if index is not None:
        # Without classes, every index is ignored and there is no logit to gather.
        source = softmax.logits if layout.class_count else log_sum_exp
        log_probs = source.gather(dim, indices.masked_fill(is_ignored, 0)) - log_sum_exp
        log_probs = log_probs + make_nan_term(is_nan.expand_as(indices), dim, x, inverse)
        log_probs = log_probs.masked_fill(is_ignored, 0).reshape(index.shape)
    if params.return_entropy:
        mean = compute_expectation(softmax.compute_probs(), softmax.logits, dim)
        entropy = log_sum_exp - mean + make_nan_term(is_nan, dim, x, inverse)
        entropy = entropy.masked_fill(~valid_rows, 0).reshape(layout.row_shape)
    return _Outputs(log_probs, entropy)


_BACKWARD_CALL = BackwardCall(LOG_PROB, LOG_PROB_BACKWARD, ("grad_output", "grad_entropy"))


class LogProbFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Values:
        ctx.set_materialize_grads(False)
        return run_and_save(ctx, LOG_PROB, values)

    @staticmethod
    def backward(
        ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None, _: None
    ) -> Gradients:
        if is_backward_differentiated():
            return compute_vjp(ctx, decompose_log_prob, [grad_log_probs, grad_entropy])
        return _BACKWARD_CALL.compute_gradients(
            ctx, ctx.saved_tensors, grad_log_probs, grad_entropy
        )


LOG_PROB.register_gradient(get_fast_apply(LogProbFunction), decompose_log_prob)


def parse_log_prob(
    logits: Tensor,
    index: Tensor | None,
    dim: int,
    temperature: PerRow,
    softcap: float | None,
    ignore_index: int = -100,
    return_entropy: bool = True,
    row_mask: PerRowInt | None = None,
) -> LogProbParams:
    """A default skips its check, which saves time."""
    temperature_tensor = threshold = tie_end_index = None
    if type(temperature) is not float or temperature != 1.0:
        temperature, temperature_tensor = split_temperature(temperature, logits)
    if type(ignore_index) is not int or ignore_index != -100:
        ignore_index = to_int("ignore_index", ignore_index)
    return make_record(
        LogProbParams,
        (
            index,
            temperature_tensor,
            None if row_mask is None else to_integer_tensor("row_mask", row_mask, logits),
            threshold,
            tie_end_index,
            to_int("dim", dim),
            ignore_index,
            to_bool("return_entropy", return_entropy),
            temperature,
            0.0 if softcap is None else parse_softcap(softcap),
        ),
    )


def flatten_index(logits: Tensor, index: Any, dim: int) -> Tensor:
    """If the classes are last, any shape may follow the row shape. Make that one dimension."""
    is_shaped = index.ndim > logits.ndim > 0 and dim in (-1, logits.ndim - 1)
    return index.flatten(logits.ndim - 1) if is_shaped else index


def compute_log_prob(arguments: LogProbArguments, shard: VocabShard | None = None) -> Any:
    """Return the log-probabilities, the entropy, or both, as `arguments` requests."""
    logits, params = arguments
    index = params.index
    if index is not None and index.ndim > logits.ndim:
        params = params._replace(index=flatten_index(logits, index, params.dim))
    if shard is None:
        log_probs, entropy, _ = LOG_PROB.dispatch((logits,) + params[:])
    else:
        log_probs, entropy, *_ = compute_shard_loss(logits, params.to_shard_params(), shard)
    if index is None:
        return entropy
    log_probs = log_probs if params.index is index else log_probs.view(index.shape)
    return (log_probs, entropy) if params.return_entropy else log_probs


def compute_from_support_logits(logits: Tensor, params: LogProbParams, support: Support) -> Any:
    """The same from the logits of `support.classes`, in their shape. `params.dim` is last."""
    index: Any = params.index
    logits = logits.masked_fill(support.is_padding, -inf)
    params = params._replace(index=support.positions, dim=-1, ignore_index=-1)
    log_probs, entropy, _ = LOG_PROB.dispatch((logits,) + params[:])
    log_probs = log_probs.view(index.shape).masked_fill(support.is_excluded.view(index.shape), -inf)
    return (log_probs, entropy) if params.return_entropy else log_probs


def _gather_classes(logits: Tensor, classes: Tensor) -> Tensor:
    """The gradient of a gather is contiguous, so this takes the dimensions in memory order."""
    if is_compiling() or logits.is_contiguous():
        return logits.gather(-1, classes)
    order = sorted(range(logits.ndim), key=logits.stride().__getitem__, reverse=True)
    gathered = logits.permute(order).gather(order.index(logits.ndim - 1), classes.permute(order))
    return gathered.movedim(list(range(logits.ndim)), order)


def compute_over_support(arguments: LogProbSupportArguments) -> Any:
    logits, classes, params = arguments
    if params.dim in (-1, logits.ndim - 1):
        index = flatten_index(logits, params.index, params.dim)
        support = find_support(logits, classes, index, params.ignore_index)
        logits = logits if logits.ndim else logits[None]
        logits = logits if logits.shape[-1] else logits.sum(-1, keepdim=True)  # Padding reads one.
        return compute_from_support_logits(
            _gather_classes(logits, support.classes), params, support
        )
    _infer_outputs(LogProbArguments(logits, params))  # Its errors have the caller's shapes.

    def move_classes(tensor: Any, source: int, destination: int) -> Any:
        has_classes = tensor is not None and tensor.ndim == logits.ndim
        return tensor.movedim(source, destination) if has_classes else tensor

    moved_logits, index, temperature = (
        move_classes(x, params.dim, -1) for x in (logits, params.index, params.temperature_tensor)
    )
    moved_params = params._replace(index=index, temperature_tensor=temperature, dim=-1)
    result = compute_over_support(LogProbSupportArguments(moved_logits, classes, moved_params))
    if params.return_entropy:
        return move_classes(result[0], -1, params.dim), result[1]
    return move_classes(result, -1, params.dim)


_RULE = Rule(LOG_PROB.layout, compute_log_prob, can_shard_classes=True)
_SUPPORT_RULE = Rule(RecordLayout(LogProbSupportArguments), compute_over_support)


class _Keywords(TypedDict, total=False):
    dim: int
    temperature: PerRow
    softcap: float | None
    ignore_index: int
    support: Tensor | None


@overload
def log_prob(
    logits: Tensor,
    index: Tensor,
    *,
    return_entropy: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def log_prob(
    logits: Tensor, index: Tensor, *, return_entropy: Literal[True], **keywords: Unpack[_Keywords]
) -> tuple[Tensor, Tensor]: ...
@make_overridable
def log_prob(
    logits: Tensor,
    index: Tensor,
    *,
    dim: int = -1,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
    support: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The log-softmax at `index`, without computing the rest of it.

    Args:
        logits: Floating logits, with classes along `dim`.
        index: Class indices in any sample dtype: one for each row, K at `dim`, or (when `dim` is
            last) the row shape followed by any shape.
        dim, temperature, softcap: As for `cross_entropy`.
        ignore_index: Such an entry gives 0, and a row of only such entries has entropy 0.
        return_entropy: Also return each row's entropy, from the same pass.
        support: Integer `[*row_shape, K]`: the only classes in each row's softmax. Negative entries
            are padding, and a duplicate counts once. An index outside it gives `-inf`.

    Returns:
        The log-probabilities in the shape of `index`, and with `return_entropy` also the entropy in
        the row shape. Both are float32, or float64 for float64 logits.

    >>> torchext.log_prob(torch.zeros(1, 4), torch.tensor([[2, -100]]), return_entropy=True)
    (tensor([[-1.3863,  0.0000]]), tensor([1.3863]))
    """
    if not type(logits) is Tensor is type(index):
        check_tensor("logits", logits)
        check_tensor("index", index)
    params = parse_log_prob(logits, index, dim, temperature, softcap, ignore_index, return_entropy)
    if support is not None:
        check_tensor("support", support)
        return route(_SUPPORT_RULE, LogProbSupportArguments(logits, support, params))
    arguments = make_record(LogProbArguments, (logits, params))
    return compute_log_prob(arguments) if type(logits) is Tensor else route(_RULE, arguments)


@make_overridable
def entropy(
    logits: Tensor,
    *,
    dim: int = -1,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    row_mask: PerRowInt | None = None,
) -> Tensor:
    """The entropy of each row's softmax, in nats.

    Args:
        logits: Floating logits, with classes along `dim`.
        dim, temperature, softcap: As for `cross_entropy`.
        row_mask: Zero marks a row whose result is 0.

    Returns:
        A tensor in the row shape. It is float32, or float64 for float64 logits.

    >>> torchext.entropy(torch.tensor([[0.0, 0.0, -torch.inf]]))
    tensor([0.6931])
    """
    check_tensor("logits", logits)
    params = parse_log_prob(logits, None, dim, temperature, softcap, row_mask=row_mask)
    arguments = make_record(LogProbArguments, (logits, params))
    return compute_log_prob(arguments) if type(logits) is Tensor else route(_RULE, arguments)
