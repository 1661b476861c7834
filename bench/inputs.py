"""Logits with given values and strides."""

import functools
import math

import torch
from torch import Tensor

VALUES = ["normal", "peaked", "half-masked"]
LAYOUTS = ["contiguous", "sliced", "transposed", "channels-last", "inner-dim"]


@functools.cache
def _compute_distilgpt2_logits() -> Tensor:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    text = (
        "The lighthouse keeper climbed the stairs every evening at six. He counted the ships as "
        "they came round the point, wrote their names in a book, and went down again to make tea. "
        "One night in November there was a ship he had never seen before, with no lights and no "
        "flag, and it did not round at the point as the others did."
    )
    with torch.no_grad():
        tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
        return AutoModelForCausalLM.from_pretrained(name)(tokens).logits[0]


def _make_values(shape: tuple[int, ...], dim: int, kind: str) -> Tensor:
    if kind == "distilgpt2":
        return _compute_distilgpt2_logits()[-shape[0] :].clone()
    x = torch.randn(shape)
    if kind == "ascending":
        x = x.sort(dim).values
    if kind in ("half-masked", "sparse_mask"):
        is_masked = torch.rand(shape) < (0.5 if kind == "half-masked" else 0.999)
        is_masked.select(dim, 0).fill_(False)
        x.masked_fill_(is_masked, -math.inf)
    # At a spread of 25, many probabilities are subnormal.
    return x.mul_({"peaked": 25, "flat": 0}.get(kind, 2))


def apply_layout(x: Tensor, layout: str) -> Tensor:
    if layout == "sliced":
        return x.new_empty(*x.shape[:-1], x.shape[-1] + 5)[..., 1:-4].copy_(x)
    if layout == "transposed":
        return x.mT.contiguous().mT
    if layout == "channels-last":
        return x.contiguous(memory_format=torch.channels_last)
    return x


def make_logits(
    shape: tuple[int, ...], dim: int, dtype: torch.dtype, layout: str, kind: str
) -> Tensor:
    return apply_layout(_make_values(shape, dim, kind).to(dtype), layout)
