"""The fused head has one result, whether it keeps its logits, precomputes or recomputes."""

from functools import partial
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from helpers.assertions import RELATIVE_TOLERANCE, assert_close, assert_matches_reference
from helpers.inputs import make_linear_inputs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import torchext

ROW_COUNT, CLASS_COUNT = 12, 40


def compute_unfused(name, x, weight, bias, /, *others, reverse=False, **options):
    logits = F.linear(x, weight, bias)
    if name == "cross_entropy":
        return torchext.cross_entropy(logits, *others, **options)
    target = F.linear(*others, options.pop("target_linear_bias"))
    return torchext.softmax_js_div(
        logits, target, beta=int(reverse) if name == "kl_div" else 0.5, **options
    )


def assert_modes_match_unfused(name, leaves, others, options, upstream, tolerance_factor=4):
    """Compare wherever the unfused call has finite gradients."""
    expected_loss = compute_unfused(name, *leaves, *others, **options)
    grad_output = torch.full_like(expected_loss, upstream)
    expected = torch.autograd.grad(expected_loss, leaves, grad_output)
    is_finite = all(x.isfinite().all() for x in expected)
    dtype = leaves[0].dtype
    # The unfused call rounds each gradient by a logit to a multiple of float16's 2**-24.
    atol = 2**-22 if dtype == torch.float16 else 0
    rtol = tolerance_factor * max(RELATIVE_TOLERANCE[dtype], 2e-6)
    # One chunk keeps its logits for the first backward pass, and the second computes them again.
    for chunk_size in None, 5:
        loss = getattr(torchext, f"linear_{name}")(
            *leaves[:2], *others, linear_bias=leaves[2], chunk_size=chunk_size, **options
        )
        assert_close(loss, expected_loss, rtol)
        for is_retained in True, False:
            actual = torch.autograd.grad(loss, leaves, grad_output, retain_graph=is_retained)
            if not is_finite:  # GradScaler must see the overflow, unless more precision avoids it.
                assert abs(upstream) < inf or not all(x.isfinite().all() for x in actual)
                continue
            for pair in zip(actual, expected, strict=True):
                error, size = (x.double().norm() for x in (pair[0] - pair[1].double(), pair[1]))
                assert error <= rtol * size + atol * pair[0].numel() ** 0.5


@settings(max_examples=150)
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_modes_match_the_unfused_call(device, data, seed):
    def choose(label, *values):
        return data.draw(st.sampled_from(values), label=label)

    torch.manual_seed(seed)
    dtype = choose("dtype", torch.float16, torch.float32, torch.bfloat16)
    *leaves, labels = make_linear_inputs((ROW_COUNT,), 8, CLASS_COUNT, dtype)
    is_valid = torch.rand(ROW_COUNT) >= choose("ignored fraction", 0, 0.5, 1)
    temperatures = torch.logspace(-1, 2, ROW_COUNT).where(is_valid, 1e-9)
    options = {
        "reduction": choose("reduction", "mean", "sum", "none"),
        "row_mask": is_valid,
        "temperature": choose("temperature", 1.0, 0.1, 300.0, temperatures),
    }
    name = choose("name", "cross_entropy", "cross_entropy", "kl_div", "js_div")
    if name == "cross_entropy":
        soft_labels = torch.rand(ROW_COUNT, CLASS_COUNT).softmax(1).where(is_valid[:, None], 1e9)
        others = [choose("target", labels, labels.clamp_max(5), soft_labels)]
        class_weight = torch.rand(CLASS_COUNT).index_fill(0, torch.tensor(CLASS_COUNT - 1), 1e9)
        options |= {
            "row_weight": choose("row_weight", None, None, 1e-6, torch.where(is_valid, 1, 1e9)),
            "weight": choose("weight", None, None, class_weight),
            "z_loss": choose("z_loss", 0.0, 0.0, 1e-4, 50.0),
        }
    else:
        others = [torch.randn(n, 5).to(dtype) for n in (ROW_COUNT, CLASS_COUNT)]
        banned_logit = choose("target_linear_bias", 0, -1e4)
        options["target_linear_bias"] = (torch.arange(CLASS_COUNT) % 2 * banned_logit).to(dtype)
        options |= {"reverse": choose("reverse", False, True)} if name == "kl_div" else {}
    upstream = choose("upstream", 1.0, 0.0, 2.0**-12, 1e-20, -128.0, 65536.0, inf)
    assert_modes_match_unfused(name, leaves, others, options, upstream)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("chunk_size", [None, 5])
def test_no_valid_label_and_a_divisor_of_zero(device, dtype, chunk_size):
    """`Trainer` divides the sum by the number of valid labels."""
    *leaves, labels = make_linear_inputs(dtype=dtype)
    loss = torchext.linear_cross_entropy(
        *leaves[:2],
        labels.fill_(-100),
        linear_bias=leaves[2],
        reduction="sum",
        chunk_size=chunk_size,
    )
    assert not any(x.any() for x in torch.autograd.grad(loss / torch.tensor(0), leaves))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_nan_loss_with_an_upstream_gradient_of_zero(device, is_compiled):
    x, weight, _, labels = make_linear_inputs()

    def compute_loss(x, weight):
        return torchext.linear_cross_entropy(x * nan, weight, labels, chunk_size=5)

    if is_compiled:
        compute_loss = torch.compile(compute_loss, backend="aot_eager", fullgraph=True)
    loss = compute_loss(x, weight)
    assert loss.isnan()
    assert not torch.autograd.grad(loss, weight, torch.zeros(()))[0].any()


def test_weights_of_ignored_rows_do_not_affect_float16_gradients(device):
    *leaves, labels = make_linear_inputs((ROW_COUNT,), dtype=torch.float16)
    options = {"row_weight": torch.where(labels.index_fill_(0, torch.tensor(0), -100) < 0, 1e9, 1)}
    assert_modes_match_unfused("cross_entropy", leaves, [labels], options, 1.0)


def test_float16_reverse_divergence_with_large_log_ratios(device):
    *leaves, _ = make_linear_inputs((ROW_COUNT,), 8, CLASS_COUNT, torch.float16)
    teacher = [torch.randn(n, 5).half() for n in (ROW_COUNT, CLASS_COUNT)]
    options = {"target_linear_bias": (torch.arange(CLASS_COUNT) % 2 * -1e4).half(), "reverse": True}
    assert_modes_match_unfused("kl_div", leaves, teacher, options, 1.0)


def count_matmuls(compute, leaves):
    with FlopCounterMode(display=False) as counter:
        result = compute()
        torch.autograd.grad(result, leaves, torch.randn_like(result))
    return counter.get_total_flops() / (2 * ROW_COUNT * 8 * CLASS_COUNT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["linear_log_prob", "linear_cross_entropy", "linear_js_div"])
def test_per_row_values_of_a_frozen_head(device, name, dtype):
    x, weight, bias, labels = make_linear_inputs((3, 4), 8, CLASS_COUNT, dtype)
    is_divergence, is_float16 = name == "linear_js_div", dtype == torch.float16
    others = [torch.randn_like(t) for t in (x, weight)] if is_divergence else [labels]
    options = {"linear_bias": bias.detach(), "logit_scale": 0.8, "chunk_size": 5}
    options |= {"reduction": "none"} if name != "linear_log_prob" else {}
    options |= {"target_logit_scale": 0.3} if is_divergence else {}
    options["temperature"] = 0.7 if is_float16 else (torch.rand(3, 4) + 0.5).requires_grad_()
    arguments = x, weight.detach(), *others
    assert_matches_reference(name, *arguments, rtol=8 * RELATIVE_TOLERANCE[dtype], **options)
    compute = partial(getattr(torchext, name), *arguments, skip_ignored_rows=False, **options)
    assert count_matmuls(compute, x) == ((5 if is_float16 else 3) if is_divergence else 2)


def test_entropy_of_a_frozen_head_costs_matmuls_only_with_a_gradient(device):
    x, weight, _, labels = make_linear_inputs((ROW_COUNT,), 8, CLASS_COUNT)
    options = {"return_entropy": True, "chunk_size": 5, "skip_ignored_rows": False}
    compute = partial(torchext.linear_log_prob, x, weight.detach(), labels, **options)
    assert count_matmuls(lambda: compute()[0], x) == 2
    assert count_matmuls(lambda: compute()[1], x) == 4
    assert_matches_reference("linear_log_prob", *compute.args, **options)


def test_ignored_row_that_overflows_under_autocast(device):
    x, weight, _, labels = make_linear_inputs((ROW_COUNT,))
    x.data[0], labels[0] = 1e6, -100
    with torch.autocast(device, torch.float16):
        loss = torchext.linear_cross_entropy(x, weight, labels)
    assert torch.autograd.grad(loss, weight)[0].isfinite().all()
