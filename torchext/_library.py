"""Loads the compiled kernels, and defines operators for them."""

import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, get_type_hints

import torch

from torchext._torch_compat import OpOverload, is_mutating

if torch.__version__ < "2.11.0.dev0":
    raise ImportError(f"torchext needs torch 2.11 or later, but found {torch.__version__}")

# An integer option that can change between the calls of one compiled graph.
type SymInt = int

_SCHEMA_TYPES: dict[Any, str] = {
    bool: "bool",
    int: "int",
    str: "str",
    float: "float",
    float | None: "float?",
    SymInt: "SymInt",
    SymInt | None: "SymInt?",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}
_PACKAGE_DIRECTORY = Path(__file__).parent
_INSTRUCTION_SETS = {"AVX512": "avx512", "AVX2": "avx2"}

LIBRARY = torch.library.Library("torchext", "DEF")
FAKE_KERNELS: dict[OpOverload, Callable[..., Any]] = {}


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


def _raise_missing_kernel(name: str, *arguments: Any) -> NoReturn:
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if any(x.is_cuda for x in tensors):
        raise NotImplementedError(
            "torchext was built without CUDA. With nvcc on PATH, rebuild it from its source "
            "directory: "
            'TORCH_CUDA_ARCH_LIST="9.0" pip install --force-reinstall --no-deps . '
            "(replace 9.0 with your GPU's compute capability)"
        )
    found = ", ".join(sorted({f"{x.layout} on {x.device}" for x in tensors}))
    raise NotImplementedError(
        f"torchext has kernels for dense CPU and CUDA tensors, but none of {name} for {found}"
    )


def split_options(arguments: tuple[Any, ...], options_type: Any) -> tuple[Any, Any]:
    """Split a schema's flat arguments into the leading ones and the options tuple."""
    option_count = len(options_type._fields)
    return arguments[:-option_count], options_type._make(arguments[-option_count:])


def make_parameter_schema(options_type: type) -> str:
    fields = get_type_hints(options_type).items()
    return ", ".join(f"{_SCHEMA_TYPES[field_type]} {name}" for name, field_type in fields)


def _call_with_options(function: Callable[..., Any], options_type: type, *arguments: Any) -> Any:
    leading_arguments, options = split_options(arguments, options_type)
    return function(*leading_arguments, options)


def _register_legacy_batching(op: OpOverload, schema: str) -> None:
    """Support `autograd.grad(is_grads_batched=True)`, which loops over an operator's batch.

    That loop rejects a schema with a `Tensor?` output, so it gets an alias that declares `Tensor`.
    """
    signature, outputs = schema.split("->")
    if "?" in outputs:
        name = LIBRARY.define(f"looped_{signature}->{outputs.replace('?', '')}")
        LIBRARY.impl(name, op, "CompositeExplicitAutograd")
        LIBRARY.impl(op, getattr(torch.ops.torchext, name).default, "Batched")


def define_op(
    schema: str,
    options_type: type | None,
    fake_kernel: Callable[..., Any],
    kernel: Callable[..., Any] | None = None,
) -> OpOverload:
    """Define an operator.

    Args:
        schema: Its last parameter may be `...`, for the fields of `options_type`.
        options_type: A `NamedTuple`, in which both kernels receive those fields.
        fake_kernel: Checks the arguments, and then allocates outputs without computing them.
        kernel: The implementation, for an operator that has none in C++.
    """
    if options_type is not None:
        schema = schema.replace("...", make_parameter_schema(options_type))
        fake_kernel = partial(_call_with_options, fake_kernel, options_type)
        kernel = None if kernel is None else partial(_call_with_options, kernel, options_type)
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, kernel or partial(_raise_missing_kernel, name), "CompositeExplicitAutograd")
    op = getattr(torch.ops.torchext, name).default
    torch.library.register_fake(op, fake_kernel, lib=LIBRARY)
    _register_legacy_batching(op, schema)
    FAKE_KERNELS[op] = fake_kernel
    # Indexed by is_cuda. A failed direct call is repeated, so it must not have written an input.
    backends = (None, None) if is_mutating(op) else (_CPU_BACKEND, _CUDA_BACKEND)
    op.direct_calls = tuple(_make_direct_call(backend, name) for backend in backends)
    return op


def define_batching_rule(op: OpOverload) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that registers the rule through which `vmap` calls `op`."""
    return torch.library.register_vmap(op, lib=LIBRARY)
