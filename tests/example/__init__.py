"""The operator of the example functor. Only the libraries of tests/Makefile have its kernels."""

from typing import NamedTuple

from torch import Tensor

from torchext._operator import Operator
from torchext._records import LogitShaped
from torchext._row_layout import RowLayout
from torchext._validation import get_compute_dtype


class LogSumExpArguments(NamedTuple):
    input: LogitShaped
    dim: int = -1
    temperature: float = 1.0


def infer_output(arguments: LogSumExpArguments) -> Tensor:
    layout = RowLayout(arguments.input, arguments.dim)
    return layout.allocate_per_row(get_compute_dtype(arguments.input))


LOGSUMEXP = Operator("logsumexp", LogSumExpArguments, Tensor, infer_output)
