"""Batched generation, where each request has its own settings and one call serves them all.

The batch is decoded twice with gpt2: token by token, and speculatively with distilgpt2 as the
draft. For brevity there is no key-value cache, so this shows the calls rather than their speed.
"""

import argparse
from typing import NamedTuple

import torch
import torch.nn.functional as F
from text import STUDENT, TEACHER, load_tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

import torchext

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=24)
parser.add_argument("--draft-length", type=int, default=4)
options = parser.parse_args()


class Request(NamedTuple):
    prompt: str
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = -1  # Negative is unseeded.
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    digits_only: bool = False


requests = [
    Request("The best way to learn", temperature=0.0),
    Request("The best way to learn", temperature=0.0, repetition_penalty=1.5),
    Request("Once upon a time", top_k=50, top_p=0.9, seed=7),
    Request("Once upon a time", top_k=50, top_p=0.9, seed=7),  # Repeats the text above.
    Request("My favourite recipe is", temperature=1.3, min_p=0.1, frequency_penalty=0.5),
    Request("My lucky numbers are", digits_only=True),
]


def collect_settings(batch: list[Request], *names: str) -> dict[str, Tensor]:
    return {name: torch.tensor([getattr(request, name) for request in batch]) for name in names}


def make_bitmask(batch: list[Request]) -> Tensor:
    """A grammar engine such as XGrammar or llguidance writes this format at every step."""
    texts = tokenizer.batch_decode(torch.arange(len(tokenizer))[:, None])
    is_number = torch.tensor([text.strip().isdecimal() for text in texts])
    is_allowed = is_number | ~collect_settings(batch, "digits_only")["digits_only"][:, None]
    bits = F.pad(is_allowed, (0, -len(texts) % 32)).unflatten(-1, (-1, 32))
    return (bits.long() << torch.arange(32)).sum(-1).int()


def encode_prompts(batch: list[Request], capacity: int) -> tuple[Tensor, Tensor]:
    """Return each request's tokens, followed by at least `capacity` of -1, and its length."""
    encoded = tokenizer([request.prompt for request in batch], padding=True, return_tensors="pt")
    history = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -1)
    return F.pad(history, (0, capacity), value=-1), encoded.attention_mask.sum(-1)


def compute_logits(model: PreTrainedModel, history: Tensor, positions: Tensor) -> Tensor:
    """Predict the tokens at `positions`. Causal attention ignores the padding after them."""
    hidden = model.transformer(history[:, : positions.max()].clamp_min(0)).last_hidden_state
    return model.lm_head(hidden.take_along_dim(positions[..., None] - 1, 1))


def print_texts(history: Tensor, prompt_lengths: Tensor) -> None:
    for tokens, length in zip(history, prompt_lengths, strict=True):
        print(f"  {tokenizer.decode(tokens[: length + options.tokens])!r}")


def decode(batch: list[Request]) -> None:
    history, prompt_lengths = encode_prompts(batch, options.tokens)
    filters = collect_settings(batch, "temperature", "top_k", "top_p", "min_p", "seed")
    penalties = collect_settings(batch, "repetition_penalty", "frequency_penalty")
    bitmask = make_bitmask(batch)
    for step in range(options.tokens):
        positions = prompt_lengths[:, None] + step
        logits = compute_logits(target_model, history, positions)[:, 0]
        top_log_probs, top_tokens = torchext.top_log_probs(logits, 3)
        torchext.apply_penalties(
            logits, history, prompt_lengths=prompt_lengths, **penalties, inplace=True
        )
        # A request that cannot be sampled gets the end token, and the others continue.
        next_tokens = torchext.sample(
            logits, 1, **filters, offset=step, bitmask=bitmask, invalid_index=tokenizer.eos_token_id
        )
        history.scatter_(1, positions, next_tokens)
    print("Token by token:")
    print_texts(history, prompt_lengths)
    print("The model's best candidates for the last token of the first request:")
    for token, log_prob in zip(top_tokens[0], top_log_probs[0], strict=True):
        print(f"  {log_prob:6.2f} {tokenizer.decode(token)!r}")


def decode_speculatively(batch: list[Request]) -> None:
    length = options.draft_length
    history, prompt_lengths = encode_prompts(batch, options.tokens + length + 1)
    filters = collect_settings(batch, "temperature", "top_k", "top_p", "min_p")
    seed = collect_settings(batch, "seed")["seed"]
    steps, pass_count = torch.zeros(len(batch), dtype=torch.int64), 0
    while steps.min() < options.tokens:
        positions = (prompt_lengths + steps)[:, None] + torch.arange(length + 1)
        draft_probs = []
        for i, position in enumerate(positions[:, :-1].split(1, 1)):
            logits = compute_logits(draft_model, history, position)[:, 0]
            draft_token = torchext.sample(logits, 1, **filters, seed=seed, offset=steps + i)
            history.scatter_(1, position, draft_token)
            draft_probs.append(torchext.filtered_softmax(logits, **filters))
        tokens, accepted_count = torchext.verify_draft_tokens(
            compute_logits(target_model, history, positions),
            history.gather(1, positions[:, :-1]),
            torch.stack(draft_probs, 1),
            **filters,
            seed=seed,
            offset=steps,
        )
        history.scatter_(1, positions, tokens)
        steps, pass_count = (steps + accepted_count + 1).clamp_max(options.tokens), pass_count + 1
    print(f"Speculatively, in {pass_count} passes of gpt2 instead of {options.tokens}:")
    print_texts(history, prompt_lengths)


tokenizer = load_tokenizer()
draft_model, target_model = map(AutoModelForCausalLM.from_pretrained, (STUDENT, TEACHER))
with torch.inference_mode():
    decode(requests)
    # The requests without penalties or a bitmask. The greedy one gets the same text as before.
    decode_speculatively([requests[0], requests[2], requests[3]])
