"""Loads the compiled kernels."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

if torch.__version__ < "2.11.0.dev0":
    raise ImportError(f"torchext needs torch 2.11 or later, but found {torch.__version__}")

_PACKAGE_DIRECTORY = Path(__file__).parent
_INSTRUCTION_SETS = {"AVX512": "avx512", "AVX2": "avx2"}


def _load(name: str) -> ctypes.CDLL:
    """Load a backend, which registers its kernels."""
    path = _PACKAGE_DIRECTORY / f"_{name}.so"
    if not path.exists():
        raise ImportError(
            f"torchext's kernels are not built in {_PACKAGE_DIRECTORY}. If that is a source "
            "checkout, run `pip install -e .` in it, or import the installed package from another "
            "directory."
        )
    return ctypes.CDLL(str(path))


def _get_description(backend: ctypes.CDLL) -> str:
    function = backend.torchext_backend_description
    function.restype = ctypes.c_char_p
    return function().decode()


# PyTorch has probed the processor already, and obeys ATEN_CPU_CAPABILITY.
_CPU_BACKEND = _load(
    "cpu_" + _INSTRUCTION_SETS.get(torch.backends.cpu.get_cpu_capability(), "baseline")
)
CPU_INSTRUCTION_SET = _get_description(_CPU_BACKEND)

_CUDA_BACKEND: ctypes.CDLL | None = None
if torch.version.cuda and (_PACKAGE_DIRECTORY / "_cuda.so").exists():
    # The library is linked without it, so that it can be built beside a CPU-only torch.
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"), ctypes.RTLD_GLOBAL)
    _CUDA_BACKEND = _load("cuda")
CUDA_ARCHITECTURES = None if _CUDA_BACKEND is None else _get_description(_CUDA_BACKEND)


def get_workspace_bytes() -> int:
    """Return the size of all CPU threads' workspaces, which PyTorch's allocator does not see."""
    function = _CPU_BACKEND.torchext_get_workspace_bytes
    function.restype = ctypes.c_int64
    return function()


def request_huge_pages(tensor: torch.Tensor) -> torch.Tensor:
    """Return a new, dense tensor, whose first write then takes fewer page faults."""
    if tensor.is_cpu and type(tensor) is torch.Tensor:
        address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        _CPU_BACKEND.torchext_request_huge_pages(address, size)
    return tensor


def _make_direct_call(backend: ctypes.CDLL | None, name: str) -> Callable[..., Any] | None:
    """See csrc/ops/common/direct_call.h."""
    if backend is None:
        return None
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object)
    known_objects = None, False, True, NotImplemented, int, float, torch.Tensor, torch.nn.Parameter
    return prototype(("torchext_make_direct_call", backend))(name.encode(), known_objects)


def make_direct_calls(name: str) -> tuple[Callable[..., Any] | None, ...]:
    """Return the operator's CPU and CUDA kernels as Python functions, where they exist."""
    return _make_direct_call(_CPU_BACKEND, name), _make_direct_call(_CUDA_BACKEND, name)
