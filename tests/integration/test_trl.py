"""`patch_trainers` against TRL's own functions, and through each trainer."""

import inspect
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from helpers.causal_lms import assert_relative_error
from helpers.inputs import make_linear_inputs
from helpers.trainers import assert_same_trl_training, make_trl_trainer
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from trl.trainer import distillation_trainer, utils

from torchext.trl import patch_trainers, unpatch_trainers

pytestmark = pytest.mark.usefixtures("reset_accelerate")

TOKEN_COUNT, HIDDEN_SIZE, CLASS_COUNT = 300, 8, 500  # The tokens take three chunks.
SFT_OUTPUTS = "log_probs", "entropy", "is_top1"


def get_functions():
    return utils._ChunkedLogProbFunction, distillation_trainer.ChunkedDivergenceFunction


STOCK_LOG_PROB, STOCK_DIVERGENCE = get_functions()


@pytest.fixture
def patched():
    patch_trainers()
    yield get_functions()
    unpatch_trainers()


def make_layer(dtype=torch.float32, is_frozen=False, hidden_size=HIDDEN_SIZE):
    x, weight, bias, _ = make_linear_inputs((TOKEN_COUNT,), hidden_size, CLASS_COUNT, dtype)
    return x, weight.requires_grad_(not is_frozen), bias.requires_grad_(not is_frozen)


def assert_same_call(function, stock, arguments, grad_outputs, rtol=2e-5):
    """`grad_outputs` maps the index of an output to its gradient."""
    leaves = [x for x in arguments[:3] if x is not None and x.requires_grad]
    results = []
    for outputs in (f.apply(*arguments) for f in (function, stock)):
        total = sum((outputs[i] * gradient).sum() for i, gradient in grad_outputs.items())
        results.append((outputs, torch.autograd.grad(total, leaves)))
    (outputs, gradients), (expected, expected_gradients) = results
    assert [x is not None and x.requires_grad for x in outputs] == [
        x is not None and x.requires_grad for x in expected
    ]
    torch.testing.assert_close(outputs, expected, rtol=rtol, atol=rtol)
    assert_relative_error(gradients, expected_gradients, rtol)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("lists", ["", "support", "scores", "support scores"])
@pytest.mark.parametrize("outputs", [SFT_OUTPUTS, ("entropy", "log_sum_sq_probs", "mean_logits")])
def test_every_argument_of_the_log_prob_function(device, patched, is_frozen, lists, outputs):
    x, weight, bias = make_layer(is_frozen=is_frozen)
    support = torch.rand(TOKEN_COUNT, 450).argsort()[:, :6]
    targets = torch.addmm(bias, x, weight.T)[:, :450].argmax(1).where(x[:, 0] > 0, support[:, 0])
    support[:, 0] = targets
    support[::2, 4:] = -1
    ids = support if "support" in lists else None, support[:, 2:5] if "scores" in lists else None
    arguments = x, weight, bias, targets, 0.8, 128, 6.0, 1.3, outputs, *ids, 450
    uniform, varying = torch.full((TOKEN_COUNT,), 0.3), torch.randn(TOKEN_COUNT)
    scores = {5: torch.randn(TOKEN_COUNT, 3)} if "scores" in lists else {}
    # Each backward pass contradicts the guess that the one before has left.
    for grad_outputs in {0: uniform}, {0: varying}, {0: varying, 1: uniform}, {0: uniform}:
        assert_same_call(patched[0], STOCK_LOG_PROB, arguments, grad_outputs | scores)


@pytest.mark.parametrize("hidden_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_mixed_dtypes_and_a_scale_of_zero(device, patched, hidden_dtype, weight_dtype):
    (x, _, _), (_, weight, _) = make_layer(hidden_dtype), make_layer(weight_dtype)
    layer, targets = (x, weight, torch.zeros(CLASS_COUNT)), torch.arange(TOKEN_COUNT)
    arguments = *layer, targets, 1.0, 128, None
    assert_same_call(patched[0], STOCK_LOG_PROB, (*arguments, 1.0, ()), {0: 1.0}, 0.02)
    torch.testing.assert_close(*(f.apply(*arguments, 0.0) for f in (patched[0], STOCK_LOG_PROB)))


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_argument_of_the_divergence_function(device, patched, beta, dtype):
    layers = *make_layer(dtype), *make_layer(dtype, is_frozen=True, hidden_size=5)
    arguments = *layers, beta, 0.8, 1.3, 6.0, 0.7, 4.0, 450
    rtol = 2e-5 if dtype == torch.float32 else 0.01
    for gradient in 0.3, torch.randn(TOKEN_COUNT):
        assert_same_call(patched[1], STOCK_DIVERGENCE, arguments, {0: gradient}, rtol)


def test_checkpointed_head_with_a_wrong_guess(device, patched):
    x, weight, _ = make_layer()
    arguments = x, weight, None, torch.arange(TOKEN_COUNT), 1.0, 128, None, 1.0, SFT_OUTPUTS
    checkpointed = SimpleNamespace(apply=partial(checkpoint, patched[0].apply, use_reentrant=False))
    assert_same_call(checkpointed, STOCK_LOG_PROB, arguments, {0: torch.randn(TOKEN_COUNT)})


def count_matmuls(function, arguments, grad_outputs):
    with FlopCounterMode(display=False) as counter:
        outputs = function.apply(*arguments)
        sum((outputs[i] * gradient).sum() for i, gradient in grad_outputs.items()).backward()
    return round(counter.get_total_flops() / (2 * TOKEN_COUNT * HIDDEN_SIZE * CLASS_COUNT))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_matmul_counts(device, patched, is_frozen):
    layer, varying = (*make_layer(is_frozen=is_frozen)[:2], None), torch.randn(TOKEN_COUNT)
    targets = torch.arange(TOKEN_COUNT)

    def count(outputs, grad_outputs, *lists):
        arguments = *layer, targets, 1.0, 128, None, 1.0, outputs, *lists
        return count_matmuls(patched[0], arguments, grad_outputs)

    # A wrong guess is not repeated.
    counts = [count(SFT_OUTPUTS, {0: x}) for x in (0.5, varying, varying)]
    assert counts == ([2, 2, 2] if is_frozen else [3, 5, 4])
    outputs, with_bonus = ("log_probs", "entropy"), {0: varying, 1: 0.1}
    counts = [count(outputs, x) for x in ({0: varying}, with_bonus, with_bonus)]
    assert counts == ([2, 4, 3] if is_frozen else [4, 4, 4])
    support = torch.randint(CLASS_COUNT, (TOKEN_COUNT, 4))
    assert [count(x, {0: varying}, support) for x in (("log_probs",), outputs)] == [0, 1]
    arguments = *layer, *make_layer(is_frozen=True), 0.5
    assert count_matmuls(patched[1], arguments, {0: 1.0}) == (3 if is_frozen else 4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SFT", {"architecture": "mixtral"}),
        ("SFT", {"architecture": "gemma2", "has_lora": True, "loss_type": "dft"}),
        ("SFT", {"architecture": "phi", "packing": True, "max_length": 16}),
        ("SFT", {"architecture": "cohere", "bf16": True, "gradient_checkpointing": True}),
        ("DPO", {"architecture": "gemma2", "use_weighting": True}),
        ("DPO", {"architecture": "qwen3_moe", "has_lora": True}),
        ("KTO", {"architecture": "granite"}),
        ("GRPO", {"has_lora": True, "temperature": 0.7}),
        ("GRPO", {"architecture": "gemma2", "entropy_coef": 0.1, "top_entropy_quantile": 0.7}),
        ("RLOO", {"architecture": "phi"}),
        ("Distillation", {"architecture": "gemma2", "beta": 0.3, "temperature": 0.8}),
        ("Distillation", {"architecture": "cohere", "has_lora": True}),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(map(str, x)),
)
def test_trainer(name, options, tmp_path, monkeypatch):
    monkeypatch.setattr("torchext._linear.chunks.MIN_CHUNK_ROWS", 2)
    make_trainer = partial(make_trl_trainer, name, tmp_path, **options)
    updates = assert_same_trl_training(make_trainer, 0.05 if "bf16" in options else 2e-4)
    assert any(x.any() for x in updates)


def test_batches_without_labels(tmp_path):
    def make_trainer():
        trainer = make_trl_trainer("SFT", tmp_path)
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: (
            (x := collate(rows)) | {"labels": x["labels"] * 0 - 100}
        )
        return trainer

    assert not any(x.any() for x in assert_same_trl_training(make_trainer))


def test_patching_twice_is_undone_at_once():
    before = vars(utils).copy(), vars(distillation_trainer).copy()
    patch_trainers()
    patch_trainers()
    assert STOCK_LOG_PROB not in get_functions()
    unpatch_trainers()
    assert (vars(utils), vars(distillation_trainer)) == before


def test_another_signature_changes_nothing(monkeypatch):
    signature = inspect.signature(STOCK_DIVERGENCE.forward)
    signature = signature.replace(parameters=list(signature.parameters.values())[:-1])
    monkeypatch.setattr(STOCK_DIVERGENCE.forward, "__signature__", signature, raising=False)
    with pytest.raises(RuntimeError, match=r"does not support TRL .*ChunkedDivergenceFunction"):
        patch_trainers()
    assert get_functions() == (STOCK_LOG_PROB, STOCK_DIVERGENCE)
