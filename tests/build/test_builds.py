"""The libraries on other processors, and under the sanitizers."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import neon
import pytest
import torch
from helpers.builds import TESTS, build_emulated_avx512, build_sanitized_library
from helpers.subprocesses import run_python

import torchext

PACKAGE = Path(torchext.__file__).parent
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")


def skip_without_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def run_tests(marker, *options, directory=None, **environment):
    selection = TESTS / "ops", "-m", marker, *options
    command = [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *selection]
    result = subprocess.run(
        command, env=os.environ | environment, cwd=directory, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def copy_package(cpu_library, output_directory):
    """A process that starts in `output_directory` imports the copy, and so loads `cpu_library`."""
    for path in shutil.copytree(PACKAGE, output_directory / "torchext").glob("_cpu_*.so"):
        shutil.copy(cpu_library, path)


@pytest.mark.parametrize("library", sorted(PACKAGE.glob("_*.so")), ids=lambda path: path.name)
def test_only_the_stable_abi_is_imported(library):
    symbols = subprocess.check_output(["nm", "-DuC", library], text=True)
    assert "aoti_torch_empty_strided" in symbols
    forbidden = "at::", "c10::", "torch::", "Sleef", "GOMP", " Py"
    # Direct calls use weak symbols, which need not exist.
    required = [line for line in symbols.splitlines() if line.split()[0] != "w"]
    assert [line for line in required if any(x in line for x in forbidden)] == []


@on_x86
@pytest.mark.other_builds
@pytest.mark.parametrize(("capability", "name"), [("default", "SSE2"), ("avx2", "AVX2")])
def test_fallback_instruction_set(capability, name):
    if torch.backends.cpu.get_cpu_capability().lower() in (capability, "default"):
        pytest.skip("this processor has no wider instruction set")
    environment = {"ATEN_CPU_CAPABILITY": capability}
    result = run_python(
        "print(torchext._library.CPU_INSTRUCTION_SET)", env=os.environ | environment
    )
    assert result.stdout.strip() == name
    run_tests("each_instruction_set", "--backends=cpu", **environment)


@pytest.mark.other_builds
@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX2", reason="needs AVX2 as the widest set"
)
def test_avx512_source_on_avx2(tmp_path):
    copy_package(build_emulated_avx512(), tmp_path)
    result = run_python("print(torchext._library.CPU_INSTRUCTION_SET)", cwd=tmp_path)
    assert result.stdout.strip() == "AVX-512"
    run_tests("each_instruction_set", "--backends=cpu", directory=tmp_path)


@on_x86
@pytest.mark.other_builds
@skip_without_program("qemu-x86_64")
def test_processor_without_avx():
    code = "from torchext.__main__ import main; sys.exit(main())"
    # Left to itself, NumPy's BLAS picks instructions that the emulated processor lacks.
    environment = os.environ | {"OPENBLAS_CORETYPE": "Nehalem"}
    result = run_python(code, prefix=["qemu-x86_64", "-cpu", "Nehalem"], env=environment)
    assert result.returncode == 0, result.stderr
    assert "SSE2" in result.stdout


@on_x86
@pytest.mark.other_builds
@skip_without_program("aarch64-linux-gnu-g++")
@skip_without_program("qemu-aarch64")
def test_neon():
    with neon.use_neon(max_element_count=1), pytest.raises(pytest.skip.Exception):
        torchext.softmax(torch.ones(2))  # It reaches the redirect, and not the host's kernel.
    run_tests("each_instruction_set and not accuracy_only", "--backends=cpu", "--neon=3000")


@pytest.mark.other_builds
@pytest.mark.parametrize("kernels", ["cpu", "emulator"])
def test_under_the_sanitizers(kernels, tmp_path):
    library = build_sanitized_library(kernels)
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # The second lets it intercept exceptions.
    ]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        # The last two make Python's many small allocations cheaper.
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:handle_sigill=1:"
        "malloc_context_size=0:quarantine_size_mb=16",
    }
    if kernels == "emulator":
        environment["TORCHEXT_EMULATOR_LIBRARY"] = library
    else:
        copy_package(library, tmp_path)
    options = f"--backends={kernels}", "--capture=sys"
    run_tests("memory_safety and not accuracy_only", *options, directory=tmp_path, **environment)


def test_old_torch_raises():
    code = """
import importlib
torch.__version__ = type(torch.__version__)("2.10.0")
importlib.reload(torchext._library)
"""
    assert "torchext needs torch 2.11 or later, but found 2.10.0" in run_python(code).stderr
