"""Random cases of every public function and module, with each size drawn on a log scale."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import inputs
import torch
from case import Case

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
MAX_CLASS_COUNT = 1_000_000
MAX_HIDDEN_SIZE = 8192
# This limits the estimated time of the slowest eager baseline.
MAX_CALL_NANOSECONDS = 3e8
# Few cases would be small in all of their sizes by chance, so this fraction has a lower limit.
SHORT_CALL_FRACTION = 0.25
MAX_SHORT_CALL_NANOSECONDS = 3e4
# In a shorter call, the guards of torch.compile would be a large part of the time.
MIN_COMPILED_NANOSECONDS = 3e6


@dataclass(frozen=True)
class Variant:
    """A workload, and the arguments that the sweep may draw for it."""

    workload: str
    # Each size argument has an upper bound, where None is the class count.
    size_limits: dict[str, int | None] = field(default_factory=dict)
    class_nanoseconds: float = 10  # The slowest baseline's forward pass takes about this a class.
    layouts: Sequence[str] = tuple(inputs.LAYOUTS)
    values: Sequence[str] = ("normal", "peaked")
    is_differentiable: bool = True


# The baselines of the other variants give NaN for logits of -inf.
_maskable = partial(Variant, values=inputs.VALUES)
_last_dim = partial(Variant, layouts=inputs.LAYOUTS[:3])
_sampler = partial(_last_dim, class_nanoseconds=40, values=inputs.VALUES, is_differentiable=False)
_multinomial = partial(_last_dim, class_nanoseconds=40, values=["normal"])
_decoder = partial(_multinomial, is_differentiable=False)
_linear = partial(_last_dim, values=["normal"])

_SAMPLES = {"samples": 1_000_000}
_TOP_K = _SAMPLES | {"k": None}
_HISTORY = {"history": 131_072}
_TARGET_HIDDEN = {"target_hidden": MAX_HIDDEN_SIZE}
_MODULE_LOSSES = [
    _maskable("cross_entropy"),
    _maskable("cross_entropy softcap"),
    _maskable("cross_entropy z_loss"),
    Variant("cross_entropy smoothing"),
    Variant("cross_entropy soft"),
]

PUBLIC_VARIANTS: dict[str, list[Variant]] = {
    "softmax": [
        _maskable("softmax"),
        _maskable("softmax T=1"),
        Variant("softmax mask"),
        Variant("softmax row T"),
        _last_dim("softmax lengths"),
        _last_dim("softmax softcap bias", class_nanoseconds=20),
    ],
    "log_softmax": [_maskable("log_softmax")],
    "softmin": [Variant("softmin")],
    "cross_entropy": [
        *_MODULE_LOSSES,
        _maskable("cross_entropy weight"),
        _maskable("cross_entropy row_mask"),
        Variant("cross_entropy row T"),
        Variant("cross_entropy soft gradient"),
        Variant("row statistics", class_nanoseconds=20),
    ],
    "softmax_with_cross_entropy": [_maskable("softmax_with_cross_entropy")],
    "cross_entropy_from_probs": [Variant("cross_entropy_from_probs", values=["normal"])],
    "log_prob": [
        _maskable("log_prob", {"indices": None}),
        _maskable("log_prob", {"indices": 1_000_000}),
        Variant("log_prob entropy", class_nanoseconds=20),
        _last_dim("log_prob support", {"support": None}),
    ],
    "entropy": [Variant("entropy", class_nanoseconds=20)],
    "top_log_probs": [_last_dim("top_log_probs", {"k": None}, 20)],
    "softmax_kl_div": [Variant("softmax_kl_div", class_nanoseconds=25)],
    "softmax_js_div": [Variant("softmax_js_div", class_nanoseconds=60)],
    "top_k_kl_div": [
        _last_dim(name, class_nanoseconds=25) for name in ("top_k_kl_div", "top_k_kl_div reverse")
    ],
    "multinomial": [
        _decoder("multinomial", _SAMPLES),
        _decoder("multinomial distinct", {"samples": None}),
        _multinomial("multinomial log_prob", _SAMPLES),
        _multinomial("multinomial distinct log_prob", {"samples": None}),
    ],
    "sample": [
        _sampler("sample greedy", class_nanoseconds=10),
        _sampler("sample", _SAMPLES),
        _sampler("sample", _TOP_K),
        _sampler("sample top-p", _SAMPLES, class_nanoseconds=150),
        _sampler("sample top-p", _TOP_K),
        _sampler("sample min-p", _SAMPLES),
        _sampler("sample bitmask", _TOP_K),
        _sampler("sample support", _TOP_K),
        _sampler("sample log_prob", _SAMPLES, is_differentiable=True),
        _sampler("sample log_prob", _TOP_K, is_differentiable=True),
    ],
    "filtered_softmax": [
        _last_dim("filtered_softmax", {"k": None}, 20),
        _last_dim("filtered_softmax top-p", class_nanoseconds=150),
    ],
    "apply_penalties": [
        _decoder("apply_penalties", _HISTORY),
        _decoder("apply_penalties", _HISTORY | {"biases": None}),
        _decoder("apply_penalties inplace", _HISTORY),
    ],
    "verify_draft_tokens": [
        _decoder("verify_draft_tokens", {"drafts": 32}),
        _decoder("verify_draft_tokens without probs", {"drafts": 32}),
    ],
    "linear_cross_entropy": [_linear("linear_cross_entropy")],
    "linear_log_prob": [
        _linear("linear_log_prob"),
        _linear("linear_log_prob support", {"support": None}),
    ],
    "linear_kl_div": [_linear("linear_kl_div", _TARGET_HIDDEN, 25)],
    "linear_js_div": [_linear("linear_js_div", _TARGET_HIDDEN, 60)],
    "nn.Softmax": [_maskable("softmax"), _maskable("softmax T=1")],
    "nn.LogSoftmax": [_maskable("log_softmax")],
    "nn.Softmin": [Variant("softmin")],
    "nn.CrossEntropyLoss": _MODULE_LOSSES,
    "nn.LinearCrossEntropyLoss": [_linear("linear_cross_entropy")],
    "nn.SoftmaxKLDivLoss": [Variant("softmax_kl_div", class_nanoseconds=25)],
}

# The slowest baseline takes about this for each unit of a size argument, in each row.
_SIZE_NANOSECONDS = {
    "indices": 15,
    "support": 30,
    "k": 150,
    "samples": 150,
    "history": 30,
    "biases": 10,
}


def _draw_log_uniform(generator: random.Random, low: int, high: float) -> int:
    return min(int(low * ((high + 1) / low) ** generator.random()), int(high))


def _draw_size(generator: random.Random, name: str, limit: int | None, class_count: int) -> int:
    # Most callers pass 1, which a log scale alone would rarely give.
    if name in ("samples", "indices") and generator.random() < 1 / 3:
        return 1
    if limit is None:
        # The factor makes the class count itself a likely value.
        return min(_draw_log_uniform(generator, 1, 2 * class_count), class_count)
    return _draw_log_uniform(generator, 1, limit)


def _estimate_nanoseconds(
    variant: Variant, class_count: int, hidden_size: int, sizes: dict[str, int], dtype: torch.dtype
) -> tuple[float, float]:
    """Return the slowest baseline's forward time for each call, and for each row."""
    row_time = (class_count + 10) * variant.class_nanoseconds * (1 + sizes.get("drafts", 0))
    row_time += sum(size * _SIZE_NANOSECONDS.get(name, 0) for name, size in sizes.items())
    if not hidden_size:
        return 0, row_time
    weight_count = class_count * (hidden_size + sizes.get("target_hidden", 0))
    # Many processors have no 16-bit matmul instructions.
    row_time += weight_count * (1 if dtype.itemsize == 2 else 0.01 * dtype.itemsize)
    row_time += hidden_size * (1 + sizes.get("support", 0)) * 5
    return weight_count * 5, row_time


def _draw_shape(
    generator: random.Random, row_count: int, class_count: int, layout: str
) -> tuple[int, ...]:
    if layout not in ("channels-last", "inner-dim"):
        return row_count, class_count
    batch = _draw_log_uniform(generator, 1, math.sqrt(row_count))
    height = _draw_log_uniform(generator, 1, math.sqrt(row_count / batch))
    return batch, class_count, height, row_count // (batch * height)


def _draw_public_name(seed: int, index: int) -> str:
    """Consecutive cases take each name once, in a random order, before any is repeated."""
    round_index, position = divmod(index, len(PUBLIC_VARIANTS))
    names = list(PUBLIC_VARIANTS)
    random.Random(f"{seed} round {round_index}").shuffle(names)
    return names[position]


def draw_case(seed: int, index: int) -> Case:
    """Return a case that depends only on `seed`, `index` and PUBLIC_VARIANTS."""
    identifier = f"{seed}:{index}"
    generator = random.Random(identifier)
    public_name = _draw_public_name(seed, index)
    variant = generator.choice(PUBLIC_VARIANTS[public_name])
    dtype, layout = generator.choice(DTYPES), generator.choice(variant.layouts)
    backward = variant.is_differentiable and generator.random() < 0.5
    is_linear = variant.workload.startswith("linear")
    pass_count = 3 if backward else 1
    is_short = generator.random() < SHORT_CALL_FRACTION
    max_time = MAX_SHORT_CALL_NANOSECONDS if is_short else MAX_CALL_NANOSECONDS
    max_row_count = 0.0
    while max_row_count < 1:
        class_count = _draw_log_uniform(generator, 2, MAX_CLASS_COUNT)
        hidden_size = _draw_log_uniform(generator, 4, MAX_HIDDEN_SIZE) if is_linear else 0
        sizes = {
            name: _draw_size(generator, name, limit, class_count)
            for name, limit in variant.size_limits.items()
        }
        call_time, row_time = _estimate_nanoseconds(variant, class_count, hidden_size, sizes, dtype)
        max_row_count = (max_time / pass_count - call_time) / row_time
    row_count = _draw_log_uniform(generator, 1, max_row_count)

    shape, dim = _draw_shape(generator, row_count, class_count, layout), 1
    if is_linear:
        shape, sizes = (row_count, hidden_size), {"classes": class_count} | sizes
    elif "drafts" in sizes:
        shape, dim = (row_count, sizes["drafts"] + 1, class_count), 2
    interface = "module" if public_name.startswith("nn.") else "function"
    is_long = (call_time + row_count * row_time) * pass_count >= MIN_COMPILED_NANOSECONDS
    if interface == "function" and is_long and generator.random() < 0.5:
        interface = "compiled"
    return Case(
        variant.workload,
        shape,
        dtype,
        backward,
        dim,
        layout,
        generator.choice(variant.values),
        interface,
        threads=generator.choice([1, None]),
        sizes=sizes,
        identifier=identifier,
    )
