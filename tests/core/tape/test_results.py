from dataclasses import dataclass

import pytest
import torch
from playbook import Does, functions, recorded

from kernelgrove.core.tape.graph import Untapeable, size
from kernelgrove.core.tape.printer import print_tape
from kernelgrove.core.tape.record import record
from kernelgrove.search.playbook.rewrite import rewrite


@dataclass
class Output:
    sample: torch.Tensor
    extra: torch.Tensor | None = None


@dataclass
class Doubled:
    sample: torch.Tensor

    def __post_init__(self):
        self.sample = 2 * self.sample


def test_a_dataclass_result_is_built_again_with_the_strides_that_it_had(tmp_path):
    module, x = Does(lambda self, x: Output(self.conv(x)), conv=torch.nn.Conv2d(8, 8, 1)), torch.randn(2, 8, 3, 3)
    result = functions(rewrite(recorded(module, (x,)), "cpp").candidate, tmp_path).forward(module, x)
    assert type(result) is Output and result.extra is None
    torch.testing.assert_close(result.sample, module(x).sample, check_stride=True)


def test_a_dataclass_that_changes_its_fields_ends_the_tape():
    with pytest.raises(Untapeable, match="Doubled holds more"):
        record(recorded(Does(lambda self, x: Doubled(x.sin())), (torch.randn(3),)))


def test_a_size_that_a_rewrite_reads_again_is_printed_once():
    module = Does(lambda self, x: x.reshape(x.shape[0], 2, -1))
    tape = record(recorded(module, (torch.randn(3, 4),), (torch.randn(5, 4),)))
    (x, *_, result, output) = tape.graph.nodes
    output.args = (tape.add(output, "reshape", result, tape.add(output, size, x, 0), -1),)
    scope = {}
    exec(print_tape(tape, ""), scope)
    assert scope["forward"](module, torch.ones(7, 4)).shape == (7, 4)
