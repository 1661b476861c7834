"""What a cross-entropy returns beside its loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._decompositions import Softmax, compute_expectation
from torchext._row_layout import RowLayout

MAX_CLASS_COUNT = 2**24  # Kernels compute argmax in float32.


class RowStatistics(NamedTuple):
    """Of each row's logits after softcap and temperature. An ignored row has `(-1, 0, 0)`.

    >>> logits, labels = torch.tensor([[0.0, 0.0], [1.0, 2.0]]), torch.tensor([1, -100])
    >>> torchext.cross_entropy(logits, labels, return_statistics=True)[1].argmax
    tensor([ 0, -1])
    """

    argmax: Tensor
    logsumexp: Tensor
    entropy: Tensor


def check_class_count(layout: RowLayout) -> None:
    if layout.class_count > MAX_CLASS_COUNT:
        raise ValueError(
            f"return_statistics needs at most {MAX_CLASS_COUNT} classes, got {layout.class_count}"
        )


def allocate_row_statistics(layout: RowLayout, dtype: torch.dtype) -> Tensor:
    check_class_count(layout)
    return layout.allocate_statistics(len(RowStatistics._fields), dtype)


class RowOutputs(NamedTuple):
    """What a loss over sharded classes or a fused head can return. An absent output is None."""

    values: Tensor | None = None  # The losses or the log-probabilities.
    entropy: Tensor | None = None
    argmax: Tensor | None = None
    logsumexp: Tensor | None = None
    mean_logit: Tensor | None = None  # It is the mean over the classes, without weights.
    log_sum_squares: Tensor | None = None  # It is that of the probabilities.
    saved_statistics: Tensor | None = None

    def get_loss(self, return_statistics: bool) -> Any:
        """Return the result of a cross-entropy function."""
        if not return_statistics:
            return self.values
        return self.values, RowStatistics(self.argmax.long(), self.logsumexp, self.entropy)  # type: ignore[union-attr, arg-type]


def unpack_row_statistics(packed: Tensor, row_shape: Sequence[int]) -> RowStatistics:
    """An operator returns them as one floating vector."""
    argmax, logsumexp, entropy = packed.view(len(RowStatistics._fields), *row_shape).unbind()
    return RowStatistics(argmax.long(), logsumexp, entropy)


def decompose_row_statistics(
    layout: RowLayout, softmax: Softmax, valid_rows: Tensor, is_nan: Tensor
) -> Tensor:
    """Return the packed statistics. The masks have size 1 at `layout.dim`."""
    check_class_count(layout)
    logsumexp = softmax.compute_logsumexp()
    entropy = -compute_expectation(softmax.compute_probs(), softmax.compute_log_probs(), layout.dim)
    is_nan = is_nan | logsumexp.isnan()
    argmax = softmax.shifted_input.argmax(layout.dim, True) if layout.class_count else is_nan
    values = (
        argmax.to(entropy.dtype).masked_fill(is_nan | ~valid_rows, -1),
        *(
            x.masked_fill(is_nan, torch.nan).masked_fill(~valid_rows, 0)
            for x in (logsumexp, entropy)
        ),
    )
    return torch.stack(values).detach().flatten()
