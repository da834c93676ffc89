"""Sliding windows, as tables of positions. Convolutions are built on these.

One gather serves any kernel size and any number of axes, where slicing takes a call for each tap.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.symbols import (
    as_numbers,
    has_symbols,
    is_at_least,
    is_symbol,
    is_zero,
    larger,
)
from onnx_aa.core.value_types import Array, HostArray

OUTSIDE = -1
"""In a table, a position in the padding."""
BLOCK_SIZE = 2**23
"""How many elements are gathered at a time."""
_TABLE_COST = 8
"""While it is made, a table takes the memory of so many channels."""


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
        is_single = prod(self.kernel) == prod(self.strides) == 1
        return is_single and all(is_zero(pad) for pair in self.pads for pad in pair)

    @property
    def placement(self) -> dict[str, Any]:
        """The keywords of the convolution primitives, which take the kernel from the weight."""
        return {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}

    def _of(self, axis: int) -> tuple[int, int, int, tuple[int, int]]:
        return self.kernel[axis], self.strides[axis], self.dilations[axis], self.pads[axis]

    def along(self, axis: int) -> Windows:
        """These windows along one axis, and single elements along the others."""
        fields: list[Any] = [[value] * len(self.kernel) for value in (1, 1, 1, (0, 0))]
        for field, own in zip(fields, self, strict=True):
            field[axis] = own[axis]
        return Windows(*fields)

    def padded(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The sizes with their padding."""
        return tuple(size + sum(pads) for size, pads in zip(sizes, self.pads, strict=True))

    def is_mostly_padding(self, shape: Sequence[int]) -> bool:
        """Whether a padded copy would be large, and dwarf both the tensor and its windows."""
        batch, channels, *sizes = shape
        padded = prod(self.padded(sizes))
        is_large = is_at_least(batch * channels * padded, BLOCK_SIZE + 1)
        return is_large and is_at_least(padded - 1, 16 * (prod(sizes) + prod(self.counts(sizes))))

    def counts(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """How many windows fit along each axis."""
        axes = zip(sizes, self.pads, self.spans, self.strides, strict=True)
        return tuple(
            larger((size + sum(pads) - span) // stride + 1, 0) for size, pads, span, stride in axes
        )

    def covered(self, counts: Sequence[int]) -> tuple[int, ...]:
        """The sizes that so many windows cover, less the padding."""
        axes = zip(counts, self.pads, self.spans, self.strides, strict=True)
        return tuple((count - 1) * stride + span - sum(pads) for count, pads, span, stride in axes)

    def runs(self, axis: int, size: int) -> tuple[HostArray, HostArray]:
        """For each window along an axis: where its first tap on the input is, and how many are."""
        taps, stride, dilation, (before, after) = self._of(axis)
        count = (before + size + after - self.spans[axis]) // stride + 1
        is_vast = before + size + after + stride + dilation >= 2**62
        origins = np.arange(count, dtype=object if is_vast else np.int64) * stride - before
        skipped = np.maximum(-(origins // dilation), 0)
        lengths = np.maximum(np.minimum(-((origins - size) // dilation), taps) - skipped, 0)
        firsts = np.where(lengths > 0, origins + skipped * dilation, 0)
        return firsts.astype(np.int64), lengths.astype(np.int64)

    def positions(self, sizes: Sequence[int]) -> list[HostArray]:
        """For each axis, the position [tap, window]. In the padding it is out of range."""
        return [
            np.add.outer(np.arange(taps) * dilation, np.arange(count) * stride - before)
            for taps, stride, dilation, (before, _), count in zip(
                *self, self.counts(sizes), strict=True
            )
        ]

    def table(self, sizes: Sequence[int], axis: int, numbers: HostArray) -> HostArray:
        """What [tap, window] adds to a flat position, or OUTSIDE, for some windows of an axis."""
        taps, stride, dilation, (before, _) = self._of(axis)
        at = np.add.outer(np.arange(taps) * dilation, numbers * stride - before)
        return np.where((at >= 0) & (at < sizes[axis]), at * prod(sizes[axis + 1 :]), OUTSIDE)


def gather_windows(ctx: Context, x: Array, windows: Windows) -> Iterator[Array]:
    """Gather [batch, channels, taps, windows] from x, for a run of windows at a time."""
    if has_symbols(x.shape):
        return iter([gather_at_once(ctx, x, windows, 0)])
    sizes = x.shape[2:]
    table = partial(windows.table, sizes)
    return _gather(ctx, x, table, prod(windows.kernel), windows.counts(sizes))


def gather_at_once(ctx: Context, x: Array, windows: Windows, fill: Array | float) -> Array:
    """All the windows, by tables that the device makes, as a symbolic size needs."""
    xp, counts = ctx.xp, windows.counts(x.shape[2:])
    x = ctx.primitives.pad(x, [(0, 0), (0, 0), *windows.pads], value=fill)
    for axis in reversed(range(len(counts))):
        taps, starts = (
            xp.arange(count, dtype=ctx.index_dtype, device=ctx.device)
            for count in (windows.kernel[axis], counts[axis])
        )
        positions = taps[:, None] * windows.dilations[axis] + starts * windows.strides[axis]
        x = ctx.primitives.take(x, positions, axis=axis + 2)
    x = xp.permute_dims(x, (0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2)))
    return xp.reshape(x, (*x.shape[:2], prod(windows.kernel), larger(prod(counts), 0)))


def _gather(
    ctx: Context,
    x: Array,
    table: Callable[[int, HostArray], HostArray],
    taps: int,
    counts: Sequence[int],
) -> Iterator[Array]:
    """`table(axis, numbers)` gives those columns of an axis's table. OUTSIDE reads a zero."""
    xp, (batch, channels, *sizes) = ctx.xp, x.shape
    size, total = prod(sizes), prod(counts)
    zero = "" if ctx.type_of(x) == DataType.STRING else 0
    filler = xp.full((batch, channels, 1), zero, dtype=x.dtype, device=ctx.device)
    flat = xp.concat([xp.reshape(x, (batch, channels, size)), filler], axis=2)
    planes = _TABLE_COST if is_symbol(batch * channels) else max(batch * channels, _TABLE_COST)
    run = max(BLOCK_SIZE // max(planes * taps, 1), 1)
    ctx.reserve((batch, channels, taps), x.dtype)
    for start in range(0, max(total, 1), run):
        numbers = np.arange(start, min(start + run, total))
        at = np.zeros((1, len(numbers)), dtype=np.int64)
        for axis, columns in enumerate(np.unravel_index(numbers, np.maximum(counts, 1))):
            offsets = table(axis, columns)
            offsets = np.where(offsets == OUTSIDE, size, offsets)
            at = (at[:, None] + offsets).reshape(len(at) * len(offsets), len(numbers))
        block = xp.take(flat, ctx.asarray(np.minimum(at, size).ravel()), axis=2)
        yield xp.reshape(block, (batch, channels, *at.shape))


def join_blocks(ctx: Context, blocks: Sequence[Array], shape: Sequence[int]) -> Array:
    """Put together what was computed from each block, with the windows on the last axis."""
    joined = blocks[0] if len(blocks) == 1 else ctx.xp.concat(blocks, axis=-1)
    return ctx.xp.reshape(joined, tuple(shape))


def _fold_tables(windows: Windows, sizes: Sequence[int]) -> list[HostArray]:
    """The reverse of `Windows.table`: for each position, the taps of windows that lie on it."""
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
    tables = _fold_tables(windows, sizes := as_numbers(sizes, "to add up windows"))
    taps = prod(map(len, tables))
    blocks = _gather(ctx, columns, lambda axis, numbers: tables[axis][:, numbers], taps, sizes)
    sums = [ctx.xp.sum(block, axis=2, dtype=columns.dtype) for block in blocks]
    return join_blocks(ctx, sums, (*columns.shape[:2], *sizes))
