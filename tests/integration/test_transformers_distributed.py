"""`patch_causal_lm` and `patch_trainers` against the stock code, on two gloo ranks on loopback."""

import datetime
import os
from functools import partial

import torch
import torch.distributed as dist
from helpers.causal_lms import (
    add_adapter,
    assert_same_step,
    make_batch,
    make_lora_config,
    make_model_pair,
)
from helpers.trainers import assert_same_trl_training, make_trl_trainer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from torchext._linear import chunks
from torchext.transformers import patch_causal_lm, unpatch_causal_lm


def shard_model(model, get_groups, **options):
    mesh = init_device_mesh("cpu", (2,))
    for group in *model.model.layers, *get_groups(model), model:
        fully_shard(group, mesh=mesh, **options)
    return model


def shard_peft_model(model, config, module_names):
    """Each of the head's submodules in `module_names` gets a group of its own."""
    wrapped = add_adapter(model, config)
    mesh = init_device_mesh("cpu", (2,))
    for group in *map(model.lm_head.get_submodule, module_names), wrapped:
        fully_shard(group, mesh=mesh)
    return wrapped


def check_peft_heads():
    lora = make_lora_config(lora_dropout=0.3)
    saved = make_lora_config(["q_proj"], modules_to_save=["lm_head"])
    tokens = make_lora_config(["q_proj"], trainable_token_indices={"lm_head": [4, 9]})
    check_wrapper(lambda model: DistributedDataParallel(add_adapter(model, lora)))
    for config, module_names in [
        (lora, [""]),
        (lora, ["base_layer", "lora_A.default", "lora_B.default"]),
        (saved, ["modules_to_save.default"]),
        (tokens, [""]),
    ]:
        check_wrapper(partial(shard_peft_model, config=config, module_names=module_names))


def check_wrapper(wrap, *, is_tied=False, is_patched_first=True, rtol=2e-5):
    torch.manual_seed(0)
    stock, patched = make_model_pair("gemma2", tie_word_embeddings=is_tied)
    if not is_patched_first:
        unpatch_causal_lm(patched)
    stock, patched = wrap(stock), wrap(patched)
    if not is_patched_first:
        patch_causal_lm(patched)
    torch.manual_seed(dist.get_rank())
    batches = make_batch(), make_batch()
    if dist.get_rank() == 1:  # A rank without a valid label must still reduce its gradients.
        batches[1]["labels"].fill_(-100)
    for batch in batches:
        assert_same_step(stock, patched, **batch, num_items_in_batch=30, rtol=rtol)


def check_output_dtype_does_not_round_the_loss():
    torch.manual_seed(0)
    (stock, patched), mesh = make_model_pair(), init_device_mesh("cpu", (2,))
    policy = MixedPrecisionPolicy(output_dtype=torch.bfloat16)
    fully_shard(patched.lm_head, mesh=mesh, mp_policy=policy)
    assert_same_step(stock, fully_shard(patched, mesh=mesh), **make_batch(), num_items_in_batch=30)


def check_trl_trainers(output_directory):
    """`Trainer` wraps the model in DDP. accelerate has no FSDP2 on the CPU, so this applies it."""
    rank = str(dist.get_rank())
    os.environ |= {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}

    def make_sharded_trainer(name):
        trainer = make_trl_trainer(name, output_directory, "gemma2", ddp_backend="gloo")
        shard_model(trainer.model, lambda _: [])
        trainer.accelerator.prepare_model = lambda model, *args, **options: model
        return trainer

    for name in "SFT", "DPO", "GRPO", "Distillation":
        assert_same_trl_training(
            partial(make_trl_trainer, name, output_directory, ddp_backend="gloo")
        )
    for name in "SFT", "DPO":
        assert_same_trl_training(partial(make_sharded_trainer, name))


def run_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    chunks.MIN_CHUNK_ELEMENTS = 0
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=120), 2, rank)
    check_wrapper(DistributedDataParallel, is_tied=True)
    check_wrapper(partial(DistributedDataParallel, static_graph=True), is_patched_first=False)
    check_wrapper(partial(shard_model, get_groups=lambda x: []), is_tied=True)
    check_wrapper(partial(shard_model, get_groups=lambda x: [[x.model.norm, x.lm_head]]))
    check_wrapper(
        partial(shard_model, get_groups=lambda x: [[x.model.embed_tokens, x.lm_head]]), is_tied=True
    )
    shard_head = partial(shard_model, get_groups=lambda x: [x.lm_head])
    check_wrapper(shard_head, is_patched_first=False)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    check_wrapper(partial(shard_head, mp_policy=policy), rtol=0.03)
    check_output_dtype_does_not_round_the_loss()
    check_peft_heads()
    check_trl_trainers(store.parent)
    dist.destroy_process_group()


def test_ddp_and_fsdp2(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), 2)
