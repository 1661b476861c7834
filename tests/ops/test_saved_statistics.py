"""Every element of every operator output is defined, including those of ignored rows."""

from math import inf, nan

import pytest
import torch
from helpers.op_cases import OpRecorder, concatenate_outputs
from helpers.shards import merge_shards
from torch.utils._pytree import tree_leaves

import torchext as te
from torchext._sharding.kernels import ShardParams


def reduce_shard(x, labels, is_valid):
    params = ShardParams(labels, return_statistics=True, label_smoothing=0.1)
    return merge_shards(x, [x.shape[1]], params)


CASES = {
    "hard_labels": lambda x, labels, is_valid: te.cross_entropy(x, labels, label_smoothing=0.1),
    "soft_labels": lambda x, labels, is_valid: te.cross_entropy(x, x, row_mask=is_valid),
    "log_prob": lambda x, labels, is_valid: te.log_prob(x, labels, return_entropy=True),
    "entropy": lambda x, labels, is_valid: te.entropy(x, row_mask=is_valid),
    "kl_div": lambda x, labels, is_valid: te.softmax_kl_div(x, 2 * x, row_mask=is_valid),
    "js_div": lambda x, labels, is_valid: te.softmax_js_div(x, 2 * x, row_mask=is_valid),
    "shards": reduce_shard,
}


@pytest.mark.parametrize("class_count", [5, 3000])
@pytest.mark.parametrize("name", CASES)
def test_outputs_of_ignored_rows_are_finite_and_constant(device, name, class_count):
    x, is_valid = torch.randn(3, class_count), torch.tensor([True, False, True])
    outputs = []
    for value in 1.0, nan, inf, -inf:
        x[1] = value
        with OpRecorder() as recorder:
            CASES[name](
                x.detach().requires_grad_(name != "shards"), torch.tensor([1, -100, 2]), is_valid
            )
        tensors = tree_leaves([call.outputs for call in recorder.calls])
        outputs.append(concatenate_outputs(x for x in tensors if x is not None))
        assert outputs[-1].isfinite().all()
        assert torch.equal(outputs[-1], outputs[0])
