"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_aa.context import Context
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_broadcasts, check_shape
from onnx_aa.primitives.matmul import widen
from onnx_aa.value_types import FLOATS, INTEGERS, Array


@kernel("MatMul", halves=True)
def matmul(ctx: Context, a: Array, b: Array) -> Array:
    return ctx.primitives.matmul(a, b)


@kernel("Einsum", since=12, halves=True)
def einsum(ctx: Context, inputs: Sequence[Array], equation: str) -> Array:
    return ctx.primitives.einsum(equation, *inputs)
