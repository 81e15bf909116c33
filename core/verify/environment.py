"""What a candidate shares with all other code in its user's process, and so may not change."""

import types

import torch

_NAMESPACES = {"torch": torch, "torch.Tensor": torch.Tensor, "torch.nn.functional": torch.nn.functional}
_TORCH_FOLDER = torch.__path__[0]


def settings() -> dict[str, object]:
    return {
        "default dtype": torch.get_default_dtype(),
        "thread count": torch.get_num_threads(),
        "gradient mode": torch.is_grad_enabled(),
        "matmul precision": torch.backends.cuda.matmul.fp32_precision,
        "convolution precision": torch._C._get_fp32_precision_getter("cuda", "conv"),
    }


def functions() -> dict[tuple[str, str], object]:
    inherited = {("torch.Tensor", name): value for name, value in vars(torch._C.TensorBase).items()}
    found = {(prefix, name): value for prefix, space in _NAMESPACES.items() for name, value in vars(space).items()}
    return {key: value for key, value in (inherited | found).items() if callable(value) and key[1][0] != "_"}


def disturbance(old_settings: dict[str, object], old_functions: dict[tuple[str, str], object]) -> str:
    """The first change since those were taken, in words."""
    for name, value in settings().items():
        if value != old_settings[name]:
            return f"torch's global {name} was changed, which affects all other code"
    for key, value in functions().items():
        if value is not old_functions.get(key, value) and not _is_torchs_wrapper(value):
            return f"`{'.'.join(key)}` was replaced, which affects all other code"
    return ""


def _is_torchs_wrapper(value: object) -> bool:
    """torch.compile wraps a few functions when it is imported."""
    return isinstance(value, types.FunctionType) and value.__code__.co_filename.startswith(_TORCH_FOLDER)
