"""Kernelgrove makes an unmodified PyTorch model faster."""
