"""One denoising step of Stable Diffusion 1.5's UNet, two 64x64 latents, bf16: GroupNorm, convolution, attention."""

import torch
from diffusers import UNet2DConditionModel


def get_model() -> torch.nn.Module:
    return UNet2DConditionModel(sample_size=64, cross_attention_dim=768).to(torch.bfloat16).eval()


def get_inputs() -> list[torch.Tensor]:
    latents, prompt = torch.randn(2, 4, 64, 64), torch.randn(2, 77, 768)
    return [latents.bfloat16(), torch.tensor([500.0, 500.0]), prompt.bfloat16()]
