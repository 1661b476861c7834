"""One workload on one input, and its measurement."""

import contextlib
import ctypes
from dataclasses import dataclass, field, replace
from typing import Any, Self

import inputs
import jax_baselines
import torch
from baselines import find_gpu_baselines
from memory import peak_bytes
from sized_workloads import SIZED_WORKLOADS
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
    thread_count: int = field(default_factory=torch.get_num_threads)


@dataclass
class Result:
    label: str
    seconds: dict[str, float]  # Of "torchext", "floor" and the others.
    baselines: list[str]
    memory: dict[str, float] = field(default_factory=dict)  # As a fraction of the logits' size.

    @property
    def pytorch_seconds(self) -> float:
        return min(self.seconds[name] for name in self.baselines if name != "jax")

    @property
    def speedup(self) -> float:
        return min(self.seconds[name] for name in self.baselines) / self.seconds["torchext"]


def _detach_tensors(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.detach() if isinstance(x, Tensor) else x for x in arguments)


def make_step(function: Function, arguments: tuple[Any, ...], backward: bool) -> Call:
    """A forward pass, or one with the gradients of all that requires them."""
    if not backward:
        detached = _detach_tensors(arguments)
        return lambda: function(*detached)
    leaves = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    results = function(*arguments)
    results = [results] if isinstance(results, Tensor) else results
    # As in `loss.backward()`, a scalar's gradient is 1, for which Liger-Kernel saves a pass.
    grad_output = [
        torch.rand_like(x) if x.dim() else torch.ones_like(x) for x in results if x.requires_grad
    ]
    if len(grad_output) < len(results):
        return lambda: torch.autograd.grad(
            [x for x in function(*arguments) if x.requires_grad],
            leaves,
            grad_output,
            allow_unused=True,
        )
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
    # These are the keywords of the factory in SIZED_WORKLOADS.
    sizes: dict[str, int] = field(default_factory=dict)
    identifier: str = ""

    @property
    def label(self) -> str:
        threads = ["1 thread"] if self.threads == 1 else []
        dtype = str(self.dtype).removeprefix("torch.")
        details = [dtype, self.layout, self.values, *threads, self.interface]
        unusual = [x for x in details if x not in ("float32", "contiguous", "normal", "function")]
        sizes = [f"{name}={size}" for name, size in self.sizes.items()]
        name = self.workload + " +backward" * self.backward
        return " ".join(
            [self.identifier, name, "x".join(map(str, self.shape)), *sizes, *unusual]
        ).lstrip()

    def shrink(self) -> Self:
        return replace(self, shape=(min(self.shape[0], 2), *self.shape[1:]))

    def make_workload(self) -> Workload:
        if self.sizes or self.workload not in WORKLOADS:
            return SIZED_WORKLOADS[self.workload](**self.sizes)
        return WORKLOADS[self.workload]

    def make_arguments(self, workload: Workload, device: str) -> tuple[Any, ...]:
        torch.manual_seed(0)
        with torch.device(device):
            x = inputs.make_logits(self.shape, self.dim, self.dtype, self.layout, self.values)
            others = workload.arguments(x, self.dim)
        arguments = x.requires_grad_(), self.dim, *others
        return arguments if self.backward else _detach_tensors(arguments)

    def measure(self, settings: Settings) -> Result:
        if self.interface == "compiled" and not settings.has_compiled_baseline:
            return replace(self, interface="function").measure(settings)
        torch.compiler.reset()
        workload = self.make_workload()
        arguments = self.make_arguments(workload, settings.device)
        x = arguments[0]
        baselines = {"eager": workload.baseline} | workload.alternatives | self.extra_baselines
        if workload.compiles and settings.has_compiled_baseline and not self.eager_only:
            baselines["compiled"] = compile_function(workload.baseline)
            for name, function in workload.alternatives.items():
                baselines[f"compiled {name}"] = compile_function(function)
        unranked_baselines = workload.unranked_baselines if self.values == "distilgpt2" else {}
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.threads or torch.get_num_threads())
            functions = {
                "torchext": self._get_implementation(workload, arguments),
                **baselines,
                **unranked_baselines,
            }
            calls = {name: make_step(f, arguments, self.backward) for name, f in functions.items()}
            peers = make_peer_steps(self.workload, arguments, self.backward, settings)
            if settings.device == "cpu" and settings.has_peer_baselines and not self.eager_only:
                peers |= jax_baselines.make_steps(
                    self.workload, arguments, self.backward, settings.thread_count
                )
            calls |= peers
            if workload.traffic:
                calls["floor"] = _make_memory_bound_call(x, *workload.traffic[self.backward])
            if workload.traffic and settings.device == "cpu":
                calls["exponentials"] = _make_exponential_call(x, workload.exponential_count)
            call_count = 1
            if self.interface == "graph" and settings.device == "cuda":
                calls = {name: capture_cuda_graph(call) for name, call in calls.items()}
                call_count = CALLS_PER_GRAPH
            seconds = time_interleaved(calls, settings.seconds, settings.device)
            if "exponentials" in seconds:
                seconds["floor"] = max(seconds["floor"], seconds.pop("exponentials"))
            result = Result(
                self.label, {k: v / call_count for k, v in seconds.items()}, [*baselines, *peers]
            )
        if self.backward and self.interface == "function" and workload.traffic:
            for name in "torchext", "eager":
                result.memory[name] = peak_bytes(calls[name], settings.device) / x.nbytes
        return result

    def _get_implementation(self, workload: Workload, arguments: tuple[Any, ...]) -> Function:
        if self.interface == "module" and workload.module:
            module = workload.module(*arguments[1:])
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
