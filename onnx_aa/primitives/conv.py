"""Convolutions over any number of spatial axes. Halves accumulate in float32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from operator import mul

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.symbols import (
    has_symbols,
)
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.indexing import slice_axis
from onnx_aa.primitives.matmul import widen
from onnx_aa.primitives.windows import Windows, gather_windows, join_blocks

_FEW_COLUMNS, _MOST_OVERLAP = 2**21, 16
"""A transposed convolution spreads this many elements at once, or so many times its result."""


@primitive
def conv(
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
    """Correlate x [batch, channels, *sizes] with w [maps, channels / group, *kernel].

    All three have one dtype, which the result keeps. Integers are exact; `bound` is `matmul`'s.
    """
    xp, (batch, _, *sizes), maps = ctx.xp, x.shape, w.shape[0]
    windows = Windows(w.shape[2:], strides, dilations, pads)
    depth = prod(w.shape[1:])
    filters = xp.reshape(widen(ctx, w), (group, maps // group, depth))

    def multiply(block: Array, length: int) -> Array:
        columns = xp.reshape(block, (batch, group, depth, length))
        return ctx.primitives.matmul(filters, columns, bound=bound)

    if windows.is_pointwise:
        products = [multiply(widen(ctx, x), prod(sizes))]
    else:
        blocks = gather_windows(ctx, widen(ctx, x), windows)
        products = [multiply(block, block.shape[-1]) for block in blocks]
    y = join_blocks(ctx, products, (batch, maps, *windows.counts(sizes)))
    return xp.astype(add_bias(ctx, y, bias), x.dtype, copy=False)


@primitive
def conv_transpose(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    strides: Sequence[int],
    pads: Sequence[tuple[int, int]],
    dilations: Sequence[int],
    group: int,
) -> Array:
    """Spread each element of x over a window, weighted by w [channels, maps / group, *kernel].

    The pads are cut from the result. A negative one is a margin that holds only the bias.
    """
    windows = Windows(w.shape[2:], strides, dilations, pads)
    spread = _spread_by_conv if has_symbols(x.shape) else _spread
    y = spread(ctx, widen(ctx, x), widen(ctx, w), windows, group)
    return ctx.xp.astype(add_bias(ctx, y, bias), x.dtype, copy=False)


def _spread(ctx: Context, x: Array, w: Array, windows: Windows, group: int) -> Array:
    xp, (batch, channels, *counts) = ctx.xp, x.shape
    maps, sizes = group * w.shape[1], windows.covered(counts)
    shape = (batch, maps, *windows.kernel, *counts)
    room = max(_FEW_COLUMNS, _MOST_OVERLAP * batch * maps * prod(sizes))
    if prod(shape) > room and max(windows.kernel) > 1:
        first, second = (_spread(ctx, x, *half, group) for half in _halves(w, windows))
        return first + second
    ctx.reserve(shape, x.dtype)
    filters = xp.reshape(w, (group, channels // group, prod(w.shape[1:])))
    rows = xp.reshape(x, (batch, group, channels // group, prod(counts)))
    columns = xp.reshape(ctx.primitives.matmul(xp.matrix_transpose(filters), rows), shape)
    return ctx.primitives.fold(columns, windows=windows, sizes=sizes)


def _spread_by_conv(ctx: Context, x: Array, w: Array, windows: Windows, group: int) -> Array:
    """With no table: a plain convolution of x, with zeros between its elements."""
    xp, rank, margins = ctx.xp, x.ndim - 2, [(0, 0), (0, 0)]
    shape = (*x.shape[:2], *map(mul, x.shape[2:], windows.strides))
    x, gaps = x[(..., *(slice(None), None) * rank)], margins.copy()
    for stride, span, (before, after) in zip(
        windows.strides, windows.spans, windows.pads, strict=True
    ):
        gaps += [(0, 0), (0, stride - 1)]
        margins.append((span - 1 - before, span - stride - after))
    x = ctx.primitives.pad(xp.reshape(ctx.primitives.pad(x, gaps), shape), margins)
    takes, gives = w.shape[0] // group, w.shape[1]
    w = xp.moveaxis(xp.reshape(w, (group, takes, gives, *windows.kernel)), (1,), (2,))
    w = xp.reshape(w, (group * gives, takes, *windows.kernel))
    plain = windows._replace(strides=(1,) * rank, pads=((0, 0),) * rank)
    w = xp.flip(w, axis=tuple(range(2, x.ndim)))
    return ctx.primitives.conv(x, w, None, group=group, **plain.placement)


def _halves(w: Array, windows: Windows) -> Iterator[tuple[Array, Windows]]:
    """Each half of the kernel's longest axis, with a margin where the other half's taps were."""
    taps = max(windows.kernel)
    axis, pads = list(windows.kernel).index(taps), list(windows.pads)
    (before, after), dilation = pads[axis], windows.dilations[axis]
    for start, stop in ((0, taps // 2), (taps // 2, taps)):
        half = slice_axis(w, axis + 2, start, stop)
        pads[axis] = (before - start * dilation, after - (taps - stop) * dilation)
        yield half, windows._replace(kernel=half.shape[2:], pads=tuple(pads))


def add_bias(ctx: Context, y: Array, bias: Array | None) -> Array:
    """Add a value to each channel of y [batch, channels, *sizes]."""
    if bias is None:
        return y
    return y + ctx.xp.reshape(widen(ctx, bias), (y.shape[1], *[1] * (y.ndim - 2)))
