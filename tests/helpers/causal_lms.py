"""Small random transformers models, and their comparison with a patched copy."""

import copy

import peft
import torch
import transformers

from torchext.transformers import patch_causal_lm

VOCAB_SIZE = 67
_COMMON_OPTIONS = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.4,  # The logits are large enough for a scale or softcap to matter.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROUTER_OPTIONS = {
    "num_experts_per_tok": 2,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.5,
}
_QWEN_MOE_OPTIONS = _ROUTER_OPTIONS | {"num_experts": 4, "moe_intermediate_size": 8}
ARCHITECTURES = {
    "gpt2": {},
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "qwen2_moe": _QWEN_MOE_OPTIONS | {"shared_expert_intermediate_size": 8},
    "qwen3_moe": _QWEN_MOE_OPTIONS,
    "gemma2": {"head_dim": 8, "final_logit_softcapping": 2.0},
    "gemma3_text": {"head_dim": 8, "final_logit_softcapping": 3.0},
    "phi": {},  # Its head has a bias.
    "phi3": {},
    "olmo2": {},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0},
    "mixtral": _ROUTER_OPTIONS | {"num_local_experts": 4},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 16},  # It calls `contiguous`.
    "mamba": {},  # It reads the head's dtype, and casts the logits.
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2},  # It uses nn.CrossEntropyLoss.
}
_SEQ2SEQ_OPTIONS = {
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24,
    "decoder_ffn_dim": 24,
    "decoder_start_token_id": 1,
    "init_std": 0.4,
}


def make_model(architecture="llama", **options):
    options = _COMMON_OPTIONS | ARCHITECTURES[architecture] | options
    config = transformers.AutoConfig.for_model(architecture, **options)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def make_seq2seq_model(architecture):
    config = transformers.AutoConfig.for_model(architecture, **_COMMON_OPTIONS, **_SEQ2SEQ_OPTIONS)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).train()
    model.final_logits_bias.normal_()
    return model


def make_inkling_model():
    """It slices the logits of a padded vocabulary."""
    config = transformers.InklingTextConfig(
        **_COMMON_OPTIONS | {"vocab_size": VOCAB_SIZE + 13},
        unpadded_vocab_size=VOCAB_SIZE,
        head_dim=8,
        layer_types=["hybrid"],
        mlp_layer_types=["dense"],
        logits_mup_width_multiplier=2.0,
    )
    return transformers.InklingForCausalLM(config).train()


def make_qwen2_audio_model():
    """It selects the rows of its logits with the attention mask."""
    config = transformers.Qwen2AudioConfig(
        audio_config={"d_model": 8, "encoder_layers": 0, "num_mel_bins": 4},
        text_config=_COMMON_OPTIONS | {"model_type": "qwen2"},
        audio_token_index=2,
    )
    return transformers.Qwen2AudioForConditionalGeneration(config).train()


def make_lora_config(target_modules=("q_proj", "lm_head"), **options):
    """Both matrices are random, so that each has a gradient and changes the loss."""
    options = {"r": 3, "lora_alpha": 5, "init_lora_weights": False} | options
    return peft.LoraConfig(target_modules=list(target_modules), **options)


def add_adapter(model, config):
    """Wrap `model` with PEFT, and make each trainable parameter differ from its original."""
    torch.manual_seed(2)
    model = peft.get_peft_model(model, copy.deepcopy(config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def make_model_pair(architecture="llama", **options):
    """Return a stock model and a patched copy, which computes several chunks."""
    stock = make_model(architecture, **options)
    return stock, patch_causal_lm(copy.deepcopy(stock), chunk_size=5)


def make_batch():
    tokens = torch.randint(3, VOCAB_SIZE, (3, 9))
    attention_mask = torch.arange(9) < torch.tensor([[9], [6], [8]])
    labels = tokens.where(attention_mask & (torch.arange(9) > 1), -100)
    return {"input_ids": tokens, "attention_mask": attention_mask.long(), "labels": labels}


def run_step(model, *args, **inputs):
    torch.manual_seed(1)  # For dropout.
    model.zero_grad()
    output = model(*args, **inputs)
    output[0].backward()
    return output


def assert_relative_error(actual, expected, rtol):
    """Bound each tensor's error by its norm, plus a hundredth of the largest norm."""
    assert [x is None for x in actual] == [x is None for x in expected]
    pairs = [
        (x.double(), y.double()) for x, y in zip(actual, expected, strict=True) if y is not None
    ]
    max_norm = max(y.norm() for _, y in pairs)
    assert max_norm > 0
    for index, (x, y) in enumerate(pairs):
        assert (x - y).norm() <= rtol * (y.norm() + max_norm / 100), f"tensor {index}"


def get_gradients(model):
    gradients = (x.grad for x in model.parameters())
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in gradients]


def assert_same_step(stock, patched, *args, rtol=2e-5, **inputs):
    """Compare the loss and every gradient, and return the stock and the patched output."""
    expected, actual = (run_step(model, *args, **inputs) for model in (stock, patched))
    assert (actual[1] if isinstance(actual, tuple) else actual.logits) is None
    torch.testing.assert_close(actual[0], expected[0], rtol=rtol, atol=0)
    assert_relative_error(get_gradients(patched), get_gradients(stock), rtol)
    return expected, actual
