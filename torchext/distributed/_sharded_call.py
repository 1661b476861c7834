"""Calls a public function on the local parts of DTensors, and wraps its results."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torchext._decompositions import make_row_mask
from torchext._row_layout import RowLayout
from torchext._row_statistics import RowStatistics
from torchext._sampling import FixedKey, make_key
from torchext._validation import (
    MEAN,
    NONE,
    check_tensor,
    parse_reduction,
    to_int,
    to_integer_tensor,
)
from torchext.distributed._collectives import SumValues, sum_over_groups
from torchext.distributed._linear_losses import (
    compute_shard_linear_cross_entropy,
    compute_shard_linear_log_prob,
)
from torchext.distributed._logit_losses import (
    compute_cross_entropy,
    compute_entropy,
    compute_log_prob,
)
from torchext.distributed._shard_kernels import select_label_weights
from torchext.distributed._sharding import Sharding

_SEED_STEP = 0x1E3779B97F4A7C15  # Between row shards. Any large odd number will do.


class _Rule(NamedTuple):
    input_name: str = "input"  # The logits, or a linear layer's input.
    default_dim: int = -1
    row_rank: int | None = None  # See Sharding.
    compute_on_class_shard: Callable[..., Any] | None = None


_RULES = {
    "apply_penalties": _Rule("logits"),
    "cross_entropy": _Rule(default_dim=1, compute_on_class_shard=compute_cross_entropy),
    "cross_entropy_from_probs": _Rule(default_dim=1),
    "entropy": _Rule("logits", compute_on_class_shard=compute_entropy),
    "filtered_softmax": _Rule("logits"),
    "linear_cross_entropy": _Rule(compute_on_class_shard=compute_shard_linear_cross_entropy),
    "linear_js_div": _Rule(),
    "linear_kl_div": _Rule(),
    "linear_log_prob": _Rule(compute_on_class_shard=compute_shard_linear_log_prob),
    "log_prob": _Rule("logits", compute_on_class_shard=compute_log_prob),
    "log_softmax": _Rule(),
    "multinomial": _Rule(),
    "sample": _Rule("logits"),
    "softmax": _Rule(),
    "softmax_js_div": _Rule("input_logits"),
    "softmax_kl_div": _Rule("input_logits"),
    "softmax_with_cross_entropy": _Rule(default_dim=1),
    "softmin": _Rule(),
    "top_log_probs": _Rule("logits"),
    "verify_draft_tokens": _Rule("target_logits", row_rank=1),
}


def call_on_shards(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    input_name, default_dim, row_rank, compute_on_class_shard = _RULES[function.__name__]
    input, dim = arguments[input_name], arguments.get("dim")
    check_tensor(input_name, input)
    dim = min(default_dim, input.dim() - 1) if dim is None else to_int("dim", dim)
    sharding = Sharding(arguments, input_name, dim, row_rank, compute_on_class_shard is not None)
    local: dict[str, Any] = {
        name: sharding.to_local(name, value, input) if isinstance(value, Tensor) else value
        for name, value in arguments.items()
    }
    if "inplace_backward" in local:  # Other users of the DTensor are invisible in its local part.
        local["inplace_backward"] = False
    if "generator" in local:
        local.update(_derive_randomness(sharding, local[input_name], local, arguments.get("seed")))
    if compute_on_class_shard is not None and sharding.class_mesh_dims:
        function = partial(compute_on_class_shard, sharding.make_vocab_shard())
    if sharding.row_mesh_dims and parse_reduction(local.get("reduction", "none")) != NONE:
        layout = RowLayout(local[input_name], dim, input_name)
        group_names = sharding.get_group_names(sharding.row_mesh_dims)
        outputs = _reduce_over_row_shards(function, local, layout, group_names)
    else:
        outputs = function(**local)
    outputs = _wrap_outputs(sharding, outputs)
    # The copy takes no time unless the local part was itself a copy.
    return input.copy_(outputs) if local.get("inplace") else outputs


def _wrap_outputs(sharding: Sharding, outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return sharding.from_local(outputs)
    wrapped = [_wrap_outputs(sharding, x) for x in outputs]
    return RowStatistics(*wrapped) if isinstance(outputs, RowStatistics) else tuple(wrapped)


def _derive_randomness(
    sharding: Sharding, input: Tensor, local: dict[str, Any], global_seed: Any
) -> dict[str, Any]:
    """Return a seed or key that is equal among replicas, and differs between row shards."""
    offset, seed = sharding.get_row_shard_index() * _SEED_STEP % 2**63, local.get("seed")
    if not (seed is None or isinstance(seed, Tensor)) and (seed := to_int("seed", seed)) >= 0:
        return {"seed": (seed + offset) % 2**63}
    if isinstance(seed, Tensor) and seed.numel() == 1:
        if global_seed.numel() > 1:  # This shard of the rows' seeds must not seed the batch.
            seed = seed.to(input.device).reshape(()).expand(input.shape[: sharding.row_rank])
        elif offset and not seed.is_floating_point():
            is_seeded = (
                seed.long() >= 0 if seed.dtype.is_signed else seed.new_ones((), dtype=torch.bool)
            )
            seed = torch.where(is_seeded, (seed.long() + offset) & (2**63 - 1), seed.long())
    mesh = sharding.mesh
    mesh_dims = [m for m in range(mesh.ndim) if m not in sharding.row_mesh_dims]
    # The replicas' generators may differ, so the first one's key is broadcast.
    is_source = sum([mesh.get_local_rank(m) for m in mesh_dims]) == 0
    key = make_key(input, local["generator"]) * int(is_source)
    key = sum_over_groups(key, sharding.get_group_names(mesh_dims))
    return {"generator": FixedKey(key ^ offset)} | ({} if seed is None else {"seed": seed})


def _compute_divisors(layout: RowLayout, local: dict[str, Any]) -> Tensor:
    """Return this rank's parts of a mean's divisors: the total weight and the valid row count."""
    row_mask = to_integer_tensor("row_mask", local["row_mask"], layout.input)
    weights = valid_rows = make_row_mask(layout, row_mask)
    target, weight = local.get("target"), local.get("weight")
    if isinstance(target, Tensor) and not target.is_floating_point():
        labels, ignore_index = layout.align_indices("target", target).long(), local["ignore_index"]
        ignore_index = -100 if ignore_index is None else to_int("ignore_index", ignore_index)
        weights = valid_rows = valid_rows & (labels != ignore_index)
        if isinstance(weight, Tensor):
            weights = torch.where(valid_rows, select_label_weights(weight.detach(), labels), 0)
    return torch.stack([x.sum(dtype=torch.float64) for x in (weights, valid_rows)])


def _invert_or_zero(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 0, divisor.reciprocal())


def _reduce_over_row_shards(
    function: Callable[..., Any], local: dict[str, Any], layout: RowLayout, group_names: list[str]
) -> Any:
    """Add the shards' sums, divisors and failure flags in one collective for each group."""
    is_mean = parse_reduction(local["reduction"]) == MEAN
    zero = layout.input.new_zeros((), dtype=torch.float64)
    divisor = zero
    if is_mean:
        divisors = _compute_divisors(layout, local)
        divisor = divisors[0]
        if isinstance(local.get("weight"), Tensor) and local.get("z_loss"):
            # With this weight, the weighted terms and z_loss share one divisor, the row count.
            total_weight, row_count = sum_over_groups(divisors, group_names).unbind()
            ratio = row_count * _invert_or_zero(total_weight)
            local, divisor = {**local, "weight": local["weight"].double() * ratio}, divisors[1]
    # Elsewhere, invalid data is a device-side assertion or is found after tracing.
    shares_failure = not is_compiling() and type(zero) is Tensor and zero.is_cpu
    try:
        outputs = function(**{**local, "reduction": "sum"})
    except Exception:
        if shares_failure:
            sum_over_groups(torch.stack([zero, zero, zero + 1]), group_names)
        raise
    loss, *others = outputs if isinstance(outputs, tuple) else (outputs,)
    totals = SumValues.apply(torch.stack([loss.double(), divisor, zero]), group_names)
    total, total_divisor, failure_count = totals.unbind()
    if shares_failure and failure_count:
        raise IndexError("another rank's rows have an invalid label or argument")
    if is_mean:
        total = torch.where(total_divisor == 0, 0, total) * _invert_or_zero(total_divisor.detach())
    return (total.to(loss.dtype), *others) if others else total.to(loss.dtype)
