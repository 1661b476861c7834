"""Losses over a vocabulary that is sharded across the ranks of a process group."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from torchext._linear.arguments import WeightShard
from torchext._ops.cross_entropy import (
    CROSS_ENTROPY_RULE,
    compute_cross_entropy,
    parse_cross_entropy,
)
from torchext._ops.cross_entropy_operators import CrossEntropyArguments
from torchext._ops.linear_cross_entropy import linear_cross_entropy
from torchext._ops.linear_log_prob import linear_log_prob
from torchext._routing import is_dtensor, route
from torchext._sharding.collectives import VocabShard, sum_gradients
from torchext._torch_compat import get_default_process_group
from torchext._validation import PerRow, Reduction, check_tensor, to_int

__all__ = [
    "vocab_parallel_cross_entropy",
    "vocab_parallel_linear_cross_entropy",
    "vocab_parallel_linear_log_prob",
]


def _parse_shard(
    group: dist.ProcessGroup | None,
    vocab_start: int | None,
    vocab_size: int | None,
    class_count: int,
) -> VocabShard:
    if group is None:
        group = get_default_process_group()
    elif not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup that includes this rank, got {group!r}")
    if (vocab_start is None) != (vocab_size is None):
        raise ValueError(
            f"vocab_start and vocab_size must be given together, got {vocab_start} and {vocab_size}"
        )
    if vocab_start is None:
        vocab_start = dist.get_rank(group) * class_count
        vocab_size = dist.get_world_size(group) * class_count
    return VocabShard(
        to_int("vocab_start", vocab_start), to_int("vocab_size", vocab_size), group.group_name
    )


def vocab_parallel_cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """`cross_entropy` over the last dimension, of which each rank holds a slice.

    Every rank gets the same loss. The forward pass has one collective, of seven values a row. The
    backward pass has none, unless a temperature needs its gradient.

    Args:
        input: This rank's slice, or a `DTensor`.
        target: Class indices into the full vocabulary, the same on every rank.
        group: The ranks that share the vocabulary. None is the default group.
        vocab_start, vocab_size: The slice's first class and the total number of classes. Without
            them, slices are equal and in rank order.
        ignore_index, reduction, label_smoothing, temperature, softcap, z_loss: As for
            `cross_entropy`.

    Returns:
        The loss of `cross_entropy`, as a plain tensor.

    >>> import torch.distributed as dist
    >>> from torchext.distributed import vocab_parallel_cross_entropy
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> vocab_parallel_cross_entropy(torch.zeros(3, 4), torch.tensor([0, 3, 1]))
    tensor(1.3863)
    >>> dist.destroy_process_group()
    """
    check_tensor("input", input)
    shard = None
    if not is_dtensor(input):
        if input.dim() == 0:
            raise ValueError("input must have a last dimension of classes, got shape []")
        shard = _parse_shard(group, vocab_start, vocab_size, input.shape[-1])
        target = target.full_tensor() if is_dtensor(target) else target  # type: ignore[attr-defined]
        temperature = sum_gradients(temperature, [shard.group_names], input)
    elif vocab_start is not None or vocab_size is not None:
        raise ValueError(
            "vocab_start and vocab_size must be None with a DTensor, which knows its slices"
        )
    params = parse_cross_entropy(
        input,
        target,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        temperature=temperature,
        softcap=softcap,
        z_loss=z_loss,
    )
    arguments = CrossEntropyArguments(input, needs_saved_statistics=False, params=params)
    if shard is None:
        return route(CROSS_ENTROPY_RULE, arguments).full_tensor()
    return compute_cross_entropy(arguments, shard)


def _apply_linear_loss(
    function: Callable[..., Any],
    input: Tensor,
    linear_weight: Tensor,
    labels: Tensor,
    shard_arguments: tuple[Any, Any, Any],
    keywords: dict[str, Any],
) -> Any:
    for name, tensor in ("input", input), ("linear_weight", linear_weight):
        check_tensor(name, tensor)
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} must be a plain tensor, got a DTensor: pass it to linear_cross_entropy or "
                "linear_log_prob"
            )
    shard = _parse_shard(*shard_arguments, linear_weight.shape[:1].numel())
    groups = [shard.group_names]
    temperature = sum_gradients(keywords.pop("temperature", 1.0), groups, input)
    input = sum_gradients(input, groups)
    return function(
        input, WeightShard(linear_weight, shard), labels, temperature=temperature, **keywords
    )


def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    **keywords: Any,
) -> Any:
    """`linear_cross_entropy` for a layer of whose classes each rank holds a slice.

    Every rank gets the same loss, and the full gradient of `input`.

    Args:
        input: Hidden states, the same on every rank.
        linear_weight: This rank's slice. So are `linear_bias` and soft labels.
        target: Class indices into the full vocabulary, the same on every rank.
        group, vocab_start, vocab_size: As for `vocab_parallel_cross_entropy`.
        keywords: Those of `linear_cross_entropy`. `weight` has the classes of all ranks.

    Returns:
        What `linear_cross_entropy` returns for the full vocabulary.

    >>> import torch.distributed as dist
    >>> from torchext.distributed import vocab_parallel_linear_cross_entropy
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> hidden, weight = torch.zeros(2, 8), torch.randn(4, 8)
    >>> vocab_parallel_linear_cross_entropy(hidden, weight, torch.tensor([3, -100]))
    tensor(1.3863)
    >>> dist.destroy_process_group()
    """
    shard = group, vocab_start, vocab_size
    tensors = input, linear_weight, target
    return _apply_linear_loss(linear_cross_entropy, *tensors, shard, keywords)


def vocab_parallel_linear_log_prob(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    **keywords: Any,
) -> Any:
    """`linear_log_prob` for a layer of whose classes each rank holds a slice.

    Args:
        input, linear_weight, group, vocab_start, vocab_size: As for
            `vocab_parallel_linear_cross_entropy`.
        index: Class indices into the full vocabulary, the same on every rank.
        keywords: Those of `linear_log_prob`.

    Returns:
        What `linear_log_prob` returns for the full vocabulary.

    >>> import torch.distributed as dist
    >>> from torchext.distributed import vocab_parallel_linear_log_prob
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> hidden, weight = torch.zeros(2, 8), torch.randn(4, 8)
    >>> vocab_parallel_linear_log_prob(hidden, weight, torch.tensor([3, -100]))
    tensor([-1.3863,  0.0000])
    >>> dist.destroy_process_group()
    """
    shard = group, vocab_start, vocab_size
    tensors = input, linear_weight, index
    return _apply_linear_loss(linear_log_prob, *tensors, shard, keywords)
