"""Qwen3-0.6B architecture, prefill of 2,048 tokens, bf16."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config


def get_model() -> torch.nn.Module:
    config = Qwen3Config(
        hidden_size=1024, intermediate_size=3072, num_hidden_layers=28, num_attention_heads=16,
        num_key_value_heads=8, head_dim=128, vocab_size=151936, tie_word_embeddings=True,
    )  # fmt: skip
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def get_inputs() -> dict[str, object]:
    return {"input_ids": torch.randint(0, 151936, (1, 2048)), "use_cache": False, "logits_to_keep": 1}
