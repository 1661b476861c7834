"""The head of each of TRL's trainers, with and without `patch_trainers`."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from case import Result, Settings
from linear_cases import make_layer, make_matmuls
from memory import peak_bytes
from timing import Call, time_interleaved

# These are the optional outputs that each trainer requests.
_OUTPUTS = {
    "SFT": ("log_probs", "entropy", "is_top1"),
    "DPO": ("log_probs", "entropy", "mean_logits", "is_top1"),
    "KTO": ("log_probs", "entropy", "mean_logits"),
    "GRPO": ("log_probs", "entropy"),  # RLOO requests these too.
}


@dataclass
class TrlHeadCase:
    token_count: int
    hidden_size: int
    class_count: int
    dtype: torch.dtype
    trainer: str
    is_frozen: bool

    @property
    def label(self) -> str:
        shape = f"{self.token_count}x{self.hidden_size}x{self.class_count}"
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.trainer} {'frozen' if self.is_frozen else 'trainable'} {shape} {dtype}"

    def shrink(self) -> Self:
        return replace(self, token_count=16, hidden_size=8, class_count=300)

    def measure(self, settings: Settings) -> Result:
        from trl.trainer import distillation_trainer, utils

        import torchext.trl

        is_distillation = self.trainer == "distillation"
        layer = self.token_count, self.hidden_size, self.class_count, self.dtype
        with torch.device(settings.device):
            (x, weight), teacher = make_layer(*layer), make_layer(*layer) if is_distillation else ()
            targets = torch.randint(self.class_count, (self.token_count,))
            has_uniform_gradient = is_distillation or self.trainer == "SFT"
            grad_output = (torch.ones if has_uniform_gradient else torch.randn)(self.token_count)
        leaves = [tensor.requires_grad_() for tensor in ([x] if self.is_frozen else [x, weight])]
        arguments: tuple[Any, ...] = x, weight, None
        if is_distillation:
            arguments += *teacher, None, 0.5
        else:
            chunk_size = utils._CHUNKED_LOGPROB_CHUNK_SIZE
            arguments += targets, 1.0, chunk_size, None, 1.0, _OUTPUTS[self.trainer]

        def make_call() -> Call:
            function = (
                distillation_trainer.ChunkedDivergenceFunction
                if is_distillation
                else utils._ChunkedLogProbFunction
            )
            return lambda: torch.autograd.grad(function.apply(*arguments)[0], leaves, grad_output)

        torchext.trl.patch_trainers()
        calls = {"torchext": make_call()}
        torchext.trl.unpatch_trainers()
        calls["TRL"] = make_call()
        gradient_bytes = sum(leaf.nbytes for leaf in leaves)
        logit_bytes = self.token_count * self.class_count * self.dtype.itemsize
        memory = {
            name: (peak_bytes(call, settings.device) - gradient_bytes) / logit_bytes
            for name, call in calls.items()
        }
        is_recomputed = not (self.is_frozen or has_uniform_gradient)
        calls["floor"] = make_matmuls(x, weight, 1 + is_distillation + is_recomputed)
        seconds = time_interleaved(calls, settings.seconds, settings.device, min_round_count=3)
        return Result(self.label, seconds, ["TRL"], memory)
