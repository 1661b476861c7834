"""The logits after a sampler's `softcap` and `bitmask`, for `softmax` and `log_prob` to read."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import Gradients, arrange_gradients
from torchext._decompositions import apply_softcap, make_class_indices, multiply_or_zero
from torchext._operator import Operator
from torchext._records import Broadcast, LogitShaped
from torchext._row_layout import RowLayout
from torchext._torch_compat import get_fast_apply
from torchext._validation import get_compute_dtype

_CLASSES_PER_WORD = 32


class _CapAndMaskArguments(NamedTuple):
    logits: LogitShaped
    bitmask: Broadcast | None
    softcap: float


def check_bitmask(layout: RowLayout, bitmask: Tensor | None) -> None:
    if bitmask is None:
        return
    layout.check_device("bitmask", bitmask)
    if bitmask.dtype != torch.int32:
        raise ValueError(f"bitmask must be int32, got {bitmask.dtype}")
    word_count = (layout.class_count + _CLASSES_PER_WORD - 1) // _CLASSES_PER_WORD
    shape = (*layout.row_shape, word_count)
    if (
        bitmask.dim() not in (1, len(shape))
        or not min(1, word_count) <= bitmask.shape[-1] <= word_count
        or any(x != y and x != 1 for x, y in zip(bitmask.shape[:-1], shape, strict=False))
    ):
        raise ValueError(
            f"bitmask must have 1 to {word_count} words for {layout.class_count} classes, as a "
            f"vector or with rows that broadcast to {layout.row_shape} and have its rank, got "
            f"shape {list(bitmask.shape)}"
        )


def _infer_output(arguments: _CapAndMaskArguments) -> Tensor:
    logits, bitmask, softcap = arguments
    check_bitmask(RowLayout(logits, -1, "logits"), bitmask)
    return torch.empty_like(logits, dtype=get_compute_dtype(logits) if softcap else None)


_CAP_AND_MASK = Operator("cap_and_mask", _CapAndMaskArguments, Tensor, _infer_output)


def _decompose_cap_and_mask(arguments: _CapAndMaskArguments) -> Tensor:
    logits, bitmask, softcap = arguments
    layout = RowLayout(logits, -1, "logits")
    check_bitmask(layout, bitmask)
    x = logits.to(get_compute_dtype(logits)) if softcap else logits
    if bitmask is not None:
        classes = make_class_indices(layout)
        word_indices = (classes // _CLASSES_PER_WORD).clamp_max(bitmask.shape[-1])
        words = torch.nn.functional.pad(bitmask, (0, 1))  # The classes past its end are masked.
        bits = words[..., word_indices] >> classes % _CLASSES_PER_WORD
        x = torch.where(bits & 1 == 0, -inf, x)
    return apply_softcap(x, softcap)


class CapAndMaskFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bitmask: Tensor | None, softcap: float) -> Tensor:
        output = _CAP_AND_MASK.call_flat_kernel((logits, bitmask, softcap))
        ctx.save_for_backward(output)
        ctx.layout, ctx.softcap = _CAP_AND_MASK.layout, softcap
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        (output,) = ctx.saved_tensors
        grad_logits = torch.where(output == -inf, 0, grad_output)
        if ctx.softcap:
            tanh = (output / ctx.softcap).clamp(-1, 1)
            grad_logits = multiply_or_zero(grad_logits, 1 - tanh * tanh)
        return arrange_gradients(ctx, {"logits": grad_logits})


_CAP_AND_MASK.register_gradient(get_fast_apply(CapAndMaskFunction), _decompose_cap_and_mask)


def cap_and_mask(logits: Tensor, bitmask: Tensor | None, softcap: float) -> Tensor:
    """With `softcap`, the result has the compute dtype."""
    if bitmask is None and not softcap:
        return logits
    return _CAP_AND_MASK(_CapAndMaskArguments(logits, bitmask, softcap))
