"""Inputs in every dtype and in awkward layouts."""

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
LAYOUTS = ["contiguous", "permuted", "sliced", "stepped"]


def apply_layout(x, layout):
    """The same values with other strides."""
    if layout == "contiguous" or x.dim() == 0:
        return x
    if layout == "permuted":
        return x.movedim(-1, 0).contiguous().movedim(0, -1)
    if layout == "sliced":  # Misaligned, with gaps between rows.
        buffer = x.new_zeros([size + 3 for size in x.shape])
        return buffer[tuple(slice(1, size + 1) for size in x.shape)].copy_(x)
    return x.new_zeros(*x.shape, 2)[..., 1].copy_(x)


def make_logits(*shape, dtype=torch.float32, layout="contiguous", scale=2.0):
    return apply_layout(
        (scale * torch.randn(shape, dtype=torch.float64)).to(dtype), layout
    ).requires_grad_()


def make_linear_inputs(row_shape=(3, 7), hidden_size=8, class_count=70, dtype=torch.float32):
    shapes = (*row_shape, hidden_size), (class_count, hidden_size), (class_count,)
    x, weight, bias = (torch.randn(shape).mul(0.6).to(dtype).requires_grad_() for shape in shapes)
    labels = torch.randint(class_count, row_shape)
    return x, weight, bias, labels.masked_fill(torch.rand(row_shape) < 0.2, -100)


def pack_bitmask(is_allowed):
    """Bit c % 32 of word c // 32 is is_allowed[..., c]."""
    bits = torch.nn.functional.pad(is_allowed, (0, -is_allowed.shape[-1] % 32)).long()
    return (bits.unflatten(-1, (-1, 32)) << torch.arange(32, device=bits.device)).sum(-1).int()
