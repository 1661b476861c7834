"""Checks Python values, and converts them to operator arguments.

These checks run on every call. Those of tensors, in _row_layout.py, do not.
"""

import numbers
import operator
from math import inf
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

type PerRow = Tensor | float
type PerRowInt = Tensor | int
type Reduction = Literal["none", "mean", "sum"]

NONE, MEAN, SUM = range(3)  # The C++ enum Reduction.
_REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}


def to_float(name: str, value: Any) -> float:
    if type(value) is float or isinstance(value, torch.SymFloat):
        return value  # type: ignore[return-value]
    if is_compiling():
        return float(value)
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must fit in float64, got {value}") from None


def to_int(name: str, value: Any) -> int:
    if type(value) is not int:
        if isinstance(value, torch.SymInt):
            return value  # type: ignore[return-value]
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in int64, got {value}")
    return value


def _is_numpy_bool(value: Any) -> bool:
    """NumPy's bool is no `numbers.Integral` and has no `__index__`."""
    return not is_compiling() and type(value).__name__ == "bool"


def to_bool(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    is_scalar = isinstance(value, numbers.Integral) or (
        isinstance(value, Tensor) and value.numel() == 1
    )
    if value is None or is_scalar or _is_numpy_bool(value):
        return bool(value)
    raise TypeError(f"{name} must be a bool, got {value!r}")


def check_dtype(dtype: Any, name: str = "dtype") -> None:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} must be a torch.dtype, got {dtype!r}")


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_not_nested(*values: Any) -> None:
    if any(isinstance(x, Tensor) and x.is_nested for x in values):
        raise NotImplementedError(
            "torchext takes a nested tensor only as the input of a softmax function, with "
            "layout=torch.jagged: pass its values() instead"
        ) from None


def _make_float_tensor(value: float, like: Tensor) -> Tensor:
    return torch.ones((), dtype=torch.float64, device=like.device) * value


def split_scalar_or_tensor(
    value: float, like: Tensor, default: float
) -> tuple[float, Tensor | None]:
    """Return an operator's scalar argument and the tensor that overrides it."""
    if is_compiling() and value != default:
        # A float argument is a constant of the graph, so each new value would recompile.
        return default, _make_float_tensor(value, like)
    return value, None


def promote_to_floating(value: Tensor) -> Tensor:
    return value if value.is_floating_point() or value.is_complex() else value.double()


def split_temperature(temperature: PerRow, like: Tensor) -> tuple[float, Tensor | None]:
    if type(temperature) is not float:
        if isinstance(temperature, Tensor):
            return 1.0, promote_to_floating(temperature)
        temperature = to_float("temperature", temperature)
    if temperature == 1.0:
        return 1.0, None
    if not 0.0 < temperature < inf:
        raise ValueError(f"temperature must be finite and above 0, got {temperature}")
    return split_scalar_or_tensor(temperature, like, 1.0)


def to_integer_tensor(name: str, value: PerRowInt | None, like: Tensor) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if _is_numpy_bool(value):
        value = int(value)
    return torch.full((), to_int(name, value), dtype=torch.int64, device=like.device)


def parse_reduction(reduction: str) -> int:
    try:
        return _REDUCTIONS[reduction]
    except (KeyError, TypeError):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}") from None


def parse_softcap(softcap: float | None, name: str = "softcap") -> float:
    """Return the operator argument, in which 0 represents None."""
    if softcap is None:
        return 0.0
    softcap = to_float(name, softcap)
    if not 1e-30 <= softcap <= 1e30:
        raise ValueError(
            f"{name} must be None or a positive number in [1e-30, 1e30], got {softcap}"
        )
    return softcap


def parse_non_negative(name: str, value: float) -> float:
    value = to_float(name, value)
    if not 0.0 <= value < inf:
        raise ValueError(f"{name} must be finite and at least 0, got {value}")
    return value


def parse_unit_interval(name: str, value: float) -> float:
    value = to_float(name, value)
    if not 0.0 <= value <= 1.0:
        raise ValueError(f"{name} must be in [0, 1], got {value}")
    return value


def get_default_softmax_dim(input: Tensor) -> int:
    if input.ndim > 2:
        raise ValueError(
            "dim must be given for an input of rank above 2, got None for shape "
            f"{list(input.shape)}"
        )
    return -1


def _check_constant(name: str, tensor: Tensor) -> None:
    check_tensor(name, tensor)
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} must not require a gradient, as it has none here: detach it")


def parse_row_weight(row_weight: PerRow | None, like: Tensor) -> Tensor | None:
    if row_weight is None:
        return None
    if not isinstance(row_weight, Tensor):
        return _make_float_tensor(to_float("row_weight", row_weight), like)
    _check_constant("row_weight", row_weight)
    return promote_to_floating(row_weight)


def parse_loss_tensors(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dim: int | None,
    row_mask: PerRowInt | None,
) -> tuple[int, Tensor | None]:
    """Check the types of a cross-entropy's tensors, and return its `dim` and `row_mask`."""
    if not type(input) is Tensor is type(target):
        check_tensor("input", input)
        check_tensor("target", target)
    if weight is not None:
        _check_constant("weight", weight)
    return (
        (1 if input.ndim > 1 else 0) if dim is None else to_int("dim", dim),
        None if row_mask is None else to_integer_tensor("row_mask", row_mask, input),
    )


def get_compute_dtype(*tensors: Tensor) -> torch.dtype:
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32


def get_probability_dtype(input: Tensor) -> torch.dtype | None:
    """Under CUDA autocast PyTorch's softmax gives float32. None is the input's dtype."""
    if input.is_cuda and input.dtype != torch.float64 and torch.is_autocast_enabled("cuda"):
        return torch.float32
    return None
