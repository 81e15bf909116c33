import pytest
import torch
from torch import nn

from kernelgrove.core.errors import BadInput
from kernelgrove.core.recording import Call
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.groups import find_groups


def test_calls_under_autocast_are_left_out_and_a_workload_of_only_those_is_refused():
    def groups(run):
        workload = Workload(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), (Call((torch.ones(2, 4),)),), run)
        return [group.paths for group in find_groups(workload, {})]

    narrowly = torch.autocast("cpu")(lambda model, x: model(x))
    assert groups(lambda model, x: model[1](narrowly(model[0], x))) == [["1"]]
    with pytest.raises(BadInput, match="Leave autocast out"):
        groups(narrowly)
