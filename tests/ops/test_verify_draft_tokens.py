"""verify_draft_tokens."""

import math

import cuda_emulator
import pytest
import torch
from helpers import reference
from helpers.assertions import assert_distribution
from helpers.inputs import pack_bitmask

import torchext

pytestmark = [pytest.mark.each_instruction_set, pytest.mark.memory_safety]

# On a GPU, float64 takes the kernels for rows that do not fit in shared memory.
with_both_samplers = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@pytest.fixture
def row_count(backend):
    return 250 if backend == "emulator" else 8000


def expand_rows(x, row_count):
    return x.expand(row_count, *x.shape)


def sample_draft(draft_probs, row_count):
    return torch.multinomial(draft_probs, row_count, True).T


def assert_valid_prefixes(tokens, accepted_count, draft_tokens):
    positions = torch.arange(tokens.shape[1])
    is_accepted = positions[:-1] < accepted_count[:, None]
    assert torch.equal(tokens[:, :-1] == draft_tokens, is_accepted)
    assert torch.equal(tokens == -1, positions > accepted_count[:, None])


def assert_target_distribution(tokens, target_probs):
    for position_tokens, probs in zip(tokens.T, target_probs, strict=True):
        assert_distribution(position_tokens[position_tokens >= 0], probs)


def assert_acceptance_rate(accepted_count, position, rate):
    is_accepted = accepted_count[accepted_count >= position] > position
    assert_distribution(is_accepted, torch.stack([1 - rate, rate]))


@with_both_samplers
@pytest.mark.parametrize(
    ("class_count", "filters"),
    [(6, {}), (601, {"temperature": 0.6, "top_k": 8}), (601, {"top_p": 0.7, "min_p": 0.1})],
    ids=str,
)
@pytest.mark.accuracy_only
def test_every_position_has_the_target_distribution(device, row_count, class_count, filters, dtype):
    logits = 2 * torch.randn(3, class_count, dtype=dtype)
    target_probs = reference.filtered_softmax(logits, **filters)
    # Each of the two gives probability 0 to some classes of the other.
    draft_logits = logits[:2] + 0.7 * torch.randn(2, class_count)
    draft_probs = reference.filtered_softmax(draft_logits, top_k=5).to(dtype)
    draft_tokens = sample_draft(draft_probs, row_count)
    tokens, accepted_count = torchext.verify_draft_tokens(
        expand_rows(logits, row_count), draft_tokens, expand_rows(draft_probs, row_count), **filters
    )
    assert_valid_prefixes(tokens, accepted_count, draft_tokens)
    assert_target_distribution(tokens, target_probs)
    for position, rate in enumerate(torch.minimum(target_probs[:2], draft_probs).sum(-1)):
        assert_acceptance_rate(accepted_count, position, rate)
    is_rejected = accepted_count == 0
    assert_distribution(tokens[is_rejected, 0], (target_probs[0] - draft_probs[0]).clamp_min(0))


@with_both_samplers
@pytest.mark.parametrize("draft_probs", [None, "one-hot", "zeros"])
@pytest.mark.accuracy_only
def test_deterministic_draft(device, row_count, draft_probs, dtype):
    probs = torch.tensor([[0.6, 0.3, 0.1], [0.2, 0.5, 0.3], [0.1, 0.1, 0.8]], dtype=dtype)
    draft_tokens = expand_rows(torch.tensor([0, 1], dtype=torch.int32), row_count)
    if draft_probs is not None:
        draft_probs = expand_rows(torch.eye(2, 3) * (draft_probs == "one-hot"), row_count)
    tokens, accepted_count = torchext.verify_draft_tokens(
        expand_rows(probs.log(), row_count), draft_tokens, draft_probs
    )
    assert_valid_prefixes(tokens, accepted_count, draft_tokens)
    assert_target_distribution(tokens, probs)


@pytest.mark.parametrize(("length", "has_draft_probs"), [(1, False), (2, True)])
@pytest.mark.parametrize("is_batch_seed", [False, True])
@pytest.mark.accuracy_only
def test_draft_from_sample_with_the_same_seed(
    device, row_count, is_batch_seed, length, has_draft_probs
):
    target_probs, draft_probs = torch.tensor([[0.1, 0.1, 0.4, 0.4], [0.5, 0.3, 0.1, 0.1]])
    seed = 7 if is_batch_seed else torch.arange(row_count)
    draft_logits = expand_rows(draft_probs.log(), row_count)
    draft = [torchext.sample(draft_logits, seed=seed, offset=9 + i) for i in range(length)]
    tokens, accepted_count = torchext.verify_draft_tokens(
        target_probs.log().expand(row_count, length + 1, 4),
        torch.stack(draft, 1),
        draft_probs.expand(row_count, length, 4) if has_draft_probs else None,
        seed=seed,
        offset=9,
    )
    assert_target_distribution(tokens, target_probs.expand(length + 1, 4))
    # Consecutive tokens are independent too.
    pairs = tokens[accepted_count > 0, :2]
    overlap = torch.minimum if has_draft_probs else torch.mul
    expected = overlap(target_probs, draft_probs).outer(target_probs)
    assert_distribution(pairs[:, 0] * 4 + pairs[:, 1], expected)


@with_both_samplers
def test_draft_token_of_target_probability_0_is_rejected(device, dtype):
    logits = torch.tensor([[2.0, 1.0, 0.0, -math.inf]] * 2, dtype=dtype).expand(40, 2, 4)
    draft_tokens = torch.tensor([[2], [3]]).repeat(20, 1)
    # These exceed the target in every class, so the residual is 0.
    for draft_probs in None, torch.ones(40, 1, 4), torch.full((40, 1, 4), 1e-30):
        tokens, accepted_count = torchext.verify_draft_tokens(
            logits, draft_tokens, draft_probs, top_k=2
        )
        assert not accepted_count.any()
        assert tokens[:, 0].unique().tolist() == [0, 1]


@with_both_samplers
def test_draft_with_the_target_distribution_is_accepted(device, dtype):
    logits = torch.randn(5, 4, 300, dtype=dtype)
    draft_tokens = torchext.sample(logits[:, :3], top_p=0.8)
    draft_probs = torchext.filtered_softmax(logits[:, :3], top_p=0.8)
    _, accepted_count = torchext.verify_draft_tokens(logits, draft_tokens, draft_probs, top_p=0.8)
    assert accepted_count.tolist() == [3] * 5


def test_greedy_requests(device):
    logits = torch.randn(4, 4, 1000)
    expected = logits.argmax(-1)
    draft_tokens = expected[:, :3].clone()
    draft_tokens.diagonal().add_(1).remainder_(1000)
    draft_probs = torch.randn(4, 3, 1000).softmax(-1)
    tokens, accepted_count = torchext.verify_draft_tokens(
        logits, draft_tokens, draft_probs, temperature=0
    )
    assert torch.equal(tokens, (expected + 1).tril() - 1)
    assert accepted_count.tolist() == [0, 1, 2, 3]


def make_request_batch(row_count, class_count, dtype=torch.float32):
    """Return the tensors, and seeded options with a value for each request."""
    logits = (2 * torch.randn(row_count, 3, class_count)).to(dtype)
    draft_probs = (logits[:, :2] + torch.randn(row_count, 2, class_count)).softmax(-1)
    options = {
        "temperature": torch.rand(row_count) + 0.5,
        "top_k": torch.arange(row_count) % 2 * 30,
        "top_p": (torch.arange(row_count) % 3 / 10 + 0.8).clamp_max(1),
        "seed": torch.randint(2**62, (row_count,)),
        "offset": torch.randint(1000, (row_count,)),
    }
    return (logits, torchext.sample(draft_probs.log()), draft_probs.to(dtype)), options


def assert_equal_outputs(actual, expected):
    assert [x.tolist() for x in actual] == [x.tolist() for x in expected]


@pytest.mark.parametrize(("row_count", "class_count"), [(6, 40), (3, 40_001)])
def test_seeded_request_is_batch_invariant(
    backend, device, set_thread_count, row_count, class_count
):
    tensors, options = make_request_batch(row_count, class_count)
    expected = torchext.verify_draft_tokens(*tensors, **options)
    set_thread_count(2)
    if backend == "emulator":
        cuda_emulator.select_gpu("T4")
    for rows in torch.arange(row_count).flip(0).split([1, row_count - 1]):
        actual = torchext.verify_draft_tokens(
            *(x[rows] for x in tensors), **{k: v[rows] for k, v in options.items()}
        )
        assert_equal_outputs(actual, [x[rows] for x in expected])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0), (0, 2, 1)], ids=str)
def test_layouts_and_dtypes_give_the_same_tokens(device, order, dtype):
    (logits, draft_tokens, draft_probs), options = make_request_batch(19, 301, dtype)
    compute_dtype = torch.promote_types(dtype, torch.float32)
    expected = torchext.verify_draft_tokens(
        logits.to(compute_dtype), draft_tokens, draft_probs.double(), **options
    )
    # Each order is its own inverse.
    logits, draft_probs = (
        x.permute(order).contiguous().permute(order) for x in (logits, draft_probs)
    )
    draft_tokens = draft_tokens.T.to(torch.int16).contiguous().T
    actual = torchext.verify_draft_tokens(logits, draft_tokens, draft_probs, **options)
    assert_equal_outputs(actual, expected)


def test_vmap_equals_a_loop(device):
    def verify(logits, draft_tokens, draft_probs, top_k):
        return torchext.verify_draft_tokens(
            logits, draft_tokens, draft_probs, top_k=top_k, top_p=top_p, seed=1, offset=2
        )

    top_p, top_k = torch.tensor([0.7, 0.9, 1.0]), torch.tensor([3, 20])
    arguments = *(x.unflatten(0, (2, 3)) for x in make_request_batch(6, 40)[0]), top_k
    expected = zip(*map(verify, *arguments), strict=True)
    assert_equal_outputs(torch.vmap(verify)(*arguments), map(torch.stack, expected))


def test_generator(device):
    def verify(generator):
        return torchext.verify_draft_tokens(*tensors, generator=generator)[0]

    tensors, generator = make_request_batch(20, 40)[0], torch.Generator(device)
    first, second = verify(generator.manual_seed(1)), verify(generator)
    assert torch.equal(verify(generator.manual_seed(1)), first)
    assert not torch.equal(first, second)


@with_both_samplers
@pytest.mark.parametrize(("row_count", "length"), [(0, 2), (3, 0)])
def test_empty_dimensions(device, row_count, length, dtype):
    logits = torch.randn(row_count, length + 1, 5, dtype=dtype)
    draft_tokens = torch.zeros(row_count, length, dtype=torch.int64)
    actual = torchext.verify_draft_tokens(logits, draft_tokens, logits[:, 1:], temperature=0)
    assert_equal_outputs(actual, [logits.argmax(-1), torch.zeros(row_count)])


@with_both_samplers
def test_positions_after_a_rejection_may_be_invalid(device, dtype):
    logits = torch.tensor([[[0.0, -math.inf], [math.nan, 0.0], [math.inf, 0.0]]], dtype=dtype)
    draft_probs = torch.tensor([[[0.5, 0.5], [math.nan, math.nan]]])
    tokens, _ = torchext.verify_draft_tokens(logits, torch.tensor([[1, 1]]), draft_probs)
    assert tokens.tolist() == [[0, -1, -1]]


@with_both_samplers
@pytest.mark.parametrize("has_draft_probs", [False, True])
def test_negative_token_ends_the_draft(device, row_count, has_draft_probs, dtype):
    probs = torch.tensor([[0, 1, 0], [0.2, 0.5, 0.3], [math.nan] * 3, [math.nan] * 3], dtype=dtype)
    draft_probs = torch.tensor([[0, 1, 0], [0.9, 0.1, 0], [math.nan] * 3])
    tokens, accepted_count = torchext.verify_draft_tokens(
        expand_rows(probs.log(), row_count),
        expand_rows(torch.tensor([1, -1, 0]), row_count),
        expand_rows(draft_probs, row_count) if has_draft_probs else None,
    )
    assert (accepted_count == 1).all()
    assert (tokens[:, 2:] == -1).all()
    assert_target_distribution(tokens[:, :2], probs[:2])


@pytest.mark.accuracy_only
@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_draft_gives_the_target_distribution(device, dtype):
    """The draft's rounded probabilities do not sum to 1."""
    draft_logits, target_logits = torch.tensor([[6.25, 0], [6, 0]], dtype=dtype)
    draft_logits = draft_logits.expand(200_000, 1, 2)
    tokens, _ = torchext.verify_draft_tokens(
        target_logits.expand(200_000, 2, 2),
        torchext.sample(draft_logits),
        torchext.filtered_softmax(draft_logits),
    )
    assert_distribution(tokens[:, 0], reference.softmax(target_logits))


@pytest.mark.accuracy_only
@pytest.mark.parametrize("class_count", [3, 601])
def test_16_bit_draft_probs_are_normalized(device, row_count, class_count):
    """An error in their sum that is far above rounding's shows in few samples."""
    probs, draft_probs = torch.zeros(2, class_count), torch.zeros(1, class_count)
    probs[:, -3:], draft_probs[:, -3:] = torch.tensor([[0.5, 0.1, 0.4], [0.25, 0.25, 0]])
    tokens, _ = torchext.verify_draft_tokens(
        expand_rows(probs.log(), row_count),
        sample_draft(draft_probs, row_count),
        expand_rows(draft_probs.bfloat16(), row_count),
    )
    assert_target_distribution(tokens, probs)


def replace_element(index, value):
    def replace(x):
        x[index] = value
        return x

    return replace


@pytest.mark.backends("cpu", "emulator")
@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("draft_tokens", replace_element((1, 1), 5), IndexError, "draft_tokens .* got 5 at row 1"),
        ("draft_tokens", lambda x: x[:, :1], ValueError, r"draft_tokens .* shape \[3, 2\]"),
        ("draft_tokens", torch.Tensor.float, ValueError, "draft_tokens must have an integer"),
        ("draft_tokens", torch.Tensor.tolist, TypeError, "draft_tokens must be a tensor"),
        ("draft_probs", replace_element((1, 1), math.nan), ValueError, "draft_probs .* at row 1"),
        ("draft_probs", torch.log, ValueError, "draft_probs must be from 0 to 1, got -1.6"),
        ("draft_probs", lambda x: x[..., :4], ValueError, r"draft_probs .* shape \[3, 2, 5\]"),
        ("draft_probs", torch.Tensor.long, ValueError, "draft_probs must be float16"),
        ("target_logits", replace_element((2, 2), math.nan), ValueError, "logits .* nan at row 2"),
        ("target_logits", lambda x: x[:, 0], ValueError, r"\[rows, K \+ 1, classes\]"),
        ("target_logits", lambda x: x[:, :0], ValueError, r"\[rows, K \+ 1, classes\]"),
        ("temperature", lambda x: x.expand(3, 3), ValueError, r"temperature .* row shape \[3\]"),
        ("temperature", replace_element(1, -1), ValueError, "temperature .* got -1 at row 1"),
    ],
)
def test_errors(device, name, change, error, message):
    arguments = {
        "target_logits": torch.zeros(3, 3, 5),
        "draft_tokens": torch.zeros(3, 2, dtype=torch.int64),
        "draft_probs": torch.full((3, 2, 5), 0.2),
        "temperature": torch.zeros(3),
    }
    with pytest.raises(error, match=message):
        torchext.verify_draft_tokens(**arguments | {name: change(arguments[name])})


@pytest.mark.backends("cuda")
def test_cuda_graph_reads_new_options(device):
    tensors, options = make_request_batch(8, 50257)
    torchext.verify_draft_tokens(*tensors, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = torchext.verify_draft_tokens(*tensors, **options)
    for _ in range(2):
        options["offset"] += 3
        graph.replay()
        assert_equal_outputs(replayed, torchext.verify_draft_tokens(*tensors, **options))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.accuracy_only
def test_distribution_with_a_bitmask_a_softcap_and_padded_drafts(device, row_count, dtype):
    logits, is_allowed = (3 * torch.randn(3, 40)).to(dtype), torch.rand(3, 40) < 0.4
    options = {"softcap": 2.0, "temperature": 0.8, "top_p": 0.9}
    bitmask = pack_bitmask(is_allowed)
    target_probs = reference.filtered_softmax(logits, bitmask=bitmask, **options)
    # The draft ignores the grammar, and its probabilities are rounded.
    draft_probs = (target_probs[:2] + 0.01).div(1.4).to(dtype)
    draft_tokens = sample_draft(draft_probs.float(), row_count).clone()
    draft_tokens[::3, 1] = draft_tokens[::7, 0] = -1
    tokens, accepted_count = torchext.verify_draft_tokens(
        expand_rows(logits, row_count),
        draft_tokens,
        expand_rows(draft_probs, row_count),
        bitmask=expand_rows(bitmask, row_count),
        **options,
    )
    assert accepted_count[::3].max() == 1
    assert accepted_count[::7].max() == 0
    assert_target_distribution(tokens, target_probs)
    assert_target_distribution(tokens[::3, :2], target_probs[:2])


@with_both_samplers
@pytest.mark.parametrize("invalid_index", [-1, -5, 1])
def test_invalid_index_fails_only_its_request(device, dtype, invalid_index):
    logits = torch.eye(3, 4, dtype=dtype).repeat(5, 1, 1)  # Position i prefers class i.
    bitmask = torch.full((5, 3, 1), 15, dtype=torch.int32)
    logits[0, 1, 3] = logits[2, 2, 0] = math.nan
    bitmask[1, 0] = bitmask[3, 1] = 0
    draft_tokens = torch.tensor([[0, 1], [0, 1], [0, 3], [0, -1], [0, 1]])
    draft_probs = torch.full((5, 2, 4), 0.25, dtype=dtype)
    draft_probs[1] = math.nan
    tokens, accepted_count = torchext.verify_draft_tokens(
        logits,
        draft_tokens,
        draft_probs,
        temperature=0,
        bitmask=bitmask,
        invalid_index=invalid_index,
    )
    i = invalid_index
    assert tokens.tolist() == [[0, i, -1], [i, -1, -1], [0, 1, -1], [0, i, -1], [0, 1, 2]]
    assert accepted_count.tolist() == [1, 0, 1, 1, 2]
