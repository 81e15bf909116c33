import pytest
import torch
import torch.nn.functional as F
from samples import CPU
from torch import nn

from kernelgrove.core import recording
from kernelgrove.core.recording import Call
from kernelgrove.core.workload import Workload
from kernelgrove.profiling.model import reference
from kernelgrove.profiling.model.calls import judge_calls, record_calls
from kernelgrove.profiling.model.outputs import TIMED, observe, save


def test_a_wide_run_that_finds_no_memory_is_made_again_and_not_given_up(tmp_path, monkeypatch):
    model, shortages, real = nn.Linear(4, 4).eval(), [torch.OutOfMemoryError()], reference.observe
    recording.save(Workload(model, (Call((torch.randn(2, 4),)),), None), snapshot := str(tmp_path / "workload.pt"))

    def short_of_memory(workload, *args):
        if workload.model.weight.dtype is torch.float64 and shortages:
            raise shortages.pop()
        return real(workload, *args)

    monkeypatch.setattr(reference, "observe", short_of_memory)
    character = reference.make_reference(snapshot, CPU, tmp_path / "reference.pt")
    assert not shortages and "no higher precision" not in character.remarks


class Scorer(nn.Module):
    def __init__(self, factor=None):
        super().__init__()
        self.layers, self.factor = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1)), factor

    def forward(self, x):
        if self.factor is None:
            return self.layers(x)
        first, _, last = self.layers  # As fused kernels do, it rounds in other places.
        hidden = F.gelu(F.linear(x.float(), first.weight.float(), first.bias.float()))
        return last(hidden.to(x.dtype)) * self.factor


@pytest.mark.parametrize("factor", [1, -1])
def test_one_logit_is_judged_by_eagers_usual_error_and_not_by_its_luck(tmp_path, factor):
    snapshot, made, file = str(tmp_path / "workload.pt"), tmp_path / "reference.pt", tmp_path / "found"
    for seed in range(12 if factor == 1 else 3):
        torch.manual_seed(seed)
        workload = Workload(model := Scorer().bfloat16().eval(), (Call((torch.randn(1, 64).bfloat16(),)),), None)
        recording.save(workload, snapshot)
        reference.make_reference(snapshot, CPU, made)
        model.factor = factor
        save({TIMED: observe(workload, workload.calls[0], False)}, str(file))
        assert reference.judge_outputs(made, file, (), [TIMED]).accepted == (factor == 1)
        save(record_calls(workload, TIMED, [""], False), str(file))
        assert judge_calls(snapshot, CPU, file, TIMED, [""], False).accepted == (factor == 1)
