"""Workloads with size arguments besides the input's shape, which are their factories' keywords."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from workloads import (
    LOSS,
    MAP,
    PAIR,
    PENALTIES,
    WORKLOADS,
    Function,
    InputFactory,
    Workload,
    apply_bitmask,
    apply_penalties_,
    copy_with_strides,
    filtered_softmax,
    gather_labels,
    make_bitmask,
    make_draft,
    make_other_logits,
    make_per_row,
    mask_beyond_top_p,
    sample_with_multinomial,
    sample_with_searchsorted,
    verify_draft_tokens,
)

import torchext as te


def _upcast(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _make_log_prob_workload(indices: int) -> Workload:
    def make_index(x: Tensor, dim: int) -> tuple[Tensor]:
        return (torch.randint(x.shape[dim], (*x.shape[:dim], indices, *x.shape[dim + 1 :])),)

    return replace(
        WORKLOADS["log_prob many indices"],
        arguments=make_index,
        alternatives={"logsumexp": lambda x, d, index: x.gather(d, index) - x.logsumexp(d, True)},
    )


def _make_support(row_count: int, class_count: int, size: int) -> tuple[Tensor, Tensor]:
    """Return a label in each row's support, and the support, of which up to half is padding."""
    positions = torch.arange(size)
    offsets = torch.randint(class_count, (row_count, 1))
    support = torch.randperm(class_count)[(offsets + positions) % class_count]
    lengths = torch.randint(size // 2 + 1, size + 1, (row_count, 1))
    return support[:, 0].clone(), support.masked_fill_(positions >= lengths, -1)


def _concatenate_classes(labels: Tensor, support: Tensor) -> Tensor:
    """One gather of both needs one gradient of the input's size, and two would need two."""
    return torch.cat([labels[:, None], support.clamp_min(0)], -1)


def _normalize_over_support(logits: Tensor, support: Tensor) -> Tensor:
    """`logits` has the classes of `_concatenate_classes`."""
    return logits[:, 0] - logits[:, 1:].masked_fill(support < 0, -math.inf).logsumexp(-1)


def _compute_support_log_prob(x: Tensor, dim: int, labels: Tensor, support: Tensor) -> Tensor:
    return _normalize_over_support(x.gather(-1, _concatenate_classes(labels, support)), support)


def _make_support_workload(support: int) -> Workload:
    return Workload(
        lambda x, d, labels, classes: te.log_prob(x, labels, support=classes),
        _compute_support_log_prob,
        None,
        lambda x, d: _make_support(*x.shape, support),
    )


def _make_top_log_probs_workload(k: int) -> Workload:
    def subtract_logsumexp(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        values, index = x.topk(k)
        return values - x.logsumexp(-1, True), index

    alternatives = {"logsumexp": subtract_logsumexp}
    if k == 1:
        alternatives["max"] = lambda x, d: tuple(x.log_softmax(-1).max(-1, True))
    return Workload(
        lambda x, d: te.top_log_probs(x, k),
        lambda x, d: tuple(x.log_softmax(-1).topk(k)),
        LOSS,
        alternatives=alternatives,
    )


def _make_top_k_kl_div_workload(reverse: bool) -> Workload:
    """K is the input's class count."""

    def make_log_probs(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        log_q, log_p = (
            copy_with_strides(x, y.log_softmax(dim) - 0.1 - make_per_row(x, dim))
            for y in (x, *make_other_logits(x, dim))
        )
        return log_q.requires_grad_(), log_p

    def compute_divergence(x: Tensor, dim: int, log_q: Tensor, log_p: Tensor) -> Tensor:
        log_q, log_p = map(_upcast, (log_p, log_q) if reverse else (log_q, log_p))
        p = log_p.exp()
        other_p, other_q = ((1 - y.sum(-1)).clamp_min(1e-30) for y in (p, log_q.exp()))
        return ((p * (log_p - log_q)).sum(-1) + other_p * (other_p / other_q).log()).mean()

    return Workload(
        lambda x, d, log_q, log_p: te.top_k_kl_div(log_q, log_p, reverse=reverse),
        compute_divergence,
        PAIR,
        make_log_probs,
        exponential_count=2,
    )


def _sample_with_topk(weights: Tensor, sample_count: int) -> Tensor:
    """This samples without replacement, and `log` is faster than `exponential_` on CPU."""
    weights = _upcast(weights)
    keys = torch.rand_like(weights).log_().div_(weights)
    return (keys.max(-1, True) if sample_count == 1 else keys.topk(sample_count)).indices


def _make_sampler_workload(
    implementation: Function,
    baseline: Function,
    sample_count: int,
    replacement: bool = True,
    **options: Any,
) -> Workload:
    """`baseline` takes a function that samples from weights, before the usual arguments."""
    samplers = (
        {"searchsorted": sample_with_searchsorted} if replacement or sample_count == 1 else {}
    )
    if not replacement or sample_count == 1:
        samplers["random keys"] = _sample_with_topk

    def bind_sampler(sampler: Function) -> Function:
        return lambda *arguments: baseline(sampler, *arguments)

    return Workload(
        implementation,
        bind_sampler(
            sample_with_multinomial if replacement or sample_count == 1 else torch.multinomial
        ),
        LOSS,
        alternatives={name: bind_sampler(sampler) for name, sampler in samplers.items()},
        **options,
    )


def _make_multinomial_workload(samples: int, replacement: bool, has_log_prob: bool) -> Workload:
    def sample_weights(sampler: Function, x: Tensor, dim: int, weights: Tensor) -> Any:
        index = sampler(weights, samples)
        if not has_log_prob:
            return index
        sampled = weights.gather(-1, index)
        if replacement or samples == 1:
            return index, (sampled / weights.sum(-1, True)).log()
        # Subtracting the earlier samples from the sum would cancel.
        unsampled = weights.scatter(-1, index, 0).sum(-1, True)
        return index, (sampled / (unsampled + sampled.flip(-1).cumsum(-1).flip(-1))).log()

    return _make_sampler_workload(
        lambda x, d, p: te.multinomial(p, samples, replacement, return_log_prob=has_log_prob),
        sample_weights,
        samples,
        replacement,
        # A softmax could underflow, and leave fewer positive weights than samples.
        arguments=lambda x, d: (copy_with_strides(x, x.sigmoid()).requires_grad_(),),
        exponential_count=0,
    )


def _make_sample_workload(
    samples: int, k: int | None = None, has_bitmask: bool = False, **options: Any
) -> Workload:
    top_p, min_p = options.get("top_p"), options.get("min_p")
    has_log_prob, has_support = options.get("return_log_prob"), options.get("return_support")

    def sample_logits(sampler: Function, x: Tensor, dim: int, bitmask: Tensor | None = None) -> Any:
        order = None
        if bitmask is not None:
            x = apply_bitmask(x, bitmask)
        if k:
            x, order = x.topk(k, sorted=bool(top_p or has_support))
        elif top_p:
            x, order = x.sort(descending=True)
        p = (_upcast(x) / 0.7).softmax(-1)
        if top_p:
            p = mask_beyond_top_p(p, top_p)
        if min_p:
            p = p.masked_fill(p < min_p * p.amax(-1, True), 0)
        index = sampler(p.detach() if has_log_prob else p, samples)
        tokens = index if order is None else order.gather(-1, index)
        if has_log_prob:
            sampled = p.gather(-1, index)
            return tokens, (sampled / p.sum(-1, True) if top_p or min_p else sampled).log()
        return (tokens, order.masked_fill(p == 0, -1)) if has_support else tokens

    return _make_sampler_workload(
        lambda x, d, bitmask=None: te.sample(
            x, samples, temperature=0.7, top_k=k, bitmask=bitmask, **options
        ),
        sample_logits,
        samples,
        arguments=lambda x, d: (make_bitmask(x, 0.5),) if has_bitmask else (),
        exponential_count=0 if k else 1,
    )


def _make_filtered_softmax_workload(k: int) -> Workload:
    return replace(
        WORKLOADS["filtered_softmax"],
        implementation=lambda x, d: te.filtered_softmax(x, temperature=0.7, top_k=k),
        baseline=lambda x, d: filtered_softmax(x, d, k),
    )


def _make_verify_workload(drafts: int, has_probs: bool) -> Workload:
    """The logits have `drafts + 1` positions."""

    def verify_tokens(sampler: Function, x: Tensor, dim: int, draft: Tensor, probs: Tensor) -> Any:
        if has_probs:
            return verify_draft_tokens(x, dim, draft, probs, sampler)
        tokens = sampler((_upcast(x) / 0.7).softmax(-1).flatten(0, 1), 1).view(len(x), -1)
        accepted_count = (tokens[:, :-1] == draft).cumprod(-1).sum(-1)
        is_unused = torch.arange(drafts + 1, device=x.device) > accepted_count[:, None]
        return tokens.masked_fill(is_unused, -1), accepted_count

    return _make_sampler_workload(
        lambda x, d, draft, probs: te.verify_draft_tokens(
            x, draft, probs if has_probs else None, temperature=0.7
        ),
        verify_tokens,
        1,
        arguments=make_draft,
    )


def _apply_indexed_penalties_(x: Tensor, token_ids: Tensor, prompt_length: int) -> Tensor:
    """This avoids `scatter_`, which converts all of a 16-bit tensor to float32 on CPU."""
    repetition, presence, frequency = PENALTIES.values()
    rows = torch.arange(len(x), device=x.device)[:, None]
    seen, generated = x[rows, token_ids], (rows, token_ids[:, prompt_length:])
    x[rows, token_ids] = torch.where(seen > 0, seen / repetition, seen * repetition)
    x[generated] -= presence
    return x.index_put_(generated, x.new_full((), -frequency), accumulate=True)


def _apply_dense_penalties_(x: Tensor, token_ids: Tensor, prompt_length: int) -> Tensor:
    """This is faster than `apply_penalties_` if the history is longer than a row."""
    repetition, presence, frequency = PENALTIES.values()
    generated = token_ids[:, prompt_length:]
    counts = torch.zeros_like(x, dtype=torch.float32)
    counts.scatter_add_(-1, generated, counts.new_ones(()).expand(generated.shape))
    is_generated = counts > 0
    is_seen = is_generated.scatter(-1, token_ids[:, :prompt_length], True)
    penalized = torch.where(is_seen, torch.where(x > 0, x / repetition, x * repetition), x)
    return x.copy_(penalized - presence * is_generated - frequency * counts)


def _make_penalty_workload(history: int, biases: int = 0, inplace: bool = False) -> Workload:
    prompt_length = history // 2

    def make_arguments(x: Tensor, dim: int) -> tuple[Tensor, ...]:
        token_ids, bias_index = (torch.randint(x.shape[-1], (len(x), n)) for n in (history, biases))
        bias = bias_index, torch.randn(len(x), biases, dtype=x.dtype)
        return (token_ids, *bias) if biases else (token_ids,)

    def apply_penalties(
        x: Tensor,
        dim: int,
        token_ids: Tensor,
        index: Tensor | None = None,
        value: Tensor | None = None,
    ) -> Tensor:
        return te.apply_penalties(
            x,
            token_ids,
            prompt_lengths=prompt_length,
            bias_index=index,
            bias_value=value,
            inplace=inplace,
            **PENALTIES,
        )

    def make_baseline(penalize_: Function) -> Function:
        def add_bias_and_penalize(x: Tensor, dim: int, token_ids: Tensor, *bias: Tensor) -> Tensor:
            x = x if inplace else x.clone()
            return penalize_(x.scatter_add_(-1, *bias) if biases else x, token_ids, prompt_length)

        return add_bias_and_penalize

    return Workload(
        apply_penalties,
        make_baseline(apply_penalties_),
        None if inplace else MAP,
        make_arguments,
        exponential_count=0,
        alternatives={
            "index_put": make_baseline(_apply_indexed_penalties_),
            "dense": make_baseline(_apply_dense_penalties_),
        },
    )


def _make_linear_weight(x: Tensor, class_count: int) -> Tensor:
    """The input of a linear workload has the shape [rows, hidden size]."""
    return torch.randn(class_count, x.shape[1]).div_(math.sqrt(x.shape[1])).to(x.dtype)


def _make_linear_workload(
    name: str, loss: Function, class_count: int, make_targets: InputFactory, **options: Any
) -> Workload:
    """`loss` takes the logits of the layer in place of its input and weight."""
    function = getattr(te, name)
    return Workload(
        lambda x, d, *others: function(x, *others),
        lambda x, d, weight, *targets: loss(F.linear(x, weight), d, *targets),
        None,
        lambda x, d: (_make_linear_weight(x, class_count).requires_grad_(), *make_targets(x, d)),
        **options,
    )


def _make_linear_module(dim: int, weight: Tensor, labels: Tensor) -> Function:
    module = te.nn.LinearCrossEntropyLoss(weight.shape[1], len(weight), device="meta")
    # The step differentiates with respect to `weight`, and a Parameter would be another leaf.
    del module.linear.weight
    module.linear.weight = weight
    return lambda x, weight, labels: module(x, labels)


def _make_linear_label_workload(
    name: str, loss: Function, classes: int, **options: Any
) -> Workload:
    return _make_linear_workload(
        name, loss, classes, lambda x, d: (torch.randint(classes, (len(x),)),), **options
    )


def _make_linear_support_workload(classes: int, support: int) -> Workload:
    def gather_weights(
        x: Tensor, dim: int, weight: Tensor, labels: Tensor, index: Tensor
    ) -> Tensor:
        rows = F.embedding(_concatenate_classes(labels, index), weight)
        return _normalize_over_support((rows @ x[:, :, None]).squeeze(-1), index)

    workload = _make_linear_workload(
        "linear_log_prob",
        _compute_support_log_prob,
        classes,
        lambda x, d: _make_support(len(x), classes, support),
        alternatives={"embedding": gather_weights},
    )
    return replace(
        workload,
        implementation=lambda x, d, w, labels, index: te.linear_log_prob(
            x, w, labels, support=index
        ),
    )


def _make_linear_divergence_workload(name: str, classes: int, target_hidden: int) -> Workload:
    divergence = WORKLOADS[f"softmax_{name}"].baseline

    def make_target_layer(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        target_input = torch.randn(len(x), target_hidden, dtype=x.dtype)
        return target_input, _make_linear_weight(target_input, classes)

    return _make_linear_workload(
        f"linear_{name}",
        lambda logits, d, y, weight: divergence(logits, d, F.linear(y, weight)),
        classes,
        make_target_layer,
    )


SIZED_WORKLOADS: dict[str, Callable[..., Workload]] = {
    "log_prob": _make_log_prob_workload,
    "log_prob support": _make_support_workload,
    "top_log_probs": _make_top_log_probs_workload,
    "top_k_kl_div": partial(_make_top_k_kl_div_workload, reverse=False),
    "top_k_kl_div reverse": partial(_make_top_k_kl_div_workload, reverse=True),
    "multinomial": partial(_make_multinomial_workload, replacement=True, has_log_prob=False),
    "multinomial log_prob": partial(
        _make_multinomial_workload, replacement=True, has_log_prob=True
    ),
    "multinomial distinct": partial(
        _make_multinomial_workload, replacement=False, has_log_prob=False
    ),
    "multinomial distinct log_prob": partial(
        _make_multinomial_workload, replacement=False, has_log_prob=True
    ),
    "sample": _make_sample_workload,
    "sample top-p": partial(_make_sample_workload, top_p=0.9),
    "sample min-p": partial(_make_sample_workload, min_p=0.05),
    "sample bitmask": partial(_make_sample_workload, has_bitmask=True),
    "sample log_prob": partial(_make_sample_workload, return_log_prob=True),
    "sample support": partial(_make_sample_workload, top_p=0.9, return_support=True),
    "filtered_softmax": _make_filtered_softmax_workload,
    "verify_draft_tokens": partial(_make_verify_workload, has_probs=True),
    "verify_draft_tokens without probs": partial(_make_verify_workload, has_probs=False),
    "apply_penalties": _make_penalty_workload,
    "apply_penalties inplace": partial(_make_penalty_workload, inplace=True),
    "linear_cross_entropy": partial(
        _make_linear_label_workload,
        "linear_cross_entropy",
        WORKLOADS["cross_entropy"].baseline,
        module=_make_linear_module,
    ),
    "linear_log_prob": partial(
        _make_linear_label_workload,
        "linear_log_prob",
        lambda x, d, labels: gather_labels(x.log_softmax(d), d, labels),
    ),
    "linear_log_prob support": _make_linear_support_workload,
    "linear_kl_div": partial(_make_linear_divergence_workload, "kl_div"),
    "linear_js_div": partial(_make_linear_divergence_workload, "js_div"),
}
