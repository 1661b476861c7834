"""The algorithms for many indices, many distinct samples, a large k and few classes."""

import itertools
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from helpers import reference
from helpers.assertions import assert_close, assert_distribution, assert_matches_reference
from helpers.inputs import DTYPES, apply_layout, make_logits
from hypothesis import given, settings
from hypothesis import strategies as st

import torchext

# They are those of the CPU, and a GPU's other tests cover its own.
pytestmark = [
    pytest.mark.backends("cpu", "cuda"),
    pytest.mark.each_instruction_set,
    pytest.mark.memory_safety,
]
layouts = st.sampled_from(["contiguous", "permuted", "sliced"])


@settings(max_examples=60)
@given(
    row_count=st.sampled_from([1, 3, 37]),
    class_count=st.sampled_from([3, 65, 300, 4099]),
    index_count=st.sampled_from([2, 7, 8, 33, 700]),
    dtype=st.sampled_from(DTYPES),
    index_dtype=st.sampled_from([torch.int64, torch.int16]),
    layout=layouts,
    index_layout=layouts,
    has_ignored_indices=st.booleans(),
)
def test_many_indices(
    device,
    row_count,
    class_count,
    index_count,
    dtype,
    index_dtype,
    layout,
    index_layout,
    has_ignored_indices,
):
    torch.manual_seed(index_count)
    logits = make_logits(row_count, class_count, dtype=dtype, layout=layout)
    index = torch.randint(class_count, (row_count, index_count))
    index[:, 1] = class_count - 1
    if has_ignored_indices:
        index[1:2], index[2:, 0] = -100, -100
    index = apply_layout(index.to(index_dtype), index_layout)
    options = {"temperature": torch.rand(row_count) + 0.5, "softcap": 9.0, "return_entropy": True}
    assert_matches_reference("log_prob", logits, index, rtol=3e-6, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_distribution_of_whole_permutations(device, dtype):
    weights = torch.tensor([0.5, 0, 3, 1, 0.2], dtype=dtype) * torch.finfo(dtype).tiny
    samples = torchext.multinomial(weights.expand(20000, 5), 4)
    probs = torch.zeros(5**4, dtype=torch.float64)
    for order in itertools.permutations([0, 2, 3, 4]):
        ordered = weights.double()[list(order)]
        key = sum(c * 5**i for i, c in enumerate(order))
        probs[key] = (ordered / ordered.flip(0).cumsum(0).flip(0)).prod()
    assert_distribution((samples * 5 ** torch.arange(4)).sum(1), probs)


@pytest.mark.parametrize("sample_count", [20, 150, 290])
def test_many_distinct_samples(device, sample_count):
    weights = (3 * torch.randn(300)).exp().index_fill(0, torch.arange(10) * 7, 0).requires_grad_()
    samples, log_probs = torchext.multinomial(
        weights.expand(600, 300), sample_count, return_log_prob=True
    )
    assert (samples.sort().values.diff() > 0).all()
    assert_distribution(samples[:, 0], weights)
    exact = weights.double().expand(600, 300)
    sampled = exact.gather(1, samples)
    unsampled = exact.scatter(1, samples, 0).sum(1, keepdim=True)
    expected = (sampled / (unsampled + sampled.flip(1).cumsum(1).flip(1))).log()
    assert_close(log_probs, expected)
    gradients = [torch.autograd.grad(x[:3].sum(), weights)[0] for x in (log_probs, expected)]
    assert_close(gradients[0], gradients[1].double(), 1e-5)
    # Each draw's conditional probability must be that of its outcome, so this has mean 0.
    remaining = exact.detach().scatter(1, samples[:, :15], 0)
    heaviest_prob, heaviest = (remaining / remaining.sum(1, keepdim=True)).max(1)
    deviation = ((samples[:, 15] == heaviest).double() - heaviest_prob).sum()
    assert deviation.abs() < 5 * (heaviest_prob * (1 - heaviest_prob)).sum().sqrt()


@settings(max_examples=60)
@given(
    class_count=st.sampled_from([1, 2, 3, 8, 31, 64, 65, 900, 4099]),
    fraction=st.sampled_from([0, 0.01, 0.2, 1]),
    values=st.sampled_from(["normal", "ties", "outliers"]),
    dtype=st.sampled_from(DTYPES),
    layout=layouts,
)
def test_top_log_probs_of_any_fraction(device, class_count, fraction, values, dtype, layout):
    torch.manual_seed(class_count)
    logits = 2 * torch.randn(37, class_count)
    logits = logits.round() if values == "ties" else logits
    if values == "outliers":
        logits[:, 1::3], logits[:, 2::7] = -inf, -6e4
    logits = apply_layout(logits.to(dtype), layout)
    k, temperature = max(int(class_count * fraction), 1), torch.rand(37) + 0.5
    assert_matches_reference("top_log_probs", logits, k, temperature=temperature)


@pytest.mark.parametrize("class_count", [2, 18, 64, 65, 192, 193])
@pytest.mark.parametrize("layout", ["contiguous", "permuted"])
def test_greedy_samples(device, class_count, layout):
    logits = torch.randn(2, 41, class_count).round()
    logits[0, 0, 0], logits[0, 1, -1], logits[0, 2, -1], logits[0, 3] = nan, nan, inf, -inf
    logits[0, 4, :-1] = -inf
    expected = logits.argmax(-1)
    expected[0, :4] = -7
    samples = torchext.sample(apply_layout(logits, layout), 2, temperature=0, invalid_index=-7)
    assert torch.equal(samples, expected[..., None].expand(2, 41, 2))


@pytest.mark.parametrize("class_count", [3, 32, 33])
def test_short_rows_with_filters_for_each_row(device, class_count):
    logits = (2 * torch.randn(70, class_count)).round()
    filters = {
        "temperature": torch.rand(70).where(torch.arange(70) % 9 > 0, 0),
        "top_k": torch.randint(class_count + 2, (70,)),
        "top_p": (1.3 * torch.rand(70)).clamp_max(1),
        "min_p": (torch.rand(70) - 0.7).clamp_min(0),
    }
    probs = reference.filtered_softmax(logits, **filters)
    assert_close(torchext.filtered_softmax(logits, **filters), probs)
    samples = torchext.sample(logits, 200, **filters)
    assert_distribution(samples + class_count * torch.arange(70)[:, None], probs)


@pytest.mark.parametrize(
    "options", [{"top_k": 1}, {"top_k": 70, "top_p": 0.9}, {"top_k": 9, "softcap": 5.0}], ids=str
)
def test_many_samples_after_top_k(device, options):
    logits = (2 * torch.randn(2, 3000)).round()
    logits[1, 5:] = -inf
    samples = torchext.sample(logits, 2000, **options)
    assert_distribution(
        samples + torch.tensor([[0], [3000]]), reference.filtered_softmax(logits, **options)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_short_rows_have_the_same_samples_in_any_batch(device, dtype):
    logits, seed = torch.randn(70, 9, dtype=dtype), torch.arange(70) << 33
    options = {"top_p": 0.9, "offset": 2**40}
    rows = [torchext.sample(x, 5, seed=s, **options) for x, s in zip(logits, seed, strict=True)]
    assert torch.equal(torchext.sample(logits, 5, seed=seed, **options), torch.stack(rows))


@pytest.mark.parametrize("has_probs", [False, True])
def test_verification_of_few_classes_equals_that_of_many(device, has_probs):
    logits, probs = torch.randn(70, 4, 2), torch.randn(70, 3, 2).softmax(-1)
    logits[::9, 1], probs[::5, 0] = nan, torch.tensor([1.0, 0])
    draft_tokens = torch.randint(2, (70, 3))
    draft_tokens[::4, 2] = -1

    def verify(padding_count):
        return torchext.verify_draft_tokens(
            F.pad(logits, (0, padding_count), value=-inf),
            draft_tokens,
            F.pad(probs, (0, padding_count)) if has_probs else None,
            seed=torch.arange(70),
            offset=3,
            invalid_index=-7,
        )

    tokens, accepted_count = verify(0)
    assert (tokens == -7).any()
    assert accepted_count.unique().tolist() == [0, 1, 2, 3]
    torch.testing.assert_close((tokens, accepted_count), verify(40), rtol=0, atol=0)
