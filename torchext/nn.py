"""Modules. Each subclasses PyTorch's of the same name, if any, and loads its state dict."""

import math
from collections.abc import Callable
from typing import Any, Self, override

import torch
from torch import Tensor

from torchext._linear.arguments import parse_chunk_size, parse_head
from torchext._ops.cross_entropy import cross_entropy
from torchext._ops.divergence import softmax_kl_div
from torchext._ops.linear_cross_entropy import linear_cross_entropy
from torchext._ops.softmax import log_softmax, softmax, softmin
from torchext._validation import (
    PerRow,
    PerRowInt,
    Reduction,
    check_tensor,
    parse_non_negative,
    parse_reduction,
    parse_softcap,
    parse_unit_interval,
    split_temperature,
    to_bool,
    to_float,
    to_int,
)

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "LogSoftmax",
    "Softmax",
    "SoftmaxKLDivLoss",
    "Softmin",
]


def _check_dim(dim: int | None) -> int | None:
    return None if dim is None else to_int("dim", dim)


def _check_loss_options(
    reduction: str, label_smoothing: float, softcap: float | None, z_loss: float
) -> None:
    parse_reduction(reduction)
    parse_unit_interval("label_smoothing", label_smoothing)
    parse_softcap(softcap)
    parse_non_negative("z_loss", z_loss)


def _check_temperature(value: PerRow) -> PerRow:
    if not isinstance(value, Tensor):
        split_temperature(value, torch.empty(0))
        return to_float("temperature", value)
    if value.is_complex():
        raise ValueError(f"temperature must be real, got {value.dtype}")
    if not value.is_meta and not ((value > 0) & value.isfinite()).all():
        raise ValueError(f"temperature must be finite and above 0, got {value}")
    return value


class _TemperatureModule(torch.nn.Module):
    """A temperature, stored in one of three attributes.

    - `log_temperature`, with `learn_temperature=True`. The logarithm keeps it positive.
    - `temperature`, if it is a `Parameter`.
    - `_fixed_temperature` otherwise, which is not part of the state dict.
    """

    log_temperature: torch.nn.Parameter
    _fixed_temperature: PerRow
    # What the constructor or setter last stored, to restore it after the meta device. NaN if that
    # was a meta tensor itself, so that a call raises instead of reading uninitialized memory.
    _initial_value: Tensor = torch.tensor(math.nan, device="cpu")

    def _set_up_temperature(self, temperature: PerRow, learn: bool) -> None:
        self.learn_temperature = to_bool("learn_temperature", learn)
        if self.learn_temperature:
            self.log_temperature = torch.nn.Parameter(
                torch.zeros(temperature.shape, device=temperature.device)
                if isinstance(temperature, Tensor)
                else torch.zeros(())
            )
        self.temperature = temperature

    @property
    def temperature(self) -> PerRow:
        if self.learn_temperature:
            return self.log_temperature.exp()
        parameter = self._parameters.get("temperature")
        return self._fixed_temperature if parameter is None else parameter

    @temperature.setter
    def temperature(self, value: PerRow) -> None:
        value = _check_temperature(value)
        if self.learn_temperature:
            value = self._set_log_temperature(value)
        else:
            self._replace_temperature(value)
        if isinstance(value, Tensor) and not value.is_meta:
            self._initial_value = value.detach().clone()

    @torch.no_grad()
    def _set_log_temperature(self, temperature: PerRow) -> Tensor:
        device = temperature.device if isinstance(temperature, Tensor) else "cpu"
        value = torch.as_tensor(temperature, dtype=torch.float64, device=device).log()
        shape = self.log_temperature.shape
        try:
            expanded = value.expand(shape)
        except RuntimeError:
            raise ValueError(
                f"temperature must broadcast to the shape {list(shape)} of log_temperature, got "
                f"shape {list(value.shape)}"
            ) from None
        self.log_temperature.copy_(expanded)
        return value

    def _replace_temperature(self, value: PerRow) -> None:
        self._parameters.pop("temperature", None)
        if hasattr(self, "_fixed_temperature"):
            del self._fixed_temperature
        if isinstance(value, torch.nn.Parameter):
            self.register_parameter("temperature", value)
        elif isinstance(value, Tensor):
            # A buffer moves with the module.
            self.register_buffer("_fixed_temperature", value, persistent=False)
        else:
            self._fixed_temperature = value

    def _get_stored_temperature(self) -> PerRow:
        return self.log_temperature if self.learn_temperature else self.temperature

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "temperature":  # Module would register a Parameter instead of using the setter.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Preserve the temperature through `to_empty`, since a state dict may not restore it."""
        stored = self._get_stored_temperature()

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if tensor is stored and result is not tensor:
                result.detach().copy_(self._initial_value if tensor.is_meta else tensor.detach())
            return result

        return super()._apply(convert, recurse)

    @override
    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *load_state: Any
    ) -> None:
        """Default to the current temperature, since PyTorch's modules save none."""
        value = stored = self._get_stored_temperature()
        if isinstance(stored, Tensor) and stored.is_meta:
            value = self._initial_value.to(stored.dtype).expand(stored.shape).clone()
        if isinstance(value, Tensor) and not value.isnan().any():
            for name in self._parameters.keys() & {"log_temperature", "temperature"}:
                state_dict.setdefault(prefix + name, value)
            if "_fixed_temperature" in self._buffers and metadata.get("assign_to_params_buffers"):
                self._fixed_temperature = value
        super()._load_from_state_dict(state_dict, prefix, metadata, *load_state)

    def extra_repr(self) -> str:
        description = (
            "learn_temperature=True"
            if self.learn_temperature
            else f"temperature={self.temperature}"
        )
        return ", ".join(filter(None, [super().extra_repr(), description]))


class _SoftmaxModule(_TemperatureModule):
    dim: int | None
    softcap: float | None = None
    _function: Callable[..., Tensor]

    def __init__(
        self,
        dim: int | None = None,
        *,
        temperature: PerRow = 1.0,
        learn_temperature: bool = False,
        softcap: float | None = None,
    ) -> None:
        super().__init__(_check_dim(dim))
        self.softcap = parse_softcap(softcap) or None
        self._set_up_temperature(temperature, learn_temperature)

    def forward(
        self,
        input: Tensor,
        mask: Tensor | None = None,
        lengths: PerRowInt | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        return self._function(
            input,
            self.dim,
            temperature=self.temperature,
            mask=mask,
            lengths=lengths,
            softcap=self.softcap,
            bias=bias,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", softcap={self.softcap}" if self.softcap else "")


class Softmax(_SoftmaxModule, torch.nn.Softmax):
    """`torchext.softmax` as a module.

    >>> torchext.nn.Softmax(dim=-1, temperature=0.5)(torch.tensor([1.0, 2.0]))
    tensor([0.1192, 0.8808])
    """

    _function = staticmethod(softmax)


class LogSoftmax(_SoftmaxModule, torch.nn.LogSoftmax):
    """`torchext.log_softmax` as a module.

    >>> torchext.nn.LogSoftmax()(torch.zeros(1, 3), lengths=2)
    tensor([[-0.6931, -0.6931,    -inf]])
    """

    _function = staticmethod(log_softmax)


class Softmin(_SoftmaxModule, torch.nn.Softmin):
    """`torchext.softmin` as a module.

    >>> torchext.nn.Softmin()(torch.tensor([0.0, 1.0]))
    tensor([0.7311, 0.2689])
    """

    _function = staticmethod(softmin)


class CrossEntropyLoss(_TemperatureModule, torch.nn.CrossEntropyLoss):
    """`torchext.cross_entropy` as a module.

    >>> criterion = torchext.nn.CrossEntropyLoss(learn_temperature=True)
    >>> criterion(torch.tensor([[2.0, 0.0]]), torch.tensor([1])).backward()
    >>> criterion.log_temperature.grad
    tensor(-1.7616)
    """

    reduction: Reduction

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        dim: int | None = None,
        temperature: PerRow = 1.0,
        learn_temperature: bool = False,
        softcap: float | None = None,
        z_loss: float = 0.0,
        inplace_backward: bool = False,
    ) -> None:
        _check_loss_options(reduction, label_smoothing, softcap, z_loss)
        if weight is not None:
            check_tensor("weight", weight)
        super().__init__(
            weight,
            ignore_index=to_int("ignore_index", ignore_index),
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
        self.dim = _check_dim(dim)
        self.softcap = softcap
        self.z_loss = z_loss
        self.inplace_backward = to_bool("inplace_backward", inplace_backward)
        self._set_up_temperature(temperature, learn_temperature)

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        row_mask: PerRowInt | None = None,
        row_weight: PerRow | None = None,
    ) -> Tensor:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            dim=self.dim,
            temperature=self.temperature,
            softcap=self.softcap,
            z_loss=self.z_loss,
            row_mask=row_mask,
            row_weight=row_weight,
            inplace_backward=self.inplace_backward,
        )


# torch 2.11 has no such module.
_LinearLossBase: Any = getattr(torch.nn, "LinearCrossEntropyLoss", torch.nn.Module)


class LinearCrossEntropyLoss(_TemperatureModule, _LinearLossBase):  # type: ignore[misc]
    """`torchext.linear_cross_entropy` as a module, whose layer is `linear`.

    >>> head = torchext.nn.LinearCrossEntropyLoss(8, 100)
    >>> round(head(torch.zeros(2, 3, 8), torch.randint(100, (2, 3))).item(), 4)
    4.6052
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        temperature: PerRow = 1.0,
        learn_temperature: bool = False,
        softcap: float | None = None,
        z_loss: float = 0.0,
        logit_scale: float = 1.0,
        logit_dtype: torch.dtype | None = None,
        skip_ignored_rows: bool | None = None,
        chunk_size: int | None = None,
        options: Any = None,
    ) -> None:
        if tuple(out_features):
            raise ValueError(f"out_features must be (), got {out_features}")
        if ignore_index is not None:
            to_int("ignore_index", ignore_index)
        _check_loss_options(reduction, label_smoothing, softcap, z_loss)
        torch.nn.Module.__init__(self)
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        parse_head(
            self.linear.weight, self.linear.weight, self.linear.bias, logit_dtype, logit_scale
        )
        parse_chunk_size(chunk_size)
        to_bool("skip_ignored_rows", skip_ignored_rows)
        if weight is not None:
            check_tensor("weight", weight)
            if weight.shape != (num_classes,):
                raise ValueError(
                    f"weight must have one entry for each of {num_classes} classes, got shape "
                    f"{list(weight.shape)}"
                )
        self.register_buffer("weight", weight)
        self.num_classes, self.out_features = num_classes, ()
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.softcap, self.z_loss = label_smoothing, softcap, z_loss
        self.logit_scale, self.logit_dtype = logit_scale, logit_dtype
        self.skip_ignored_rows = skip_ignored_rows
        self.chunk_size, self.options = chunk_size, options
        self._set_up_temperature(temperature, learn_temperature)

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        row_mask: PerRowInt | None = None,
        row_weight: PerRow | None = None,
        return_statistics: bool = False,
    ) -> Any:
        return linear_cross_entropy(  # type: ignore[call-overload, misc]
            input,
            self.linear.weight,
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            temperature=self.temperature,
            softcap=self.softcap,
            z_loss=self.z_loss,
            row_mask=row_mask,
            row_weight=row_weight,
            logit_scale=self.logit_scale,
            logit_dtype=self.logit_dtype,
            skip_ignored_rows=self.skip_ignored_rows,
            return_statistics=return_statistics,
            chunk_size=self.chunk_size,
            options=self.options,
        )


class SoftmaxKLDivLoss(_TemperatureModule):
    """`torchext.softmax_kl_div` as a module.

    >>> torchext.nn.SoftmaxKLDivLoss(temperature=2.0)(torch.zeros(1, 2), torch.tensor([[4.0, 0.0]]))
    tensor(0.3278)
    """

    def __init__(
        self,
        *,
        dim: int | None = None,
        temperature: PerRow = 1.0,
        learn_temperature: bool = False,
        reduction: Reduction = "mean",
    ) -> None:
        parse_reduction(reduction)
        super().__init__()
        self.dim = _check_dim(dim)
        self.reduction = reduction
        self._set_up_temperature(temperature, learn_temperature)

    def forward(
        self, input_logits: Tensor, target_logits: Tensor, row_mask: PerRowInt | None = None
    ) -> Tensor:
        return softmax_kl_div(
            input_logits,
            target_logits,
            dim=self.dim,
            temperature=self.temperature,
            row_mask=row_mask,
            reduction=self.reduction,
        )
