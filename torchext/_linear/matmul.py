"""A matmul whose result, operands and arithmetic can have three different dtypes."""

import torch
from torch import Tensor

from torchext._torch_compat import has_fast_cpu_matmul, has_onednn_matmul

# A block's converted operand is still cached when it is multiplied, if it is within either limit.
_MAX_BLOCK_SIZE, _MAX_BLOCK_ELEMENTS = 1024, 2**17
_MIN_BLOCK_COUNT = 16  # The converted copies stay small beside the operands.
# ATen's 16-bit kernel takes a dot product for each result, at a fixed cost of this many terms.
_DOT_PRODUCT_OVERHEAD = 512
# Converting an element takes as long as this many terms, in that kernel and in oneDNN's emulation.
_CONVERSION_COST, _ONEDNN_CONVERSION_COST = 6, 32


def should_convert_for_logits(input: Tensor, class_count: int, dtype: torch.dtype) -> bool:
    """Whether a CPU is faster in float32, which needs enough uses of each converted element."""
    if has_fast_cpu_matmul(dtype):
        return False
    hidden_size = input.shape[-1]
    use_count = min(input.shape[:-1].numel(), class_count)
    cost = _ONEDNN_CONVERSION_COST if has_onednn_matmul(dtype) else _CONVERSION_COST
    if use_count > 1 and cost == _CONVERSION_COST and input.stride(-1) != 1:
        return True  # That kernel is then not vectorized.
    return use_count * (hidden_size + _DOT_PRODUCT_OVERHEAD) >= cost * hidden_size


def should_convert_for_gradients(dtype: torch.dtype) -> bool:
    return not has_fast_cpu_matmul(dtype)


def multiply_into(
    output: Tensor,
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    alpha: float,
    addend: Tensor | None = None,
    beta: float = 1.0,
) -> None:
    """Set `output = alpha * a @ b + beta * addend`, with `a` and `b` converted to `dtype`."""
    if addend is None:
        addend, beta = output, 0.0
    if output.dtype == a.dtype == dtype:
        torch.addmm(addend, a, b, beta=beta, alpha=alpha, out=output)
    elif output.is_cuda and output.dtype == torch.float32 and a.dtype == dtype:
        torch.addmm(addend, a, b, torch.float32, beta=beta, alpha=alpha, out=output)
    elif dtype == torch.float32 and len(b) > max(output.shape):
        total = output.new_zeros(output.shape, dtype=dtype)
        for block in _split_dimension(len(b), sum(output.shape)):
            torch.addmm(total, a[:, block].to(dtype), b[block].to(dtype), alpha=alpha, out=total)
        _store_product(output, total, addend, beta)
    elif len(a) >= b.shape[1]:
        b, addend = b.to(dtype), addend.expand_as(output)
        for block in _split_dimension(len(a), sum(b.shape)):
            _multiply_block(output[block], a[block].to(dtype), b, alpha, addend[block], beta)
    else:
        a = a.to(dtype)
        for block in _split_dimension(b.shape[1], sum(a.shape)):
            columns = (..., block)
            _multiply_block(output[columns], a, b[columns].to(dtype), alpha, addend[columns], beta)


def _split_dimension(size: int, width: int) -> list[slice]:
    """Each index of the dimension has `width` elements in a block's temporaries."""
    max_size = max(_MAX_BLOCK_SIZE, _MAX_BLOCK_ELEMENTS // max(width, 1))
    block_size = max(min(size // _MIN_BLOCK_COUNT, max_size), 1)
    return [slice(start, start + block_size) for start in range(0, size, block_size)]


def _multiply_block(
    output: Tensor, a: Tensor, b: Tensor, alpha: float, addend: Tensor, beta: float
) -> None:
    product = a.new_empty(len(a), b.shape[1])
    torch.addmm(product, a, b, beta=0, alpha=alpha, out=product)  # `out` disables autocast.
    _store_product(output, product, addend, beta)


def _store_product(output: Tensor, product: Tensor, addend: Tensor, beta: float) -> None:
    torch.add(product, addend, alpha=beta, out=output) if beta else output.copy_(product)
