import pytest
import torch
from imagined_cards import planning
from kernel_backends import Backend


@pytest.fixture(params=["cpp", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def launch(request):
    return Backend(request.param)


@pytest.fixture
def planned():
    with planning() as launches:
        yield launches


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
