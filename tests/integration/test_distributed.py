"""Real processes on loopback: gloo for the CPU, and NCCL where there are GPUs."""

import datetime
import os
from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import reference
from helpers.assertions import RELATIVE_TOLERANCE, assert_close
from helpers.inputs import DTYPES
from helpers.subprocesses import run_python
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from torchext._sharding import collectives
from torchext.distributed import (
    vocab_parallel_cross_entropy,
    vocab_parallel_linear_cross_entropy,
    vocab_parallel_linear_log_prob,
)

OPTIONS = [
    {},
    {"reduction": "none", "label_smoothing": 0.1, "softcap": 5.0},
    {"reduction": "sum", "z_loss": 0.01, "ignore_index": 3},
]


def make_batch(class_count, dtype=torch.float32):
    x, labels = (3 * torch.randn(4, 9, class_count)).to(dtype), torch.randint(class_count, (4, 9))
    return x.requires_grad_(), labels


def compare_with_reference(shard_sizes, dtype, options, *, pass_vocab_range):
    rank = dist.get_rank()
    logits, labels = make_batch(sum(shard_sizes), dtype)
    labels[0, 0] = options.get("ignore_index", -100)
    vocab_range = (
        {"vocab_start": sum(shard_sizes[:rank]), "vocab_size": sum(shard_sizes)}
        if pass_vocab_range
        else {}
    )
    temperature = (torch.rand(4, 1, dtype=torch.float64) + 0.5).requires_grad_()
    shard = logits.split(shard_sizes, -1)[rank]
    loss = vocab_parallel_cross_entropy(
        shard, labels, temperature=temperature, **vocab_range, **options
    )
    float64_input = logits.double()
    expected = reference.cross_entropy(
        float64_input, labels, dim=-1, temperature=temperature, **options
    )
    assert_close(loss, expected)
    losses = [torch.empty_like(loss) for _ in shard_sizes]
    dist.all_gather(losses, loss.detach())
    assert all(torch.equal(other, loss) for other in losses)
    actual = torch.autograd.grad(loss.sum(), (shard, temperature))
    expected_grads = torch.autograd.grad(expected.sum(), (float64_input, temperature))
    assert_close(actual[0], expected_grads[0].split(shard_sizes, -1)[rank], atol=1e-9)
    assert_close(actual[1], expected_grads[1], 1e-5)


def check_values(rank_count):
    for dtype in DTYPES:
        for options in OPTIONS:
            compare_with_reference([70] * rank_count, dtype, options, pass_vocab_range=False)
            compare_with_reference([5000, 0, 7][:rank_count], dtype, options, pass_vocab_range=True)


def check_shard_of_neg_inf_logits(rank_count):
    shard = torch.full((2, 4), -torch.inf if dist.get_rank() else 0.0, requires_grad=True)
    loss = vocab_parallel_cross_entropy(shard, torch.tensor([0, 3]))
    assert_close(loss, torch.tensor(4.0).log())
    assert torch.autograd.grad(loss, shard)[0].isfinite().all()


def check_dtensor(rank_count):
    logits, labels = make_batch(101)
    mesh = init_device_mesh(logits.device.type, (rank_count,))
    x = distribute_tensor(logits.detach(), mesh, [Shard(2)]).requires_grad_()
    loss, expected = (
        vocab_parallel_cross_entropy(x, labels),
        reference.cross_entropy(logits, labels, dim=-1),
    )
    loss.backward()
    assert_close(loss, expected)
    assert_close(x.grad.full_tensor(), torch.autograd.grad(expected, logits)[0])


def check_linear_heads(rank_count):
    """In bfloat16, these shards would select different chunks from their own class counts."""
    sizes, rank = [900, 0, 7][:rank_count], dist.get_rank()
    vocab_range = {"vocab_start": sum(sizes[:rank]), "vocab_size": sum(sizes)}
    labels = torch.randint(sum(sizes), (300,)).index_fill(0, torch.arange(0, 300, 3), -100)
    calls = [
        (vocab_parallel_linear_cross_entropy, reference.linear_cross_entropy, {"z_loss": 0.01}),
        (vocab_parallel_linear_log_prob, reference.linear_log_prob, {"softcap": 5.0}),
    ]
    for dtype, (function, expected_function, options) in product(DTYPES, calls):
        hidden, weight = torch.randn(300, 160) / 8, torch.randn(sum(sizes), 160)
        leaves = [x.to(dtype).requires_grad_() for x in (hidden, weight, torch.tensor(0.75))]
        hidden, weight, temperature = leaves
        shard, options = weight.split(sizes)[rank], options | {"temperature": temperature}
        loss = function(hidden, shard, labels, **vocab_range, **options)
        expected = expected_function(hidden, weight, labels, **options)
        rtol = 10 * RELATIVE_TOLERANCE[dtype]
        assert_close(loss, expected, rtol)
        gradients = torch.autograd.grad(loss.sum(), (hidden, shard, temperature))
        expected_gradients = list(torch.autograd.grad(expected.sum(), leaves))
        expected_gradients[1] = expected_gradients[1].split(sizes)[rank]
        for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
            assert_close(gradient, expected_gradient, rtol)


def check_three_matmuls_of_valid_rows(rank_count):
    hidden, weight = (torch.randn(rows, 8, requires_grad=True) for rows in (12, 20))
    labels = torch.tensor([1, -100, 5]).repeat(4)
    with FlopCounterMode(display=False) as counter:
        vocab_parallel_linear_cross_entropy(
            hidden, weight, labels, chunk_size=3, skip_ignored_rows=True
        ).backward()
    assert counter.get_total_flops() == 3 * 2 * 8 * weight.numel()


def check_linear_errors_reach_every_rank(rank_count):
    rank, hidden, labels = dist.get_rank(), torch.randn(4, 8), torch.arange(4)
    weight = torch.randn(20, 8)
    with pytest.raises(ValueError, match="the shards must cover"):
        vocab_parallel_linear_cross_entropy(hidden, weight[rank:], labels)
    with pytest.raises(IndexError, match=r"class index|rank 1 of the group"):
        vocab_parallel_linear_log_prob(hidden, weight, labels - 50 * (rank == 1))
    with pytest.raises(ValueError, match="ignore the same ones"):
        vocab_parallel_linear_log_prob(hidden, weight, labels.masked_fill(labels < rank, -100))


def check_one_collective(rank_count):
    def count_collectives(trace):
        return sum(event.name.startswith("c10d::") for event in trace.events())

    x, labels = make_batch(20)
    with profile() as forward:
        loss = vocab_parallel_cross_entropy(x, labels)
    with profile() as backward:
        loss.backward()
    assert (count_collectives(forward), count_collectives(backward)) == (1, 0)


def check_compile_and_second_order(rank_count):
    x, labels = make_batch(20)
    compiled = torch.compile(vocab_parallel_cross_entropy, fullgraph=True, backend="aot_eager")
    results = [f(x, labels) for f in (compiled, vocab_parallel_cross_entropy)]
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(y, x, retain_graph=True)[0] for y in results))
    with pytest.raises(RuntimeError, match="first-order only"):
        torch.autograd.grad(results[1], x, create_graph=True)


def check_every_rank_raises(rank_count):
    x, labels = make_batch(20)
    with pytest.raises(IndexError, match=f"class_count = {20 * rank_count}"):
        vocab_parallel_cross_entropy(x, labels + 20 * rank_count)
    with pytest.raises(IndexError, match=r"class index|rank 1 of the group"):
        vocab_parallel_cross_entropy(x, labels - 50 * (dist.get_rank() == 1))
    with pytest.raises(ValueError, match="the shards must cover"):
        vocab_parallel_cross_entropy(x[..., : 20 - dist.get_rank()], labels)


def check_any_kernel_error_reaches_every_rank(rank_count):
    x, labels = make_batch(20)
    x = x.detach()
    if dist.get_rank() == 1:
        x.untyped_storage().resize_(0)
    with pytest.raises((RuntimeError, IndexError), match=r"storage was freed|rank 1 of the group"):
        vocab_parallel_cross_entropy(x, labels)


def check_device_assertion_on_uneven_shards(rank_count):
    """Sends CPU tensors down the GPU's path, where `_assert_async` raises at once."""
    x, labels = make_batch(6)
    with mock.patch.object(collectives, "_check_statuses", collectives._assert_statuses):
        vocab_parallel_cross_entropy(x, labels)
        with pytest.raises(RuntimeError, match="the shards must cover"):
            vocab_parallel_cross_entropy(x[..., : 5 if dist.get_rank() else 6], labels)


def run_rank(rank, rank_count, device, store):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if device == "cuda":
        torch.cuda.set_device(rank)
        torch.set_default_device(device)
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(
        backend, f"file://{store}", datetime.timedelta(seconds=120), rank_count, rank
    )
    torch.manual_seed(0)
    check_values(rank_count)
    check_shard_of_neg_inf_logits(rank_count)
    check_dtensor(rank_count)
    check_linear_heads(rank_count)
    check_three_matmuls_of_valid_rows(rank_count)
    check_one_collective(rank_count)
    check_compile_and_second_order(rank_count)
    if device == "cpu":
        check_every_rank_raises(rank_count)
        check_any_kernel_error_reaches_every_rank(rank_count)
        check_linear_errors_reach_every_rank(rank_count)
        check_device_assertion_on_uneven_shards(rank_count)
    dist.destroy_process_group()


@pytest.mark.backends("cpu", "cuda")
def test_ranks_agree_with_one_process(device, tmp_path):
    rank_count = 3 if device == "cpu" else min(torch.cuda.device_count(), 3)
    torch.multiprocessing.spawn(run_rank, (rank_count, device, tmp_path / "store"), rank_count)


@pytest.mark.parametrize(
    ("ranges", "sizes", "expected"),
    [
        ([(0, 6), (6, 11)], [11, 11], True),
        ([(6, 11), (3, 3), (0, 6)], [11, 11, 11], True),
        ([(0, 6), (5, 10)], [12, 10], False),  # The defaults for 6 and 5 classes.
        ([(0, 6), (6, 11)], [11, 12], False),
        ([(0, 6), (5, 10)], [11, 11], False),
        ([(0, 11), (0, 11)], [11, 11], False),
        ([(1, 6), (6, 11)], [11, 11], False),
    ],
)
def test_shard_coverage(device, ranges, sizes, expected):
    assert collectives._is_tiling(*torch.tensor(ranges).T, torch.tensor(sizes)) == expected


@pytest.mark.backends("cuda")
def test_incomplete_shards_are_a_device_side_assertion(device):
    code = """
import os
import torch.distributed as dist
os.environ["NCCL_SOCKET_IFNAME"] = "lo"
torch.set_default_device("cuda")
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
torchext.distributed.vocab_parallel_cross_entropy(
    torch.zeros(1, 6), torch.tensor([0]), vocab_start=0, vocab_size=11
)
torch.cuda.synchronize()
"""
    assert "device-side assert" in run_python(code).stderr
