"""Collectives over one or several process groups, which graphs identify by name."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchext._records import SymInt
from torchext._torch_compat import all_reduce_sum, assert_on_device, find_process_group


class VocabShard(NamedTuple):
    """This rank has some of `vocab_size` classes, from `vocab_start` on."""

    vocab_start: SymInt = 0
    vocab_size: SymInt = 0
    # Comma-separated: one for each mesh dimension that divides the classes, so possibly none.
    group_names: str = ""

    def find_groups(self) -> "list[dist.ProcessGroup]":
        return [find_process_group(name) for name in self.group_names.split(",")]

    def count_shards(self) -> int:
        return math.prod(group.size() for group in self.find_groups())


UNSHARDED = VocabShard()


def sum_over_groups(tensor: Tensor, group_names: Sequence[str]) -> Tensor:
    for name in group_names:
        tensor = all_reduce_sum(tensor.contiguous(), name)
    return tensor


class SumValues(torch.autograd.Function):
    """Adds the ranks' values. Every rank must then compute the same function of the sum."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group_names: Sequence[str]) -> Tensor:
        ctx.group_names = group_names
        return sum_over_groups(tensor, group_names)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_gradients(grad, ctx.group_names), None


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group_names: Sequence[str]) -> Tensor:
        ctx.group_names = group_names
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return SumValues.apply(grad, ctx.group_names), None


def sum_gradients(value: Any, group_names: Sequence[str], like: Tensor | None = None) -> Any:
    """Return a replicated `value` whose gradient is the sum of the ranks', on `like`'s device."""
    if not (isinstance(value, Tensor) and value.requires_grad and group_names):
        return value
    if like is not None and value.is_cpu and value.numel() == 1:
        value = value.to(like.device)
    return _SumGradients.apply(value, group_names)


def gather_shards(
    values: Tensor,
    shard: VocabShard,
    class_count: int,
    row_count: int | Tensor,
    failure: Exception | None,
) -> Tensor:
    """Stack the shards' `values`. Each has a status, so that all ranks raise if one does."""
    end = shard.vocab_start + class_count
    fields = failure is not None, row_count, shard.vocab_start, end, shard.vocab_size
    # Fills, unlike a copy from the host, neither wait for a GPU nor break a CUDA graph capture.
    status = [
        x if isinstance(x, Tensor) else values.new_full((), x, dtype=torch.int64) for x in fields
    ]
    gathered = torch.cat([values, torch.stack(status).view(values.dtype)])[None]
    for group in shard.find_groups():
        parts = gathered.new_empty(group.size(), *gathered.shape)
        dist.all_gather(list(parts), gathered, group)
        gathered = parts.flatten(0, 1)
    if failure:
        raise failure
    gathered, statuses = gathered.tensor_split([len(values)], dim=1)
    statuses = statuses.flatten().clone().view(torch.int64).view(-1, len(fields))
    (_check_statuses if statuses.is_cpu else _assert_statuses)(statuses)
    return gathered


def _is_tiling(starts: Tensor, ends: Tensor, sizes: Tensor) -> Tensor:
    """Return whether the ranges [start, end) tile [0, size) for a size that all ranks agree on.

    They do if every end but `size` is a start, and every start but 0 is an end.
    """
    size = sizes[:1]
    bounds = torch.stack([torch.cat([starts, size]), torch.cat([ends, torch.zeros_like(size)])])
    sorted_starts, sorted_ends = bounds.sort().values
    return (sorted_starts == sorted_ends).all() & (sizes == size).all()


def _assert_statuses(statuses: Tensor) -> None:
    """Check on the device, since reading the statuses would wait for it."""
    failed, row_counts, *shards = statuses.unbind(1)
    assert_on_device(
        _is_tiling(*shards) & ~failed.any() & (row_counts == row_counts[0]).all(),
        "every rank needs valid arguments and the same rows, and the shards must cover the classes "
        "once each",
    )


def _check_statuses(statuses: Tensor) -> None:
    failed, row_counts, starts, ends, sizes = statuses.unbind(1)
    if not _is_tiling(starts, ends, sizes):
        raise ValueError(
            f"the shards must cover the classes once each, got the ranges "
            f"{statuses[:, 2:4].tolist()} of {sizes.tolist()} classes: set vocab_start and "
            "vocab_size on every rank"
        )
    if failed.any():
        raise IndexError(
            f"rank {int(failed.argmax())} of the group has an invalid label or argument"
        )
    if (row_counts != row_counts[0]).any():
        raise ValueError(
            f"every rank must have the same rows and ignore the same ones, got "
            f"{row_counts.tolist()} rows to compute"
        )
