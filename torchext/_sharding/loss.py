"""`cross_entropy`, `log_prob` and `entropy` of a shard of the logits.

The temperature's gradient is this shard's part, so the caller sums it over the shards.
"""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from torchext._autograd import (
    Gradients,
    arrange_gradients,
    check_first_order,
    get_output_mask,
    load_arguments,
    run_and_save,
)
from torchext._operator import Operator
from torchext._records import Values
from torchext._row_statistics import RowOutputs
from torchext._sharding.collectives import VocabShard
from torchext._sharding.kernels import (
    ShardGradients,
    ShardKernels,
    ShardParams,
    allocate_merged_outputs,
    check_shard,
    check_tensors,
)
from torchext._torch_compat import get_fast_apply


class _ShardLossArguments(NamedTuple):
    input: Tensor
    params: ShardParams
    shard: VocabShard


def _infer_outputs(arguments: _ShardLossArguments) -> RowOutputs:
    input, params, shard = arguments
    check_shard(shard, params.weight, return_argmax=False)
    return allocate_merged_outputs(check_tensors(input, params._replace(weight=None)), params)


_SHARD_LOSS = Operator(
    "vocab_parallel_loss",
    _ShardLossArguments,
    RowOutputs,
    _infer_outputs,
    lambda arguments: ShardKernels(*arguments).compute_outputs(),
)


class VocabParallelLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *values: Any) -> Values:
        outputs = RowOutputs(*run_and_save(ctx, _SHARD_LOSS, values))
        ctx.set_materialize_grads(False)
        constants = [outputs.argmax, outputs.logsumexp]
        if _SHARD_LOSS.layout.unflatten(values).params.target is not None:
            constants.append(outputs.entropy)
        ctx.mark_non_differentiable(*(x for x in constants if x is not None))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, grad_values: Any, grad_entropy: Any, *_: Any) -> Gradients:
        if grad_values is None and grad_entropy is None:
            return arrange_gradients(ctx, {})
        check_first_order("a loss over sharded classes")
        (input, params, shard), saved_statistics = load_arguments(ctx)
        gradients = ShardKernels(input, params, shard).compute_gradients(
            saved_statistics,
            grad_values,
            grad_entropy,
            get_output_mask(ctx, ShardGradients._fields),
        )
        return arrange_gradients(ctx, gradients._asdict(), params.temperature_tensor, params.dim)


def raise_unsupported_transform(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a loss over sharded classes is first-order only: it does not work under torch.func or "
        "forward-mode AD"
    )


_SHARD_LOSS.register_gradient(
    get_fast_apply(VocabParallelLossFunction), raise_unsupported_transform
)


def compute_shard_loss(input: Tensor, params: ShardParams, shard: VocabShard) -> RowOutputs:
    return _SHARD_LOSS(_ShardLossArguments(input, params, shard))
