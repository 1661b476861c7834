"""Decides whether a backward pass may overwrite its input with the gradient.

Autograd notices an overwritten tensor by its version counter and raises. It skips that check for
tensors that went through saved-tensor hooks, on which checkpointing and offloading are built. So
every earlier node that may have saved the input must be known to have no hooks. Nodes that are
created after the loss cannot be listed, so `OverwriteGuard` detects them by their effects.
"""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn import Parameter

from torchext._torch_compat import (
    are_saved_tensor_hooks_active,
    get_backward_pass_id,
    get_next_sequence_number,
    get_reference_count,
    get_sequence_number,
    get_storage_reference_count,
    get_version,
    get_view_base,
    has_saved_tensor_hooks,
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
    if are_saved_tensor_hooks_active() or get_backward_pass_id() >= 0:
        return False
    if isinstance(input, Parameter) or input.is_neg():
        return False
    tensors = [x for x in other_tensors if x is not None]
    if any(_shares_storage(input, x) for x in tensors):
        return False
    if input.is_leaf:
        # A graph that uses a leaf holds a reference to it.
        return get_reference_count(input) == 1
    producer = get_view_base(input).grad_fn
    return producer is not None and _are_nodes_free_of_hooks(producer, [input, *tensors])


class OverwriteGuard:
    """Create it in the loss's forward pass, on an input that `can_overwrite` accepted."""

    def __init__(self, input: Tensor) -> None:
        self._storage_reference_count = get_storage_reference_count(input)
        self._next_sequence_number = get_next_sequence_number()

    def can_overwrite(self, input: Tensor) -> bool:
        """Call this in the backward pass. A new alias of the input may be a saved tensor."""
        if get_storage_reference_count(input) > self._storage_reference_count:
            return False
        # A hook would stay on a leaf, so any later node counts. Only a CPU's backward pass runs on
        # the thread that numbered the nodes.
        return not (input.is_leaf and input.is_cpu) or (
            get_next_sequence_number() == self._next_sequence_number
        )

    @staticmethod
    def mark_overwritten(input: Tensor) -> None:
        """Make a later backward pass raise if it reaches the input, which it may have read."""
        increment_version(input)
        if input.is_leaf:
            return
        base = get_view_base(input)
        reference, version, pass_id = weakref.ref(base), get_version(base), get_backward_pass_id()

        def check_gradient(_: Tensor) -> None:
            tensor = reference()
            is_unchanged = tensor is not None and get_version(tensor) == version
            if is_unchanged and get_backward_pass_id() != pass_id:
                raise RuntimeError(
                    "inplace_backward=True has overwritten these logits in an earlier backward "
                    "pass: backpropagate all their uses in one pass, or set inplace_backward=False"
                )

        base.register_hook(check_gradient)
