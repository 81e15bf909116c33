import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import OutOfResources

from kernelgrove.profiling.simulator import MemoryFault, compile_for_gpus, interpreting


@triton.jit
def scaled_sums(x, out, n, BLOCK: tl.constexpr):
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(x + tl.program_id(0) * n + at, at < n, 0.0)
        total += values * values + values
    tl.store(out + tl.program_id(0), total.sum())


@triton.jit
def fill(out, STEP: tl.constexpr, BLOCK: tl.constexpr, SAME: tl.constexpr):
    tl.store(out + tl.program_id(0) * STEP + tl.arange(0, BLOCK), 1.0 if SAME else tl.program_id(0) + 0.0)


@triton.jit
def product(a, b, out, K: tl.constexpr):
    rows, inner = tl.arange(0, 16), tl.arange(0, K)
    left, right = tl.load(a + rows[:, None] * K + inner), tl.load(b + inner[:, None] * 16 + rows)
    tl.store(out + rows[:, None] * 16 + rows, tl.dot(left, right))


def test_bfloat16_is_computed_and_rounded_as_on_a_gpu_and_the_same_launch_compiles():
    x, out = torch.randn(3, 50).bfloat16(), torch.empty(3).bfloat16()
    with interpreting() as launches:
        scaled_sums[(3,)](x, out, 50, 16)
    assert torch.equal(out, (x * x + x).float().sum(1).bfloat16())
    compiled = compile_for_gpus(launches * 2)
    assert [(each.name, each.capability) for each in compiled] == [("scaled_sums", "sm_80"), ("scaled_sums", "sm_90")]
    assert all(each.registers > 0 and each.spilled_bytes == 0 for each in compiled)


@pytest.mark.parametrize(
    ("programs", "step", "fault"),
    [
        ((3,), 8, "writes out of bounds in 8 lanes, first at element 16 of 16"),
        ((2,), 4, "race"),
        ((1, 70000), 8, "grid"),
    ],
)
def test_what_is_undefined_on_a_gpu_is_a_fault(programs, step, fault):
    with interpreting(), pytest.raises(MemoryFault, match=fault):
        fill[programs](torch.zeros(16), step, 8, False)


def test_programs_may_write_the_same_value_to_one_place():
    with interpreting():
        fill[(2,)](out := torch.zeros(12), 4, 8, True)
    assert out.tolist() == [1] * 12


def test_a_kernel_that_needs_too_much_shared_memory_does_not_compile():
    a, b, out = torch.randn(16, 4096).bfloat16(), torch.randn(4096, 16).bfloat16(), torch.empty(16, 16)
    with interpreting() as launches:
        product[(1,)](a, b, out, 4096, num_warps=16)
    torch.testing.assert_close(out, a.float() @ b.float(), rtol=1e-4, atol=1e-3)
    with pytest.raises(OutOfResources, match="sm_80"):
        compile_for_gpus(launches, [80])
