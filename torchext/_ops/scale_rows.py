"""Multiplies a gradient that was computed ahead of its `grad_output` by that `grad_output`."""

import torch
from torch import Tensor

from torchext._autograd import call_below_autograd
from torchext._library import define_op, request_huge_pages

_SCALE_ROWS = define_op(
    "scale_rows_(Tensor(a!) output, Tensor input, Tensor scale) -> ()", None, lambda *_: None
)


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
    call_below_autograd(_SCALE_ROWS, (output, gradient, scale))
    return output


def decompose_scale_gradient(gradient: Tensor, scale: Tensor) -> Tensor:
    """The same for a scalar, in operators that a compiler can fuse and `vmap` can batch."""
    return torch.where((gradient == 0) | (scale == 0), 0, gradient * scale)
