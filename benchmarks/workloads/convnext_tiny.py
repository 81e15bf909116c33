"""ConvNeXt-T, batch 32, bf16, channels last: 7x7 depthwise convolutions, LayerNorm, GELU."""

import torch
import torchvision


def get_model() -> torch.nn.Module:
    model = torchvision.models.convnext_tiny(layer_scale=0.5)
    return model.to(torch.bfloat16, memory_format=torch.channels_last).eval()


def get_inputs() -> list[torch.Tensor]:
    images = torch.randn(32, 3, 224, 224, dtype=torch.bfloat16)
    return [images.contiguous(memory_format=torch.channels_last)]
