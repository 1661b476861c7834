"""Runs a loss and its gradients over the chunks of a fused head. It knows no loss or operator."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchext._linear.chunks import ChunkPlan
from torchext._linear.head import HeadGradients, Names
from torchext._linear.kernel import Chunk, ChunkKernel, GradOutputs, KernelGradients, flatten_rows
from torchext._row_statistics import (
    RowOutputs,
)
from torchext._validation import MEAN, NONE

_FLOAT16_LOSS_SCALE = 1024  # Gradients of the logits are within ±1, and float16 ends at 65504.


class LinearGradients(NamedTuple):
    head: HeadGradients = HeadGradients()
    kernel: KernelGradients = KernelGradients()


class ForwardResults(NamedTuple):
    outputs: RowOutputs
    gradient_scale: Tensor | None = None  # Precomputed `gradients` must be multiplied by it.
    gradients: LinearGradients = LinearGradients()


def allocate_outputs(kernel: ChunkKernel) -> RowOutputs:
    """Return the unreduced outputs, filled with the values of an ignored row."""
    new_full = kernel.layout.input.new_full
    return RowOutputs(
        **{
            name: new_full(x.shape, x.ignored_value, dtype=x.dtype)
            for name, x in kernel.row_outputs.items()
        }
    )


def allocate_kernel_gradients(kernel: ChunkKernel, needs_grad: Names) -> KernelGradients:
    layout, gradients = kernel.layout, KernelGradients()
    if "target" in needs_grad:
        gradients = gradients._replace(target=kernel.params.target.new_zeros(layout.input.shape))
    if "temperature_tensor" in needs_grad:
        per_row = layout.input.new_zeros(layout.row_shape, dtype=kernel.compute_dtype)
        gradients = gradients._replace(temperature_tensor=per_row)
    return gradients


def run_chunks(
    plan: ChunkPlan,
    chunks: Iterable[Chunk],
    outputs: RowOutputs | None,
    grad_outputs: GradOutputs | None = None,
    needs_grad: Names = (),
    is_scaled: bool = True,
) -> LinearGradients:
    """Fill `outputs`, if given. With `grad_outputs`, whose rows are flat, return the gradients."""
    kernel, row_count = plan.kernel, plan.kernel.layout.row_count

    def store_rows(tensors: Sequence[Tensor | None], parts: Sequence[Tensor | None]) -> None:
        for tensor, part in zip(tensors, parts, strict=True):
            if tensor is not None and part is not None:
                tensor.view(row_count, *part.shape[1:])[chunk.rows] = part

    sums = (
        None
        if grad_outputs is None
        else plan.head.start_gradients(needs_grad, is_scaled, plan.is_single_chunk())
    )
    kernel_gradients = allocate_kernel_gradients(kernel, needs_grad)
    for chunk in chunks:
        if grad_outputs is None or sums is None:
            chunk_outputs = kernel.compute_outputs(chunk)
        else:
            grads = GradOutputs(
                *(x if x is None or not x.dim() else x[chunk.rows] for x in grad_outputs)
            )
            chunk_outputs, chunk_gradients = kernel.overwrite_with_gradient(
                chunk, grads, needs_grad
            )
            store_rows(kernel_gradients, chunk_gradients)
            sums.accumulate(chunk.rows, chunk.logits)
        if outputs is not None:
            store_rows(outputs, chunk_outputs)
    return (
        LinearGradients()
        if sums is None
        else LinearGradients(sums.get_gradients(), kernel_gradients)
    )


def compute_forward(plan: ChunkPlan, kept_chunks: list[Chunk] | None = None) -> ForwardResults:
    """With `kept_chunks`, the plan must have a single chunk, which is appended to them."""
    inverse_divisor, outputs = _compute_inverse_divisor(plan.kernel), allocate_outputs(plan.kernel)
    chunks: Iterable[Chunk] = plan.iterate_chunks()
    if kept_chunks is not None:
        kept_chunks += chunks
        chunks = kept_chunks
    run_chunks(plan, chunks, outputs)
    return ForwardResults(_reduce_values(plan.kernel, outputs, inverse_divisor))


def precompute_gradients(plan: ChunkPlan, needs_grad: Names) -> ForwardResults:
    """Compute the gradients of the sum of the rows' values while each chunk's logits exist."""
    inverse_divisor, outputs = _compute_inverse_divisor(plan.kernel), allocate_outputs(plan.kernel)
    loss_scale = _compute_loss_scale(plan)
    grad_outputs = GradOutputs(loss_scale.expand(plan.kernel.layout.row_count))
    gradients = run_chunks(
        plan, plan.iterate_chunks(), outputs, grad_outputs, needs_grad, is_scaled=False
    )
    gradient_scale = (1 if inverse_divisor is None else inverse_divisor) / loss_scale
    return ForwardResults(
        _reduce_values(plan.kernel, outputs, inverse_divisor), gradient_scale, gradients
    )


def compute_backward(
    plan: ChunkPlan, grad_outputs: GradOutputs, needs_grad: Names, kept_chunks: Sequence[Chunk] = ()
) -> LinearGradients:
    kernel, chunks = plan.kernel, kept_chunks or plan.iterate_chunks(grad_outputs)
    if kernel.reduction == NONE:
        grad_outputs = GradOutputs(
            *(x if x is None else flatten_rows(kernel.layout, x) for x in grad_outputs)
        )
    elif (inverse_divisor := _compute_inverse_divisor(kernel)) is not None:
        grad_outputs = GradOutputs(*(x if x is None else x * inverse_divisor for x in grad_outputs))
    gradients = run_chunks(
        plan, chunks, outputs=None, grad_outputs=grad_outputs, needs_grad=needs_grad
    )
    return gradients._replace(head=plan.head.round_gradients(gradients.head))


def has_safe_loss_scale(plan: ChunkPlan) -> bool:
    """float16 has so little range that precomputed gradients need one scale for every row."""
    temperature = plan.kernel.params.temperature_tensor
    return plan.head.matmul_dtype != torch.float16 or (
        (temperature is None or temperature.numel() == 1) and plan.kernel.has_unit_gradients()
    )


def _compute_loss_scale(plan: ChunkPlan) -> Tensor:
    """Without a scale, float16 gradients would underflow before grad_output is known."""
    logits, params = plan.kernel.layout.input, plan.kernel.params
    one = logits.new_ones((), dtype=plan.kernel.compute_dtype)
    if plan.head.matmul_dtype != torch.float16 or not logits.numel():
        return one
    scale = one * (_FLOAT16_LOSS_SCALE * params.temperature)
    if params.temperature_tensor is None:
        return scale
    return scale * params.temperature_tensor.reshape(()).to(one.dtype)


def _compute_inverse_divisor(kernel: ChunkKernel) -> Tensor | None:
    """Return what multiplies the sum of the rows' losses, or None for 1."""
    inverse_divisor = kernel.compute_inverse_divisor()
    return inverse_divisor if kernel.reduction == MEAN else None


def _reduce_values(
    kernel: ChunkKernel, outputs: RowOutputs, inverse_divisor: Tensor | None
) -> RowOutputs:
    if outputs.values is None or kernel.reduction == NONE:
        return outputs
    total = outputs.values.sum()
    return outputs._replace(values=total if inverse_divisor is None else total * inverse_divisor)
