"""Latent image decoder (Janus VQ-VAE), 32x32 latents to 512x512, bf16: GroupNorm, SiLU, convolution."""

import torch
from transformers import JanusVQVAEConfig
from transformers.models.janus.modeling_janus import JanusVQVAEDecoder


def get_model() -> torch.nn.Module:
    return JanusVQVAEDecoder(JanusVQVAEConfig()).to(torch.bfloat16).eval()


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(2, 256, 32, 32, dtype=torch.bfloat16)]
