"""The sampler and its filters as logits processors for `generate`."""

import torch
from torch import Tensor
from transformers import LogitsProcessor

from torchext._ops.sample import filtered_softmax, sample
from torchext._ops.top_log_probs import top_log_probs
from torchext._sampling import parse_sampling_params
from torchext._validation import PerRow, PerRowInt, check_tensor, get_compute_dtype, to_int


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


def _count_leading_true(flags: Tensor) -> Tensor:
    return flags.cumprod(-1).sum(-1)


class _StepCounter:
    """Finds each row's decoding step: how many tokens at its end were sampled by the processor.

    The length of `input_ids` includes padding, and `generate` announces neither a new call nor a
    rejected draft, so neither a length nor a count of calls gives the step.
    """

    def __init__(self, input_ids: Tensor) -> None:
        self.input_ids = input_ids.clone()  # Those of the last call.
        # Column i is the token that was sampled after `self.input_ids[:, :i]`, or -1.
        self.samples = torch.full_like(input_ids, -1, dtype=torch.int64)

    def is_compatible(self, input_ids: Tensor) -> bool:
        return len(input_ids) == len(self.input_ids)

    def count_steps(self, input_ids: Tensor) -> Tensor:
        """Return the step of each row, and discard the samples that followed another prefix."""
        length, device = input_ids.shape[1], input_ids.device
        # Padding before slicing compares no lengths, so a shorter prompt does not recompile.
        padding = torch.full_like(input_ids, -1, dtype=torch.int64)
        previous_ids, samples = (
            torch.cat([x.to(device), padding], 1)[:, :length]
            for x in (self.input_ids, self.samples)
        )
        prefix_length = _count_leading_true(input_ids == previous_ids)
        is_stale = torch.arange(length, device=device) > prefix_length.unsqueeze(1)
        self.input_ids, self.samples = input_ids.clone(), samples.masked_fill(is_stale, -1)
        return _count_leading_true((input_ids == self.samples).flip(1))

    def append_samples(self, tokens: Tensor) -> None:
        self.samples = torch.cat([self.samples, tokens], 1)


class SampleLogitsProcessor(LogitsProcessor):
    """Draws each row's token with `sample`, for `generate(do_sample=False)`.

    It returns scores of 0 at that token and `-inf` elsewhere, so it belongs last in
    `logits_processor`, and it does not suit beam search.

    Args:
        temperature, top_k, top_p, min_p: As for `filtered_softmax`, so each may be a tensor with
            one value for each row.
        seed: As for `sample`. With a tensor of one seed for each row, a request's tokens depend on
            neither the batch nor its padding, and repeat in a second call of `generate`. The
            `offset` is the number of tokens that this processor has generated for the row, so a
            prompt that it has just generated continues that sequence. A seeded processor serves
            one call of `generate` at a time.

    >>> processor = torchext.transformers.SampleLogitsProcessor(top_p=0.9, seed=torch.tensor([7]))
    >>> processor(torch.tensor([[0]]), torch.tensor([[1.0, 9.0, 2.0]]))
    tensor([[-inf, 0., -inf]])
    """

    def __init__(
        self,
        *,
        temperature: PerRow = 1.0,
        top_k: PerRowInt | None = None,
        top_p: PerRow | None = None,
        min_p: PerRow | None = None,
        seed: PerRowInt | None = None,
    ) -> None:
        # An invalid scalar raises here, before `generate` has run the model.
        offset = None if seed is None else 0
        parse_sampling_params(torch.empty(0), temperature, top_k, top_p, min_p, seed, offset)
        self.temperature, self.top_k, self.top_p, self.min_p = temperature, top_k, top_p, min_p
        self.seed = seed
        self._step_counter: _StepCounter | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        counter = None if self.seed is None else self._get_step_counter(input_ids, scores)
        tokens = sample(
            scores,
            1,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            offset=None if counter is None else counter.count_steps(input_ids),
        )
        if counter is not None:
            counter.append_samples(tokens)
        # `generate` returns `scores` itself for `output_logits`, so the result is a new tensor.
        return torch.full_like(scores, -torch.inf).scatter_(-1, tokens, 0.0)

    def _get_step_counter(self, input_ids: Tensor, scores: Tensor) -> _StepCounter:
        check_tensor("input_ids", input_ids)
        check_tensor("scores", scores)
        if input_ids.dim() != 2 or input_ids.shape[:1] != scores.shape[:-1]:
            raise ValueError(
                "input_ids and scores must be [rows, length] and [rows, classes], got "
                f"{list(input_ids.shape)} and {list(scores.shape)}"
            )
        if self._step_counter is None or not self._step_counter.is_compatible(input_ids):
            self._step_counter = _StepCounter(input_ids)
        return self._step_counter
