"""Small runs of transformers' and TRL's trainers."""

import contextlib
import copy
from unittest import mock

import datasets
import peft
import tokenizers
import torch
import transformers
import trl

import torchext.trl
from helpers.causal_lms import VOCAB_SIZE, assert_relative_error, make_model

TRAINING_OPTIONS = {
    "max_steps": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "optim": "sgd",  # Unlike Adam's, its update is proportional to the gradient.
    "learning_rate": 0.1,
    "max_grad_norm": 0,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}
LORA_CONFIG = peft.LoraConfig(
    task_type="CAUSAL_LM", init_lora_weights=False, r=2, target_modules=["q_proj", "v_proj"]
)


def make_tokenizer():
    vocabulary = tokenizers.models.WordLevel({str(i): i for i in range(VOCAB_SIZE)}, "3")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary),
        pad_token="0",
        bos_token="1",
        eos_token="2",
    )


def make_text(length):
    return " ".join(map(str, torch.randint(3, VOCAB_SIZE, (length,)).tolist())) + " "


def make_dataset(name):
    """The lengths differ, so the micro-batches of a step have different weights."""
    rows = [
        {"prompt": make_text(2 + i % 3), "completion": make_text(1 + i % 5), "label": i % 2 == 0}
        for i in range(16)
    ]
    rows = [x | {"chosen": x["completion"], "rejected": make_text(3)} for x in rows]
    columns = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "KTO": ["completion", "label"]}
    return datasets.Dataset.from_list(rows).select_columns(["prompt", *columns.get(name, [])])


def compute_reward(completion_ids, **_):
    return [sum(x) % 7 / 7 for x in completion_ids]


def make_trl_trainer(name, output_directory, architecture="llama", has_lora=False, **options):
    torch.manual_seed(0)
    model, other, dataset = make_model(architecture), make_model(architecture), make_dataset(name)
    arguments = {"peft_config": copy.deepcopy(LORA_CONFIG)} if has_lora else {}
    options = TRAINING_OPTIONS | {"gradient_checkpointing": False, "report_to": []} | options
    if name in ("GRPO", "RLOO"):
        arguments["reward_funcs"] = compute_reward
        options = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1} | options
        # These trainers load the reference model by name, and only rank 0 writes it.
        other.save_pretrained(output_directory / "reference")
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
        model.config._name_or_path = str(output_directory / "reference")
    elif name == "Distillation":
        arguments["teacher_model"], options["max_completion_length"] = other, 4
    elif name != "SFT" and not has_lora:
        arguments["ref_model"] = other
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        args=getattr(trl, f"{name}Config")(str(output_directory), **options),
        train_dataset=dataset,
        eval_dataset=dataset.select(range(4)),
        processing_class=make_tokenizer(),
        **arguments,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def run_trainer(trainer):
    """Return the logged metrics other than times, and the updates of the parameters."""

    def copy_parameters():
        parameters = (x.detach() for x in trainer.model.parameters())
        return [x.full_tensor() if hasattr(x, "full_tensor") else x.clone() for x in parameters]

    initial = copy_parameters()
    trainer.train()
    trainer.evaluate()
    logs = [
        {key: x for key, x in log.items() if "time" not in key and "per_second" not in key}
        for log in trainer.state.log_history
    ]
    return logs, [x - y for x, y in zip(copy_parameters(), initial, strict=True)]


def assert_same_trl_training(make_trainer, rtol=2e-4):
    """Return the updates. TRL's own functions must not run in the patched training."""
    expected_logs, expected_updates = run_trainer(make_trainer())
    functions = (
        trl.kernels.ChunkedLogProbFunction,
        trl.kernels.chunked_divergence.ChunkedDivergenceFunction,
    )
    torchext.trl.patch_trainers()
    try:
        with contextlib.ExitStack() as cleanup:
            for function in functions:
                cleanup.enter_context(
                    mock.patch.object(function, "apply", side_effect=AssertionError)
                )
            logs, updates = run_trainer(make_trainer())
    finally:
        torchext.trl.unpatch_trainers()
    torch.testing.assert_close(logs, expected_logs, rtol=rtol, atol=rtol / 10)
    if any(x.any() for x in expected_updates):
        assert_relative_error(updates, expected_updates, rtol)
    return updates
