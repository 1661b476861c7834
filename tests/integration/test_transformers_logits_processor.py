"""The logits processors, against transformers' own warpers and through `generate`."""

import pytest
import torch
import transformers
from helpers.assertions import assert_distribution, assert_values_equal
from helpers.causal_lms import VOCAB_SIZE, make_model

import torchext
from torchext.transformers import FilterLogitsProcessor, SampleLogitsProcessor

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


SAMPLE_FILTERS = {"temperature": 1.5, "top_k": 40, "top_p": 0.95}
PROMPT = [5, 6, 7]


@pytest.fixture
def small_model(device):
    return make_model(eos_token_id=None).eval()


def make_sampler(*seeds):
    return SampleLogitsProcessor(**SAMPLE_FILTERS, seed=torch.tensor(seeds))


def generate_tokens(model, processor, prompts, token_count=5, **options):
    """Pad `prompts` on the left, and return the new tokens of each row."""
    length = max(map(len, prompts))
    input_ids = torch.tensor([[0] * (length - len(x)) + x for x in prompts])
    mask = torch.tensor([[0] * (length - len(x)) + [1] * len(x) for x in prompts])
    options |= {"max_new_tokens": token_count, "logits_processor": [processor]}
    return model.generate(input_ids, attention_mask=mask, **options)[:, length:].tolist()


@torch.no_grad()
def decode_with_sample(model, prompt, seed, token_count=5):
    """Return the tokens of one request, from a loop that passes its step as `offset`."""
    tokens = list(prompt)
    for step in range(token_count):
        logits = model(torch.tensor([tokens])).logits[0, -1]
        tokens.append(torchext.sample(logits, **SAMPLE_FILTERS, seed=seed, offset=step).item())
    return tokens[len(prompt) :]


@pytest.mark.parametrize("is_seeded", [False, True])
def test_generated_token_pairs_have_the_distribution_of_the_warpers(small_model, is_seeded):
    row_count, filters = 4000, {"temperature": 1.3, "top_k": 8, "top_p": 0.9, "min_p": 0.1}
    processor = SampleLogitsProcessor(
        **filters, seed=torch.arange(row_count) if is_seeded else None
    )
    pairs = torch.tensor(generate_tokens(small_model, processor, [[5]] * row_count, 2))
    warpers = transformers.LogitsProcessorList(WARPERS[name](x) for name, x in filters.items())
    logits = small_model(torch.tensor([[5, x] for x in range(VOCAB_SIZE)])).logits.detach()
    first_probs, second_probs = (warpers(None, x).softmax(-1) for x in logits.unbind(1))
    assert_distribution(
        pairs[:, 0] * VOCAB_SIZE + pairs[:, 1], first_probs[0, :, None] * second_probs
    )


def test_seeded_tokens_depend_on_neither_batch_nor_padding(small_model):
    prompts, seeds = [PROMPT, [9], [3, 4, 8, 9, 10, 11]], [11, 12, 13]
    expected = [decode_with_sample(small_model, *x) for x in zip(prompts, seeds, strict=True)]
    assert generate_tokens(small_model, make_sampler(*seeds), prompts) == expected
    assert generate_tokens(small_model, make_sampler(12, 11), prompts[1::-1]) == expected[1::-1]
    assert generate_tokens(small_model, make_sampler(11), [PROMPT]) == expected[:1]


def test_a_reused_processor_restarts_for_each_prompt(small_model):
    processor = make_sampler(11)
    tokens = generate_tokens(small_model, processor, [PROMPT])[0]
    prompts = [
        PROMPT,
        [8, 6, 7, *tokens],  # It ends with the last samples, after another prefix.
        PROMPT,
        [*PROMPT, *tokens, 9, 9],  # This is the next turn of a chat.
        PROMPT[:2],
        list(range(3, 10)),  # It has the length of the last output.
        PROMPT,
        [*PROMPT, (tokens[0] + 1) % VOCAB_SIZE],
    ]
    for prompt in prompts:
        expected = decode_with_sample(small_model, prompt, 11)
        assert generate_tokens(small_model, processor, [prompt]) == [expected], prompt
    assert generate_tokens(small_model, processor, [PROMPT, PROMPT])[0] == tokens


def test_an_output_as_the_prompt_continues_its_sequence(small_model):
    processor, expected = make_sampler(11), decode_with_sample(small_model, PROMPT, 11, 8)
    assert generate_tokens(small_model, processor, [PROMPT], 3) == [expected[:3]]
    for _ in range(2):
        assert generate_tokens(small_model, processor, [PROMPT + expected[:3]]) == [expected[3:]]


def test_unseeded_tokens_follow_the_default_generator(small_model):
    processor, results = SampleLogitsProcessor(), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        results.append(generate_tokens(small_model, processor, [PROMPT]))
    assert results[0] == results[1] != results[2]


def test_a_finished_row_does_not_affect_the_others(small_model):
    first, second = (decode_with_sample(small_model, PROMPT, seed) for seed in (11, 12))
    assert first[1] not in [first[0], *second]
    actual = generate_tokens(small_model, make_sampler(11, 12), [PROMPT] * 2, eos_token_id=first[1])
    assert actual == [[*first[:2], 0, 0, 0], second]


def test_sampling_options_of_the_generation_config_change_no_token(small_model):
    expected = [decode_with_sample(small_model, PROMPT, seed) for seed in (11, 12)]
    small_model.generation_config.update(do_sample=True, temperature=0.1, top_k=2, top_p=0.5)
    processor = make_sampler(11, 12)
    assert generate_tokens(small_model, processor, [PROMPT] * 2, do_sample=False) == expected
    assert generate_tokens(small_model, processor, [PROMPT], num_return_sequences=2) == expected


@pytest.mark.parametrize("draft", ["assistant_model", "prompt_lookup_num_tokens"])
def test_assisted_generation_gives_the_same_tokens(small_model, draft):
    assistant = make_model(eos_token_id=None).eval()
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    options = {draft: assistant if draft == "assistant_model" else 3}
    prompt = list(range(3, 50))  # Prompt lookup finds a draft after most tokens.
    actual = generate_tokens(small_model, make_sampler(11), [prompt], 10, **options)
    assert actual == [decode_with_sample(small_model, prompt, 11, 10)]


def test_generate_from_embeddings_returns_the_raw_logits(small_model):
    prompt = torch.tensor([PROMPT])
    output = small_model.generate(
        inputs_embeds=small_model.get_input_embeddings()(prompt),  # `input_ids` starts empty.
        max_new_tokens=5,
        logits_processor=[make_sampler(11)],
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert output.sequences.tolist() == [decode_with_sample(small_model, PROMPT, 11)]
    expected = small_model(torch.cat([prompt, output.sequences], 1)).logits[:, 2:-1]
    torch.testing.assert_close(torch.stack(output.logits, 1), expected, rtol=1e-4, atol=1e-4)
    one_hot = torch.nn.functional.one_hot(output.sequences, VOCAB_SIZE)
    assert torch.equal(torch.stack(output.scores, 1), one_hot.log())


def test_compiled_sampler_counts_steps_without_recompiling(device):
    torch.compiler.reset()
    seed, temperature = torch.tensor([11, 12]), torch.tensor([0.7, 2.0])
    processor = SampleLogitsProcessor(temperature=temperature, seed=seed)
    compiled = torch.compile(processor, fullgraph=True, dynamic=True, backend="aot_eager")
    scores = torch.randn(2, 1000, dtype=torch.bfloat16)
    input_ids = torch.tensor([PROMPT] * 2)
    for step in range(6):
        with torch.compiler.set_stance("fail_on_recompile" if step > 1 else "default"):
            tokens = compiled(input_ids, scores).argmax(-1, keepdim=True)
        expected = torchext.sample(scores, 1, temperature=temperature, seed=seed, offset=step)
        assert torch.equal(tokens, expected)
        input_ids = torch.cat([input_ids, tokens], 1)


def test_sampler_reads_no_tensor_on_the_host():
    with torch.device("meta"):  # Reading a meta tensor raises.
        processor = make_sampler(11, 12)
        for length in 3, 4, 2:
            scores = processor(torch.zeros(2, length, dtype=torch.int64), torch.zeros(2, 9))
            assert scores.shape == (2, 9)


def test_sampler_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="top_p"):
        SampleLogitsProcessor(top_p=1.5)
    with pytest.raises(TypeError, match="seed"):
        SampleLogitsProcessor(seed=[1, 2])
    with pytest.raises(ValueError, match="seed"):
        make_sampler(1, 2)(torch.zeros(4, 1, dtype=torch.int64), torch.zeros(4, 3))
    with pytest.raises(ValueError, match="input_ids"):
        make_sampler(1)(torch.zeros(1, 1, dtype=torch.int64), torch.zeros(4, 3))
