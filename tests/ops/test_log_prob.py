"""log_prob and entropy on generated shapes, strides, dtypes and options."""

import pytest
import torch
from helpers.assertions import assert_matches_reference
from helpers.strategies import Case
from hypothesis import given, settings
from hypothesis import strategies as st

import torchext

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]


@given(data=st.data())
@settings(max_examples=100)
def test_log_prob_and_entropy(device, data):
    case = Case(data)
    options = case.draw_options(temperature=case.draw_temperature, softcap=lambda: 3.0)
    options |= case.tolerance | {"dim": case.dim}
    x = case.draw_logits(case.draw_neg_inf_mask())
    assert_matches_reference(
        "entropy", x, **options, **case.draw_options(row_mask=case.draw_row_mask)
    )
    shapes = [case.row_shape, case.get_shape(1), case.get_shape(5)]
    if case.dim == len(case.row_shape):
        shapes.append((*case.row_shape, 2, 3))
    index = case.draw_labels(shapes)
    index = index.float() if case.draw_flag("index is floating") else index
    return_entropy = case.draw_flag("return_entropy")
    assert_matches_reference(
        "log_prob", case.draw_logits(), index, return_entropy=return_entropy, **options
    )


def test_migration_from_categorical(device):
    """With as many samples as rows, swapped dimensions would raise no error."""
    x = torch.randn(3, 7)
    samples = torchext.sample(x, 3).movedim(-1, 0)
    actual = torchext.log_prob(x, samples.movedim(0, -1)).movedim(-1, 0)
    torch.testing.assert_close(actual, torch.distributions.Categorical(logits=x).log_prob(samples))
