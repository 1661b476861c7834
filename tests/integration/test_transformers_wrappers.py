"""`patch_causal_lm` before and after accelerate or PEFT wraps or copies a model."""

import copy

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from accelerate.state import AcceleratorState
from accelerate.utils import compile_regions
from helpers.causal_lms import (
    add_adapter,
    assert_same_step,
    make_batch,
    make_lora_config,
    make_model,
)

from torchext.transformers import patch_causal_lm, unpatch_causal_lm

DEVICE_MAP = {"model": "cpu", "lm_head": "disk"}
HEAD_CONFIGS = {
    "lora": make_lora_config(task_type="CAUSAL_LM"),
    "lora_dropout": make_lora_config(lora_dropout=0.4, use_rslora=True),
    "lora_bias": make_lora_config(lora_bias=True, bias="all"),
    "modules_to_save": make_lora_config(["q_proj"], modules_to_save=["lm_head"]),
    "tokens_beside_lora": make_lora_config(
        ["q_proj"], trainable_token_indices={"lm_head": [4, 9, 30]}
    ),
    "tokens": peft.TrainableTokensConfig(target_modules=["lm_head"], token_indices=[4, 9, 30]),
}
TIED_HEAD_CONFIGS = {
    "lora": make_lora_config(["embed_tokens", "lm_head"], ensure_weight_tying=True),
    "modules_to_save": make_lora_config(
        ["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True
    ),
    "tokens_beside_lora": make_lora_config(["q_proj"], trainable_token_indices=[4, 9, 30]),
    "tokens": peft.TrainableTokensConfig(token_indices=[4, 9, 30]),
}
in_both_orders = pytest.mark.parametrize("is_patched_first", [False, True])


def make_wrapped_pair(wrap, is_patched_first):
    """Return a stock model and a patched copy, both wrapped."""
    stock = make_model(num_hidden_layers=2)
    copied = copy.deepcopy(stock)
    patched = wrap(patch_causal_lm(copied)) if is_patched_first else patch_causal_lm(wrap(copied))
    return wrap(stock), patched


def make_peft_pair(config, is_patched_first=True, dtype=torch.float32, **options):
    """The head has a nonzero bias."""
    model = make_model("phi", **options).to(dtype)
    torch.nn.init.normal_(model.lm_head.bias)
    stock = add_adapter(copy.deepcopy(model), config)
    if is_patched_first:
        return stock, add_adapter(patch_causal_lm(model, chunk_size=5), config)
    return stock, patch_causal_lm(add_adapter(model, config), chunk_size=5)


def assert_same_loss(stock, patched):
    batch = make_batch()
    with torch.no_grad():
        expected, actual = stock(**batch), patched(**batch, skip_logits=True)
    assert actual.logits is None
    torch.testing.assert_close(actual.loss, expected.loss)


def assert_can_be_patched_again(stock, patched, rtol=2e-5):
    assert unpatch_causal_lm(patched)(**make_batch()).logits is not None
    assert_same_step(stock, patch_causal_lm(patched), **make_batch(), rtol=rtol)


def test_from_pretrained_with_a_device_map(tmp_path):
    make_model().save_pretrained(tmp_path)
    stock, patched = (
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, device_map=DEVICE_MAP, offload_folder=tmp_path / "offload"
        ).train()
        for _ in range(2)
    )
    assert_same_step(stock, patch_causal_lm(patched), **make_batch())
    assert_can_be_patched_again(stock, patched)


@in_both_orders
def test_dispatch_model(is_patched_first, tmp_path):
    models = make_wrapped_pair(
        lambda model: accelerate.dispatch_model(model, DEVICE_MAP, offload_dir=tmp_path),
        is_patched_first,
    )
    assert_same_step(*models, **make_batch())
    for model in models:
        remove_hook_from_module(model, recurse=True)
    assert_same_step(*models, **make_batch())
    assert_can_be_patched_again(*models)


@in_both_orders
def test_prepare_and_unwrap_model(is_patched_first, request):
    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    stock, patched = make_wrapped_pair(accelerator.prepare, is_patched_first)
    assert_same_step(stock, copy.deepcopy(patched), **make_batch(), rtol=0.03)
    assert all(x.grad is None for x in patched.parameters())
    assert_same_step(stock, patched, **make_batch(), rtol=0.03)
    models = [accelerator.unwrap_model(x, keep_fp32_wrapper=False) for x in (stock, patched)]
    assert_same_step(*models, **make_batch())
    assert_can_be_patched_again(*models)


@in_both_orders
def test_compile_regions(is_patched_first):
    models = make_wrapped_pair(lambda x: compile_regions(x, backend="eager"), is_patched_first)
    assert_same_step(*models, **make_batch(), use_cache=False)


@in_both_orders
@pytest.mark.parametrize("name", HEAD_CONFIGS)
def test_peft_head(name, is_patched_first):
    assert_same_step(*make_peft_pair(HEAD_CONFIGS[name], is_patched_first), **make_batch())


@pytest.mark.parametrize("name", TIED_HEAD_CONFIGS)
def test_tied_peft_head(name):
    stock, patched = make_peft_pair(TIED_HEAD_CONFIGS[name], tie_word_embeddings=True)
    assert type(patched.get_output_embeddings()) is not torch.nn.Linear
    assert_same_step(stock, patched, **make_batch())


@pytest.mark.parametrize("name", HEAD_CONFIGS)
def test_peft_head_in_16_bits(name):
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert_same_step(*make_peft_pair(HEAD_CONFIGS[name]), **make_batch(), rtol=0.03)
    for dtype, rtol in (torch.bfloat16, 0.03), (torch.float16, 0.005):
        models = make_peft_pair(HEAD_CONFIGS[name], dtype=dtype)
        assert {x.dtype for x in models[1].parameters()} == {dtype, torch.float32}
        assert_same_step(*models, **make_batch(), rtol=rtol)


@pytest.mark.parametrize("name", HEAD_CONFIGS)
def test_disabled_and_merged_peft_head(name):
    stock, patched = (x.eval() for x in make_peft_pair(HEAD_CONFIGS[name]))
    assert_same_loss(stock, patched)
    with stock.disable_adapter(), patched.disable_adapter():
        assert_same_loss(stock, patched)
    stock.merge_adapter(), patched.merge_adapter()
    assert_same_loss(stock, patched)
    with stock.disable_adapter(), patched.disable_adapter():
        assert_same_loss(stock, patched)
    assert_same_loss(stock.merge_and_unload(), patched.merge_and_unload())


@pytest.mark.parametrize("active_names", [["second", "default", "decoder"], ["decoder"]])
def test_several_lora_adapters(active_names):
    models = make_peft_pair(HEAD_CONFIGS["lora_dropout"])
    for model in models:
        torch.manual_seed(3)
        model.add_adapter("second", make_lora_config(r=6, lora_dropout=0.2))
        model.add_adapter("decoder", make_lora_config(["q_proj"]))
        model.add_adapter("inactive", make_lora_config(use_dora=True))
        model.base_model.set_adapter(active_names)
    assert_same_step(*models, **make_batch())


def test_modules_to_save_follows_the_active_adapter():
    models = make_peft_pair(HEAD_CONFIGS["modules_to_save"])
    for name, modules_to_save in ("second", ["lm_head"]), ("decoder", None):
        for model in models:
            torch.manual_seed(3)
            model.add_adapter(name, make_lora_config(["q_proj"], modules_to_save=modules_to_save))
            model.set_adapter(name)
        assert_same_step(*models, **make_batch())


def test_lora_dropout_of_one():
    config = make_lora_config(lora_dropout=1.0, lora_bias=True)
    assert_same_step(*make_peft_pair(config), **make_batch())


@pytest.mark.parametrize("name", ["", "base_layer", "lora_A.default", "lora_B.default"])
def test_input_hook_in_a_lora_head(name):
    models = make_peft_pair(HEAD_CONFIGS["lora_dropout"])
    for model in models:
        module = model.get_output_embeddings().get_submodule(name)
        module.register_forward_pre_hook(lambda module, args: args[0].cos())
    assert_same_step(*models, **make_batch())


@pytest.mark.parametrize(
    ("config_name", "module_name"),
    [
        ("lora", "base_layer"),
        ("lora", "lora_B.default"),
        ("lora_dropout", "lora_dropout.default"),
        ("modules_to_save", "modules_to_save.default"),
        ("tokens_beside_lora", "token_adapter"),
    ],
)
def test_modified_module_in_a_peft_head_raises(config_name, module_name):
    _, model = make_peft_pair(HEAD_CONFIGS[config_name])
    module = model.get_output_embeddings().get_submodule(module_name)
    with (
        module.register_forward_hook(lambda *args: None),
        pytest.raises(ValueError, match="the head's hook"),
    ):
        model(**make_batch())
    module.forward = lambda hidden: hidden
    with pytest.raises(ValueError, match=f"got .*{type(module).__name__}"):
        model(**make_batch())


@pytest.mark.parametrize("name", ["lora", "modules_to_save"])
def test_adapter_names_raise(name):
    _, model = make_peft_pair(HEAD_CONFIGS[name])
    adapter_names = ["default", "__base__", "default"]
    with pytest.raises(ValueError, match="head that is called with adapter_names"):
        model.eval()(**make_batch(), adapter_names=adapter_names, skip_logits=True)


@pytest.mark.parametrize("name", ["lora_dropout", "modules_to_save"])
def test_peft_head_with_a_device_map(name):
    def wrap(model):
        model = accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
        return add_adapter(model, HEAD_CONFIGS[name])

    assert_same_step(*make_wrapped_pair(wrap, is_patched_first=True), **make_batch())


def test_overlapping_trainable_tokens_raise():
    _, model = make_peft_pair(HEAD_CONFIGS["tokens"])
    model.add_adapter("second", copy.deepcopy(HEAD_CONFIGS["tokens"]))
    model.base_model.set_adapter(["default", "second"])
    with pytest.raises(ValueError, match="Token indices"):
        model(**make_batch())
