"""Calls a public function on the local parts of DTensors, and wraps its results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchext._decompositions import (
    make_row_mask,
)
from torchext._records import RecordLayout
from torchext._row_layout import (
    RowLayout,
)
from torchext._row_statistics import RowStatistics
from torchext._sharding.collectives import (
    SumValues,
    sum_over_groups,
)
from torchext._sharding.kernels import select_label_weights
from torchext._sharding.placements import Sharding
from torchext._validation import MEAN, NONE, SUM

_SEED_STEP = 0x1E3779B97F4A7C15  # Between row shards. Any large odd number will do.


def call_on_shards(
    layout: RecordLayout[Any],
    compute: Callable[..., Any],
    arguments: Any,
    can_shard_classes: bool,
    row_rank: int | None,
) -> Any:
    """The parameters other than `arguments` are those of a `Rule`."""
    values, input_name = layout.to_dict(arguments), layout.fields[0].name
    sharding = Sharding(layout.fields, values, row_rank, can_shard_classes)
    local: dict[str, Any] = values | {
        field.name: sharding.to_local(field, values[field.name], values[input_name])
        for field in layout.fields
        if field.role is not None and values[field.name] is not None
    }
    # An operator without samples has neither a key nor a seed.
    if local.get("key") is not None or local.get("seed", -1) >= 0:
        local.update(_derive_randomness(sharding, local))
    keywords = {"shard": sharding.make_vocab_shard()} if sharding.class_mesh_dims else {}

    def compute_local(local: dict[str, Any]) -> Any:
        return compute(layout.from_dict(local), **keywords)

    if sharding.row_mesh_dims and local.get("reduction", NONE) != NONE:
        rows = RowLayout(local[input_name], local["dim"], input_name)
        group_names = sharding.get_group_names(sharding.row_mesh_dims)
        return _wrap_outputs(
            sharding, _reduce_over_row_shards(compute_local, local, rows, group_names)
        )
    return _wrap_outputs(sharding, compute_local(local))


def _wrap_outputs(sharding: Sharding, outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return sharding.from_local(outputs)
    wrapped = [_wrap_outputs(sharding, x) for x in outputs]
    return RowStatistics(*wrapped) if isinstance(outputs, RowStatistics) else tuple(wrapped)


def _derive_randomness(sharding: Sharding, local: dict[str, Any]) -> dict[str, Any]:
    """Return a seed or key that is equal among replicas, and differs between row shards."""
    offset, changes = sharding.get_row_shard_index() * _SEED_STEP % 2**63, {}
    if local["key"] is None:
        return {"seed": (local["seed"] + offset) % 2**63}
    seed = local.get("seed_tensor")
    if seed is not None and local["has_batch_seed"] and offset and not seed.is_floating_point():
        shifted = (seed.long() + offset) & (2**63 - 1)
        # A negative seed selects the key, so it must stay negative.
        is_signed = seed.dtype.is_signed
        changes["seed_tensor"] = shifted.where(seed >= 0, seed.long()) if is_signed else shifted
    mesh = sharding.mesh
    mesh_dims = [m for m in range(mesh.ndim) if m not in sharding.row_mesh_dims]
    # The replicas' generators may differ, so the first one's key is broadcast.
    is_source = sum([mesh.get_local_rank(m) for m in mesh_dims]) == 0
    key = sum_over_groups(local["key"] * int(is_source), sharding.get_group_names(mesh_dims))
    return changes | {"key": key ^ offset}


def _compute_divisors(layout: RowLayout, local: dict[str, Any]) -> Tensor:
    """Return this rank's parts of a mean's divisors: the total weight and the valid row count."""
    weights = valid_rows = make_row_mask(layout, local["row_mask"])
    target, weight = local.get("target"), local.get("weight")
    if target is not None and not target.is_floating_point():
        labels = layout.align_indices("target", target).long()
        weights = valid_rows = valid_rows & (labels != local["ignore_index"])
        if weight is not None:
            weights = torch.where(valid_rows, select_label_weights(weight.detach(), labels), 0)
    return torch.stack([x.sum(dtype=torch.float64) for x in (weights, valid_rows)])


def _invert_or_zero(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 0, divisor.reciprocal())


def _reduce_over_row_shards(
    compute: Callable[..., Any], local: dict[str, Any], layout: RowLayout, group_names: list[str]
) -> Any:
    """Add the shards' sums, divisors and failure flags in one collective for each group."""
    is_mean = local["reduction"] == MEAN
    zero = layout.input.new_zeros((), dtype=torch.float64)
    divisor = zero
    if is_mean:
        divisors = _compute_divisors(layout, local)
        divisor = divisors[0]
        if local.get("weight") is not None and local.get("z_loss"):
            # With this weight, the weighted terms and z_loss share one divisor, the row count.
            total_weight, row_count = sum_over_groups(divisors, group_names).unbind()
            ratio = row_count * _invert_or_zero(total_weight)
            local, divisor = {**local, "weight": local["weight"].double() * ratio}, divisors[1]
    # Elsewhere, invalid data is a device-side assertion or is found after tracing.
    shares_failure = not is_compiling() and type(zero) is Tensor and zero.is_cpu
    try:
        outputs = compute(local | {"reduction": SUM})
    except Exception:
        if shares_failure:
            sum_over_groups(torch.stack([zero, zero, zero + 1]), group_names)
        raise
    loss, *extra_outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    totals = SumValues.apply(torch.stack([loss.double(), divisor, zero]), group_names)
    total, total_divisor, failure_count = totals.unbind()
    if shares_failure and failure_count:
        raise IndexError("another rank's rows have an invalid label or argument")
    if is_mean:
        total = torch.where(total_divisor == 0, 0, total) * _invert_or_zero(total_divisor.detach())
    return (total.to(loss.dtype), *extra_outputs) if extra_outputs else total.to(loss.dtype)
