"""Single passes of the workloads, and their device time under other thresholds of tuning.h."""

import argparse
import itertools
import math
import statistics
import timeit
from collections.abc import Collection
from dataclasses import dataclass, replace

import inputs
import torch
from timing import Call
from torch import Tensor
from tuning import override_tuning
from workloads import WORKLOADS

BF16, FP32 = torch.bfloat16, torch.float32
LARGE_BYTES = 2**29
CALLS_PER_TIMING = 4


@dataclass
class Pass:
    workload: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_backward: bool = False

    @property
    def label(self) -> str:
        shape, dtype = "x".join(map(str, self.shape)), str(self.dtype).removeprefix("torch.")
        return f"{self.workload}{' backward' * self.is_backward} {shape} {dtype}"

    @property
    def byte_count(self) -> int:
        """The bytes that the pass must move."""
        forward_count, total_count = map(sum, WORKLOADS[self.workload].traffic)
        tensor_count = total_count - forward_count if self.is_backward else forward_count
        return tensor_count * math.prod(self.shape) * self.dtype.itemsize

    def make_call(self, device: str) -> Call:
        workload = WORKLOADS[self.workload]
        with torch.device(device):
            x = inputs.make_logits(self.shape, 1, self.dtype, "contiguous", "normal")
            arguments = workload.arguments(x, 1)
        if not self.is_backward:
            return lambda: workload.implementation(x, 1, *arguments)
        outputs = workload.implementation(x.requires_grad_(), 1, *arguments)
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        grad_outputs = [torch.rand_like(output) for output in outputs]
        return lambda: torch.autograd.grad(outputs, x, grad_outputs, retain_graph=True)


def make_large_passes(workload: str, is_backward: bool = False) -> list[Pass]:
    class_counts = {
        BF16: [128, 1000, 4096, 16384, 32000, 50257, 128256, 262144],
        FP32: [128, 1000, 8192, 50257, 128256, 262144],
    }
    return [
        Pass(workload, (LARGE_BYTES // dtype.itemsize // count, count), dtype, is_backward)
        for dtype, counts in class_counts.items()
        for count in counts
    ]


def make_decoding_passes(workload: str) -> list[Pass]:
    return [Pass(workload, (row_count, 128256), FP32) for row_count in (1, 32, 256)]


def make_short_passes() -> list[Pass]:
    shapes = [(2**27 // count, count) for count in (10, 21, 100)]
    shapes += [(32, 21, 512, 512), (16, 150, 256, 256)]
    grid = itertools.product(["softmax", "cross_entropy"], shapes, [BF16, FP32], [False, True])
    return [Pass(*arguments) for arguments in grid]


def make_mean_passes() -> list[Pass]:
    return [Pass("cross_entropy", (count, 1000), FP32) for count in (32, 256, 1024, 4000)]


def make_sampler_passes() -> list[Pass]:
    workloads = "sample top-k top-p", "sample top-p", "sample unfiltered", "multinomial"
    return [x for workload in workloads for x in make_decoding_passes(workload)]


class PassTimer:
    """On a CPU it only rehearses: inputs shrink to one row, and the thresholds have no effect."""

    def __init__(self, device: str) -> None:
        self._device = device
        if device == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
        source, destination = torch.ones(2, LARGE_BYTES // 4, device=device)
        time = self._measure_microseconds(lambda: destination.copy_(source), False)
        self.bytes_per_microsecond = 2 * source.nbytes / time

    def get_floor_microseconds(self, kernel_pass: Pass) -> float:
        return kernel_pass.byte_count / self.bytes_per_microsecond

    def measure(self, kernel_pass: Pass, settings: list[dict[str, int]]) -> list[float]:
        """Return the pass's microseconds under each of `settings`."""
        if self._device == "cpu":
            kernel_pass = replace(kernel_pass, shape=(1, min(kernel_pass.shape[1], 100)))
        call, times = kernel_pass.make_call(self._device), []
        use_graph = kernel_pass.byte_count < LARGE_BYTES // 2
        for thresholds in settings:
            with override_tuning(**thresholds):
                times.append(self._measure_microseconds(call, use_graph))
        return times

    def _measure_microseconds(self, call: Call, use_graph: bool) -> float:
        def repeat_call() -> None:
            for _ in range(CALLS_PER_TIMING):
                call()

        call()
        if self._device == "cpu":
            return timeit.timeit(call, number=1) * 1e6
        run = repeat_call
        if use_graph:  # Python would take longer than the kernel.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            repeat_call()
            graph.capture_end()
            run = graph.replay
        events = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for event in events:
            run()
            event.record()
        torch.cuda.synchronize()
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        return statistics.median(times) * 1000 / CALLS_PER_TIMING


def parse_command_line(
    description: str | None, names: Collection[str]
) -> tuple[argparse.Namespace, PassTimer]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--only", default="", help="a regular expression for the labels")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    options = parser.parse_args()
    timer = PassTimer(options.device)
    print(f"Copy bandwidth: {timer.bytes_per_microsecond / 1e6:.2f} TB/s")
    return options, timer
