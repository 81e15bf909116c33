"""Attention over a cache of fixed size, which also rotates and stores the new token."""

from types import SimpleNamespace

import pytest
import torch
from exact_attention import exact
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_backends import Backend, assert_near, find

from kernelgrove.core.runtime._step import Shown, Swap, Token
from kernelgrove.profiling.simulator import compile_for_gpus, interpreting
from kernelgrove.search.playbook.entries.rope import _reference

attention, deferred_rope = find("attention.attention"), find("deferred.deferred_rope")
FIXED = SimpleNamespace(takes_deferred=True)


def step(q, k, v, keys, values, mask, position, window, tables, norms=(None, None), forms=(), **options):
    q, k = (deferred_rope(FIXED, x, *tables, *forms, norm=n, eps=1e-3) for x, n in zip((q, k), norms, strict=True))
    token = Token(torch.tensor([position], device=keys.device), window, k, v)
    return attention(q, Shown(keys, Swap(mask), token), Shown(values, Swap(mask), token), **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@settings(max_examples=14)
@given(
    group=st.sampled_from([1, 3, 33]),
    position=st.integers(0, 79),
    window=st.none() | st.integers(1, 50),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    splits=st.sampled_from([1, 4]),
)
def test_a_step_attends_to_the_rotated_token_and_stores_nothing_else(device, group, position, window, flags, splits):
    interleaved, repeat, is_normed, is_partial = flags
    q, k, v = torch.randn(2, 1, 2 * group + 4, 12, device=device).transpose(1, 2).split([2 * group, 2, 2], 1)
    keys, values = torch.randn(2, 2, 2, 80, 12, device=device)
    tables = torch.randn(2, 2, 1, 1, (8 if is_partial else 12) // (1 + repeat), device=device).unbind()
    norms = torch.randn(2, 12, device=device).unbind() if is_normed else (None, None)
    at = torch.arange(80, device=device)
    mask = (at <= position) & (at > position - (window or 80)) & (torch.rand(2, 1, 1, 80, device=device) < 0.8)

    def rotated(x, norm):
        x = x if norm is None else torch.rms_norm(x, (12,), norm, 1e-3)
        return _reference(False, interleaved, repeat, x, *tables)

    new_keys, new_values = keys.clone(), values.clone()
    new_keys[:, :, position], new_values[:, :, position] = rotated(k, norms[1])[:, :, 0], v[:, :, 0]
    arguments = (q, k, v, keys, values, mask, position, window, tables, norms, (interleaved, repeat))
    with interpreting() if device == "cpu" else torch.device(device):
        result = step(*arguments, splits=splits, key_block=32)
    assert_near(result, exact(rotated(q, norms[0]), new_keys, new_values, mask), slack=10)
    torch.testing.assert_close((keys, values), (new_keys, new_values))


def test_a_step_is_one_launch_or_two_and_compiles_without_spills(planned):
    for size, capacity in ((64, 64), (128, 8192), (256, 1024)):
        with torch.device("meta"):
            q, k, v = torch.empty(1, 48, 1, size, dtype=torch.bfloat16).split([32, 8, 8], 1)
            keys, mask = q.new_empty(1, 8, capacity, size), torch.empty(1, 1, 1, capacity, dtype=torch.bool)
        step(q, k, v, keys, keys, mask, 9, None, [q.new_empty(1, 1, 1, size)] * 2, [q.new_empty(size)] * 2)
    assert [launch.kernel.__name__[:4] for launch, _ in planned] == ["quer", "quer", "join", "quer", "join"]
    assert not [kernel for kernel in compile_for_gpus(launch for launch, _ in planned) if kernel.spilled_bytes]


@pytest.mark.parametrize("run", [Backend("interpreter"), pytest.param(Backend("gpu"), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("length", [1, 3])
def test_a_sink_takes_its_share_once_however_the_keys_are_split(run, length):
    q, k, v, sinks = torch.randn(2, 2, length, 8), torch.randn(2, 1, 70, 8), torch.randn(2, 1, 70, 8), torch.rand(2) + 4
    scores = torch.cat([q @ k.mT, sinks.view(2, 1, 1).expand(2, 2, length, 1)], -1).double()
    result = run("attention.attention", q, k, v, None, False, 1.0, None, sinks, splits=2, key_block=32)
    assert_near(result, scores.softmax(-1)[..., :-1] @ v.double(), slack=5)


def test_torch_compile_traces_a_rotation_that_no_cache_takes():
    x, table = torch.randn(1, 2, 1, 8), torch.randn(1, 8)
    compiled = torch.compile(lambda: deferred_rope(None, x, table, table), backend="eager", fullgraph=True)
    with interpreting():
        assert torch.equal(compiled(), find("rope.rope")(x, table, table))
