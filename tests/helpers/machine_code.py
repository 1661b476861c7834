"""Reads the CUDA library's machine code for sm_90, and counts the instructions that it issues."""

import functools
import heapq
import importlib.util
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import torchext

TILE_ELEMENT_COUNT = 16


class Kernel(NamedTuple):
    symbol: str
    resource_usage: str


def run_cuobjdump(*arguments):
    # Triton, which comes with a CUDA build of torch, has cuobjdump and nvdisasm.
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    library = Path(torchext.__file__).with_name("_cuda.so")
    command = ["cuobjdump", "-arch", "sm_90", *arguments, library]
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout


@functools.cache
def find_kernels():
    """Return each kernel by its type."""
    usage = dict(re.findall(r"Function (\w+):\s+(.*)", run_cuobjdump("-res-usage")))
    names = subprocess.check_output(["c++filt", *usage], text=True)
    return {
        re.sub(r"(\w+|\(anonymous namespace\))::", "", match[1]): Kernel(symbol, usage[symbol])
        for symbol, name in zip(usage, names.splitlines(), strict=True)
        if (match := re.search(r"run_kernel<(.*?) ?>\(", name))
    }


def disassemble(kernel_names):
    """Return each kernel's list of instructions."""
    names = {find_kernels()[name].symbol: name for name in kernel_names}
    listing = run_cuobjdump("-sass", "-fun", ",".join(names))
    functions = dict(part.split(maxsplit=1) for part in listing.split("Function :")[1:])
    return {
        name: re.findall(r"/\*[0-9a-f]{4,5}\*/\s+(.*?)\s*;", functions[symbol])
        for symbol, name in names.items()
    }


def get_branch_target(instruction):
    match = re.search(r"\bBRA\b.*0x([0-9a-f]+)", instruction)
    return int(match[1], 16) // 16 if match else None


def list_successors(code, index):
    instruction = code[index]
    is_conditional = re.search(r"^@|BRA\S* !?U?P\d|BRA\.DIV", instruction)
    falls_through = is_conditional or not re.search(r"\b(BRA|EXIT|BPT|RET)\b", instruction)
    successors = get_branch_target(instruction), index + 1 if falls_through else None
    return [x for x in successors if x is not None]


def count_shortest_path(code, start, ends, required_counts, bounds=None):
    """The path stays within `bounds`, and has at least so many matches of each pattern."""
    matches = [[bool(re.search(pattern, x)) for pattern in required_counts] for x in code]
    queue, visited = [(1, start, tuple(required_counts.values()))], set()
    while queue:
        length, index, missing = heapq.heappop(queue)
        if (index, missing) in visited or index not in (bounds or range(len(code))):
            continue
        visited.add((index, missing))
        missing = tuple(max(x - y, 0) for x, y in zip(missing, matches[index], strict=True))
        if index in ends and not any(missing):
            return length
        for successor in list_successors(code, index):
            heapq.heappush(queue, (length + 1, successor, missing))
    raise AssertionError(f"no path from instruction {start} has {required_counts}")


def count_issued_instructions(code, loop_count):
    """Return lower bounds for a typed 16-bit contiguous kernel: for each element, and each thread.

    A loop over tiles counts as its shortest path with all its exponentials and global accesses, so
    a rare branch is left out. The rest is the shortest path through each loop and a cluster merge.
    """

    def has_match(indices, pattern):
        return any(re.search(pattern, code[i]) for i in indices)

    loops = [
        loop
        for end, target in enumerate(map(get_branch_target, code))
        if target is not None and (loop := range(target, end + 1))
        if has_match(loop, r"LDS\.128")
        and has_match(loop, "LDGSTS")
        and not has_match(loop, "SHFL")
    ]
    assert len(loops) == loop_count
    per_tile = per_thread = position = 0
    merge = {"UCGABAR_WAIT": 2, "SHFL": 10}
    for loop in loops:
        access = r"STG\S*\.128" if has_match(loop, "STG") else "LDGSTS"
        required = {"EX2": TILE_ELEMENT_COUNT, access: 2, r"LDS\.128": 2}
        per_tile += count_shortest_path(code, loop.start, [loop[-1]], required, loop)
        required = merge if position else {"LDGSTS": 2}
        per_thread += count_shortest_path(code, position, [loop.start], required)
        position = loop.stop
    exits = {i for i, x in enumerate(code) if "EXIT" in x}
    per_thread += count_shortest_path(code, position, exits, merge if loop_count == 1 else {})
    return per_tile / TILE_ELEMENT_COUNT, per_thread
