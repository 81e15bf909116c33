import pytest
import torch
from playbook import patched, traced

from kernelgrove.core.workload import load_workload

WORKLOAD = """
import torch
from torch import nn

class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(8, 8), nn.Parameter(torch.randn(4))
        self.remembered, self.scales = {}, [2.0, torch.rand(8)]

    def bias(self):
        if torch.is_grad_enabled():
            return self.table.repeat(2)
        if "it's" not in self.remembered:
            self.remembered["it's"] = self.table.repeat(2)
        return self.remembered["it's"]

    def forward(self, x):
        return self.linear(x).relu() * self.scales[1] + self.bias()

get_model, get_inputs = Layer, lambda: [torch.randn(3, 8)]
"""


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_table_that_a_module_remembers_is_read_live_and_only_when_the_module_would(tmp_path):
    (file := tmp_path / "remembering.py").write_text(WORKLOAD)
    targets = traced(file, tmp_path, device="cpu").targets
    model, x = type(load_workload(file, "cpu").model)().eval().requires_grad_(False), torch.randn(3, 8)
    package, _ = patched(model, targets, tmp_path)

    def is_served(gradients=False):
        before = package.stats(model)["served"]
        with torch.set_grad_enabled(gradients):
            torch.testing.assert_close(model(x), type(model).forward(model, x))
        return package.stats(model)["served"] > before

    assert [is_served(), is_served()] == [False, True]
    model.table.add_(1)
    model.scales[1] = torch.rand(8)
    assert [is_served(), is_served(gradients=True)] == [True, False]
    model.remembered.clear()
    assert [is_served(), is_served()] == [False, True]
