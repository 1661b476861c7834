"""`torch.distributions.Categorical` on the fused kernels."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution, register_kl
from torch.distributions.utils import lazy_property, probs_to_logits

from torchext._ops.cross_entropy_from_probs import cross_entropy_from_probs
from torchext._ops.divergence import softmax_kl_div
from torchext._ops.log_prob import entropy, log_prob
from torchext._ops.multinomial import multinomial
from torchext._ops.sample import sample
from torchext._ops.softmax import log_softmax, softmax
from torchext._torch_compat import assert_on_device, is_transform_active
from torchext._validation import (
    PerRow,
    check_tensor,
    get_compute_dtype,
    get_probability_dtype,
    split_temperature,
)

__all__ = ["Categorical"]

# With the default of -100, `log_prob` would return 0 for a value outside the support.
_UNUSED_IGNORE_INDEX = -(2**63)
# With fewer classes for each index, gathering from `log_softmax` is faster than `log_prob`.
_MIN_CLASSES_PER_INDEX = 48


def _parse_parameter(name: str, value: Tensor) -> Tensor:
    check_tensor(name, value)
    if value.dim() < 1:
        raise ValueError(f"`{name}` must be at least one-dimensional, got shape []")
    if value.is_floating_point() or value.is_complex():
        return value
    return value.to(torch.get_default_dtype())


def _capture_tensor(tensor: Tensor) -> Tensor:
    """Return the tensor to keep, so that later calls see the state at construction."""
    if isinstance(tensor, torch.nn.Parameter):  # An optimizer updates it in place.
        return tensor.clone()
    return tensor if torch.is_grad_enabled() else tensor.detach()


def _convert_to_logits(probs: Tensor) -> Tensor:
    """Return `probs.log()`, with a gradient of 0 instead of NaN at a probability of 0."""
    is_zero = probs == 0
    nonzero_probs = probs.to(get_compute_dtype(probs)).masked_fill(is_zero, 1)
    return nonzero_probs.log().masked_fill(is_zero, -math.inf)


def _gather_classes(source: Tensor, index: Tensor) -> Tensor:
    """Return `source[..., index]` for each row, where `index` and the row shape broadcast."""
    row_shape = source.shape[:-1]
    if index.shape == row_shape:
        return source.gather(-1, index.unsqueeze(-1)).squeeze(-1)
    if _has_sample_dims(index, row_shape):
        return _move_samples_first(source.gather(-1, _move_samples_last(index, row_shape)), index)
    source, index = torch.broadcast_tensors(source, index.unsqueeze(-1))
    return source.gather(-1, index[..., :1]).squeeze(-1)


def _has_sample_dims(index: Tensor, row_shape: torch.Size) -> bool:
    """Whether `index` has one or more dimensions, followed by exactly `row_shape`."""
    sample_rank = index.dim() - len(row_shape)
    return sample_rank > 0 and index.shape[sample_rank:] == row_shape


def _move_samples_last(index: Tensor, row_shape: torch.Size) -> Tensor:
    return index.flatten(0, index.dim() - len(row_shape) - 1).movedim(0, -1)


def _move_samples_first(result: Tensor, index: Tensor) -> Tensor:
    result = result.movedim(-1, 0)
    return result if result.dim() == index.dim() else result.reshape(index.shape)


class Categorical(torch.distributions.Categorical):
    """A drop-in for `torch.distributions.Categorical`, with a temperature and a mask.

    `sample`, `log_prob` and `entropy` read the logits as given, and the normalised `logits` and
    `probs` attributes are computed on first use. Only a `Parameter` is copied, so do not modify
    other logits in place while the distribution is in use.

    Args:
        probs: Non-negative weights of any sum, with classes along the last dimension.
        logits: Unnormalised log-probabilities, in place of `probs`.
        validate_args: Whether to check the parameters and each `value`, which waits for the device
            in eager mode. None is PyTorch's default.
        temperature: Divides the logits, or the logarithm of `probs`. It is a scalar, or a
            differentiable tensor with one value or one for each row.
        mask: Zero masks a class, as for `softmax`. A fully masked row has log-probabilities of
            `-inf`, entropy 0 and gradient 0, and cannot be sampled.

    >>> mask = torch.tensor([[True, False, True], [False, True, False]])
    >>> policy = torchext.distributions.Categorical(logits=torch.zeros(2, 3), mask=mask)
    >>> policy.sample((5,)).shape
    torch.Size([5, 2])
    >>> policy.log_prob(torch.tensor([2, 0]))
    tensor([-0.6931,    -inf])
    """

    # The kernels read `_param`. "logits" are as given, and `_temperature` divides them. "probs" and
    # "log_probs" are normalised, and the latter include the temperature and the mask.
    _param_kind: Literal["probs", "logits", "log_probs"]
    _param: Tensor
    _temperature: PerRow = 1.0
    _has_mask = False

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
        *,
        temperature: PerRow = 1.0,
        mask: Tensor | None = None,
    ) -> None:
        if probs is None and logits is not None:
            param = _parse_parameter("logits", logits)
        elif logits is None and probs is not None:
            param = _parse_parameter("probs", probs)
        else:
            raise ValueError("exactly one of `probs` and `logits` must be specified, but not both")
        if hasattr(self, "_param"):  # A subclass may call this again to change the parameters.
            for name in "logits", "probs", "_temperature", "_has_mask":
                vars(self).pop(name, None)
        temperature, temperature_tensor = split_temperature(temperature, param)
        if temperature_tensor is not None:
            temperature = _capture_tensor(temperature_tensor)
        self._dtype = get_probability_dtype(param) or param.dtype
        if probs is None:
            self._set_logits(param, temperature, mask)
        elif mask is None and temperature_tensor is None and temperature == 1:
            self.probs = param / param.sum(-1, keepdim=True)
            self._param_kind, self._param = "probs", self.probs
        else:
            self._set_logits(_convert_to_logits(param), temperature, mask)
        shape = param.shape
        self._num_events = shape[-1]
        should_validate = self._validate_args if validate_args is None else validate_args
        Distribution.__init__(self, shape[:-1], validate_args=False)
        self._validate_args = should_validate
        if should_validate and param.numel() > 0:
            self._validate_param()

    def _set_logits(self, logits: Tensor, temperature: PerRow, mask: Tensor | None) -> None:
        if mask is None:
            self._param_kind, self._param = "logits", _capture_tensor(logits)
            self._temperature = temperature
            return
        # The other kernels take no mask, and this pass is faster than `masked_fill`.
        dtype = get_compute_dtype(logits)
        self._param = log_softmax(logits, -1, dtype, temperature=temperature, mask=mask)
        self._param_kind, self._has_mask = "log_probs", True

    def _compute_log_probs(self) -> Tensor:
        """Return all log-probabilities, before they are rounded to a 16-bit dtype."""
        if self._param_kind == "log_probs":
            return self._param
        dtype = get_compute_dtype(self._param)
        return log_softmax(self._param, -1, dtype, temperature=self._temperature)

    def _cast_result(self, result: Tensor) -> Tensor:
        return result if result.dtype == self._dtype else result.to(self._dtype)

    def _compute_checksum(self) -> Tensor:
        """Return a value for each row, which is finite if and only if that row is valid."""
        param, temperature = self._param.detach(), self._temperature
        if self._param_kind == "probs":
            return param.amin(-1).sqrt() / param.amax(-1)
        if self._param_kind == "log_probs":
            return param.amax(-1).exp()  # A fully masked row is valid.
        if isinstance(temperature, Tensor):  # The kernel checks the temperature too.
            return entropy(param, temperature=temperature.detach())
        return param.amax(-1)

    def _validate_param(self) -> None:
        """Run PyTorch's elementwise check only if a reduction cannot show that it would pass."""
        if is_compiling():
            message = "each row of `probs` or `logits` must define a distribution"
            assert_on_device(self._compute_checksum().isfinite().all(), message)
        elif is_transform_active() or not math.isfinite(self._compute_checksum().sum().item()):
            self._materialize_param()
            Distribution.__init__(self, self._batch_shape, validate_args=True)

    def _materialize_param(self) -> Tensor:
        """PyTorch validates and prints only the attributes that have been computed."""
        return self.probs if self._param_kind == "probs" else self.logits

    def _validate_sample(self, value: Tensor) -> None:
        if isinstance(value, Tensor):
            if is_compiling():
                is_valid = self.support.check(value).all()
                assert_on_device(is_valid, "`value` must be within the support")
                return
            is_plain = value.dtype == torch.int64 and not is_transform_active()
            has_batch_shape = value.shape == self._batch_shape or _has_sample_dims(
                value, self._batch_shape
            )
            if is_plain and has_batch_shape and value.numel() > 0:
                lowest, highest = value.aminmax()
                if lowest.item() >= 0 and highest.item() < self._num_events:
                    return
        super()._validate_sample(value)

    @lazy_property
    def logits(self) -> Tensor:
        if self._param_kind == "probs":
            return probs_to_logits(self._param)
        if self._param_kind == "log_probs":
            return self._cast_result(self._param)
        return log_softmax(self._param, -1, self._dtype, temperature=self._temperature)

    @lazy_property
    def probs(self) -> Tensor:
        if self._param_kind == "log_probs":
            return self._cast_result(self._param.exp())
        return softmax(self._param, -1, self._dtype, temperature=self._temperature)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> Self:
        if _instance is None and type(self) is Categorical:
            _instance = object.__new__(Categorical)  # torch 2.11 cannot compile `self.__new__`.
        new: Self = self._get_checked_instance(Categorical, _instance)
        batch_shape = torch.Size(batch_shape)
        param_shape = (*batch_shape, self._num_events)
        if self._param_kind == "probs":
            new.probs = self._param.expand(param_shape)
            new._param_kind, new._param = "probs", new.probs
        else:
            # Normalising first keeps `log_prob` from repeating that for each copy of a row.
            with torch.enable_grad():
                new._param = self._compute_log_probs().expand(param_shape)
            new._param_kind, new._has_mask = "log_probs", self._has_mask
        new._dtype, new._num_events = self._dtype, self._num_events
        Distribution.__init__(new, batch_shape, validate_args=False)
        new._validate_args = self._validate_args
        return new

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Return int64 classes of shape `[*sample_shape, *batch_shape]`."""
        sample_shape = tuple(sample_shape)
        if self._param_kind == "probs":
            samples = multinomial(self._param, sample_shape, True)
        else:
            samples = sample(self._param, sample_shape, temperature=self._temperature)
        batch_rank = len(self._batch_shape)
        if not sample_shape or not batch_rank:
            return samples
        return samples.permute(*range(batch_rank, samples.dim()), *range(batch_rank))

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-probability of each class in `value`, which broadcasts with the batch."""
        if self._validate_args:
            self._validate_sample(value)
        check_tensor("value", value)
        index = value if value.dtype == torch.int64 else value.long()
        if self._param_kind == "probs":
            return probs_to_logits(_gather_classes(self._param, index))
        if self._param_kind == "logits":
            if index.shape == self._batch_shape:
                return self._compute_indexed_log_probs(index)
            is_sparse = index.numel() * _MIN_CLASSES_PER_INDEX <= self._param.numel()
            if is_sparse and _has_sample_dims(index, self._batch_shape):
                row_indices = _move_samples_last(index, self._batch_shape)
                return _move_samples_first(self._compute_indexed_log_probs(row_indices), index)
        return self._cast_result(_gather_classes(self._compute_log_probs(), index))

    def _compute_indexed_log_probs(self, index: Tensor) -> Tensor:
        result = log_prob(
            self._param, index, temperature=self._temperature, ignore_index=_UNUSED_IGNORE_INDEX
        )
        return self._cast_result(result)

    def entropy(self) -> Tensor:
        """Return each row's entropy in nats, in the batch shape."""
        param = self._param
        if self._param_kind == "probs":
            eps = torch.finfo(param.dtype).eps  # `probs_to_logits` clamps to this.
            result = cross_entropy_from_probs(param, param, reduction="none", dim=-1, eps=eps)
        else:
            row_mask = param.detach().amax(-1) != -math.inf if self._has_mask else None
            result = entropy(param, temperature=self._temperature, row_mask=row_mask)
        return self._cast_result(result)

    def _compute_fused_kl(self, other: Self) -> Tensor | None:
        """Return `KL(self || other)`, or None unless one kernel can read both logits as given."""
        temperature = self._temperature
        if (
            not self._param_kind == other._param_kind == "logits"
            or self._param.shape != other._param.shape
            or isinstance(temperature, Tensor)
            or isinstance(other._temperature, Tensor)
            or temperature != other._temperature
        ):
            return None
        result = softmax_kl_div(
            other._param, self._param, dim=-1, temperature=temperature, reduction="none"
        )
        return result.to(torch.promote_types(self._dtype, other._dtype))

    def __repr__(self) -> str:
        self._materialize_param()
        return super().__repr__()


@register_kl(Categorical, Categorical)
@register_kl(Categorical, torch.distributions.Categorical)
@register_kl(torch.distributions.Categorical, Categorical)
def _compute_kl_divergence(p: Any, q: Any) -> Tensor:
    """PyTorch's rule gives the same values, but NaN gradients if a class is masked."""
    if isinstance(p, Categorical) and isinstance(q, Categorical):
        result = p._compute_fused_kl(q)  # noqa: SLF001
        if result is not None:
            return result
    is_p_zero, is_q_zero = p.probs == 0, q.probs == 0
    log_ratio = (p.logits - q.logits).masked_fill(is_p_zero | is_q_zero, 0)
    return (p.probs * log_ratio).masked_fill(is_q_zero & ~is_p_zero, math.inf).sum(-1)
