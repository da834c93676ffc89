"""Elementwise arithmetic."""

from onnx_aa.context import Context
from onnx_aa.kernels._kernel import kernel
from onnx_aa.value_types import Array


@kernel("Add", since=7, halves=True)
def add(ctx: Context, a: Array, b: Array) -> Array:
    return a + b


@kernel("Mul", since=7, halves=True)
def mul(ctx: Context, a: Array, b: Array) -> Array:
    return a * b
