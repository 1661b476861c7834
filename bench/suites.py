"""The cases, in groups that each have a goal."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import baselines
import torch
from case import Case
from distributed_cases import ShardedCase
from linear_cases import UNFUSED, LinearCase, SupportCase
from policy_cases import CategoricalCase, GenerateCase
from sweep import DTYPES, draw_case
from trl_cases import TrlHeadCase
from workloads import WORKLOADS

BF16 = torch.bfloat16
STANDARD = [(128, 1000), (65536, 10), (16384, 128), (4096, 1000), (1, 128256), (1024, 50257)]


@dataclass
class Group:
    name: str
    cases: list[Any]
    mean_goal: float | None = None
    worst_goal: float | None = None
    # With this worst goal, calls that are short in PyTorch are reported as a separate group.
    short_call_goal: float | None = None


def _make_standard_cases(workload: str, backward: bool = False) -> list[Case]:
    cases = [Case(workload, shape, backward=backward) for shape in STANDARD]
    return [*cases, Case(workload, (512, 128256), BF16, backward)]


def core() -> Iterator[Group]:
    yield Group("softmax(x / 0.7)", _make_standard_cases("softmax"), 4, 2.5)
    yield Group("softmax(x / 0.7) +backward", _make_standard_cases("softmax", True), 2.75, 1.5)
    yield Group("cross_entropy", _make_standard_cases("cross_entropy"), 3.5, 2)
    yield Group("cross_entropy +backward", _make_standard_cases("cross_entropy", True), 3.5, 2)
    yield Group("soft labels +backward", _make_standard_cases("cross_entropy soft", True), 3.5, 2)
    yield Group("multinomial", _make_standard_cases("multinomial"), 50, 10)


def layouts() -> Iterator[Group]:
    variants = [
        ((4, 19, 200, 300), torch.float32, "contiguous"),
        ((2, 150, 96, 96), BF16, "contiguous"),
        ((8, 7, 256, 256), torch.float32, "channels-last"),
        ((700_000, 3), torch.float32, "contiguous"),
        ((90_000, 24), torch.float16, "contiguous"),
        ((40_000, 50), torch.float32, "contiguous"),
        ((900, 2500), torch.float64, "contiguous"),
    ]
    for workload in "softmax", "cross_entropy":
        cases = [
            Case(workload, shape, dtype, backward, layout=layout)
            for (shape, dtype, layout), backward in product(variants, [False, True])
        ]
        yield Group(f"{workload}, other layouts and dtypes", cases, 3.5, 2)


def options() -> Iterator[Group]:
    softmaxes = ["softmin", "softmax mask", "softmax lengths", "softmax row T"]
    losses = [
        workload
        for workload in WORKLOADS
        if "cross_entropy" in workload and workload not in ("cross_entropy", "cross_entropy soft")
    ]
    scores, pixels = (8, 12, 512, 512), (8, 21, 256, 256)
    for backward in False, True:
        cases = [Case(workload, (4096, 1000), backward=backward) for workload in softmaxes + losses]
        cases += [Case(workload, scores, backward=backward, dim=-1) for workload in softmaxes]
        for workload, layout in product(losses, ["contiguous", "channels-last"]):
            cases.append(Case(workload, pixels, backward=backward, layout=layout))
        yield Group("options" + " +backward" * backward, cases, worst_goal=2)
    sample_cases = [
        Case("multinomial 100000", (1, 1000)),
        Case("multinomial 50 distinct", (64, 50257)),
    ]
    yield Group(
        "many samples", [*sample_cases, Case("multinomial float", (4096, 10))], worst_goal=3
    )


def _make_decoding_cases(workload: str) -> list[Case]:
    grid = product([1, 8, 64], [50257, 128256], DTYPES[:2])
    cases = [Case(workload, (rows, classes), dtype) for rows, classes, dtype in grid]
    return cases + [Case(workload, (rows, 50257), values="distilgpt2") for rows in (1, 8, 64)]


def sampling() -> Iterator[Group]:
    yield Group("top-p", _make_decoding_cases("sample top-p"), 30, 15)
    yield Group("top-k 50 with top-p", _make_decoding_cases("sample top-k top-p"), 3, 2)
    yield Group(
        "unfiltered, against our loss",
        _make_decoding_cases("sample unfiltered"),
        worst_goal=1 / 1.5,
    )
    grid = product(
        ["sample top-p", "sample top-k top-p"], ["normal", "flat", "peaked", "sparse_mask"]
    )
    yield Group(
        "unusual distributions",
        [Case(workload, (8, 128256), BF16, values=kind) for workload, kind in grid],
    )


_SAMPLE_OPTIONS = "sample sparse bitmask", "sample dense bitmask", "sample softcap"
_DECODING_STEPS = "sample step, sparse bitmask", "sample step, dense bitmask"
_TOP_LOG_PROBS = "top_log_probs 5", "top_log_probs 20"
_SERVING_SHAPES = (1, 128256), (32, 128256), (256, 128256), (32, 50257)


def _make_serving_groups(make_case: Callable[..., Case], verify_goal: float) -> Iterator[Group]:
    for workload in _SAMPLE_OPTIONS:
        yield Group(workload, [make_case(workload, shape) for shape in _SERVING_SHAPES])
    cases = [
        make_case("verify_draft_tokens", (rows, 5, classes)) for rows, classes in _SERVING_SHAPES
    ]
    yield Group("verify_draft_tokens, K = 4", cases, worst_goal=verify_goal)


def serving() -> Iterator[Group]:
    yield from _make_serving_groups(Case, 5)


def _make_decoding_groups(interface: str) -> Iterator[Group]:
    def make_cases(workloads: Sequence[str], **options: Any) -> list[Case]:
        grid = product(workloads, _SERVING_SHAPES)
        return [Case(workload, shape, interface=interface, **options) for workload, shape in grid]

    sample = {"sample": lambda x, d, *_: WORKLOADS["sample top-k top-p"].implementation(x, d)}
    loss = {"cross_entropy": WORKLOADS["cross_entropy"].implementation}
    yield Group("whole step", make_cases(_DECODING_STEPS), worst_goal=10)
    cases = make_cases(_DECODING_STEPS, extra_baselines=sample)
    yield Group("whole step, against our sample alone", cases, worst_goal=1 / 3)
    yield Group("apply_penalties, not in place", make_cases(["apply_penalties"]))
    cases = make_cases(_TOP_LOG_PROBS, extra_baselines=loss)
    for values in "ascending", "flat":
        cases += make_cases(_TOP_LOG_PROBS[-1:], extra_baselines=loss, values=values)
    yield Group("top_log_probs, against our loss", cases, worst_goal=1 / 1.3)
    shapes = *_SERVING_SHAPES, (8, 12, 512, 512)
    cases = [Case("softmax softcap bias", shape, backward=True, dim=-1) for shape in shapes]
    yield Group("softmax with softcap and bias +backward", cases, worst_goal=2)


def decoding() -> Iterator[Group]:
    yield from _make_decoding_groups("function")


def vocabulary() -> Iterator[Group]:
    def both(workload: str) -> list[Case]:
        return [Case(workload, shape, backward=True) for shape in ((4096, 1000), (1024, 50257))]

    yield Group(
        "log_prob and KL +backward", both("log_prob entropy") + both("softmax_kl_div"), 3, 2
    )
    yield Group("JS +backward", both("softmax_js_div"), worst_goal=2)
    yield Group(
        "vocab-parallel +backward",
        [ShardedCase(4096, 1000), ShardedCase(1024, 50257)],
        worst_goal=2,
    )
    yield Group("vocab-parallel head +backward", [ShardedCase(1024, 32000, 256)], worst_goal=1)


def head() -> Iterator[Group]:
    """The floor is the matmuls alone."""
    cases = [LinearCase(2048, 768, 32000, name=name) for name in UNFUSED]
    cases.append(LinearCase(4096, 768, 50257, name="linear_kl_div"))
    yield Group("fused head +backward", cases, worst_goal=1)
    cases = [LinearCase(128, 1024, 8192, dtype) for dtype in (torch.float32, BF16)]
    yield Group("few rows", cases, worst_goal=1)


def _make_trl_groups(token_count: int, *layer: Any) -> Iterator[Group]:
    grid = product(["SFT", "DPO", "KTO", "GRPO", "distillation"], [False, True])
    cases = [TrlHeadCase(token_count, *layer, *options) for options in grid]
    yield Group("TRL's head +backward", cases, worst_goal=2)
    yield Group("support +backward", [SupportCase(token_count, *layer)], worst_goal=20)


def trl() -> Iterator[Group]:
    """The floor is the matmuls that torchext does, alone."""
    yield from _make_trl_groups(1024, 768, 32000, torch.float32)


def policy() -> Iterator[Group]:
    grid = product([1, 8], [None, 50], [False, True])
    cases = [GenerateCase(count, top_k=k, is_seeded=is_seeded) for count, k, is_seeded in grid]
    yield Group("generate, logits to tokens", cases, worst_goal=10)
    sample = {"sample": WORKLOADS["sample top-k top-p"].implementation}
    cases = [
        Case("sample with support", (count, 151936), extra_baselines=sample) for count in (1, 8, 64)
    ]
    yield Group("return_support, against our sample alone", cases, worst_goal=0.5)

    def make_cases(**options: Any) -> list[CategoricalCase]:
        grid = product([True, False], [(8, 6), (256, 18), (4096, 6), (64, 1000), (4096, 1000)])
        return [CategoricalCase(*shape, validate_args=flag, **options) for flag, shape in grid]

    yield Group("Categorical step", make_cases(), 2, 1)
    yield Group("Categorical step, probs", make_cases(parameter="probs"), worst_goal=1)
    yield Group("Categorical step, 16 samples", make_cases(sample_shape=(16,)), worst_goal=1)
    for method in "sample", "log_prob", "entropy":
        yield Group(f"Categorical {method}", make_cases(method=method), worst_goal=1)


def tiny() -> Iterator[Group]:
    grid = product(["softmax", "cross_entropy"], [False, True])
    cases = [
        Case(workload, (16, 10), backward=backward, eager_only=True) for workload, backward in grid
    ]
    yield Group("tiny calls", [*cases, Case("multinomial", (16, 10))], 1.3, 1)


def onnx() -> Iterator[Group]:
    baseline = {"onnxruntime": baselines.onnx_softmax}
    cases = [
        Case("softmax T=1", shape, eager_only=True, extra_baselines=baseline) for shape in STANDARD
    ]
    yield Group("softmax at temperature 1, with ONNX Runtime", cases, worst_goal=1)


def scaling() -> Iterator[Group]:
    """Compare each case's time and memory with those of the first in its group."""
    shapes = (1024, 12800), (10240, 12800), (1024, 128000)
    for workload in (
        "softmax",
        "cross_entropy",
        "softmax_kl_div",
        "multinomial",
        "sample top-k top-p",
    ):
        backward = WORKLOADS[workload].compiles
        cases = [Case(workload, shape, backward=backward, eager_only=True) for shape in shapes]
        yield Group(f"{workload} at ten times the size", cases)
    shapes = (1, 100_000), (1, 1_000_000)
    cases = [
        Case("log_prob many indices", shape, backward=True, eager_only=True) for shape in shapes
    ]
    yield Group("log_prob with as many indices as classes", cases)


def sizes() -> Iterator[Group]:
    """These size arguments are far from their usual values."""
    grid = product(
        [(4096, 300, 100), (64, 32000, 4000), (2, 500_000, 500_000)], ["contiguous", "transposed"]
    )
    cases = [
        Case("log_prob", (rows, classes), backward=True, layout=layout, sizes={"indices": count})
        for (rows, classes, count), layout in grid
    ]
    yield Group("log_prob +backward, many indices", cases, worst_goal=1)
    cases = [
        Case("multinomial distinct", shape, sizes={"samples": count})
        for shape, count in [((1, 200_000), 200_000), ((512, 700), 350)]
    ]
    yield Group("multinomial without replacement, many samples", cases, worst_goal=1)
    cases = [Case("sample greedy", (100_000, classes)) for classes in (3, 5, 8, 13, 18)]
    cases += [Case("top_log_probs", (100_000, 8), sizes={"k": k}) for k in (1, 3, 8)]
    cases += [
        Case("sample top-p", (100_000, 3), sizes={"samples": 1}),
        Case("filtered_softmax top-p", (100_000, 3)),
        Case("linear_cross_entropy", (256, 64), backward=True, sizes={"classes": 10}),
    ]
    yield Group("few classes", cases, worst_goal=1)
    grid = product(["softmax", "softmax T=1"], [100, 500, 2000])
    cases = [Case(workload, (rows, 1000), backward=True) for workload, rows in grid]
    yield Group("softmax +backward, 100,000 to 2 million elements", cases, worst_goal=2)
    cases = [Case("cross_entropy", (rows, 13), backward=True) for rows in (10_000, 100_000)]
    yield Group("cross_entropy +backward, 13 classes", cases, worst_goal=3)


def sweep(seeds: list[int], count: int) -> Iterator[Group]:
    for seed in seeds:
        cases = [draw_case(seed, index) for index in range(count)]
        yield Group(f"sweep {seed}", cases, 3, 1, short_call_goal=0.9)


def _make_large_cases(
    workload: str, backward: bool, class_counts: dict[Any, list[int]]
) -> list[Case]:
    return [
        Case(workload, (2**29 // dtype.itemsize // count, count), dtype, backward)
        for dtype, counts in class_counts.items()
        for count in counts
    ]


def gpu_targets() -> Iterator[Group]:
    """The floor of 512 MiB of logits copies as many bytes as the operator must move."""
    class_counts = {BF16: [128, 1000, 8192, 50257, 128256, 262144], torch.float32: [1000, 50257]}
    for workload, backward in product(["softmax T=1", "cross_entropy"], [False, True]):
        name = workload + " +backward" * backward
        yield Group(name, _make_large_cases(workload, backward, class_counts), worst_goal=1)
    for workload, shape in (
        ("sample top-k top-p", (128256,)),
        ("verify_draft_tokens", (5, 128256)),
    ):
        cases = [Case(workload, (count, *shape), interface="graph") for count in (1, 32, 256)]
        yield Group(f"{workload}, in a graph", cases, worst_goal=2)
    yield Group("linear_cross_entropy", [LinearCase(8192, 4096, 128256, BF16)], worst_goal=1)


def gpu_options() -> Iterator[Group]:
    names = ["log_softmax", "softmax mask", "log_prob entropy", "softmax_kl_div", "softmax_js_div"]
    names += [f"cross_entropy {option}" for option in ("soft", "smoothing", "softcap", "z_loss")]
    for workload in names:
        cases = _make_large_cases(workload, True, {BF16: [4096, 50257, 151936]})
        yield Group(f"{workload} +backward", cases, worst_goal=1)


def gpu_short() -> Iterator[Group]:
    shapes = [(2**27 // count, count) for count in (10, 64, 100)] + [(32, 21, 512, 512)]
    for workload in "softmax T=1", "cross_entropy":
        cases = [Case(workload, shape, dtype, True) for shape, dtype in product(shapes, DTYPES[:2])]
        yield Group(f"{workload} +backward, short rows", cases, worst_goal=1)


def gpu_small() -> Iterator[Group]:
    for workload in "softmax", "cross_entropy", "multinomial", "sample top-k top-p", "sample top-p":
        row_counts = [1, 8, 32] + [256] * (not WORKLOADS[workload].compiles)
        cases = [Case(workload, (count, 128256), interface="graph") for count in row_counts]
        yield Group(f"{workload}, in a graph", cases, worst_goal=2)
    grid = product(["softmax", "cross_entropy"], [False, True])
    cases = [
        Case(workload, (256, 1000), backward=backward, eager_only=True)
        for workload, backward in grid
    ]
    yield Group("eager calls", cases, worst_goal=1)


def gpu_serving() -> Iterator[Group]:
    yield from _make_serving_groups(partial(Case, interface="graph"), 2)


def gpu_decoding() -> Iterator[Group]:
    yield from _make_decoding_groups("graph")


def gpu_head() -> Iterator[Group]:
    cases = [LinearCase(row_count, 4096, 131072, BF16) for row_count in (2048, 16384)]
    cases += [LinearCase(8192, 4096, 131072, BF16, name) for name in list(UNFUSED)[1:]]
    yield Group("fused head", cases, worst_goal=1)


def gpu_trl() -> Iterator[Group]:
    yield from _make_trl_groups(8192, 4096, 131072, BF16)


SUITES: dict[str, Callable[..., Iterator[Group]]] = {
    suite.__name__.replace("_", "-"): suite
    for suite in (
        core,
        layouts,
        options,
        sampling,
        serving,
        decoding,
        vocabulary,
        head,
        trl,
        policy,
        tiny,
        onnx,
        scaling,
        sizes,
        sweep,
        gpu_targets,
        gpu_options,
        gpu_short,
        gpu_small,
        gpu_serving,
        gpu_decoding,
        gpu_head,
        gpu_trl,
    )
}
