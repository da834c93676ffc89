"""Sliding windows, as tables of positions. Convolution and pooling are built on these.

One gather serves any kernel size and any number of axes, where slicing takes a call for each tap.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_aa.context import Context, primitive
from onnx_aa.value_types import Array, HostArray

OUTSIDE = -1
"""In a table, a position in the padding."""
_BLOCK_SIZE = 2**23
"""How many elements are gathered at a time."""


class Windows(NamedTuple):
    """Where the windows lie along each spatial axis of a tensor [batch, channels, *sizes]."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]

    @property
    def spans(self) -> tuple[int, ...]:
        """The length of a window, from its first tap to its last."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def is_pointwise(self) -> bool:
        """Whether each element is a window of its own."""
        return prod(self.kernel) == prod(self.strides) == 1 and not any(map(any, self.pads))

    @property
    def placement(self) -> dict[str, Any]:
        """The keywords of the convolution primitives, which take the kernel from the weight."""
        return {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}

    def counts(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """How many windows fit along each axis."""
        axes = zip(sizes, self.pads, self.spans, self.strides, strict=True)
        return tuple(
            max((size + sum(pads) - span) // stride + 1, 0) for size, pads, span, stride in axes
        )

    def covered(self, counts: Sequence[int]) -> tuple[int, ...]:
        """The sizes that so many windows cover, less the padding."""
        axes = zip(counts, self.pads, self.spans, self.strides, strict=True)
        return tuple((count - 1) * stride + span - sum(pads) for count, pads, span, stride in axes)

    def positions(self, sizes: Sequence[int]) -> list[HostArray]:
        """For each axis, the position [tap, window]. In the padding it is out of range."""
        return [
            np.add.outer(np.arange(taps) * dilation, np.arange(count) * stride - before)
            for taps, stride, dilation, (before, _), count in zip(
                *self, self.counts(sizes), strict=True
            )
        ]

    def tables(self, sizes: Sequence[int]) -> list[HostArray]:
        """For each axis, what [tap, window] adds to a flat position, or OUTSIDE."""
        return [
            np.where((at >= 0) & (at < sizes[axis]), at * prod(sizes[axis + 1 :]), OUTSIDE)
            for axis, at in enumerate(self.positions(sizes))
        ]


def gather_blocks(
    ctx: Context, x: Array, tables: Sequence[HostArray], fill: float | str = 0
) -> Iterator[tuple[Array, HostArray]]:
    """Gather [batch, channels, taps, windows] from x, for a run of windows at a time.

    Each block comes with the flat positions [taps, windows] that it was read from. There, the
    padding is the position past the last.
    """
    xp, (batch, channels, *sizes) = ctx.xp, x.shape
    size = prod(sizes)
    flat = xp.reshape(x, (batch, channels, size))
    if any((table == OUTSIDE).any() for table in tables):
        filler = xp.full((batch, channels, 1), fill, dtype=x.dtype, device=ctx.device)
        flat = xp.concat([flat, filler], axis=2)
    taps, total = (prod(table.shape[axis] for table in tables) for axis in (0, 1))
    run = max(_BLOCK_SIZE // max(batch * channels * taps, 1), 1)
    ctx.reserve((batch, channels, taps), x.dtype)
    for start in range(0, max(total, 1), run):
        table = _flat_table(tables, np.arange(start, min(start + run, total)), outside=size)
        block = xp.take(flat, ctx.asarray(table.ravel()), axis=2)
        yield xp.reshape(block, (batch, channels, *table.shape)), table


def join_blocks(ctx: Context, blocks: Sequence[Array], shape: Sequence[int]) -> Array:
    """Put together what was computed from each block, with the windows on the last axis."""
    joined = blocks[0] if len(blocks) == 1 else ctx.xp.concat(blocks, axis=-1)
    return ctx.xp.reshape(joined, tuple(shape))


def sum_gathered(ctx: Context, x: Array, tables: Sequence[HostArray]) -> Array:
    """Add up the taps of each column of the tables."""
    blocks = gather_blocks(ctx, x, tables, fill="" if ctx.type_of(x) == DataType.STRING else 0)
    sums = [ctx.xp.sum(block, axis=2, dtype=x.dtype) for block, _ in blocks]
    return join_blocks(ctx, sums, (*x.shape[:2], *(table.shape[1] for table in tables)))


def fold_tables(windows: Windows, sizes: Sequence[int]) -> list[HostArray]:
    """The reverse of `Windows.tables`: for each position, the taps of windows that lie on it."""
    source = (*windows.kernel, *windows.counts(sizes))
    tables = []
    for axis, at in enumerate(windows.positions(sizes)):
        tap, window = np.nonzero((at >= 0) & (at < sizes[axis]))
        offsets = tap * prod(source[axis + 1 :]) + window * prod(source[len(sizes) + axis + 1 :])
        order = np.argsort(at[tap, window], kind="stable")
        targets = at[tap, window][order]
        rows = np.arange(len(targets)) - np.searchsorted(targets, targets)
        table = np.full((rows.max(initial=0) + 1, sizes[axis]), OUTSIDE)
        table[rows, targets] = offsets[order]
        tables.append(table)
    return tables


@primitive
def fold(ctx: Context, columns: Array, *, windows: Windows, sizes: Sequence[int]) -> Array:
    """Add up overlapping windows [batch, channels, *kernel, *counts] as [batch, channels, *sizes].

    A negative pad is a margin of zeros.
    """
    return sum_gathered(ctx, columns, fold_tables(windows, sizes))


def _flat_table(tables: Sequence[HostArray], windows: HostArray, outside: int) -> HostArray:
    """Combine the tables of all axes, for some windows that are given by their flat numbers."""
    flat = np.zeros((1, len(windows)), dtype=np.int64)
    counts = [max(table.shape[1], 1) for table in tables]
    for table, columns in zip(tables, np.unravel_index(windows, counts), strict=True):
        offsets = np.where(table[:, columns] == OUTSIDE, outside, table[:, columns])
        flat = (flat[:, None] + offsets).reshape(len(flat) * len(table), len(windows))
    return np.minimum(flat, outside)
