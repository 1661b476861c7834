"""`support` in log_prob and linear_log_prob, and `return_support` in sample."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from helpers import reference
from helpers.assertions import RELATIVE_TOLERANCE, assert_close, assert_matches_reference
from helpers.inputs import DTYPES, make_linear_inputs, make_logits, pack_bitmask
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import torchext


def make_support(row_shape, width, class_count):
    """It has duplicates and padding anywhere. Return it, and an index within it for each row."""
    support = torch.randint(class_count, (*row_shape, width))
    index = support[..., width // 2].clone()
    is_padding = (torch.rand(support.shape) < 0.4) & (torch.arange(width) != width // 2)
    return support.where(~is_padding, -1 - support), index


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [-1, 0, 1])
@pytest.mark.memory_safety
def test_log_prob_matches_the_reference(device, dtype, dim):
    logits = make_logits(5, 4, 30, dtype=dtype).movedim(-1, dim).detach().requires_grad_()
    support, index = make_support((5, 4), 12, 30)
    index[0, 0] = -100
    temperature = (torch.rand(5, 4) + 0.5).unsqueeze(dim).requires_grad_()
    options = {"dim": dim, "temperature": temperature, "softcap": 4.0, "return_entropy": True}
    assert_matches_reference("log_prob", logits, index, support=support, **options)


@pytest.mark.parametrize("is_linear", [False, True])
@pytest.mark.parametrize("width", [0, 3])
@pytest.mark.memory_safety
def test_excluded_indices_and_empty_rows(device, is_linear, width):
    logits = torch.tensor([[0.0, 0.0, nan, 5.0]] * 3 + [[nan] * 4], requires_grad=True)
    support = torch.tensor([[1, 0, 1], [-1, -7, -1], [3, -1, 3], [0, 1, 2]])[:, :width]
    index = torch.tensor([[0, 3], [1, -100], [3, 0], [-100, -100]])
    options = {"support": support, "return_entropy": True}
    if is_linear:
        logits = logits.detach().nan_to_num(1).index_fill(0, torch.tensor(3), nan).requires_grad_()
        weight = torch.eye(400, 4, requires_grad=True)
        log_probs, entropy = torchext.linear_log_prob(logits, weight, index, **options)
    else:
        log_probs, entropy = torchext.log_prob(logits, index, **options)
    log_2, scale = torch.tensor(2.0).log().item(), float(width > 0)
    first, third = (-log_2, 0) if width else (-inf, -inf)
    expected = torch.tensor([[first, -inf], [-inf, 0], [third, -inf], [0, 0]])
    torch.testing.assert_close(log_probs, expected)
    torch.testing.assert_close(entropy, torch.tensor([log_2 * scale, 0, 0, 0]))
    log_probs.backward(torch.ones(4, 2))
    expected_gradient = F.pad(torch.tensor([[0.5, -0.5]]), (0, 2, 0, 3)) * scale
    torch.testing.assert_close(logits.grad, expected_gradient)
    assert not is_linear or weight.grad.isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("skip_ignored_rows", [False, True])
@pytest.mark.parametrize("class_count", [20, 900], ids=["matmul", "gather"])
def test_linear_log_prob_matches_the_reference(device, dtype, skip_ignored_rows, class_count):
    x, weight, bias, _ = make_linear_inputs(class_count=class_count, dtype=dtype)
    support, index = make_support((3, 7), 9, class_count)
    index = torch.stack([index, index.masked_fill(index % 2 == 0, -100)], -1)
    options = {"linear_bias": bias, "logit_scale": 0.7, "softcap": 5.0, "temperature": 0.8}
    options |= {"support": support.int(), "skip_ignored_rows": skip_ignored_rows, "chunk_size": 8}
    rtol = 4 * RELATIVE_TOLERANCE[dtype]
    assert_matches_reference(
        "linear_log_prob", x, weight, index, return_entropy=True, rtol=rtol, **options
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_frozen_layer_reads_only_the_support(device, dtype):
    x, weight, bias, _ = make_linear_inputs(class_count=900, dtype=dtype)
    support, index = make_support((3, 7), 9, 899)
    support, index = support + (support >= 0), index + 1
    weight, options = weight.detach(), {"linear_bias": bias.detach(), "logit_scale": 0.7}
    options |= {"support": support, "skip_ignored_rows": True}
    rtol = 4 * RELATIVE_TOLERANCE[dtype]
    assert_matches_reference("linear_log_prob", x, weight, index, rtol=rtol, **options)
    gradients = [
        torch.autograd.grad(torchext.linear_log_prob(x, w, index, **options).sum(), x)
        for w in (weight, weight.index_fill(0, torch.tensor(0), nan))
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_bfloat16_weight_gradient_is_summed_in_float32(device):
    x, weight = torch.ones(3000, 8).bfloat16(), torch.zeros(200, 8).bfloat16().requires_grad_()
    support = torch.tensor([3, 5]).expand(3000, 2)
    torchext.linear_log_prob(x, weight, support[:, 0], support=support).sum().backward()
    assert_close(weight.grad[3], torch.full((8,), 1500.0, dtype=torch.float64))


@pytest.mark.usefixtures("fused_head")
def test_work_follows_the_entries(device):
    x, weight, _, _ = make_linear_inputs((16,), class_count=2000)
    support = F.pad(torch.arange(64).view(16, 4), (0, 252), value=-1)
    with FlopCounterMode(display=False) as counter, torch.profiler.profile() as trace:
        options = {"support": support, "skip_ignored_rows": True}
        torchext.linear_log_prob(x, weight, support[:, 0], **options).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 64 * 8
    assert not {"aten::mm", "aten::addmm"} & {event.name for event in trace.events()}


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"support": torch.zeros(2, 3)}, ValueError, "support must have an integer dtype"),
        ({"support": torch.zeros(2).long()}, ValueError, r"support must have the row shape \[2\]"),
        ({"support": [[0], [1]]}, TypeError, "support must be a tensor"),
        ({"support": torch.tensor([[0, 1], [4, 1]])}, IndexError, "got 4 at row 1"),
        ({"index": torch.tensor([0, -1])}, IndexError, "got -1 at row 1"),
    ],
)
def test_invalid_arguments(device, changes, error, message):
    arguments = {"index": torch.tensor([0, 1]), "support": torch.tensor([[0], [1]])} | changes
    with pytest.raises(error, match=message):
        torchext.log_prob(torch.zeros(2, 4), **arguments)
    with pytest.raises(error, match=message):
        torchext.linear_log_prob(torch.zeros(2, 3), torch.zeros(4, 3), **arguments)


@pytest.mark.each_instruction_set
@pytest.mark.memory_safety
@settings(max_examples=40)
@given(
    class_count=st.sampled_from([1, 5, 32, 33, 700]),
    top_k=st.sampled_from([1, 3, 40]),
    top_p=st.sampled_from([None, 0.8]),
    min_p=st.sampled_from([None, 0.05]),
    softcap=st.sampled_from([None, 30.0]),
    has_bitmask=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_returned_support(device, class_count, has_bitmask, softcap, dtype, **filters):
    torch.manual_seed(class_count)
    logits = (2 * torch.randn(2, 3, class_count)).mul(4).round().div(4).to(dtype)  # It has ties.
    logits[0, 0, 1:], logits[0, 1, 0] = -inf, nan
    is_allowed = (torch.rand(logits.shape) < 0.5) | (torch.arange(class_count) == 0)
    masks = {"softcap": softcap, "bitmask": pack_bitmask(is_allowed) if has_bitmask else None}
    options = filters | masks | {"temperature": 0.7, "seed": 3, "offset": 0, "invalid_index": -100}
    samples, log_probs, support = torchext.sample(
        logits, 2, return_log_prob=True, return_support=True, **options
    )
    assert torch.equal(samples, torchext.sample(logits, 2, **options))
    assert torch.equal(support, torchext.sample(logits, return_support=True, **options)[1])

    capped = reference.cap_and_mask(logits, **masks)
    is_kept = reference.make_class_mask(capped, temperature=0.7, **filters)
    is_kept[0, 1] = False
    order = capped.argsort(dim=-1, descending=True, stable=True)
    expected = F.pad(order.where(is_kept.gather(-1, order), -1), (0, 40), value=-1)
    assert torch.equal(support, expected[..., : filters["top_k"]])
    scores = torchext.log_prob(logits, samples, support=support, temperature=0.7, softcap=softcap)
    torch.testing.assert_close(scores, log_probs.nan_to_num(0))


@pytest.mark.parametrize("top_k", [None, 0, torch.tensor(2)], ids=str)
def test_return_support_needs_an_integer_top_k(top_k):
    with pytest.raises(ValueError, match="return_support needs an integer top_k above 0"):
        torchext.sample(torch.zeros(2, 4), top_k=top_k, return_support=True)


def test_importance_ratio_of_a_filtered_bfloat16_rollout(device):
    hidden, weight, _, _ = make_linear_inputs((64,), 32, 3000, torch.bfloat16)
    options = {"top_k": 50, "top_p": 0.8, "return_log_prob": True, "return_support": True}
    tokens, sampler_log_probs, support = torchext.sample(
        F.linear(hidden, weight), temperature=0.9, **options
    )

    def compute_mean_ratio(support):
        scores = torchext.linear_log_prob(hidden, weight, tokens, temperature=0.9, support=support)
        return (scores - sampler_log_probs).exp().mean().item()

    assert compute_mean_ratio(support) == pytest.approx(1, abs=2e-3)
    assert compute_mean_ratio(None) < 0.8


def test_float16_gradients_with_a_small_logit_scale(device):
    x, weight = (torch.randn(n, 64).mul(12).half().requires_grad_() for n in (4, 1000))
    support = torch.arange(32).view(4, 8)
    options = {"support": support, "logit_scale": 1e-3}
    gradients = [
        torch.autograd.grad(3e-4 * f(x, weight, support[:, 0], **options).sum(), weight)[0]
        for f in (torchext.linear_log_prob, reference.linear_log_prob)
    ]
    assert (gradients[0].double() - gradients[1]).norm() < 0.05 * gradients[1].double().norm()


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_gradient_has_the_memory_format_of_the_logits(device, memory_format):
    logits = torch.randn(2, 5, 3, 4).contiguous(memory_format=memory_format).requires_grad_()
    support, index = make_support((2, 3, 4), 3, 5)
    log_probs = torchext.log_prob(logits, index, dim=1, support=support)
    assert torch.autograd.grad(log_probs.sum(), logits)[0].stride() == logits.stride()
