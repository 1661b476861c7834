"""Huge inputs, many threads, and bitwise results that depend on neither."""

import math
from concurrent.futures import ThreadPoolExecutor

import cuda_emulator
import pytest
import torch
from helpers import reference
from helpers.assertions import assert_close, assert_matches_reference, assert_values_equal
from helpers.inputs import apply_layout, make_logits
from helpers.op_cases import ROW_OP_CASES, call_with_gradients
from helpers.subprocesses import run_python
from torch.utils._pytree import tree_leaves

import torchext

on_hardware = pytest.mark.backends("cpu", "cuda")


@on_hardware
@pytest.mark.slow
def test_more_than_two_to_the_31_elements(device):
    x = torch.zeros(16_385, 131_072, dtype=torch.bfloat16)
    labels = torch.full((16_385,), 131_071)
    assert_values_equal(torchext.cross_entropy(x, labels, reduction="none")[-1], math.log(131_072))
    x[-1, -1] = 1
    assert torchext.sample(x, temperature=0)[-1] == 131_071
    assert torchext.multinomial(x.view(-1)) == x.numel() - 1
    assert torchext.sample(x.view(-1), top_k=1) == x.numel() - 1
    assert_values_equal(
        torchext.log_prob(x.view(-1), torch.tensor(x.numel() - 1)), 1 - math.log(x.numel())
    )
    loss = torchext.cross_entropy(
        x.requires_grad_(), labels, reduction="sum", inplace_backward=True
    )
    assert_values_equal(torch.autograd.grad(loss, x)[0][-1, -2:], [2**-17, -1])


@on_hardware
def test_more_than_two_to_the_24_classes(device):
    class_count = 2**24 + 77
    x = make_logits(1, class_count)
    assert_matches_reference("softmax", x)
    assert_matches_reference("cross_entropy", x, torch.tensor([class_count - 2]))
    weights = torch.zeros(class_count)
    weights[-4:] = 1
    assert sorted(torchext.multinomial(weights, 4).tolist()) == list(
        range(class_count - 4, class_count)
    )
    assert torchext.sample(weights, 200, top_k=3).unique().tolist() == list(
        range(class_count - 4, class_count - 1)
    )


@on_hardware
def test_mean_of_millions_of_rows(device):
    x, labels = torch.randn(4_000_000, 2), torch.randint(2, (4_000_000,))
    assert_close(torchext.cross_entropy(x, labels), reference.cross_entropy(x, labels))


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32, torch.float32], ids=str)
@pytest.mark.parametrize("dim", [0, 1])
def test_log_prob_gradient_with_sorted_labels(device, dim, index_dtype):
    index = torch.randint(40_000, (7, 300))
    index[:, ::7], index[:, 1::9], index[:, 2], index[:, 3] = 20_000, 8191, 0, 39_999
    x, index = (y.movedim(1, dim).contiguous() for y in (torch.randn(7, 40_000), index))
    assert_matches_reference(
        "log_prob", x.requires_grad_(), index.to(index_dtype), dim=dim, ignore_index=20_000
    )


@pytest.mark.backends("emulator")
@pytest.mark.parametrize(
    "call",
    [
        lambda x, count: torchext.log_prob(x, torch.randint(len(x), (count,))),
        lambda x, count: torchext.multinomial(x, count, True, return_log_prob=True)[1],
    ],
    ids=["log_prob", "multinomial"],
)
def test_backward_work_is_not_classes_times_labels(device, call):
    """`python bench scaling` has the times."""
    x, label_count = torch.rand(2_000_000, requires_grad=True), 1000
    loss = call(x, label_count).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    # A tile finds its sorted labels by bisection.
    assert "aten::sort" in {event.name for event in profile.events()}
    # Every thread of the row sums over all its labels.
    assert cuda_emulator.pop_launch_log()[-1].group_size * label_count <= 2 * len(x)


@pytest.mark.parametrize(
    "call", ["softmax(x)", "cross_entropy(x, x)", "sample(x)", "sample(x, 10_000)"]
)
def test_worker_threads_do_not_inherit_flush_to_zero(call):
    code = f"""
torch.set_num_threads(2)
x = torch.randn(1, 128_256)
torchext.{call}
print((torch.full((2**20,), 1e-40) * 1).view(torch.int32).count_nonzero().item())
"""
    result = run_python(code)
    assert result.stdout.split() == [str(2**20)], result.stderr


def test_caller_flush_to_zero_mode_is_preserved():
    if not torch.set_flush_denormal(True):
        pytest.skip("the processor cannot flush subnormal numbers")
    try:
        torchext.softmax(torch.randn(1, 128_256))
        assert (torch.tensor(1e-30) * 1e-10).view(torch.int32) == 0
    finally:
        torch.set_flush_denormal(False)


def compute_per_row_results(x, y, labels):
    x = x.detach().requires_grad_()
    results = [
        torchext.softmax(x, temperature=0.7),
        torchext.log_softmax(x),
        torchext.cross_entropy(x, labels, reduction="none", softcap=4.0),
        torchext.cross_entropy(x, y.abs(), reduction="none"),
        torchext.entropy(x),
        torchext.softmax_kl_div(x, y, reduction="none"),
        torchext.softmax_js_div(x, y, reduction="none"),
        torchext.filtered_softmax(x, top_p=0.9),
    ]
    return results + [torch.autograd.grad(result, x, result)[0] for result in results]


@pytest.mark.each_instruction_set
@pytest.mark.parametrize("layout", ["contiguous", "permuted"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("row_count", "class_count"), [(3000, 3), (3000, 10), (300, 130), (37, 5000), (3, 70_001)]
)
def test_bitwise_invariant_to_thread_count_and_batch(
    set_thread_count, row_count, class_count, dtype, layout
):
    x, y = (apply_layout(torch.randn(row_count, class_count).to(dtype), layout) for _ in range(2))
    labels = torch.randint(class_count, (row_count,))
    set_thread_count(1)
    expected, mean = compute_per_row_results(x, y, labels), torchext.cross_entropy(x, labels)
    # One row's result is contiguous whatever its input, which is another layout for backward.
    batches = [slice(None), slice(1, 20)] + [slice(1, 2)] * (layout == "contiguous")
    for count in 2, 5:
        set_thread_count(count)
        assert torchext.cross_entropy(x, labels) == mean
        for batch in batches:
            actual = compute_per_row_results(x[batch], y[batch], labels[batch])
            torch.testing.assert_close(actual, [z[batch] for z in expected], rtol=0, atol=0)


def run_all_ops(seed, has_backward=True):
    generator = torch.Generator().manual_seed(seed)
    shape = 2 + seed % 5, 10 * 3 ** (seed % 9)
    arguments = [torch.randn(shape, generator=generator).requires_grad_() for _ in range(2)]
    calls = [lambda x, y, call=call: call(x, y, 0.7) for call in ROW_OP_CASES.values()]
    results = [call_with_gradients(f, arguments) if has_backward else f(*arguments) for f in calls]
    return torch.cat([x.detach().flatten() for x in tree_leaves(results)])


def test_calls_from_many_python_threads():
    expected = list(map(run_all_ops, range(18)))
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(run_all_ops, range(18))), expected)


class ResultDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, seed):
        # Autograd rejects a forked process once it has threads for a GPU, even a fake one.
        return run_all_ops(seed, has_backward=False), torchext.multinomial(torch.ones(1000), 8)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    # The thread pool is running before the fork.
    expected = [run_all_ops(seed, has_backward=False) for seed in range(9)]
    loader = torch.utils.data.DataLoader(
        ResultDataset(), None, num_workers=2, multiprocessing_context=start, timeout=200
    )
    results, samples = zip(*loader, strict=True)
    torch.testing.assert_close(results, expected)
    assert len(torch.stack(samples).unique(dim=0)) == 9
