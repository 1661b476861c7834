"""top_log_probs against a stable sort of the float64 log-softmax."""

import math

import pytest
import torch
from helpers import reference
from helpers.assertions import assert_close, assert_values_equal
from helpers.strategies import Case
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor

import torchext as te

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]


def assert_matches_sort(x, k):
    log_probs, index = te.top_log_probs(x, k)
    expected, expected_index = reference.top_log_probs(x, k)
    assert torch.equal(index, expected_index)
    assert_close(log_probs, expected)


@given(data=st.data())
@settings(max_examples=50)
def test_generated_calls(device, data):
    case = Case(data, is_last_dim=True)
    x = case.draw_logits(case.draw_neg_inf_mask())
    k = min(case.choose_value("k", [1, 2, 5, 20, 70, 400]), case.class_count)
    options = case.draw_options(temperature=case.draw_temperature, softcap=lambda: 30.0)
    log_probs, index = te.top_log_probs(x, k, **options)
    assert (log_probs.dtype, index.dtype) == (case.compute_dtype, torch.int64)
    expected, expected_index = reference.top_log_probs(x, k, **options)
    assert_close(log_probs, expected, **case.tolerance)
    # A softcap can round two different logits to a tie.
    assert "softcap" in options or torch.equal(index, expected_index)
    leaves = [x, *(t for t in options.values() if isinstance(t, torch.Tensor))]
    grad_output = torch.randn_like(log_probs).masked_fill(expected.isinf(), 0)
    torch.testing.assert_close(
        torch.autograd.grad(log_probs, leaves, grad_output),
        torch.autograd.grad(te.log_prob(x, index, **options), leaves, grad_output),
        rtol=1e-2 if case.dtype.itemsize == 2 else 1e-4,
        atol=1e-4,
    )


def make_ordered_rows(class_count):
    """Rows whose largest logits are many, adjacent, equal or in the same lanes."""
    position, noise = torch.arange(class_count), torch.randn(class_count)
    ascending = position / class_count
    rows = [
        noise,
        ascending,
        -ascending,
        0 * noise,
        noise.round(),
        position % 256 / 256,
        ascending + 2 * (position % 8 == 3),
        ascending + 2 * (position % 2048 < 256),
        noise.masked_fill(position % 5000 != 7, -math.inf),
    ]
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("class_count", "k", "dtype"),
    [
        (50257, 20, torch.float32),
        (20001, 1, torch.bfloat16),
        (20480, 5, torch.float16),
        (9001, 33, torch.float64),
        (3001, 300, torch.float32),
    ],
)
def test_ordered_rows(device, class_count, k, dtype):
    assert_matches_sort(make_ordered_rows(class_count).to(dtype), k)


@pytest.mark.parametrize(("class_count", "k"), [(600_001, 3), (4500, 4500)])
def test_long_row_and_full_sort(device, class_count, k):
    """On a GPU, the first has several rounds of segments, and the second sorts in global memory."""
    assert_matches_sort(torch.randn(1, class_count) + torch.linspace(0, 3, class_count), k)


def test_row_does_not_depend_on_the_batch_or_threads(device, set_thread_count):
    x = torch.randn(4, 40_001)
    set_thread_count(1)
    log_probs, index = te.top_log_probs(x, 5)
    set_thread_count(2)
    assert all(map(torch.equal, te.top_log_probs(x[3].clone(), 5), (log_probs[3], index[3])))


@pytest.mark.parametrize("class_count", [4, 3000])
def test_non_finite_rows(device, class_count):
    x = torch.full((5, class_count), -math.inf)
    x[1:, -1] = 1
    x[1, -2], x[2, -2], x[4, -2] = math.nan, math.inf, 1
    nan_row, half = [math.nan] * 3, -math.log(2)
    expected = [nan_row, nan_row, nan_row, [0, -math.inf, -math.inf], [half, half, -math.inf]]
    last = class_count - 1
    for function in te.top_log_probs, torch.vmap(te.top_log_probs, (0, None)):
        log_probs, index = function(x, 3)
        assert_values_equal(log_probs, expected)
        assert index.tolist() == [[0, 1, 2]] * 3 + [[last, 0, 1], [last - 1, last, 0]]


def test_saturated_softcap_ties_to_the_lower_index(device):
    log_probs, index = te.top_log_probs(tensor([-math.inf, 500, math.inf, 900]), 4, softcap=2.0)
    assert_values_equal(log_probs, [-math.log(3)] * 3 + [-math.inf])
    assert index.tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((2, 5), 0), ((2, 0), 0)])
def test_empty_results(device, shape, k):
    x = torch.randn(shape, requires_grad=True)
    log_probs, index = te.top_log_probs(x, k)
    assert log_probs.shape == index.shape == (shape[0], k)
    assert torch.equal(torch.autograd.grad(log_probs.sum(), x)[0], torch.zeros(shape))


@pytest.mark.parametrize(("k", "error_type"), [(-1, ValueError), (6, ValueError), (1.0, TypeError)])
def test_invalid_k(k, error_type):
    with pytest.raises(error_type, match=r"^k must"):
        te.top_log_probs(torch.ones(2, 5), k)


@pytest.mark.backends("cpu", "emulator")
def test_invalid_temperature(device):
    with pytest.raises(ValueError, match=r"^temperature must .* at row 1"):
        te.top_log_probs(torch.ones(2, 5), 2, temperature=tensor([1.0, 0.0]))


@pytest.mark.backends("cuda")
def test_cuda_graph_reads_new_arguments(device):
    x, temperature = torch.randn(3, 50257), torch.ones(3)
    te.top_log_probs(x, 5, temperature=temperature)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        log_probs, index = te.top_log_probs(x, 5, temperature=temperature)
    x.normal_()
    temperature.uniform_(0.5, 2)
    graph.replay()
    expected, expected_index = reference.top_log_probs(x, 5, temperature=temperature)
    assert torch.equal(index, expected_index)
    assert_close(log_probs, expected)
