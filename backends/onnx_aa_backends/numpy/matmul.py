"""Products in the forms that BLAS is fastest at."""

from __future__ import annotations

from math import prod

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.fused import fused_linear
from onnx_aa.primitives.matmul import can_multiply, linear, matmul
from onnx_aa_backends._overrides import override
from onnx_aa_backends.numpy.constants import in_other_order

_PAGE = 4096
_BEYOND_CACHES = 2**22
"""In bytes, as is the page."""


@override(matmul)
def numpy_matmul(ctx: Context, a: Array, b: Array, *, bound: int | None = None) -> Array:
    if a.dtype.char not in "fd" or not can_multiply(a, b):
        return NotImplemented
    if a.ndim < 3 or b.ndim != 2:
        return np.matmul(a, b)
    *batch, depth = a.shape  # NumPy would make one call for each item.
    return (a.reshape(prod(batch), depth) @ b).reshape(*batch, b.shape[1])


@override(linear)
def numpy_linear(ctx: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    if x.dtype.char not in "fd":
        return NotImplemented
    y = ctx.primitives.matmul(x, weight)
    if bias is not None:
        y += bias  # The product is a new array.
    return y


@override(fused_linear)
def numpy_fused_linear(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None = None,
    *,
    activation: str | None,
) -> Array:
    if x.dtype.char not in "fd":
        return NotImplemented
    if x.size == len(weight) and _streams_badly(weight):
        weight = in_other_order(weight)
    y = ctx.primitives.linear(x, weight, bias)
    if residual is not None:
        y += residual
    return ctx.primitives.activate(y, activation)


def _streams_badly(weight: Array) -> bool:
    """One row times a weight waits for memory, which is half as fast in runs under a page long."""
    run = max(weight.strides)
    return bool(
        run < _PAGE <= weight.itemsize * max(weight.shape) // 2 and weight.nbytes > _BEYOND_CACHES
    )
