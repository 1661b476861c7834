"""The test-only builds of the C++. As a script, it builds them ahead of the tests."""

import fcntl
import os
import subprocess
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parents[1]
BUILD = TESTS.parent / "build"

# Forced inlining multiplies the code, and the compile time with it.
NO_FORCED_INLINING = "-Dalways_inline=unused -Dflatten=unused"


def make(target, output_directory, **variables):
    """Build a target of tests/Makefile in `output_directory`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    variables |= {"TORCH": Path(torch.__file__).parent, "OUT": output_directory, "UNITY": 1}
    job_count = os.environ.get("MAX_JOBS", os.cpu_count())
    with open(output_directory / "lock", "w") as lock:  # Several test processes may ask at once.
        fcntl.flock(lock, fcntl.LOCK_EX)
        command = ["make", "-s", f"-j{job_count}", "-C", TESTS, output_directory / target]
        subprocess.run([*command, *(f"{k}={v}" for k, v in variables.items())], check=True)
    return output_directory / target


def build_emulator():
    return make("emulator.so", BUILD / "emulator", FLAGS=f"-O1 {NO_FORCED_INLINING}")


def build_sanitized_library(kernels):
    """`kernels` is "cpu" or "emulator"."""
    # UBSan's traps compile faster than its messages, and AddressSanitizer prints their stack.
    flags = f"-Og -g1 {NO_FORCED_INLINING} -fsanitize=address,undefined"
    flags += " -fsanitize-undefined-trap-on-error"
    return make(f"{kernels}.so", BUILD / "sanitized", FLAGS=flags, ISA="-march=native")


def build_emulated_avx512():
    instruction_set = "-mavx2 -mfma -mf16c -Iavx512"
    return make("cpu.so", BUILD / "avx512", FLAGS=f"-O1 {NO_FORCED_INLINING}", ISA=instruction_set)


def build_neon_server():
    flags = f"-O0 {NO_FORCED_INLINING}"
    return make("server", BUILD / "neon", CXX="aarch64-linux-gnu-g++", FLAGS=flags)


if __name__ == "__main__":
    build_emulator()
    build_sanitized_library("emulator")
    build_sanitized_library("cpu")
