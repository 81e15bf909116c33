"""Arithmetic as a GPU does it, where Triton's interpreter differs: bfloat16, and TF32 in `tl.dot`."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_TF32_BITS = np.uint32(0xFFFFE000)


class GpuArithmetic(InterpreterBuilder):
    """The interpreter holds bfloat16 as 16-bit integers, computes on them as such, and truncates where it casts."""

    def get_bf16(self, value: float) -> TensorHandle:
        return _narrowed(self.get_fp32(value))

    def cast_impl(self, source: TensorHandle, kind: Any) -> TensorHandle:
        if kind.scalar == tl.bfloat16:
            return _narrowed(super().cast_impl(_widened(source), tl.float32))
        return super().cast_impl(_widened(source), kind)

    def create_fp_to_fp(self, source: TensorHandle, kind: Any, rounding: Any) -> TensorHandle:
        if "RTZ" in str(rounding) or source.dtype.scalar.is_fp8() or kind.scalar.is_fp8():
            return super().create_fp_to_fp(source, kind, rounding)
        return self.cast_impl(source, kind)

    def binary_op(self, left: TensorHandle, right: TensorHandle, operation: Any) -> TensorHandle:
        return _like(left, super().binary_op(_widened(left), _widened(right), operation))

    def unary_op(self, operand: TensorHandle, operation: Any) -> TensorHandle:
        return _like(operand, super().unary_op(_widened(operand), operation))

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return _like(z, super().create_fma(_widened(x), _widened(y), _widened(z)))

    def create_dot(self, a: TensorHandle, b: TensorHandle, total: TensorHandle, precision: Any, most: int) -> Any:
        if a.dtype.scalar == tl.float32 and precision.name == "TF32":
            a, b = (TensorHandle((x.data.view(np.uint32) & _TF32_BITS).view(np.float32), tl.float32) for x in (a, b))
        return super().create_dot(_widened(a), _widened(b), total, precision, most)


def _widened(handle: TensorHandle) -> TensorHandle:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(handle: TensorHandle) -> TensorHandle:
    """Rounds float32 to the nearest bfloat16, and ties to even."""
    bits = np.ascontiguousarray(handle.data).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(handle.data), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def _like(operand: TensorHandle, result: TensorHandle) -> TensorHandle:
    if operand.dtype.scalar != tl.bfloat16:
        return result
    return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else _narrowed(result)
