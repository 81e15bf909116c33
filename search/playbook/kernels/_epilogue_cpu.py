"""A convolution's epilogue alone, in C++."""

from ._cpp import build

kernel = build(__file__)
