"""One CUDA graph, and the streams around it."""

import contextlib
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

_POOLED_STREAMS = 32

_owners: weakref.WeakValueDictionary[torch.cuda.Stream, torch.cuda.CUDAGraph] = weakref.WeakValueDictionary()


class Capture:
    DEVICE = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graph = torch.cuda.CUDAGraph()
        self._stream = torch.cuda.current_stream(device)

    def record(self, warm_up: Callable[[], Any], step: Callable[[], Any]) -> Any:
        """Gives the result of `step`, whose tensors each replay fills anew."""
        with torch.cuda.device(self._device), torch.random.fork_rng([self._device]):
            # On the capture's stream, it would put cuBLAS's workspace outside the graph, where torch may free it.
            warm_up()
            # A tensor that the step puts in a small cache of its own holds no values until the first replay.
            try:
                with capturing(self._graph):
                    result = step()
            except Exception:
                warm_up()  # It pushes such a tensor out again, as it has pushed out the one before.
                raise
            self._graph.replay()
        return result

    def take_turn(self) -> None:
        """The graph's buffers are shared, so a caller on another stream waits for the one before."""
        stream = torch.cuda.current_stream(self._device)
        if stream != self._stream:
            stream.wait_stream(self._stream)
            self._stream = stream

    def replay(self) -> None:
        self._graph.replay()


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Like `torch.cuda.graph`, but a failure leaves the stream, the allocator and the generator as they were."""
    side, pool, collects = _stream_for(graph), torch.cuda.graph_pool_handle(), gc.isenabled()
    gc.disable()  # To collect another graph, such as that of a deleted model, would end the capture.
    try:
        with torch.cuda.stream(side), torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
            yield
    except BaseException:
        graph.reset()
        # Torch 2.11 goes on recording to the pool, and meanwhile frees no cached memory. Later versions raise here.
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(side.device_index, pool)
            torch._C._cuda_releasePool(side.device_index, pool)
        _release_generator(side)
        raise
    finally:
        if collects:
            gc.enable()
        torch.cuda.current_stream().wait_stream(side)


def _stream_for(graph: torch.cuda.CUDAGraph) -> torch.cuda.Stream:
    """Graphs of one stream share cuBLAS's workspace, which goes with the first of them. Torch reuses its streams."""
    for _ in range(_POOLED_STREAMS):
        if _owners.setdefault(stream := torch.cuda.Stream(), graph) is graph:
            break
    return stream


def _release_generator(stream: torch.cuda.Stream) -> None:
    """A failed capture leaves the random generator in capture mode, where eager calls raise, until another one ends."""
    empty = torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local")
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(RuntimeError), empty:
        pass
