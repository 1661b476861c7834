"""sample and filtered_softmax."""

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
    assert_values_equal,
)
from helpers.inputs import DTYPES, LAYOUTS, apply_layout
from helpers.strategies import Case
from hypothesis import given, settings
from hypothesis import strategies as st

import torchext

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]

ROW_GENERATORS = {
    "normal": lambda x: 2 * x,
    "flat": torch.zeros_like,
    "signed zeros": lambda x: 0 * x,
    "few values": lambda x: x.round(),
    "concentrated": lambda x: 30 * x,
    "ascending": lambda x: 3 * x.sort().values,
    "sparse mask": lambda x: x.masked_fill(
        x < x.topk(min(7, x.shape[-1])).values[..., -1:], -math.inf
    ),
}
FILTERS = [
    {"top_k": 1},
    {"top_k": 5},
    {"top_k": 50},
    {"top_k": 3000},
    {"top_p": 0.0},
    {"top_p": 0.3},
    {"top_p": 0.9},
    {"top_p": 0.999},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"top_k": 50, "top_p": 0.9},
    {"top_k": 3000, "top_p": 0.8, "min_p": 0.01, "temperature": 0.6},
    {"temperature": 0},
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("class_count", [1, 20, 1000, 20_011])
@pytest.mark.parametrize("kind", ROW_GENERATORS)
def test_class_mask_is_exact(device, kind, class_count, dtype):
    x = ROW_GENERATORS[kind](torch.randn(2, class_count)).to(dtype)
    for filters in FILTERS:
        is_unmasked = torchext.filtered_softmax(x, **filters) > 0
        # Probabilities that underflow do not show the mask.
        is_representable = reference.filtered_softmax(x, **filters) > 1e-30
        min_mask = max_mask = reference.make_class_mask(x, **filters)
        if "top_p" in filters and kind not in ("flat", "signed zeros") and dtype != torch.float64:
            # float32 exponentials cannot settle a mass that is this close to top_p.
            margin = 2e-7 * min(filters["top_p"], 4 * (1 - filters["top_p"]))
            min_mask, max_mask = (
                reference.make_class_mask(x, **filters | {"top_p": filters["top_p"] + d})
                for d in (-margin, margin)
            )
        assert not (is_unmasked & ~max_mask).any(), filters
        assert not (min_mask & is_representable & ~is_unmasked).any(), filters


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"temperature": 2.5},
        {"top_k": 40},
        {"top_p": 0.95},
        {"top_k": 300, "top_p": 0.9, "min_p": 0.02},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("class_count", "row_count", "sample_count"), [(30, 300, 4), (700, 1, 30_000), (9000, 30, 250)]
)
def test_samples_follow_the_filtered_softmax(
    device, class_count, row_count, sample_count, filters, dtype
):
    x = (1.5 * torch.randn(class_count)).to(dtype)
    assert_distribution(
        torchext.sample(x.expand(row_count, -1), sample_count, **filters),
        reference.filtered_softmax(x, **filters),
    )


def test_ties_go_to_the_lower_index(device):
    assert not torchext.sample(torch.tensor([5.0, 5.0, 1.0]), 100, top_k=1).any()
    assert torchext.sample(torch.zeros(5000), 100, top_k=3).unique().tolist() == [0, 1, 2]
    assert_values_equal(torchext.filtered_softmax(torch.zeros(4), top_p=0.5), [0.5, 0.5, 0, 0])


def test_top_p_applies_after_top_k(device):
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log()
    assert not torchext.sample(logits, 100, top_k=2, top_p=0.5).any()


def test_disabled_filters(device):
    x = torch.randn(3, 500)
    assert torch.equal(
        torchext.filtered_softmax(x, top_k=-1, top_p=1, min_p=0), torchext.softmax(x)
    )


def make_sampling_options(row_count):
    return {
        "temperature": torch.rand(row_count).round(decimals=1) * 2,
        "top_k": torch.randint(-20, 60, (row_count,)),
        "top_p": (torch.rand(row_count) + 0.4).clamp_max(1),
        "min_p": (torch.rand(row_count) - 0.8).clamp_min(0),
        "seed": torch.randint(2**62, (row_count,)),
        "offset": torch.randint(1000, (row_count,), dtype=torch.int32),
    }


@pytest.mark.parametrize("class_count", [40, 40_000])
def test_seeded_sample_is_batch_invariant(backend, device, set_thread_count, class_count):
    x, options = torch.randn(9, class_count), make_sampling_options(9)
    batch_samples = torchext.sample(x, 4, **options)
    order = torch.randperm(9)
    set_thread_count(3)
    if backend == "emulator":
        cuda_emulator.select_gpu("A100")
    assert torch.equal(
        torchext.sample(x[order], 4, **{k: v[order] for k, v in options.items()}),
        batch_samples[order],
    )
    for row in range(9):
        assert torch.equal(
            torchext.sample(x[row], 4, **{k: v[row] for k, v in options.items()}),
            batch_samples[row],
        )


def test_seeds(device):
    x = torch.zeros(4, 1000)

    def sample_seeded(seed, offset=0):
        return torchext.sample(x, 8, seed=seed, offset=offset)

    assert len(sample_seeded(torch.full((4,), 7)).unique(dim=0)) == 1
    for shape in (), (1,), (1, 1):
        assert torch.equal(sample_seeded(torch.full(shape, 7)), sample_seeded(7))
    assert len(sample_seeded(7).unique(dim=0)) == 4
    assert torch.equal(sample_seeded(7), sample_seeded(7))
    assert (sample_seeded(7) != sample_seeded(7, 1)).any(-1).all()
    assert (sample_seeded(7) != sample_seeded(8)).any(-1).all()
    mixed = torch.tensor([3, -1, 3, -1])
    assert (sample_seeded(mixed) == sample_seeded(mixed)).all(-1).tolist() == [
        True,
        False,
        True,
        False,
    ]


def test_consecutive_offsets_are_independent(device):
    x = torch.randn(20)
    seed = torch.ones(1500, dtype=torch.int64)
    samples = torchext.sample(x.expand(1500, -1), seed=seed, offset=torch.arange(1500))
    assert_distribution(samples, x.softmax(-1))


@pytest.mark.parametrize("log_prob_of", ["filtered", "tempered", "raw"])
def test_log_prob(device, log_prob_of):
    x = torch.randn(12, 300, requires_grad=True)
    options = make_sampling_options(12)
    options["temperature"][0] = 0
    samples, log_prob = torchext.sample(
        x, (2, 2), **options, dtype=torch.int16, return_log_prob=True, log_prob_of=log_prob_of
    )
    float64_input = x.detach().double().requires_grad_()
    temperature = (
        options["temperature"].masked_fill(options["temperature"] == 0, 1)
        if log_prob_of != "raw"
        else 1.0
    )
    mask = reference.make_class_mask(
        x, **{k: options[k] for k in ("temperature", "top_k", "top_p", "min_p")}
    )
    expected = reference.log_softmax(
        float64_input, temperature=temperature, mask=mask if log_prob_of == "filtered" else None
    )
    expected, grad_output = (
        expected.gather(-1, samples.long().flatten(1)).view(12, 2, 2),
        torch.randn_like(log_prob),
    )
    assert_close(log_prob, expected)
    assert_close(
        *torch.autograd.grad(log_prob, x, grad_output),
        *torch.autograd.grad(expected, float64_input, grad_output.double()),
    )


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("class_count", [2, 3, 67, 700])
def test_layouts_give_the_same_samples(device, class_count, layout):
    logits, options = torch.randn(37, class_count), {"top_p": 0.9, "seed": 5, "offset": 0}
    expected = torchext.sample(logits, 3, **options)
    assert torch.equal(torchext.sample(apply_layout(logits, layout), 3, **options), expected)


@pytest.mark.backends("cpu", "emulator")
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 5}, {"min_p": 0.1}], ids=str)
@pytest.mark.parametrize("non_finite_value", [math.nan, math.inf])
@pytest.mark.parametrize("index", [0, 1234, 2999])
def test_one_invalid_logit_in_a_long_row(device, index, non_finite_value, options):
    logits = torch.randn(2, 3000)
    logits[1, index] = non_finite_value
    with pytest.raises(ValueError, match=f"got -?{non_finite_value} at row 1"):
        torchext.sample(logits, **options)


@given(data=st.data())
@settings(max_examples=100)
def test_filtered_softmax(device, data):
    case = Case(data, is_last_dim=True)
    options = case.draw_options(
        temperature=case.draw_temperature,
        top_k=lambda: case.draw_per_row(
            lambda shape: torch.randint(-1, case.class_count + 2, shape)
        ),
        top_p=lambda: case.draw_per_row(torch.rand),
        min_p=lambda: case.draw_per_row(lambda shape: torch.rand(shape) ** 4),
    )
    x, rtol = case.draw_logits(case.draw_neg_inf_mask()), 4 * RELATIVE_TOLERANCE[case.dtype]
    assert_matches_reference("filtered_softmax", x, **options, rtol=rtol, atol=rtol / 2)
