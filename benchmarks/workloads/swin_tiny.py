"""Swin-T, batch 32, bf16: shifted-window attention written as plain matmul and softmax."""

import torch
import torchvision


def get_model() -> torch.nn.Module:
    return torchvision.models.swin_t().to(torch.bfloat16).eval()


def get_inputs() -> list[torch.Tensor]:
    return [torch.randn(32, 3, 224, 224, dtype=torch.bfloat16)]
