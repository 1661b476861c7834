"""Sampling from logits, with filters."""

from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor

from torchext._operator import Operator
from torchext._ops.cap_and_mask import cap_and_mask, check_bitmask
from torchext._ops.log_prob import LOG_PROB, LogProbParams
from torchext._ops.softmax import SOFTMAX_OPERATOR, SoftmaxArguments
from torchext._records import Broadcast, Key, LogitShaped, SymInt, make_record
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout
from torchext._sampling import (
    SampleShape,
    SamplingParams,
    allocate_samples,
    check_sampling_tensors,
    make_key,
    parse_invalid_index,
    parse_sample_shape,
    parse_sampling_params,
    to_sample_dtype,
)
from torchext._validation import (
    PerRow,
    PerRowInt,
    check_tensor,
    get_compute_dtype,
    parse_softcap,
    to_bool,
)

type LogProbOf = Literal["filtered", "tempered", "raw"]


class _SampleArguments(NamedTuple):
    logits: LogitShaped
    key: Key | None = None
    bitmask: Broadcast | None = None
    sample_count: SymInt | None = None  # None gives one sample a row, without a dimension for it.
    dtype: torch.dtype | None = None
    return_threshold: bool = False
    return_support: bool = False  # It requires `return_threshold`.
    softcap: float = 0.0
    invalid_index: SymInt | None = None
    params: SamplingParams = SamplingParams()


class _Outputs(NamedTuple):
    samples: Tensor
    threshold: Tensor | None = None  # With these two, softmax and log_prob apply the filters.
    tie_end_index: Tensor | None = None
    support: Tensor | None = None


def _infer_outputs(arguments: _SampleArguments) -> _Outputs:
    layout = RowLayout(arguments.logits, -1, "logits")
    check_bitmask(layout, arguments.bitmask)
    check_sampling_tensors(layout, arguments.params)
    samples = allocate_samples(layout, arguments.sample_count, arguments.dtype)
    if not arguments.return_threshold:
        return _Outputs(samples)
    threshold = layout.allocate_per_row(get_compute_dtype(arguments.logits))
    tie_end_index, support = layout.allocate_per_row(torch.int64), None
    if arguments.return_support:
        support = tie_end_index.new_empty([*layout.row_shape, arguments.params.top_k])
    return _Outputs(samples, threshold, tie_end_index, support)


_SAMPLE = Operator("sample", _SampleArguments, _Outputs, _infer_outputs)
_SAMPLE.register_batching_rule()


def _sample_capped_logits(arguments: _SampleArguments) -> tuple[Tensor, _Outputs]:
    """Also return the logits after `softcap` and `bitmask`, for another operator to read."""
    if arguments.bitmask is not None or arguments.softcap:
        logits = cap_and_mask(arguments.logits, arguments.bitmask, arguments.softcap)
        # With the bitmask, the samples are still those of a call without the copy.
        arguments = arguments._replace(logits=logits, softcap=0.0)
    outputs = _SAMPLE.dispatch(_SAMPLE.layout.flatten(arguments))
    return arguments.logits, make_record(_Outputs, outputs)


def _replace_zero_temperature(params: SamplingParams) -> tuple[float, Tensor | None]:
    """At temperature 0 the threshold alone selects the argmax, so 1 is a placeholder."""
    tensor = params.temperature_tensor
    return params.temperature or 1.0, None if tensor is None else tensor.masked_fill(tensor == 0, 1)


def _compute_log_probs(
    arguments: _SampleArguments, logits: Tensor, outputs: _Outputs, log_prob_of: LogProbOf
) -> Any:
    temperature, temperature_tensor = (
        (1.0, None) if log_prob_of == "raw" else _replace_zero_temperature(arguments.params)
    )
    samples, is_filtered = outputs.samples, log_prob_of == "filtered"
    if arguments.invalid_index is not None:  # Every class of an invalid row gives NaN.
        samples = samples.long().clamp(0, logits.shape[-1] - 1)
    params = LogProbParams(
        samples,
        temperature_tensor,
        threshold=outputs.threshold if is_filtered else None,
        tie_end_index=outputs.tie_end_index if is_filtered else None,
        temperature=temperature,
    )
    log_probs, _, _ = LOG_PROB.dispatch((logits,) + params[:])
    return log_probs


def _compute_samples(
    arguments: _SampleArguments, sample_shape: tuple[int, ...], log_prob_of: LogProbOf | None
) -> Any:
    results: tuple[Tensor, ...]
    if log_prob_of is None:
        samples, _, _, support = _SAMPLE.dispatch(_SAMPLE.layout.flatten(arguments))
        results = (samples,)
    else:
        logits, outputs = _sample_capped_logits(arguments)
        results = outputs.samples, _compute_log_probs(arguments, logits, outputs, log_prob_of)
        support = outputs.support
    if len(sample_shape) > 1:
        results = tuple([x.view(arguments.logits.shape[:-1] + sample_shape) for x in results])
    if support is not None:
        return *results, support
    return results[0] if log_prob_of is None else results


def _compute_filtered_softmax(arguments: _SampleArguments) -> Tensor:
    logits, outputs = _sample_capped_logits(arguments)
    temperature, temperature_tensor = _replace_zero_temperature(arguments.params)
    return SOFTMAX_OPERATOR.dispatch(
        SoftmaxArguments(
            logits,
            temperature_tensor,
            threshold=outputs.threshold,
            tie_end_index=outputs.tie_end_index,
            dtype=arguments.logits.dtype if arguments.softcap else None,
            temperature=temperature,
        )
    )


_SAMPLE_RULE = Rule(_SAMPLE.layout, _compute_samples)
_FILTERED_SOFTMAX_RULE = Rule(_SAMPLE.layout, _compute_filtered_softmax)


class _Keywords(TypedDict, total=False):
    temperature: PerRow
    top_k: PerRowInt | None
    top_p: PerRow | None
    min_p: PerRow | None
    softcap: float | None
    bitmask: Tensor | None
    invalid_index: int | None
    seed: PerRowInt | None
    offset: PerRowInt | None
    dtype: torch.dtype
    generator: torch.Generator | None
    log_prob_of: LogProbOf


@overload
def sample(
    logits: Tensor,
    num_samples: SampleShape = ...,
    *,
    return_log_prob: Literal[False] = ...,
    return_support: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def sample(
    logits: Tensor,
    num_samples: SampleShape = ...,
    *,
    return_log_prob: Literal[True],
    return_support: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def sample(
    logits: Tensor,
    num_samples: SampleShape = ...,
    *,
    return_log_prob: bool = ...,
    return_support: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Tensor, ...]: ...
@make_overridable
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
    return_support: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Sample with replacement from `filtered_softmax(logits, ...)`, without computing it.

    Args:
        logits: Floating logits, with classes along the last dimension.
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
        return_support: Also return the classes that passed every filter, for `log_prob`'s
            `support`. It needs an integer `top_k` above 0.

    Returns:
        Class indices of shape `[*row_shape, *num_samples]`, in `dtype`. With `return_log_prob`,
        also their log-probabilities, which are float32, or float64 for float64 logits. With
        `return_support`, last also int64 `[*row_shape, top_k]`: most likely first, and then -1.

    >>> logits = torch.tensor([[1.0, 5.0, 2.0], [9.0, 0.0, 0.0]])
    >>> torchext.sample(logits, temperature=torch.tensor([0.0, 0.8]), top_p=0.9)
    tensor([1, 0])
    """
    if type(logits) is not Tensor:
        check_tensor("logits", logits)
    params = parse_sampling_params(logits, temperature, top_k, top_p, min_p, seed, offset)
    if not isinstance(log_prob_of, str) or log_prob_of not in ("filtered", "tempered", "raw"):
        raise ValueError(
            f"log_prob_of must be 'filtered', 'tempered' or 'raw', got {log_prob_of!r}"
        )
    return_log_prob = return_log_prob is not False and to_bool("return_log_prob", return_log_prob)
    return_support = return_support is not False and to_bool("return_support", return_support)
    if return_support and params.top_k <= 0:
        found = "a tensor" if isinstance(top_k, Tensor) else top_k
        raise ValueError(f"return_support needs an integer top_k above 0, got {found}")
    is_single_sample = type(num_samples) is tuple and not num_samples
    sample_shape, sample_count = ((), None) if is_single_sample else parse_sample_shape(num_samples)
    sample_dtype, softcap = (
        to_sample_dtype(dtype),
        0.0 if softcap is None else parse_softcap(softcap),
    )
    if invalid_index is not None:
        invalid_index = parse_invalid_index(invalid_index, sample_dtype)
    if bitmask is not None:
        check_tensor("bitmask", bitmask)
    key = make_key(logits, generator) if params.needs_key() else None
    return_threshold = return_support or (return_log_prob and log_prob_of == "filtered")
    arguments = make_record(
        _SampleArguments,
        (
            logits,
            key,
            bitmask,
            sample_count,
            sample_dtype,
            return_threshold,
            return_support,
            softcap,
            invalid_index,
            params,
        ),
    )
    distribution = log_prob_of if return_log_prob else None
    if type(logits) is Tensor:
        return _compute_samples(arguments, sample_shape, distribution)
    return route(_SAMPLE_RULE, arguments, sample_shape=sample_shape, log_prob_of=distribution)


@make_overridable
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
        logits: Floating logits.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        bitmask: int32, of shape `[..., ceil(classes / 32)]`. Bit `c % 32` of word `c // 32` is 1
            if class `c` is allowed.
        temperature: Divides the logits. 0 is the argmax.
        top_k: Keeps the k most likely classes. 0 or less disables it.
        top_p: Keeps the fewest most likely classes whose mass reaches p. 1 disables it.
        min_p: Keeps the classes with at least this fraction of the top probability.
            0 disables it.

    Returns:
        Differentiable probabilities in the shape and dtype of `logits`. A row that cannot be
        sampled gives NaN.

    >>> torchext.filtered_softmax(torch.tensor([0.4, 0.3, 0.2, 0.1]).log(), top_p=0.6)
    tensor([0.5714, 0.4286, 0.0000, 0.0000])
    """
    check_tensor("logits", logits)
    if bitmask is not None:
        check_tensor("bitmask", bitmask)
    arguments = _SampleArguments(
        logits,
        bitmask=bitmask,
        sample_count=0,  # The operator then only finds the threshold.
        return_threshold=True,
        softcap=parse_softcap(softcap),
        params=parse_sampling_params(logits, temperature, top_k, top_p, min_p),
    )
    if type(logits) is Tensor:
        return _compute_filtered_softmax(arguments)
    return route(_FILTERED_SOFTMAX_RULE, arguments)
