"""Decides whether a backward pass may overwrite its input with the gradient.

Autograd notices an overwritten tensor by its version counter and raises. It skips that check for
tensors that went through saved-tensor hooks, on which checkpointing and offloading are built. So
every node that may have saved the input must be known to have no hooks.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchext._torch_compat import (
    are_saved_tensor_hooks_active,
    get_next_sequence_number,
    get_reference_count,
    get_sequence_number,
    get_view_base,
    has_saved_tensor_hooks,
    is_backward_running,
)


def _shares_storage(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def check_no_overlap(input: Tensor, option_name: str) -> None:
    extent = 1
    for stride, size in sorted(zip(input.stride(), input.shape, strict=True)):
        if size > 1 and stride < extent and input.numel():
            raise ValueError(
                f"{option_name} needs an input whose elements do not overlap, got shape "
                f"{list(input.shape)} with strides {list(input.stride())}"
            )
        extent += (size - 1) * stride


def check_overwritable(input: Tensor, target: Tensor) -> None:
    check_no_overlap(input, "inplace_backward")
    if target.is_floating_point() and _shares_storage(input, target):
        raise ValueError("inplace_backward needs an input that shares no memory with target")


def _are_nodes_free_of_hooks(first_node: Any, tensors: Sequence[Tensor]) -> bool:
    """Whether each node created since `first_node` is an ancestor of `tensors` and has no hooks."""
    sequence_numbers = range(get_sequence_number(first_node), get_next_sequence_number())
    visited: set[int] = set()
    pending: list[Any] = [x.grad_fn for x in tensors]
    while pending:
        node = pending.pop()
        number = -1 if node is None else get_sequence_number(node)
        if number in sequence_numbers and number not in visited:
            if has_saved_tensor_hooks(node):
                return False
            visited.add(number)
            pending += [parent for parent, _ in node.next_functions]
    return 0 < len(visited) == len(sequence_numbers)


def can_overwrite(input: Tensor, other_tensors: Sequence[Tensor | None]) -> bool:
    """Call this in the forward pass, before its autograd node is created."""
    # Reentrant checkpointing repeats the forward pass inside a backward pass, on detached inputs.
    if are_saved_tensor_hooks_active() or is_backward_running():
        return False
    others = [x for x in other_tensors if x is not None]
    if any(_shares_storage(input, x) for x in others):
        return False
    if input.is_leaf:
        # A graph that uses a leaf holds a reference to it.
        return get_reference_count(input) == 1
    producer = get_view_base(input).grad_fn
    return producer is not None and _are_nodes_free_of_hooks(producer, [input, *others])
