"""Indexing, selection and views of bits, with NumPy's own reads and writes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.bits import bitcast
from onnx_aa.primitives.indexing import pad, scatter, take, top_k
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


@override(bitcast)
def numpy_bitcast(ctx: Context, x: Array, *, to: DataType) -> Array:
    return np.asarray(x).view(ctx.dtype(to))


@override(top_k)
def numpy_top_k(ctx: Context, x: Array, k: int, *, largest: bool) -> Array:
    size = x.shape[-1]
    if not 0 < 2 * k <= size:
        return NotImplemented
    position = size - k if largest else k - 1
    limit = np.partition(x, position)[..., position, None]
    # Written so that NaN counts as the largest.
    is_chosen = ~(x < limit) if largest else x <= limit
    if (np.count_nonzero(is_chosen, axis=-1) != k).any():  # A tie reaches past the k-th element.
        return NotImplemented
    chosen = (np.flatnonzero(is_chosen) % size).reshape(*x.shape[:-1], k)
    order = top_k(ctx, np.take_along_axis(x, chosen, -1), k, largest=largest)
    return np.take_along_axis(chosen, order, -1)
