"""Two small Qwen3 layers over 512 tokens."""

import torch
from transformers import AutoModelForCausalLM, Qwen3Config


def get_model() -> torch.nn.Module:
    config = Qwen3Config(
        hidden_size=256, intermediate_size=768, num_hidden_layers=2, num_attention_heads=8,
        num_key_value_heads=4, head_dim=32, vocab_size=512,
    )  # fmt: skip
    return AutoModelForCausalLM.from_config(config).eval()


def get_inputs() -> dict[str, object]:
    return {"input_ids": torch.randint(0, 512, (1, 512)), "use_cache": False, "logits_to_keep": 1}
