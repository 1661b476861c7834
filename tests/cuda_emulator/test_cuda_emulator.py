"""The emulator must be able to fail: it catches faults planted in a copy of the kernels."""

import os
import shutil

import pytest
from helpers.builds import NO_FORCED_INLINING, TESTS, make
from helpers.subprocesses import run_python

pytestmark = pytest.mark.slow

# Rows that take a block and a cluster, refill the ring, and end within a pack.
CHECK = """
import os
import cuda_emulator
from helpers.assertions import assert_matches_reference

def check():
    torch.manual_seed(0)
    with cuda_emulator.use_emulator():
        for class_count in 4099, 50257:
            assert_matches_reference("entropy", torch.randn(2, class_count))
        block, cluster = (launch.cluster_size for launch in cuda_emulator.pop_launch_log())
        assert block == 1 < cluster
    print("passed", file=sys.stderr)

# A fault may abort its process, and a fork takes less time than an import of torch.
for fault in FAULT_NAMES:
    print(SEPARATOR, file=sys.stderr, flush=True)
    if os.fork() == 0:
        os.environ["PLANTED_FAULT"] = fault
        check()
        sys.exit()
    os.wait()
"""
SEPARATOR = "--- next fault ---"

WRONG_RESULT = "AssertionError: distance="

# The file, its text, what replaces that, and how the check then fails. One build has every fault,
# and FAULT is true only for the one under test.
FAULTS = {
    "missing block barrier": (
        "thread_group.h",
        "sync_block();  // Every warp",
        "if (!FAULT) sync_block();  // Every warp",
        WRONG_RESULT,
    ),
    "missing wait for a copy": (
        "contiguous_kernel.h",
        "wait_for_copies<kPendingGroupCount>();",
        "if (!FAULT) wait_for_copies<kPendingGroupCount>();",
        "a thread exited with a copy in flight",
    ),
    "short tail": (
        "contiguous_kernel.h",
        "i < class_count_ - packed_count;",
        "i < class_count_ - packed_count - FAULT;",
        WRONG_RESULT,
    ),
    "misaligned copy": (
        "contiguous_kernel.h",
        "-int(phase.integer",
        "-int(FAULT + phase.integer",
        "misaligned address",
    ),
    "remote write before every block has started": (
        "thread_group.h",
        "if (is_first_merge) wait_cluster();",
        "if (FAULT) map_to_block(slots, 0);\nif (is_first_merge) wait_cluster();",
        "access to a block that may not have started",
    ),
    "exit during a remote write": (
        "thread_group.h",
        "arrive_cluster();\n      wait_cluster();",
        "if (!FAULT) arrive_cluster(), wait_cluster();",
        "a block may exit while another accesses its shared memory",
    ),
    "one block skips the cluster barrier": (
        "thread_group.h",
        "if (cluster_size_ > 1) {",
        "if (cluster_size_ > 1 && !(FAULT && get_block_index() == 1)) {",
        "some threads did not arrive at a cluster barrier",
    ),
    "partial cluster": (
        "contiguous_config.h",
        "layout.get_row_count() * blocks_per_row;",
        "layout.get_row_count() * blocks_per_row + FAULT * (shape.cluster_size - 1);",
        "the grid is not a multiple of the cluster size",
    ),
    "oversized cluster": (
        "contiguous_config.h",
        "shape.cluster_size = 1 << config.log2_divisor;",
        "shape.cluster_size = FAULT ? 16 : 1 << config.log2_divisor;",
        "the cluster is too large for the device",
    ),
}


def build_with_faults(directory):
    sources = shutil.copytree(TESTS.parent / "csrc", directory / "csrc")
    for name, (file_name, original, mutated, _) in FAULTS.items():
        path = sources / "cuda" / "row" / file_name
        source = path.read_text()
        assert source.count(original) == 1, name
        condition = f'(getenv("PLANTED_FAULT") == std::string_view("{name}"))'
        path.write_text(source.replace(original, mutated.replace("FAULT", condition)))
    variables = {"CSRC": sources, "OPERATORS": "log_prob", "FLAGS": f"-O0 {NO_FORCED_INLINING}"}
    return make("emulator.so", directory / "build", **variables)


def test_only_planted_faults_fail(tmp_path):
    """This is one test, so that parallel workers do not each build the library."""
    environment = os.environ | {"TORCHEXT_EMULATOR_LIBRARY": str(build_with_faults(tmp_path))}
    constants = f"FAULT_NAMES, SEPARATOR = {['none', *FAULTS]}, {SEPARATOR!r}"
    _, without_fault, *outputs = run_python(constants + CHECK, env=environment).stderr.split(
        SEPARATOR
    )
    assert "passed" in without_fault, without_fault
    for (name, (*_, expected_message)), output in zip(FAULTS.items(), outputs, strict=True):
        assert expected_message in output, name
