"""`FilterLogitsProcessor` against transformers' own warpers."""

import pytest
import torch
import transformers
from helpers.assertions import assert_values_equal
from helpers.causal_lms import make_model

from torchext.transformers import FilterLogitsProcessor

WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}
ALL_FILTERS = {"temperature": 1.3, "top_k": 200, "top_p": 0.9, "min_p": 0.01}


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


@pytest.fixture(scope="module")
def tokens(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    return tokenizer("The cat sat on the mat, and then it", return_tensors="pt").input_ids


@pytest.fixture(scope="module")
def logits(model, tokens):
    return model(tokens).logits[0].detach()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.7}, {"top_k": 40}, {"top_p": 0.7}, {"min_p": 0.05}, ALL_FILTERS],
    ids=str,
)
def test_scores_match_the_warpers(device, logits, options):
    warpers = transformers.LogitsProcessorList(WARPERS[name](x) for name, x in options.items())
    scores = logits.to(device, copy=True)
    actual = FilterLogitsProcessor(**options)(None, scores)
    assert torch.equal(scores.cpu(), logits)
    torch.testing.assert_close(actual, warpers(None, scores))


@pytest.mark.slow
def test_generate_gives_the_same_tokens_and_transition_scores(model, tokens):
    def generate(**options):
        torch.manual_seed(0)
        output = model.generate(
            tokens,
            do_sample=True,
            max_new_tokens=4,
            output_scores=True,
            return_dict_in_generate=True,
            **options,
        )
        return output.sequences, *(
            model.compute_transition_scores(output.sequences, output.scores, normalize_logits=x)
            for x in (False, True)
        )

    actual = generate(top_k=0, logits_processor=[FilterLogitsProcessor(**ALL_FILTERS)])
    torch.testing.assert_close(actual, generate(**ALL_FILTERS))


def test_beam_sampling_gives_the_beams_of_the_warpers():
    model = make_model(initializer_range=1.0).eval()

    def generate(**options):
        torch.manual_seed(0)
        output = model.generate(
            torch.tensor([[5, 6, 7]]),
            do_sample=True,
            num_beams=2,
            num_return_sequences=2,
            max_new_tokens=4,
            top_k=0,
            output_scores=True,
            return_dict_in_generate=True,
            **options,
        )
        return output.sequences, output.sequences_scores

    actual = generate(logits_processor=[FilterLogitsProcessor(top_p=0.3, min_tokens_to_keep=2)])
    torch.testing.assert_close(actual, generate(top_p=0.3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_per_row_arguments(device, dtype):
    scores = torch.tensor([1.0, 30.0, 2.0], dtype=dtype).expand(3, 3)
    processor = FilterLogitsProcessor(
        temperature=torch.tensor([0.0, 0.5, 2.0]), top_k=torch.tensor([0, 2, 0])
    )
    actual, inf = processor(None, scores), torch.inf
    assert actual.dtype == dtype
    assert_values_equal(actual, [[-inf, 30, -inf], [-inf, 60, 4], [0.5, 15, 1]])


def test_invalid_argument():
    with pytest.raises(ValueError, match="top_p"):
        FilterLogitsProcessor(top_p=1.5)(None, torch.zeros(1, 3))
    with pytest.raises(ValueError, match="min_tokens_to_keep"):
        FilterLogitsProcessor(min_tokens_to_keep=0)
