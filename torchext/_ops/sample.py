"""Sampling from logits, with filters."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from torchext._autograd import register_non_differentiable
from torchext._library import SymInt, define_batching_rule, define_op
from torchext._ops.cap_and_mask import cap_and_mask, check_bitmask
from torchext._ops.log_prob import LogProbOptions, dispatch_log_prob
from torchext._ops.softmax import SOFTMAX, SoftmaxOptions, dispatch_softmax
from torchext._row_layout import RowLayout, batch_per_row, move_batch_dim
from torchext._sampling import (
    PER_ROW_TENSORS,
    SampleShape,
    allocate_samples,
    batch_input_and_key,
    check_per_row_tensors,
    make_key,
    parse_filters,
    parse_invalid_index,
    parse_sample_shape,
    parse_seed,
    to_sample_dtype,
)
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._validation import (
    PerRow,
    PerRowInt,
    check_tensor,
    get_compute_dtype,
    parse_softcap,
    split_temperature,
    to_bool,
)

type LogProbOf = Literal["filtered", "tempered", "raw"]


class SampleOptions(NamedTuple):
    """From `temperature` on, each has a per-row tensor in the schema that overrides it."""

    sample_count: SymInt | None
    dtype: torch.dtype | None
    with_threshold: bool
    softcap: float
    invalid_index: SymInt | None
    temperature: float
    top_k: SymInt
    top_p: float
    min_p: float
    seed: SymInt
    offset: SymInt
    has_batch_seed: bool


def _infer_outputs(logits: Tensor, key: Tensor | None, *others: Any) -> tuple[Tensor | None, ...]:
    bitmask, *per_row_tensors, options = others
    layout = RowLayout(logits, -1, "logits")
    check_bitmask(layout, bitmask)
    check_per_row_tensors(layout, *per_row_tensors)
    samples = allocate_samples(layout, options.sample_count, options.dtype)
    if not options.with_threshold:
        return samples, None, None
    threshold = layout.allocate_per_row(get_compute_dtype(logits))
    return samples, threshold, layout.allocate_per_row(torch.int64)


# Returns the samples, and the threshold and tie_end_index with which softmax and log_prob apply the
# filters.
_SAMPLE = define_op(
    f"sample(Tensor logits, Tensor? key, Tensor? bitmask, {PER_ROW_TENSORS}, ...) "
    "-> (Tensor, Tensor?, Tensor?)",
    SampleOptions,
    _infer_outputs,
)
_dispatch_sample = register_non_differentiable(_SAMPLE)


@define_batching_rule(_SAMPLE)
def _sample_batched(
    info: Any,
    in_dims: tuple[int | None, ...],
    logits: Tensor,
    key: Tensor | None,
    bitmask: Tensor | None,
    *others: Any,
) -> tuple[tuple[Tensor | None, ...], tuple[int | None, ...]]:
    logits, key = batch_input_and_key("logits", info.batch_size, in_dims, logits, key)
    if bitmask is not None:
        bitmask = move_batch_dim(bitmask, in_dims[2], info.batch_size)
        if bitmask.dim() == 2:  # A vector for each example.
            bitmask = bitmask.view(info.batch_size, *[1] * (logits.dim() - 2), bitmask.shape[1])
    batched = [
        batch_per_row(x, batch_dim, logits) if isinstance(x, Tensor) else x
        for x, batch_dim in zip(others, in_dims[3:], strict=True)
    ]
    outputs = _dispatch_sample(logits, key, bitmask, *batched)
    return outputs, tuple(None if x is None else 0 for x in outputs)


def _replace_zero_temperature(temperature: PerRow, logits: Tensor) -> tuple[float, Tensor | None]:
    """At temperature 0 the threshold alone selects the argmax, so 1 is a placeholder."""
    if isinstance(temperature, Tensor):
        return split_temperature(temperature.masked_fill(temperature == 0, 1), logits)
    return split_temperature(1.0 if temperature == 0 else temperature, logits)


@overload
def sample(
    logits: Tensor,
    num_samples: SampleShape = ...,
    *,
    temperature: PerRow = ...,
    top_k: PerRowInt | None = ...,
    top_p: PerRow | None = ...,
    min_p: PerRow | None = ...,
    softcap: float | None = ...,
    bitmask: Tensor | None = ...,
    invalid_index: int | None = ...,
    seed: PerRowInt | None = ...,
    offset: PerRowInt | None = ...,
    dtype: torch.dtype = ...,
    generator: torch.Generator | None = ...,
    return_log_prob: Literal[False] = ...,
    log_prob_of: LogProbOf = ...,
) -> Tensor: ...
@overload
def sample(
    logits: Tensor,
    num_samples: SampleShape = ...,
    *,
    temperature: PerRow = ...,
    top_k: PerRowInt | None = ...,
    top_p: PerRow | None = ...,
    min_p: PerRow | None = ...,
    softcap: float | None = ...,
    bitmask: Tensor | None = ...,
    invalid_index: int | None = ...,
    seed: PerRowInt | None = ...,
    offset: PerRowInt | None = ...,
    dtype: torch.dtype = ...,
    generator: torch.Generator | None = ...,
    return_log_prob: Literal[True],
    log_prob_of: LogProbOf = ...,
) -> tuple[Tensor, Tensor]: ...
def sample(
    logits: Tensor,
    num_samples: SampleShape = (),
    *,
    temperature: PerRow = 1.0,
    top_k: PerRowInt | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    softcap: float | None = None,
    bitmask: Tensor | None = None,
    invalid_index: int | None = None,
    seed: PerRowInt | None = None,
    offset: PerRowInt | None = None,
    dtype: torch.dtype = torch.int64,
    generator: torch.Generator | None = None,
    return_log_prob: bool = False,
    log_prob_of: LogProbOf = "filtered",
) -> Tensor | tuple[Tensor, Tensor]:
    """Sample with replacement from `filtered_softmax(logits, ...)`, without computing it.

    Args:
        logits: Logits, with classes along the last dimension.
        num_samples: A count or a shape, which follows the row shape in the result.
        temperature, top_k, top_p, min_p, softcap, bitmask: As for `filtered_softmax`.
        invalid_index: The samples of a row that cannot be sampled, whose log-probabilities are NaN.
            With None, such a row is an error.
        seed, offset: With both, a row's samples depend only on its logits, its options and these
            two. `offset` is the decoding step. A row with a negative seed uses `generator`.
            A tensor seeds each row; a scalar or one element seeds the batch, so position matters.
        dtype: The samples' dtype, which must represent every index exactly.
        generator: The source of randomness, if not the device's default.
        return_log_prob: Also return each sample's differentiable log-probability.
        log_prob_of: "filtered" is the sampled distribution. "tempered" omits the filters,
            and "raw" the temperature too. All three include `softcap` and `bitmask`.

    >>> logits = torch.tensor([[1.0, 5.0, 2.0], [9.0, 0.0, 0.0]])
    >>> torchext.sample(logits, temperature=torch.tensor([0.0, 0.8]), top_p=0.9)
    tensor([1, 0])
    """
    if type(logits) is not Tensor and needs_redirect(logits):
        return redirect_call(sample, locals())
    check_tensor("logits", logits)
    filters, filter_tensors = parse_filters(logits, temperature, top_k, top_p, min_p)
    seed, offset, has_batch_seed, seed_tensor, offset_tensor = parse_seed(seed, offset, logits)
    if not isinstance(log_prob_of, str) or log_prob_of not in ("filtered", "tempered", "raw"):
        raise ValueError(
            f"log_prob_of must be 'filtered', 'tempered' or 'raw', got {log_prob_of!r}"
        )
    return_log_prob = to_bool("return_log_prob", return_log_prob)
    is_single_sample = type(num_samples) is tuple and not num_samples
    shape, sample_count = ((), None) if is_single_sample else parse_sample_shape(num_samples)
    sample_dtype, softcap = to_sample_dtype(dtype), parse_softcap(softcap)
    if invalid_index is not None:
        invalid_index = parse_invalid_index(invalid_index, sample_dtype)
    if bitmask is not None:
        check_tensor("bitmask", bitmask)
    if return_log_prob:
        # The sampler still gets the bitmask, so that its samples are those of a call without this.
        logits, softcap = cap_and_mask(logits, bitmask, softcap), 0.0
    samples, threshold, tie_end_index = _dispatch_sample(
        logits.detach() if logits.requires_grad else logits,
        make_key(logits, generator) if seed_tensor is not None or seed < 0 else None,
        bitmask,
        *filter_tensors,
        seed_tensor,
        offset_tensor,
        sample_count,
        sample_dtype,
        return_log_prob and log_prob_of == "filtered",
        softcap,
        invalid_index,
        *filters,
        seed,
        offset,
        has_batch_seed,
    )
    is_shaped = sample_count is None or len(shape) == 1
    shaped_samples = samples if is_shaped else samples.view(logits.shape[:-1] + shape)
    if not return_log_prob:
        return shaped_samples
    temperature, temperature_tensor = _replace_zero_temperature(
        1.0 if log_prob_of == "raw" else temperature, logits
    )
    if invalid_index is not None:  # Every class of an invalid row gives NaN.
        samples = samples.long().clamp(0, logits.shape[-1] - 1)
    arguments = logits, samples, temperature_tensor, None, threshold, tie_end_index, -1
    log_probs = dispatch_log_prob(arguments, LogProbOptions(-1, False, temperature, 0.0))[0]
    return shaped_samples, log_probs.view(shaped_samples.shape)


def filtered_softmax(
    logits: Tensor,
    *,
    temperature: PerRow = 1.0,
    top_k: PerRowInt | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    softcap: float | None = None,
    bitmask: Tensor | None = None,
) -> Tensor:
    """The distribution that `sample` samples from, along the last dimension.

    The steps run in this order, each on the renormalised result of the one before. Ties go to the
    lower index, and one class always remains. From `temperature` on, each option is a scalar or one
    value for each row.

    Args:
        logits: Logits. The result has their dtype and is differentiable.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        bitmask: int32, of shape `[..., ceil(classes / 32)]`. Bit `c % 32` of word `c // 32` is 1
            if class `c` is allowed.
        temperature: Divides the logits. 0 is the argmax.
        top_k: Keeps the k most likely classes. 0 or less disables it.
        top_p: Keeps the fewest most likely classes whose mass reaches p. 1 disables it.
        min_p: Keeps the classes with at least this fraction of the top probability.
            0 disables it.

    >>> torchext.filtered_softmax(torch.tensor([0.4, 0.3, 0.2, 0.1]).log(), top_p=0.6)
    tensor([0.5714, 0.4286, 0.0000, 0.0000])
    """
    if type(logits) is not Tensor and needs_redirect(logits):
        return redirect_call(filtered_softmax, locals())
    check_tensor("logits", logits)
    filters, filter_tensors = parse_filters(logits, temperature, top_k, top_p, min_p)
    if bitmask is not None:
        check_tensor("bitmask", bitmask)
    dtype = None if softcap is None else logits.dtype
    logits = cap_and_mask(logits, bitmask, parse_softcap(softcap))
    tensors = logits.detach(), None, bitmask, *filter_tensors, None, None
    # With zero samples, the operator only finds the threshold.
    _, threshold, tie_end_index = _dispatch_sample(
        *tensors, 0, None, True, 0.0, None, *filters, -1, 0, True
    )
    temperature, temperature_tensor = _replace_zero_temperature(temperature, logits)
    arguments = logits, temperature_tensor, None, None, threshold, tie_end_index, None, dtype
    return dispatch_softmax(arguments, SoftmaxOptions(-1, SOFTMAX, temperature))
