"""The divergences on generated shapes, strides, dtypes and options."""

import pytest
from helpers.assertions import assert_matches_reference
from helpers.strategies import Case
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]


@given(data=st.data())
@settings(max_examples=100)
def test_divergences(device, data):
    case = Case(data)
    options = case.draw_options(
        temperature=case.draw_temperature,
        row_mask=case.draw_row_mask,
        reduction=case.draw_reduction,
        softcap=lambda: 5.0,
        target_softcap=lambda: 8.0,
    )
    options |= case.tolerance | {"dim": case.dim}
    is_neg_inf = case.draw_neg_inf_mask()
    x, y = case.draw_logits(is_neg_inf), case.draw_logits(is_neg_inf | case.draw_neg_inf_mask())
    assert_matches_reference(
        "softmax_kl_div", x, y.detach() if case.draw_flag("detach target") else y, **options
    )
    x = case.draw_logits(case.draw_neg_inf_mask())
    assert_matches_reference(
        "softmax_js_div", x, y, beta=case.choose_value("beta", [0.5, 0.1]), **options
    )
