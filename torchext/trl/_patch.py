"""Replaces the two functions with which TRL's trainers compute their per-token values."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import trl
from trl.trainer import distillation_trainer, utils

from torchext.trl._heads import DivergenceHead, LogProbHead

# TRL passes only the tokens with a label where this predicate holds for their device.
_COMPACTION_PREDICATE = "_use_triton"
_TARGETS = (
    (utils, "_ChunkedLogProbFunction", LogProbHead),
    (distillation_trainer, "ChunkedDivergenceFunction", DivergenceHead),
)
_originals: dict[tuple[ModuleType, str], Any] = {}


def _list_parameters(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    """The first one, `ctx` or `self`, is omitted."""
    return [(x.name, x.default) for x in inspect.signature(function).parameters.values()][1:]


def _check_target(module: ModuleType, name: str, head_type: Any) -> None:
    forward = getattr(getattr(module, name, None), "forward", None)
    expected, actual = _list_parameters(head_type.compute), forward and _list_parameters(forward)
    if actual != expected or not hasattr(module, _COMPACTION_PREDICATE):
        raise RuntimeError(
            f"patch_trainers does not support TRL {trl.__version__}: {module.__name__} must have "
            f"{_COMPACTION_PREDICATE}, and {name}.forward with the parameters and defaults "
            f"{expected}, got {actual}"
        )


def _include_cpu(predicate: Callable[[torch.device], bool]) -> Callable[[torch.device], bool]:
    return lambda device: device.type == "cpu" or predicate(device)


def patch_trainers() -> None:
    """Make TRL's trainers compute their per-token values with the fused head.

    It applies to the SFT, DPO, KTO, GRPO, RLOO and distillation trainers and their reference
    models, including those that exist already. TRL still computes every loss and metric.

    Raises:
        RuntimeError: The installed TRL's functions have other signatures. Nothing is changed.

    >>> torchext.trl.patch_trainers()
    >>> torchext.trl.unpatch_trainers()
    """
    if _originals:
        return
    for target in _TARGETS:
        _check_target(*target)
    for module, function_name, head_type in _TARGETS:
        for name, wrap in (function_name, head_type), (_COMPACTION_PREDICATE, _include_cpu):
            _originals[module, name] = original = getattr(module, name)
            setattr(module, name, wrap(original))


def unpatch_trainers() -> None:
    """Undo `patch_trainers`. Without a patch, nothing changes.

    >>> torchext.trl.unpatch_trainers()
    """
    for (module, name), original in _originals.items():
        setattr(module, name, original)
    _originals.clear()
