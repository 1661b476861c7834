"""A head so small that planning its chunks would take longer than its matmuls."""

import math

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from torchext._linear.arguments import HeadArguments
from torchext._torch_compat import is_recorded, is_transform_active

MAX_LOGIT_COUNT = 2**20
MAX_PRODUCT_COUNT = 2**27  # Of rows, classes and hidden size.
MIN_CLASSES_PER_ENTRY = 32  # For a denser support, a matmul over all classes is faster.


def compute_small_logits(head: HeadArguments, support: Tensor | None = None) -> Tensor | None:
    """Return the differentiable logits of a small head on the CPU, and otherwise None."""
    input, weight = head.input, head.linear_weight
    if is_compiling() or is_transform_active() or not input.is_cpu or type(input) is not Tensor:
        return None
    class_count, hidden_size = weight.shape
    product_count = input.numel() * class_count
    if not 0 < product_count <= min(MAX_PRODUCT_COUNT, MAX_LOGIT_COUNT * hidden_size):
        return None
    if (
        support is not None
        and support.numel() * MIN_CLASSES_PER_ENTRY <= product_count // hidden_size
    ):
        return None
    if head.has_float32_logits or head.logit_scale != 1 or is_recorded():
        return None
    # Autograd would multiply a non-finite row by its gradient of 0.
    if weight.requires_grad:
        operand = (
            input.detach()
            if input.dtype == head.matmul_dtype
            else input.detach().to(head.matmul_dtype)
        )
        if not math.isfinite(operand.sum().item()):
            return None
    return F.linear(input, weight, head.linear_bias)
