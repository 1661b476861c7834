"""The arguments that describe a fused head and its chunks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._records import ClassFirst, RowShaped, SymInt, make_record
from torchext._row_layout import RowLayout, check_floating
from torchext._sharding.collectives import UNSHARDED, VocabShard
from torchext._validation import (
    check_dtype,
    check_not_nested,
    check_tensor,
    to_bool,
    to_float,
    to_int,
)

# What a call with a value for each row expects of its backward pass: an upstream gradient for each
# row, the same one for all rows, or one for the entropy too. It affects only the time.
PER_ROW_GRADIENT, UNIFORM_GRADIENT, ENTROPY_GRADIENT = range(3)


class HeadArguments(NamedTuple):
    input: RowShaped
    linear_weight: ClassFirst
    linear_bias: ClassFirst | None
    matmul_dtype: torch.dtype
    has_float32_logits: bool  # The logits have the matmul's dtype otherwise.
    logit_scale: float


class LinearArguments[Params](NamedTuple):
    head: HeadArguments
    params: Params  # The loss's own record, as its unfused operator takes it.
    skip_ignored_rows: bool
    chunk_size: SymInt  # 0 selects the default.
    shard: VocabShard
    gradient_guess: int = PER_ROW_GRADIENT


class WeightShard(NamedTuple):
    """`torchext.distributed` passes this to a public function in place of `linear_weight`."""

    linear_weight: Tensor
    shard: VocabShard


def parse_head(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logit_dtype: torch.dtype | None,
    logit_scale: float = 1.0,
    prefix: str = "",
) -> HeadArguments:
    """`prefix` starts the names of the parameters in an error message."""
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        check_tensor(f"{prefix}input", input)
        check_tensor(f"{prefix}linear_weight", weight)
    if bias is not None:
        check_tensor(f"{prefix}linear_bias", bias)
    if input.is_nested or weight.is_nested:
        check_not_nested(input, weight)
    if input.dim() == 0 or weight.dim() != 2 or weight.shape[1] != input.shape[-1]:
        raise ValueError(
            f"{prefix}linear_weight must have shape [classes, H] for {prefix}input of shape "
            f"[..., H], got {list(weight.shape)} for {list(input.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"{prefix}linear_bias must have one entry for each of {weight.shape[0]} classes, got "
            f"shape {list(bias.shape)}"
        )
    check_floating(f"{prefix}input", input.dtype)
    dtype = get_autocast_dtype(input)
    if logit_dtype is not None:
        check_dtype(logit_dtype, "logit_dtype")
        if logit_dtype not in (dtype, torch.promote_types(dtype, torch.float32)):
            raise ValueError(
                f"logit_dtype must be None, the dtype of {prefix}input, or torch.float32 for a "
                f"16-bit one, got {logit_dtype} for {dtype}"
            )
    _check_parameter("linear_weight", weight, input, logit_dtype, prefix)
    if bias is not None:
        _check_parameter("linear_bias", bias, input, logit_dtype, prefix)
    if type(logit_scale) is not float or logit_scale != 1.0:
        logit_scale = to_float(f"{prefix}logit_scale", logit_scale)
        if not 1e-30 <= abs(logit_scale) <= 1e30:
            raise ValueError(
                f"{prefix}logit_scale must have a magnitude in [1e-30, 1e30], got {logit_scale}"
            )
    has_float32_logits = logit_dtype == torch.float32 != dtype
    if weight.dtype != input.dtype:
        dtype = torch.promote_types(dtype, get_autocast_dtype(weight))
    return make_record(HeadArguments, (input, weight, bias, dtype, has_float32_logits, logit_scale))


def _check_parameter(
    name: str, tensor: Tensor, input: Tensor, logit_dtype: torch.dtype | None, prefix: str
) -> None:
    if tensor.dtype == input.dtype and tensor.is_cpu and input.is_cpu:
        return  # The checks would show in a small call's time.
    check_floating(prefix + name, tensor.dtype)
    RowLayout(input, -1, f"{prefix}input").check_device(prefix + name, tensor)
    input_dtype = get_autocast_dtype(input)
    if get_autocast_dtype(tensor) not in (input_dtype, logit_dtype):
        is_wider = tensor.dtype == torch.float32 and input_dtype.itemsize == 2
        raise ValueError(
            f"{prefix}{name} must be {input.dtype} like {prefix}input, got {tensor.dtype}"
            + ", which needs logit_dtype=torch.float32" * is_wider
        )


def get_autocast_dtype(tensor: Tensor) -> torch.dtype:
    device = "cpu" if tensor.is_cpu else tensor.device.type
    if device != "meta" and tensor.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def parse_chunk_size(chunk_size: int | None, options: Any = None) -> int:
    if options is not None and not hasattr(options, "batch_chunk_size"):
        raise TypeError(f"options must be a torch.nn.LinearCrossEntropyOptions, got {options!r}")
    if chunk_size is None and options is not None:
        chunk_size = options.batch_chunk_size
    if chunk_size is not None and (chunk_size := to_int("chunk_size", chunk_size)) < 1:
        raise ValueError(f"chunk_size must be None or at least 1, got {chunk_size}")
    return 0 if chunk_size is None else chunk_size


def parse_skip_ignored_rows(skip_ignored_rows: bool | None, input: Tensor) -> bool:
    if skip_ignored_rows is None:  # Counting the rows would wait for a GPU.
        return input.is_cpu
    return to_bool("skip_ignored_rows", skip_ignored_rows)


def split_weight_shard(linear_weight: Tensor | WeightShard) -> tuple[Tensor, VocabShard]:
    if isinstance(linear_weight, WeightShard):
        return linear_weight
    return linear_weight, UNSHARDED
