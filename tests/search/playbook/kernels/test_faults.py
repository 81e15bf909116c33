"""Faults that well-known kernel libraries have shipped. The tests of each operator cover views and odd sizes."""

import inspect
from typing import get_args

import pytest
import torch
from kernel_backends import NAMES, Backend, find, sample_calls
from torch.utils._pytree import tree_map_only

from kernelgrove.profiling.simulator import compile_for_gpus, interpreting

EACH = pytest.mark.parametrize("name", NAMES)
ROW_KERNELS = [name for name in NAMES if not name.startswith("group_norm")]


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("name", ROW_KERNELS)
@pytest.mark.parametrize("suffix", ["", "_cpu"])
def test_rows_beyond_two_billion_elements_are_reached(name, suffix):
    x, *rest = sample_calls(3, 16, torch.float16)[name]
    # The stride fits 32 bits and the last row's offset does not. Only three pages of this are ever touched.
    far = torch.empty(2**31 + 64, dtype=torch.float16).as_strided((3, 16), (2**30 + 16, 1)).copy_(x.view(3, 16))
    with interpreting(check_memory=False):
        assert_same(find(name, suffix)(far.view(x.shape), *rest), find(name, suffix)(x, *rest))


@EACH
def test_grids_have_one_dimension_so_that_none_outgrows_its_limit(planned, name):
    find(name)(*sample_calls(2**24, 256, torch.float16, "meta")[name])
    assert planned and all(len(grid) == 1 and grid[0] < 2**31 for _, grid in planned)


@EACH
def test_autocast_changes_nothing(launch, name):
    arguments = sample_calls(3, 16)[name]
    with torch.autocast("cuda" if launch.name == "gpu" else "cpu", torch.bfloat16):
        result = launch(name, *arguments)
    assert_same(result, launch(name, *arguments))


@EACH
@pytest.mark.parametrize("backend", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_knobs_do_not_change_the_result(name, backend):
    arguments = sample_calls(5, 72)[name]
    expected = Backend("cpp")(name, *arguments)
    for knob, parameter in inspect.signature(find(name)).parameters.items():
        for choice in get_args(parameter.annotation)[1::2] if parameter.kind is parameter.KEYWORD_ONLY else ():
            torch.testing.assert_close(Backend(backend)(name, *arguments, **{knob: choice}), expected)


@EACH
def test_kernels_compile_for_ampere_and_hopper_without_spills(planned, name):
    find(name)(*sample_calls(4096, 128 if "rope" in name else 8192, torch.bfloat16, "meta")[name])
    compiled = compile_for_gpus(launch for launch, _ in planned)
    assert {kernel.capability for kernel in compiled} == {"sm_80", "sm_90"}
    assert not [kernel for kernel in compiled if kernel.spilled_bytes]


def test_the_other_branches_compile_without_spills(planned):
    long, heads, table = (torch.empty(shape, device="meta") for shape in ((2, 50257), (2, 9, 12, 80), (12, 10)))
    find("softmax.softmax")(long)
    find("layer_norm.add_layer_norm")(long, long, None, None, 1e-5)
    find("rms_norm.rms_norm")(long[:1, :1], None, 1e-5)
    find("rope.rms_norm_rope")(heads.half(), heads[0, 0, 0], 1e-6, 1.0, table, table, False, True)
    find("group_norm.group_norm")(heads.half().movedim(3, 1), 8, None, None, 1e-5, "gelu_tanh")
    assert not [kernel for kernel in compile_for_gpus((launch for launch, _ in planned), [90]) if kernel.spilled_bytes]


@pytest.mark.gpu
@EACH
def test_more_than_two_billion_elements_are_all_computed(name):
    if torch.cuda.mem_get_info()[0] < 60 << 30:
        pytest.skip("needs 60 GB on the card")
    arguments = sample_calls(2**21 + 8, 1024, torch.float16, "cuda")[name]
    result = find(name)(*arguments)
    if name in ROW_KERNELS:
        result, arguments = tree_map_only(
            torch.Tensor, lambda t: t[..., -8:, :] if t.dim() > 1 else t, (result, arguments)
        )
        torch.testing.assert_close(result, find(name)(*arguments))
    else:
        x, _, weight, bias, eps, activation = arguments
        second_group = find(name)(x[:, 512:], 1, weight[512:], bias[512:], eps, activation)
        torch.testing.assert_close(result[:, -2:], second_group[:, -2:], rtol=2e-3, atol=2e-3)


@pytest.mark.gpu
@EACH
def test_a_tensor_on_the_second_gpu_is_computed_there(name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    arguments = sample_calls(19, 72, device="cuda:1")[name]
    assert_same(find(name)(*arguments), find(name)(*tree_map_only(torch.Tensor, lambda t: t.to("cuda:0"), arguments)))


@pytest.mark.gpu
@EACH
def test_a_graph_captured_on_another_stream_replays_with_new_values(name):
    arguments = sample_calls(19, 72, device="cuda")[name]
    find(name)(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = find(name)(*arguments)
    arguments[0].normal_()
    graph.replay()
    assert_same(result, find(name)(*arguments))
