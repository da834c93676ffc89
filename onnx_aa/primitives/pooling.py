"""Reductions over sliding windows."""

from __future__ import annotations

from collections.abc import Iterator
from math import inf

import numpy as np

from onnx_aa.context import Context, primitive
from onnx_aa.primitives.windows import OUTSIDE, Windows, gather_blocks, join_blocks, sum_gathered
from onnx_aa.value_types import INTEGERS, Array, HostArray


@primitive
def sum_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    """The sum of each window of x, which is float32 or float64."""
    return sum_gathered(ctx, x, windows.tables(x.shape[2:]))


@primitive
def max_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    """The maximum of each window: NaN if it holds one, `lowest` if it holds only padding.

    At a tie, the whole gradient goes to the first of the maxima.
    """
    blocks = [maxima for maxima, _, _ in find_maxima(ctx, x, windows)]
    return join_blocks(ctx, blocks, (*x.shape[:2], *windows.counts(x.shape[2:])))


def find_maxima(
    ctx: Context, x: Array, windows: Windows
) -> Iterator[tuple[Array, Array, HostArray]]:
    """For each block of windows: the maxima, the taps that hold them, and the block's table."""
    tables = [_avoid_padding(table) for table in windows.tables(x.shape[2:])]
    for block, table in gather_blocks(ctx, x, tables, fill=lowest(ctx, x)):
        taps = ctx.xp.argmax(block, axis=2, keepdims=True)
        yield ctx.xp.take_along_axis(block, taps, axis=2), taps, table


def lowest(ctx: Context, x: Array) -> float:
    """The value of x's type that no other is below."""
    type_ = ctx.type_of(x)
    return int(type_.min) if type_ in INTEGERS else -inf


def _avoid_padding(table: HostArray) -> HostArray:
    """Read a window's first real element in place of padding, which then cannot win a tie."""
    is_real = table != OUTSIDE
    first = np.take_along_axis(table, is_real.argmax(axis=0, keepdims=True), axis=0)
    return np.where(is_real, table, first)
