"""apply_penalties: values, invalid arguments, and the in-place form under PyTorch's features."""

import math

import pytest
import torch
from helpers import reference
from helpers.assertions import assert_close, assert_values_equal
from helpers.op_cases import OpRecorder
from helpers.strategies import LABEL_DTYPES, Case
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor

import torchext as te


def make_request(row_count=3, class_count=50, length=20, bias_count=6):
    """Return the logits, the token ids and every option as a tensor."""
    options = {
        "prompt_lengths": torch.randint(length + 1, (row_count,)),
        "repetition_penalty": torch.rand(row_count) + 1,
        "presence_penalty": torch.randn(row_count),
        "frequency_penalty": torch.randn(row_count),
        "bias_index": torch.randint(-1, class_count, (row_count, bias_count)),
        "bias_value": torch.randn(row_count, bias_count),
    }
    token_ids = torch.randint(-1, class_count, (row_count, length))
    return torch.randn(row_count, class_count), token_ids, options


@pytest.mark.memory_safety
@given(data=st.data())
@settings(max_examples=60)
def test_generated_calls(device, data):
    case = Case(data, is_last_dim=True)

    def draw_class_indices(name):
        shape = case.get_shape(case.choose_value(name, [1, 0, 5, 70]))
        dtype = case.choose_value("index dtype", LABEL_DTYPES)
        return case.draw_layout(torch.randint(-2, case.class_count, shape, dtype=dtype))

    def draw_penalty(low):
        if case.draw_flag("penalty is a tensor"):
            return case.draw_per_row(lambda shape: 2 * torch.rand(shape) + low)
        return low + 1.25

    x = case.draw_logits(case.draw_neg_inf_mask()).detach()
    token_ids = draw_class_indices("length")
    options = case.draw_options(
        prompt_lengths=lambda: case.draw_per_row(
            lambda shape: torch.randint(token_ids.shape[-1] + 1, shape)
        ),
        repetition_penalty=lambda: draw_penalty(0.25),
        presence_penalty=lambda: draw_penalty(-1),
        frequency_penalty=lambda: draw_penalty(-1),
        bias_index=lambda: draw_class_indices("bias count"),
    )
    if "bias_index" in options:
        options["bias_value"] = case.draw_layout(torch.randn(options["bias_index"].shape))
    original = x.clone()
    result = te.apply_penalties(x, token_ids, **options)
    assert torch.equal(x, original)
    assert (result.dtype, result.stride()) == (x.dtype, torch.empty_like(x).stride())
    assert_close(result, reference.apply_penalties(x, token_ids, **options))
    assert te.apply_penalties(x, token_ids, **options, inplace=True) is x
    assert torch.equal(x, result)


@pytest.mark.memory_safety
@pytest.mark.parametrize("token_id", [2, 2**40])
def test_token_without_a_logit_is_skipped(device, token_id):
    """A multimodal prompt has placeholders that the head never predicts."""
    result = te.apply_penalties(tensor([[2.0, 2.0]]), tensor([[token_id, 0]]), repetition_penalty=2)
    assert_values_equal(result, [[1, 2]])


def test_inplace_on_a_negated_view(device):
    x = torch.complex(torch.zeros(2), tensor([-2.0, -4.0])).conj().imag
    te.apply_penalties(x, tensor([1]), repetition_penalty=2, inplace=True)
    assert_values_equal(x.resolve_neg(), [2, 2])


def test_order_of_steps(device):
    result = te.apply_penalties(
        tensor([-1.0, 4.0, -2.0, 5.0, 7.0, 1.0, math.nan]),
        tensor([0, -1, 1, 1, 2, 1, -1]),
        prompt_lengths=3,
        repetition_penalty=2,
        presence_penalty=0.5,
        frequency_penalty=0.25,
        bias_index=tensor([0, 3, -1, 0, 5]),
        bias_value=tensor([1.0, 1.0, math.nan, 3.0, -math.inf]),
    )
    assert_values_equal(result, [1.5, 1.0, -4.75, 6.0, 7.0, -math.inf, math.nan])


@pytest.mark.memory_safety
@pytest.mark.parametrize(("class_count", "length"), [(128256, 2048), (50257, 9000), (7, 3000)])
def test_long_histories(device, class_count, length):
    """On a GPU, the table of 9000 tokens is in global memory."""
    x, token_ids, options = make_request(2, class_count, length, 300)
    assert_close(
        te.apply_penalties(x, token_ids, **options),
        reference.apply_penalties(x, token_ids, **options),
    )


def test_duplicate_biases_are_summed_in_order(device):
    values = torch.randn(2, 200, dtype=torch.float64) * 10 ** (16 * torch.rand(2, 200))
    index = torch.randint(3, (2, 200))
    expected = [[0.0] * 3, [0.0] * 3]
    for row in range(2):
        for class_index, value in zip(index[row].tolist(), values[row].tolist(), strict=True):
            expected[row][class_index] += value
    x = torch.zeros(2, 3, dtype=torch.float64)
    result = te.apply_penalties(x, index[:, :0], bias_index=index, bias_value=values)
    assert result.tolist() == expected


def test_16_bit_logits_are_rounded_once(device):
    x, token_ids, options = make_request(bias_count=40)
    result = te.apply_penalties(x.bfloat16(), token_ids, **options)
    expected = te.apply_penalties(x.bfloat16().float(), token_ids, **options).bfloat16()
    assert torch.equal(result, expected)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_logits(device, shape):
    assert te.apply_penalties(torch.ones(shape), torch.full((shape[0], 3), -1)).shape == shape


INVALID_DATA = [
    ("bias_index", 2**40, IndexError),
    ("prompt_lengths", 21, IndexError),
    ("prompt_lengths", -1, IndexError),
    ("repetition_penalty", 0, ValueError),
    ("repetition_penalty", math.inf, ValueError),
    ("presence_penalty", math.nan, ValueError),
    ("frequency_penalty", -math.inf, ValueError),
]


@pytest.mark.memory_safety
@pytest.mark.backends("cpu", "emulator")
@pytest.mark.parametrize(("name", "value", "error_type"), INVALID_DATA)
def test_invalid_data(device, backend, name, value, error_type):
    x, token_ids, options = make_request(row_count=100)
    options["token_ids"], original = token_ids, x.clone()
    options[name].view(100, -1)[98, -1] = value
    with pytest.raises(error_type, match=f"^{name} must .* at row 98"):
        te.apply_penalties(x, **options, inplace=True)
    assert backend == "emulator" or torch.equal(x, original)


@pytest.mark.parametrize(
    ("name", "value", "error_type"),
    [
        *INVALID_DATA[2:],
        ("token_ids", [[0]] * 3, TypeError),
        ("token_ids", torch.zeros(3, 20), ValueError),
        ("token_ids", torch.zeros(3, 20, dtype=torch.bool), ValueError),
        ("token_ids", torch.zeros(3, dtype=torch.int64), ValueError),
        ("token_ids", torch.zeros(2, 20, dtype=torch.int64), ValueError),
        ("token_ids", tensor(0).expand(3, 2**29), ValueError),
        ("bias_index", None, ValueError),
        ("bias_value", torch.zeros(3, 5), ValueError),
        ("bias_value", torch.zeros(3, 6, dtype=torch.int64), ValueError),
        ("presence_penalty", "1", TypeError),
        ("frequency_penalty", torch.zeros(4), ValueError),
        ("prompt_lengths", torch.zeros(3), ValueError),
    ],
)
def test_invalid_argument(name, value, error_type):
    x, token_ids, options = make_request()
    original = x.clone()
    with pytest.raises(error_type, match=f"^{name} "):
        te.apply_penalties(x, **options | {"token_ids": token_ids, name: value}, inplace=True)
    assert torch.equal(x, original)


def test_inplace_rejects_overlapping_rows():
    x, token_ids, options = make_request()
    expanded = x[:1].expand(3, -1)
    with pytest.raises(ValueError, match="do not overlap"):
        te.apply_penalties(expanded, token_ids, **options, inplace=True)
    assert_close(
        te.apply_penalties(expanded, token_ids, **options),
        reference.apply_penalties(expanded.contiguous(), token_ids, **options),
    )


def test_has_no_gradient():
    x, token_ids, options = make_request()
    assert not te.apply_penalties(x.requires_grad_(), token_ids, **options).requires_grad
    with pytest.raises(ValueError, match="do not require a gradient"):
        te.apply_penalties(x, token_ids, **options, inplace=True)


def test_inplace_increments_the_version_counter(device):
    x, token_ids, options = make_request()
    loss = (x * torch.ones_like(x, requires_grad=True)).sum()
    with OpRecorder() as recorder:
        te.apply_penalties(x, token_ids, **options, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    torch.library.opcheck(*recorder.calls[0][:2])


@pytest.mark.parametrize("inplace", [False, True])
def test_vmap(device, inplace):
    x, token_ids, options = make_request()
    expected = te.apply_penalties(x, token_ids, **options)
    result = torch.vmap(
        lambda x, token_ids, options: te.apply_penalties(x, token_ids, **options, inplace=inplace)
    )(x, token_ids, options)
    assert torch.equal(result, expected)
    assert torch.equal(x, expected) == inplace


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("position", [0, -1])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiled_inplace_call_on_a_view(device, position):
    """The view at position -1 has a symbolic storage offset."""
    torch.compiler.reset()

    def penalize(logits, token_ids, prompt_length, penalty):
        options = {"prompt_lengths": prompt_length, "repetition_penalty": penalty}
        te.apply_penalties(logits[:, position], token_ids, **options, inplace=True)

    compiled = torch.compile(penalize, fullgraph=True, dynamic=True)
    for step in range(4, 9):
        x, token_ids = torch.randn(3, 2, 50), torch.randint(50, (3, 10 + step))
        expected, version = x.clone(), x._version
        penalize(expected, token_ids, step, 1.1 + step / 10)
        compiled(x, token_ids, step, 1.1 + step / 10)
        assert torch.equal(x, expected)
        assert x._version > version


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("length", [20, 9000])
def test_cuda_graph_reads_new_arguments(device, length):
    x, token_ids, options = make_request(class_count=50257, length=length)
    te.apply_penalties(x, token_ids, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        te.apply_penalties(x, token_ids, **options, inplace=True)
    new_x, new_token_ids, new_options = make_request(class_count=50257, length=length)
    for static, new in zip(
        (x, token_ids, *options.values()),
        (new_x, new_token_ids, *new_options.values()),
        strict=True,
    ):
        static.copy_(new)
    graph.replay()
    assert_close(x, reference.apply_penalties(new_x, new_token_ids, **new_options))


@pytest.mark.slow
@pytest.mark.backends("cpu")
def test_matches_transformers_on_distilgpt2(device):
    transformers = pytest.importorskip("transformers")
    name = "distilbert/distilgpt2"
    text = "The cat sat on the mat, and the dog sat on the cat, and the mat sat on the"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        x = transformers.AutoModelForCausalLM.from_pretrained(name)(tokens).logits[0]
    x = x - x.mean(-1, keepdim=True) - 10  # This model's own logits are all negative.
    token_ids = tokens.expand(len(x), -1)
    assert 0 < (x.gather(-1, token_ids) > 0).float().mean() < 1
    biases = {(int(tokens[0, 1]),): 4.0, (int(tokens[0, 3]),): -math.inf, (1000,): -2.5}
    processors = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor(biases),
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
        ]
    )
    result = te.apply_penalties(
        x,
        token_ids,
        repetition_penalty=1.3,
        bias_index=tensor([*biases]).T.expand(len(x), -1),
        bias_value=tensor([*biases.values()]).expand(len(x), -1),
    )
    torch.testing.assert_close(result, processors(token_ids, x.clone()), rtol=3e-7, atol=0)
