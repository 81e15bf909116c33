"""`TORCHINDUCTOR_FREEZING=1`: the weights become constants of the compiled code, and can no longer be changed."""

import torch._inductor.config
from torch import nn


def apply(model: nn.Module) -> None:
    torch._inductor.config.freezing = True
