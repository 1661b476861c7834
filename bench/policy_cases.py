"""The drop-ins for transformers' sampling and for `torch.distributions.Categorical`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import inputs
import torch
from case import Result, Settings
from timing import Call, time_interleaved
from torch import Tensor

import torchext


@dataclass
class GenerateCase:
    """The work of `generate` from a model's logits to the next tokens."""

    rows: int
    classes: int = 151936
    top_k: int | None = None
    is_seeded: bool = False
    prompt_length: int = 512

    @property
    def label(self) -> str:
        options = ["top-k"] * bool(self.top_k) + ["top-p"] + ["seeded"] * self.is_seeded
        return f"generate {' '.join(options)} {self.rows}x{self.classes}"

    def shrink(self) -> Self:
        return replace(self, rows=min(self.rows, 2), classes=1000)

    def measure(self, settings: Settings) -> Result:
        import transformers  # Its import takes seconds, and the other suites do not need it.

        from torchext.transformers import SampleLogitsProcessor

        torch.manual_seed(0)
        with torch.device(settings.device):
            shape = self.rows, self.classes
            logits = inputs.make_logits(shape, 1, torch.float32, "contiguous", "normal")
            input_ids = torch.randint(self.classes, (self.rows, self.prompt_length))
            seed = torch.arange(self.rows) if self.is_seeded else None
        sampler = SampleLogitsProcessor(temperature=0.7, top_k=self.top_k, top_p=0.9, seed=seed)
        processors = transformers.LogitsProcessorList([sampler])
        warpers = transformers.LogitsProcessorList([transformers.TemperatureLogitsWarper(0.7)])
        if self.top_k:
            warpers.append(transformers.TopKLogitsWarper(self.top_k))
        warpers.append(transformers.TopPLogitsWarper(0.9))
        calls: dict[str, Call] = {
            "torchext": lambda: processors(input_ids, logits.clone()).argmax(-1),
            "transformers": lambda: warpers(input_ids, logits.clone()).softmax(-1).multinomial(1),
            "floor": lambda: logits.clone().argmax(-1),  # Greedy decoding does this much.
        }
        seconds = time_interleaved(calls, settings.seconds, settings.device)
        return Result(self.label, seconds, ["transformers"])


@dataclass
class CategoricalCase:
    """Constructs a distribution and calls `method`. "step" is all three, and a backward pass."""

    rows: int
    classes: int
    method: str = "step"  # Or "sample", "log_prob" or "entropy".
    parameter: str = "logits"  # Or "probs".
    validate_args: bool = True  # This is PyTorch's default, until `torch.compile` changes it.
    sample_shape: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        details = [f"{count} samples" for count in self.sample_shape]
        details += ["unvalidated"] * (not self.validate_args)
        name = f"Categorical({self.parameter}) {self.method} {self.rows}x{self.classes}"
        return " ".join([name, *details])

    def shrink(self) -> Self:
        return replace(self, rows=2)

    def measure(self, settings: Settings) -> Result:
        torch.manual_seed(0)
        with torch.device(settings.device):
            logits = torch.randn(self.rows, self.classes)
            actions = torch.randint(self.classes, (*self.sample_shape, self.rows))
            grad_outputs = torch.randn(actions.shape), torch.randn(self.rows)
        x = logits if self.parameter == "logits" else logits.softmax(-1)
        x.requires_grad_(self.method == "step")
        classes = {
            "torchext": torchext.distributions.Categorical,
            "eager": torch.distributions.Categorical,
        }
        calls: dict[str, Call] = {
            name: partial(self._run_method, cls, x, actions, grad_outputs)
            for name, cls in classes.items()
        }
        return Result(
            self.label, time_interleaved(calls, settings.seconds, settings.device), ["eager"]
        )

    def _run_method(
        self, cls: Any, x: Tensor, actions: Tensor, grad_outputs: tuple[Tensor, Tensor]
    ) -> object:
        policy = cls(**{self.parameter: x}, validate_args=self.validate_args)
        if self.method == "sample":
            return policy.sample(self.sample_shape)
        if self.method == "log_prob":
            return policy.log_prob(actions)
        if self.method == "entropy":
            return policy.entropy()
        outputs = policy.log_prob(policy.sample(self.sample_shape)), policy.entropy()
        return torch.autograd.grad(outputs, x, grad_outputs)
