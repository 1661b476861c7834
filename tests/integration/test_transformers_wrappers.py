"""`patch_causal_lm` before and after the accelerate functions that wrap or copy a model."""

import copy

import accelerate
import pytest
import transformers
from accelerate.hooks import remove_hook_from_module
from accelerate.state import AcceleratorState
from accelerate.utils import compile_regions
from helpers.causal_lms import assert_same_step, make_batch, make_model

from torchext.transformers import patch_causal_lm, unpatch_causal_lm

DEVICE_MAP = {"model": "cpu", "lm_head": "disk"}
in_both_orders = pytest.mark.parametrize("is_patched_first", [False, True])


def make_wrapped_pair(wrap, is_patched_first):
    """Return a stock model and a patched copy, both wrapped."""
    stock = make_model(num_hidden_layers=2)
    copied = copy.deepcopy(stock)
    patched = wrap(patch_causal_lm(copied)) if is_patched_first else patch_causal_lm(wrap(copied))
    return wrap(stock), patched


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
