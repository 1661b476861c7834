"""The backend selection of conftest.py and the assertions of assertions.py."""

import os
import subprocess
import sys

import pytest
import torch

from helpers.assertions import assert_close
from helpers.builds import TESTS


def run_pytest_without_gpu(*options):
    test = f"{TESTS}/ops/test_multinomial.py::test_sample_uses_philox"
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-qrs", "-p", "no:cacheprovider", test, *options],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )


def test_gpu_test_is_skipped_with_a_reason():
    output = run_pytest_without_gpu("-k", "not emulator").stdout
    assert "1 passed, 1 skipped, 1 deselected" in output
    assert "no GPU is visible" in output or "built without CUDA" in output


@pytest.mark.parametrize(
    ("backends", "message"), [("gpu", "got 'gpu'"), ("cpu,cuda", "--backends includes cuda")]
)
def test_unavailable_backend_is_a_usage_error(backends, message):
    result = run_pytest_without_gpu(f"--backends={backends}")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr


@pytest.mark.parametrize(
    ("shape", "index"),
    [((4096, 10), (7, ...)), ((4, 4096), (..., -1)), ((4096,), (7,))],
    ids=["row", "last class", "per-row value"],
)
def test_assert_close_detects_a_local_error(shape, index):
    """An error of 12% in one of 4096 slices is within the bfloat16 bound of the whole tensor."""
    expected = torch.ones(shape, dtype=torch.float64)
    actual = expected.bfloat16()
    assert_close(actual, expected)
    actual[index] = 1.125
    with pytest.raises(AssertionError, match="in the slice"):
        assert_close(actual, expected)
