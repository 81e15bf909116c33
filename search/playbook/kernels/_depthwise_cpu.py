"""The depthwise convolution, in C++."""

from ._cpp import build

kernel = build(__file__)
