import pytest
import torch
from playbook import Does, functions, recorded
from torch import nn

from kernelgrove.core.tape.graph import Untapeable, op
from kernelgrove.core.tape.printer import print_tape
from kernelgrove.core.tape.record import record
from kernelgrove.search.playbook.library import with_kernels


def step(state, x):
    return torch.tanh(state + x)


def recur(x):
    state, states = 0, []
    for t in range(x.shape[0]):
        states.append(state := step(state, x[t]))
    return torch.stack(states)


def recur_over_rows(x):
    state = 0
    for row in x:
        state = step(state, row)
    return state


def accumulate_in_place(x):
    for t in range(x.shape[0] - 1):
        x[t + 1] += x[t]
    return x


class Scans(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Parameter(torch.rand(3))

    def scan(self, x):
        return torch.stack([(x[: t + 1] * self.rate).sum(0) for t in range(x.shape[0])])

    def forward(self, x):
        return self.scan(x + 1)


class Inline(nn.Module):
    def __init__(self, cell=None):
        super().__init__()
        self.before, self.cell = nn.Linear(3, 3), cell or nn.Tanh()

    def forward(self, x):
        x = self.before(x)
        state = x[0] * 0
        for t in range(x.shape[0]):
            state = self.cell(state + x[t])
        return state


def pieces(tape):
    return [node.target for node in tape.graph.nodes if op(node) == "piece"]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (Does(lambda self, x: recur(x * 2) + 1), "recur"),
        (Does(lambda self, x: recur_over_rows(x * 2) + 1), "recur_over_rows"),
        (Scans(), "scan"),
        (Does(lambda self, x: self.part(x) * 2, part=Does(lambda self, x: x[x.sum(1) > 0].sum(0))), "forward"),
    ],
)
def test_a_loop_or_a_choice_by_data_is_one_step_that_serves_other_lengths(module, name, tmp_path):
    tape = record(recorded(module, (torch.randn(2000, 3),), (torch.randn(40, 3),)))
    assert [piece.name for piece in pieces(tape)] == [name] and len(tape.graph.nodes) < 8
    code, x = functions(with_kernels(print_tape(tape, "")), tmp_path), torch.randn(11, 3)
    assert code.serves(module, x)
    torch.testing.assert_close(code.forward(module, x), module(x))


def test_a_piece_knows_its_operators_and_the_weights_that_it_reads():
    (piece,) = pieces(record(recorded(Scans(), (torch.randn(4, 3),))))
    assert piece.operators == {"getitem", "mul", "sum", "stack"} and list(piece.weights) == ["rate"]


def test_the_model_is_left_as_it_was():
    module, before = (
        Does(lambda self, x: self.a(recur(x)) + self.b(x), a=Scans(), b=Inline()),
        (recur, Inline.forward.__code__),
    )
    assert len(pieces(record(recorded(module, (torch.randn(40, 3),))))) == 3
    assert (recur, Inline.forward.__code__) == before and "scan" not in vars(module.a)


def test_a_function_that_writes_to_its_argument_is_not_kept_whole():
    module = Does(lambda self, x: accumulate_in_place(x * 2))
    assert not pieces(record(recorded(module, (torch.randn(4, 3),))))
    with pytest.raises(Untapeable, match="long loop"):
        record(recorded(module, (torch.randn(40, 3),)))


def test_a_loop_that_calls_a_layer_is_not_kept_whole():
    with pytest.raises(Untapeable, match="long loop"):
        record(recorded(Inline(nn.Linear(3, 3)), (torch.randn(40, 3),)))


def test_a_lifted_loop_that_no_entry_replaces_is_printed_only_as_part_of_its_module():
    x = torch.randn(40, 3)
    assert "self.part(x)" in print_tape(record(recorded(Does(lambda self, x: self.part(x), part=Inline()), (x,))), "")
    tape = record(recorded(Inline(), (x,)))
    with pytest.raises(Untapeable, match="long loop"):
        print_tape(tape, "")
