"""The arguments that the samplers share: key, sample shape and dtype, filters and seeds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx.traceback import get_current_meta
from torch.utils.checkpoint import CheckpointPolicy

from torchext._operator import Operator, define_composite
from torchext._records import PerRowTensor, SymInt, make_record
from torchext._row_layout import RowLayout, raise_no_classes
from torchext._torch_compat import get_activation_memory_budget
from torchext._validation import (
    PerRow,
    PerRowInt,
    check_dtype,
    parse_non_negative,
    parse_unit_interval,
    promote_to_floating,
    split_scalar_or_tensor,
    to_int,
)

type SampleShape = int | Sequence[int]

_KEY_LIMIT = 2**63 - 1

# The most classes whose indices a dtype represents exactly.
_MAX_CLASS_COUNTS = {
    torch.int8: 2**7,
    torch.uint8: 2**8,
    torch.bfloat16: 2**8 + 1,
    torch.float16: 2**11 + 1,
    torch.int16: 2**15,
    torch.float32: 2**24 + 1,
    torch.int32: 2**31,
    torch.float64: 2**53 + 1,
    torch.int64: None,
}


class SamplingParams(NamedTuple):
    """The filters and seeds of a sampler of logits. Each tensor overrides its scalar."""

    temperature_tensor: PerRowTensor | None = None
    top_k_tensor: PerRowTensor | None = None
    top_p_tensor: PerRowTensor | None = None
    min_p_tensor: PerRowTensor | None = None
    seed_tensor: PerRowTensor | None = None
    offset_tensor: PerRowTensor | None = None
    temperature: float = 1.0
    top_k: SymInt = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: SymInt = -1  # A negative seed selects the key.
    offset: SymInt = 0
    has_batch_seed: bool = True  # Whether one seed serves all rows, each with its index.

    def needs_key(self) -> bool:
        return self.seed_tensor is not None or self.seed < 0


class _KeyArguments(NamedTuple):
    device: torch.device


class _WrapIntegerArguments(NamedTuple):
    value: SymInt
    device: torch.device


def _is_tracing_backward() -> bool:
    """Whether the graph being traced has output gradients among its inputs."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # Its import takes a second.

    mode = get_proxy_mode()
    inputs = [] if mode is None else mode.tracer.graph.find_nodes(op="placeholder")
    return any("tangents" in node.name for node in inputs)


def _select_key_policy(metadata: dict[str, Any]) -> CheckpointPolicy:
    """Under a memory budget, the backward graph would recompute an untagged key as a new one."""
    # Budget 0 ignores MUST_SAVE, but restores the generator for a node that is tagged to recompute.
    # A graph without a backward pass rejects that tag.
    if get_activation_memory_budget(metadata) == 0 and _is_tracing_backward():
        return CheckpointPolicy.PREFER_RECOMPUTE
    return CheckpointPolicy.MUST_SAVE


def _trace_key(arguments: _KeyArguments) -> Tensor:
    """Generate a key in a way that a compiler preserves. This runs while the graph is traced."""
    metadata = get_current_meta()
    is_checkpointed = "recompute" in metadata  # Then the caller's policy restores the generator.
    metadata.setdefault("recompute", _select_key_policy(metadata))
    try:
        # Inductor replaces the other overloads with its own generator, whose seed has only 32 bits
        # on the CPU, and which loses the tag in torch 2.11.
        return torch.ops.aten.randint.generator(
            _KEY_LIMIT, (), generator=None, device=arguments.device
        )
    finally:
        if not is_checkpointed:
            del metadata["recompute"]


_GENERATE_KEY = define_composite(
    "generate_key", _KeyArguments, _trace_key, tags=[torch.Tag.nondeterministic_seeded]
)


def _wrap_integer(arguments: _WrapIntegerArguments) -> Tensor:
    return torch.full((), arguments.value, dtype=torch.int64, device=arguments.device)


# A CUDA graph is recorded for each value of its integer inputs. The tag makes Inductor run this
# operator before the CUDA graph, whose input is then a tensor.
_WRAP_INTEGER = Operator(
    "wrap_integer",
    _WrapIntegerArguments,
    Tensor,
    _wrap_integer,
    _wrap_integer,
    tags=[torch.Tag.cudagraph_unsafe],
)


def _is_dynamic(value: int) -> bool:
    """Whether the graph being traced takes `value` as an input."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # It imports SymPy.

    return not has_static_value(value)


def _check_generator(generator: Any, like: Tensor) -> None:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {generator!r}")
    if generator.device.type != like.device.type:
        raise ValueError(
            f"generator must be on {like.device} like the input, got {generator.device}"
        )


def make_key(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Kernels are pure functions of this key: a compiler may merge two equal calls."""
    if generator is not None:
        _check_generator(generator, like)
        return torch.randint(_KEY_LIMIT, (), device=like.device, generator=generator)
    if is_compiling():
        return _GENERATE_KEY(like.device)
    return torch.randint(_KEY_LIMIT, (), device=like.device)


def to_sample_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    """Return the operator argument, in which None represents int64."""
    if dtype is torch.int64 or dtype is None:
        return None
    check_dtype(dtype)
    return dtype


def parse_invalid_index(invalid_index: int, dtype: torch.dtype | None) -> int:
    """`dtype` is from `to_sample_dtype`."""
    invalid_index = to_int("invalid_index", invalid_index)
    max_class_count = None if dtype is None else _MAX_CLASS_COUNTS.get(dtype)
    if dtype is None or max_class_count is None:
        return invalid_index
    highest = max_class_count - 1
    lowest = -highest if dtype.is_floating_point else torch.iinfo(dtype).min
    if not lowest <= invalid_index <= highest:
        raise ValueError(
            f"invalid_index must be in [{lowest}, {highest}] for {dtype}, got {invalid_index}"
        )
    return invalid_index


def _split_integer(name: str, value: PerRowInt) -> tuple[int, Tensor | None]:
    if type(value) is not int and isinstance(value, Tensor):
        return 0, value
    return to_int(name, value), None


def _split_offset(value: PerRowInt, like: Tensor) -> tuple[int, Tensor | None]:
    offset, offset_tensor = _split_integer("offset", value)
    if offset < 0:
        raise ValueError(f"offset must be at least 0, got {offset}")
    if is_compiling() and _is_dynamic(offset):
        # Inductor counts a symbol as an input of each operator that reads its result, unless a
        # generated kernel lies between them.
        return 0, _WRAP_INTEGER(_WrapIntegerArguments(offset, like.device)).abs()
    return offset, offset_tensor


def _split_probability(
    name: str, value: PerRow, like: Tensor, disabled_value: float
) -> tuple[float, Tensor | None]:
    if isinstance(value, Tensor):
        return disabled_value, promote_to_floating(value)
    return split_scalar_or_tensor(parse_unit_interval(name, value), like, disabled_value)


def parse_sampling_params(
    logits: Tensor,
    temperature: PerRow,
    top_k: PerRowInt | None,
    top_p: PerRow | None,
    min_p: PerRow | None,
    seed: PerRowInt | None = None,
    offset: PerRowInt | None = None,
) -> SamplingParams:
    temperature_tensor: Tensor | None
    if type(temperature) is not float and isinstance(temperature, Tensor):
        temperature_tensor, temperature = promote_to_floating(temperature), 1.0
    else:
        temperature = parse_non_negative("temperature", temperature)
        temperature, temperature_tensor = split_scalar_or_tensor(temperature, logits, 1.0)
    top_k, top_k_tensor = (0, None) if top_k is None else _split_integer("top_k", top_k)
    top_p, top_p_tensor = (
        (1.0, None) if top_p is None else _split_probability("top_p", top_p, logits, 1.0)
    )
    min_p, min_p_tensor = (
        (0.0, None) if min_p is None else _split_probability("min_p", min_p, logits, 0.0)
    )
    if (seed is None) != (offset is None):
        raise ValueError(
            "seed and offset must be given together, got only "
            f"{'seed' if offset is None else 'offset'}"
        )
    seed, seed_tensor = (-1, None) if seed is None else _split_integer("seed", seed)
    offset, offset_tensor = (0, None) if offset is None else _split_offset(offset, logits)
    has_batch_seed = seed_tensor is None or bool(seed_tensor.numel() == 1)
    return make_record(
        SamplingParams,
        (
            temperature_tensor,
            top_k_tensor,
            top_p_tensor,
            min_p_tensor,
            seed_tensor,
            offset_tensor,
            temperature,
            top_k,
            top_p,
            min_p,
            seed,
            offset,
            has_batch_seed,
        ),
    )


def check_sampling_tensors(layout: RowLayout, params: SamplingParams) -> None:
    layout.check_per_row_floats(
        temperature=params.temperature_tensor, top_p=params.top_p_tensor, min_p=params.min_p_tensor
    )
    layout.check_per_row_integers(
        top_k=params.top_k_tensor, seed=params.seed_tensor, offset=params.offset_tensor
    )


def parse_sample_shape(num_samples: SampleShape) -> tuple[tuple[int, ...], int]:
    """Return the shape that follows the row shape, and its number of elements."""
    sizes = num_samples if isinstance(num_samples, (tuple, list)) else (num_samples,)
    shape = tuple([to_int("num_samples", size) for size in sizes])
    for size in shape:
        if size < 0:
            raise ValueError(f"num_samples must be at least 0, got {num_samples}")
    return shape, to_int("num_samples", math.prod(shape))


def allocate_samples(
    layout: RowLayout, sample_count: int | None, dtype: torch.dtype | None
) -> Tensor:
    """For fake kernels. With `sample_count`, the samples have a last dimension of that size."""
    dtype = dtype or torch.int64
    if layout.input.dim() == 0 or (layout.class_count == 0 and layout.row_count > 0):
        raise_no_classes(layout.name, list(layout.input.shape))
    if dtype not in _MAX_CLASS_COUNTS:
        raise ValueError(f"dtype must be one of {list(_MAX_CLASS_COUNTS)}, got {dtype}")
    max_class_count = _MAX_CLASS_COUNTS[dtype]
    if max_class_count is not None and layout.class_count > max_class_count:
        raise ValueError(
            f"dtype {str(dtype).removeprefix('torch.')} holds the indices of at most "
            f"{max_class_count} classes, got {layout.class_count}"
        )
    sample_shape = [] if sample_count is None else [sample_count]
    return layout.input.new_empty(layout.row_shape + sample_shape, dtype=dtype)
