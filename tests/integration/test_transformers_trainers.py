"""`patch_causal_lm` against the stock model, under `Trainer` and TRL's `SFTTrainer`."""

import copy

import datasets
import peft
import pytest
import torch
import transformers
import trl
from helpers.causal_lms import (
    VOCAB_SIZE,
    assert_relative_error,
    make_lora_config,
    make_model_pair,
    make_seq2seq_model,
)
from helpers.trainers import LORA_CONFIG, TRAINING_OPTIONS, make_tokenizer

from torchext.transformers import patch_causal_lm, unpatch_causal_lm

pytestmark = pytest.mark.usefixtures("reset_accelerate", "fused_head")


def make_examples():
    """Their lengths differ, so the micro-batches of a step have different weights."""
    return [{"input_ids": torch.randint(3, VOCAB_SIZE, (n,)).tolist()} for n in range(3, 19)]


def train(make_trainer, model):
    """Return the losses, the weights' updates, and the names in the model's last output."""
    torch.manual_seed(2)
    trainer, outputs = make_trainer(model), []
    initial_weights = [x.detach().clone() for x in trainer.model.parameters()]
    trainer.model.register_forward_hook(lambda module, args, output: outputs.append(output))
    trainer.train()
    losses = torch.tensor([x["loss"] for x in trainer.state.log_history if "loss" in x])
    weights = zip(trainer.model.parameters(), initial_weights, strict=True)
    return losses, [x.detach() - y for x, y in weights], set(outputs[-1])


def assert_same_training(make_stock_trainer, make_patched_trainer, models, rtol=1e-4):
    """Return the names in the patched model's output."""
    expected_losses, expected_updates, _ = train(make_stock_trainer, models[0])
    losses, updates, output_names = train(make_patched_trainer, models[1])
    torch.testing.assert_close(losses, expected_losses, rtol=rtol, atol=0)
    assert_relative_error(updates, expected_updates, rtol)
    return output_names


@pytest.mark.parametrize(
    ("architecture", "feature"),
    [
        ("mixtral", "accumulation"),
        ("gemma2", "bf16"),
        ("granite", "activation_checkpointing"),
        ("llama", "lora"),
        ("cohere", "packing"),
        ("llama", "label_smoothing_factor"),
    ],
)
def test_trainer(architecture, feature, tmp_path):
    examples, collator = make_examples(), transformers.DataCollatorWithFlattening()
    if feature != "packing":
        collator = transformers.DataCollatorForLanguageModeling(make_tokenizer(), mlm=False)
    values = {"bf16": True, "activation_checkpointing": True, "label_smoothing_factor": 0.1}
    options = TRAINING_OPTIONS | {name: x for name, x in values.items() if name == feature}

    def make_trainer(model):
        return transformers.Trainer(
            peft.get_peft_model(model, copy.deepcopy(LORA_CONFIG)) if feature == "lora" else model,
            transformers.TrainingArguments(tmp_path, **options),
            data_collator=collator,
            train_dataset=examples,
        )

    models, rtol = make_model_pair(architecture), 0.05 if feature == "bf16" else 1e-4
    output_names = assert_same_training(make_trainer, make_trainer, models, rtol)
    is_fused = feature != "label_smoothing_factor"  # Trainer then withholds the labels.
    assert ("token_accuracy" in output_names) == ("logits" not in output_names) == is_fused


@pytest.mark.parametrize(
    "config",
    [
        make_lora_config(task_type="CAUSAL_LM", lora_dropout=0.2),
        make_lora_config(["q_proj"], task_type="CAUSAL_LM", modules_to_save=["lm_head"]),
        make_lora_config(["q_proj"], task_type="CAUSAL_LM", trainable_token_indices=[4, 9]),
    ],
    ids=["lora", "modules_to_save", "tokens"],
)
def test_trainer_with_a_peft_head(config, tmp_path):
    examples = make_examples()

    def make_trainer(model):
        return transformers.Trainer(
            peft.get_peft_model(model, copy.deepcopy(config)),
            transformers.TrainingArguments(tmp_path, **TRAINING_OPTIONS),
            data_collator=transformers.DataCollatorForLanguageModeling(make_tokenizer(), mlm=False),
            train_dataset=examples,
        )

    models = make_model_pair(tie_word_embeddings=True)
    assert "logits" not in assert_same_training(make_trainer, make_trainer, models)


def test_trainer_evaluates_without_logits(tmp_path):
    (stock, patched), examples, outputs = make_model_pair(), make_examples()[:13], []
    patch_causal_lm(patched, z_loss=0.1, label_smoothing=0.2, fuse_evaluation=True)
    patched.register_forward_hook(lambda module, args, output: outputs.append(output))
    stock_trainer, trainer = (
        transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, use_cpu=True),
            data_collator=transformers.DataCollatorForLanguageModeling(make_tokenizer(), mlm=False),
        )
        for model in (stock, patched)
    )
    expected = stock_trainer.evaluate(examples)["eval_loss"]
    assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert [x.logits for x in outputs] == [None, None]
    accuracies = [x.token_accuracy.item() for x in outputs]
    assert trainer.predict(examples).predictions.tolist() == accuracies


def test_seq2seq_trainer_generates_beside_a_fused_loss(tmp_path):
    stock = make_seq2seq_model("marian")
    patched = patch_causal_lm(copy.deepcopy(stock), fuse_evaluation=True)
    examples = [x | {"labels": x["input_ids"][::-1]} for x in make_examples()[:3]]
    expected, actual = (
        transformers.Seq2SeqTrainer(
            model,
            transformers.Seq2SeqTrainingArguments(
                tmp_path, use_cpu=True, predict_with_generate=True
            ),
            data_collator=transformers.DataCollatorForSeq2Seq(make_tokenizer(), model),
        ).predict(examples, max_length=4)
        for model in (stock, patched)
    )
    assert actual.predictions.tolist() == expected.predictions.tolist()
    assert actual.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


def test_trainer_on_a_batch_without_valid_labels(tmp_path):
    examples = [{"input_ids": [5, 6, 7, 8], "labels": [-100] * 4}] * 8
    _, model = make_model_pair()
    arguments = transformers.TrainingArguments(tmp_path, **TRAINING_OPTIONS)
    _, updates, _ = train(
        lambda x: transformers.Trainer(x, arguments, train_dataset=examples), model
    )
    assert not any(x.any() for x in updates)


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_sft_trainer_with_its_own_loss(is_patched_first, tmp_path):
    examples = make_examples()

    def make_trainer(model):
        return trl.SFTTrainer(
            model,
            trl.SFTConfig(tmp_path, **TRAINING_OPTIONS, max_length=24),
            train_dataset=datasets.Dataset.from_list(examples),
            processing_class=make_tokenizer(),
            peft_config=copy.deepcopy(LORA_CONFIG),
        )

    def make_patched_trainer(model, **options):
        if is_patched_first:
            return make_trainer(patch_causal_lm(model, **options))
        trainer = make_trainer(unpatch_causal_lm(model))
        patch_causal_lm(trainer.model, **options)
        return trainer

    with pytest.warns(UserWarning, match="TRL computes this loss"):
        assert_same_training(make_trainer, make_patched_trainer, make_model_pair())
        with pytest.raises(ValueError, match=r"z_loss .* would be omitted"):
            make_patched_trainer(make_model_pair()[0], z_loss=0.1).train()
