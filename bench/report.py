"""Results as tables, JSON and a chart."""

import dataclasses
import json
import statistics
from pathlib import Path

import torch
from case import Result
from suites import Group

from torchext._library import CPU_INSTRUCTION_SET

type Measured = list[tuple[Group, list[Result]]]

SHORT_CALL_MICROSECONDS = 100


def split_short_calls(group: Group, results: list[Result]) -> Measured:
    """Return the non-empty groups to report, by the time of the fastest PyTorch baseline."""
    if group.short_call_goal is None:
        return [(group, results)] if results else []
    limit = SHORT_CALL_MICROSECONDS
    long_calls = dataclasses.replace(group, name=f"{group.name}: {limit} us and more in PyTorch")
    short_calls = Group(
        f"{group.name}: under {limit} us in PyTorch", [], worst_goal=group.short_call_goal
    )
    parts = [
        (long_calls, [x for x in results if x.pytorch_seconds * 1e6 >= limit]),
        (short_calls, [x for x in results if x.pytorch_seconds * 1e6 < limit]),
    ]
    return [part for part in parts if part[1]]


def describe_machine(device: str) -> str:
    cpu = f"{CPU_INSTRUCTION_SET}, {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name() if device == 'cuda' else cpu}, torch {torch.__version__}"


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    cells = [[x[0].ljust(widths[0]), *map(str.rjust, x[1:], widths[1:])] for x in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def format_details(group: Group, results: list[Result]) -> str:
    is_sweep = group.name.startswith("sweep")
    names = list(dict.fromkeys(name for result in results for name in result.seconds))
    if is_sweep:
        # A column for each alternative of each workload would be too wide.
        names = [x for x in ("torchext", "PyTorch", "jax", "floor") if x in [*names, "PyTorch"]]
        results = sorted(results, key=lambda x: x.speedup)

    def row(x: Result) -> list[str]:
        seconds = x.seconds | {"PyTorch": x.pytorch_seconds}
        times = [f"{seconds[name] * 1e6:.1f}" if name in seconds else "" for name in names]
        fastest = min(x.baselines, key=seconds.__getitem__)
        fraction = (
            f"{x.seconds['floor'] / x.seconds['torchext']:.0%}" if "floor" in x.seconds else ""
        )
        memory = " / ".join(f"{value:.2f}" for value in x.memory.values())
        return [x.label, *times, f"{x.speedup:.2f}x", fastest, fraction, memory]

    header = [
        f"{group.name} (us)",
        *names,
        "speed-up",
        "over",
        "of floor",
        "memory, torchext / eager",
    ]
    return _format_table(header, list(map(row, results)))


def format_summary(measured: Measured) -> str:
    def against(value: float, goal: float | None) -> list[str]:
        return [
            f"{value:.2f}x",
            "" if goal is None else f"{goal:.3g}x" + " MISSED" * (value < goal),
        ]

    def row(group: Group, results: list[Result]) -> list[str]:
        ratios = [x.speedup for x in results]
        mean = statistics.geometric_mean(ratios)
        return [
            group.name,
            str(len(results)),
            *against(mean, group.mean_goal),
            *against(min(ratios), group.worst_goal),
        ]

    return _format_table(
        ["", "cases", "geometric mean", "goal", "worst", "goal"], [row(*x) for x in measured]
    )


def write_json(measured: Measured, title: str, path: Path) -> None:
    groups = {
        group.name: [dataclasses.asdict(x) | {"speedup": x.speedup} for x in results]
        for group, results in measured
    }
    path.write_text(json.dumps({"machine": title, "groups": groups}, indent=1))


def write_chart(measured: Measured, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.3 + 0.32 * len(measured)), layout="constrained")
    axes = figure.subplots()
    for line, (_, results) in enumerate(measured):
        ratios = [x.speedup for x in results]
        axes.plot(ratios, [line] * len(ratios), "o", color="tab:blue", alpha=0.35)
        axes.plot(statistics.geometric_mean(ratios), line, "k|", markersize=15, markeredgewidth=2)
    axes.axvline(1, color="tab:red", linewidth=1)
    axes.set_yticks(range(len(measured)), [group.name for group, _ in measured])
    axes.set(xscale="log", title=title, ylim=(len(measured) - 0.5, -0.5))
    axes.set_xlabel("speed-up over the fastest baseline (dots: cases, bars: geometric means)")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.grid(axis="x", which="both", alpha=0.25)
    figure.savefig(path, dpi=100)
