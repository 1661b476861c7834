"""A linear layer fused with its loss, forward and backward."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from case import Result, Settings, compile_function, make_peer_steps, make_step
from memory import peak_bytes
from timing import Call, time_interleaved
from torch import Tensor

import torchext

IGNORED_FRACTIONS = {"half ignored": 0.5, "90% ignored": 0.9}


def _compute_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), labels)


def _compute_log_prob(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(x, weight), labels, reduction="none")


def _compute_kl_div(x: Tensor, weight: Tensor, y: Tensor, target_weight: Tensor) -> Tensor:
    log_q, log_p = F.linear(x, weight).log_softmax(-1), F.linear(y, target_weight).log_softmax(-1)
    return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)


def _compute_js_div(x: Tensor, weight: Tensor, y: Tensor, target_weight: Tensor) -> Tensor:
    log_q, log_p = F.linear(x, weight).log_softmax(-1), F.linear(y, target_weight).log_softmax(-1)
    log_m = ((log_q.exp() + log_p.exp()) / 2).log()
    kl_div = partial(F.kl_div, log_m, reduction="batchmean", log_target=True)
    return (kl_div(log_p) + kl_div(log_q)) / 2


def _compute_chunked(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions()
    return F.linear_cross_entropy(x, weight, labels, options=options)


UNFUSED = {
    "linear_cross_entropy": _compute_cross_entropy,
    "linear_log_prob": _compute_log_prob,
    "linear_kl_div": _compute_kl_div,
    "linear_js_div": _compute_js_div,
}


def make_matmuls(x: Tensor, weight: Tensor, forward_count: int) -> Call:
    """The matmuls alone, unchunked and into touched memory."""
    is_frozen, x, weight = not weight.requires_grad, x.detach(), weight.detach()
    logits, grad_input, grad_weight = x.new_zeros(len(x), len(weight)), x.clone(), weight.clone()

    def multiply() -> None:
        for _ in range(forward_count):
            torch.mm(x, weight.T, out=logits)
        torch.mm(logits, weight, out=grad_input)
        if not is_frozen:
            torch.mm(logits.T, x, out=grad_weight)

    return multiply


def make_layer(
    token_count: int, hidden_size: int, class_count: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    weight = torch.randn(class_count, hidden_size, dtype=dtype) * 0.05
    return torch.randn(token_count, hidden_size, dtype=dtype), weight


@dataclass
class LinearCase:
    tokens: int
    hidden: int
    classes: int
    dtype: torch.dtype = torch.float32
    name: str = "linear_cross_entropy"

    @property
    def label(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.name} +backward {self.tokens}x{self.hidden}x{self.classes} {dtype}"

    def shrink(self) -> Self:
        return replace(self, tokens=16, hidden=8)

    def measure(self, settings: Settings) -> Result:
        is_divergence, function = self.name.endswith("div"), getattr(torchext, self.name)
        with torch.device(settings.device):
            x, weight = (tensor.requires_grad_() for tensor in self._make_layer())
            labels, uniform = torch.randint(self.classes, (self.tokens,)), torch.rand(self.tokens)
            arguments = x, weight, *(self._make_layer() if is_divergence else [labels])
        baselines = {"eager": UNFUSED[self.name]}
        if settings.has_compiled_baseline:
            baselines["compiled"] = compile_function(UNFUSED[self.name])
        variants = {}
        if self.name == "linear_cross_entropy":
            variants["statistics"] = lambda *args: function(*args, return_statistics=True)[0]
            if hasattr(F, "linear_cross_entropy"):
                baselines["chunked"] = _compute_chunked
        functions = {"torchext": function, **variants, **baselines}
        calls = {name: make_step(f, arguments, True) for name, f in functions.items()}
        peers = make_peer_steps(self.name, arguments, True, settings)
        calls |= peers
        for name, fraction in IGNORED_FRACTIONS.items():
            is_valid = uniform > uniform.quantile(fraction)
            skipping = partial(function, skip_ignored_rows=True)
            calls[name] = (
                make_step(partial(skipping, row_mask=is_valid), arguments, True)
                if is_divergence
                else make_step(skipping, (x, weight, labels.where(is_valid, -100)), True)
            )
        logit_bytes = self.tokens * self.classes * self.dtype.itemsize
        memory = {
            name: (peak_bytes(calls[name], settings.device) - x.nbytes - weight.nbytes)
            / logit_bytes
            for name in ("torchext", "eager")
        }
        calls["floor"] = make_matmuls(x, weight, 1 + is_divergence)
        seconds = time_interleaved(calls, settings.seconds, settings.device, min_round_count=3)
        return Result(self.label, seconds, [*baselines, *peers], memory)

    def _make_layer(self) -> tuple[Tensor, Tensor]:
        return make_layer(self.tokens, self.hidden, self.classes, self.dtype)


@dataclass
class SupportCase(LinearCase):
    """Each row has 1 to 15 classes, padded to 256. The baselines are the dense calls."""

    name: str = "linear_log_prob support"

    def measure(self, settings: Settings) -> Result:
        with torch.device(settings.device):
            x, weight = (tensor.requires_grad_() for tensor in self._make_layer())
            is_padding = torch.arange(256) >= torch.randint(1, 16, (self.tokens, 1))
            support = torch.randint(self.classes, is_padding.shape).masked_fill(is_padding, -1)
        function = partial(torchext.linear_log_prob, support=support, skip_ignored_rows=True)
        functions = {
            "torchext": function,
            "without skipping": partial(function, skip_ignored_rows=False),
            "eager": _compute_log_prob,
            "unfused": lambda x, weight, index: torchext.log_prob(F.linear(x, weight), index),
        }
        arguments = x, weight, support[:, 0]
        calls = {name: make_step(f, arguments, True) for name, f in functions.items()}
        seconds = time_interleaved(calls, settings.seconds, settings.device, min_round_count=3)
        return Result(self.label, seconds, ["eager", "unfused"])
