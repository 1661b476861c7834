"""Derives from the placements of a call's DTensors which part of each argument a rank needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from torchext._autograd import check_first_order
from torchext._records import Field, Role
from torchext._row_layout import RowLayout
from torchext._sharding.collectives import VocabShard, sum_gradients

# In torch 2.11, the backward pass of to_local drops second derivatives without an error.
_HAS_SECOND_DERIVATIVES = torch.__version__ >= "2.16.0.dev0"


def _wrap_dim(dim: int, tensor: Tensor) -> int:
    """Unlike `%`, indexing gives a constant for a compiler's symbolic `dim`, as `Shard` needs."""
    return list(range(max(tensor.dim(), 1)))[dim]


def _get_sharded_dims(name: str, tensor: DTensor) -> list[int | None]:
    """Return the dimension that each mesh dimension divides."""
    for placement in tensor.placements:
        if not (type(placement) is Shard or placement.is_replicate() or placement.is_partial()):
            raise ValueError(
                f"{name} must have Shard, Replicate or Partial placements, got "
                f"{tensor.placements}: redistribute it, and do not flatten a sharded dimension"
            )
    return [_wrap_dim(x.dim, tensor) if type(x) is Shard else None for x in tensor.placements]


class Sharding:
    """Each mesh dimension divides one dimension of the logits, or none.

    Args:
        fields: Those of the call's record. The first has the logits, or a fused head's input.
        values: The record's values by name.
        row_rank: The number of leading dimensions that may stay sharded. None is all.
        can_shard_classes: Otherwise a sharded class dimension is gathered.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        values: dict[str, Any],
        row_rank: int | None,
        can_shard_classes: bool,
    ) -> None:
        name, dim = fields[0].name, values.get("dim", -1)
        input, weight = values[name], values.get("linear_weight")
        if not isinstance(input, DTensor):
            # Under data parallelism it would have other rows on each rank.
            raise TypeError(
                f"{name} must be a DTensor if linear_weight is, got {type(input).__name__}: give "
                "it a placement with DTensor.from_local"
            )
        self.mesh, self._name = input.device_mesh, name
        self.class_dim = _wrap_dim(RowLayout(input, dim, name).dim, input)
        self._shape = list(input.shape)
        self._row_dims = [d for d in range(input.dim()) if d != self.class_dim][:row_rank]
        self.row_rank = len(self._row_dims)
        allowed = self._row_dims + [self.class_dim] * (can_shard_classes and weight is None)
        self._dims = [d if d in allowed else None for d in _get_sharded_dims(name, input)]
        if can_shard_classes and isinstance(weight, DTensor) and weight.dim() == 2 and self._shape:
            self._check_mesh("linear_weight", weight)
            self._shape[-1] = weight.shape[0]
            for mesh_dim, d in enumerate(_get_sharded_dims("linear_weight", weight)):
                if d == 0:  # Sharded rows are gathered instead.
                    self._dims[mesh_dim] = self.class_dim
        mesh_dims = list(enumerate(self._dims))
        self.row_mesh_dims = [m for m, d in mesh_dims if d in self._row_dims]
        self.class_mesh_dims = [m for m, d in mesh_dims if d == self.class_dim]

    def get_group_names(self, mesh_dims: list[int]) -> list[str]:
        return [self.mesh.get_group(m).group_name for m in mesh_dims]

    def get_row_shard_index(self) -> int:
        index = 0
        for m in self.row_mesh_dims:
            index = index * self.mesh.size(m) + self.mesh.get_local_rank(m)
        return index

    def make_vocab_shard(self) -> VocabShard:
        start = 0
        size = vocab_size = self._shape[self.class_dim]
        for m in self.class_mesh_dims:
            offset, size = self._split_range(size, m)
            start += offset
        return VocabShard(start, vocab_size, ",".join(self.get_group_names(self.class_mesh_dims)))

    def to_local(self, field: Field, tensor: Tensor, like: Tensor) -> Tensor:
        """Return this rank's part. A plain tensor counts as replicated."""
        name = field.get_public_name()
        dims = [None if d is None else self._match_dim(field, tensor, d) for d in self._dims]
        if not isinstance(tensor, DTensor):
            divided = [m for m, d in enumerate(self._dims) if d is not None]
            tensor = sum_gradients(tensor, self.get_group_names(divided), like)
            for m, d in enumerate(dims):
                if d is not None:
                    tensor = tensor.narrow(d, *self._split_range(tensor.shape[d], m))
            return tensor
        self._check_mesh(name, tensor)
        _get_sharded_dims(name, tensor)
        placements = _make_placements(dims)
        if list(tensor.placements) != placements:
            tensor = tensor.redistribute(placements=placements)
        # Each shard of the logits contributes to the gradient of a tensor that they all use.
        grad_placements = [
            Partial() if d is None and logit_dim is not None else placement
            for d, logit_dim, placement in zip(dims, self._dims, placements, strict=True)
        ]
        return tensor.to_local(grad_placements=grad_placements)

    def from_local(self, output: Tensor) -> DTensor:
        """`output` is a reduced loss, or else has the row dimensions and no sharded classes."""
        if output.requires_grad and not (_HAS_SECOND_DERIVATIVES or torch.compiler.is_compiling()):
            output.register_hook(lambda _: check_first_order("before torch 2.16, a DTensor call"))
        shape = list(output.shape)
        dims: list[int | None] = [None] * len(self._dims)
        for m, d in enumerate(self._dims):
            if shape and d is not None and d != self.class_dim:
                dims[m] = output_dim = self._shift_row_dim(d, output)
                shape[output_dim] = self._shape[d]
        strides = [1] * len(shape)
        for d in reversed(range(1, len(shape))):
            strides[d - 1] = strides[d] * max(shape[d], 1)
        return DTensor.from_local(
            output.contiguous(),
            self.mesh,
            _make_placements(dims),
            shape=torch.Size(shape),
            stride=tuple(strides),
        )

    def _check_mesh(self, name: str, tensor: DTensor) -> None:
        if tensor.device_mesh != self.mesh:
            raise ValueError(
                f"{name} must be on the mesh of {self._name}, {self.mesh}, got {tensor.device_mesh}"
            )

    def _split_range(self, size: int, mesh_dim: int) -> tuple[int, int]:
        """Return the start and the size of this rank's part, as `Shard` divides a dimension."""
        step = (size + self.mesh.size(mesh_dim) - 1) // self.mesh.size(mesh_dim)
        start = min(self.mesh.get_local_rank(mesh_dim) * step, size)
        return start, min(step, size - start)

    def _shift_row_dim(self, dim: int, tensor: Tensor) -> int:
        return dim - 1 if dim > self.class_dim and tensor.dim() < len(self._shape) else dim

    def _match_dim(self, field: Field, tensor: Tensor, logit_dim: int) -> int | None:
        """Return the dimension of `tensor` that is divided with the logits' `logit_dim`.

        The global shapes are checked here, since local shapes could match on some of the ranks.
        """
        role = field.role
        may_broadcast = role in (Role.PER_ROW, Role.BROADCAST)
        if role in (Role.REPLICATED, Role.KEY) or (may_broadcast and tensor.numel() == 1):
            return None
        min_rank = len(self._row_dims)
        if role is Role.CLASS_FIRST:
            if logit_dim != self.class_dim:
                return None
            dim, min_rank = 0, 1
        elif logit_dim == self.class_dim:
            if not (role is Role.LOGIT_SHAPED and tensor.is_floating_point()):
                return None
            dim, min_rank = logit_dim, len(self._shape)
        elif role is Role.BROADCAST:
            dim, min_rank = logit_dim - len(self._shape) + tensor.dim(), 0
            if dim < 0 or tensor.dim() == 1:  # A vector is along the classes.
                return None
        else:
            dim = self._shift_row_dim(logit_dim, tensor)
        if tensor.dim() >= min_rank:
            if tensor.shape[dim] == self._shape[logit_dim]:
                return dim
            if may_broadcast and tensor.shape[dim] == 1:
                return None
        kind = "classes" if logit_dim == self.class_dim else "rows"
        raise ValueError(
            f"{field.get_public_name()} must match the {self._shape[logit_dim]} {kind} along "
            f"dimension {logit_dim} of the logits, got shape {list(tensor.shape)}"
        )


def _make_placements(dims: list[int | None]) -> list[Placement]:
    return [Replicate() if d is None else Shard(d) for d in dims]
