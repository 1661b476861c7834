"""A linear layer that is applied to some of its rows at a time, and its gradients."""

from collections.abc import Collection
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import matmul as cuda_matmul

from torchext._decompositions import make_nan_term
from torchext._library import request_huge_pages
from torchext._linear.arguments import HeadArguments
from torchext._linear.matmul import (
    multiply_into,
    should_convert_for_gradients,
    should_convert_for_logits,
)

type Rows = slice | Tensor  # Of the flattened row shape: a range, or ascending indices.
type Names = Collection[str]  # Of the arguments that need a gradient.


class HeadGradients(NamedTuple):
    """Each gradient has the name of its argument."""

    input: Tensor | None = None
    linear_weight: Tensor | None = None
    linear_bias: Tensor | None = None


class Head:
    """The only code that knows a fused head's tensors."""

    def __init__(self, arguments: HeadArguments) -> None:
        self.input, self.weight = arguments.input, arguments.linear_weight
        self.bias, self.class_count = arguments.linear_bias, self.weight.shape[0]
        self.matmul_dtype, self.scale = arguments.matmul_dtype, arguments.logit_scale
        self.logit_dtype = torch.float32 if arguments.has_float32_logits else self.matmul_dtype
        self.compute_dtype = torch.promote_types(self.matmul_dtype, torch.float32)

    def make_placeholder_logits(self) -> Tensor:
        """Return a tensor of one element, with the shape and dtype of the full logits."""
        shape = *self.input.shape[:-1], self.class_count
        return self.input.new_empty((), dtype=self.logit_dtype).expand(shape)

    def allocate_logits(self, row_count: int) -> Tensor:
        shape = row_count, self.class_count
        return request_huge_pages(self.input.new_empty(shape, dtype=self.logit_dtype))

    def decompose(self) -> Tensor:
        """Return the full logits. A non-finite row without a gradient adds 0 to the weight's."""
        input, weight = (
            x.to(self.matmul_dtype).to(self.logit_dtype) for x in (self.input, self.weight)
        )
        is_nan = ~input.isfinite().all(-1, keepdim=True)
        with torch.autocast("cuda" if input.is_cuda else "cpu", enabled=False):
            logits = torch.nn.functional.linear(
                input.masked_fill(is_nan, 0), weight, self.cast_bias
            )
        return logits * self.scale + make_nan_term(is_nan, -1, input, weight.sum())

    @cached_property
    def cast_weight(self) -> Tensor:
        return self.weight.to(self.matmul_dtype)

    @cached_property
    def cast_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias.to(self.logit_dtype)

    @cached_property
    def _flat_input(self) -> Tensor:
        return self.input.flatten(0, -2) if self.input.dim() > 1 else self.input[None]

    def select_input(self, rows: Rows) -> Tensor:
        return self._flat_input[rows].to(self.matmul_dtype)

    def select_matmul_dtype(
        self, needs_float32_result: bool, input: Tensor | None = None
    ) -> torch.dtype:
        """Return float32 in place of a 16-bit dtype whose matmul is slow or would fail.

        The matmul is for the logits of `input`, or else for a gradient.
        """
        if self.input.is_cpu:  # It has no matmul from 16 bits into float32.
            is_usable = not needs_float32_result and not (
                should_convert_for_gradients(self.matmul_dtype)
                if input is None
                else should_convert_for_logits(input, self.class_count, self.matmul_dtype)
            )
        elif self.bias is not None and torch.cuda.tunable.is_enabled():
            is_usable = False  # TunableOp rejects a float32 result with a vector addend.
        elif self.matmul_dtype == torch.float16:
            is_usable = not (needs_float32_result and cuda_matmul.allow_fp16_accumulation)
        else:
            is_usable = torch.cuda.get_device_capability(self.input.device) >= (8, 0)
        return self.matmul_dtype if is_usable else self.compute_dtype

    def compute_logits(self, rows: Rows, output: Tensor) -> None:
        input = self.select_input(rows)
        dtype = self.select_matmul_dtype(self.logit_dtype != self.matmul_dtype, input)
        multiply_into(
            output, input, self.cast_weight.T, dtype, self.scale, self.cast_bias, self.scale
        )

    def count_flops(self, row_count: int, needs_grad: Names) -> int:
        matmul_count = 1 + ("input" in needs_grad) + ("linear_weight" in needs_grad)
        bias_size = ("linear_bias" in needs_grad) * self.class_count  # Its sum is a matmul too.
        return 2 * row_count * (matmul_count * self.weight.numel() + bias_size)

    def count_gradient_bytes(self, needs_grad: Names, class_count: int) -> tuple[int, int]:
        """Return the size of the large gradients, and that of their sums over chunks."""
        input_size = ("input" in needs_grad) * self.input.numel()
        weight_size = ("linear_weight" in needs_grad) * class_count * self.input.shape[-1]
        gradient_bytes = input_size * self.input.itemsize + weight_size * self.weight.itemsize
        return gradient_bytes, (input_size + weight_size) * self.compute_dtype.itemsize

    def select_gradient_dtypes(self, needs_grad: Names, is_rounded: bool) -> dict[str, torch.dtype]:
        """A gradient is rounded to its tensor's dtype only after it is scaled and summed."""
        return {
            name: tensor.dtype if is_rounded else self.compute_dtype
            for name, tensor in self._get_tensors().items()
            if name in needs_grad
        }

    def allocate_gradients(self, needs_grad: Names, is_rounded: bool) -> HeadGradients:
        tensors, dtypes = self._get_tensors(), self.select_gradient_dtypes(needs_grad, is_rounded)
        return HeadGradients(
            **{x: self.input.new_empty(tensors[x].shape, dtype=dtypes[x]) for x in dtypes}
        )

    def start_gradients(
        self, needs_grad: Names, is_scaled: bool, is_single_chunk: bool
    ) -> "GradientSums":
        """Gradients that are not yet scaled, and sums over chunks, have the compute dtype."""
        dtypes = self.select_gradient_dtypes(needs_grad, is_scaled and is_single_chunk)
        if is_scaled and "input" in dtypes:  # Each of its rows is written once.
            dtypes["input"] = self.input.dtype
        return GradientSums(self, dtypes)

    def round_gradients(self, gradients: HeadGradients) -> HeadGradients:
        pairs = zip(gradients, self._get_tensors().values(), strict=True)
        return HeadGradients(*(x if x is None else x.to(tensor.dtype) for x, tensor in pairs))

    def _get_tensors(self) -> dict[str, Any]:
        return HeadGradients(self.input, self.weight, self.bias)._asdict()


class GradientSums:
    """Backpropagates chunks of the logits' gradient to the input, the weight and the bias.

    Each gradient is allocated at its first use, so that earlier temporaries add nothing to the peak
    memory of a single chunk.
    """

    def __init__(self, head: Head, dtypes: dict[str, torch.dtype]) -> None:
        """`dtypes` has the gradients that are needed."""
        self._head = head
        self._input_dtype, self._weight_dtype, self._bias_dtype = map(
            dtypes.get, HeadGradients._fields
        )
        self._grad_input: Tensor | None = None
        self._grad_weight: Tensor | None = None
        self._grad_bias: Tensor | None = None
        # A float16 product of gradients under a loss scale would overflow.
        self._dtype = head.select_matmul_dtype(head.matmul_dtype == torch.float16)

    def accumulate(self, rows: Rows, grad_logits: Tensor) -> None:
        head = self._head
        grad_logits = grad_logits.to(head.matmul_dtype)
        if self._bias_dtype is not None:
            ones = grad_logits.new_ones(1, len(grad_logits))
            self._grad_bias = self._add_product(
                self._grad_bias, self._bias_dtype, ones, grad_logits, self._dtype
            )
        # The step with the larger temporaries goes first. Those are the weight's converted blocks,
        # or else a matmul's workspace, which grows with its output.
        steps = self._compute_grad_input, self._accumulate_grad_weight
        for step in (
            steps if self._dtype != head.matmul_dtype and head.input.is_cpu else reversed(steps)
        ):
            step(rows, grad_logits)

    def get_gradients(self) -> HeadGradients:
        grad_bias = None if self._grad_bias is None else self._grad_bias.view(-1)
        return HeadGradients(self._grad_input, self._grad_weight, grad_bias)

    def _compute_grad_input(self, rows: Rows, grad_logits: Tensor) -> None:
        if self._input_dtype is None:
            return
        head, input = self._head, self._head.input
        if self._grad_input is None:
            allocate = input.new_empty if isinstance(rows, slice) else input.new_zeros
            self._grad_input = allocate(input.shape, dtype=self._input_dtype)
        flat = self._grad_input.view(input.shape[:-1].numel(), input.shape[-1])
        if isinstance(rows, slice):
            multiply_into(flat[rows], grad_logits, head.cast_weight, self._dtype, head.scale)
        else:
            operands = grad_logits, head.cast_weight, self._dtype
            flat.index_copy_(0, rows, self._add_product(None, flat.dtype, *operands))

    def _accumulate_grad_weight(self, rows: Rows, grad_logits: Tensor) -> None:
        if self._weight_dtype is None:
            return
        input = self._head.select_input(rows)
        # A row's gradient is either NaN or 0 if its input is not finite, and 0 * NaN must add 0.
        if not (input.is_cpu and input.sum().isfinite()):
            input = input.nan_to_num(0, 0, 0)
        self._grad_weight = self._add_product(
            self._grad_weight, self._weight_dtype, grad_logits.T, input, self._dtype
        )

    def _add_product(
        self,
        total: Tensor | None,
        total_dtype: torch.dtype,
        a: Tensor,
        b: Tensor,
        matmul_dtype: torch.dtype,
    ) -> Tensor:
        output = total
        if output is None:
            output = request_huge_pages(a.new_empty(len(a), b.shape[1], dtype=total_dtype))
        multiply_into(output, a, b, matmul_dtype, self._head.scale, total)
        return output
