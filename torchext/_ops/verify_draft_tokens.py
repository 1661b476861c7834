"""The rejection step of speculative decoding."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import register_non_differentiable
from torchext._library import SymInt, define_batching_rule, define_op
from torchext._row_layout import RowLayout, batch_per_row, check_floating, move_batch_dim
from torchext._sampling import (
    PER_ROW_TENSORS,
    allocate_samples,
    batch_input_and_key,
    check_per_row_tensors,
    make_key,
    parse_filters,
    parse_seed,
)
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._validation import PerRow, PerRowInt, check_tensor


class VerifyOptions(NamedTuple):
    """Each has a tensor in the schema that overrides it, with a value for each request."""

    temperature: float
    top_k: SymInt
    top_p: float
    min_p: float
    seed: SymInt
    offset: SymInt
    has_batch_seed: bool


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


def _infer_outputs(
    target_logits: Tensor,
    key: Tensor | None,
    draft_tokens: Tensor,
    draft_probs: Tensor | None,
    *others: Any,
) -> tuple[Tensor, Tensor]:
    _check_draft(target_logits, draft_tokens, draft_probs)
    requests = RowLayout(target_logits[:, 0], -1, "target_logits")
    check_per_row_tensors(requests, *others[:-1])
    tokens = allocate_samples(requests, target_logits.shape[1], None)
    return tokens, requests.allocate_per_row(torch.int64)


_VERIFY_DRAFT_TOKENS = define_op(
    "verify_draft_tokens(Tensor target_logits, Tensor? key, Tensor draft_tokens, "
    f"Tensor? draft_probs, {PER_ROW_TENSORS}, ...) -> (Tensor, Tensor)",
    VerifyOptions,
    _infer_outputs,
)
_dispatch_verify = register_non_differentiable(_VERIFY_DRAFT_TOKENS)


@define_batching_rule(_VERIFY_DRAFT_TOKENS)
def _verify_batched(
    info: Any, in_dims: tuple[int | None, ...], logits: Tensor, key: Tensor | None, *others: Any
) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
    """All examples' requests form one dimension."""
    logits, key = batch_input_and_key("target_logits", info.batch_size, in_dims, logits, key)
    request_shape = logits.shape[:2]

    def flatten_draft(x: Tensor | None, batch_dim: int | None) -> Tensor | None:
        return None if x is None else move_batch_dim(x, batch_dim, info.batch_size).flatten(0, 1)

    def flatten_option(x: Any, batch_dim: int | None) -> Any:
        batched = batch_per_row(x, batch_dim, logits[:, :, 0]) if isinstance(x, Tensor) else None
        if batched is None or batched.numel() == 1:
            return x
        return batched.flatten(1).expand(request_shape).flatten()

    outputs = _dispatch_verify(
        logits.flatten(0, 1),
        key,
        *map(flatten_draft, others[:2], in_dims[2:4]),
        *map(flatten_option, others[2:], in_dims[4:]),
    )
    return tuple(x.unflatten(0, request_shape) for x in outputs), (0, 0)


def verify_draft_tokens(
    target_logits: Tensor,
    draft_tokens: Tensor,
    draft_probs: Tensor | None = None,
    *,
    temperature: PerRow = 1.0,
    top_k: PerRowInt | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    seed: PerRowInt | None = None,
    offset: PerRowInt | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Accept a prefix of each request's K draft tokens, and sample one more token.

    Every token has the distribution of `filtered_softmax(target_logits, ...)` at its position.

    Args:
        target_logits: `[rows, K + 1, classes]`: before each draft token, and after the last.
        draft_tokens: `[rows, K]`. A negative token ends its request's draft.
        draft_probs: `[rows, K, classes]`, the distributions that `draft_tokens` were sampled from.
            None suits any draft, and accepts as many tokens as possible of a deterministic one.
        temperature, top_k, top_p, min_p, seed, offset, generator: As for `sample`, with one value
            for each request. The random numbers are independent of those of `sample`.

    Returns:
        `tokens`, of shape `[rows, K + 1]`: the accepted prefix, one more token, and then -1.
        `accepted_count`, of shape `[rows]`: the length of that prefix.

    >>> target_logits = torch.eye(4)[None]  # Position i prefers class i.
    >>> torchext.verify_draft_tokens(target_logits, torch.tensor([[0, 3, 2]]), temperature=0)
    (tensor([[ 0,  1, -1, -1]]), tensor([1]))
    """
    if type(target_logits) is not Tensor and needs_redirect(target_logits):
        return redirect_call(verify_draft_tokens, locals())
    check_tensor("target_logits", target_logits)
    check_tensor("draft_tokens", draft_tokens)
    if draft_probs is not None:
        check_tensor("draft_probs", draft_probs)
        draft_probs = draft_probs.detach()
    filters, filter_tensors = parse_filters(target_logits, temperature, top_k, top_p, min_p)
    seed, offset, has_batch_seed, seed_tensor, offset_tensor = parse_seed(
        seed, offset, target_logits
    )
    return _dispatch_verify(
        target_logits.detach(),
        make_key(target_logits, generator) if seed_tensor is not None or seed < 0 else None,
        draft_tokens,
        draft_probs,
        *filter_tensors,
        seed_tensor,
        offset_tensor,
        *filters,
        seed,
        offset,
        has_batch_seed,
    )
