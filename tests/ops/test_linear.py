"""The chunked linear operators against the unfused float64 layer."""

import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import reference
from helpers.assertions import RELATIVE_TOLERANCE, assert_close, assert_matches_reference
from helpers.inputs import make_linear_inputs
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torchext
from torchext._linear.head import GradientSums


def to_float64_leaves(*tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


@pytest.mark.parametrize("chunk_size", [None, 1, 4])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_linear_cross_entropy(device, dtype, reduction, chunk_size):
    x, weight, bias, labels = make_linear_inputs(dtype=dtype)
    shared = {
        "reduction": reduction,
        "chunk_size": chunk_size,
        "rtol": 2 * RELATIVE_TOLERANCE[dtype],
    }
    assert_matches_reference("linear_cross_entropy", x, weight, labels, **shared)
    temperature = (torch.rand(3, 1, dtype=dtype) + 0.5).requires_grad_()
    options = {"weight": torch.rand(70), "label_smoothing": 0.1, "softcap": 4.0, "z_loss": 0.01}
    assert_matches_reference(
        "linear_cross_entropy",
        x,
        weight,
        labels,
        linear_bias=bias,
        temperature=temperature,
        **options,
        **shared,
    )


@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("return_entropy", [False, True])
def test_linear_log_prob(device, return_entropy, chunk_size):
    x, weight, bias, labels = make_linear_inputs()
    temperature = (torch.rand(3, 7) + 0.5).requires_grad_()
    shared = {"return_entropy": return_entropy, "chunk_size": chunk_size, "rtol": 2e-6}
    assert_matches_reference("linear_log_prob", x, weight, labels, **shared)
    index = torch.randint(70, (3, 7, 2, 2))
    assert_matches_reference(
        "linear_log_prob",
        x,
        weight,
        index,
        linear_bias=bias,
        temperature=temperature,
        softcap=3.0,
        **shared,
    )


@pytest.mark.parametrize("name", ["linear_cross_entropy", "linear_log_prob"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_dtypes(device, name, dtype):
    x, weight, bias, labels = make_linear_inputs(dtype=dtype)
    (result,) = assert_matches_reference(
        name, x, weight, labels, linear_bias=bias, chunk_size=5, rtol=3 * RELATIVE_TOLERANCE[dtype]
    )
    assert result.dtype == torch.float32


@pytest.mark.backends("cpu", "cuda")
def test_many_bfloat16_chunks_have_the_error_of_one(device):
    x, weight, _, labels = make_linear_inputs((1024,), 16, 50, torch.bfloat16)
    (float64_input,) = to_float64_leaves(weight)
    (expected,) = torch.autograd.grad(
        reference.linear_cross_entropy(x, float64_input, labels), float64_input
    )

    def compute_error(chunk_size):
        loss = torchext.linear_cross_entropy(x, weight, labels, chunk_size=chunk_size)
        return (torch.autograd.grad(loss, weight)[0] - expected).norm()

    assert compute_error(4) < 1.2 * compute_error(1024)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("trained", "matmul_count"), [((0, 1), 3), ((0,), 2), ((1,), 2), ((), 1)])
def test_matmul_count_follows_requires_grad(device, reduction, trained, matmul_count):
    *tensors, _, labels = make_linear_inputs()
    x, weight = (t.detach().requires_grad_(i in trained) for i, t in enumerate(tensors))
    with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        loss = torchext.linear_cross_entropy(x, weight, labels, reduction=reduction)
        if trained:
            loss.backward()
    assert (
        sum(event.name in ("aten::mm", "aten::addmm") for event in trace.events()) == matmul_count
    )
    assert_matches_reference("linear_cross_entropy", x, weight, labels, reduction=reduction)


def test_tied_weight_and_second_backward(device):
    _, weight, _, labels = make_linear_inputs()
    tokens, (float64_input,) = torch.randint(70, (3, 7)), to_float64_leaves(weight)
    (expected,) = torch.autograd.grad(
        reference.linear_cross_entropy(float64_input[tokens], float64_input, labels), float64_input
    )
    loss = torchext.linear_cross_entropy(weight[tokens], weight, labels)
    for scale in 1, 2, 3:
        (scale * loss).backward(retain_graph=scale < 3)
    assert_close(weight.grad, 6 * expected)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("chunk_size", [None, 600])
def test_autocast_with_a_loss_scale(device, dtype, reduction, chunk_size):
    *leaves, labels = make_linear_inputs((600,), 16, 5000)
    float64_input = to_float64_leaves(*leaves)
    with torch.autocast(device, dtype):
        loss = torchext.linear_cross_entropy(
            *leaves[:2], labels, linear_bias=leaves[2], reduction=reduction, chunk_size=chunk_size
        )
    expected = reference.linear_cross_entropy(
        *float64_input[:2], labels, linear_bias=float64_input[2], reduction=reduction
    )
    for pair in zip(
        torch.autograd.grad(65536 * loss.mean(), leaves),
        torch.autograd.grad(65536 * expected.mean(), float64_input),
        strict=True,
    ):
        assert pair[0].dtype == torch.float32
        assert_close(*pair, 4 * RELATIVE_TOLERANCE[dtype])


@pytest.mark.parametrize("row_shape", [(0,), (5,)])
@pytest.mark.parametrize("function", [torchext.linear_cross_entropy, torchext.linear_log_prob])
def test_every_label_ignored(device, function, row_shape):
    x, weight, bias, _ = make_linear_inputs(row_shape)
    result = function(x * torch.nan, weight, torch.full(row_shape, -100), linear_bias=bias).sum()
    assert result.item() == 0
    assert not any(g.any() for g in torch.autograd.grad(result, (weight, bias)))


# Each takes the module that implements it, then input, linear_weight and the labels.
VARIANTS = {
    **{
        reduction: lambda module, *arguments, reduction=reduction, **options: (
            module.linear_cross_entropy(*arguments, reduction=reduction, **options)
        )
        for reduction in ("mean", "sum", "none")
    },
    "log_prob": lambda module, *arguments, **options: module.linear_log_prob(*arguments, **options),
}


def compute_expected_gradients(variant, x, weight, labels, /, **options):
    """Of the sum of the reference's result, for x and weight."""
    leaves = to_float64_leaves(x, weight)
    result = VARIANTS[variant](reference, *leaves, labels, **options)
    return torch.autograd.grad(result.sum(), leaves)


def assert_gradients_close(actual, expected, scale=1):
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        assert_close(gradient, scale * expected_gradient, 2e-6)


@pytest.mark.parametrize("row_shape", [(), (5,), (3, 7)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_output_can_be_modified_in_place(device, variant, row_shape):
    x, weight, _, labels = make_linear_inputs(row_shape)
    result = VARIANTS[variant](torchext, x, weight, labels)
    assert result._base is None
    actual = torch.autograd.grad(result.mul_(3).sum(), (x, weight))
    assert_gradients_close(actual, compute_expected_gradients(variant, x, weight, labels), 3)


@pytest.mark.parametrize("index_shape", [(3, 7), (3, 7, 1), (3, 7, 2, 2)])
def test_log_prob_from_no_grad_can_be_modified_in_place(device, index_shape):
    x, weight, _, _ = make_linear_inputs()
    with torch.no_grad():
        results = torchext.linear_log_prob(
            x, weight, torch.randint(70, index_shape), return_entropy=True
        )
    assert all(result.sub_(x.sum()).requires_grad for result in results)


def compute_gradients(function, x, weight, *, is_decomposed):
    if is_decomposed:
        return torch.func.grad(function, (0, 1))(x, weight)
    return torch.autograd.grad(function(x, weight), (x, weight))


def replace_row(x, row_index, value):
    return x.detach().index_fill(0, torch.tensor(row_index), value).requires_grad_()


@pytest.mark.parametrize("is_decomposed", [False, True])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("class_weight", "label_smoothing"), [([1.0, 0.0, 2.0], 0.0), ([0.0, 0.0, 0.0], 0.1)]
)
def test_non_finite_row_of_class_weight_zero_has_no_effect(
    device, class_weight, label_smoothing, reduction, value, is_decomposed
):
    x, weight, _, _ = make_linear_inputs((4,), class_count=3)
    labels = torch.tensor([0, 2, 1, -100])
    options = {"weight": torch.tensor(class_weight), "label_smoothing": label_smoothing}

    def compute_loss(x, weight):
        return VARIANTS[reduction](torchext, x, weight, labels, chunk_size=3, **options).sum()

    non_finite_x = replace_row(x, 2, value)
    assert compute_loss(non_finite_x, weight) == compute_loss(x, weight)
    actual = compute_gradients(compute_loss, non_finite_x, weight, is_decomposed=is_decomposed)
    expected = compute_expected_gradients(reduction, x, weight, labels, **options)
    assert_gradients_close(actual, expected)


@pytest.mark.parametrize("options", [{"z_loss": 0.1}, {"label_smoothing": 0.1}], ids=repr)
def test_row_of_class_weight_zero_contributes_its_other_terms(device, options):
    x, weight, _, _ = make_linear_inputs((3,), class_count=3)
    options = {"weight": torch.tensor([1.0, 0.0, 2.0]), "rtol": 2e-6, **options}
    assert_matches_reference("linear_cross_entropy", x, weight, torch.arange(3), **options)


@pytest.mark.parametrize("is_decomposed", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
def test_ignored_nan_row_has_no_effect(device, variant, is_decomposed):
    x, weight, _, _ = make_linear_inputs((3,))
    labels = torch.tensor([5, -100, 7])
    actual = compute_gradients(
        lambda x, weight: VARIANTS[variant](torchext, x, weight, labels).sum(),
        replace_row(x, 1, torch.nan),
        weight,
        is_decomposed=is_decomposed,
    )
    assert_gradients_close(actual, compute_expected_gradients(variant, x, weight, labels))


@pytest.mark.parametrize("is_decomposed", [False, True])
@pytest.mark.parametrize("variant", ["none", "log_prob"])
def test_nan_row_with_zero_grad_output_has_no_effect(device, variant, is_decomposed):
    x, weight, _, _ = make_linear_inputs((3,))

    def compute_losses(x, weight):
        return VARIANTS[variant](torchext, x, weight, torch.tensor([5, 6, 7]))

    def differentiate(rows):
        return compute_gradients(
            lambda *inputs: compute_losses(*inputs)[rows].sum(),
            non_finite_x,
            weight,
            is_decomposed=is_decomposed,
        )

    non_finite_x = replace_row(x, 1, torch.nan)
    assert compute_losses(non_finite_x, weight).isnan().tolist() == [False, True, False]
    grad_input, grad_weight = differentiate(1)
    assert grad_input[1].isnan().all()
    assert grad_weight.isnan().all()
    actual = differentiate(slice(0, None, 2))
    expected = compute_expected_gradients(variant, x, weight, torch.tensor([5, -100, 7]))
    assert_gradients_close(actual, expected)


def test_saved_gradients_are_scaled_in_place(device):
    """Otherwise the backward pass would allocate a second gradient for linear_weight."""
    x, weight, _, labels = make_linear_inputs()
    loss = torchext.linear_cross_entropy(x, weight, labels, chunk_size=8)
    saved_addresses = [t.data_ptr() for t in loss.grad_fn.saved_tensors if t is not None]
    assert all(g.data_ptr() in saved_addresses for g in torch.autograd.grad(loss, (x, weight)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_hooks_that_deduplicate_saved_tensors(device, variant):
    """Two equal calls then unpack the same tensors, so neither backward pass may write them."""
    x, weight, _, labels = make_linear_inputs()
    cache = {}

    def pack(tensor):
        return cache.setdefault((tensor.dtype, repr(tensor.tolist())), tensor.detach())

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        first, second = (VARIANTS[variant](torchext, x, weight, labels).sum() for _ in range(2))
    actual = torch.autograd.grad(2 * first + 3 * second, (x, weight))
    assert_gradients_close(actual, compute_expected_gradients(variant, x, weight, labels), 5)


def run_with_selective_checkpoint(function, *arguments):
    operators = torch.ops.torchext.linear_cross_entropy, torch.ops.torchext.linear_log_prob
    context_fn = partial(create_selective_checkpoint_contexts, [op.default for op in operators])
    return checkpoint(function, *arguments, use_reentrant=False, context_fn=context_fn)


def run_with_offloading(function, *arguments):
    with torch.autograd.graph.save_on_cpu():
        return function(*arguments)


@pytest.mark.parametrize(
    ("run", "backward_count"),
    [
        pytest.param(lambda function, *arguments: function(*arguments), 3, id="default"),
        pytest.param(partial(checkpoint, use_reentrant=False), 3, id="checkpoint"),
        pytest.param(partial(checkpoint, use_reentrant=True), 3, id="reentrant"),
        pytest.param(run_with_offloading, 3, id="offloading"),
        # PyTorch allows one backward pass through a selective checkpoint.
        pytest.param(run_with_selective_checkpoint, 1, id="selective"),
    ],
)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("chunk_size", [8, None])
def test_repeated_backward(device, variant, run, backward_count, chunk_size):
    x, weight, _, labels = make_linear_inputs()
    expected = compute_expected_gradients(variant, x.tanh(), weight, labels)
    expected = expected[0] * (1 - x.double().tanh().square()), expected[1]
    loss = run(
        lambda x, weight: VARIANTS[variant](
            torchext, x.tanh(), weight, labels, chunk_size=chunk_size
        ).sum(),
        x,
        weight,
    )
    for index in range(backward_count):
        x.grad = weight.grad = None
        ((index + 2) * loss).backward(retain_graph=index + 1 < backward_count)
        assert_gradients_close((x.grad, weight.grad), expected, index + 2)


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize(
    ("row_count", "dtype", "chunk_size"),
    # The second keeps its logits although it has more rows than a default chunk.
    [(6, torch.float64, None), (140, torch.bfloat16, None), (20, torch.float32, 8)],
)
@pytest.mark.parametrize("variant", ["none", "log_prob"])
def test_every_backward_pass_multiplies_the_same_rows(
    device, variant, row_count, dtype, chunk_size
):
    """A matmul's rounding can depend on its shape, and `gradcheck` compares two passes' bits."""
    x, weight, _, labels = make_linear_inputs((row_count,), 96, 200, dtype)
    losses = VARIANTS[variant](
        torchext, x, weight, labels, chunk_size=chunk_size, skip_ignored_rows=True
    )
    grad_output = (torch.arange(row_count) % 2).to(losses.dtype)

    def run_backward_pass():
        with mock.patch.object(
            GradientSums, "accumulate", autospec=True, side_effect=GradientSums.accumulate
        ) as accumulate:
            gradients = torch.autograd.grad(losses, (x, weight), grad_output, retain_graph=True)
        all_rows = torch.arange(row_count)
        return [all_rows[call.args[1]] for call in accumulate.call_args_list], gradients

    torch.testing.assert_close(run_backward_pass(), run_backward_pass(), rtol=0, atol=0)


SHARED_INVALID_TYPES = [
    ("input", [1.0]),
    ("linear_weight", None),
    ("linear_bias", 1.0),
    ("ignore_index", 1.5),
    ("temperature", None),
    ("softcap", "1"),
    ("chunk_size", 2.0),
    ("logit_scale", None),
    ("logit_dtype", "float32"),
    ("skip_ignored_rows", "yes"),
]


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        *(("linear_cross_entropy", *case) for case in SHARED_INVALID_TYPES),
        ("linear_cross_entropy", "target", [0, 1]),
        ("linear_cross_entropy", "weight", [1.0]),
        ("linear_cross_entropy", "label_smoothing", None),
        ("linear_cross_entropy", "z_loss", None),
        ("linear_cross_entropy", "row_weight", [1.0]),
        ("linear_cross_entropy", "options", 8),
        *(("linear_log_prob", *case) for case in SHARED_INVALID_TYPES),
        ("linear_log_prob", "index", 0),
        ("linear_log_prob", "ignore_index", None),
        ("linear_log_prob", "return_entropy", "yes"),
    ],
    ids=str,
)
def test_type_error_names_the_argument(function, name, value):
    x, weight, _, labels = make_linear_inputs()
    label_name = "index" if function == "linear_log_prob" else "target"
    arguments = {"input": x, "linear_weight": weight, label_name: labels, name: value}
    with pytest.raises(TypeError, match=f"^{name} must be"):
        getattr(torchext, function)(**arguments)


@pytest.mark.parametrize("row_count", [0, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("shape", "dtype", "message"),
    [((5,), torch.float16, "one entry for each of 70"), ((70,), torch.int64, "int64")],
)
def test_invalid_class_weight_names_the_argument(shape, dtype, message, reduction, row_count):
    x, weight, _, labels = make_linear_inputs((row_count,), dtype=torch.float16)
    with pytest.raises(ValueError, match=f"^weight must.*{message}"):
        torchext.linear_cross_entropy(
            x, weight, labels, weight=torch.ones(shape, dtype=dtype), reduction=reduction
        )


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("variant", "chunk_size", "expected"),
    [
        (
            "mean",
            11,
            "linear_cross_entropy reduce_targets"
            + " cross_entropy_with_gradient_" * 2
            + " scale_rows_" * 2,
        ),
        (
            "log_prob",
            None,
            "reduce_targets log_prob log_prob log_prob_backward_",
        ),
    ],
)
@pytest.mark.usefixtures("fused_head")
def test_dispatch_trace_has_only_the_needed_operators(device, variant, chunk_size, expected):
    x, weight, _, labels = make_linear_inputs()
    options = {"temperature": torch.ones(3, 7), "chunk_size": chunk_size}
    with profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        VARIANTS[variant](torchext, x, weight, labels, **options).sum().backward()
    names = [event.name.partition("torchext::")[2] for event in trace.events()]
    assert list(filter(None, names)) == expected.split()


@pytest.mark.usefixtures("fused_head")
def test_batched_backward_pass_frees_the_kept_logits(device):
    x, weight, _, labels = make_linear_inputs((6,))
    losses = torchext.linear_cross_entropy(x, weight, labels, reduction="none")
    logits = weakref.ref(losses.grad_fn.kept_chunks[0].logits)
    torch.autograd.grad(losses, x, torch.eye(6), is_grads_batched=True)
    assert logits() is None


def test_transform_of_meta_tensors():
    x, weight, _, labels = (x.detach().to("meta") for x in make_linear_inputs())
    assert torch.func.grad(torchext.linear_cross_entropy)(x, weight, labels).shape == x.shape
