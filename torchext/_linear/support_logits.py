"""A linear layer's logits at a few classes of each row, without its matmuls.

An entry is one class of one row. Its logit is a dot product, and both gradients are weighted sums
of rows, which `embedding_bag` adds in a fixed order.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from torchext._autograd import (
    Gradients,
    arrange_gradients,
    check_first_order,
    get_output_mask,
    load_arguments,
    save_arguments,
)
from torchext._library import request_huge_pages
from torchext._linear.arguments import HeadArguments
from torchext._linear.chunks import get_default_chunk_size
from torchext._linear.head import Head, HeadGradients, Names
from torchext._linear.unfused import MIN_CLASSES_PER_ENTRY
from torchext._operator import Operator
from torchext._records import OutputMask, RowShaped, SymInt
from torchext._torch_compat import get_fast_apply, is_real_tensor

# Of the weights that are gathered at once. A CPU keeps them in L2, and a GPU needs few launches.
_CPU_BLOCK_ELEMENTS, _GPU_BLOCK_ELEMENTS = 2**18, 2**26


class SupportArguments(NamedTuple):
    head: HeadArguments
    classes: RowShaped  # Padding is -1, and has an arbitrary logit, whose gradient must be 0.
    skip_padding: bool
    chunk_size: SymInt


class _BackwardArguments(NamedTuple):
    forward: SupportArguments
    grad_output: Tensor
    output_mask: OutputMask


class _Entries:
    """Without `skip_padding`, which waits for the device, padding counts as entries too."""

    def __init__(self, arguments: SupportArguments) -> None:
        self._head, self._shape = Head(arguments.head), arguments.classes.shape
        self._row_count, width = self._shape[:-1].numel(), self._shape[-1]
        self._table = arguments.classes.reshape(self._row_count, width)
        flat = self._table.flatten()
        self._positions = (
            (flat >= 0).nonzero().view(-1)
            if arguments.skip_padding
            else torch.arange(len(flat), device=flat.device)
        )
        self._rows, self._classes = self._positions // width, flat[self._positions]
        class_count = self._head.class_count
        self._chunk_size = arguments.chunk_size or get_default_chunk_size(
            self._row_count, class_count
        )
        self._is_dense = not self._head.weight.numel() or (
            len(self._positions) * MIN_CLASSES_PER_ENTRY > self._row_count * class_count
        )

    def count_flops(self) -> int:
        """Return those of the logits. Each gradient has as many."""
        count = self._row_count * self._head.class_count if self._is_dense else len(self._rows)
        return 2 * count * self._head.weight.shape[1]

    def compute_logits(self) -> Tensor:
        head = self._head
        logits = head.input.new_zeros(self._table.shape, dtype=head.logit_dtype)
        if not self._is_dense:
            logits.view(-1)[self._positions] = self._compute_dot_products().to(logits.dtype)
        elif head.class_count:
            for rows, chunk in self._iterate_chunks():
                head.compute_logits(rows, chunk)
                logits[rows] = chunk.gather(1, self._table[rows].clamp_min(0))
        return logits.view(self._shape)

    def compute_gradients(self, grad_output: Tensor, needs_grad: Names) -> HeadGradients:
        head, grad_output = self._head, grad_output.reshape(self._table.shape)
        if not self._is_dense:
            bags = self._sum_bags(grad_output.flatten()[self._positions], needs_grad)
            # Scaling the terms instead could make a float16 one subnormal.
            scaled = (x if x is None or head.scale == 1 else x.mul_(head.scale) for x in bags)
            return head.round_gradients(HeadGradients(*scaled))
        sums = head.start_gradients(needs_grad, True, self._row_count <= self._chunk_size)
        for rows, chunk in self._iterate_chunks():
            if head.class_count:
                chunk.zero_().scatter_add_(1, self._table[rows].clamp_min(0), grad_output[rows])
            sums.accumulate(rows, chunk)
        return head.round_gradients(sums.get_gradients())

    def _iterate_chunks(self) -> Iterator[tuple[slice, Tensor]]:
        buffer = self._head.allocate_logits(min(self._chunk_size, self._row_count))
        for start in range(0, max(self._row_count, 1), self._chunk_size):
            yield slice(start, start + self._chunk_size), buffer[: self._row_count - start]

    def _compute_dot_products(self) -> Tensor:
        head, classes = self._head, self._classes.clamp_min(0)
        input = head.select_input(slice(None)).to(head.compute_dtype)
        element_count = _CPU_BLOCK_ELEMENTS if input.is_cpu else _GPU_BLOCK_ELEMENTS
        block_size, products = (
            math.ceil(element_count / input.shape[1]),
            input.new_empty(len(classes)),
        )
        for start in range(0, len(classes), block_size):
            block = slice(start, start + block_size)
            weights = head.weight.index_select(0, classes[block]).to(head.matmul_dtype)
            torch.sum(
                input.index_select(0, self._rows[block]).mul_(weights), 1, out=products[block]
            )
        if head.cast_bias is not None:
            products += head.cast_bias[classes]
        return products.mul_(head.scale)

    def _sum_bags(self, grads: Tensor, needs_grad: Names) -> HeadGradients:
        head, gradients = self._head, HeadGradients()
        if "input" in needs_grad:
            bags = self._rows, self._row_count
            sums = _sum_rows(head.weight, self._classes.clamp_min(0), grads, *bags)
            gradients = gradients._replace(input=sums.view(head.input.shape))
        if not {"linear_weight", "linear_bias"} & {*needs_grad}:
            return gradients
        # A GPU sums each bag serially, so the padding is spread over all of them.
        classes = self._classes.where(self._classes >= 0, self._positions % head.class_count)
        classes, order = classes.sort(stable=True)
        entries = self._rows[order], grads[order], classes, head.class_count
        if "linear_weight" in needs_grad:
            # A row's gradient is either NaN or 0 if its input is not finite.
            input = head.select_input(slice(None)).nan_to_num(0, 0, 0).to(head.weight.dtype)
            sum_rows = _sum_rows_of_few_bags if input.is_cpu else _sum_rows
            gradients = gradients._replace(linear_weight=sum_rows(input, *entries))
        if "linear_bias" in needs_grad:
            ones = grads.new_ones(self._row_count, 1, dtype=head.compute_dtype)
            gradients = gradients._replace(linear_bias=_sum_rows(ones, *entries).view(-1))
        return gradients


def _sum_rows(
    matrix: Tensor, rows: Tensor, factors: Tensor, bags: Tensor, bag_count: int
) -> Tensor:
    """Return each bag's sum of `factors * matrix[rows]`. `bags` is ascending."""
    offsets = torch.searchsorted(bags, torch.arange(bag_count, device=bags.device))
    return F.embedding_bag(
        rows, matrix.detach(), offsets, mode="sum", per_sample_weights=factors.to(matrix.dtype)
    )


def _sum_rows_of_few_bags(
    matrix: Tensor, rows: Tensor, factors: Tensor, bags: Tensor, bag_count: int
) -> Tensor:
    """The same in huge pages, since faulting in a CPU's result takes longer than the sums."""
    used_bags, bags = bags.unique_consecutive(return_inverse=True)
    sums = request_huge_pages(matrix.new_empty(bag_count, matrix.shape[1])).zero_()
    block_size = math.ceil(_CPU_BLOCK_ELEMENTS / matrix.shape[1])
    starts = range(0, len(used_bags), block_size)
    bounds = [*torch.searchsorted(bags, bags.new_tensor(starts)).tolist(), len(bags)]
    for start, (begin, end) in zip(starts, pairwise(bounds), strict=True):
        block, entries = used_bags[start : start + block_size], slice(begin, end)
        terms = rows[entries], factors[entries], bags[entries] - start
        sums.index_copy_(0, block, _sum_rows(matrix, *terms, len(block)))
    return sums


def _infer_logits(arguments: SupportArguments) -> Tensor:
    return arguments.classes.new_empty(
        arguments.classes.shape, dtype=Head(arguments.head).logit_dtype
    )


def _get_names(arguments: _BackwardArguments) -> Names:
    pairs = zip(HeadGradients._fields, arguments.output_mask, strict=True)
    return [name for name, is_needed in pairs if is_needed]


SUPPORT_LOGITS = Operator(
    "support_logits",
    SupportArguments,
    Tensor,
    _infer_logits,
    lambda x: _Entries(x).compute_logits(),
)
_BACKWARD = Operator(
    "support_logits_backward",
    _BackwardArguments,
    HeadGradients,
    lambda x: Head(x.forward.head).allocate_gradients(_get_names(x), is_rounded=True),
    lambda x: _Entries(x.forward).compute_gradients(x.grad_output, _get_names(x)),
    is_backward=True,
)


def _count_flops(arguments: SupportArguments) -> int:
    skip_padding = arguments.skip_padding and is_real_tensor(arguments.classes)
    return _Entries(arguments._replace(skip_padding=skip_padding)).count_flops()


@register_flop_formula(SUPPORT_LOGITS.op.overloadpacket, get_raw=True)
def _count_forward_flops(*values: Any, out_val: Any = None) -> int:
    return _count_flops(SUPPORT_LOGITS.layout.unflatten(values))


@register_flop_formula(_BACKWARD.op.overloadpacket, get_raw=True)
def _count_backward_flops(*values: Any, out_val: Any = None) -> int:
    arguments = _BACKWARD.layout.unflatten(values)
    return _count_flops(arguments.forward) * len(
        {"input", "linear_weight"} & {*_get_names(arguments)}
    )


class SupportLogitsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Tensor:
        save_arguments(ctx, SUPPORT_LOGITS.layout, values)
        return SUPPORT_LOGITS.call_flat_kernel(values)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Gradients:
        check_first_order("linear_log_prob")
        (arguments,), output_mask = load_arguments(ctx), get_output_mask(ctx, HeadGradients._fields)
        gradients = _BACKWARD.call_kernel(_BackwardArguments(arguments, grad_output, output_mask))
        return arrange_gradients(ctx, gradients._asdict())


SUPPORT_LOGITS.register_gradient(
    get_fast_apply(SupportLogitsFunction),
    lambda x: Head(x.head).decompose().gather(-1, x.classes.clamp_min(0)),
)
