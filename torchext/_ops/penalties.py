"""Logit biases, and the repetition, presence and frequency penalties."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from torchext._inplace import check_no_overlap
from torchext._operator import Operator, define_composite
from torchext._records import LogitShaped, PerRowTensor, RowShaped, SymInt
from torchext._routing import Rule, make_overridable, route
from torchext._row_layout import RowLayout, check_floating, check_integer
from torchext._torch_compat import is_transform_active
from torchext._validation import (
    PerRow,
    PerRowInt,
    check_tensor,
    promote_to_floating,
    split_scalar_or_tensor,
    to_bool,
    to_float,
    to_int,
)

_MAX_ENTRY_COUNT = 2**29  # PenaltyParams::kMaxEntryCount


class _PenaltyArguments(NamedTuple):
    """Each of the last four tensors overrides its scalar."""

    logits: LogitShaped
    token_ids: RowShaped
    bias_index: RowShaped | None
    bias_value: RowShaped | None
    prompt_lengths_tensor: PerRowTensor | None
    repetition_penalty_tensor: PerRowTensor | None
    presence_penalty_tensor: PerRowTensor | None
    frequency_penalty_tensor: PerRowTensor | None
    prompt_lengths: SymInt
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float


def _check_class_indices(layout: RowLayout, name: str, indices: Tensor) -> None:
    if indices.dtype == torch.bool or indices.is_floating_point():
        raise ValueError(f"{name} must have an integer dtype, got {indices.dtype}")
    check_integer(name, indices.dtype)
    layout.check_device(name, indices)
    if indices.dim() == 0 or list(indices.shape[:-1]) != layout.row_shape:
        raise ValueError(
            f"{name} must have the row shape {layout.row_shape} of logits and one more dimension, "
            f"got shape {list(indices.shape)}"
        )


def _check_arguments(arguments: _PenaltyArguments) -> None:
    logits, token_ids = arguments.logits, arguments.token_ids
    bias_index, bias_value = arguments.bias_index, arguments.bias_value
    layout = RowLayout(logits, -1, "logits")
    if logits.dim() == 0:
        raise ValueError("logits must have a class dimension, got shape []")
    _check_class_indices(layout, "token_ids", token_ids)
    entry_count = token_ids.shape[-1]
    if (bias_index is None) != (bias_value is None):
        raise ValueError(
            "bias_index and bias_value must be given together, got only "
            f"{'bias_index' if bias_value is None else 'bias_value'}"
        )
    if bias_index is not None and bias_value is not None:
        _check_class_indices(layout, "bias_index", bias_index)
        check_floating("bias_value", bias_value.dtype)
        layout.check_device("bias_value", bias_value)
        if bias_value.shape != bias_index.shape:
            raise ValueError(
                f"bias_value must have the shape of bias_index, {list(bias_index.shape)}, got "
                f"shape {list(bias_value.shape)}"
            )
        entry_count += bias_index.shape[-1]
    if type(entry_count) is int and entry_count > _MAX_ENTRY_COUNT:
        raise ValueError(
            f"token_ids and bias_index must have at most {_MAX_ENTRY_COUNT} entries for each row "
            f"together, got {entry_count}"
        )
    layout.check_per_row_integers(prompt_lengths=arguments.prompt_lengths_tensor)
    layout.check_per_row_floats(
        repetition_penalty=arguments.repetition_penalty_tensor,
        presence_penalty=arguments.presence_penalty_tensor,
        frequency_penalty=arguments.frequency_penalty_tensor,
    )


def _infer_output(arguments: _PenaltyArguments) -> Tensor:
    _check_arguments(arguments)
    return torch.empty_like(arguments.logits)


_PENALTIES = Operator("apply_penalties", _PenaltyArguments, Tensor, _infer_output)
_PENALTIES.register_batching_rule()
_PENALTIES_INPLACE = Operator(
    "apply_penalties_", _PenaltyArguments, None, _check_arguments, mutates=["logits"]
)


def _run_inplace(arguments: _PenaltyArguments) -> None:
    logits = arguments.logits
    if not logits.is_contiguous():
        check_no_overlap(logits, "inplace=True")
    # Inductor gives a mutating operator offset 0 in place of a view's symbolic storage offset. And
    # PyTorch's fallback for a negated view corrupts memory if such an operator returns nothing.
    if isinstance(logits.storage_offset(), torch.SymInt) or logits.is_neg():
        logits.copy_(_PENALTIES(arguments))
    else:
        _PENALTIES_INPLACE.call_kernel(arguments)
        increment_version(logits)


# Dynamo cannot read a storage offset, so this runs as an operator while the graph is traced.
_TRACE_INPLACE = define_composite(
    "trace_penalties_", _PenaltyArguments, _run_inplace, mutates=["logits"]
)


def _compute_penalties(arguments: _PenaltyArguments, inplace: bool) -> Tensor:
    if not inplace:
        return _PENALTIES.dispatch(arguments)
    if is_transform_active():
        return arguments.logits.copy_(_PENALTIES(arguments))
    _TRACE_INPLACE(*arguments) if is_compiling() else _run_inplace(arguments)
    return arguments.logits


_RULE = Rule(_PENALTIES.layout, _compute_penalties)


def _split_penalty(
    name: str, value: PerRow, logits: Tensor, default: float, lower_bound: float = -inf
) -> tuple[float, Tensor | None]:
    if type(value) is not float:
        if isinstance(value, Tensor):
            return default, promote_to_floating(value)
        value = to_float(name, value)
    if not lower_bound < value < inf:
        requirement = "finite" if lower_bound == -inf else f"finite and above {lower_bound}"
        raise ValueError(f"{name} must be {requirement}, got {value}")
    return split_scalar_or_tensor(value, logits, default)


@make_overridable
def apply_penalties(
    logits: Tensor,
    token_ids: Tensor,
    *,
    prompt_lengths: PerRowInt = 0,
    repetition_penalty: PerRow = 1.0,
    presence_penalty: PerRow = 0.0,
    frequency_penalty: PerRow = 0.0,
    bias_index: Tensor | None = None,
    bias_value: Tensor | None = None,
    inplace: bool = False,
) -> Tensor:
    """Add a sparse bias to the logits, and then penalize the classes in each row's history.

    Args:
        logits: Floating logits, with classes along the last dimension.
        token_ids: Each row's history, of shape `[*row_shape, length]`. Ids without a logit,
            such as negative ones, are skipped.
        prompt_lengths: How many leading entries of `token_ids` are the prompt.
        repetition_penalty: Divides a positive logit, and multiplies a negative one, of each class
            that occurs anywhere in the row.
        presence_penalty, frequency_penalty: A class that occurs `n > 0` times after the prompt
            then loses `presence_penalty + n * frequency_penalty`.
        bias_index, bias_value: Of shape `[*row_shape, count]`. Negative indices are padding, and
            the values of equal indices are summed.
        inplace: Update and return `logits`, in a time that does not depend on the class count.

    Returns:
        The changed logits, in the shape and dtype of `logits` and without a gradient.

    >>> logits, token_ids = torch.tensor([[4.0, -1.0, 3.0]]), torch.tensor([[0, 1, 1, -1]])
    >>> torchext.apply_penalties(
    ...     logits, token_ids, prompt_lengths=1, repetition_penalty=2.0, frequency_penalty=0.5
    ... )
    tensor([[ 2., -3.,  3.]])
    """
    check_tensor("logits", logits)
    check_tensor("token_ids", token_ids)
    if bias_index is not None:
        check_tensor("bias_index", bias_index)
    if bias_value is not None:
        check_tensor("bias_value", bias_value)
    if type(prompt_lengths) is not int and isinstance(prompt_lengths, Tensor):
        prompt_length, prompt_lengths_tensor = 0, prompt_lengths
    else:
        prompt_length, prompt_lengths_tensor = to_int("prompt_lengths", prompt_lengths), None
        if token_ids.dim() > 0 and not 0 <= prompt_length <= token_ids.shape[-1]:
            raise IndexError(
                f"prompt_lengths must be in [0, token_ids.shape[-1]], got {prompt_length} for "
                f"token_ids of shape {list(token_ids.shape)}"
            )
    repetition, repetition_tensor = _split_penalty(
        "repetition_penalty", repetition_penalty, logits, 1.0, lower_bound=0
    )
    presence, presence_tensor = _split_penalty("presence_penalty", presence_penalty, logits, 0.0)
    frequency, frequency_tensor = _split_penalty(
        "frequency_penalty", frequency_penalty, logits, 0.0
    )
    arguments = _PenaltyArguments(
        logits,
        token_ids,
        bias_index,
        bias_value,
        prompt_lengths_tensor,
        repetition_tensor,
        presence_tensor,
        frequency_tensor,
        prompt_length,
        repetition,
        presence,
        frequency,
    )
    inplace = to_bool("inplace", inplace)
    if inplace and logits.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "inplace=True needs logits that do not require a gradient, as apply_penalties has "
            "none: detach them, or call it under torch.no_grad()"
        )
    if type(logits) is Tensor:
        return _compute_penalties(arguments, inplace)
    output = route(_RULE, arguments, inplace=inplace)
    # A DTensor's local part may be a copy. Otherwise this takes no time.
    return logits.copy_(output) if inplace and output is not logits else output
