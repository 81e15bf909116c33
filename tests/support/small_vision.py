"""The benchmarks' vision and diffusion architectures, made small. Each function gives a model and its inputs."""

import torch
from torch import nn
from torchvision import models
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.efficientnet import MBConvConfig


def _as_if_trained(model, *inputs):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 2)
            layer.bias.data.normal_(0, 0.1)
    return model.eval(), list(inputs)


def resnet():
    model = models.ResNet(models.resnet.Bottleneck, [2, 1, 1, 1], num_classes=8, width_per_group=16)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 8)
    return _as_if_trained(model, torch.randn(1, 3, 32, 32))


def efficientnet():
    stages = [MBConvConfig(1, 3, 1, 16, 16, 1), MBConvConfig(3, 5, 2, 16, 24, 2)]
    return _as_if_trained(models.EfficientNet(stages, 0, num_classes=8), torch.randn(2, 3, 17, 15))


def convnext():
    stages = [CNBlockConfig(16, 32, 2), CNBlockConfig(32, None, 1)]
    return _as_if_trained(models.ConvNeXt(stages, layer_scale=0.5, num_classes=8), torch.randn(1, 3, 16, 16))


def swin():
    model = models.SwinTransformer([4, 4], 16, [2], [2], [4, 4], num_classes=8)
    return _as_if_trained(model, torch.randn(2, 3, 32, 32))


def image_decoder():
    from transformers import JanusVQVAEConfig
    from transformers.models.janus.modeling_janus import JanusVQVAEDecoder

    config = JanusVQVAEConfig(base_channels=32, channel_multiplier=[1, 1], num_res_blocks=1, latent_channels=16)
    return _as_if_trained(JanusVQVAEDecoder(config), torch.randn(1, 16, 4, 4))


def unet_step():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    return _as_if_trained(model, torch.randn(1, 4, 4, 4), torch.tensor([5.0]), torch.randn(1, 3, 16))


def sd3_block():
    from diffusers.models.attention import JointTransformerBlock

    return _as_if_trained(
        JointTransformerBlock(32, 2, 16), torch.randn(2, 5, 32), torch.randn(2, 3, 32), torch.randn(2, 32)
    )
