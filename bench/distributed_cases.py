"""The vocabulary-parallel losses on two ranks."""

import datetime
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist
import torch.nn.functional as F
from case import Result, Settings
from memory import peak_bytes
from timing import time_interleaved

import torchext


@dataclass
class ShardedCase:
    """Two processes of one thread each, on gloo. With `hidden_size`, the loss includes the head."""

    rows: int
    classes: int
    hidden_size: int | None = None

    @property
    def label(self) -> str:
        if self.hidden_size is None:
            return f"vocab_parallel_cross_entropy +backward {self.rows}x{self.classes}"
        shape = f"{self.rows}x{self.hidden_size}x{self.classes}"
        return f"vocab_parallel_linear_cross_entropy +backward {shape}"

    def measure(self, settings: Settings) -> Result:
        results = torch.multiprocessing.get_context("spawn").SimpleQueue()
        with tempfile.TemporaryDirectory() as directory:
            torch.multiprocessing.spawn(self._rank, (f"file://{directory}/store", results), 2)
        return results.get()

    def _make_calls(self) -> dict[str, Callable[[], object]]:
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
        from torch.distributed.tensor.parallel import loss_parallel

        mesh, labels = init_device_mesh("cpu", (2,)), torch.randint(self.classes, (self.rows,))
        if self.hidden_size is None:
            tensors = [(torch.randn(self.rows, self.classes), Shard(1))]
        else:
            weight = torch.randn(self.classes, self.hidden_size) / self.hidden_size**0.5
            tensors = [(torch.randn(self.rows, self.hidden_size), Replicate()), (weight, Shard(0))]
        leaves = [distribute_tensor(x, mesh, [y]).requires_grad_() for x, y in tensors]
        has_head = self.hidden_size is not None
        function = torchext.linear_cross_entropy if has_head else torchext.cross_entropy

        def implementation() -> None:
            torch.autograd.grad(function(*leaves, labels), leaves)

        def baseline() -> None:
            with loss_parallel():
                logits = F.linear(*leaves) if has_head else leaves[0]
                torch.autograd.grad(F.cross_entropy(logits, labels), leaves)

        return {"torchext": implementation, "eager": baseline}

    def _rank(self, rank: int, store: str, results: SimpleQueue) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        dist.init_process_group("gloo", store, datetime.timedelta(minutes=5), 2, rank)
        calls = self._make_calls()
        # The ranks must make the same number of calls, so the clock cannot decide it.
        seconds = time_interleaved(calls, 0, round_seconds=0, min_round_count=15)
        shard_bytes = self.rows * -(-self.classes // 2) * torch.float32.itemsize
        memory = {name: peak_bytes(call) / shard_bytes for name, call in calls.items()}
        if rank == 0:
            results.put(Result(self.label, seconds, ["eager"], memory))
        dist.destroy_process_group()
