"""A linear layer and log_prob, without the full logits."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from torchext._autograd import call_below_autograd
from torchext._linear.arguments import LinearOptions, parse_linear_options
from torchext._linear.chunked_loss import Chunk, ChunkedLoss, ChunkResults, Outputs
from torchext._linear.operator import LinearOperator
from torchext._ops.log_prob import (
    LOG_PROB,
    LOG_PROB_BACKWARD_INPLACE,
    LogProbOptions,
    decompose_log_prob,
)
from torchext._ops.reduce_targets import reduce_targets
from torchext._tensor_like import needs_redirect, redirect_call
from torchext._validation import (
    PerRow,
    check_tensor,
    parse_softcap,
    split_temperature,
    to_bool,
    to_int,
)


class LinearLogProb(ChunkedLoss):
    name = "linear_log_prob"
    tensor_schema = "Tensor index"
    options_type = LogProbOptions
    output_count = differentiable_output_count = 2

    def __init__(
        self, tensors: Sequence[Any], linear_options: LinearOptions, options: LogProbOptions
    ) -> None:
        super().__init__(tensors, linear_options, options)
        index, row_rank = self.target, len(self.layout.row_shape)
        index = index.flatten(row_rank) if index.dim() > row_rank else index.unsqueeze(-1)
        # Each row's indices are along one last dimension.
        self._index = self.layout.align_indices("index", index, allow_multiple=True)
        self._flat_index = self.flatten_rows(self._index)

    def allocate_row_outputs(self) -> Outputs:
        log_probs = self.layout.input.new_zeros(self.target.shape, dtype=self.compute_dtype)
        return log_probs, self.allocate_per_row() if self.options.with_entropy else None

    def check_data(self) -> Tensor | None:
        if self.target.is_cpu:  # Only there does an error name its row.
            tensors = self.make_placeholder_rows(), self._index, self.temperature_tensor
            reduce_targets(*tensors, self.options.ignore_index)
        return None

    def find_valid_rows(self) -> Tensor:
        return (self._flat_index.long() != self.options.ignore_index).any(-1)

    def compute_chunk(self, chunk: Chunk) -> Outputs:
        return call_below_autograd(LOG_PROB, (*self._select_tensors(chunk), -1, *self.options))

    def differentiate_chunk(
        self, chunk: Chunk, grad_outputs: Outputs, output_mask: Sequence[bool]
    ) -> ChunkResults:
        *outputs, statistics = self.compute_chunk(chunk)
        grad_outputs = [
            None if grad is None or output is None else grad.reshape(output.shape)
            for grad, output in zip(grad_outputs, outputs, strict=True)
        ]
        tensors = *self._select_tensors(chunk), statistics, *grad_outputs
        arguments = *tensors, output_mask[0], -1, *self.options
        return ChunkResults(outputs, call_below_autograd(LOG_PROB_BACKWARD_INPLACE, arguments))

    def decompose(self) -> Outputs:
        tensors = self.layers[0].decompose(), self._index, self.temperature_tensor
        log_probs, entropy = decompose_log_prob(*tensors, None, None, None, -1, self.options)
        return log_probs.reshape(self.target.shape), entropy

    def _select_tensors(self, chunk: Chunk) -> tuple[Tensor | None, ...]:
        index, temperature = map(chunk.select, (self._flat_index, self.flat_temperature))
        return chunk.logits[0], index, temperature, None, None, None


_dispatch_linear_log_prob = LinearOperator(LinearLogProb)


def compute_linear_log_prob(
    dispatch: Callable[..., Sequence[Any]],
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    logit_dtype: torch.dtype | None = None,
    skip_ignored_rows: bool | None = None,
    return_entropy: bool = False,
    chunk_size: int | None = None,
) -> Any:
    """Parse the arguments of `linear_log_prob`, for its operator or for that of a shard."""
    layer = input, linear_weight, linear_bias
    linear_options = parse_linear_options(
        *layer, logit_scale, logit_dtype, skip_ignored_rows, chunk_size
    )
    check_tensor("index", index)
    temperature, temperature_tensor = split_temperature(temperature, input)
    options = LogProbOptions(
        to_int("ignore_index", ignore_index),
        to_bool("return_entropy", return_entropy),
        temperature,
        parse_softcap(softcap),
    )
    tensors = *layer, temperature_tensor, index.detach()
    log_probs, entropy = dispatch(tensors, linear_options, options)[:2]
    return (log_probs, entropy) if return_entropy else log_probs


class _Keywords(TypedDict, total=False):
    linear_bias: Tensor | None
    ignore_index: int
    temperature: PerRow
    softcap: float | None
    logit_scale: float
    logit_dtype: torch.dtype | None
    skip_ignored_rows: bool | None
    chunk_size: int | None


@overload
def linear_log_prob(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    return_entropy: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def linear_log_prob(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    return_entropy: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Tensor, Tensor]: ...
def linear_log_prob(
    input: Tensor,
    linear_weight: Tensor,
    index: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    logit_dtype: torch.dtype | None = None,
    skip_ignored_rows: bool | None = None,
    return_entropy: bool = False,
    chunk_size: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`log_prob(F.linear(input, linear_weight, linear_bias), index)` in less memory.

    See `linear_cross_entropy` for the linear layer's arguments and `log_prob` for the rest.

    >>> torchext.linear_log_prob(torch.zeros(2, 8), torch.randn(4, 8), torch.tensor([3, -100]))
    tensor([-1.3863,  0.0000])
    """
    if needs_redirect(input) or needs_redirect(linear_weight):
        return redirect_call(linear_log_prob, locals())
    return compute_linear_log_prob(
        _dispatch_linear_log_prob,
        input,
        linear_weight,
        index,
        linear_bias=linear_bias,
        ignore_index=ignore_index,
        temperature=temperature,
        softcap=softcap,
        logit_scale=logit_scale,
        logit_dtype=logit_dtype,
        skip_ignored_rows=skip_ignored_rows,
        return_entropy=return_entropy,
        chunk_size=chunk_size,
    )
