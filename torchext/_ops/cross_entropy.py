"""Cross-entropy from logits, alone or with its softmax."""

from typing import Any, Literal, TypedDict, Unpack, overload

from torch import Tensor
from torch.compiler import is_compiling

from torchext._inplace import can_overwrite, check_overwritable
from torchext._ops.cross_entropy_operators import (
    CROSS_ENTROPY,
    SOFTMAX_WITH_CROSS_ENTROPY,
    CrossEntropyArguments,
    CrossEntropyParams,
    WithSoftmaxArguments,
    apply_inplace_cross_entropy,
)
from torchext._records import make_record
from torchext._routing import Rule, make_overridable, route
from torchext._row_statistics import RowStatistics, unpack_row_statistics
from torchext._sharding.collectives import VocabShard
from torchext._sharding.kernels import ShardParams
from torchext._sharding.loss import compute_shard_loss
from torchext._torch_compat import is_transform_active
from torchext._validation import (
    PerRow,
    PerRowInt,
    Reduction,
    get_probability_dtype,
    parse_loss_tensors,
    parse_non_negative,
    parse_reduction,
    parse_row_weight,
    parse_softcap,
    parse_unit_interval,
    split_temperature,
    to_bool,
    to_int,
)


def parse_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = -1,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    row_mask: PerRowInt | None = None,
    row_weight: PerRow | None = None,
    return_statistics: bool = False,
) -> CrossEntropyParams:
    """`input` has the logits or the hidden states. A default skips its check, which saves time."""
    dim, row_mask = parse_loss_tensors(input, target, weight, dim, row_mask)
    temperature_tensor = None
    if type(temperature) is not float or temperature != 1.0:
        temperature, temperature_tensor = split_temperature(temperature, input)
    if type(ignore_index) is not int or ignore_index != -100:
        ignore_index = to_int("ignore_index", ignore_index)
    if type(label_smoothing) is not float or label_smoothing:
        label_smoothing = parse_unit_interval("label_smoothing", label_smoothing)
    if type(z_loss) is not float or z_loss:
        z_loss = parse_non_negative("z_loss", z_loss)
    if row_weight is not None:
        row_weight = parse_row_weight(row_weight, input)
    if return_statistics is not False:
        return_statistics = to_bool("return_statistics", return_statistics)
    softcap = 0.0 if softcap is None else parse_softcap(softcap)
    return make_record(
        CrossEntropyParams,
        (
            target,
            temperature_tensor,
            weight,
            row_mask,
            row_weight,
            return_statistics,
            dim,
            ignore_index,
            parse_reduction(reduction),
            temperature,
            label_smoothing,
            softcap,
            z_loss,
        ),
    )


def compute_cross_entropy(
    arguments: CrossEntropyArguments, shard: VocabShard | None = None, is_inplace: bool = False
) -> Any:
    input, _, params = arguments
    if shard is not None:
        outputs = compute_shard_loss(input, ShardParams(**params._asdict()), shard)
        return outputs.get_loss(params.return_statistics)
    values = CROSS_ENTROPY.layout.flatten(arguments)
    loss, row_statistics, _ = (
        apply_inplace_cross_entropy(*values) if is_inplace else CROSS_ENTROPY.dispatch(values)
    )
    if row_statistics is None:
        return loss
    row_shape = [size for d, size in enumerate(input.shape) if d != params.dim % input.dim()]
    return loss, unpack_row_statistics(row_statistics, row_shape)


def _can_overwrite_input(input: Tensor, params: CrossEntropyParams) -> bool:
    if is_compiling() or is_transform_active():
        return False
    check_overwritable(input, params.target)
    return can_overwrite(input, [x for x in params if isinstance(x, Tensor)])


def _compute_with_softmax(arguments: WithSoftmaxArguments) -> tuple[Tensor, Tensor]:
    outputs = SOFTMAX_WITH_CROSS_ENTROPY(arguments)
    return outputs.loss, outputs.softmax


CROSS_ENTROPY_RULE = Rule(CROSS_ENTROPY.layout, compute_cross_entropy, can_shard_classes=True)
_WITH_SOFTMAX_RULE = Rule(SOFTMAX_WITH_CROSS_ENTROPY.layout, _compute_with_softmax)


class _Keywords(TypedDict, total=False):
    ignore_index: int
    reduction: Reduction
    label_smoothing: float
    dim: int | None
    temperature: PerRow
    softcap: float | None
    z_loss: float
    row_mask: PerRowInt | None
    row_weight: PerRow | None
    inplace_backward: bool


@overload
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = ...,
    *,
    return_statistics: Literal[False] = ...,
    **keywords: Unpack[_Keywords],
) -> Tensor: ...
@overload
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = ...,
    *,
    return_statistics: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[Tensor, RowStatistics]: ...
@make_overridable
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    row_mask: PerRowInt | None = None,
    row_weight: PerRow | None = None,
    inplace_backward: bool = False,
    return_statistics: bool = False,
) -> Tensor | tuple[Tensor, RowStatistics]:
    """A drop-in for `torch.nn.functional.cross_entropy`.

    Args:
        input: Floating logits, with classes along `dim`.
        target: Integer class indices, in the row shape or with size 1 at `dim`; or floating soft
            labels in the shape of `input`, which are differentiable and need not sum to 1.
        weight: Floating, of shape `[classes]`.
        ignore_index: Rows with this label are ignored.
        reduction: "none", "mean" or "sum". A mean over zero rows is 0.
        label_smoothing: The fraction of each label that is distributed over all classes.
        dim: The class dimension. None is 1, or 0 for a vector.
        temperature: A scalar, or a differentiable tensor with one value or one for each row.
        softcap: Logits become `softcap * tanh(input / softcap)` before the temperature.
        z_loss: Adds `z_loss * logsumexp(logits)**2` for each valid row.
        row_mask: Zero marks a row to ignore.
        row_weight: Multiplies each row's loss, and does not change the divisor of a mean.
        inplace_backward: In eager mode, the backward pass overwrites `input` with its gradient,
            unless another part of the graph may need it, as under checkpointing.
        return_statistics: Also return each row's argmax, logsumexp and entropy, without gradients.

    Returns:
        The loss: a scalar, or in the row shape for "none". It is float32, or float64 for float64
        arguments. With `return_statistics`, also a `RowStatistics` in the row shape.

    >>> logits = torch.tensor([[[2.0, 0.0], [0.0, 1.0]]])  # batch, position, class
    >>> torchext.cross_entropy(logits, torch.tensor([[0, -100]]), dim=-1)
    tensor(0.1269)
    """
    params = parse_cross_entropy(
        input,
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        dim,
        temperature,
        softcap,
        z_loss,
        row_mask,
        row_weight,
        return_statistics,
    )
    is_inplace = inplace_backward is not False and to_bool("inplace_backward", inplace_backward)
    needs_saved_statistics = False  # The autograd.Function requests them.
    if type(input) is Tensor and not (is_inplace or params.return_statistics):
        # Two more records would take a fifth of a small call's time.
        loss, _, _ = CROSS_ENTROPY.dispatch((input, needs_saved_statistics) + params[:])
        return loss
    arguments = CrossEntropyArguments(input, needs_saved_statistics, params)
    if is_inplace and type(input) is Tensor:  # Another type may have users that are not visible.
        return compute_cross_entropy(arguments, is_inplace=_can_overwrite_input(input, params))
    return route(CROSS_ENTROPY_RULE, arguments)


@make_overridable
def softmax_with_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    dim: int | None = None,
    temperature: PerRow = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    row_mask: PerRowInt | None = None,
    row_weight: PerRow | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `cross_entropy` and the softmax of every row, from one read of `input`.

    Args:
        input: Floating logits, with classes along `dim`.
        target, weight, ignore_index, reduction, label_smoothing, dim, temperature, softcap, z_loss,
            row_mask, row_weight: As for `cross_entropy`.

    Returns:
        The loss of `cross_entropy`, and the softmax in the shape and dtype of `input`, which
        includes ignored rows. Gradients flow through both.

    >>> torchext.softmax_with_cross_entropy(torch.tensor([[2.0, 0.0]]), torch.tensor([0]))
    (tensor(0.1269), tensor([[0.8808, 0.1192]]))
    """
    params = parse_cross_entropy(
        input,
        target,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        dim,
        temperature,
        softcap,
        z_loss,
        row_mask,
        row_weight,
    )
    return route(
        _WITH_SOFTMAX_RULE, WithSoftmaxArguments(input, get_probability_dtype(input), params)
    )
