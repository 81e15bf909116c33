import sys
from types import SimpleNamespace

import export_samples as samples
import pytest
import torch
from recorded_graphs import RecordedOperators

from kernelgrove.core.types import Finish


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on(request, tmp_path):
    def package(winners=(), finish=None):
        fast = samples.imported(tmp_path, winners, finish or Finish(graph=True))
        if request.param == "cpu":
            sys.modules[f"{fast.__name__}._graph"].Capture = RecordedOperators
        return fast

    def randn(*shape):
        return torch.randn(*shape or (2, 5, 16), device=request.param)

    with torch.no_grad():
        yield SimpleNamespace(device=request.param, package=package, randn=randn)
