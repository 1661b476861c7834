"""The sampling filters as a logits processor for `generate`."""

import torch
from torch import Tensor
from transformers import LogitsProcessor

from torchext._ops.sample import filtered_softmax
from torchext._ops.top_log_probs import top_log_probs
from torchext._validation import PerRow, PerRowInt, get_compute_dtype, to_int


class FilterLogitsProcessor(LogitsProcessor):
    """Replaces transformers' temperature, top-k, top-p and min-p warpers, without a sort.

    Like those, it returns `scores / temperature` with `-inf` for each class that is removed. The
    filters are those of `filtered_softmax`, so each may have one value for each row. The
    `min_tokens_to_keep` most likely classes always remain. For beam sampling, set it as
    `generate` does for its own warpers: 1 + the number of end-of-sequence tokens, and at least 2.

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
        min_tokens_to_keep: int = 1,
    ) -> None:
        self.min_tokens_to_keep = to_int("min_tokens_to_keep", min_tokens_to_keep)
        if self.min_tokens_to_keep < 1:
            raise ValueError(f"min_tokens_to_keep must be at least 1, got {min_tokens_to_keep}")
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
        is_removed = probs == 0
        if self.min_tokens_to_keep > 1:
            _, top_index = top_log_probs(logits, min(self.min_tokens_to_keep, logits.shape[-1]))
            is_removed.scatter_(-1, top_index, False)
        divisor = self.temperature + (self.temperature == 0)  # 0 keeps the argmax, unscaled.
        if isinstance(divisor, Tensor):
            divisor = divisor.to(logits).reshape(-1, 1)
        return (logits / divisor).masked_fill_(is_removed, -torch.inf).to(scores.dtype)
