"""The minimal functor in tests/example, and the errors for a functor that lacks a hook."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from example import LOGSUMEXP, LogSumExpArguments
from helpers.assertions import assert_close
from helpers.builds import TESTS


@pytest.mark.memory_safety
@pytest.mark.backends("cpu", "emulator")
@pytest.mark.parametrize(("shape", "dim"), [((40, 5), 1), ((300, 20), 0), ((3, 9000), 1)])
def test_logsumexp(device, shape, dim):
    if not torch._C._dispatch_has_kernel_for_dispatch_key("torchext::logsumexp", "CPU"):
        pytest.skip("`make test-builds` runs it on the CPU, with the library that has its kernel")
    x = torch.randn(shape)
    assert_close(LOGSUMEXP(LogSumExpArguments(x, dim, 0.5)), (2 * x.double()).logsumexp(dim))


def test_the_manual_quotes_the_functor():
    quoted = re.search(
        r"```cpp\n(.*?)```", (TESTS.parent / "docs/architecture.md").read_text(), re.S
    )
    assert quoted[1] in (TESTS / "example/logsumexp.h").read_text()


@pytest.mark.parametrize("hook", ["load_row_values", "reduce_tile", "rescale_state"])
def test_missing_hook_is_named(hook):
    source = (TESTS / "example/logsumexp.h").read_text().replace(hook, "misspelled")
    source += "template void torchext::check_row_op<torchext::LogSumExp>();"
    includes = f"-I{TESTS.parent / 'csrc'}", f"-I{Path(torch.__file__).parent / 'include'}"
    command = ["g++", "-std=c++20", "-fsyntax-only", "-w", *includes, "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert re.search(f"static assertion failed: .*{hook}", result.stderr)
