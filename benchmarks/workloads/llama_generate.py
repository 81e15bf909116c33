"""Llama-3.2-1B architecture, greedy generation of 64 tokens after 128, bf16."""

import torch
from transformers import AutoModelForCausalLM, GenerationMixin, LlamaConfig


def get_model() -> torch.nn.Module:
    config = LlamaConfig(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32,
        num_key_value_heads=8, head_dim=64, vocab_size=128256, tie_word_embeddings=True,
        pad_token_id=0,
    )  # fmt: skip
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def get_inputs() -> list[torch.Tensor]:
    return [torch.randint(3, 128256, (1, 128))]


def run(model: GenerationMixin, prompt: torch.Tensor) -> torch.Tensor:
    return model.generate(prompt, max_new_tokens=64, min_new_tokens=64, do_sample=False)
