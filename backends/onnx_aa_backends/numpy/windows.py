"""Convolutions and pools on strided views, which need no tables of positions."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from onnx_aa.context import Context
from onnx_aa.primitives.conv import conv
from onnx_aa.primitives.pooling import lowest, max_pool, sum_pool
from onnx_aa.primitives.windows import Windows, fold
from onnx_aa.value_types import Array
from onnx_aa_backends._overrides import override

_BLOCK_SIZE = 2**18
"""How many elements are copied for one product: few enough to stay in the processor's cache."""
_LEAST_WINDOWS = 1024
"""Products with fewer columns spend too long on packing the weight."""
_MOST_TAPS = 256
"""Beyond this, a call for each tap is slower than a table."""


@override(conv)
def numpy_conv(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    strides: Sequence[int],
    pads: Sequence[tuple[int, int]],
    dilations: Sequence[int],
    group: int,
    bound: int | None = None,
) -> Array:
    if not x.size or not w.size:
        return NotImplemented
    is_integer = x.dtype.kind in "iu"
    dtype = x.dtype if is_integer else np.float64 if x.dtype == np.float64 else np.float32
    windows = Windows(w.shape[2:], strides, dilations, pads)
    view = _window_view(_pad(ctx, x.astype(dtype, copy=False), pads, 0), windows)
    batch, maps, depth = len(x), len(w), prod(w.shape[1:])
    filters = w.astype(dtype, copy=False).reshape(group, -1, depth)
    rows, *rest = view.shape[x.ndim :]
    y = np.empty((batch, group, maps // group, rows * prod(rest)), dtype)

    # A block is a run of rows of one image, or a run of whole images.
    least = _LEAST_WINDOWS if maps > group else 1
    run = -(-max(_BLOCK_SIZE // (group * depth), least) // prod(rest))
    row_run = rows if windows.is_pointwise else -(-rows // max(rows // run, 1))
    image_run = max(run // rows, 1)
    for first in range(0, batch, image_run):
        images = slice(first, first + image_run)
        for row in range(0, rows, row_run):
            block = view[(images, *[slice(None)] * (x.ndim - 1), slice(row, row + row_run))]
            columns = np.ascontiguousarray(block).reshape(len(block), group, depth, -1)
            out = y[images, ..., row * prod(rest) : (row + row_run) * prod(rest)]
            if is_integer:
                out[...] = ctx.primitives.matmul(filters, columns, bound=bound)
            else:
                np.matmul(filters, columns, out=out)
    if bias is not None:
        y += bias.astype(dtype, copy=False).reshape(group, -1, 1)
    return y.reshape(batch, maps, rows, *rest).astype(x.dtype, copy=False)


@override(fold)
def numpy_fold(ctx: Context, columns: Array, *, windows: Windows, sizes: Sequence[int]) -> Array:
    if not columns.size or columns.dtype == object or prod(windows.kernel) > _MOST_TAPS:
        return NotImplemented
    if any(before < 0 for before, _ in windows.pads):
        return NotImplemented
    axes = zip(sizes, windows.pads, strict=True)
    shape = (*columns.shape[:2], *(before + size + max(after, 0) for size, (before, after) in axes))
    ctx.reserve(shape, columns.dtype)
    y = np.zeros(shape, columns.dtype)
    view = _window_view(y, windows)[(..., *map(slice, windows.counts(sizes)))]
    for tap in np.ndindex(*windows.kernel):
        view[:, :, *tap] += columns[:, :, *tap]
    return _interior(y, sizes, windows.pads)


@override(max_pool)
def numpy_max_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    return _pool(ctx, x, windows, np.maximum, lowest(ctx, x))


@override(sum_pool)
def numpy_sum_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    return _pool(ctx, x, windows, np.add, 0)


def _pool(ctx: Context, x: Array, windows: Windows, combine: np.ufunc, fill: float) -> Array:
    """Pool along one axis after another, which takes the sum of the kernel's sizes in calls."""
    counts = windows.counts(x.shape[2:])
    if not x.size or 0 in counts or sum(windows.kernel) > _MOST_TAPS:
        return NotImplemented
    y = _pad(ctx, x, windows.pads, fill)
    for axis, (taps, stride, dilation, _, count) in enumerate(zip(*windows, counts, strict=True)):
        starts = range(0, taps * dilation, dilation)
        spans = [slice(start, start + (count - 1) * stride + 1, stride) for start in starts]
        first, *others = (y[(*[slice(None)] * (axis + 2), span)] for span in spans)
        y = combine(first, others.pop(0)) if others else first
        for other in others:
            combine(y, other, out=y)
    return y


def _pad(ctx: Context, x: Array, pads: Sequence[tuple[int, int]], fill: float) -> Array:
    # `np.pad` costs more than a small convolution.
    if not any(map(any, pads)):
        return x
    axes = zip(x.shape[2:], pads, strict=True)
    shape = (*x.shape[:2], *(before + size + after for size, (before, after) in axes))
    ctx.reserve(shape, x.dtype)
    padded = np.full(shape, fill, x.dtype)
    _interior(padded, x.shape[2:], pads)[...] = x
    return padded


def _interior(padded: Array, sizes: Sequence[int], pads: Sequence[tuple[int, int]]) -> Array:
    axes = zip(sizes, pads, strict=True)
    return padded[..., *(slice(before, before + size) for size, (before, _) in axes)]


def _window_view(padded: Array, windows: Windows) -> Array:
    """[batch, channels, *kernel, *counts], for an array that has its padding already."""
    counts = windows._replace(pads=[(0, 0)] * len(windows.pads)).counts(padded.shape[2:])
    factors = (*windows.dilations, *windows.strides)
    steps = [step * factor for step, factor in zip(padded.strides[2:] * 2, factors, strict=True)]
    shape = (*padded.shape[:2], *windows.kernel, *counts)
    return as_strided(padded, shape, (*padded.strides[:2], *steps))
