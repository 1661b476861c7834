"""Builds, tests and times the CUDA kernels on this machine's GPU, without a network.

Run it as `python bench/gpu_check.py [stage ...]`. It needs nvcc, and the packages torch, ninja,
setuptools, numpy, pytest, hypothesis and tqdm. With `--cpu-only` it leaves out what needs a GPU,
and runs the same commands on the CPU.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BENCHMARKS = [
    "gpu-large",
    "gpu-options",
    "gpu-short",
    "gpu-small",
    "gpu-serving",
    "gpu-decoding",
    "gpu-head",
]
STAGES = ["build", "test", "features", "memcheck", "racecheck", *BENCHMARKS]
# The tests that reach each kernel with small inputs.
SANITIZED_TESTS = ["tests/ops/test_cuda_kernels.py", "-m", "not slow"]


def make_command(stage: str, cpu_only: bool, output_directory: Path) -> list[str]:
    python, device = sys.executable, "cpu" if cpu_only else "cuda"
    pytest = [python, "-m", "pytest", "-q", "--tb=short", f"--backends={device}"]
    features = (
        "tests/integration/test_torch_integration.py",
        "tests/integration/test_distributed.py",
    )
    if stage == "build":
        return [python, "setup.py", "build_ext", "--inplace"]
    if stage == "test":
        others = [*features, "tests/build/test_builds.py", "*/test_docs.py", "*/test_examples.py"]
        # These need packages that a GPU machine may lack.
        others += "*/test_transformers_*.py", "*/test_grammar_bitmask.py"
        ignored = [f"--ignore-glob={path}" for path in others]
        return [*pytest, *ignored, *["-m", "not slow"] * cpu_only]
    if stage == "features":
        return [*pytest, *features]
    if stage in BENCHMARKS:
        # Graphs need a GPU, and the large cases would take a CPU many minutes.
        small = ["--no-compile", "--only", "256x1000$"] * cpu_only
        return [
            python,
            "bench",
            stage,
            "--device",
            device,
            "--seconds",
            "0.3",
            "--json",
            str(output_directory / f"{stage}.json"),
            *small,
        ]
    sanitizer = [
        "compute-sanitizer",
        "--tool",
        stage,
        "--error-exitcode",
        "1",
        "--kernel-name",
        "kns=torchext",
    ]
    return [*sanitizer * (not cpu_only), *pytest, *SANITIZED_TESTS]


def run_stage(stage: str, cpu_only: bool, output_directory: Path) -> list[str]:
    """Return the stage's lines of the final table."""
    arguments, log = (
        make_command(stage, cpu_only, output_directory),
        output_directory / f"{stage}.log",
    )
    if not shutil.which(arguments[0]):
        return [f"{stage:15} FAILED: {arguments[0]} is not on PATH"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    if stage == "memcheck":  # The caching allocator would hide an access just past a tensor.
        environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    print(f"{stage}: writing {log}", flush=True)
    start = time.monotonic()
    with log.open("w") as file:
        status = subprocess.call(arguments, cwd=ROOT, env=environment, stdout=file, stderr=file)
    lines = log.read_text().splitlines()
    summary_lines = (
        lines[-15:]
        if status
        else [x for x in lines if x.startswith(("|", "torchext:")) or " passed" in x]
    )
    return [
        f"{stage:15} {'FAILED' if status else 'ok':6} {time.monotonic() - start:4.0f} s",
        *(f"    {x}" for x in summary_lines),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=STAGES, help=", ".join(STAGES))
    parser.add_argument("--cpu-only", action="store_true")
    parser.add_argument(
        "--output-directory", type=Path, default=ROOT / "build" / "gpu-check", help="for logs"
    )
    options = parser.parse_args()
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()}: choose from {', '.join(STAGES)}")
    options.output_directory.mkdir(parents=True, exist_ok=True)
    reports = [
        run_stage(stage, options.cpu_only, options.output_directory.resolve())
        for stage in options.stages
    ]
    statuses = [report[0] for report in reports]
    print(*(line for report in reports for line in report), "", *statuses, sep="\n")
    return any("FAILED" in status for status in statuses)


if __name__ == "__main__":
    raise SystemExit(main())
