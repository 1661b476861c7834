"""A linear layer that is applied to some of its rows at a time, and its gradients."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.backends.cuda import matmul as cuda_matmul

from torchext._decompositions import make_nan_term
from torchext._library import request_huge_pages
from torchext._linear.arguments import LinearOptions
from torchext._linear.matmul import multiply_into
from torchext._torch_compat import has_fast_cpu_matmul

type Rows = slice | Tensor  # Of the flattened row shape: a range, or ascending indices.


class LinearLayer:
    def __init__(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, options: LinearOptions
    ) -> None:
        self.input, self.weight, self.bias = input, weight, bias
        self.dtype, self.scale = options.dtype, options.logit_scale
        self.logit_dtype = torch.float32 if options.has_float32_logits else self.dtype
        self.compute_dtype = torch.promote_types(self.dtype, torch.float32)

    def make_placeholder_logits(self) -> Tensor:
        """Return a tensor of one element, with the shape and dtype of the full logits."""
        shape = *self.input.shape[:-1], self.weight.shape[0]
        return self.input.new_empty((), dtype=self.logit_dtype).expand(shape)

    def allocate_logits(self, row_count: int) -> Tensor:
        shape = row_count, self.weight.shape[0]
        return request_huge_pages(self.input.new_empty(shape, dtype=self.logit_dtype))

    def decompose(self) -> Tensor:
        """Return the full logits. A non-finite row without a gradient adds 0 to the weight's."""
        input, weight = (x.to(self.dtype).to(self.logit_dtype) for x in (self.input, self.weight))
        is_nan = ~input.isfinite().all(-1, keepdim=True)
        with torch.autocast(input.device.type, enabled=False):
            logits = torch.nn.functional.linear(
                input.masked_fill(is_nan, 0), weight, self.cast_bias
            )
        return logits * self.scale + make_nan_term(is_nan, -1, input, weight.sum())

    @cached_property
    def cast_weight(self) -> Tensor:
        return self.weight.to(self.dtype)

    @cached_property
    def cast_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias.to(self.logit_dtype)

    @cached_property
    def _flat_input(self) -> Tensor:
        return self.input.flatten(0, -2) if self.input.dim() > 1 else self.input[None]

    def select_input(self, rows: Rows) -> Tensor:
        return self._flat_input[rows].to(self.dtype)

    def select_matmul_dtype(self, needs_float32_result: bool) -> torch.dtype:
        """Return float32 in place of a 16-bit dtype whose matmul is slow or would fail."""
        if self.input.is_cpu:  # It has no matmul from 16 bits into float32.
            is_usable = has_fast_cpu_matmul(self.dtype) and not needs_float32_result
        elif self.bias is not None and torch.cuda.tunable.is_enabled():
            is_usable = False  # TunableOp rejects a float32 result with a vector addend.
        elif self.dtype == torch.float16:
            is_usable = not (needs_float32_result and cuda_matmul.allow_fp16_accumulation)
        else:
            is_usable = torch.cuda.get_device_capability(self.input.device) >= (8, 0)
        return self.dtype if is_usable else self.compute_dtype

    def compute_logits(self, rows: Rows, output: Tensor) -> None:
        dtype = self.select_matmul_dtype(self.logit_dtype != self.dtype)
        operands = self.select_input(rows), self.cast_weight.T
        multiply_into(output, *operands, dtype, self.scale, self.cast_bias, self.scale)


class LayerGradients:
    """Backpropagates chunks of the logits' gradient to the input, the weight and the bias.

    Each gradient is allocated at its first use, so that earlier temporaries add nothing to the peak
    memory of a single chunk.
    """

    def __init__(self, layer: LinearLayer, dtypes: Sequence[torch.dtype | None]) -> None:
        """`dtypes` has None for a gradient that is not needed."""
        self._layer = layer
        self._input_dtype, self._weight_dtype, self._bias_dtype = dtypes
        self._grad_input: Tensor | None = None
        self._grad_weight: Tensor | None = None
        self._grad_bias: Tensor | None = None
        # A float16 product of gradients under a loss scale would overflow.
        self._dtype = layer.select_matmul_dtype(layer.dtype == torch.float16)

    def accumulate(self, rows: Rows, grad_logits: Tensor) -> None:
        layer = self._layer
        grad_logits = grad_logits.to(layer.dtype)
        if self._bias_dtype is not None:
            ones = grad_logits.new_ones(1, len(grad_logits))
            self._grad_bias = self._add_product(
                self._grad_bias, self._bias_dtype, ones, grad_logits, self._dtype
            )
        # The step with the larger temporaries goes first. Those are the weight's converted blocks,
        # or else a matmul's workspace, which grows with its output.
        steps = self._compute_grad_input, self._accumulate_grad_weight
        for step in steps if self._dtype != layer.dtype and layer.input.is_cpu else reversed(steps):
            step(rows, grad_logits)

    def get_gradients(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        grad_bias = None if self._grad_bias is None else self._grad_bias.view(-1)
        return self._grad_input, self._grad_weight, grad_bias

    def _compute_grad_input(self, rows: Rows, grad_logits: Tensor) -> None:
        if self._input_dtype is None:
            return
        layer, input = self._layer, self._layer.input
        if self._grad_input is None:
            allocate = input.new_empty if isinstance(rows, slice) else input.new_zeros
            self._grad_input = allocate(input.shape, dtype=self._input_dtype)
        flat = self._grad_input.view(input.shape[:-1].numel(), input.shape[-1])
        if isinstance(rows, slice):
            multiply_into(flat[rows], grad_logits, layer.cast_weight, self._dtype, layer.scale)
        else:
            operands = grad_logits, layer.cast_weight, self._dtype
            flat.index_copy_(0, rows, self._add_product(None, flat.dtype, *operands))

    def _accumulate_grad_weight(self, rows: Rows, grad_logits: Tensor) -> None:
        if self._weight_dtype is None:
            return
        input = self._layer.select_input(rows)
        # A row's gradient is either NaN or 0 if its input is not finite, and 0 * NaN must add 0.
        if not (input.is_cpu and input.sum().isfinite()):
            input = input.nan_to_num(0, 0, 0)
        # With fewer rows or classes, converted copies would exceed an unfused call's peak memory.
        (row_count, hidden_size), class_count = input.shape, grad_logits.shape[1]
        has_room = row_count >= hidden_size and class_count >= 4 * hidden_size
        dtype = self._dtype if has_room or self._weight_dtype != input.dtype else input.dtype
        self._grad_weight = self._add_product(
            self._grad_weight, self._weight_dtype, grad_logits.T, input, dtype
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
        multiply_into(output, a, b, matmul_dtype, self._layer.scale, total)
        return output
