import random
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from playbook import Does, functions, recorded
from torch import nn

from kernelgrove.core.recording import Call, Recording, clone
from kernelgrove.core.tape.graph import Untapeable
from kernelgrove.core.tape.printer import print_tape
from kernelgrove.core.tape.record import record
from kernelgrove.search.playbook.library import with_kernels


@pytest.fixture
def printed(tmp_path):
    def load(recording):
        source = print_tape(record(recording), "A test.")
        code = functions(with_kernels(source), tmp_path)
        code.source = source
        return code

    return load


def rows(*lengths):
    return [(torch.randn(2, length, 8),) for length in lengths]


def test_sizes_are_read_from_the_arguments(printed):
    def forward(self, x):
        batch, length, _ = x.shape
        return self.linear(x).view(batch * length, 2, 4).sum(1) + torch.arange(length).repeat(batch)[:, None]

    module = Does(forward, linear=nn.Linear(8, 8))
    code = printed(recorded(module, *rows(5, 7)))
    x = torch.randn(2, 11, 8)
    assert torch.equal(code.forward(module, x), module(x))
    assert "self.linear(x)" in code.source
    assert "aten" not in code.source


def test_a_branch_on_a_size_becomes_a_guard(printed):
    module = Does(lambda self, x: x.sin() if x.shape[1] < 100 else x.cos())
    code = printed(recorded(module, *rows(5, 7)))
    assert [code.serves(module, *args) for args in rows(99, 100)] == [True, False]


def _scaled(x):
    return x / x.size(1)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_function_is_entered_and_a_traced_one_ends_the_tape(printed):
    scripted, traced = torch.jit.script(_scaled), torch.jit.trace(lambda x: x.sin(), torch.ones(1))
    module = Does(lambda self, x: scripted(x) + 1)
    code = printed(recorded(module, *rows(5, 7)))
    torch.testing.assert_close(code.forward(module, x := torch.randn(2, 11, 8)), module(x))
    with pytest.raises(Untapeable, match="unknown origin"):
        record(recorded(Does(lambda self, x: traced(x) + 1), *rows(5)))


def test_a_size_that_python_consumes_is_pinned(printed):
    module = Does(lambda self, x: torch.stack([x[:, at] for at in range(0, x.shape[1], 64)]))
    code = printed(recorded(module, *rows(5, 7)))
    assert [code.serves(module, *args) for args in rows(5, 65)] == [True, False]


def test_a_window_longer_than_every_sample_still_applies(printed):
    def forward(self, x):
        recent = x[:, -16:]
        return recent * torch.arange(recent.shape[1])[:, None]

    module = Does(forward)
    code = printed(recorded(module, *rows(5, 7)))
    x = torch.randn(2, 40, 8)
    assert torch.equal(code.forward(module, x), module(x))


def mean(y):
    return y.sum(1) / y.shape[1]


def restored(self, x):
    up = F.interpolate(F.max_pool1d(x.mT, 2), scale_factor=2)
    return F.pad(up, (0, x.shape[1] - up.shape[2]))


@pytest.mark.parametrize(
    ("forward", "seen", "unseen"),
    [
        (lambda self, x: mean(F.pad(x, (0, 0, 0, -x.shape[1] % 8))), (5, 7), 11),
        (lambda self, x: mean(F.pad(x, (0, 0, 0, -x.shape[1] % 8))), (8, 16), 11),
        (lambda self, x: mean(x[:, ::16]), (5, 7), 40),
        (lambda self, x: mean(x[:, torch.arange(0, x.shape[1], 16)]), (5, 7), 40),
        (lambda self, x: mean(F.avg_pool1d(x.mT, 8, ceil_mode=True).mT), (5, 7), 40),
        (lambda self, x: mean(self.table[:, : x.shape[1]]), (20, 30), 4),
        (restored, (8, 16), 11),
    ],
)
def test_a_size_that_is_rounded_is_not_taken_for_what_the_samples_gave(printed, forward, seen, unseen):
    module, (x,) = Does(forward, table=(1, 16, 8)), rows(unseen)[0]
    code = printed(recorded(module, *rows(*seen)))
    assert code.serves(module, x)
    assert torch.equal(code.forward(module, x), module(x))


def test_a_slice_of_a_table_is_as_long_as_asked_only_up_to_its_end(printed):
    module = Does(lambda self, x: mean(self.table[:, : x.shape[1]]), table=(1, 16, 8))
    code = printed(recorded(module, *rows(5, 7)))
    assert [code.serves(module, *args) for args in rows(16, 17)] == [True, False]


def test_a_rank_that_a_size_of_one_would_change_is_guarded(printed):
    module, (x,) = Does(lambda self, x: x * x[:, 1:].squeeze(1).dim()), rows(2)[0]
    assert torch.equal(printed(recorded(module, *rows(5, 7))).forward(module, x), module(x))


def test_a_size_that_follows_from_a_layers_own_number_is_read(printed):
    def forward(self, x):
        return mean(x[:, : self.count])

    code = printed(Recording(Does(forward, count=2), (Call(args := rows(5)[0]),), indices=("count",)))
    assert torch.equal(code.forward(other := Does(forward, count=3), *args), other(*args))


@pytest.mark.parametrize(
    ("forward", "seen", "unseen"),
    [
        (lambda self, x, state: x + getattr(state, "last", 0), {}, {"last": torch.ones(3)}),
        (lambda self, x, state: x + getattr(state, "last", 0), {"last": torch.ones(3)}, {}),
        (lambda self, x, state: x * (2 if state.last is None else 3), {"last": torch.ones(3)}, {"last": None}),
        (lambda self, x, state: x.to(state.last.dtype), {"last": torch.ones(3).half()}, {"last": torch.ones(3)}),
        (lambda self, x, s: x * isinstance(s.part, range), {"part": SimpleNamespace()}, {"part": range(2)}),
        (
            lambda self, x, s: x + sum(p.sum() for p in s.keys.split(8)),
            {"keys": torch.ones(4)},
            {"keys": torch.ones(9)},
        ),
    ],
)
def test_an_object_that_holds_something_else_is_turned_away(printed, forward, seen, unseen):
    module, x = Does(forward), torch.randn(3)
    code = printed(recorded(module, (x, SimpleNamespace(**seen))))
    assert [code.serves(module, x, SimpleNamespace(**held)) for held in (seen, unseen)] == [True, False]


def test_an_exception_from_an_object_ends_the_tape_though_it_is_caught():
    def forward(self, x, cache):
        try:
            return cache.update(x, 2)
        except IndexError:
            return x

    with pytest.raises(Untapeable, match="raises IndexError"):
        record(recorded(Does(forward), (torch.randn(1, 4), Cache(2))))


def test_a_lookup_is_repeated_after_a_write(printed):
    def forward(self, x, read, written):
        y = x * 2
        before = y[read]
        y[written] = 0
        return before + y[read]

    module, x, first, second = Does(forward), torch.randn(4, 3), torch.tensor([0]), torch.tensor([1])
    code = printed(recorded(module, (x, first, second)))
    assert torch.equal(code.forward(module, x, second, second), module(x, second, second))


@pytest.mark.parametrize("forward", [lambda self, x: F.logsigmoid(x), lambda self, x: x.sin().requires_grad_(False)])
def test_functions_with_misleading_names_are_printed(printed, forward):
    module, x = Does(forward), torch.randn(3)
    assert torch.equal(printed(recorded(module, (x,))).forward(module, x), module(x))


def test_a_size_that_varied_only_on_another_path_is_pinned(printed):
    module = Does(lambda self, x: x.flatten(0, 1) + x.flatten(0, 1).shape[0] if x.shape[1] > 1 else x)
    code = printed(recorded(module, *rows(5, 1)))
    assert [code.serves(module, *args) for args in rows(5, 6)] == [True, False]


def test_writes_to_arguments_are_kept_and_writes_to_temporaries_are_not(printed):
    def forward(self, x, state):
        before = state * 2
        state[:, 0] = x[:, 0]
        before += 1
        return F.relu(before, inplace=True) + state

    module, args = Does(forward), (torch.randn(2, 3), torch.randn(2, 3))
    code = printed(recorded(module, args))
    ours, theirs = clone(args), clone(args)
    assert torch.equal(code.forward(module, *ours), module(*theirs))
    assert torch.equal(ours[1], theirs[1])
    assert "inplace" not in code.source
    assert "add_" not in code.source


def test_a_write_through_a_view_reaches_its_base(printed):
    def forward(self, x):
        y = x * 2
        y[:, :1].mul_(0)
        return y

    module, x = Does(forward), torch.randn(2, 3)
    assert torch.equal(printed(recorded(module, (x,))).forward(module, x), module(x))


def test_one_tensor_under_two_names_is_guarded(printed):
    module, x = Does(lambda self, a, b: a - 2 * b), torch.randn(3)
    code = printed(recorded(module, (x, x)))
    assert code.serves(module, x, x)
    assert not code.serves(module, x, x + 1)


class Cache:
    def __init__(self, length):
        self.rows = [torch.randn(length, 4), torch.randn(length, 4)]

    def update(self, row, layer):
        self.rows[layer] = torch.cat([self.rows[layer], row])
        return self.rows[layer]


def attend(self, x, *, cache):
    seen = cache.update(x, self.layer)
    return {"mixed": (seen.sum(0) if seen.shape[0] < 6 else seen.mean(0), None)}


@pytest.mark.parametrize("length", [3, 9])
def test_a_cache_is_written_once_whichever_way_a_later_branch_goes(printed, length):
    x = torch.randn(1, 4)
    code = printed(Recording(Does(attend, layer=0), (Call((x,), {"cache": Cache(2)}),), indices=("layer",)))
    other, theirs = Does(attend, layer=1), Cache(length)
    ours = clone(theirs)
    torch.testing.assert_close(code.forward(other, x, cache=ours), other(x, cache=theirs))
    torch.testing.assert_close(ours.rows, theirs.rows)
    assert "cache.update(x, self.layer)" in code.source


class Stores:
    def __init__(self, convert=torch.clone):
        self.convert, self.rows, self.last = convert, [], torch.zeros(1, 4)

    def update(self, row):
        self.rows.append(self.convert(row))
        return torch.cat(self.rows), torch.cat(self.rows)


def energy(self, x, cache):
    keys, values = cache.update(x)
    return (keys.float() * values.float()).sum(keys.ndim - 1)


@pytest.mark.parametrize("convert", [torch.Tensor.half, torch.atleast_3d])
def test_a_cache_that_replies_in_another_dtype_or_rank_gets_the_original_code(printed, convert):
    module, x = Does(energy), torch.full((1, 4), 300.0)
    code = printed(recorded(module, (x, Stores())))
    ours, theirs = Stores(convert), Stores(convert)
    torch.testing.assert_close(code.forward(module, x, ours), module(x, theirs))
    torch.testing.assert_close(ours.rows, theirs.rows)


def test_another_reply_raises_where_the_original_code_cannot_take_over(printed):
    module, x = Does(lambda self, x, cache: energy(self, cache.last.add_(x), cache)), torch.ones(1, 4)
    code = printed(recorded(module, (x, Stores())))
    torch.testing.assert_close(code.forward(module, x, Stores()), module(x, Stores()))
    with pytest.raises(TypeError, match="dtype or rank"):
        code.forward(module, x, Stores(torch.Tensor.half))


def counts(self, x):
    self.count += 1
    return x


def appends(self, x):
    self.seen.append(x)
    return x


def swallows(self, x):
    try:
        return x * x.sum().item()
    except Exception:
        return x


OUTSIDE, KEPT = torch.ones(3), []


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "depends on the data"),
        (lambda self, x: x[x > 0], "depends on the data"),
        (swallows, "depends on the data"),
        (lambda self, x: x + OUTSIDE, "unknown origin"),
        (lambda self, x: x + torch.rand(3), "random"),
        (lambda self, x: x * (random.random() < 0.9), "random"),
        (lambda self, x: counts(self.state, x), "changes its own attributes"),
        (lambda self, x: appends(self.state, x), "changes its own attributes"),
        (lambda self, x: KEPT.append(x) or x, "changes its own attributes"),
        (counts, "changes its own attributes"),
        (appends, "changes its own attributes"),
        (lambda self, x: sum(x.sin() for _ in range(1000)), "long loop"),
    ],
)
def test_what_straight_code_cannot_repeat_ends_the_tape(forward, reason):
    with pytest.raises(Untapeable, match=reason):
        state = SimpleNamespace(count=0, seen=deque())
        record(recorded(Does(forward, count=0, seen=[], state=state), (torch.randn(3),)))


def test_odd_names_and_strings_stay_text(printed):
    name = 'a"); import os; ("'
    module = Does(lambda self, x: F.gelu(getattr(self, name)(x), approximate="tanh"), **{name: nn.Linear(3, 3)})
    x = torch.randn(3)
    assert torch.equal(printed(recorded(module, (x,))).forward(module, x), module(x))


STEPS = [
    lambda a, b: a + b,
    lambda a, b: 1 - a * b,
    lambda a, b: (-a) ** 2 / (2 + b.abs()),
    lambda a, b: a.clone().mul_(b),
    lambda a, b: a.add_(b.tanh()),
    lambda a, b: a.transpose(0, 1).contiguous().transpose(0, 1),
    lambda a, b: a.view_as(b),
    lambda a, b: torch.cat(a.chunk(2, -1)[::-1], -1),
    lambda a, b: a.reshape(b.shape[0] * b.shape[1], -1).cumsum(0).reshape(b.shape),
    lambda a, b: torch.where(a > b, a.max(-1, keepdim=True).values, -0.5),
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=8))
def test_any_program_prints_to_one_with_the_same_results_and_effects(program):
    def forward(self, x):
        made = [x, x * 3]
        for step, first, second in program:
            x = step(made[first % len(made)], made[second % len(made)])
            made.append(x)
        return x, made[1]

    module, code = Does(forward), {}
    exec(print_tape(record(recorded(module, *rows(3, 5))), ""), code)
    ours, theirs = clone(args := rows(4)[0]), clone(args)
    torch.testing.assert_close((code["forward"](module, *ours), ours), (module(*theirs), theirs), equal_nan=True)
