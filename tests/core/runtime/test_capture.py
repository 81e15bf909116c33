"""What surrounds a real capture. Without a GPU, mocks show the calls that torch gets."""

import contextlib
import functools
import gc
import itertools
from unittest import mock

import pytest
import torch

from kernelgrove.core.runtime import _capture
from kernelgrove.core.runtime._capture import Capture


@pytest.fixture
def mocked():
    with mock.patch.object(_capture, "torch") as library:
        library.cuda.CUDAGraph.side_effect = mock.MagicMock
        library.cuda.Stream.side_effect = itertools.cycle([mock.Mock() for _ in range(3)])
        yield library


def test_nothing_is_collected_during_a_capture_and_the_warm_up_is_not_on_its_stream(mocked):
    def look():
        seen.append((gc.isenabled(), mocked.cuda.stream.called))

    seen = []
    Capture("cuda").record(look, look)
    assert seen == [(True, False), (False, True)]
    assert gc.isenabled()


def test_a_failed_capture_is_followed_by_an_eager_call(mocked):
    with pytest.raises(ZeroDivisionError):
        Capture("cuda").record(warm_up := mock.Mock(), lambda: 1 / 0)
    assert warm_up.call_count == 2


def test_living_graphs_have_different_streams(mocked):
    captures = [Capture("cuda")]
    captures[0].record(list, list)
    mocked.cuda.Stream(), mocked.cuda.Stream()
    Capture("cuda").record(list, list)
    first, second = (call.args[0] for call in mocked.cuda.stream.call_args_list)
    assert first is not second


@pytest.mark.parametrize("torch_cleans_up", [False, True])
def test_a_failed_capture_gives_its_pool_back_once(mocked, torch_cleans_up):
    mocked._C._cuda_endAllocateToPool.side_effect = RuntimeError("not recording") if torch_cleans_up else None
    with pytest.raises(ZeroDivisionError):
        Capture("cuda").record(list, lambda: 1 / 0)
    assert mocked._C._cuda_releasePool.call_count == (not torch_cleans_up)
    assert gc.isenabled()


@pytest.mark.gpu
def test_after_a_failed_capture_memory_is_freed_and_numbers_are_drawn():
    x, stream = torch.ones(4, device="cuda"), torch.cuda.current_stream()
    with contextlib.suppress(RuntimeError):
        Capture(x.device).record(list, lambda: (x + 1).sum().item())
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.rand(1 << 26, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before
    assert torch.cuda.current_stream() == stream


@pytest.mark.gpu
def test_a_failed_capture_leaves_no_tensor_without_values_in_a_small_cache():
    table = functools.lru_cache(1)(lambda value: torch.full((4,), value, device="cuda"))

    def step():
        return table(3.0).sum().item() + table(5.0).sum().item()

    with pytest.raises(RuntimeError):
        Capture(torch.device("cuda", 0)).record(step, step)
    assert step() == 32


@pytest.mark.gpu
def test_a_graph_outlives_the_clearing_of_cublas_workspaces():
    """The compiler's own graphs clear them. A product this deep is split, which takes the workspace."""
    x = torch.randn(64, 1 << 16, device="cuda", dtype=torch.bfloat16)
    capture = Capture(x.device)
    found = capture.record(lambda: x @ x.T, lambda: x @ x.T)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    found.zero_()
    capture.replay()
    torch.testing.assert_close(found, x @ x.T)
