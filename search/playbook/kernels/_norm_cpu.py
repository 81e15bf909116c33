"""The C++ kernel behind RMSNorm and LayerNorm."""

from ._cpp import build

kernel = build(__file__)
