"""Skipped rows, statistics, logit options and the divergences of the chunked linear operators."""

import pytest
import torch
import torch.nn.functional as F
from helpers import reference
from helpers.assertions import RELATIVE_TOLERANCE, assert_close, assert_matches_reference
from helpers.inputs import make_linear_inputs
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

import torchext
from torchext._linear import matmul

requires_torch_function = pytest.mark.skipif(
    not hasattr(F, "linear_cross_entropy"), reason="this torch has no linear_cross_entropy"
)


def make_teacher(x, class_count, dtype=torch.float32):
    return torch.randn(*x.shape[:-1], 5).to(dtype), torch.randn(class_count, 5).mul(0.5).to(dtype)


@settings(max_examples=60)
@given(data=st.data(), seed=st.integers(0, 2**16))
def test_random_options(device, data, seed):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(seed)
    row_shape, class_count = choose((9,), (3, 4), (1,), ()), choose(70, 5, 200)
    x, weight, bias, labels = make_linear_inputs(row_shape, 8, class_count, torch.float64)
    temperature = torch.rand(row_shape, dtype=x.dtype).add(0.5).requires_grad_()
    options = {
        "linear_bias": choose(None, bias),
        "temperature": choose(1.0, 0.6, temperature),
        "softcap": choose(None, 3.0),
        "skip_ignored_rows": choose(True, False),
        "chunk_size": choose(None, 2, 5),
    }
    name = choose("linear_cross_entropy", "linear_kl_div", "linear_js_div", "linear_log_prob")
    if name != "linear_log_prob":
        options["row_mask"] = choose(None, torch.rand(row_shape) < 0.6)
        options["reduction"] = choose("mean", "sum", "none")
    arguments = [labels]
    if name == "linear_cross_entropy":
        soft_labels = torch.rand(*row_shape, class_count, dtype=x.dtype, requires_grad=True)
        arguments = [choose(labels, soft_labels)]
        options |= {
            "weight": choose(None, torch.rand(class_count)),
            "row_weight": choose(1.0, torch.randn(row_shape).relu()),
            "label_smoothing": choose(0.0, 0.1),
            "z_loss": choose(0.0, 0.01),
            "logit_scale": choose(1.0, -0.7),
            "return_statistics": choose(True, False),
        }
    elif name == "linear_log_prob":
        options |= {"logit_scale": choose(1.0, 1.5), "return_entropy": choose(True, False)}
    else:
        arguments = make_teacher(x, class_count, x.dtype)
        options |= {
            "target_linear_bias": choose(None, torch.randn(class_count, dtype=x.dtype)),
            "target_softcap": choose(None, 2.0),
        }
        if name == "linear_kl_div":
            options["reverse"] = choose(False, True)
        else:
            options["beta"] = choose(0.3, 0.0, 1.0)
    assert_matches_reference(name, x, weight, *arguments, **options, rtol=1e-12, atol=1e-14)


@pytest.mark.memory_safety
@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize("class_count", [70, 2051])
def test_float32_kernels_overwrite_the_logits(device, class_count, chunk_size):
    x, weight, _, labels = make_linear_inputs((5,), 8, class_count)
    teacher, shared = make_teacher(x, class_count), {"chunk_size": chunk_size, "rtol": 3e-6}
    assert_matches_reference(
        "linear_cross_entropy", x, weight, labels, return_statistics=True, **shared
    )
    soft_labels = torch.rand(5, class_count, requires_grad=True)
    assert_matches_reference("linear_cross_entropy", x, weight, soft_labels, **shared)
    for beta in 0, 0.4, 1:
        assert_matches_reference("linear_js_div", x, weight, *teacher, beta=beta, **shared)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("is_fast", [False, True])
@pytest.mark.parametrize("chunk_size", [None, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("hidden_size", "class_count"), [(8, 70), (40, 70), (40, 6)])
def test_float32_logits(device, monkeypatch, hidden_size, class_count, dtype, chunk_size, is_fast):
    """Both ways to multiply on a CPU, whichever this one would select."""
    monkeypatch.setattr(matmul, "has_fast_cpu_matmul", lambda _: is_fast)
    x, weight, bias, labels = make_linear_inputs((21,), hidden_size, class_count, dtype)
    rtol = 4 * RELATIVE_TOLERANCE[dtype]
    options = {"linear_bias": bias, "logit_scale": 0.3, "chunk_size": chunk_size}
    assert_matches_reference("linear_cross_entropy", x, weight, labels, **options, rtol=rtol)
    options["logit_dtype"] = torch.float32
    float32_weight = (weight.detach() + torch.randn(weight.shape) * 1e-3).requires_grad_()
    for w in weight, float32_weight:
        (loss,) = assert_matches_reference(
            "linear_cross_entropy", x, w, labels, **options, rtol=rtol
        )
        assert_close(loss, reference.linear_cross_entropy(x, w, labels, **options))


@pytest.mark.backends("cpu")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("row_count", "class_count"), [(1, 600), (40, 70), (3, 40000)])
def test_16_bit_head_without_a_fast_matmul(device, monkeypatch, row_count, class_count, dtype):
    monkeypatch.setattr(matmul, "has_fast_cpu_matmul", lambda _: False)
    x, weight, bias, labels = make_linear_inputs((row_count,), 64, class_count, dtype)
    rtol = 4 * RELATIVE_TOLERANCE[dtype]
    (loss,) = assert_matches_reference(
        "linear_cross_entropy", x, weight, labels, linear_bias=bias, rtol=rtol
    )
    x, weight, bias = (tensor.float() for tensor in (x, weight, bias))
    with torch.autocast("cpu", dtype):
        assert torchext.linear_cross_entropy(x, weight, labels, linear_bias=bias) == loss
        with torch.no_grad():
            actual = torchext.linear_cross_entropy(x, weight, labels, linear_bias=bias)
    torch.testing.assert_close(actual, loss, rtol=rtol, atol=0)


@pytest.mark.backends("cpu", "cuda")
def test_float16_loss_scale_with_large_soft_labels_and_a_masked_nan(device):
    x, weight, _, _ = make_linear_inputs((6,), dtype=torch.float16)
    counts = torch.eye(6, 70) * 300
    row_weight = torch.tensor([1.0, 2.0, 0.5, 1.0, 1.0, torch.nan])
    loss = torchext.linear_cross_entropy(
        x, weight, counts, row_mask=torch.arange(6) < 5, row_weight=row_weight, chunk_size=2
    )
    expected_weight = weight.detach().double().requires_grad_()
    expected = reference.linear_cross_entropy(
        x[:5], expected_weight, counts[:5], row_weight=row_weight[:5]
    )
    actual, expected = map(torch.autograd.grad, (loss, expected), (weight, expected_weight))
    assert_close(actual[0], expected[0], 4 * RELATIVE_TOLERANCE[torch.float16])


@pytest.mark.backends("cpu", "cuda")
def test_teacher_of_another_dtype_gets_no_gradient(device):
    x, weight, _, _ = make_linear_inputs()
    teacher = [t.requires_grad_() for t in make_teacher(x, 70, torch.bfloat16)]
    loss = torchext.linear_kl_div(x, weight, *teacher, logit_dtype=torch.float32)
    assert_close(loss, reference.linear_kl_div(x, weight, *teacher))
    loss.backward()
    assert [t.grad is None for t in (x, weight, *teacher)] == [False, False, True, True]


# Each takes input, linear_weight and the valid rows, with the matmuls of one chunk and of several.
MASKED_CALLS = {
    "ignore_index": (
        lambda x, w, valid, **k: torchext.linear_cross_entropy(x, w, valid * 101 - 100, **k),
        (3, 3),
    ),
    "row_weight": (
        lambda x, w, valid, **k: torchext.linear_cross_entropy(
            x, w, valid.long(), row_weight=valid * 0.5, **k
        ),
        (3, 3),
    ),
    "log_prob": (
        lambda x, w, valid, **k: torchext.linear_log_prob(x, w, valid * 101 - 100, **k).sum(),
        (3, 4),
    ),
    "kl_div": (
        lambda x, w, valid, **k: torchext.linear_kl_div(x, w, x, -w, row_mask=valid, **k),
        (4, 4),
    ),
}


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("skip_ignored_rows", [True, False, None])
@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("name", MASKED_CALLS)
@pytest.mark.usefixtures("fused_head")
def test_flop_count_follows_the_rows_multiplied(device, name, chunk_size, skip_ignored_rows):
    x, weight, _, _ = make_linear_inputs((20,))
    call, matmul_counts = MASKED_CALLS[name]
    options = {"chunk_size": chunk_size, "skip_ignored_rows": skip_ignored_rows}
    trace, counter = profile(record_shapes=True), FlopCounterMode(display=False)
    for observer in trace, counter:  # The profiler would see a call again inside the mode.
        with observer:
            call(x, weight, torch.arange(20) % 4 == 1, **options).backward()
    shapes = [event.input_shapes for event in trace.events() if event.name == "aten::addmm"]
    executed = sum(2 * m * k * n for _, (m, k), (_, n), *_ in shapes)
    is_skipped = device == "cpu" if skip_ignored_rows is None else skip_ignored_rows
    expected = matmul_counts[bool(chunk_size)] * 2 * (5 if is_skipped else 20) * weight.numel()
    assert counter.get_total_flops() == executed == expected


def test_error_names_the_row_before_skipping():
    x, weight, _, _ = make_linear_inputs((4,))
    with pytest.raises(IndexError, match="got 70 at row 3"):
        torchext.linear_cross_entropy(x, weight, torch.tensor([-100, -100, 0, 70]))


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        ({"target_linear_weight": torch.zeros(71, 5)}, "must have the 70 classes of linear_weight"),
        ({"target_linear_weight": torch.zeros(70, 6)}, r"target_linear_weight must have shape"),
        ({"target_input": torch.zeros(21, 5)}, r"target_input must have the row shape \[3, 7\]"),
        ({"target_linear_bias": torch.zeros(5)}, "target_linear_bias must have one entry"),
        ({"target_softcap": -1.0}, "target_softcap must be None or a positive"),
        ({"logit_dtype": torch.bfloat16}, "logit_dtype must be None, the dtype of input"),
        ({"beta": 1.5}, r"beta must be in \[0, 1\]"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_invalid_divergence_argument_raises(replacement, message):
    x, weight, _, _ = make_linear_inputs()
    arguments = dict(
        zip(("target_input", "target_linear_weight"), make_teacher(x, 70), strict=True)
    )
    with pytest.raises(ValueError, match=message):
        torchext.linear_js_div(x, weight, **arguments | replacement)


@requires_torch_function
@pytest.mark.parametrize("row_shape", [(), (6,)])
@pytest.mark.parametrize("is_soft", [False, True])
def test_takes_the_calls_of_the_torch_function(is_soft, row_shape):
    x, weight, bias, labels = make_linear_inputs(row_shape, dtype=torch.float64)
    target = torch.rand(*row_shape, 70, dtype=x.dtype) if is_soft else labels.clamp_min(0)
    options = {
        "linear_bias": bias,
        "weight": torch.rand(70, dtype=x.dtype),
        "ignore_index": None,
        "options": torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2),
    }
    expected = F.linear_cross_entropy(x, weight, target, **options | {"options": None})
    assert_close(torchext.linear_cross_entropy(x, weight, target, **options), expected)


@requires_torch_function
def test_module_loads_the_state_dict_of_the_torch_module():
    options = {"bias": True, "label_smoothing": 0.1, "ignore_index": 3}
    expected = torch.nn.LinearCrossEntropyLoss(8, 70, weight=torch.rand(70), **options)
    module = torchext.nn.LinearCrossEntropyLoss(8, 70, weight=torch.ones(70), **options)
    module.load_state_dict(expected.state_dict())
    expected.load_state_dict(module.state_dict())
    x, labels = torch.randn(6, 8), torch.arange(6)
    assert isinstance(module, type(expected))
    assert_close(module(x, labels), expected(x, labels))


def test_module_passes_its_options():
    options = {"softcap": 2.0, "z_loss": 0.1, "logit_scale": 3.0, "temperature": 0.5}
    module = torchext.nn.LinearCrossEntropyLoss(8, 70, learn_temperature=True, **options)
    x, _, _, labels = make_linear_inputs()
    per_row = {"row_mask": torch.rand(3, 7) < 0.8, "row_weight": torch.rand(3, 7)}
    loss, statistics = module(x, labels, **per_row, return_statistics=True)
    expected, (argmax, _, _) = reference.linear_cross_entropy(
        x, module.linear.weight, labels, **options, **per_row, return_statistics=True
    )
    assert_close(loss, expected)
    assert torch.equal(statistics.argmax, argmax)
    assert list(module.state_dict()) == ["log_temperature", "linear.weight"]
    assert "temperature" in repr(module)


@pytest.mark.parametrize("chunk_size", [None, 8])
@pytest.mark.parametrize(("hidden_size", "class_count"), [(8, 70), (40, 70), (40, 6)])
def test_bfloat16_below_compute_capability_8(monkeypatch, hidden_size, class_count, chunk_size):
    """CPU tensors pose as CUDA ones. Like those GPUs, a CPU rejects addmm's `out_dtype`."""
    x, weight, bias, labels = make_linear_inputs((21,), hidden_size, class_count, torch.bfloat16)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    options = {"linear_bias": bias, "chunk_size": chunk_size}
    rtol = 4 * RELATIVE_TOLERANCE[torch.bfloat16]
    for logit_dtype in None, torch.float32:
        assert_matches_reference(
            "linear_cross_entropy", x, weight, labels, **options, logit_dtype=logit_dtype, rtol=rtol
        )
