"""A batch of rows against one weight is one BLAS call. NumPy would make one for each item."""

from __future__ import annotations

from math import prod

import numpy as np

from onnx_aa.context import Context
from onnx_aa.primitives.matmul import can_multiply, linear, matmul
from onnx_aa.value_types import Array
from onnx_aa_backends._overrides import override


@override(matmul)
def numpy_matmul(ctx: Context, a: Array, b: Array, *, bound: int | None = None) -> Array:
    if a.dtype.char not in "fd" or not can_multiply(a, b):
        return NotImplemented
    if a.ndim < 3 or b.ndim != 2:
        return np.matmul(a, b)
    *batch, depth = a.shape
    return (a.reshape(prod(batch), depth) @ b).reshape(*batch, b.shape[1])


@override(linear)
def numpy_linear(ctx: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    if bias is None or x.dtype.char not in "fd":
        return NotImplemented
    y = ctx.primitives.matmul(x, weight)
    y += bias  # The product is a new array.
    return y
