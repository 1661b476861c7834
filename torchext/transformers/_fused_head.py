"""Defers the call of a model's head until its loss, and then fuses the two."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchext._ops.linear_cross_entropy import linear_cross_entropy
from torchext._torch_compat import get_global_output_hooks, get_output_hooks
from torchext.transformers._deferred_logits import DeferredLogits, get_execution_mode


class HeadOptions(NamedTuple):
    z_loss: float
    label_smoothing: float
    chunk_size: int | None

    @property
    def changes_loss(self) -> bool:
        return self.z_loss > 0 or self.label_smoothing > 0


@contextlib.contextmanager
def _override_method(module: nn.Module, name: str, method: object) -> Iterator[None]:
    attributes = module.__dict__
    previous = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        if previous is None:
            del attributes[name]
        else:
            attributes[name] = previous


def _get_forward_name(head: nn.Module) -> str:
    """With a `device_map`, accelerate's `forward` moves the tensors and calls `_old_forward`."""
    hook = getattr(head, "_hf_hook", None)
    only_moves = all(type(x).__name__ == "AlignDevicesHook" for x in getattr(hook, "hooks", [hook]))
    return "_old_forward" if only_moves else "forward"


def _is_defined_in(hook: object, package: str) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(package)


def get_checked_head(head: nn.Module) -> Any:
    """Return the `nn.Linear`, and raise unless a call gives `F.linear` of its parameters alone."""
    hooks = get_output_hooks(head)
    if hasattr(head, "_orig_mod"):  # `compile_regions` compiles the head on its own.
        head = head.get_submodule("_orig_mod")
        hooks += get_output_hooks(head)
    forward = head.__dict__.get(_get_forward_name(head), type(head).forward)
    if getattr(forward, "__func__", forward) is not nn.Linear.forward:
        raise ValueError(
            "patch_causal_lm needs a head with the forward of torch.nn.Linear, without an adapter "
            f"or quantization, got another forward in {type(head).__module__}.{type(head).__name__}"
        )
    # PyTorch's own global hooks only observe, as those of FlopCounterMode do.
    hooks = [x for x in hooks if not _is_defined_in(x, "torch.distributed.fsdp.")]
    hooks += [x for x in get_global_output_hooks() if not _is_defined_in(x, "torch.")]
    if hooks:
        raise ValueError(
            f"patch_causal_lm computes no logits, so it cannot run the head's hook {hooks[0]!r}"
        )
    return head


class FusedHead:
    """Replaces the head during one call of the model."""

    def __init__(self, head: Any, options: HeadOptions) -> None:
        self._head, self._options = get_checked_head(head), options
        self.token_accuracy: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        mode = get_execution_mode(hidden.device)
        return DeferredLogits(hidden, self._head.out_features, self._compute_loss, mode)

    def _compute_loss(self, hidden: Tensor, target: Tensor, **keywords: Any) -> Tensor:
        """Compute the loss inside a call of the head, since FSDP gathers its weight only there."""
        if len(target) == 0 < len(hidden):
            raise ValueError("labels are required, because this model's loss ignores shift_labels")
        if keywords["label_smoothing"] and self._options.label_smoothing:
            raise ValueError("label_smoothing must be 0 for a model whose own loss smooths labels")
        keywords["label_smoothing"] += self._options.label_smoothing
        losses = []

        def forward(hidden: Tensor) -> Tensor:
            losses.append(self._run_fused_loss(hidden, target.to(hidden.device), **keywords))
            # FSDP hooks the output's gradient, but it may also round the output to 16 bits. So
            # the output is a zero that depends on the loss.
            return losses[0].flatten()[:0].sum()

        with _override_method(self._head, _get_forward_name(self._head), forward):
            zero = self._head(hidden)
        return (losses[0] + zero).float()

    def _run_fused_loss(self, hidden: Tensor, target: Tensor, **keywords: Any) -> Tensor:
        weight = self._head.weight
        if type(weight) not in (Tensor, nn.Parameter):  # A subclass can override `F.linear`.
            raise ValueError(
                f"patch_causal_lm needs a plain tensor as the head's weight, got {type(weight)}"
            )
        loss, statistics = linear_cross_entropy(
            hidden,
            weight,
            target,
            linear_bias=self._head.bias,
            z_loss=self._options.z_loss,
            chunk_size=self._options.chunk_size,
            # Skipping synchronizes with a GPU, which a compiled CUDA graph does not allow.
            skip_ignored_rows=None if torch.compiler.is_compiling() else True,
            return_statistics=True,
            **keywords,
        )
        if self.token_accuracy is None:  # Any later loss is an auxiliary one.
            is_valid = target != keywords["ignore_index"]
            correct_count = (is_valid & (statistics.argmax == target)).sum()
            self.token_accuracy = correct_count / is_valid.sum().clamp_min(1)
        return loss
