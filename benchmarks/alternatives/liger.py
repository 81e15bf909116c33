"""Liger Kernel's patch for the model's family, as the Transformers trainer applies it."""

from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN, _apply_liger_kernel_to_instance
from torch import nn


def apply(model: nn.Module) -> None:
    if getattr(getattr(model, "config", None), "model_type", None) not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise NotImplementedError("Liger has no patch for this model")
    _apply_liger_kernel_to_instance(model=model)
