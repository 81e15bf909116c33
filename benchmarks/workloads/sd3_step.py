"""One step of Stable Diffusion 3 Medium's transformer, two 64x64 latents, bf16: adaptive LayerNorm, joint attention."""

import torch
from diffusers import SD3Transformer2DModel


def get_model() -> torch.nn.Module:
    model = SD3Transformer2DModel(
        num_layers=24, num_attention_heads=24, caption_projection_dim=1536, pos_embed_max_size=192
    )
    return model.to(torch.bfloat16).eval()


def get_inputs() -> dict[str, torch.Tensor]:
    return {
        "hidden_states": torch.randn(2, 16, 64, 64, dtype=torch.bfloat16),
        "encoder_hidden_states": torch.randn(2, 154, 4096, dtype=torch.bfloat16),
        "pooled_projections": torch.randn(2, 2048, dtype=torch.bfloat16),
        "timestep": torch.tensor([500.0, 500.0]),
    }
