"""What nvcc made of the typed kernels for an H100. This needs a build for sm_90, but no GPU."""

import re

import cuda_emulator
import pytest
import torch
from helpers.machine_code import count_issued_instructions, disassemble, find_kernels

import torchext
from torchext._library import CUDA_ARCHITECTURES

pytestmark = pytest.mark.skipif(
    "900" not in (CUDA_ARCHITECTURES or "").split(","), reason="torchext was not built for sm_90"
)

# Whether each operator writes a row.
OPERATORS = {
    "Softmax<false>": True,
    "Softmax<true>": True,
    "SoftmaxBackward<false>": True,
    "SoftmaxBackward<true>": True,
    "CrossEntropy": False,
    "CrossEntropyBackward": True,
    "CrossEntropyWithGradient": True,
    "LogProb": False,
    "LogProbBackward": True,
}


def get_kernel_names(operator):
    return [
        f"{kernel}<{operator}, {dtype}, false>"
        for kernel in ("ContiguousKernel", "BatchKernel")
        for dtype in ("float", "BFloat16", "Half")
    ]


@pytest.mark.parametrize("operator", OPERATORS)
def test_at_most_64_registers_and_no_spills(operator):
    for name in get_kernel_names(operator):
        usage = dict(re.findall(r"(\w+):(\d+)", find_kernels()[name].resource_usage))
        assert int(usage["REG"]) <= 64, name
        assert usage["STACK"] == "0", name


@pytest.mark.slow
def test_accesses_are_128_bits_wide():
    writes_row = {
        name: has_output
        for operator, has_output in OPERATORS.items()
        for name in get_kernel_names(operator)
    }
    for name, code in disassemble(writes_row).items():
        assert any(re.search(r"LDGSTS\S*\.128", x) for x in code), name
        assert any(re.search(r"\bSTG\S*\.128", x) for x in code) == writes_row[name], name


def compute_linear_loss(x, labels):
    weight = x.T.contiguous().requires_grad_()
    return torchext.linear_cross_entropy(
        torch.eye(len(x), dtype=x.dtype), weight, labels, chunk_size=1
    )


# A call that launches each functor, its loops over a row, and its instructions for each element.
# An H200 at copy bandwidth can issue 13.8 for one pass over bfloat16 logits, and 27.6 for two.
INSTRUCTION_BUDGETS = {
    "CrossEntropy": (torchext.cross_entropy, 1, 12),
    "LogProb": (torchext.log_prob, 1, 12),
    "CrossEntropyWithGradient": (compute_linear_loss, 2, 25),
    "Softmax<false>": (lambda x, labels: torchext.softmax(x), 2, 20),
}


@pytest.mark.backends("emulator")
@pytest.mark.parametrize("operator", INSTRUCTION_BUDGETS)
def test_instructions_for_each_element(device, operator):
    call, loop_count, budget = INSTRUCTION_BUDGETS[operator]
    name, class_count = f"ContiguousKernel<{operator}, BFloat16, false>", 128256
    cuda_emulator.pop_launch_log()
    call(torch.zeros(2, class_count, dtype=torch.bfloat16), torch.tensor([0, 1]))
    thread_count = next(x.group_size for x in cuda_emulator.pop_launch_log() if x.name == name)
    per_element, per_thread = count_issued_instructions(disassemble([name])[name], loop_count)
    assert 5 * loop_count < per_element + per_thread * thread_count / class_count <= budget


def test_sampler_has_each_step_once():
    """A call takes microseconds, so fetching its instructions is a large part of it."""
    (code,) = disassemble(["CachedSampleKernel"]).values()
    assert len(code) <= 8600
