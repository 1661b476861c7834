"""The kernels of sharded classes without a process group, so that the emulator runs them too."""

from math import inf, nan

import pytest
import torch
from helpers import reference
from helpers.assertions import assert_close
from helpers.shards import merge_shards

from torchext._ops.cross_entropy import parse_cross_entropy
from torchext._sharding.kernels import ShardParams

SHARD_SIZES = {"uneven": [2500, 0, 3, 97], "many": [5] * 70}
OPTIONS = [
    {},
    {"reduction": "none", "label_smoothing": 0.1, "softcap": 5.0},
    {"reduction": "sum", "z_loss": 0.01},
]


def make_logits(sizes):
    logits = 3 * torch.randn(4, 9, sum(sizes))
    return logits.requires_grad_(), (torch.rand(4, 9) + 0.5).requires_grad_()


@pytest.mark.parametrize("is_soft", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("sizes", SHARD_SIZES.values(), ids=SHARD_SIZES)
def test_cross_entropy(device, sizes, options, is_soft):
    logits, temperature = make_logits(sizes)
    target = torch.rand_like(logits) if is_soft else torch.randint(sum(sizes), (4, 9))
    keywords = {
        "weight": torch.rand(sum(sizes)),
        "row_mask": torch.rand(4, 9) > 0.2,
        "row_weight": torch.rand(4, 1),
    }
    params = parse_cross_entropy(
        logits,
        target,
        temperature=temperature.detach(),
        return_statistics=True,
        **keywords,
        **options,
    )
    kernels, merged = merge_shards(logits, sizes, ShardParams(**params._asdict()))
    leaves = [logits, temperature, *([target.requires_grad_()] if is_soft else [])]
    keywords |= options | {"dim": -1, "temperature": temperature, "return_statistics": True}
    expected, (argmax, logsumexp, entropy) = reference.cross_entropy(logits, target, **keywords)
    assert_close(merged.values, expected)
    assert_close(merged.logsumexp, logsumexp)
    assert_close(merged.entropy, entropy)
    if "softcap" not in options:  # It rounds close logits to ties.
        assert torch.equal(merged.argmax.long(), argmax)
    arguments = merged.saved_statistics, torch.ones(()), None, (True, is_soft, True)
    grad_input, grad_target, grad_temperature = zip(
        *(x.compute_gradients(*arguments) for x in kernels), strict=True
    )
    expected_gradients = torch.autograd.grad(expected.sum(), leaves)
    assert_close(torch.cat(grad_input, -1), expected_gradients[0])
    assert_close(sum(grad_temperature), expected_gradients[1], 1e-5)
    if is_soft:
        assert_close(torch.cat(grad_target, -1), expected_gradients[2])


@pytest.mark.parametrize("index_count", [0, 1, 3])
@pytest.mark.parametrize("sizes", SHARD_SIZES.values(), ids=SHARD_SIZES)
def test_log_prob_and_entropy_in_place(device, sizes, index_count):
    logits, temperature = make_logits(sizes)
    index = torch.randint(sum(sizes), (4, 9, index_count))
    index[0, :, :1] = -100
    params = ShardParams(
        index=index, temperature_tensor=temperature.detach(), return_statistics=True, softcap=5.0
    )
    kernels, merged = merge_shards(logits, sizes, params)
    expected = reference.log_prob(
        logits, index, temperature=temperature, softcap=5.0, return_entropy=True
    )
    assert_close(merged.values, expected[0])
    assert_close(merged.entropy, expected[1])
    grad_outputs = torch.randn_like(merged.values), torch.randn_like(merged.entropy)
    arguments = merged.saved_statistics, *grad_outputs, (True, False, True)
    grad_temperature = sum(x.compute_gradients(*arguments, is_inplace=True)[2] for x in kernels)
    expected_gradients = torch.autograd.grad(expected, (logits, temperature), grad_outputs)
    assert_close(torch.cat([x._input for x in kernels], -1), expected_gradients[0])
    assert_close(grad_temperature, expected_gradients[1], 1e-5)


@pytest.mark.parametrize("return_statistics", [False, True])
def test_ties_and_non_finite_shards(device, return_statistics):
    logits = torch.tensor(
        [[0, 1, 1, 1], [-inf, -inf, 0, 0], [-inf] * 4, [0, 0, nan, 0], [0, 0, 0, inf], [nan] * 4]
    )
    labels = torch.tensor([0, 3, 0, 0, 0, -100])
    _, merged = merge_shards(
        logits, [2, 2], ShardParams(labels, return_statistics=return_statistics)
    )
    expected = torch.nn.functional.cross_entropy(logits.double(), labels, reduction="none")
    assert_close(merged.values, expected)
    if return_statistics:
        assert merged.argmax.tolist() == [1, 2, -1, -1, -1, -1]
