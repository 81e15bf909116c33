"""Mamba-130M architecture, prefill of 1,024 tokens, bf16: a selective scan."""

import torch
from transformers import MambaConfig, MambaForCausalLM


def get_model() -> torch.nn.Module:
    config = MambaConfig(hidden_size=768, num_hidden_layers=24, initializer_range=0.02)
    return MambaForCausalLM(config).to(torch.bfloat16).eval()


def get_inputs() -> dict[str, object]:
    return {"input_ids": torch.randint(0, 50280, (1, 1024)), "use_cache": False, "logits_to_keep": 1}
