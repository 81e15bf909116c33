"""Winograd's convolution, in C++."""

from ._cpp import build

kernel = build(__file__)
