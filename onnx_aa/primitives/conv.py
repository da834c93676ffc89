"""Convolutions over any number of spatial axes. Halves accumulate in float32."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from onnx_aa.context import Context, primitive
from onnx_aa.primitives.matmul import widen
from onnx_aa.primitives.windows import Windows, gather_blocks, join_blocks
from onnx_aa.value_types import Array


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
        blocks = gather_blocks(ctx, widen(ctx, x), windows.tables(sizes))
        products = [multiply(block, block.shape[-1]) for block, _ in blocks]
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
    xp, (batch, channels, *counts) = ctx.xp, x.shape
    windows = Windows(w.shape[2:], strides, dilations, pads)
    shape = (batch, group * w.shape[1], *windows.kernel, *counts)
    ctx.reserve(shape, x.dtype)
    filters = xp.reshape(widen(ctx, w), (group, channels // group, prod(w.shape[1:])))
    rows = xp.reshape(widen(ctx, x), (batch, group, channels // group, prod(counts)))
    columns = xp.reshape(ctx.primitives.matmul(xp.matrix_transpose(filters), rows), shape)
    y = ctx.primitives.fold(columns, windows=windows, sizes=windows.covered(counts))
    return xp.astype(add_bias(ctx, y, bias), x.dtype, copy=False)


def add_bias(ctx: Context, y: Array, bias: Array | None) -> Array:
    """Add a value to each channel of y [batch, channels, *sizes]."""
    if bias is None:
        return y
    return y + ctx.xp.reshape(widen(ctx, bias), (y.shape[1], *[1] * (y.ndim - 2)))
