"""Sampling from weights."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from torchext._autograd import (
    Gradients,
    call_below_autograd,
    compute_vjp,
    is_backward_differentiated,
    register_differentiable,
    register_non_differentiable,
)
from torchext._library import SymInt, define_batching_rule, define_op
from torchext._row_layout import RowLayout
from torchext._sampling import (
    SampleShape,
    allocate_samples,
    batch_input_and_key,
    make_key,
    parse_sample_shape,
    to_sample_dtype,
)
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._validation import check_tensor, get_compute_dtype, to_bool


class MultinomialOptions(NamedTuple):
    sample_count: SymInt
    replacement: bool
    dtype: torch.dtype | None


def _infer_samples(input: Tensor, key: Tensor, options: MultinomialOptions) -> Tensor:
    layout = RowLayout(input, -1)
    allocate_samples(layout, 0, options.dtype)  # Too many samples must fail as such, not in memory.
    if not options.replacement and options.sample_count > layout.class_count:
        raise ValueError(
            f"num_samples must be at most the {layout.class_count} classes without replacement, "
            f"got {options.sample_count}"
        )
    return allocate_samples(layout, options.sample_count, options.dtype)


def _infer_log_probs_and_samples(
    input: Tensor, key: Tensor, options: MultinomialOptions
) -> tuple[Tensor, Tensor]:
    samples = _infer_samples(input, key, options)
    return torch.empty_like(samples, dtype=get_compute_dtype(input)), samples


_MULTINOMIAL = define_op(
    "multinomial(Tensor input, Tensor key, ...) -> Tensor", MultinomialOptions, _infer_samples
)
_MULTINOMIAL_WITH_LOG_PROB = define_op(
    "multinomial_with_log_prob(Tensor input, Tensor key, ...) -> (Tensor, Tensor)",
    MultinomialOptions,
    _infer_log_probs_and_samples,
)
_MULTINOMIAL_BACKWARD = define_op(
    "multinomial_backward(Tensor input, Tensor log_prob, Tensor samples, Tensor grad_output, "
    "bool replacement) -> Tensor",
    None,
    lambda input, *_: torch.empty_like(input),
)
_dispatch_multinomial = register_non_differentiable(_MULTINOMIAL)


@define_batching_rule(_MULTINOMIAL)
def _sample_batched(
    info: Any, in_dims: tuple[int | None, ...], input: Tensor, key: Tensor, *options: Any
) -> tuple[Tensor, int]:
    tensors = batch_input_and_key("input", info.batch_size, in_dims, input, key)
    return _dispatch_multinomial(*tensors, *options), 0


def _decompose_with_log_prob(
    input: Tensor, key: Tensor, options: MultinomialOptions
) -> tuple[Tensor, Tensor]:
    samples = _dispatch_multinomial(input.detach(), key, *options)
    # Like the kernel, use float64, in which neither the sum overflows nor the ratio underflows.
    weights, index = input.double(), samples.long()
    sampled = weights.gather(-1, index)
    if options.replacement:
        total = weights.sum(-1, keepdim=True)
    else:
        # Summing the remaining weights avoids the cancellation of subtracting the sampled ones.
        unsampled = weights.scatter(-1, index, torch.zeros_like(sampled)).sum(-1, keepdim=True)
        total = unsampled + sampled.flip(-1).cumsum(-1).flip(-1)
    log_probs = (sampled / total).log()
    if options.sample_count == 1:  # A dominant weight absorbs the others in the total.
        others = weights.scatter(-1, index, torch.zeros_like(sampled)).sum(-1, keepdim=True)
        is_confident = others < sampled
        ratio = others / torch.where(is_confident, sampled, total)
        log_probs = torch.where(is_confident, -ratio.log1p(), log_probs)
    return log_probs.to(get_compute_dtype(input)), samples


class MultinomialFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, key: Tensor, options: MultinomialOptions
    ) -> tuple[Tensor, Tensor]:
        log_probs, samples = call_below_autograd(_MULTINOMIAL_WITH_LOG_PROB, (input, key, *options))
        ctx.save_for_backward(input, key, log_probs, samples)
        ctx.options = options
        ctx.mark_non_differentiable(samples)
        ctx.set_materialize_grads(False)
        return log_probs, samples

    @staticmethod
    def backward(ctx: Any, grad_log_probs: Tensor | None, _: None) -> Gradients:
        input, key, log_probs, samples = ctx.saved_tensors
        if grad_log_probs is None:
            return None, None, None
        if is_backward_differentiated():
            return compute_vjp(
                ctx, _decompose_with_log_prob, (input, key, ctx.options), [grad_log_probs]
            )
        tensors = input, log_probs, samples, grad_log_probs
        arguments = *tensors, ctx.options.replacement
        return (call_below_autograd(_MULTINOMIAL_BACKWARD, arguments), None, None)


_dispatch_with_log_prob = register_differentiable(
    _MULTINOMIAL_WITH_LOG_PROB, MultinomialOptions, MultinomialFunction, _decompose_with_log_prob
)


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

    >>> torchext.multinomial(torch.tensor([[0.0, 3.0], [2.0, 0.0]]), (), dtype=torch.float32)
    tensor([1., 0.])
    """
    if type(input) is not Tensor and needs_redirect(input):
        return redirect_call(multinomial, locals())
    check_tensor("input", input)
    if type(num_samples) is int and 0 <= num_samples < 2**63:
        shape, sample_count = None, num_samples
    else:
        shape, sample_count = parse_sample_shape(num_samples)
    key = make_key(input, generator)
    options = sample_count, to_bool("replacement", replacement), to_sample_dtype(dtype)
    if not to_bool("return_log_prob", return_log_prob):
        samples = _dispatch_multinomial(input, key, *options)
        return samples if shape is None else samples.view(input.shape[:-1] + shape)
    log_probs, samples = _dispatch_with_log_prob((input, key), MultinomialOptions(*options))
    if log_probs.requires_grad:  # The backward pass needs it, and the caller may modify it.
        log_probs = log_probs.clone()
    if shape is None:
        return samples, log_probs
    return samples.view(input.shape[:-1] + shape), log_probs.view(input.shape[:-1] + shape)
