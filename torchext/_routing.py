"""Sends a public function's call to its dense, jagged or sharded implementation, or to a tracer."""

import functools
from collections.abc import Callable
from types import NoneType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from torchext._jagged import call_on_values
from torchext._records import RecordLayout
from torchext._validation import check_not_nested

_PLAIN_TYPES = NoneType, Tensor, torch.nn.Parameter


class Rule(NamedTuple):
    """How a function computes its result from its parsed arguments, whose first has the rows."""

    layout: RecordLayout[Any]
    compute: Callable[..., Any]  # It takes a record of dense tensors.
    can_shard_classes: bool = False  # `compute` then also takes a `VocabShard` as `shard`.
    takes_jagged: bool = False
    row_rank: int | None = None  # How many leading dimensions may stay sharded, if not all.


def is_dtensor(value: Any) -> bool:
    """This does not import DTensor's module, which takes a second."""
    return hasattr(value, "device_mesh")


def route(rule: Rule, arguments: Any, **keywords: Any) -> Any:
    """Return `rule.compute(arguments, **keywords)`, for any kind of tensor."""
    input, weight = arguments[0], None
    if isinstance(input, tuple):  # It is a nested record, whose weight may be the only DTensor.
        weight, input = getattr(input, "linear_weight", None), input[0]
    is_sharded = type(weight) not in _PLAIN_TYPES and is_dtensor(weight)
    if type(input) is Tensor and not is_sharded:
        return rule.compute(arguments, **keywords)
    is_sharded = is_sharded or is_dtensor(input)
    if not is_sharded and input.layout != torch.jagged:
        return rule.compute(arguments, **keywords)
    compute = functools.partial(rule.compute, **keywords)
    if is_sharded:
        from torchext._sharding.call import call_on_shards  # It imports DTensor.

        return call_on_shards(
            rule.layout, compute, arguments, rule.can_shard_classes, rule.row_rank
        )
    if not rule.takes_jagged:
        check_not_nested(input)
    return call_on_values(rule.layout, compute, arguments)


def make_overridable[Function: Callable[..., Any]](function: Function) -> Function:
    """Pass a call to an argument that has `__torch_function__` and is no tensor, like a `Proxy`.

    Parsing rejects such an argument, so a valid call spends no time on looking for one.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError):
            overriders = [
                x
                for x in (*args, *kwargs.values())
                if hasattr(x, "__torch_function__") and not isinstance(x, Tensor)
            ]
            if not overriders:
                raise
        return handle_torch_function(call, overriders, *args, **kwargs)

    # Dynamo limits the graphs of each code object, so the functions must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__code__.co_name)
    return functools.update_wrapper(call, function)  # type: ignore[return-value]
