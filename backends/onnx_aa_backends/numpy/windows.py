"""Convolutions and pools on strided views, which need no tables of positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, Unpack

import numpy as np
from numpy.lib.stride_tricks import as_strided

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.indexing import slice_axis
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.windows import (
    Placement,
    Windows,
    add_bias,
    conv,
    conv_transpose,
    fold,
    lowest,
    max_pool,
    sum_pool,
)
from onnx_aa.tuned.windows import suits_taps
from onnx_aa_backends._overrides import override

_BLOCK_SIZE = 2**18
"""How many elements are copied for one product: few enough to stay in the processor's cache."""
_LEAST_WINDOWS = 1024
"""Products with fewer columns spend too long on packing the weight."""
_MOST_COPIED = 2**23
"""A long kernel gets fewer columns than that, so that they fit in so many elements."""
_MOST_TAPS = 256
"""Beyond this, a call for each tap is slower than a table, unless it has as many elements."""
_FEW_COLUMNS, _MOST_OVERLAP = 2**21, 16
"""A transposed convolution spreads this many elements at once, or so many times its result."""


@override(conv)
def numpy_conv(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    group: int,
    bound: int | None = None,
    **placement: Unpack[Placement],
) -> Array:
    windows = Windows(w.shape[2:], **placement)
    is_padded = any(map(any, windows.pads))
    if not x.size or not w.size or (is_padded and windows.is_mostly_padding(x.shape)):
        return NotImplemented
    is_integer = x.dtype.kind in "iu"
    dtype = x.dtype if is_integer else np.float64 if x.dtype == np.float64 else np.float32
    view = _window_view(_pad(ctx, x.astype(dtype, copy=False), windows.pads, 0), windows)
    batch, maps, depth = len(x), len(w), prod(w.shape[1:])
    filters = w.astype(dtype, copy=False).reshape(group, -1, depth)
    counts = view.shape[x.ndim :]
    if view.size <= _BLOCK_SIZE and not is_integer:
        y = filters @ np.ascontiguousarray(view).reshape(batch, group, depth, prod(counts))
    else:
        y = _multiply_in_blocks(ctx, filters, view, windows, bound)
    if bias is not None:
        y += bias.astype(dtype, copy=False).reshape(group, -1, 1)
    return y.reshape(batch, maps, *counts).astype(x.dtype, copy=False)


def _multiply_in_blocks(
    ctx: Context, filters: Array, view: Array, windows: Windows, bound: int | None
) -> Array:
    """[batch, group, maps, windows], from filters [group, maps, depth] and a view of windows."""
    (group, maps, depth), rank = filters.shape, len(windows.kernel)
    batch, counts = len(view), view.shape[2 + rank :]
    y = np.empty((batch, group, maps, prod(counts)), filters.dtype)
    least = min(_LEAST_WINDOWS, _MOST_COPIED // (group * depth)) if maps > 1 else 1
    run = max(_BLOCK_SIZE // (group * depth), least, prod(counts) * windows.is_pointwise, 1)
    for images, spans, start in _blocks(batch, counts, run):
        block = view[(images, *[slice(None)] * (rank + 1), *spans)]
        columns = np.ascontiguousarray(block).reshape(len(block), group, depth, -1)
        out = y[images, ..., start : start + columns.shape[-1]]
        if filters.dtype.kind in "iu":
            out[...] = ctx.primitives.matmul(filters, columns, bound=bound)
        else:
            np.matmul(filters, columns, out=out)
    return y


def _blocks(batch: int, counts: Sequence[int], run: int) -> Iterator[tuple[slice, list[Any], int]]:
    """About `run` windows at a time: whole images, rows of one image, or a part of one row.

    Each block is its images, its index into the windows, and the flat number of the first.
    """
    axis = 0
    while prod(counts[axis + 1 :]) > 4 * run:
        axis += 1
    rows, row_size = counts[axis], prod(counts[axis + 1 :])
    row_run = -(-rows // max(rows // -(-run // row_size), 1))
    image_run = max(run // prod(counts), 1)
    for first in range(0, batch, image_run):
        for number, outer in enumerate(product(*map(range, counts[:axis]))):
            for row in range(0, rows, row_run):
                spans = [*outer, slice(row, row + row_run)]
                yield slice(first, first + image_run), spans, (number * rows + row) * row_size


@override(conv_transpose)
def numpy_conv_transpose(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    group: int,
    **placement: Unpack[Placement],
) -> Array:
    """Each element's window is a product, and `fold` adds them up. No zeros are multiplied."""
    y = _spread(ctx, upcast(ctx, x), upcast(ctx, w), Windows(w.shape[2:], **placement), group)
    return add_bias(ctx, y, bias).astype(x.dtype, copy=False)


def _spread(ctx: Context, x: Array, w: Array, windows: Windows, group: int) -> Array:
    batch, channels, *counts = x.shape
    maps, sizes = group * w.shape[1], windows.covered(counts)
    shape = (batch, maps, *windows.kernel, *counts)
    room = max(_FEW_COLUMNS, _MOST_OVERLAP * batch * maps * prod(sizes))
    if prod(shape) > room and max(windows.kernel) > 1:
        first, second = (_spread(ctx, x, *half, group) for half in _split_kernel(w, windows))
        return first + second
    ctx.reserve(shape, x.dtype)
    filters = w.reshape(group, channels // group, prod(w.shape[1:]))
    rows = x.reshape(batch, group, channels // group, prod(counts))
    columns = ctx.primitives.matmul(filters.mT, rows).reshape(shape)
    return ctx.primitives.fold(columns, windows=windows, sizes=sizes)


def _split_kernel(w: Array, windows: Windows) -> Iterator[tuple[Array, Windows]]:
    """Each half of the kernel's longest axis, with a margin where the other half's taps were."""
    taps = max(windows.kernel)
    axis, pads = list(windows.kernel).index(taps), list(windows.pads)
    (before, after), dilation = pads[axis], windows.dilations[axis]
    for start, stop in ((0, taps // 2), (taps // 2, taps)):
        half = slice_axis(w, axis + 2, start, stop)
        pads[axis] = (before - start * dilation, after - (taps - stop) * dilation)
        yield half, windows._replace(kernel=half.shape[2:], pads=tuple(pads))


@override(fold)
def numpy_fold(ctx: Context, columns: Array, *, windows: Windows, sizes: Sequence[int]) -> Array:
    taps, shape = prod(windows.kernel), (*columns.shape[:2], *sizes)
    if not columns.size or columns.dtype == object or windows.is_mostly_padding(shape):
        return NotImplemented
    if taps > _MOST_TAPS > columns.size // taps:
        return NotImplemented
    cuts = [(max(before, 0), max(after, 0)) for before, after in windows.pads]
    shape = (*shape[:2], *windows._replace(pads=cuts).padded(sizes))
    ctx.reserve(shape, columns.dtype)
    y: Array = np.zeros(shape, columns.dtype)
    covered = y[..., *(slice(max(-before, 0), None) for before, _ in windows.pads)]
    view = _window_view(covered, windows)[(..., *map(slice, windows.counts(sizes)))]
    for tap in np.ndindex(*windows.kernel):
        view[:, :, *tap] += columns[:, :, *tap]
    return _interior(y, sizes, cuts)


@override(max_pool)
def numpy_max_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    return _pool(ctx, x, windows, np.maximum, lowest(ctx, x))


@override(sum_pool)
def numpy_sum_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    return _pool(ctx, x, windows, np.add, 0)


def _pool(ctx: Context, x: Array, windows: Windows, combine: np.ufunc, fill: float) -> Array:
    """Pool along one axis after another, which takes the sum of the kernel's sizes in calls."""
    if not suits_taps(x, windows, steps=max):
        return NotImplemented
    y, counts = _pad(ctx, x, windows.pads, fill), windows.counts(x.shape[2:])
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
    shape, interior = list(x.shape), [slice(None)] * x.ndim
    for axis, (before, after) in enumerate(pads, 2):
        interior[axis] = slice(before, before + shape[axis])
        shape[axis] += before + after
    ctx.reserve(shape, x.dtype)
    padded = np.full(shape, fill, x.dtype) if fill else np.zeros(shape, x.dtype)
    padded[tuple(interior)] = x
    return padded


def _interior(padded: Array, sizes: Sequence[int], pads: Sequence[tuple[int, int]]) -> Array:
    axes = zip(sizes, pads, strict=True)
    return padded[..., *(slice(before, before + size) for size, (before, _) in axes)]


def _window_view(padded: Array, windows: Windows) -> Array:
    """[batch, channels, *kernel, *counts], for an array that has its padding already."""
    sizes, steps = padded.shape, padded.strides
    counts, between_taps, between_windows = [], [], []
    for size, step, taps, stride, dilation in zip(sizes[2:], steps[2:], *windows[:3], strict=True):
        counts.append(max((size - (taps - 1) * dilation - 1) // stride + 1, 0))
        between_taps.append(step * dilation)
        between_windows.append(step * stride)
    shape, strides = (
        (*sizes[:2], *windows.kernel, *counts),
        (*steps[:2], *between_taps, *between_windows),
    )
    if padded.flags.c_contiguous and 0 not in shape:  # `as_strided` costs as much as a small layer.
        return np.ndarray(shape, padded.dtype, padded, 0, strides)
    return as_strided(padded, shape, strides)
