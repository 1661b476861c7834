"""Distils gpt2 into distilgpt2, without building either model's logits."""

import argparse

import torch
from text import STUDENT, TEACHER, load_paragraphs, load_tokenizer
from torch import Tensor
from transformers import AutoModelForCausalLM

import torchext

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=64)
options = parser.parse_args()

TEMPERATURE, BATCH_SIZE = 2.0, 4
tokenizer, texts = load_tokenizer(), load_paragraphs()
student = AutoModelForCausalLM.from_pretrained(STUDENT)
teacher = AutoModelForCausalLM.from_pretrained(TEACHER).requires_grad_(False)


def compute_divergence(batch_texts: list[str]) -> Tensor:
    batch = tokenizer(
        batch_texts, padding=True, truncation=True, max_length=options.length, return_tensors="pt"
    )
    return torchext.linear_kl_div(
        student.base_model(**batch).last_hidden_state,
        student.lm_head.weight,
        teacher.base_model(**batch).last_hidden_state,
        teacher.lm_head.weight,
        temperature=TEMPERATURE,
        row_mask=batch.attention_mask,
    )


@torch.no_grad()
def print_evaluation(stage: str) -> None:
    print(f"held-out KL {stage}: {compute_divergence(texts[-2 * BATCH_SIZE :]):.4f}")


print_evaluation("before")
optimizer = torch.optim.AdamW(student.parameters(), lr=2e-5)
for step in range(options.steps):
    # The factor keeps the gradient's size the same at any temperature.
    loss = TEMPERATURE**2 * compute_divergence(texts[step * BATCH_SIZE : (step + 1) * BATCH_SIZE])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
print_evaluation("after")
