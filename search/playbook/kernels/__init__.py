"""Kernels that candidates import. They are exported as they stand, so none imports Kernelgrove."""
