"""Runs the kernels of sharded classes without a process group."""

from itertools import accumulate

import torch

from torchext._sharding.collectives import VocabShard
from torchext._sharding.kernels import ShardKernels


def merge_shards(logits, sizes, params):
    """Return each shard's kernels, and the merged outputs."""
    kernels = []
    for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
        shard, local = VocabShard(start, sum(sizes)), params
        if params.target is not None and params.target.is_floating_point():
            local = params._replace(target=params.target.narrow(-1, start, size))
        kernels.append(ShardKernels(logits.detach().narrow(-1, start, size).clone(), local, shard))
    return kernels, kernels[0].merge(torch.stack([x.reduce() for x in kernels]))
