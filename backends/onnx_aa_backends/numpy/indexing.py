"""Indexing with NumPy's own reads and writes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.indexing import pad, scatter, take
from onnx_aa_backends._overrides import override

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@override(take)
def numpy_take(ctx: Context, x: Array, indices: Array, *, axis: int) -> Array:
    # `take` would copy the whole of a strided array first, and give a scalar for a 0-d result.
    if indices.ndim and x.flags.c_contiguous:
        return x.take(indices, axis)
    return x[(*(slice(None),) * (axis % x.ndim), indices, ...)]


@override(pad)
def numpy_pad(
    ctx: Context,
    x: Array,
    pads: Sequence[tuple[int, int]],
    *,
    mode: str = "constant",
    value: Array | float = 0,
) -> Array:
    if mode != "constant" or any(min(pair) < 0 for pair in pads):
        return NotImplemented
    if not any(map(any, pads)):
        return x
    axes = list(zip(x.shape, pads, strict=True))
    y = np.empty([before + size + after for size, (before, after) in axes], x.dtype)
    y[...] = value
    y[tuple([slice(before, before + size) for size, (before, _) in axes])] = x
    return y


@override(scatter)
def numpy_scatter(
    ctx: Context, x: Array, indices: Array, updates: Array, *, reduction: str = "none"
) -> Array:
    y = x.copy()
    if reduction == "none":
        # NumPy writes in the order of memory, so a reversed view would let the first update win.
        y[np.ascontiguousarray(indices)] = updates
    else:
        _REDUCTIONS[reduction].at(y, indices, updates)
    return y
