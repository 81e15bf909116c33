"""The Qwen3 architecture, made small."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config


def get_model():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 99}
    config = Qwen3Config(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def get_inputs():
    return {"input_ids": torch.randint(99, (1, 12)), "use_cache": False, "logits_to_keep": 1}
