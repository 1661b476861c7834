"""`patch_causal_lm` against the stock model, called directly."""

import copy
import gc
import inspect
import io
import operator
import weakref
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
from helpers.causal_lms import (
    ARCHITECTURES,
    VOCAB_SIZE,
    add_adapter,
    assert_relative_error,
    assert_same_step,
    get_gradients,
    make_batch,
    make_inkling_model,
    make_lora_config,
    make_model,
    make_model_pair,
    make_qwen2_audio_model,
    make_seq2seq_model,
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


@pytest.mark.parametrize(
    "make_stock_model",
    [
        partial(make_seq2seq_model, "bart"),
        partial(make_seq2seq_model, "marian"),
        make_inkling_model,
        make_qwen2_audio_model,
    ],
    ids=["bart", "marian", "inkling", "qwen2_audio"],
)
@pytest.mark.parametrize("has_lora", [False, True])
def test_architectures_with_a_bias_a_class_slice_or_a_row_mask(make_stock_model, has_lora):
    stock, batch = make_stock_model(), make_batch()
    if has_lora:
        stock = add_adapter(stock, make_lora_config(["lm_head"], lora_dropout=0.3))
    patched = patch_causal_lm(copy.deepcopy(stock), chunk_size=5)
    batch["labels"] = batch["input_ids"]  # Only the mask excludes the padding.
    assert_same_step(stock, patched, **batch)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_same_step(stock, patched, **batch, rtol=0.03)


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
    with pytest.warns(UserWarning, match="do not apply to a call with skip_logits=False"):
        patched(**batch, skip_logits=False)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("fuse_evaluation", [False, True])
@pytest.mark.parametrize("skip_logits", [None, False, True])
def test_mode_and_options_select_the_fused_calls(is_training, fuse_evaluation, skip_logits):
    stock, patched = (x.train(is_training) for x in make_model_pair())
    patch_causal_lm(patched, fuse_evaluation=fuse_evaluation)
    batch, decoder_keywords = make_batch(), {}
    patched.model.register_forward_pre_hook(
        lambda module, args, kwargs: decoder_keywords.update(kwargs), with_kwargs=True
    )
    is_fused = is_training or fuse_evaluation if skip_logits is None else skip_logits
    for call in patched, patched.forward:
        output = call(**batch, skip_logits=skip_logits)
        assert (output.logits is None) == ("token_accuracy" in output) == is_fused
        torch.testing.assert_close(output.loss, stock(**batch).loss)
    assert "skip_logits" not in decoder_keywords


@pytest.mark.filterwarnings("error")
def test_fused_evaluation_has_no_z_loss_or_label_smoothing():
    (stock, patched), batch = (x.eval() for x in make_model_pair()), make_batch()
    patch_causal_lm(patched, z_loss=0.1, label_smoothing=0.2, fuse_evaluation=True)
    assert_same_step(stock, patched, **batch)
    with torch.inference_mode():
        torch.testing.assert_close(patched(**batch, skip_logits=True).loss, stock(**batch).loss)
    assert torch.equal(*(x(batch["input_ids"]).logits for x in (stock, patched)))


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
    "transform",
    [
        lambda x, bias: x + bias,
        lambda x, bias: bias.view(1, 1, -1) + x * 3,
        lambda x, bias: torch.tanh(torch.add(x / 2 + bias, bias.flip(0)) * 0.7) * 5,
        lambda x, bias: (x + bias)[..., 2:][:, :, 3:-4],
        lambda x, bias: x[:, :, :50, ...] + bias[:50],
        lambda x, bias: x[bias[:3] < bias[:3].max()] + bias,
        lambda x, bias: (x + bias)[..., bias[:9] > bias[:9].median(), :],
        lambda x, bias: (x + bias)[bias[:27].view(3, 9) > 0, :50],
    ],
)
def test_biases_class_slices_and_row_masks(transform):
    def compute_loss(model, logits, **kwargs):
        logits = transform(logits, model.extra_bias)
        logits = logits.reshape(-1, logits.shape[-1])
        return F.cross_entropy(logits, torch.arange(logits.shape[0]), label_smoothing=0.1)

    models, bias = make_model_pair("phi"), torch.randn(2, VOCAB_SIZE)
    for model in models:
        model.lm_head.bias.data.copy_(bias[0])
        model.extra_bias = torch.nn.Parameter(bias[1].clone())
        model.loss_function = partial(compute_loss, model)
    assert_same_step(*models, **make_batch())


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda x: x + 1, "an addition of int"),
        (lambda x: x + x, "an addition of DeferredLogits"),
        (lambda x: x + torch.ones(9, VOCAB_SIZE), r"an addition .* shape \[9, 67\]"),
        (lambda x: x + torch.ones(1, 1, 1, VOCAB_SIZE), r"an addition .* shape \[1, 1, 1, 67\]"),
        (lambda x: x.tanh() + torch.ones(VOCAB_SIZE), "an addition after tanh"),
        (lambda x: torch.add(x, torch.ones(VOCAB_SIZE), alpha=2), "add"),
        (lambda x: operator.iadd(x, torch.ones(VOCAB_SIZE)), "an in-place addition"),
        (lambda x: x - torch.ones(VOCAB_SIZE), "a subtraction"),
        (lambda x: x * -1, "the scale -1"),
        (lambda x: x * torch.tensor(2.0), "the scale of a tensor"),
        (lambda x: x.tanh().tanh(), "a second tanh"),
        (lambda x: x[..., ::2], "a mask or a step in the class dimension"),
        (lambda x: x[..., torch.arange(VOCAB_SIZE) > 0], "a mask or a step"),
        (lambda x: x[torch.ones(x.shape, dtype=torch.bool)], "a mask or a step"),
        (lambda x: x[torch.tensor([0])], "an index that is not a slice or a boolean mask"),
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


@pytest.mark.parametrize(
    ("modify_model", "cause"),
    [
        (partial(add_adapter, config=make_lora_config(use_dora=True)), "plain LoRA.*DoraLinear"),
        (
            partial(add_adapter, config=peft.LoHaConfig(target_modules=["lm_head"])),
            "another forward in peft.tuners.loha",
        ),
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


def test_head_whose_weight_changes_shape_during_its_call():
    def extend_weight(module, args):
        module.weight = torch.nn.Parameter(module.weight.repeat(2, 1))

    model = patch_causal_lm(make_model())
    model.lm_head.register_forward_pre_hook(extend_weight)
    with pytest.raises(ValueError, match="expected 67 rows in the head's weight, got 134"):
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
    with pytest.raises(TypeError, match="fuse_evaluation must be a bool"):
        patch_causal_lm(model, fuse_evaluation="no")
    assert "forward" not in vars(model)
    with pytest.raises(TypeError, match="skip_logits must be a bool"):
        patch_causal_lm(model)(**make_batch(), skip_logits="no")
    with pytest.raises(ValueError, match="skip_logits=True needs labels"):
        model(make_batch()["input_ids"], skip_logits=True)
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


def test_compile_with_lora_a_bias_and_a_class_slice():
    def compute_loss(logits, labels, **kwargs):
        logits = (logits + torch.linspace(-1, 1, VOCAB_SIZE))[..., 3:]
        return F.cross_entropy(logits.reshape(-1, VOCAB_SIZE - 3), labels.flatten().clamp(0, 9))

    models = make_model_pair(num_hidden_layers=0)
    for model in models:
        model.loss_function = compute_loss
    config = make_lora_config(["lm_head"], lora_dropout=0.3)
    stock, patched = (add_adapter(x, config) for x in models)
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert_same_step(stock, compiled, **make_batch(), use_cache=False)
