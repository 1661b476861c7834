"""The output of a fused call, which has `token_accuracy` and no logits."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from torchext.transformers._deferred_logits import DeferredLogits

_OUTPUT_TYPES: dict[type, type] = {}


def _convert_to_tuple(output: Any) -> tuple[Any, ...]:
    """Omitting `logits` like any other None would move the later fields to its index."""
    values = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    return tuple(x for name, x in values.items() if x is not None or name == "logits")


def _reduce_output(output: Any) -> tuple[Any, ...]:
    """Pickle cannot find a generated class by its name, so it stores the base class."""
    return make_output, (type(output).__base__, dict(output))


@torch.compiler.assume_constant_result  # Dynamo cannot trace the creation of a class.
def _register_output_type(base: type) -> None:
    """DDP and accelerate rebuild an output from its fields, so `token_accuracy` must be one."""
    if base not in _OUTPUT_TYPES:
        fields = [("token_accuracy", Tensor | None, None)]
        _OUTPUT_TYPES[base] = dataclasses.make_dataclass(
            base.__name__,
            fields,
            bases=(base,),
            namespace={"to_tuple": _convert_to_tuple, "__reduce__": _reduce_output},
        )


def make_output(base: type, fields: dict[str, Any]) -> Any:
    _register_output_type(base)
    return _OUTPUT_TYPES[base](**fields)


def convert_output(output: Any, token_accuracy: Tensor) -> Any:
    if isinstance(output, tuple):
        return *(None if isinstance(x, DeferredLogits) else x for x in output), token_accuracy
    fields = {name: x for name, x in output.items() if not isinstance(x, DeferredLogits)}
    return make_output(type(output), fields | {"token_accuracy": token_accuracy})
