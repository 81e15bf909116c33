"""ResNet-50, batch 32, bf16, channels last."""

import torch
import torchvision


def get_model() -> torch.nn.Module:
    model = torchvision.models.resnet50()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # as after training: BatchNorm is not the identity
            layer.weight.data.uniform_(0.5, 1.0).mul_(0.1 if name.endswith("bn3") else 1.0)
            layer.bias.data.normal_(0, 0.1)
            layer.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))
    return model.to(torch.bfloat16, memory_format=torch.channels_last).eval()


def get_inputs() -> list[torch.Tensor]:
    images = torch.randn(32, 3, 224, 224, dtype=torch.bfloat16)
    return [images.contiguous(memory_format=torch.channels_last)]
