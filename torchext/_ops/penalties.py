"""Logit biases, and the repetition, presence and frequency penalties."""

from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from torchext._autograd import call_below_autograd, register_non_differentiable
from torchext._inplace import check_no_overlap
from torchext._library import (
    LIBRARY,
    SymInt,
    define_batching_rule,
    define_op,
    make_parameter_schema,
)
from torchext._row_layout import (
    RowLayout,
    batch_per_row,
    check_floating,
    check_integer,
    move_batch_dim,
)
from torchext._tensor_like import needs_redirect, redirect_call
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


class PenaltyOptions(NamedTuple):
    """Each has a per-row tensor in the schema that overrides it."""

    prompt_lengths: SymInt
    repetition: float
    presence: float
    frequency: float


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


def _check_arguments(
    logits: Tensor,
    token_ids: Tensor,
    bias_index: Tensor | None,
    bias_value: Tensor | None,
    *others: Any,
) -> None:
    prompt_lengths, repetition, presence, frequency, _options = others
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
    layout.check_per_row_integers(prompt_lengths=prompt_lengths)
    layout.check_per_row_floats(
        repetition_penalty=repetition, presence_penalty=presence, frequency_penalty=frequency
    )


def _infer_output(logits: Tensor, *others: Any) -> Tensor:
    _check_arguments(logits, *others)
    return torch.empty_like(logits)


_TENSORS = (
    "Tensor token_ids, Tensor? bias_index, Tensor? bias_value, Tensor? prompt_lengths_tensor, "
    "Tensor? repetition_tensor, Tensor? presence_tensor, Tensor? frequency_tensor"
)
_APPLY_PENALTIES = define_op(
    f"apply_penalties(Tensor logits, {_TENSORS}, ...) -> Tensor", PenaltyOptions, _infer_output
)
_APPLY_PENALTIES_INPLACE = define_op(
    f"apply_penalties_(Tensor(a!) logits, {_TENSORS}, ...) -> ()", PenaltyOptions, _check_arguments
)
_dispatch_penalties = register_non_differentiable(_APPLY_PENALTIES)


def _detach_all(arguments: tuple[Any, ...]) -> list[Any]:
    return [x.detach() if isinstance(x, Tensor) else x for x in arguments]


def _run_inplace(logits: Tensor, *others: Any) -> None:
    if not logits.is_contiguous():
        check_no_overlap(logits, "inplace=True")
    call_below_autograd(_APPLY_PENALTIES_INPLACE, (logits, *others))
    increment_version(logits)


def _trace_inplace(logits: Tensor, *others: Any) -> None:
    """Inductor gives a mutating operator offset 0 in place of a view's symbolic storage offset.

    Dynamo cannot read that offset, so this runs as an operator while the graph is traced.
    """
    if isinstance(logits.storage_offset(), torch.SymInt):
        logits.copy_(_APPLY_PENALTIES(logits, *others))
    else:
        _APPLY_PENALTIES_INPLACE(logits, *others)


LIBRARY.impl(_APPLY_PENALTIES_INPLACE, _run_inplace, "Autograd")
LIBRARY.define(
    f"trace_penalties_(Tensor(a!) logits, {_TENSORS}, "
    f"{make_parameter_schema(PenaltyOptions)}) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("trace_penalties_", _trace_inplace, "CompositeImplicitAutograd")


@define_batching_rule(_APPLY_PENALTIES)
def _apply_penalties_batched(
    info: Any, in_dims: tuple[int | None, ...], *arguments: Any
) -> tuple[Tensor, int]:
    lists = [
        None if x is None else move_batch_dim(x, batch_dim, info.batch_size)
        for x, batch_dim in zip(arguments[:4], in_dims, strict=False)
    ]
    logits: Any = lists[0]
    if logits.dim() == 1:
        raise ValueError("logits must have a class dimension, got shape []")
    options = [
        batch_per_row(x, batch_dim, logits) if isinstance(x, Tensor) else x
        for x, batch_dim in zip(arguments[4:], in_dims[4:], strict=True)
    ]
    return _dispatch_penalties(*lists, *options), 0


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
        logits: Logits, with classes along the last dimension.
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

    The result has no gradient.

    >>> logits, token_ids = torch.tensor([[4.0, -1.0, 3.0]]), torch.tensor([[0, 1, 1, -1]])
    >>> torchext.apply_penalties(
    ...     logits, token_ids, prompt_lengths=1, repetition_penalty=2.0, frequency_penalty=0.5
    ... )
    tensor([[ 2., -3.,  3.]])
    """
    if type(logits) is not Tensor and needs_redirect(logits):
        return redirect_call(apply_penalties, locals())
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
    repetition = _split_penalty("repetition_penalty", repetition_penalty, logits, 1.0, 0)
    presence = _split_penalty("presence_penalty", presence_penalty, logits, 0.0)
    frequency = _split_penalty("frequency_penalty", frequency_penalty, logits, 0.0)
    arguments = (
        *(logits, token_ids, bias_index, bias_value),
        *(prompt_lengths_tensor, repetition[1], presence[1], frequency[1]),
        *(prompt_length, repetition[0], presence[0], frequency[0]),
    )
    if not to_bool("inplace", inplace):
        return _dispatch_penalties(*_detach_all(arguments))
    if logits.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "inplace=True needs logits that do not require a gradient, as apply_penalties has "
            "none: detach them, or call it under torch.no_grad()"
        )
    if is_transform_active():
        return logits.copy_(_dispatch_penalties(*_detach_all(arguments)))
    (torch.ops.torchext.trace_penalties_.default if is_compiling() else _run_inplace)(*arguments)
    return logits
