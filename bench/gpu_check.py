"""Tests and times the CUDA kernels that are built in this checkout, without a network.

`python bench/gpu_check.py` takes up to about eight minutes on 16 cores, and so does
`python bench/gpu_check.py tuning`. The most valuable stages run first. A stage that fails or
exceeds its timeout keeps its results so far, and the next one starts.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
RUNS = {
    "default": ["targets", "tests", "peers", "others"],
    "tuning": ["optional-parts", "sweeps", "memcheck", "racecheck"],
}
OTHER_SUITES = ["gpu-small", "gpu-short", "gpu-options", "gpu-serving", "gpu-decoding", "gpu-head"]
OTHER_SUITES += ["gpu-trl"] * bool(importlib.util.find_spec("trl"))
# These have no CUDA tests, and import packages that a GPU machine may lack.
IGNORED_TESTS = [
    "build/*",
    "*/test_docs.py",
    "*/test_transformers_*.py",
    "*/test_grammar_*.py",
    "*/test_trl.py",
]
# This reaches each kernel with small inputs.
SANITIZED_TESTS = ["tests/ops/test_cuda_kernels.py", "-m", "not slow"]
TIMEOUT_STATUS = 124

type Command = list[str]


class Stage(NamedTuple):
    command: Command
    timeout_seconds: int
    # These start with the stage and may outlast it. They fill compilers' caches for `peers`.
    background_commands: tuple[Command, ...] = ()


def make_stages(cpu_only: bool, output_directory: Path) -> dict[str, Stage]:
    python, device = sys.executable, "cpu" if cpu_only else "cuda"
    worker_count = min(len(os.sched_getaffinity(0)), 12)

    def make_bench_command(*arguments: str, seconds: float = 0.2) -> Command:
        size = ["--shrink", "--seconds=0"] if cpu_only else [f"--seconds={seconds}"]
        return [python, "bench", f"--device={device}", *size, *arguments]

    def make_timing_command(stage: str, *arguments: str) -> Command:
        return make_bench_command(*arguments, f"--json={output_directory / stage}.json")

    def make_pytest_command(*arguments: str) -> Command:
        # Without a GPU, the tests that take a device would be half of the whole suite.
        subset = ["-k", "fused_mean or direct_calls"] * cpu_only
        options = ["-q", "--tb=short", f"--backends={device}", f"-n{worker_count}"]
        return [python, "-m", "pytest", *options, "--dist=worksteal", *subset, *arguments]

    def make_sanitizer_command(tool: str) -> Command:
        sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
        sanitizer += ["--target-processes=all", "--kernel-name=kns=torchext"]
        # The caching allocator would hide an access just past a tensor.
        prefix = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *sanitizer * (not cpu_only)]
        return [*prefix, *make_pytest_command(*SANITIZED_TESTS)]

    alone = "--no-compile", "--no-peers"
    build_flashinfer = [python, "-c", "import baselines; baselines.build_flashinfer()"]
    labels = [r"^softmax T=1 \d", r"^softmax T=1 \+", r"^cross_entropy \d", r"cross_entropy \+"]
    warm_ups = [make_bench_command("gpu-targets", f"--only={x}", seconds=0) for x in labels]
    ignored = [f"--ignore-glob=tests/{pattern}" for pattern in IGNORED_TESTS]
    return {
        "targets": Stage(
            make_timing_command("targets", "gpu-targets", *alone), 70, (build_flashinfer,)
        ),
        "tests": Stage(make_pytest_command(*ignored), 200, () if cpu_only else tuple(warm_ups)),
        "peers": Stage(make_timing_command("peers", "gpu-targets"), 120),
        "others": Stage(make_timing_command("others", *OTHER_SUITES, "--no-compile"), 100),
        "optional-parts": Stage([python, "bench/optional_parts.py", f"--device={device}"], 60),
        "sweeps": Stage([python, "bench/tune.py", f"--device={device}"], 120),
        "memcheck": Stage(make_sanitizer_command("memcheck"), 150),
        "racecheck": Stage(make_sanitizer_command("racecheck"), 150),
    }


def start_command(command: Command, timeout_seconds: int, log_path: Path) -> subprocess.Popen:
    """At the timeout it is interrupted, so that pytest still reports its failures."""
    timeout = ["timeout", "--signal=INT", "--kill-after=15", str(timeout_seconds)]
    paths = [str(ROOT), str(ROOT / "bench"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    with log_path.open("a") as log:
        return subprocess.Popen(
            [*timeout, *command], cwd=ROOT, env=environment, stdout=log, stderr=log
        )


def run_stage(name: str, stage: Stage, report_path: Path) -> str:
    """Append the stage's output to the report as it arrives, and return a line with its status."""
    with report_path.open("a") as report:
        print(f"\n## {name}\n", file=report)
    start = time.monotonic()
    exit_status = start_command(stage.command, stage.timeout_seconds, report_path).wait()
    status = {0: "ok", TIMEOUT_STATUS: "TIMED OUT"}.get(exit_status, "FAILED")
    return f"{name:15} {time.monotonic() - start:4.0f} s  {status}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    stage_names = [name for names in RUNS.values() for name in names]
    choices = [*RUNS, *stage_names]
    parser.add_argument("names", nargs="*", default=["default"], help=", ".join(choices))
    parser.add_argument("--cpu-only", action="store_true", help="rehearse on tiny CPU inputs")
    parser.add_argument("--output-directory", type=Path, default=ROOT / "build" / "gpu-check")
    parser.add_argument("--timeout-factor", type=int, default=1, help="for a slower machine")
    options = parser.parse_args()
    if unknown := set(options.names) - set(choices):
        parser.error(f"there is no run or stage {unknown.pop()}: choose from {', '.join(choices)}")
    output_directory = options.output_directory.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    report_path = output_directory / f"{'-'.join(options.names)}.txt"
    report_path.write_text("")
    print(f"Writing {report_path}", flush=True)

    stages = make_stages(options.cpu_only, output_directory)
    stages["versions"] = Stage([sys.executable, "-m", "torchext"], 60)
    statuses, background_processes = [], []
    for name in "versions", *(x for choice in options.names for x in RUNS.get(choice, [choice])):
        stage = stages[name]
        background_processes += [
            start_command(command, 270, output_directory / "background.log")
            for command in stage.background_commands
        ]
        stage = stage._replace(timeout_seconds=stage.timeout_seconds * options.timeout_factor)
        if name == "peers":  # A warm-up would share the GPU with these timings.
            for process in background_processes:
                process.wait()
        statuses.append(run_stage(name, stage, report_path))
        print(statuses[-1], flush=True)
    for process in background_processes:
        process.terminate()
    with report_path.open("a") as report:
        print("\n## Summary\n", *statuses, sep="\n", file=report)
    return not all(status.endswith("ok") for status in statuses)


if __name__ == "__main__":
    raise SystemExit(main())
