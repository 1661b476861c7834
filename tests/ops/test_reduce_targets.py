"""The operator that checks per-row data and returns a mean's divisors."""

import pytest
import torch
from helpers.assertions import assert_values_equal
from helpers.inputs import DTYPES, apply_layout

from torchext._ops.reduce_targets import REDUCE_TARGETS, TargetArguments

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("row_shape", [(), (7,), (3, 700)])
@pytest.mark.parametrize("layout", ["contiguous", "permuted"])
def test_inverse_divisors(device, layout, row_shape, dtype):
    logits, weight = (
        torch.full((), torch.nan, dtype=dtype).expand(*row_shape, 5),
        torch.rand(10)[::2],
    )
    labels = torch.randint(5, row_shape)
    labels.view(-1)[1::3] = -100
    valid_labels = labels[labels != -100]
    for class_weight, total_weight in (
        (None, len(valid_labels)),
        (weight, weight.double()[valid_labels].sum().item()),
    ):
        actual = REDUCE_TARGETS(
            TargetArguments(
                logits, apply_layout(labels, layout), weight=class_weight, ignore_index=-100
            )
        )
        assert_values_equal(actual, [1 / total_weight, 1 / len(valid_labels)])


@pytest.mark.parametrize("row_count", [0, 3])
def test_zero_valid_rows(device, row_count):
    labels = torch.full((row_count,), -100)
    arguments = TargetArguments(torch.ones(row_count, 5), labels, ignore_index=-100)
    assert_values_equal(REDUCE_TARGETS(arguments), [0, 0])


def test_opcheck(device):
    arguments = TargetArguments(torch.ones(3, 5), torch.arange(3), torch.ones(3), torch.rand(5))
    torch.library.opcheck(REDUCE_TARGETS.op, tuple(arguments))
