"""Multiplies a gradient that was computed ahead of its `grad_output` by that `grad_output`."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchext._library import request_huge_pages
from torchext._operator import Operator


class _ScaleArguments(NamedTuple):
    output: Tensor
    input: Tensor
    scale: Tensor


_SCALE_ROWS = Operator("scale_rows_", _ScaleArguments, None, lambda _: None, mutates=["output"])


def scale_gradient(
    gradient: Tensor, scale: Tensor, dtype: torch.dtype, is_reusable: bool
) -> Tensor:
    """Return the product, where a 0 on either side gives 0 even if the other side is not finite.

    Args:
        gradient: Its memory holds the result if `is_reusable` and it has `dtype`.
        scale: A scalar, or one value for each index before the last dimension of `gradient`.
    """
    output = gradient
    if not (is_reusable and gradient.dtype == dtype):
        output = request_huge_pages(torch.empty_like(gradient, dtype=dtype))
    _SCALE_ROWS.call_kernel(_ScaleArguments(output, gradient, scale))
    return output


def decompose_scale_gradient(gradient: Tensor, scale: Tensor) -> Tensor:
    """The same, in operators that a compiler can fuse and `vmap` can batch."""
    scale = scale.unsqueeze(-1)
    return torch.where((gradient == 0) | (scale == 0), 0, gradient * scale)
