"""Sampling from weights."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from torchext._autograd import (
    Gradients,
    arrange_gradients,
    compute_vjp,
    is_backward_differentiated,
    load_arguments,
    save_arguments,
)
from torchext._operator import Operator
from torchext._records import Key, LogitShaped, SymInt, Values, make_record
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout
from torchext._sampling import (
    SampleShape,
    allocate_samples,
    make_key,
    parse_sample_shape,
    to_sample_dtype,
)
from torchext._torch_compat import get_fast_apply
from torchext._validation import check_tensor, get_compute_dtype, to_bool


class _MultinomialArguments(NamedTuple):
    input: LogitShaped
    key: Key
    sample_count: SymInt
    replacement: bool
    dtype: torch.dtype | None


class _Outputs(NamedTuple):
    log_probs: Tensor
    samples: Tensor


class _BackwardArguments(NamedTuple):
    input: Tensor
    outputs: _Outputs
    grad_output: Tensor
    replacement: bool


def _infer_samples(arguments: _MultinomialArguments) -> Tensor:
    layout, sample_count = RowLayout(arguments.input, -1), arguments.sample_count
    allocate_samples(layout, 0, arguments.dtype)  # This checks the other arguments first.
    if not arguments.replacement and sample_count > layout.class_count:
        raise ValueError(
            f"num_samples must be at most the {layout.class_count} classes without replacement, "
            f"got {sample_count}"
        )
    return allocate_samples(layout, sample_count, arguments.dtype)


def _infer_outputs(arguments: _MultinomialArguments) -> _Outputs:
    samples = _infer_samples(arguments)
    return _Outputs(torch.empty_like(samples, dtype=get_compute_dtype(arguments.input)), samples)


_MULTINOMIAL = Operator("multinomial", _MultinomialArguments, Tensor, _infer_samples)
_MULTINOMIAL.register_batching_rule()
_WITH_LOG_PROB = Operator(
    "multinomial_with_log_prob", _MultinomialArguments, _Outputs, _infer_outputs
)
_BACKWARD = Operator(
    "multinomial_backward", _BackwardArguments, Tensor, lambda x: torch.empty_like(x.input)
)


def _decompose_with_log_prob(arguments: _MultinomialArguments) -> _Outputs:
    input, samples = arguments.input, _MULTINOMIAL(arguments)
    # Like the kernel, use float64, in which neither the sum overflows nor the ratio underflows.
    weights, index = input.double(), samples.long()
    sampled = weights.gather(-1, index)
    if arguments.replacement:
        total = weights.sum(-1, keepdim=True)
    else:
        # Summing the remaining weights avoids the cancellation of subtracting the sampled ones.
        unsampled = weights.scatter(-1, index, torch.zeros_like(sampled)).sum(-1, keepdim=True)
        total = unsampled + sampled.flip(-1).cumsum(-1).flip(-1)
    log_probs = (sampled / total).log()
    if arguments.sample_count == 1:  # A dominant weight absorbs the others in the total.
        others = weights.scatter(-1, index, torch.zeros_like(sampled)).sum(-1, keepdim=True)
        is_confident = others < sampled
        ratio = others / torch.where(is_confident, sampled, total)
        log_probs = torch.where(is_confident, -ratio.log1p(), log_probs)
    return _Outputs(log_probs.to(get_compute_dtype(input)), samples)


class MultinomialFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Values:
        log_probs, samples = _WITH_LOG_PROB.call_flat_kernel(values)
        save_arguments(ctx, _WITH_LOG_PROB.layout, values, log_probs, samples)
        ctx.mark_non_differentiable(samples)
        ctx.set_materialize_grads(False)
        return log_probs, samples

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor | None, _: None) -> Gradients:
        arguments, *outputs = load_arguments(ctx)
        if grad_log_probs is None:
            return arrange_gradients(ctx, {})
        if is_backward_differentiated():
            return compute_vjp(ctx, _decompose_with_log_prob, [grad_log_probs], arguments)
        grad_input = _BACKWARD.call_kernel(
            _BackwardArguments(
                arguments.input, _Outputs(*outputs), grad_log_probs, arguments.replacement
            )
        )
        return arrange_gradients(ctx, {"input": grad_input})


_WITH_LOG_PROB.register_gradient(get_fast_apply(MultinomialFunction), _decompose_with_log_prob)


def _compute_multinomial(
    arguments: _MultinomialArguments, sample_shape: tuple[int, ...] | None, return_log_prob: bool
) -> Any:
    """A `sample_shape` of None is the operator's own, `[sample_count]`."""
    shape = None if sample_shape is None else arguments.input.shape[:-1] + sample_shape
    if not return_log_prob:
        samples = _MULTINOMIAL.dispatch(arguments)
        return samples if shape is None else samples.view(shape)
    log_probs, samples = _WITH_LOG_PROB.dispatch(arguments)
    if log_probs.requires_grad:  # The backward pass needs it, and the caller may modify it.
        log_probs = log_probs.clone()
    return (samples, log_probs) if shape is None else (samples.view(shape), log_probs.view(shape))


_RULE = Rule(_MULTINOMIAL.layout, _compute_multinomial)


@overload
def multinomial(
    input: Tensor,
    num_samples: SampleShape = ...,
    replacement: bool = ...,
    *,
    dtype: torch.dtype = ...,
    generator: torch.Generator | None = ...,
    return_log_prob: Literal[False] = ...,
) -> Tensor: ...
@overload
def multinomial(
    input: Tensor,
    num_samples: SampleShape = ...,
    replacement: bool = ...,
    *,
    dtype: torch.dtype = ...,
    generator: torch.Generator | None = ...,
    return_log_prob: Literal[True],
) -> tuple[Tensor, Tensor]: ...
@make_overridable
def multinomial(
    input: Tensor,
    num_samples: SampleShape = 1,
    replacement: bool = False,
    *,
    dtype: torch.dtype = torch.int64,
    generator: torch.Generator | None = None,
    return_log_prob: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """A drop-in for `torch.multinomial`, with classes along the last dimension.

    Args:
        input: Finite non-negative weights, which need not sum to 1. Weight 0 is never sampled.
        num_samples: A count or a shape, which follows the row shape in the result.
        replacement: Whether a class can be sampled again.
        dtype: The samples' dtype, which must represent every index exactly.
        generator: The source of randomness, if not the device's default.
        return_log_prob: Also return each sample's differentiable log-probability, given the
            samples before it.

    Returns:
        Class indices of shape `[*row_shape, *num_samples]`, in `dtype`. With `return_log_prob`,
        also their log-probabilities, which are float32, or float64 for float64 weights.

    >>> torchext.multinomial(torch.tensor([[0.0, 3.0], [2.0, 0.0]]), (), dtype=torch.float32)
    tensor([1., 0.])
    """
    if type(input) is not Tensor:
        check_tensor("input", input)
    if type(num_samples) is int and 0 <= num_samples < 2**63:
        sample_shape, sample_count = None, num_samples
    else:
        sample_shape, sample_count = parse_sample_shape(num_samples)
    replacement, sample_dtype = to_bool("replacement", replacement), to_sample_dtype(dtype)
    return_log_prob = return_log_prob is not False and to_bool("return_log_prob", return_log_prob)
    arguments = make_record(
        _MultinomialArguments,
        (input, make_key(input, generator), sample_count, replacement, sample_dtype),
    )
    if type(input) is Tensor:
        return _compute_multinomial(arguments, sample_shape, return_log_prob)
    return route(_RULE, arguments, sample_shape=sample_shape, return_log_prob=return_log_prob)
