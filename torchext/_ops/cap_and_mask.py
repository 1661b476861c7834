"""The logits after a sampler's `softcap` and `bitmask`, for `softmax` and `log_prob` to read."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._autograd import Gradients, call_below_autograd, register_differentiable
from torchext._decompositions import apply_softcap, make_class_indices, multiply_or_zero
from torchext._library import define_op
from torchext._row_layout import RowLayout
from torchext._validation import get_compute_dtype

_CLASSES_PER_WORD = 32


class CapAndMaskOptions(NamedTuple):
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


def _infer_output(logits: Tensor, bitmask: Tensor | None, options: CapAndMaskOptions) -> Tensor:
    check_bitmask(RowLayout(logits, -1, "logits"), bitmask)
    return torch.empty_like(logits, dtype=get_compute_dtype(logits) if options.softcap else None)


_CAP_AND_MASK = define_op(
    "cap_and_mask(Tensor logits, Tensor? bitmask, ...) -> Tensor", CapAndMaskOptions, _infer_output
)


def _decompose_cap_and_mask(
    logits: Tensor, bitmask: Tensor | None, options: CapAndMaskOptions
) -> Tensor:
    layout = RowLayout(logits, -1, "logits")
    check_bitmask(layout, bitmask)
    x = logits.to(get_compute_dtype(logits)) if options.softcap else logits
    if bitmask is not None:
        classes = make_class_indices(layout)
        word_indices = (classes // _CLASSES_PER_WORD).clamp_max(bitmask.shape[-1])
        words = torch.nn.functional.pad(bitmask, (0, 1))  # The classes past its end are masked.
        bits = words[..., word_indices] >> classes % _CLASSES_PER_WORD
        x = torch.where(bits & 1 == 0, -inf, x)
    return apply_softcap(x, options.softcap)


class CapAndMaskFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bitmask: Tensor | None, options: CapAndMaskOptions
    ) -> Tensor:
        output = call_below_autograd(_CAP_AND_MASK, (logits, bitmask, *options))
        ctx.save_for_backward(output)
        ctx.softcap = options.softcap
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        (output,) = ctx.saved_tensors
        grad_logits = torch.where(output == -inf, 0, grad_output)
        if ctx.softcap:
            tanh = (output / ctx.softcap).clamp(-1, 1)
            grad_logits = multiply_or_zero(grad_logits, 1 - tanh * tanh)
        return grad_logits, None, None


_dispatch_cap_and_mask = register_differentiable(
    _CAP_AND_MASK, CapAndMaskOptions, CapAndMaskFunction, _decompose_cap_and_mask
)


def cap_and_mask(logits: Tensor, bitmask: Tensor | None, softcap: float) -> Tensor:
    """With `softcap`, the result has the compute dtype."""
    if bitmask is None and not softcap:
        return logits
    return _dispatch_cap_and_mask((logits, bitmask), CapAndMaskOptions(softcap))
