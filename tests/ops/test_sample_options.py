"""softcap, bitmask and invalid_index of sample and filtered_softmax."""

import math

import cuda_emulator
import pytest
import torch
from helpers import reference
from helpers.assertions import (
    RELATIVE_TOLERANCE,
    assert_close,
    assert_distribution,
    assert_matches_reference,
)
from helpers.inputs import DTYPES, LAYOUTS, apply_layout, pack_bitmask

import torchext

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]

SEED = {"seed": 3, "offset": 5}


def make_bitmask(*shape, density=0.5):
    """Allows at least one class of each row."""
    scores = torch.rand(shape)
    return pack_bitmask((scores < density) | (scores == scores.amin(-1, keepdim=True)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("class_count", "density"), [(1, 1), (31, 0.5), (64, 1), (1001, 0.9), (5003, 0.01)]
)
def test_filtered_softmax(device, class_count, density, dtype):
    # Rounded logits have ties at the threshold.
    x = (3 * torch.randn(2, class_count)).round().to(dtype).requires_grad_()
    bitmask, rtol = make_bitmask(2, class_count, density=density), 4 * RELATIVE_TOLERANCE[dtype]
    for options in (
        {"bitmask": bitmask, "top_k": 9},
        {"softcap": 4.0, "min_p": 0.1},
        {"bitmask": bitmask, "softcap": 4.0, "temperature": 0.7, "top_p": 0.83},
    ):
        (probs,) = assert_matches_reference("filtered_softmax", x, **options, rtol=rtol, atol=1e-9)
        assert probs.dtype == dtype


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("filters", [{}, {"top_k": 12, "softcap": 2.0}, {"top_p": 0.9}], ids=str)
@pytest.mark.parametrize(
    ("class_count", "density", "sample_count"), [(40, 0.5, 2000), (9001, 0.1, 200)]
)
def test_samples_follow_the_filtered_softmax(
    device, class_count, density, sample_count, filters, dtype
):
    x = (1.5 * torch.randn(class_count)).to(dtype)
    options = {"bitmask": make_bitmask(class_count, density=density), **filters}
    assert_distribution(
        torchext.sample(x.expand(8, -1), sample_count, **options),
        reference.filtered_softmax(x, **options),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_each_bit_selects_its_class(device, dtype):
    """The bits past the last class are set, and classes that are not allowed have NaN."""
    is_allowed = torch.eye(70, dtype=torch.bool)
    bitmask = ~pack_bitmask(~is_allowed)
    x = torch.zeros(70, 70, dtype=dtype).masked_fill(~is_allowed, math.nan)
    assert torch.equal(torchext.sample(x, bitmask=bitmask), torch.arange(70))
    assert torch.equal(torchext.filtered_softmax(x, bitmask=bitmask), is_allowed.to(dtype))


def test_softcap_caps_infinity(device):
    x = torch.tensor([math.inf, 0, -math.inf])
    assert_distribution(torchext.sample(x, 2000, softcap=1.0), torch.tensor([math.e, 1, 0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("log_prob_of", ["filtered", "tempered", "raw"])
def test_log_prob(device, log_prob_of, dtype):
    x = (3 * torch.randn(5, 700)).to(dtype).requires_grad_()
    filters, options = {"temperature": 0.7, "top_k": 20}, {"softcap": 6.0}
    options["bitmask"] = make_bitmask(5, 700)
    samples, log_prob = torchext.sample(
        x, 3, **filters, **options, **SEED, return_log_prob=True, log_prob_of=log_prob_of
    )
    assert torch.equal(samples, torchext.sample(x, 3, **filters, **options, **SEED))
    applied = {"filtered": filters, "tempered": {"temperature": 0.7}, "raw": {}}[log_prob_of]
    float64_input, grad_output = x.detach().double().requires_grad_(), torch.randn_like(log_prob)
    probs = reference.filtered_softmax(float64_input, **applied, **options)
    expected = probs.gather(-1, samples).log()
    assert_close(log_prob, expected)
    assert_close(
        *torch.autograd.grad(log_prob, x, grad_output),
        *torch.autograd.grad(expected, float64_input, grad_output.double()),
        atol=1e-7,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("class_count", "invalid_index"), [(20, -1), (3000, 7), (3000, 3000)])
@pytest.mark.parametrize("filters", [{}, {"top_k": 5, "top_p": 0.9}], ids=str)
def test_invalid_rows_do_not_affect_the_others(device, filters, class_count, invalid_index, dtype):
    x, bitmask = torch.randn(6, class_count, dtype=dtype), make_bitmask(6, class_count, density=1)
    options = {"bitmask": bitmask, "return_log_prob": True, **filters, **SEED}
    expected_samples, expected_log_prob = torchext.sample(x, 2, **options)
    expected_probs = torchext.filtered_softmax(x, bitmask=bitmask, **filters)
    x[1, -1], x[2, 0], x[3], bitmask[4] = math.nan, math.inf, -math.inf, 0
    expected_samples[1:5] = invalid_index
    expected_log_prob[1:5] = expected_probs[1:5] = math.nan
    samples, log_prob = torchext.sample(x, 2, invalid_index=invalid_index, **options)
    probs = torchext.filtered_softmax(x, bitmask=bitmask, **filters)
    torch.testing.assert_close(
        (samples, log_prob, probs),
        (expected_samples, expected_log_prob, expected_probs),
        rtol=0,
        atol=0,
        equal_nan=True,
    )
    options["return_log_prob"] = False
    assert torch.equal(torchext.sample(x, 2, invalid_index=invalid_index, **options), samples)


def test_invalid_row_without_a_gradient_gives_zeros(device):
    x = torch.tensor([[1.0, 2.0], [math.nan, 0.0]], requires_grad=True)
    _, log_prob = torchext.sample(x, softcap=5.0, invalid_index=-1, return_log_prob=True)
    (gradient,) = torch.autograd.grad(log_prob[0], x)
    assert gradient[0].all()
    assert not gradient[1].any()


def test_seeded_sample_is_batch_invariant(backend, device, set_thread_count):
    x, options = torch.randn(3, 40_001), {"softcap": 3.0, "top_p": 0.9, "offset": 2}
    bitmask, seeds = make_bitmask(3, 40_001), torch.arange(3)
    expected = torchext.sample(x, 4, bitmask=bitmask, seed=seeds, **options)
    set_thread_count(2)
    if backend == "emulator":
        cuda_emulator.select_gpu("T4")
    for row in range(3):
        samples = torchext.sample(x[row], 4, bitmask=bitmask[row], seed=seeds[row], **options)
        assert torch.equal(samples, expected[row])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(device, layout, dtype):
    x, bitmask = torch.randn(18, 99).to(dtype), make_bitmask(18, 99)
    strided_x, strided_bitmask = apply_layout(x, layout), bitmask.T.contiguous().T
    assert torch.equal(
        torchext.sample(strided_x, 3, bitmask=strided_bitmask, **SEED),
        torchext.sample(x, 3, bitmask=bitmask, **SEED),
    )
    assert_matches_reference("filtered_softmax", strided_x, bitmask=strided_bitmask, softcap=2.0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("row_shape", [(), (2, 1), (1, 3)], ids=str)
def test_bitmask_broadcasts(device, row_shape, dtype):
    x, bitmask = torch.randn(2, 3, 50, dtype=dtype), make_bitmask(*row_shape, 50)
    expected = reference.cap_and_mask(x, bitmask=bitmask).argmax(-1)
    assert torch.equal(torchext.sample(x, temperature=0, bitmask=bitmask), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("class_count", "token_count"), [(70, 20), (1001, 900), (5003, 64)])
def test_bitmask_of_a_smaller_vocabulary(device, class_count, token_count, dtype):
    x, bitmask = torch.randn(3, class_count, dtype=dtype), make_bitmask(3, token_count)
    x[:, token_count:] += 100
    expected = reference.filtered_softmax(x[:, :token_count], bitmask=bitmask)
    expected = torch.nn.functional.pad(expected, (0, class_count - token_count))
    assert torch.equal(torchext.sample(x, temperature=0, bitmask=bitmask), expected.argmax(-1))
    assert expected.gather(-1, torchext.sample(x, 20, bitmask=bitmask)).all()
    assert_close(torchext.filtered_softmax(x, bitmask=bitmask), expected)
    decomposed, _ = torch.func.vjp(lambda x: torchext.filtered_softmax(x, bitmask=bitmask), x)
    assert_close(decomposed, expected)


def test_vmap_over_the_bitmask(device):
    def function(bitmask):
        return torchext.sample(x, 3, bitmask=bitmask, **SEED)

    x, bitmasks = torch.randn(2, 50), make_bitmask(4, 50)
    assert torch.equal(torch.vmap(function)(bitmasks), torch.stack([*map(function, bitmasks)]))


def make_words(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype, device="cpu")


@pytest.mark.backends("cpu", "emulator")
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bitmask": make_words(3, 0)}, ValueError, r"bitmask must have 1 to 2 words .* \[3, 0\]"),
        (
            {"bitmask": make_words(3, 40)},
            ValueError,
            "bitmask must have 1 to 2 words for 40 classes",
        ),
        ({"bitmask": make_words(2, 2)}, ValueError, r"bitmask .* broadcast to \[3\]"),
        ({"bitmask": make_words()}, ValueError, "bitmask must have 1 to 2 words"),
        ({"bitmask": make_words(3, 2, dtype=torch.int64)}, ValueError, "bitmask must be int32"),
        ({"bitmask": make_words(3, 2).to("meta")}, ValueError, "bitmask must be on cpu"),
        ({"bitmask": [0, 0]}, TypeError, "bitmask must be a tensor"),
        ({"bitmask": make_words(3, 2)}, ValueError, "got -inf at row 0"),
        ({"softcap": 0}, ValueError, "softcap must be"),
        ({"invalid_index": 0.5}, TypeError, "invalid_index must be an integer"),
        ({"invalid_index": -1, "dtype": torch.uint8}, ValueError, r"invalid_index .* \[0, 255\]"),
        ({"invalid_index": 257, "dtype": torch.bfloat16}, ValueError, "invalid_index must be in"),
    ],
)
def test_errors(device, options, error, message):
    with pytest.raises(error, match=message):
        torchext.sample(torch.zeros(3, 40), **options)


@pytest.mark.backends("emulator")
def test_options_take_no_further_launch(device):
    x, bitmask = torch.randn(1, 128256), make_bitmask(128256)
    cuda_emulator.pop_launch_log()
    torchext.sample(x, top_k=50, softcap=30.0, bitmask=bitmask, invalid_index=-1)
    assert len(cuda_emulator.pop_launch_log()) == 1
