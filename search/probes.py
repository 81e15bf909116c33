"""Trials of the machine for the doctor. Each runs in a worker, and raises what stands in the way."""

import importlib

import torch

from kernelgrove.core.errors import BadInput


def gpu() -> str:
    if not torch.cuda.is_available():
        raise BadInput("torch finds no CUDA device." if torch.version.cuda else "This torch was built without CUDA.")
    kernels = importlib.import_module("kernelgrove.search.playbook.kernels.softmax")
    kernels.softmax(torch.ones(2, 8, device="cuda")).sum().item()
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards) + ". A Triton kernel ran."


def compiler() -> str:
    try:
        kernels = importlib.import_module("kernelgrove.search.playbook.kernels.softmax_cpu")
    except ImportError as error:
        raise BadInput(str(error)) from error
    kernels.softmax(torch.ones(2, 8))
    return f"A C++ kernel was built and ran, on {torch.get_num_threads()} threads."
