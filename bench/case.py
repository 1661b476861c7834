"""One workload on one input, and its measurement."""

import contextlib
import ctypes
from dataclasses import dataclass, field, replace
from typing import Any, Self

import inputs
import torch
from baselines import find_gpu_baselines
from memory import peak_bytes
from timing import CALLS_PER_GRAPH, Call, capture_cuda_graph, time_interleaved
from torch import Tensor
from workloads import WORKLOADS, Function, Workload

from torchext._library import _CPU_BACKEND


@dataclass
class Settings:
    device: str = "cpu"
    seconds: float = 1.0
    has_compiled_baseline: bool = True
    has_peer_baselines: bool = True


@dataclass
class Result:
    label: str
    seconds: dict[str, float]  # Of "torchext", "floor" and the others.
    baselines: list[str]
    memory: dict[str, float] = field(default_factory=dict)  # As a fraction of the logits' size.

    @property
    def speedup(self) -> float:
        return min(self.seconds[name] for name in self.baselines) / self.seconds["torchext"]


def make_step(function: Function, arguments: tuple[Any, ...], backward: bool) -> Call:
    """A forward pass, or one with the gradients of all that requires them."""
    if not backward:
        detached = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
        return lambda: function(*detached)
    leaves = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    results = function(*arguments)
    # As in `loss.backward()`, a scalar's gradient is 1, for which Liger-Kernel saves a pass.
    grad_output = [
        torch.rand_like(x) if x.dim() else torch.ones_like(x)
        for x in ([results] if isinstance(results, Tensor) else results)
    ]
    return lambda: torch.autograd.grad(function(*arguments), leaves, grad_output, allow_unused=True)


def make_peer_steps(
    workload: str, arguments: tuple[Any, ...], backward: bool, settings: Settings
) -> dict[str, Call]:
    """Return the step of each installed GPU library that can run the workload."""
    if settings.device != "cuda" or not settings.has_peer_baselines:
        return {}
    steps = {}
    for name, function in find_gpu_baselines(workload).items():
        # Liger-Kernel overwrites the logits.
        input = arguments[0].detach().clone().requires_grad_()
        try:
            step = make_step(function, (input, *arguments[1:]), backward)
            step()
            steps[name] = step
        except Exception as error:
            print(f"FAILED {name} on {workload} {list(input.shape)}: {error!r}")
    return steps


def compile_function(function: Function) -> Function:
    return torch.compile(function, fullgraph=True, dynamic=False)


@dataclass
class Case:
    workload: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    backward: bool = False
    dim: int = 1
    layout: str = "contiguous"
    values: str = "normal"
    interface: str = "function"  # Or "module", "compiled" or "graph".
    threads: int | None = None
    eager_only: bool = False
    extra_baselines: dict[str, Function] = field(default_factory=dict)

    @property
    def label(self) -> str:
        details = [str(self.dtype).removeprefix("torch."), self.layout, self.values, self.interface]
        unusual = [x for x in details if x not in ("float32", "contiguous", "normal", "function")]
        threads = ["1 thread"] if self.threads == 1 else []
        name = self.workload + " +backward" * self.backward
        return " ".join([name, "x".join(map(str, self.shape)), *unusual, *threads])

    def shrink(self) -> Self:
        return replace(self, shape=(min(self.shape[0], 2), *self.shape[1:]))

    def measure(self, settings: Settings) -> Result:
        torch.manual_seed(0)
        torch.compiler.reset()
        workload = WORKLOADS[self.workload]
        with torch.device(settings.device):
            x = inputs.make_logits(self.shape, self.dim, self.dtype, self.layout, self.values)
            others = workload.arguments(x, self.dim)
        arguments = x.requires_grad_(), self.dim, *others
        baselines = {"eager": workload.baseline} | self.extra_baselines
        if workload.compiles and settings.has_compiled_baseline and not self.eager_only:
            baselines["compiled"] = compile_function(workload.baseline)
        unranked_baselines = workload.unranked_baselines if self.values == "distilgpt2" else {}
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads or torch.get_num_threads())
            functions = {
                "torchext": self._get_implementation(workload),
                **baselines,
                **unranked_baselines,
            }
            calls = {name: make_step(f, arguments, self.backward) for name, f in functions.items()}
            peers = make_peer_steps(self.workload, arguments, self.backward, settings)
            calls |= peers
            calls["floor"] = _make_memory_bound_call(x, *workload.traffic[self.backward])
            if settings.device == "cpu":
                calls["exponentials"] = _make_exponential_call(x, workload.exponential_count)
            call_count = 1
            if self.interface == "graph" and settings.device == "cuda":
                calls = {name: capture_cuda_graph(call) for name, call in calls.items()}
                call_count = CALLS_PER_GRAPH
            seconds = time_interleaved(calls, settings.seconds, settings.device)
            seconds["floor"] = max(seconds["floor"], seconds.pop("exponentials", 0))
            result = Result(
                self.label, {k: v / call_count for k, v in seconds.items()}, [*baselines, *peers]
            )
        if self.backward and self.interface == "function":
            for name in "torchext", "eager":
                result.memory[name] = peak_bytes(calls[name], settings.device) / x.nbytes
        return result

    def _get_implementation(self, workload: Workload) -> Function:
        if self.interface == "module" and workload.module:
            module = workload.module(self.dim)
            return lambda x, dim, *others: module(x, *others)
        return (
            compile_function(workload.implementation)
            if self.interface == "compiled"
            else workload.implementation
        )


def _make_exponential_call(x: Tensor, exponentials_per_element: int) -> Call:
    element_count = ctypes.c_int64(x.numel() * exponentials_per_element)
    return lambda: _CPU_BACKEND.torchext_sum_exponentials(element_count, x.dtype == torch.float64)


def _make_memory_bound_call(x: Tensor, reads: int, writes: int) -> Call:
    """Moves as many bytes as the workload must, into memory that is already touched."""
    # A workload with a second input or a grad_output has twice as much to keep in cache.
    count = 2 if reads - writes > 1 or writes > 1 else 1
    sources = [torch.ones(x.nbytes // 4, device=x.device) for _ in range(count)]
    destinations = [sources[0].clone() for _ in range(writes)]

    def move() -> None:
        for i, destination in enumerate(destinations):
            destination.copy_(sources[i % count]) if i < reads else destination.zero_()
        for i in range(writes, reads):
            sources[i % count].sum()

    return move
