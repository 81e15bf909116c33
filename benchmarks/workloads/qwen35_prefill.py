"""Qwen3.5 text architecture, 8 layers (6 gated delta rule, 2 attention), prefill of 1,024 tokens, bf16."""

import torch
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig


def get_model() -> torch.nn.Module:
    config = Qwen3_5TextConfig(
        hidden_size=2048, intermediate_size=6144, num_hidden_layers=8, num_attention_heads=8,
        num_key_value_heads=2, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=16,
        vocab_size=32000,
    )  # fmt: skip
    return Qwen3_5ForCausalLM(config).to(torch.bfloat16).eval()


def get_inputs() -> dict[str, object]:
    return {"input_ids": torch.randint(0, 32000, (1, 1024)), "use_cache": False, "logits_to_keep": 1}
