"""Log-probabilities of indexed classes, and entropy."""

from typing import Any, Literal, NamedTuple, overload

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
    apply_threshold,
    compute_expectation,
    find_nan_rows,
    invert_temperature,
    make_nan_term,
    make_row_mask,
)
from torchext._library import define_op
from torchext._ops.reduce_targets import get_checked_input
from torchext._row_layout import RowLayout, allocate_gradients, reduce_grad_temperature
from torchext._tensor_like import needs_redirect, redirect_call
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


class LogProbOptions(NamedTuple):
    ignore_index: int
    with_entropy: bool
    temperature: float
    softcap: float


def _infer_outputs(
    logits: Tensor,
    index: Tensor | None,
    temperature_tensor: Tensor | None,
    row_mask: Tensor | None,
    threshold: Tensor | None,
    tie_end_index: Tensor | None,
    dim: int,
    options: LogProbOptions,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    layout, dtype = RowLayout(logits, dim, "logits"), get_compute_dtype(logits)
    layout.check_per_row_floats(temperature=temperature_tensor)
    layout.check_per_row_integers(row_mask=row_mask)
    if index is not None:
        layout.align_indices("index", index, allow_multiple=True)
    return (
        None if index is None else logits.new_empty(index.shape, dtype=dtype),
        layout.allocate_per_row(dtype) if options.with_entropy else None,
        # Each row saves row_max, tail_sum and, for the entropy, its mean logit.
        layout.allocate_statistics(3 if options.with_entropy else 2, dtype),
    )


def _infer_gradients(logits: Tensor, *others: Any) -> Gradients:
    *_, output_mask, dim, _options = others
    return allocate_gradients(output_mask, like=[logits], dim=dim)


def _infer_inplace_gradient(logits: Tensor, *others: Any) -> Tensor | None:
    *_, needs_grad_temperature, dim, _options = others
    return allocate_gradients([False, needs_grad_temperature], like=[logits], dim=dim)[1]


_TENSORS = (
    "Tensor? index, Tensor? temperature_tensor, Tensor? row_mask, Tensor? threshold, "
    "Tensor? tie_end_index"
)
_BACKWARD_TENSORS = f"{_TENSORS}, Tensor statistics, Tensor? grad_output, Tensor? grad_entropy"

# Returns the log-probabilities, the entropy and the statistics.
LOG_PROB = define_op(
    f"log_prob(Tensor logits, {_TENSORS}, int dim, ...) -> (Tensor?, Tensor?, Tensor?)",
    LogProbOptions,
    _infer_outputs,
)
# Returns the gradients of the logits and of each row's temperature.
LOG_PROB_BACKWARD = define_op(
    f"log_prob_backward(Tensor logits, {_BACKWARD_TENSORS}, bool[] output_mask, int dim, ...) "
    "-> (Tensor?, Tensor?)",
    LogProbOptions,
    _infer_gradients,
)
# Writes the first of those over the logits.
LOG_PROB_BACKWARD_INPLACE = define_op(
    f"log_prob_backward_(Tensor(a!) logits, {_BACKWARD_TENSORS}, bool needs_grad_temperature, "
    "int dim, ...) -> Tensor?",
    LogProbOptions,
    _infer_inplace_gradient,
)


def decompose_log_prob(
    logits: Tensor,
    index: Tensor | None,
    temperature_tensor: Tensor | None,
    row_mask: Tensor | None,
    threshold: Tensor | None,
    tie_end_index: Tensor | None,
    dim: int,
    options: LogProbOptions,
) -> tuple[Any, Any]:
    layout = RowLayout(logits, dim, "logits")
    layout.check_per_row_integers(row_mask=row_mask)
    valid_rows = make_row_mask(layout, row_mask)
    if index is not None:
        indices = layout.align_indices("index", index, allow_multiple=True).long()
        is_ignored = indices == options.ignore_index
        valid_rows = ~is_ignored.all(dim, keepdim=True)
    x = get_checked_input(
        layout,
        index=index,
        temperature_tensor=temperature_tensor,
        ignore_index=options.ignore_index,
    )
    x = torch.atleast_1d(x).to(get_compute_dtype(x))
    x = apply_threshold(layout, x, threshold, tie_end_index).masked_fill(~valid_rows, 0)
    inverse = invert_temperature(layout, options.temperature, temperature_tensor, x.dtype)
    is_nan = find_nan_rows(x, dim, options.softcap)
    softmax = Softmax(apply_softcap(x.masked_fill(is_nan, 0), options.softcap), dim, inverse)
    log_sum_exp = softmax.log_sum_exp
    log_probs = entropy = None
    if index is not None:
        # Without classes, every index is ignored and there is no logit to gather.
        source = softmax.logits if layout.class_count else log_sum_exp
        log_probs = source.gather(dim, indices.masked_fill(is_ignored, 0)) - log_sum_exp
        log_probs = log_probs + make_nan_term(is_nan.expand_as(indices), dim, x, inverse)
        log_probs = log_probs.masked_fill(is_ignored, 0).reshape(index.shape)
    if options.with_entropy:
        mean = compute_expectation(softmax.compute_probs(), softmax.logits, dim)
        entropy = log_sum_exp - mean + make_nan_term(is_nan, dim, x, inverse)
        entropy = entropy.masked_fill(~valid_rows, 0).reshape(layout.row_shape)
    return log_probs, entropy


class LogProbFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        index: Tensor | None,
        temperature_tensor: Tensor | None,
        row_mask: Tensor | None,
        threshold: Tensor | None,
        tie_end_index: Tensor | None,
        dim: int,
        options: LogProbOptions,
    ) -> tuple[Tensor | None, Tensor | None]:
        tensors = logits, index, temperature_tensor, row_mask, threshold, tie_end_index
        log_probs, entropy, statistics = call_below_autograd(LOG_PROB, (*tensors, dim, *options))
        ctx.save_for_backward(*tensors, statistics)
        ctx.dim, ctx.options = dim, options
        ctx.set_materialize_grads(False)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> Gradients:
        saved = _logits, _index, temperature_tensor, *_others = ctx.saved_tensors
        grad_outputs = grad_log_probs, grad_entropy
        if is_backward_differentiated():
            return compute_vjp(
                ctx, decompose_log_prob, (*saved[:-1], ctx.dim, ctx.options), grad_outputs
            )
        needs_grad_logits, _, needs_grad_temperature = ctx.needs_input_grad[:3]
        output_mask = needs_grad_logits, needs_grad_temperature
        arguments = *saved, *grad_outputs, output_mask, ctx.dim, *ctx.options
        grad_logits, per_row = call_below_autograd(LOG_PROB_BACKWARD, arguments)
        grad_temperature = reduce_grad_temperature(per_row, temperature_tensor, ctx.dim)
        return grad_logits, None, grad_temperature, None, None, None, None, None


dispatch_log_prob = register_differentiable(
    LOG_PROB, LogProbOptions, LogProbFunction, decompose_log_prob
)


@overload
def log_prob(
    logits: Tensor,
    index: Tensor,
    *,
    dim: int = ...,
    temperature: PerRow = ...,
    softcap: float | None = ...,
    ignore_index: int = ...,
    return_entropy: Literal[False] = ...,
) -> Tensor: ...
@overload
def log_prob(
    logits: Tensor,
    index: Tensor,
    *,
    dim: int = ...,
    temperature: PerRow = ...,
    softcap: float | None = ...,
    ignore_index: int = ...,
    return_entropy: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def log_prob(
    logits: Tensor,
    index: Tensor,
    *,
    dim: int = -1,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The log-softmax at `index`, without computing the rest of it.

    Args:
        logits: Logits, with classes along `dim`.
        index: Class indices in any sample dtype: one for each row, K at `dim`, or (when `dim` is
            last) the row shape followed by any shape. The result has its shape.
        dim, temperature, softcap: As for `cross_entropy`.
        ignore_index: Such an entry gives 0, and a row of only such entries has entropy 0.
        return_entropy: Also return each row's entropy, from the same pass.

    >>> torchext.log_prob(torch.zeros(1, 4), torch.tensor([[2, -100]]), return_entropy=True)
    (tensor([[-1.3863,  0.0000]]), tensor([1.3863]))
    """
    if type(logits) is not Tensor and needs_redirect(logits):
        return redirect_call(log_prob, locals())
    check_tensor("logits", logits)
    check_tensor("index", index)
    dim, last_dim = to_int("dim", dim), logits.dim() - 1
    temperature, temperature_tensor = split_temperature(temperature, logits)
    options = LogProbOptions(
        to_int("ignore_index", ignore_index),
        to_bool("return_entropy", return_entropy),
        temperature,
        parse_softcap(softcap),
    )
    has_sample_shape = index.dim() > last_dim + 1 > 0 and dim in (-1, last_dim)
    flat_index = index.flatten(last_dim) if has_sample_shape else index
    arguments = logits, flat_index, temperature_tensor, None, None, None, dim
    log_probs, entropies = dispatch_log_prob(arguments, options)[:2]
    if has_sample_shape:
        log_probs = log_probs.view(index.shape)
    return (log_probs, entropies) if return_entropy else log_probs


def entropy(
    logits: Tensor,
    *,
    dim: int = -1,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    row_mask: PerRowInt | None = None,
) -> Tensor:
    """The entropy of each row's softmax, in nats. A row that `row_mask` masks gives 0.

    >>> torchext.entropy(torch.tensor([[0.0, 0.0, -torch.inf]]))
    tensor([0.6931])
    """
    if type(logits) is not Tensor and needs_redirect(logits):
        return redirect_call(entropy, locals())
    check_tensor("logits", logits)
    temperature, temperature_tensor = split_temperature(temperature, logits)
    row_mask = to_integer_tensor("row_mask", row_mask, logits)
    arguments = logits, None, temperature_tensor, row_mask, None, None, to_int("dim", dim)
    options = LogProbOptions(-1, True, temperature, parse_softcap(softcap))
    return dispatch_log_prob(arguments, options)[1]
