"""Fine-tunes distilgpt2 in transformers' Trainer, with the stock loss and with the fused one."""

import argparse
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers
from text import STUDENT, load_paragraphs, load_tokenizer

from torchext.transformers import patch_causal_lm


def train(is_patched: bool, options: argparse.Namespace) -> tuple[list[float], str]:
    tokenizer = load_tokenizer()
    model = transformers.AutoModelForCausalLM.from_pretrained(STUDENT)
    if is_patched:
        patch_causal_lm(model)  # The only difference between the two runs.
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(
                output_directory,
                max_steps=options.steps,
                per_device_train_batch_size=options.batch,
                gradient_accumulation_steps=2,
                logging_steps=1,
                save_strategy="no",
                disable_tqdm=True,
                dataloader_pin_memory=False,
            ),
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=[
                tokenizer(x, truncation=True, max_length=options.length) for x in load_paragraphs()
            ],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        seconds = trainer.train().metrics["train_runtime"] / options.steps
    is_on_gpu = trainer.model.device.type == "cuda"
    peak_bytes = (
        torch.cuda.max_memory_allocated()
        if is_on_gpu
        else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, f"{seconds:.2f} s a step, peak memory {peak_bytes / 1e9:.2f} GB"


def train_in_new_process(is_patched: bool, options: argparse.Namespace) -> tuple[list[float], str]:
    """Neither run then sees the other's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(train, is_patched, options).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    options = parser.parse_args()
    stock, fused = (train_in_new_process(is_patched, options) for is_patched in (False, True))
    for step, pair in enumerate(zip(stock[0], fused[0], strict=True)):
        print(f"step {step}: stock loss {pair[0]:.4f}, fused {pair[1]:.4f}")
    print(f"stock: {stock[1]}\nfused: {fused[1]}")
