"""llguidance's bitmasks on a language model's logits, against its and transformers' own masking."""

import math
import re

import pytest
import torch

import torchext

# The GPU check has no network to download the model.
pytestmark = [pytest.mark.slow, pytest.mark.backends("cpu", "emulator")]

MODEL = "distilbert/distilgpt2"
PATTERN = r' "[a-z ]{8,20}", born [0-9]{4}'


@pytest.fixture(scope="module")
def steps():
    """Generate a match of PATTERN, and return each step's logits, bitmask and allowed classes."""
    from llguidance import LLMatcher
    from llguidance.hf import from_tokenizer
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    matcher = LLMatcher(from_tokenizer(tokenizer), LLMatcher.grammar_from_regex(PATTERN))
    prompt, tokens, records = tokenizer.encode("The author is called"), [], []
    while not matcher.is_stopped():
        logits = model(torch.tensor([prompt + tokens]), logits_to_keep=1).logits[0]
        words = allocate_token_bitmask(1, len(tokenizer))
        fill_next_token_bitmask(matcher, words)
        bitmask, is_allowed = (
            torch.from_numpy(words),
            torch.tensor([[*matcher.compute_logit_bias()]]) > 0,
        )
        records.append((logits, bitmask, is_allowed))
        tokens.append(torchext.sample(logits, bitmask=bitmask, seed=0, offset=len(tokens)).item())
        assert matcher.consume_token(tokens[-1])
    assert re.fullmatch(PATTERN, tokenizer.decode(tokens))
    return [torch.cat(tensors) for tensors in zip(*records, strict=True)]


def test_bitmask_precedes_the_filters(steps, device):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits, bitmask, is_allowed = (x.to(device) for x in steps)
    assert torch.equal(torchext.filtered_softmax(logits, bitmask=bitmask) > 0, is_allowed)
    expected = logits.double().masked_fill(~is_allowed, -math.inf)
    for warper in TemperatureLogitsWarper(0.7), TopKLogitsWarper(40), TopPLogitsWarper(0.9):
        expected = warper(None, expected)
    actual = torchext.filtered_softmax(
        logits, bitmask=bitmask, temperature=0.7, top_k=40, top_p=0.9
    )
    torch.testing.assert_close(actual, expected.softmax(-1).float())
