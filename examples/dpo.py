"""Teaches distilgpt2 to prefer positive reviews, with LoRA in TRL's DPOTrainer, twice."""

import argparse
import itertools
import multiprocessing
import random
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor

import datasets
import peft
import torch
import transformers
import trl
from text import STUDENT, load_tokenizer

import torchext.trl

SUBJECTS = "film", "book", "meal", "concert", "hotel", "game", "play", "trip", "album", "lecture"
POSITIVE = "wonderful", "excellent", "delightful", "superb", "charming", "brilliant"
NEGATIVE = "terrible", "awful", "boring", "dreadful", "poor", "disappointing"


def make_pairs(subjects: tuple[str, ...], words: slice) -> datasets.Dataset:
    def make_review(adjectives: tuple[str, str]) -> str:
        return " {} from the start, and I told all of my friends that it was {}.".format(
            *adjectives
        )

    pairs = zip(*(itertools.permutations(x[words], 2) for x in (POSITIVE, NEGATIVE)), strict=True)
    rows = [
        {"prompt": f"The {subject} was", "chosen": make_review(good), "rejected": make_review(bad)}
        for (good, bad), subject in itertools.product(pairs, subjects)
    ]
    return datasets.Dataset.from_list(random.Random(0).sample(rows, len(rows)))


def train(is_patched: bool, options: argparse.Namespace) -> tuple[list[float], str]:
    if is_patched:
        torchext.trl.patch_trainers()  # The only difference between the two runs.
    datasets.disable_progress_bars()
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = trl.DPOTrainer(
            STUDENT,
            args=trl.DPOConfig(
                output_directory,
                max_steps=options.steps,
                per_device_train_batch_size=options.batch,
                learning_rate=3e-3,
                bf16=torch.cuda.is_available(),
                gradient_checkpointing=False,
                logging_steps=1,
                save_strategy="no",
                disable_tqdm=True,
                dataloader_pin_memory=False,
            ),
            train_dataset=make_pairs(SUBJECTS[:8], slice(4)),
            eval_dataset=make_pairs(SUBJECTS[8:], slice(4, None)),  # It has other words.
            processing_class=load_tokenizer(),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"] / options.steps
        margins = [x["rewards/margins"] for x in trainer.state.log_history if "loss" in x]
        held_out_margin = trainer.evaluate()["eval_rewards/margins"]
    peak_bytes = (
        torch.cuda.max_memory_allocated()
        if torch.cuda.is_available()
        else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    return margins, (
        f"held-out reward margin {held_out_margin:.4f}, {seconds:.2f} s a step, "
        f"peak memory {peak_bytes / 1e9:.2f} GB"
    )


def train_in_new_process(is_patched: bool, options: argparse.Namespace) -> tuple[list[float], str]:
    """Neither run then sees the other's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(train, is_patched, options).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=8)
    options = parser.parse_args()
    stock, fused = (train_in_new_process(is_patched, options) for is_patched in (False, True))
    for step, pair in enumerate(zip(stock[0], fused[0], strict=True)):
        print(f"step {step}: reward margin {pair[0]:.4f} stock, {pair[1]:.4f} fused")
    print(f"stock: {stock[1]}\nfused: {fused[1]}")
