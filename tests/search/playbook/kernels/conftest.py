import pytest
import torch
from kernel_backends import Backend
from triton.runtime.jit import JITFunction

from kernelgrove.profiling.simulator import Launch


@pytest.fixture(params=["cpp", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def launch(request):
    return Backend(request.param)


@pytest.fixture
def planned(monkeypatch):
    """Each Triton launch with its grid. Nothing runs, so tensors may be of any size on the meta device."""
    launches = []

    def note(kernel, *args, grid, warmup, **kwargs):
        launches.append((Launch.of(kernel, args, kwargs), grid))

    monkeypatch.setattr(JITFunction, "run", note)
    return launches


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
