"""Builds one shared library for each backend. The metadata is in pyproject.toml."""

import copy
import os
import platform
import re
import shlex
import shutil
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent
COMMON_FLAGS = ["-std=c++20", "-O2", f"-I{ROOT / 'csrc'}"]
HOST_FLAGS = [
    "-g0",
    "-ffp-contract=off",
    "-fvisibility=hidden",
    "-Wno-uninitialized",
    "-Wno-maybe-uninitialized",
    "-Wno-psabi",
    "--param=ggc-min-heapsize=524288",  # In KB. GCC collects garbage less often.
]
STABLE_ABI_FLAGS = ["-DTORCH_TARGET_VERSION=0x020a000000000000", "-DUSE_CUDA"]
OPERATOR_LOCK = threading.Lock()
MIN_ARCHITECTURE = 75
DEFAULT_TOOLKIT = "/usr/local/cuda"
NVCC_ADVICE = (
    "Set CUDA_HOME to a CUDA toolkit of version 12 or later, or set TORCHEXT_BUILD_CUDA=0 to build "
    "for the CPU only."
)

# The package loads the best of these that the processor can run.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *(f"-mavx512{x}" for x in ("f", "dq", "bw", "vl")),
    ]

# For AVX2, where the compiler has them. GCC otherwise copies structs of vectors in halves, which
# stalls the next load, and leaves the instructions of independent exponentials one after another.
AVX2_TUNING_FLAGS = ["-mmove-max=256", "-mstore-max=256", "-fschedule-insns", "-fsched-pressure"]
# GCC's `flatten` does not inline the functions that this optimization clones, such as formulas.
INLINING_FLAGS = ["-fno-ipa-sra"]


def find_sources(*patterns: str) -> list[str]:
    return sorted(
        str(path.relative_to(ROOT)) for pattern in patterns for path in ROOT.glob(pattern)
    )


def make_library(
    name: str, files: list[str], flags: dict[str, list[str]], **options: list[str]
) -> Extension:
    return cpp_extension.CppExtension(
        f"torchext.{name}",
        files,
        extra_compile_args=flags,
        depends=find_sources("csrc/**/*"),
        py_limited_api=True,
        **options,
    )


def write_unity_source(name: str, files: list[str]) -> str:
    """Return a source file that includes `files`, whose headers are then parsed only once."""
    path = ROOT / "build" / "unity" / f"{name}.cpp"
    text = "".join(f'#include "{x.removeprefix("csrc/")}"\n' for x in files)
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return str(path.relative_to(ROOT))


def accepts_flags(flags: list[str]) -> bool:
    compiler = shlex.split(cpp_extension.get_cxx_compiler())
    command = [*compiler, "-Werror", *flags, "-fsyntax-only", "-xc++", os.devnull]
    return (
        bool(shutil.which(compiler[0]))
        and subprocess.run(command, capture_output=True).returncode == 0
    )


def make_cpu_library(name: str) -> Extension:
    files = find_sources("csrc/cpu/**/*.cpp")
    # At -O2, GCC leaves short loops rolled, and their arrays of vectors in memory.
    optimization = ["-O3", *INLINING_FLAGS * accepts_flags(INLINING_FLAGS)]
    if name == "avx2" and accepts_flags(AVX2_TUNING_FLAGS):
        optimization += AVX2_TUNING_FLAGS
    capability = torch.backends.cpu.get_cpu_capability().lower()
    native_name = capability if capability in INSTRUCTION_SETS else "baseline"
    if os.environ.get("TORCHEXT_OPTIMIZE_NATIVE_ONLY") == "1" and name != native_name:
        files = [write_unity_source("cpu", files)]
        optimization = ["-Og", "-Dalways_inline=unused", "-Dflatten=unused"]
    flags = [*COMMON_FLAGS, *HOST_FLAGS, *INSTRUCTION_SETS[name], *optimization]
    return make_library(f"_cpu_{name}", files, {"cxx": flags})


def read_output(*command: str) -> str:
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def find_gpu_architectures() -> list[int]:
    """Return the compute capabilities of the visible, supported GPUs, such as 86 for 8.6."""
    # The torch of an isolated build may not suit the driver, so the driver is asked instead.
    if not shutil.which("nvidia-smi"):
        return []
    output = read_output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    capabilities = [int(x.replace(".", "")) for x in re.findall(r"^\d+\.\d$", output, re.M)]
    return [x for x in capabilities if x >= MIN_ARCHITECTURE]


def find_nvcc() -> str:
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    directories = [*(f"{x}/bin" for x in homes if x), *os.get_exec_path(), f"{DEFAULT_TOOLKIT}/bin"]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(directories))
    if not nvcc:
        raise SystemExit(
            "torchext needs nvcc because a GPU is visible or TORCH_CUDA_ARCH_LIST is set, but it "
            f"is not under CUDA_HOME, CUDA_PATH or {DEFAULT_TOOLKIT}, nor on PATH. {NVCC_ADVICE}"
        )
    if release := re.search(r"release (\d|1[01])\.\d+", read_output(nvcc, "--version")):
        raise SystemExit(f"torchext needs C++20, but {nvcc} is {release[0]}. {NVCC_ADVICE}")
    return nvcc


def find_toolkit(nvcc: str) -> str:
    # nvcc may be a wrapper script outside its toolkit. Debian's has no TOP, and its root is /usr.
    top = re.search(r" TOP=(.*)", read_output(nvcc, "--dryrun", "-c", "none.cu"))
    return os.path.realpath(top[1] if top else Path(nvcc).parents[1])


def make_requested_architecture_flags() -> list[str]:
    flags = cpp_extension._get_cuda_arch_flags()  # It expands names such as Volta.
    oldest = min(int(x) for x in re.findall(r"arch=compute_(\d+)", " ".join(flags)))
    if oldest < MIN_ARCHITECTURE:
        raise SystemExit(
            f"torchext needs compute capability {MIN_ARCHITECTURE / 10} or later, but "
            f"TORCH_CUDA_ARCH_LIST={os.environ['TORCH_CUDA_ARCH_LIST']} includes {oldest / 10}"
        )
    return flags


def make_detected_architecture_flags(nvcc: str, architectures: list[int]) -> list[str]:
    """Target the newest architecture of nvcc up to each GPU's. A newer GPU compiles the PTX."""
    supported = [int(x) for x in re.findall(r"sm_(\d+)", read_output(nvcc, "--list-gpu-code"))]
    targets = {max(x for x in supported if x <= architecture) for architecture in architectures}
    return [
        f"-gencode=arch=compute_{x},code={kind}_{x}"
        for x in sorted(targets)
        for kind in ("compute", "sm")
    ]


def make_cuda_libraries() -> list[Extension]:
    if os.environ.get("TORCHEXT_BUILD_CUDA") == "0":
        return []
    is_requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "") not in ("", "native")
    detected = [] if is_requested else find_gpu_architectures()
    if not is_requested and not detected:
        print(
            f"torchext: building without CUDA, because no GPU from sm_{MIN_ARCHITECTURE} on is "
            "visible and TORCH_CUDA_ARCH_LIST names none"
        )
        return []
    nvcc = find_nvcc()
    architecture_flags = (
        make_requested_architecture_flags()
        if is_requested
        else make_detected_architecture_flags(nvcc, detected)
    )
    print(f"torchext: building CUDA kernels with {nvcc}", *architecture_flags)
    cpp_extension.CUDA_HOME = home = find_toolkit(nvcc)
    # The CUDA runtime is linked statically, so it need not be the one that torch was built with.
    cpp_extension._check_cuda_version = lambda *_: None
    flags = {
        "cxx": COMMON_FLAGS + HOST_FLAGS + STABLE_ABI_FLAGS,
        "nvcc": [
            *COMMON_FLAGS,
            # Like -ffp-contract=off: two kernels then give the same bits for the same formula.
            "--fmad=false",
            # In a template, a call from device code to a host function is otherwise a warning.
            "--Werror=cross-execution-space-call",
            "-Xcompiler=-fvisibility=hidden",
            *architecture_flags,
        ],
    }
    files = find_sources("csrc/cuda/*.cu", "csrc/ops/cuda_only/*.cpp")
    return [
        make_library(
            "_cuda",
            files,
            flags,
            libraries=["cudart_static", "dl", "rt", "pthread"],
            library_dirs=[f"{home}/lib64", f"{home}/lib"],
            extra_link_args=["-Wl,--exclude-libs,ALL"],
        )
    ]


class Build(cpp_extension.BuildExtension):
    """Compiles the operators once, and each backend in a directory of its own."""

    def build_extensions(self) -> None:
        if not shutil.which(compiler := cpp_extension.get_cxx_compiler()):
            raise SystemExit(
                f"torchext needs a C++20 compiler, but '{compiler}' was not found: install g++ or "
                "set CXX"
            )
        self.force = True  # setuptools would miss a change of flags, which ninja detects.
        self.parallel = 2  # One library's last files then overlap with another's first.
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        extension.extra_objects = self.generate_operator_objects()
        command = copy.copy(self)
        command.build_temp = os.path.join(self.build_temp, extension.name)
        super(Build, command).build_extension(extension)

    def generate_operator_objects(self) -> Iterator[str]:
        """This runs when a library is about to be linked. Only the first call compiles."""
        files = find_sources("csrc/ops/*.cpp", "csrc/ops/common/*.cpp")
        with OPERATOR_LOCK:
            yield from self.compiler.compile(
                [write_unity_source("ops", files)],
                output_dir=os.path.join(self.build_temp, "ops"),
                include_dirs=cpp_extension.include_paths(),
                extra_postargs=COMMON_FLAGS + HOST_FLAGS + STABLE_ABI_FLAGS,
            )


setup(
    # The slowest come first.
    ext_modules=[*make_cuda_libraries(), *map(make_cpu_library, reversed(INSTRUCTION_SETS))],
    cmdclass={"build_ext": Build.with_options(no_python_abi_suffix=True)},
    options={"bdist_wheel": {"py_limited_api": "cp312"}},
)
