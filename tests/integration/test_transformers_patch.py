"""`patch_causal_lm` against the stock model, called directly."""

import copy
import gc
import inspect
import io
import weakref

import peft
import pytest
import torch
import torch.nn.functional as F
from helpers.causal_lms import (
    ARCHITECTURES,
    VOCAB_SIZE,
    assert_relative_error,
    assert_same_step,
    get_gradients,
    make_batch,
    make_model,
    make_model_pair,
    run_step,
)
from torch.profiler import profile
from torch.utils._pytree import tree_map

from torchext.transformers import patch_causal_lm, unpatch_causal_lm


def shift_labels(labels):
    return F.pad(labels[:, 1:], (0, 1), value=-100)


def make_loss_function(transform):
    def compute_loss(logits, labels, vocab_size, **kwargs):
        return F.cross_entropy(
            transform(logits)[:, :-1].reshape(-1, vocab_size), labels[:, 1:].flatten()
        )

    return compute_loss


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradients_match_the_stock_model(architecture):
    expected, actual = assert_same_step(*make_model_pair(architecture), **make_batch())
    assert isinstance(actual, type(expected))
    assert set(actual) == set(expected) - {"logits"} | {"token_accuracy"}


def test_each_backend(device):
    assert_same_step(*make_model_pair("gemma2"), **make_batch())


def test_only_chunks_of_valid_rows_are_multiplied():
    model, batch = patch_causal_lm(make_model(), chunk_size=5), make_batch()
    with torch.no_grad(), profile(record_shapes=True) as profiler:
        model(**batch)
    products = (x.input_shapes for x in profiler.events() if x.name == "aten::addmm")
    row_counts = [left[0] for _, left, right, *_ in products if right[1] == VOCAB_SIZE]
    assert max(row_counts) <= 5
    assert sum(row_counts) == (batch["labels"] != -100).sum()


def test_token_accuracy():
    (stock, patched), batch = make_model_pair(), make_batch()
    predictions = stock(**batch).logits.argmax(-1)
    labels = torch.full_like(predictions, -100)
    labels[0, :3], labels[1, :5] = predictions[0, :3], (predictions[1, :5] + 1) % VOCAB_SIZE
    output = patched(**batch, shift_labels=labels)
    assert output.token_accuracy == 3 / 8
    assert tree_map(lambda x: x, output).token_accuracy == 3 / 8


@pytest.mark.parametrize(
    "make_inputs",
    [
        lambda labels: {"num_items_in_batch": 41},
        lambda labels: {"num_items_in_batch": torch.tensor(41)},
        lambda labels: {"shift_labels": labels.flip(0)},
        lambda labels: {"labels": labels[:, -4:], "logits_to_keep": 4},
        lambda labels: {"labels": labels[labels > 0], "logits_to_keep": labels > 0},
        lambda labels: {"labels": labels.clamp_min(-1), "ignore_index": -1},
        lambda labels: {"return_dict": False},
        lambda labels: {"attention_mask": None, "position_ids": torch.arange(27).view(3, 9) % 4},
    ],
)
def test_forward_arguments(make_inputs):
    batch = make_batch()
    inputs = batch | make_inputs(batch["labels"])
    assert_same_step(*make_model_pair("granite"), **inputs, use_cache=False)


def test_output_indices_are_those_of_the_stock_model():
    stock, patched = (model(**make_batch(), use_cache=False) for model in make_model_pair())
    assert stock[1] is stock.logits
    assert patched[:] == (patched.loss, None, patched.token_accuracy)


def test_positional_labels():
    tokens = make_batch()["input_ids"]
    assert_same_step(*make_model_pair(), tokens, None, None, None, None, tokens)


def test_shift_labels_without_labels():
    (stock, patched), batch = make_model_pair(), make_batch()
    expected = stock(**batch).loss
    labels = shift_labels(batch.pop("labels"))
    torch.testing.assert_close(patched(**batch, shift_labels=labels).loss, expected)


def test_shift_labels_without_labels_raises_if_the_loss_ignores_them():
    (_, patched), batch = make_model_pair(), make_batch()
    patched.loss_function = make_loss_function(lambda x: x)
    with pytest.raises(ValueError, match="shift_labels"):
        patched(batch["input_ids"], shift_labels=batch["labels"])


def test_all_labels_ignored():
    model, batch = patch_causal_lm(make_model()), make_batch()
    output = run_step(model, **batch | {"labels": torch.full((3, 9), -100)})
    assert output.loss == output.token_accuracy == 0
    assert not any(x.any() for x in get_gradients(model))


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_tied_and_frozen_heads(is_tied, is_frozen):
    models = make_model_pair(tie_word_embeddings=is_tied)
    for model in models:
        model.lm_head.requires_grad_(not is_frozen)
    assert_same_step(*models, **make_batch())


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_bfloat16(architecture):
    stock, patched = make_model_pair(architecture)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_same_step(stock, patched, **make_batch(), rtol=0.03)
    assert_same_step(stock.bfloat16(), patched.bfloat16(), **make_batch(), rtol=0.03)


def test_z_loss_and_label_smoothing():
    (stock, patched), batch = make_model_pair("gemma2"), make_batch()
    patch_causal_lm(patched, z_loss=0.1, label_smoothing=0.2)
    labels = shift_labels(batch["labels"])
    logits = stock(**batch).logits[labels != -100].double()
    expected = F.cross_entropy(logits, labels[labels != -100], label_smoothing=0.2, reduction="sum")
    expected = (expected + 0.1 * logits.logsumexp(-1).square().sum()) / 41
    expected.backward()
    actual = run_step(patched, **batch, num_items_in_batch=41).loss
    torch.testing.assert_close(actual, expected.float())
    assert_relative_error(get_gradients(patched), get_gradients(stock), 2e-5)
    with pytest.warns(UserWarning, match="do not apply to a call without labels"):
        patched(batch["input_ids"])


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_lora_on_the_decoder(is_patched_first):
    def add_lora(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, r=2)
        return peft.get_peft_model(model, config)

    stock, patched = make_model_pair()
    if is_patched_first:
        patched = add_lora(patched)
    else:
        patched = patch_causal_lm(add_lora(copy.deepcopy(stock)))
    assert_same_step(add_lora(stock), patched, **make_batch())


def test_head_with_input_hooks():
    models = make_model_pair()
    for model in models:
        model.lm_head.register_forward_pre_hook(lambda module, args: args[0].sin())
    assert_same_step(*models, **make_batch())


def test_resized_head():
    models = make_model_pair()
    for model in models:
        torch.manual_seed(2)
        model.resize_token_embeddings(80, mean_resizing=False)
    assert_same_step(*models, **make_batch())


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: 0.5 * x / 3,
        lambda x: torch.tanh(x * 0.7) * 5 / 2,
        lambda x: F.tanh(x.to(torch.float32))[..., :, :],
    ],
)
def test_custom_loss_function(transform):
    models = make_model_pair()
    for model in models:
        model.loss_function = make_loss_function(transform)
    assert_same_step(*models, **make_batch())


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda x: x + 1, "an addition"),
        (lambda x: torch.ones(VOCAB_SIZE) + x, "add"),
        (lambda x: x * -1, "the scale -1"),
        (lambda x: x * torch.tensor(2.0), "the scale of a tensor"),
        (lambda x: x.tanh().tanh(), "a second tanh"),
        (lambda x: x[..., :5], "a slice of the class dimension"),
        (lambda x: x[:, :, :5], "a slice of the class dimension"),
        (lambda x: x[0], "an index that is not a slice"),
        (lambda x: x.view(VOCAB_SIZE, -1), "the shape"),
        (lambda x: x.to(torch.bfloat16), r"to\(torch.bfloat16\)"),
        (lambda x: x.logsumexp(-1), "logsumexp"),
        (lambda x: torch.softmax(x, -1), "softmax"),
    ],
)
def test_unsupported_operation_on_the_logits(transform, cause):
    model, batch = patch_causal_lm(make_model()), make_batch()
    model.loss_function = make_loss_function(transform)
    with pytest.raises(ValueError, match=f"applies {cause}"):
        model(**batch)
    assert model(batch["input_ids"]).logits.shape == (3, 9, VOCAB_SIZE)


@pytest.mark.parametrize(
    ("compute_loss", "cause"),
    [
        (lambda x, y: F.cross_entropy(x, torch.ones(27, VOCAB_SIZE)), "soft labels"),
        (lambda x, y: F.cross_entropy(x, y, size_average=False), "size_average"),
        (lambda x, y: F.cross_entropy(x, y, label_smoothing=0.2), "label_smoothing must be 0"),
    ],
)
def test_unsupported_cross_entropy(compute_loss, cause):
    model = patch_causal_lm(make_model(), label_smoothing=0.1)
    model.loss_function = lambda logits, labels, vocab_size: compute_loss(
        logits.view(-1, vocab_size), labels.flatten()
    )
    with pytest.raises(ValueError, match=cause):
        model(**make_batch())


def test_loss_outside_the_autocast_region_of_the_head():
    model = patch_causal_lm(make_model())
    model.loss_function = torch.autocast("cpu", enabled=False)(model.loss_function)
    with torch.autocast("cpu"), pytest.raises(ValueError, match="another autocast"):
        model(**make_batch())


def test_loss_that_does_not_use_the_head():
    model = patch_causal_lm(make_model())
    model.loss_function = lambda **kwargs: torch.zeros(())
    with pytest.raises(ValueError, match="did not pass the output of lm_head to cross_entropy"):
        model(**make_batch())


def add_head_adapter(model):
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["lm_head"]))


@pytest.mark.parametrize(
    ("modify_model", "cause"),
    [
        (add_head_adapter, "without an adapter.*peft.tuners.lora"),
        (lambda x: setattr(x.lm_head, "forward", lambda hidden: hidden), "another forward"),
        (lambda x: x.lm_head.register_forward_hook(lambda *args: None), "the head's hook"),
        (lambda x: x.lm_head.register_full_backward_hook(lambda *args: None), "the head's hook"),
    ],
)
def test_unsupported_head(modify_model, cause):
    stock, patched = make_model_pair()
    modify_model(stock), modify_model(patched)
    with pytest.raises(ValueError, match=cause):
        patch_causal_lm(stock)
    with pytest.raises(ValueError, match=cause):
        patched(**make_batch())


def test_head_with_a_tensor_subclass():
    class QuantizedTensor(torch.Tensor):
        pass

    model = patch_causal_lm(make_model())
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.as_subclass(QuantizedTensor))
    with pytest.raises(ValueError, match="QuantizedTensor"):
        model(**make_batch())


def test_invalid_arguments():
    model = make_model()
    with pytest.raises(TypeError, match="PreTrainedModel, got Linear"):
        patch_causal_lm(model.lm_head)
    with pytest.raises(ValueError, match=r"language-model head.*LlamaModel"):
        patch_causal_lm(model.model)
    for name, value in ("z_loss", -1.0), ("label_smoothing", 2.0):
        with pytest.raises(ValueError, match=name):
            patch_causal_lm(model, **{name: value})
    assert "forward" not in vars(model)
    with pytest.raises(ValueError, match="chunk_size"):
        patch_causal_lm(model, chunk_size=0)(**make_batch())
    with pytest.raises(ValueError, match="DataParallel"):
        patch_causal_lm(model)._replicate_for_data_parallel()(**make_batch())


def test_other_calls_are_unchanged(tmp_path):
    (stock, patched), batch = make_model_pair("gemma2"), make_batch()
    tokens = batch["input_ids"]
    assert inspect.signature(patched.forward) == inspect.signature(stock.forward)
    assert torch.equal(patched(tokens).logits, stock(tokens).logits)
    assert torch.equal(*(x.generate(tokens, max_new_tokens=3) for x in (stock, patched)))
    assert torch.equal(*(x.eval()(**batch).logits for x in (stock, patched)))
    for model, name in (stock, "stock"), (patched, "patched"):
        model.save_pretrained(tmp_path / name)
    for path in (tmp_path / "stock").iterdir():
        assert path.read_bytes() == (tmp_path / "patched" / path.name).read_bytes()


def copy_by_pickle(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copy_model", [copy.deepcopy, copy_by_pickle])
def test_a_copy_is_patched_and_independent(copy_model):
    stock, patched = make_model_pair()
    copied = copy_model(patched)
    assert_same_step(stock, copied, **make_batch())
    assert all(x is None for x in get_gradients(patched))
    assert unpatch_causal_lm(copied)(**make_batch()).logits is not None
    assert patched(**make_batch()).logits is None


def test_unpatch_restores_every_attribute():
    stock, patched = make_model_pair()
    unpatch_causal_lm(unpatch_causal_lm(patch_causal_lm(patched, z_loss=0.1)))
    assert vars(patched).keys() == vars(stock).keys()
    assert not any(x._forward_pre_hooks for x in patched.modules())


def test_deleting_the_model_frees_it_at_once():
    model = patch_causal_lm(make_model(), z_loss=0.1)
    run_step(model, **make_batch())
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_output_can_be_pickled():
    with torch.no_grad():
        output = patch_causal_lm(make_model())(**make_batch(), use_cache=False)
    copied = copy_by_pickle(output)
    assert type(copied) is type(output)
    assert copied[:] == output[:]


def test_global_forward_hook_raises():
    model = patch_causal_lm(make_model())
    with (
        torch.nn.modules.module.register_module_forward_hook(lambda module, args, output: output),
        pytest.raises(ValueError, match="the head's hook"),
    ):
        model(**make_batch())


def test_compile():
    stock, patched = make_model_pair("gemma2")
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert_same_step(stock, compiled, **make_batch(), use_cache=False)
