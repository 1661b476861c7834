"""A placeholder for logits, which records what a model does between its head and its loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor


class UnsupportedOperationError(ValueError, AttributeError):
    """It is an `AttributeError` so that `hasattr` works on `DeferredLogits`."""


def _reject_operation(operation: str) -> NoReturn:
    raise UnsupportedOperationError(
        f"patch_causal_lm cannot fuse this model's loss, because the model applies {operation} to "
        "its logits; only a positive constant scale, a bias per class, one tanh softcap, a cast "
        "to float32, a range of classes, operations on whole rows and cross_entropy are supported"
    )


def _make_rejecting_method(operation: str) -> Callable[..., NoReturn]:
    return lambda *operands: _reject_operation(operation)


def _check_scale(scale: object) -> float:
    if not isinstance(scale, int | float) or not 0 < scale < math.inf:
        _reject_operation(f"the scale {'of a tensor' if isinstance(scale, Tensor) else scale}")
    return scale


def _split_index(index: Any, dim_count: int) -> tuple[tuple[Any, ...], slice]:
    """Return an index that keeps the last dimension whole, and the slice of that dimension."""
    indices = index if isinstance(index, tuple) else (index,)
    for x in indices:
        is_mask = isinstance(x, Tensor) and x.dtype == torch.bool
        if not (x is ... or isinstance(x, slice) or is_mask):
            _reject_operation("an index that is not a slice or a boolean mask")
    if indices and indices[-1] is ...:
        indices = indices[:-1]
    indexed_dim_count = sum(x.dim() if isinstance(x, Tensor) else 1 for x in indices)
    if indexed_dim_count < dim_count and not any(x is ... for x in indices):
        return indices, slice(None)
    if not isinstance(indices[-1], slice) or indices[-1].step not in (None, 1):
        _reject_operation("a mask or a step in the class dimension")
    return (*indices[:-1], slice(None)), indices[-1]


def get_execution_mode(device: torch.device) -> tuple[bool, torch.dtype | None]:
    """Return the grad mode and the autocast dtype, on which a linear layer's result depends."""
    is_autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.is_grad_enabled(), torch.get_autocast_dtype(device.type) if is_autocast else None


@dataclass(frozen=True, eq=False)
class DeferredLogits:
    """Represents `x = (head(hidden)[..., classes] + bias) * multiplier / divisor`.

    With a `softcap`, it represents `softcap * tanh(x)`. Operations on rows are applied to `hidden`
    and `dropout_masks`, and `F.cross_entropy` calls `compute_loss` with the keywords of
    `linear_cross_entropy`. Any other operation raises.
    """

    hidden: Tensor
    dropout_masks: tuple[Tensor, ...]  # Each has the shape of `hidden`.
    class_count: int
    compute_loss: Callable[..., Tensor]
    execution_mode: tuple[bool, torch.dtype | None]
    multiplier: float = 1.0
    divisor: float = 1.0  # It is separate so that `tanh(x / c) * c` has a scale of exactly 1.
    softcap: float | None = None
    first_class_index: int = 0
    bias: Tensor | None = None  # Its shape is `[class_count]`.

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.class_count))

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __mul__(self, scale: object) -> Self:
        if self.softcap is None:
            return replace(self, multiplier=self.multiplier * _check_scale(scale))
        return replace(self, softcap=self.softcap * _check_scale(scale))

    __rmul__ = __mul__

    def __truediv__(self, scale: object) -> Self:
        if self.softcap is None:
            return replace(self, divisor=self.divisor * _check_scale(scale))
        return replace(self, softcap=self.softcap / _check_scale(scale))

    def __add__(self, bias: object) -> Self:
        if not isinstance(bias, Tensor):
            _reject_operation(f"an addition of {type(bias).__name__}")
        is_per_class = bias.shape[-1:] == (self.class_count,) and bias.numel() == self.class_count
        if not is_per_class or bias.dim() > self.hidden.dim():
            _reject_operation(f"an addition of a tensor of shape {list(bias.shape)}")
        if self.softcap is not None:
            _reject_operation("an addition after tanh")
        unscaled_bias = bias.flatten().to(torch.promote_types(bias.dtype, torch.float32))
        unscaled_bias = unscaled_bias * (self.divisor / self.multiplier)
        return replace(self, bias=unscaled_bias if self.bias is None else self.bias + unscaled_bias)

    __radd__ = __add__

    def tanh(self) -> Self:
        if self.softcap is not None:
            _reject_operation("a second tanh")
        return replace(self, softcap=1.0)

    def __getitem__(self, index: Any) -> Self:
        row_index, classes = _split_index(index, self.hidden.dim())
        start, stop, _ = classes.indices(self.class_count)
        return replace(
            self._transform_rows(lambda x: x[row_index]),
            class_count=max(stop - start, 0),
            first_class_index=self.first_class_index + start,
            bias=None if self.bias is None else self.bias[classes],
        )

    def reshape(self, *shape: Any) -> Self:
        if shape[-1] != self.class_count:
            _reject_operation(f"the shape {shape}")
        return self._transform_rows(lambda x: x.reshape(*shape[:-1], x.shape[-1]))

    view = reshape

    def _transform_rows(self, transform: Callable[[Tensor], Tensor]) -> Self:
        masks = tuple(transform(x) for x in self.dropout_masks)
        return replace(self, hidden=transform(self.hidden), dropout_masks=masks)

    def contiguous(self) -> Self:
        return self

    def to(self, *args: object, **options: object) -> Self:
        """The fused loss computes in float32 on the head's device, whichever device is given."""
        for value in *args, *options.values():
            if isinstance(value, torch.dtype | Tensor) and value is not torch.float32:
                _reject_operation(f"to({'a tensor' if isinstance(value, Tensor) else value})")
        return self

    def cross_entropy(
        self,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        if self.hidden.dim() != 2 or target.dim() != 1:
            _reject_operation("cross_entropy with soft labels or a rank other than 2")
        if size_average is not None or reduce is not None:
            _reject_operation("cross_entropy with size_average or reduce")
        if get_execution_mode(self.device) != self.execution_mode:
            _reject_operation("cross_entropy in another autocast or grad mode than its head's")
        return self.compute_loss(
            self,
            target,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            logit_scale=self.multiplier * (self.softcap or 1.0) / self.divisor,
            softcap=self.softcap,
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tanh and not kwargs:
            return cls.tanh(*args)
        if function in (torch.add, Tensor.add) and not kwargs and len(args) == 2:
            logits, bias = args if isinstance(args[0], cls) else args[::-1]
            return cls.__add__(logits, bias)  # Under Dynamo, `+` would call this function again.
        if function is F.cross_entropy and not isinstance(args[1], cls):
            return cls.cross_entropy(*args, **kwargs or {})
        _reject_operation(function.__name__)

    def __getattr__(self, name: str) -> NoReturn:
        _reject_operation(name)

    # Python looks operators up on the class, without `__getattr__`.
    __sub__ = __rsub__ = _make_rejecting_method("a subtraction")
    __iadd__ = _make_rejecting_method("an in-place addition")  # It would have to update each view.
    __setitem__ = _make_rejecting_method("an indexed assignment")

    def float(self) -> Self:  # It is last because it shadows the built-in in annotations.
        return self
