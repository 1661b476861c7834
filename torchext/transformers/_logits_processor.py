"""The sampling filters as a logits processor for `generate`."""

import torch
from torch import Tensor
from transformers import LogitsProcessor

from torchext._ops.sample import filtered_softmax
from torchext._validation import PerRow, PerRowInt, get_compute_dtype


class FilterLogitsProcessor(LogitsProcessor):
    """Replaces transformers' temperature, top-k, top-p and min-p warpers, without a sort.

    Like those, it returns `scores / temperature` with `-inf` for each class that is removed. The
    arguments are those of `filtered_softmax`, so each may have one value for each row.

    >>> processor = torchext.transformers.FilterLogitsProcessor(temperature=0.5, top_k=2)
    >>> processor(torch.tensor([[0]]), torch.tensor([[1.0, 3.0, 2.0]]))
    tensor([[-inf, 6., 4.]])
    """

    def __init__(
        self,
        *,
        temperature: PerRow = 1.0,
        top_k: PerRowInt | None = None,
        top_p: PerRow | None = None,
        min_p: PerRow | None = None,
    ) -> None:
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        logits = scores.to(get_compute_dtype(scores))  # A float16 probability underflows at 3e-8.
        probs = filtered_softmax(
            logits,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
        )
        divisor = self.temperature + (self.temperature == 0)  # 0 keeps the argmax, unscaled.
        if isinstance(divisor, Tensor):
            divisor = divisor.to(logits).reshape(-1, 1)
        return (logits / divisor).masked_fill_(probs == 0, -torch.inf).to(scores.dtype)
