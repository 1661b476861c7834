"""The examples and the benchmark, run as a user runs them."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sweep import PUBLIC_VARIANTS
from workloads import WORKLOADS

import torchext

ROOT = Path(__file__).parents[2]


def run_script(*arguments):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def parse_numbers(pattern, text):
    return torch.tensor([list(map(float, match.groups())) for match in re.finditer(pattern, text)])


def test_build_info():
    assert re.search(
        r"CPU instruction set \w+.*cpu +linear_cross_entropy +ok",
        run_script("-m", "torchext"),
        re.S,
    )


def test_calibration():
    before, after = parse_numbers(r"error ([\d.]+)", run_script("examples/calibration.py"))
    assert after < before / 3


def test_gibbs():
    baseline, implementation = parse_numbers(
        r"energy (\S+)", run_script("examples/gibbs.py", "--sweeps=8")
    )
    assert abs(implementation - baseline) < 0.05 * abs(baseline)


@pytest.mark.slow
def test_demo():
    output = run_script("examples/demo.py", "--steps=2", "--length=8")
    losses = parse_numbers(r"loss (\S+), PyTorch's (\S+)", output)
    torch.testing.assert_close(*losses.T, rtol=1e-5, atol=2e-5)
    assert losses[1, 0] < losses[0, 0]
    assert parse_numbers(r"x +(\d\.\de-\d+)", output).max() < 1e-6


@pytest.mark.slow
def test_generate():
    output = run_script("examples/generate.py", "--tokens=6", "--draft-length=2")
    texts = re.findall(r"^  ['\"](.*).$", output, re.M)
    greedy, penalized, seeded, repeated, _, digits, *speculative = texts
    assert speculative[0] == greedy != penalized
    assert seeded == repeated
    assert speculative[1] == speculative[2]
    assert re.fullmatch(r"My lucky numbers are[ \d]+", digits)


@pytest.mark.slow
def test_finetune():
    output = run_script("examples/finetune.py", "--steps=2", "--batch=2", "--length=60")
    torch.testing.assert_close(
        *parse_numbers(r"stock loss (\S+), fused (\S+)", output).T, rtol=0, atol=1e-3
    )


@pytest.mark.slow
def test_dpo():
    output = run_script("examples/dpo.py", "--steps=2", "--batch=2")
    stock, fused = parse_numbers(r"held-out reward margin (\S+),", output)
    assert fused > 0
    torch.testing.assert_close(fused, stock, rtol=0.01, atol=1e-3)


@pytest.mark.slow
def test_distill():
    before, after = parse_numbers(
        r"held-out KL \w+: (\S+)", run_script("examples/distill.py", "--steps=4", "--length=16")
    )
    assert after < before


def test_benchmark_writes_its_results(tmp_path):
    files = tmp_path / "results.json", tmp_path / "chart.png"
    assert "geometric mean" in run_script(
        "bench", "tiny", "--seconds=0", "--json", files[0], "--chart", files[1]
    )
    assert len(json.loads(files[0].read_text())["groups"]["tiny calls"]) == 5
    assert files[1].read_bytes().startswith(b"\x89PNG")


def test_sweep_names_every_public_function_and_module():
    functions = {name for name in torchext.__all__ if inspect.isroutine(getattr(torchext, name))}
    modules = {f"nn.{name}" for name in torchext.nn.__all__}
    assert set(torchext.__all__) - functions == {"RowStatistics", "nn"}
    assert not (functions | modules) - PUBLIC_VARIANTS.keys()


@pytest.mark.parametrize(
    "name", [name for name in WORKLOADS if not name.startswith(("multinomial", "sample", "verify"))]
)
def test_benchmark_compares_equal_work(name):
    workload, x = WORKLOADS[name], torch.randn(6, 70, dtype=torch.float64)
    arguments = x, 1, *workload.arguments(x, 1)
    torch.testing.assert_close(workload.implementation(*arguments), workload.baseline(*arguments))
