"""Calls a module with a replacement for its `forward`, so that its input hooks still run."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from torchext._torch_compat import get_global_output_hooks, get_output_hooks


def _get_forward_name(module: nn.Module) -> str:
    """With a `device_map`, accelerate's `forward` moves the tensors and calls `_old_forward`."""
    hook = module.__dict__.get("_hf_hook")  # `getattr` on a PEFT wrapper would find its child's.
    only_moves = all(type(x).__name__ == "AlignDevicesHook" for x in getattr(hook, "hooks", [hook]))
    return "_old_forward" if only_moves else "forward"


def _is_defined_in(value: object, package: str) -> bool:
    return (getattr(value, "__module__", None) or "").startswith(package)


def get_forward_function(module: nn.Module) -> object:
    forward = module.__dict__.get(_get_forward_name(module), type(module).forward)
    return getattr(forward, "__func__", forward)


def get_class_name(module: nn.Module) -> str:
    """Return the qualified name of the class that `module` had before `fully_shard`."""
    cls = type(module)
    if _is_defined_in(cls.__bases__[0], "torch.distributed.fsdp"):
        cls = cls.__bases__[-1]
    return f"{cls.__module__}.{cls.__name__}"


def get_checked_module(module: nn.Module) -> Any:
    """Return the uncompiled module, and raise if a hook would receive its output."""
    hooks = get_output_hooks(module)
    # `compile_regions` compiles the head on its own.
    if (uncompiled := dict(module.named_children()).get("_orig_mod")) is not None:
        module = uncompiled
        hooks += get_output_hooks(module)
    # PyTorch's own global hooks only observe, as those of FlopCounterMode do.
    hooks = [x for x in hooks if not _is_defined_in(x, "torch.distributed.fsdp.")]
    hooks += [x for x in get_global_output_hooks() if not _is_defined_in(x, "torch.")]
    if hooks:
        raise ValueError(
            f"patch_causal_lm computes no logits, so it cannot run the head's hook {hooks[0]!r}"
        )
    return module


def call_with_forward(
    module: nn.Module, input: Tensor, forward: Callable[[Tensor], Tensor]
) -> Tensor:
    """FSDP and accelerate's offloading provide the parameters only during such a call."""

    def checked_forward(input: Tensor, **keywords: object) -> Tensor:
        # PEFT's pre-hooks pass keywords.
        if names := [name for name, x in keywords.items() if x is not None]:
            raise ValueError(f"patch_causal_lm cannot fuse a head that is called with {names[0]}")
        return forward(input)

    attributes, name = module.__dict__, _get_forward_name(module)
    previous = attributes.get(name)
    attributes[name] = checked_forward
    try:
        return module(input)
    finally:
        if previous is None:
            del attributes[name]
        else:
            attributes[name] = previous
