"""A head so small that planning its chunks would take longer than its matmuls."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from torchext._linear import chunks
from torchext._linear.arguments import HeadArguments
from torchext._linear.head import Head
from torchext._linear.matmul import should_convert_for_gradients, should_convert_for_logits
from torchext._torch_compat import is_recorded, is_transform_active

MAX_PRODUCT_COUNT = 2**27  # Of rows, classes and hidden size.
MIN_CLASSES_PER_ENTRY = 32  # For a denser support, a matmul over all classes is faster.
_MIN_CONVERTED_PRODUCT_COUNT = 2**15  # With fewer, the conversions take longer than the matmuls.
_MAX_CONVERTED_ELEMENTS = 2**21  # Larger operands are converted in blocks, by the fused head.


def is_small(head: HeadArguments, support: Tensor | None = None) -> bool:
    """Whether `compute_small_logits` serves this head, which must then be on the CPU."""
    input, weight = head.input, head.linear_weight
    if not _is_plain_cpu_call(head):
        return False
    (class_count, hidden_size), input_size = weight.shape, input.numel()
    product_count = input_size * class_count
    if not 0 < product_count <= min(MAX_PRODUCT_COUNT, chunks.MIN_CHUNK_ELEMENTS * hidden_size):
        return False
    if (
        support is not None
        and support.numel() * MIN_CLASSES_PER_ENTRY <= product_count // hidden_size
    ):
        return False
    if head.has_float32_logits or head.logit_scale != 1:
        return False
    if input_size + class_count * hidden_size > _MAX_CONVERTED_ELEMENTS and _should_convert(head):
        return False
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return True
    # Autograd would multiply a non-finite row by its gradient of 0.
    operand = input.detach()
    if operand.dtype != head.matmul_dtype:
        operand = operand.to(head.matmul_dtype)
    return math.isfinite(operand.sum().item())


def compute_small_logits(head: HeadArguments) -> Tensor:
    """Return differentiable logits."""
    input, weight, bias, dtype, *_ = head
    if dtype.itemsize > 2 or not _should_convert(head):
        return F.linear(input, weight, bias)
    operands = [None if x is None else x.to(dtype).float() for x in (input, weight, bias)]
    if not torch.is_autocast_enabled("cpu"):
        return F.linear(*operands).to(dtype)  # type: ignore[arg-type]
    with torch.autocast("cpu", enabled=False):  # This takes as long as a small matmul.
        return F.linear(*operands).to(dtype)  # type: ignore[arg-type]


def is_small_support(head: HeadArguments, support: Tensor) -> bool:
    """Whether `compute_small_support_logits` serves this head. Its layer must be frozen."""
    weight, bias = head.linear_weight, head.linear_bias
    if not _is_plain_cpu_call(head) or not len(weight):
        return False
    is_trainable = weight.requires_grad or (bias is not None and bias.requires_grad)
    gathered_count = support.numel() * weight.shape[1]
    return gathered_count < chunks.MIN_CHUNK_ELEMENTS and not (
        is_trainable and torch.is_grad_enabled()
    )


def compute_small_support_logits(
    head: HeadArguments, classes: Tensor, is_padding: Tensor
) -> Tensor:
    """Return the logits of `classes`, which are differentiable with respect to the input."""
    layer = Head(head)
    input, weights = (
        x.to(head.matmul_dtype).to(layer.compute_dtype)
        for x in (head.input, F.embedding(classes, head.linear_weight))
    )
    if input.requires_grad:  # Padding gathers class 0, whose weights may be NaN.
        weights.masked_fill_(is_padding.unsqueeze(-1), 0)
    logits = (weights * input.unsqueeze(-2)).sum(-1)
    if layer.bias is not None:
        logits = logits + layer.bias[classes].to(layer.logit_dtype)
    return (logits if layer.scale == 1 else logits * layer.scale).to(layer.logit_dtype)


def _is_plain_cpu_call(head: HeadArguments) -> bool:
    if is_compiling() or is_transform_active():
        return False
    return head.input.is_cpu and type(head.input) is Tensor and not is_recorded()


def _should_convert(head: HeadArguments) -> bool:
    input, weight = head.input, head.linear_weight
    if input.numel() * weight.shape[0] < _MIN_CONVERTED_PRODUCT_COUNT:
        return False
    if (input.requires_grad or weight.requires_grad) and torch.is_grad_enabled():
        return should_convert_for_gradients(head.matmul_dtype)
    return should_convert_for_logits(input, weight.shape[0], head.matmul_dtype)
