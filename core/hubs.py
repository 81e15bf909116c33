"""Workloads by name: a model of Hugging Face, timm or torchvision, with inputs that suit it and their batch free.

An export carries a copy of this file, so it imports nothing of Kernelgrove.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import nn

Named = tuple[nn.Module, list[Any]]
"""A model and its inputs: the ones to time, and then a sample at other sizes."""
_TOKENS = ((1, 128), (2, 48))
_SOUNDS = ((1, 5, 24), (2, 3, 10))
"""The batch, the seconds of sound, and the tokens of its transcript."""


def build(hub: str, name: str, device: str) -> Named:
    """On a GPU the model takes the precision in which it was published, and on a CPU float32."""
    builders: dict[str, Callable[[str, bool], Named]] = {
        "hf": _hugging_face,
        "timm": _timm,
        "torchvision": _torchvision,
    }
    return builders[hub](name, device != "cpu")


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"This workload needs the `{name}` package, which is not installed.") from error


def _images(channels: int, height: int, width: int, is_gpu: bool) -> list[torch.Tensor]:
    return [torch.randn(batch, channels, height, width) for batch in (32 if is_gpu else 1, 4)]


def _sounds(model: Any, extractor: Any) -> list[dict[str, torch.Tensor]]:
    """Noise, as the model's own extractor prepares it, and some tokens for a decoder."""
    rate, key, samples = extractor.sampling_rate, model.main_input_name, []
    for batch, seconds, length in _SOUNDS:
        sounds = extractor(list(torch.randn(batch, seconds * rate).numpy()), sampling_rate=rate, return_tensors="pt")
        samples.append({key: sounds[key].to(model.dtype)})
        if model.config.is_encoder_decoder:
            samples[-1]["decoder_input_ids"] = torch.randint(model.config.get_text_config().vocab_size, (batch, length))
    return samples


def _timm(name: str, is_gpu: bool) -> Named:
    timm = _library("timm")
    model = timm.create_model(name, pretrained=True)
    channels, height, width = timm.data.resolve_model_data_config(model)["input_size"]
    return model, _images(channels, height, width, is_gpu)


def _torchvision(name: str, is_gpu: bool) -> Named:
    models = _library("torchvision.models")
    side = getattr(models.get_model_weights(name).DEFAULT.transforms(), "crop_size", [224])[0]
    return models.get_model(name, weights="DEFAULT"), _images(3, side, side, is_gpu)


def _hugging_face(name: str, is_gpu: bool) -> Named:
    transformers = _library("transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    model = kind.from_pretrained(name, dtype="auto" if is_gpu else torch.float32, trust_remote_code=False)
    if model.main_input_name == "pixel_values":
        side = config.image_size if isinstance(getattr(config, "image_size", None), int) else 224
        return model, [{"pixel_values": images.to(model.dtype)} for images in _images(3, side, side, is_gpu)]
    if model.main_input_name in ("input_features", "input_values"):
        return model, _sounds(model, transformers.AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False))
    if model.main_input_name != "input_ids":
        raise ValueError(f"{name} takes `{model.main_input_name}`. Write a workload file that makes such inputs.")
    keys = ["input_ids", *(["decoder_input_ids"] if config.is_encoder_decoder else [])]
    vocabulary = config.get_text_config().vocab_size
    tokens = [{key: torch.randint(vocabulary, shape) for key in keys} for shape in _TOKENS]
    return model, tokens
