"""The rejection step of speculative decoding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._operator import Operator
from torchext._ops.cap_and_mask import cap_and_mask
from torchext._records import Broadcast, Key, LogitShaped, RecordLayout, RowShaped, SymInt
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout, check_floating
from torchext._sampling import (
    SamplingParams,
    allocate_samples,
    check_sampling_tensors,
    make_key,
    parse_sampling_params,
)
from torchext._validation import PerRow, PerRowInt, check_tensor, parse_softcap, to_int


class _VerifyArguments(NamedTuple):
    target_logits: LogitShaped
    key: Key | None
    draft_tokens: RowShaped
    draft_probs: RowShaped | None
    invalid_index: SymInt | None
    params: SamplingParams  # Its rows are the requests.


class _MaskedArguments(NamedTuple):
    unmasked: _VerifyArguments
    bitmask: Broadcast | None
    softcap: float


class _Outputs(NamedTuple):
    tokens: Tensor
    accepted_count: Tensor


def _check_draft(target_logits: Tensor, draft_tokens: Tensor, draft_probs: Tensor | None) -> None:
    layout, shape = RowLayout(target_logits, -1, "target_logits"), list(target_logits.shape)
    if len(shape) != 3 or shape[1] == 0:
        raise ValueError(
            f"target_logits must have the shape [rows, K + 1, classes], got shape {shape}"
        )
    draft_shape = [shape[0], shape[1] - 1, shape[2]]

    def check_shape(name: str, tensor: Tensor, expected: list[int]) -> None:
        layout.check_device(name, tensor)
        if list(tensor.shape) != expected:
            raise ValueError(
                f"{name} must have the shape {expected} for target_logits of shape {shape}, got "
                f"shape {list(tensor.shape)}"
            )

    check_shape("draft_tokens", draft_tokens, draft_shape[:2])
    dtype = draft_tokens.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        raise ValueError(f"draft_tokens must have an integer dtype, got {dtype}")
    if draft_probs is not None:
        check_shape("draft_probs", draft_probs, draft_shape)
        check_floating("draft_probs", draft_probs.dtype)


def _infer_outputs(arguments: _VerifyArguments) -> _Outputs:
    logits = arguments.target_logits
    _check_draft(logits, arguments.draft_tokens, arguments.draft_probs)
    requests = RowLayout(logits[:, 0], -1, "target_logits")
    check_sampling_tensors(requests, arguments.params)
    tokens = allocate_samples(requests, logits.shape[1], dtype=None)
    return _Outputs(tokens, requests.allocate_per_row(torch.int64))


def _verify_batch(arguments: _VerifyArguments) -> _Outputs:
    """The requests of all examples form one dimension."""
    logits, key, draft_tokens, draft_probs, invalid_index, params = arguments
    request_shape = logits.shape[:2]

    def flatten_option(x: Any) -> Any:
        is_per_request = isinstance(x, Tensor) and x.numel() != 1
        return x.flatten(1).expand(request_shape).flatten() if is_per_request else x

    flat_arguments = _VerifyArguments(
        logits.flatten(0, 1),
        key,
        draft_tokens.flatten(0, 1),
        None if draft_probs is None else draft_probs.flatten(0, 1),
        invalid_index,
        SamplingParams(*map(flatten_option, params)),
    )
    return _Outputs(*(x.unflatten(0, request_shape) for x in _VERIFY(flat_arguments)))


_VERIFY = Operator("verify_draft_tokens", _VerifyArguments, _Outputs, _infer_outputs)
_VERIFY.register_batching_rule(_verify_batch)


def _verify_masked(arguments: _MaskedArguments) -> tuple[Tensor, ...]:
    unmasked, bitmask, softcap = arguments
    if bitmask is not None or softcap:
        _check_draft(unmasked.target_logits, unmasked.draft_tokens, unmasked.draft_probs)
        logits = cap_and_mask(unmasked.target_logits.detach(), bitmask, softcap)
        unmasked = unmasked._replace(target_logits=logits)
    return tuple(_VERIFY(unmasked))


_RULE = Rule(RecordLayout(_MaskedArguments), _verify_masked, row_rank=1)


@make_overridable
def verify_draft_tokens(
    target_logits: Tensor,
    draft_tokens: Tensor,
    draft_probs: Tensor | None = None,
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
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Accept a prefix of each request's K draft tokens, and sample one more token.

    Every token has the distribution of `filtered_softmax(target_logits, ...)` at its position.

    Args:
        target_logits: Floating `[rows, K + 1, classes]`: before each draft token and after the
            last.
        draft_tokens: Integer `[rows, K]`. A negative token ends its request's draft.
        draft_probs: `[rows, K, classes]`, the distributions that `draft_tokens` were sampled from.
            None suits any draft, and accepts as many tokens as possible of a deterministic one.
        temperature, top_k, top_p, min_p, seed, offset, generator: As for `sample`, with one value
            for each request. The random numbers are independent of those of `sample`.
        softcap: As for `sample`.
        bitmask: As for `sample`, with a row for each position: `[rows, K + 1, words]`.
        invalid_index: The token of a request that reaches a position that cannot be sampled, after
            which it has -1. With None, such a position is an error.

    Returns:
        `tokens`, int64 `[rows, K + 1]`: the accepted prefix, one more token, and then -1.
        `accepted_count`, int64 `[rows]`: the length of that prefix.

    >>> target_logits = torch.eye(4)[None]  # Position i prefers class i.
    >>> torchext.verify_draft_tokens(target_logits, torch.tensor([[0, 3, 2]]), temperature=0)
    (tensor([[ 0,  1, -1, -1]]), tensor([1]))
    """
    check_tensor("target_logits", target_logits)
    check_tensor("draft_tokens", draft_tokens)
    if draft_probs is not None:
        check_tensor("draft_probs", draft_probs)
    params = parse_sampling_params(target_logits, temperature, top_k, top_p, min_p, seed, offset)
    softcap = parse_softcap(softcap)
    if bitmask is not None:
        check_tensor("bitmask", bitmask)
    if invalid_index is not None:
        invalid_index = to_int("invalid_index", invalid_index)
    key = make_key(target_logits, generator) if params.needs_key() else None
    arguments = _VerifyArguments(
        target_logits, key, draft_tokens, draft_probs, invalid_index, params
    )
    return route(_RULE, _MaskedArguments(arguments, bitmask, softcap))
