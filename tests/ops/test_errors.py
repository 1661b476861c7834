"""Invalid arguments and invalid data get an error that names the cause."""

import contextlib
import random
from math import inf, nan
from unittest import mock

import pytest
import torch
from helpers.op_cases import ROW_OP_CASES, OpRecorder, call_with_gradients, make_inputs
from helpers.subprocesses import run_python
from torch import ones, tensor

import torchext as te
from torchext._operator import Operator
from torchext._row_layout import RowLayout

pytestmark = pytest.mark.memory_safety


def make_indices(*shape):
    return torch.zeros(shape, dtype=torch.int64)


# Each gets logits of shape [2, 3].
INVALID_ARGUMENTS = [
    (lambda x: te.softmax(x.long()), ValueError, "input must be float16.*int64"),
    (lambda x: te.softmax(x.cfloat()), ValueError, "input must be float16.*[cC]omplex"),
    (
        lambda x: te.softmax(x, temperature=ones(2).cfloat()),
        ValueError,
        "temperature must be float",
    ),
    (
        lambda x: te.entropy(x, row_mask=ones(2).cfloat()),
        ValueError,
        "row_mask must have an integer",
    ),
    (lambda x: te.log_prob(x, ones(2).cfloat()), ValueError, "index must hold class indices"),
    (lambda x: te.softmax([1.0]), TypeError, "input must be a tensor"),
    (lambda x: te.softmax(x[None]), ValueError, "dim must be given"),
    (lambda x: te.softmax(x, 2), IndexError, r"dim must be in \[-2, 1\].*got 2"),
    (lambda x: te.softmax(x, dtype=torch.int32), ValueError, "dtype must be float16.*int32"),
    (lambda x: te.softmax(x, temperature=0), ValueError, "temperature must be finite and above 0"),
    (lambda x: te.softmax(x, temperature=nan), ValueError, "temperature.*got nan"),
    (lambda x: te.softmax(x, temperature=inf), ValueError, "temperature.*got inf"),
    (lambda x: te.softmax(x, temperature="1"), TypeError, "temperature must be a number"),
    (lambda x: te.softmax(x, temperature=ones(3)), ValueError, r"temperature.*\[2\].*\[3\]"),
    (lambda x: te.softmax(x.expand(2, 2, 3), -1, temperature=ones(2)), ValueError, "has its rank"),
    (lambda x: te.softmax(x, mask=ones(3)), ValueError, "mask must be boolean or integer"),
    (lambda x: te.softmax(x, mask=make_indices(2)), ValueError, r"mask must have.*got shape \[2\]"),
    (lambda x: te.softmax(x, lengths=ones(2)), ValueError, "lengths must have an integer"),
    (lambda x: te.softmax(x, lengths=1.5), TypeError, "lengths must be an integer"),
    (
        lambda x: te.cross_entropy(x, make_indices(3)),
        ValueError,
        r"target must have the row shape \[2\]",
    ),
    (
        lambda x: te.cross_entropy(x, make_indices(2, 3)),
        ValueError,
        "target must have the row shape",
    ),
    (lambda x: te.cross_entropy(x, ones(2)), ValueError, "shape of input.*means soft labels"),
    (lambda x: te.cross_entropy(x[None], make_indices(1, 2)), ValueError, "pass dim=-1"),
    (lambda x: te.linear_cross_entropy(x, x, make_indices(3)), ValueError, r"the logits \[2, 2\]"),
    (lambda x: te.linear_log_prob(x.half(), x, make_indices(2)), ValueError, "needs logit_dtype"),
    (lambda x: te.cross_entropy(x, make_indices(2).bool()), ValueError, "class indices, got bool"),
    (lambda x: te.cross_entropy(x, x, ignore_index=0), ValueError, "use row_mask"),
    (lambda x: te.cross_entropy(x, x, ones(2)), ValueError, "weight must have one entry for each"),
    (lambda x: te.cross_entropy(x, x, make_indices(3)), ValueError, "weight must be float16"),
    (lambda x: te.cross_entropy(x, x, ones(3).requires_grad_()), ValueError, "detach it"),
    (lambda x: te.cross_entropy(x, x, reduction="all"), ValueError, "reduction must be.*'all'"),
    (lambda x: te.cross_entropy(x, x, label_smoothing=2), ValueError, "label_smoothing must be in"),
    (lambda x: te.cross_entropy(x, x, softcap=0), ValueError, "softcap must be None or a positive"),
    (lambda x: te.cross_entropy(x, x, z_loss=-1), ValueError, "z_loss must be finite and at least"),
    (lambda x: te.cross_entropy(x, x, row_mask=ones(2)), ValueError, "row_mask must have an int"),
    (lambda x: te.cross_entropy(x, x, inplace_backward=True), ValueError, "shares no memory"),
    (
        lambda x: te.cross_entropy(x[0].expand(2, 3), make_indices(2), inplace_backward=True),
        ValueError,
        "overlap",
    ),
    (lambda x: te.cross_entropy_from_probs(x, x, eps=-1), ValueError, "eps must be finite"),
    (lambda x: te.log_prob(x, make_indices(3, 1)), ValueError, "index must have the row shape"),
    (lambda x: te.softmax_kl_div(x, x.T), ValueError, "target_logits must have the shape"),
    (lambda x: te.softmax_js_div(x, x, beta=1.5), ValueError, r"beta must be in \[0, 1\]"),
    (lambda x: te.multinomial(x, 4), ValueError, "at most the 3 classes without replacement"),
    (lambda x: te.multinomial(x, -1), ValueError, "num_samples must be at least 0"),
    (lambda x: te.multinomial(x, 1.0), TypeError, "num_samples must be an integer"),
    (lambda x: te.multinomial(x, dtype=torch.bool), ValueError, "dtype must be.*bool"),
    (lambda x: te.multinomial(x[0, 0]), ValueError, "at least one class"),
    (lambda x: te.sample(x[:, :0]), ValueError, "at least one class"),
    (lambda x: te.sample(x, temperature=-1), ValueError, "temperature must be finite and at least"),
    (lambda x: te.sample(x, top_p=1.5), ValueError, r"top_p must be in \[0, 1\], got 1.5"),
    (lambda x: te.sample(x, min_p=nan), ValueError, "min_p must be in"),
    (lambda x: te.sample(x, top_k=0.5), TypeError, "top_k must be an integer"),
    (lambda x: te.sample(x, top_k=ones(2)), ValueError, "top_k must have an integer"),
    (lambda x: te.sample(x, seed=1), ValueError, "seed and offset must be given together"),
    (lambda x: te.sample(x, seed=1, offset=-1), ValueError, "offset must be at least 0"),
    (lambda x: te.sample(x, log_prob_of="all"), ValueError, "log_prob_of must be"),
    (
        lambda x: te.linear_cross_entropy(x, x.T, make_indices(2)),
        ValueError,
        "linear_weight must have",
    ),
    (lambda x: te.linear_cross_entropy(x, x.double(), make_indices(2)), ValueError, "like input"),
    (
        lambda x: te.linear_cross_entropy(x, x, make_indices(3)),
        ValueError,
        "target must have the row",
    ),
    (lambda x: te.linear_cross_entropy(x, x, x), ValueError, "target must have the shape"),
    (
        lambda x: te.linear_cross_entropy(x, x, make_indices(2), chunk_size=0),
        ValueError,
        "chunk_size",
    ),
    (
        lambda x: te.linear_log_prob(x, x, make_indices(2), linear_bias=ones(3)),
        ValueError,
        "linear_bias",
    ),
    (
        lambda x: te.linear_log_prob(x, x, make_indices(3)),
        ValueError,
        "index must have the row shape",
    ),
    (lambda x: te.nn.Softmax(temperature=0), ValueError, "temperature must be finite"),
    (lambda x: te.nn.CrossEntropyLoss(reduction="all"), ValueError, "reduction must be"),
]


@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize(
    ("call", "error", "message"), INVALID_ARGUMENTS, ids=[x[2] for x in INVALID_ARGUMENTS]
)
def test_invalid_argument_raises(device, call, error, message, meta):
    with torch.device("meta" if meta else device), pytest.raises(error, match=message):
        call(ones(2, 3))


@pytest.mark.parametrize("name", ROW_OP_CASES)
def test_valid_call_runs_no_python_tensor_check(name):
    x, y, _ = make_inputs()
    with mock.patch.object(RowLayout, "__init__", side_effect=AssertionError):
        ROW_OP_CASES[name](x, y, 0.8).sum().backward()


def test_precondition_without_a_python_check_is_reported():
    x = ones(2, 3)
    with pytest.raises(ValueError, match=r"^failed precondition"):
        torch.ops.torchext.log_prob(x, None, None, None, ones(2), None, -1, -100, True, 1.0, 0.0)


def set_invalid_value(x, value):
    x = x.clone()
    x[1, -1] = value
    return x


# Each gets two rows of ones, and the second is invalid.
INVALID_DATA = [
    (lambda x: te.cross_entropy(x, tensor([0, x.shape[1]])), IndexError, "class index"),
    (lambda x: te.cross_entropy(x, tensor([0, -1])), IndexError, "class index"),
    (lambda x: te.cross_entropy(x, tensor([0, 2**40])), IndexError, "class index"),
    (
        lambda x: te.cross_entropy_from_probs(x, tensor([0, -2], dtype=torch.int8)),
        IndexError,
        "class index",
    ),
    (lambda x: te.log_prob(x, tensor([[0, 0], [0, 0.5]])), IndexError, "an integer in"),
    (lambda x: te.log_prob(x, tensor([0, nan])), IndexError, "an integer in"),
    (
        lambda x: te.linear_cross_entropy(x, x, tensor([0, 2]), chunk_size=1),
        IndexError,
        "class index",
    ),
    (lambda x: te.linear_log_prob(x, x, tensor([0, 2]), chunk_size=1), IndexError, "class index"),
    (
        lambda x: te.linear_log_prob(
            x, x, make_indices(2), temperature=tensor([1, 0]), chunk_size=1
        ),
        ValueError,
        "temperature",
    ),
    (lambda x: te.softmax(x, lengths=tensor([0, x.shape[1] + 1])), IndexError, "lengths must be"),
    (lambda x: te.softmax(x, lengths=tensor([0, -1])), IndexError, "lengths must be"),
    (lambda x: te.softmax(x, temperature=tensor([1.0, 0.0])), ValueError, "temperature must be"),
    (lambda x: te.entropy(x, temperature=tensor([1.0, nan])), ValueError, "temperature must be"),
    (
        lambda x: te.multinomial(set_invalid_value(x, -1e-3)),
        ValueError,
        "weights must be finite and at least",
    ),
    (lambda x: te.multinomial(set_invalid_value(x, nan), 2), ValueError, "weights must be finite"),
    (
        lambda x: te.multinomial(set_invalid_value(x, inf), 500, True),
        ValueError,
        "weights must be finite",
    ),
    (lambda x: te.multinomial(x * tensor([[1], [0]])), ValueError, "sum of the weights"),
    (
        lambda x: te.multinomial(set_invalid_value(x * tensor([[1], [0]]), 1), 2),
        ValueError,
        "positive weights",
    ),
    (
        lambda x: te.sample(set_invalid_value(x, nan), top_k=2),
        ValueError,
        "logits must contain a finite value",
    ),
    (
        lambda x: te.sample(set_invalid_value(x, inf), temperature=0),
        ValueError,
        "logits must contain",
    ),
    (lambda x: te.sample(x - tensor([[0], [inf]]), top_p=0.5), ValueError, "logits must contain"),
    (lambda x: te.sample(x, temperature=tensor([0.0, -1.0])), ValueError, "temperature must be"),
    (lambda x: te.sample(x, top_p=tensor([1.0, 1.5])), ValueError, "top_p must be"),
    (lambda x: te.sample(x, min_p=tensor([1.0, nan])), ValueError, "min_p must be"),
    (
        lambda x: te.sample(x, seed=make_indices(2), offset=tensor([0, -1])),
        ValueError,
        "offset must be",
    ),
    (
        lambda x: te.cross_entropy(x, tensor([0, 2**64 - 100], dtype=torch.uint64)),
        IndexError,
        "class index",
    ),
]


@pytest.mark.backends("cpu", "emulator")
@pytest.mark.parametrize("class_count", [3, 20_000])
@pytest.mark.parametrize(
    ("call", "error", "message"), INVALID_DATA, ids=[x[2] for x in INVALID_DATA]
)
def test_invalid_data_names_its_row(device, call, error, message, class_count):
    with pytest.raises(error, match=f"{message}.*, got .* at row 1"):
        call(ones(2, class_count))


# The transforms that replace the kernels with decompositions.
TRANSFORMS = {
    "vjp": torch.func.vjp,
    "jvp": lambda call, x: torch.func.jvp(call, (x,), (x,)),
    "vmap": lambda call, x: torch.func.vmap(call, randomness="different")(x[None]),
}


@pytest.mark.backends("cpu", "emulator")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize(
    ("call", "error", "message"), INVALID_DATA, ids=[x[2] for x in INVALID_DATA]
)
def test_decompositions_reject_invalid_data(device, call, error, message, transform):
    with pytest.raises(error, match=rf"{message}.*, got .* at row (1|\[0, 1\])"):
        TRANSFORMS[transform](call, ones(2, 3))


def test_vmap_checks_batched_data():
    x, labels, temperatures = ones(4, 2, 3), make_indices(4, 2), ones(4)
    loss = torch.func.vmap(lambda x, labels, t: te.cross_entropy(x, labels, temperature=t))
    with pytest.raises(ValueError, match=r"temperature must be.*got -1 at row \[2, 0\]"):
        loss(x, labels, temperatures.index_fill(0, tensor(2), -1))
    with pytest.raises(IndexError, match=r"class index.*got 3 at row \[0, 1\]"):
        loss(x, labels.index_fill(1, tensor(1), 3), temperatures)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, t: te.sample(x, temperature=t),
        lambda x, t: te.entropy(x, temperature=t),
        torch.func.grad(lambda x, t: te.entropy(x, temperature=t).sum()),
    ],
    ids=["sample", "entropy", "grad"],
)
def test_compiled_call_raises_the_eager_exception(call):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"^temperature must be.*got -1 at row 1"):
        compiled(ones(2, 3), tensor([1.0, -1.0]))


def test_kernel_error_has_exact_type_and_message(device):
    with pytest.raises(ValueError, match=r"^dtype int8 holds the indices of at most 128") as caught:
        te.sample(ones(4, 300), dtype=torch.int8)
    assert caught.type is ValueError


@pytest.mark.backends("cuda")
@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("cross_entropy(x, torch.tensor([0, 3000]))", "class index"),
        ("multinomial(x.index_fill(1, torch.tensor(2999), -1e-3))", "weights must be finite and"),
        ("sample(x.index_fill(1, torch.tensor(2999), torch.nan), top_k=2)", "logits must contain"),
    ],
)
def test_invalid_data_is_a_device_side_assertion(device, call, message):
    code = f"""
torch.set_default_device("cuda")
x = torch.ones(2, 3000)
torchext.{call}
torch.cuda.synchronize()
"""
    result = run_python(code)
    assert "device-side assert" in result.stderr
    assert message in result.stderr + result.stdout


def test_the_first_invalid_row_is_named_by_its_index():
    labels = make_indices(40, 50, 60)
    labels[31:, 7, 9] = 77
    with pytest.raises(IndexError, match=r"got 77 at row \[31, 7, 9\] with class_count = 5"):
        te.cross_entropy(ones(40, 5, 50, 60), labels)


def test_tensors_on_different_devices():
    with pytest.raises(ValueError, match="target must be on cpu like input, got meta"):
        te.cross_entropy(ones(2, 3), make_indices(2).to("meta"))


@pytest.mark.parametrize("storage_bytes", [0, 56])
@pytest.mark.parametrize(
    ("call", "name"),
    [
        (te.softmax, "input"),
        (te.sample, "logits"),
        (te.multinomial, "input"),
        (lambda x: te.cross_entropy(ones(3, 3), x), "target"),
        (lambda x: te.entropy(ones(3, 3, 2), temperature=x), "temperature"),
    ],
)
def test_freed_storage_raises(device, call, name, storage_bytes):
    base = ones(5, 3)
    view = base[2:]
    base.untyped_storage().resize_(storage_bytes)
    with pytest.raises(RuntimeError, match=f"^{name} needs a storage of 60 bytes"):
        call(view)


def test_sparse_input():
    with pytest.raises(
        NotImplementedError,
        match=r"dense CPU and CUDA tensors, but none of softmax for torch.sparse_coo",
    ):
        te.softmax(ones(2, 3).to_sparse())


def test_cpu_only_build_error_has_the_rebuild_command():
    """No CUDA tensor can be made without a GPU, so a fake one goes to the kernel that gets them."""
    with (
        torch._subclasses.FakeTensorMode(),
        pytest.raises(NotImplementedError, match="pip install"),
    ):
        Operator.instances["softmax"]._raise_missing_kernel(torch.empty(3, device="cuda"))


@pytest.mark.backends("cpu", "cuda")
def test_running_out_of_memory(device):
    x = ones(()).expand(2**30, 2**20)
    for call in te.softmax, lambda x: te.multinomial(x[0], 2**50, True):
        with pytest.raises(torch.OutOfMemoryError, match=r"out of memory.*tensor of shape"):
            call(x)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the stable ABI does not report the cause")
def test_another_allocation_failure_keeps_its_cause(device):
    with pytest.raises(RuntimeError, match=r"failed to allocate.*overflowed") as error:
        te.multinomial(ones(4, 2), 2**62, True)
    assert not isinstance(error.value, torch.OutOfMemoryError)


def test_running_out_of_workspace_memory():
    with pytest.raises(torch.OutOfMemoryError, match=r"out of memory.*thread workspace"):
        te.sample(ones(()).expand(2, 2**50))


def mutate_argument(value, choose_value):
    if isinstance(value, torch.Tensor) or value is None:
        x = ones(3) if value is None else value.detach()
        dtype = choose_value([torch.float16, torch.float32, torch.float64, torch.int8, torch.bool])
        return choose_value(
            [
                None,
                x[None],
                x.flatten()[1:],
                x.flatten()[:0],
                x.flatten()[:1],
                x.to(dtype),
                x * 1000,
                -x.double(),
                torch.stack([x, x], -1),
            ]
        )
    if isinstance(value, float):
        return choose_value([0.0, -1.0, nan, inf, 0.5])
    if isinstance(value, bool):
        return not value
    return choose_value([-5, -1, 0, 1, 2, 7, 100]) if isinstance(value, int) else value


@pytest.mark.backends("cpu", "emulator")
@pytest.mark.parametrize("name", ROW_OP_CASES)
def test_raw_operators_validate_mismatched_arguments(device, name):
    """Each call returns or raises. Under the sanitizers, none accesses memory out of bounds."""
    with OpRecorder() as record:
        call_with_gradients(ROW_OP_CASES[name], make_inputs(dtype=torch.float32))
    choose_value, error_count = random.Random(name).choice, 0
    for op, arguments, _ in 300 * record.calls:
        mutated = list(arguments)
        for position in {choose_value(range(len(mutated))) for _ in range(2)}:
            mutated[position] = mutate_argument(mutated[position], choose_value)
        error_count += 1
        # The last two come from a fake kernel that gets None for a required tensor.
        error_types = ValueError, IndexError, RuntimeError, TypeError, AttributeError
        with contextlib.suppress(*error_types), torch.no_grad():
            op(*mutated)
            error_count -= 1
    assert 0 < error_count < 300 * len(record.calls)


def test_sample_count_is_checked_before_the_allocation(device):
    with pytest.raises(ValueError, match="num_samples must be at most the 10 classes"):
        te.multinomial(ones(2, 10), 2**50)


@pytest.mark.backends("cpu", "cuda")
def test_running_out_of_memory_in_the_fused_head(device):
    x, weight = ones(2, 1), ones(1, 1).expand(2**44, 1)
    with pytest.raises(torch.OutOfMemoryError):
        te.linear_cross_entropy(x, weight, make_indices(2))
