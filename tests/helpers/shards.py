"""Runs the kernels of sharded classes without a process group."""

from itertools import accumulate

import torch

from torchext.distributed._collectives import VocabShard
from torchext.distributed._shard_kernels import ShardKernels


def merge_shards(logits, sizes, tensors, options, with_statistics=True):
    """Return each shard's kernels, and the merged outputs."""
    kernels = []
    for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
        shard, local = VocabShard(start, sum(sizes), ""), tensors
        if tensors.target is not None and tensors.target.is_floating_point():
            local = tensors._replace(target=tensors.target.narrow(-1, start, size))
        input = logits.detach().narrow(-1, start, size).clone()
        kernels.append(ShardKernels(input, local, -1, shard, options))
    states = torch.stack([x.reduce(with_statistics) for x in kernels])
    return kernels, kernels[0].merge(states, with_statistics)
