"""Kernelgrove makes an unmodified PyTorch model faster."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelgrove.search.api import Optimization, optimize

__all__ = ["Optimization", "optimize"]


def __getattr__(name: str) -> Any:
    """The API imports torch, which the command line and the workbench do without."""
    if name not in __all__:
        raise AttributeError(f"module 'kernelgrove' has no attribute {name!r}")
    from kernelgrove.search import api

    return getattr(api, name)
