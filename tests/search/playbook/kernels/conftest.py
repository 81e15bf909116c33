import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from kernel_backends import Backend, start_interpreter


@pytest.fixture(scope="session")
def interpreter():
    """Triton chooses its interpreter at import, so that runs in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter) as pool:
        yield pool


@pytest.fixture(params=["cpp", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def launch(request):
    return Backend(request.param, request.getfixturevalue("interpreter") if request.param == "interpreter" else None)


@pytest.fixture
def cpp():
    return Backend("cpp")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
