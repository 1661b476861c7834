"""A matmul whose result, operands and arithmetic can have three different dtypes."""

import torch
from torch import Tensor

_MAX_BLOCK_SIZE = 1024  # A block's converted operand is still cached when it is multiplied.
_MIN_BLOCK_COUNT = 16  # The converted copies stay small beside the operands.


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
        for block in _split_dimension(len(b)):
            torch.addmm(total, a[:, block].to(dtype), b[block].to(dtype), alpha=alpha, out=total)
        _store_product(output, total, addend, beta)
    elif len(a) >= b.shape[1]:
        b, addend = b.to(dtype), addend.expand_as(output)
        for block in _split_dimension(len(a)):
            _multiply_block(output[block], a[block].to(dtype), b, alpha, addend[block], beta)
    else:
        a = a.to(dtype)
        for block in _split_dimension(b.shape[1]):
            columns = (..., block)
            _multiply_block(output[columns], a, b[columns].to(dtype), alpha, addend[columns], beta)


def _split_dimension(size: int) -> list[slice]:
    block_size = max(min(size // _MIN_BLOCK_COUNT, _MAX_BLOCK_SIZE), 1)
    return [slice(start, start + block_size) for start in range(0, size, block_size)]


def _multiply_block(
    output: Tensor, a: Tensor, b: Tensor, alpha: float, addend: Tensor, beta: float
) -> None:
    product = a.new_empty(len(a), b.shape[1])
    torch.addmm(product, a, b, beta=0, alpha=alpha, out=product)  # `out` disables autocast.
    _store_product(output, product, addend, beta)


def _store_product(output: Tensor, product: Tensor, addend: Tensor, beta: float) -> None:
    torch.add(product, addend, alpha=beta, out=output) if beta else output.copy_(product)
