"""Qwen3-MoE architecture, 4 layers of 64 experts (8 active), prefill of 512 tokens, bf16."""

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig


def get_model() -> torch.nn.Module:
    config = Qwen3MoeConfig(
        hidden_size=2048, moe_intermediate_size=768, num_experts=64, num_experts_per_tok=8,
        num_hidden_layers=4, num_attention_heads=32, num_key_value_heads=4, head_dim=128,
        vocab_size=32000,
    )  # fmt: skip
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def get_inputs() -> dict[str, object]:
    return {"input_ids": torch.randint(0, 32000, (1, 512)), "use_cache": False, "logits_to_keep": 1}
