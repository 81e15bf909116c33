import json

import export_models as models
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from kernelgrove.core.guards import call_kind, describe_guards
from kernelgrove.core.recording import Call
from kernelgrove.core.runtime._arguments import argument_check


class Anything(nn.Module):
    def forward(self, x, *others, **options):
        return x


class Cache:
    pass


MODULE = Anything()
SIZES = st.integers(2, 9)
LAYOUTS = {
    "contiguous": lambda b, t: torch.empty(b, t, 4, 6),
    "transposed": lambda b, t: torch.empty(b, 4, t, 6).transpose(1, 2),
    "cut from a merged projection": lambda b, t: torch.empty(b, t, 12, 6)[:, :, 4:8],
    "cut from a buffer": lambda b, t: torch.empty(16, 16, 4, 6)[:b, :t],
    "expanded": lambda b, t: torch.empty(1, t, 4, 6).expand(b, -1, -1, -1),
    "channels last": lambda b, t: torch.empty(b, t, 4, 6).contiguous(memory_format=torch.channels_last),
}


def call(*args, **kwargs):
    return Call(args, kwargs)


def guard(*calls):
    check = argument_check(json.loads(json.dumps(describe_guards([MODULE], calls), allow_nan=False)))
    return lambda *args, **kwargs: check(args, kwargs)


def test_one_call_fixes_every_size():
    refusal = guard(call(torch.empty(2, 3)))
    assert refusal(torch.empty(2, 3)) is None
    assert refusal(torch.empty(2, 4)) == "the shape of x is not [2, 3]"
    assert refusal(torch.empty(2, 3, 1))


def test_sizes_that_were_always_equal_stay_tied():
    refusal = guard(*(call(torch.empty(t, 4), mask=torch.empty(t, t)) for t in (3, 5)))
    assert refusal(torch.empty(9, 4), mask=torch.empty(9, 9)) is None
    assert "mask" in refusal(torch.empty(9, 4), mask=torch.empty(9, 8))
    assert "mask" in refusal(torch.empty(9, 4), mask=torch.empty(1, 1))


def test_a_free_size_is_one_only_if_one_was_verified_and_is_never_zero():
    without, with_one = (guard(*(call(torch.empty(n, 4)) for n in sizes)) for sizes in ((3, 5), (3, 1)))
    assert without(torch.empty(1, 4))
    assert with_one(torch.empty(1, 4)) is None
    assert with_one(torch.empty(0, 4))


@given(st.sampled_from(sorted(LAYOUTS)), st.sampled_from(sorted(LAYOUTS)), SIZES, SIZES)
def test_a_layout_passes_at_any_free_size_and_no_other_layout_does(verified, offered, batch, length):
    refusal = guard(*(call(LAYOUTS[verified](*sizes)) for sizes in ((2, 5), (3, 7))))
    tensor = LAYOUTS[offered](batch, length)
    assert (refusal(tensor) is None) == (tensor.stride() == LAYOUTS[verified](batch, length).stride())


ATOMS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(0, 2),
    st.sampled_from([0.5, 1.0, float("inf"), float("nan"), torch.float16, slice(1, None)]),
    st.text("a'\"\n\\", max_size=3),
    st.builds(Cache),
    st.builds(lambda dtype: torch.empty(2, 3, dtype=dtype), st.sampled_from([torch.float32, torch.bool])),
)
KEYS = st.sampled_from(["a", "b']; raise #\n"])
TREES = st.recursive(ATOMS, lambda inner: st.tuples(inner) | st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner))
CALLS = st.builds(Call, st.tuples(TREES), st.dictionaries(KEYS, TREES, max_size=1))


@given(CALLS, CALLS)
def test_a_guard_passes_exactly_the_calls_of_its_kind(verified, offered):
    refusal = guard(verified)
    assert verified.into(refusal) is None
    assert (offered.into(refusal) is None) == (call_kind(MODULE, offered) == call_kind(MODULE, verified))


@pytest.mark.parametrize("other", [True, 1.0, 2, None, torch.tensor(1)])
def test_a_number_is_guarded_by_its_type_and_value(other):
    assert guard(call(1))(other) == "x is not 1"


def test_a_tensor_that_was_passed_twice_must_be_again():
    x, y = torch.empty(3), torch.empty(3)
    refusal = guard(call(x, key=x))
    assert refusal(y, key=y) is None
    assert refusal(x, key=y) == "key is not the same tensor as x"


def test_subclasses_sparse_tensors_and_other_devices_are_refused():
    class Special(torch.Tensor):
        pass

    x = torch.ones(2, 2)
    assert all(map(guard(call(x)), (x.as_subclass(Special), x.to_sparse(), x.to_sparse_csr(), x.to("meta"))))


def test_ints_that_differ_between_instances_are_indices():
    assert describe_guards(list(models.stack().blocks), [call(torch.empty(2, 16))])["indices"] == ["index"]
