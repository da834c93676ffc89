"""Convolutions and pools at a cost that follows the input and the result, however long a window.

A pool is reduced along one axis after another. Along each, neighbours are combined in pairs, those
in pairs again, and so on. A window is then one such run for each binary digit of its length. So
padding is never made, sums are pairwise, and an infinity or NaN stays in its own windows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from math import prod
from typing import Any, TypeAlias

import numpy as np

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.libraries import host
from onnx_aa.core.overrides import tuned
from onnx_aa.core.symbols import has_symbols, simplified
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels.nn._windows import filter_windows, pool_windows
from onnx_aa.kernels.nn.pooling import count_taps, uncounted
from onnx_aa.primitives.windows import (
    Windows,
    conv,
    find_maxima,
    lowest,
    max_pool,
    sum_pool,
    tap_positions,
)
from onnx_aa.tuned.tables import keep_by_shapes, keep_on_device

Parts: TypeAlias = Sequence[Array]
"""Arrays of one shape that are pooled together, such as values and their positions."""
Combine: TypeAlias = Callable[[Parts, Parts], Parts]
"""What two runs of taps give together, the earlier one first. It must be associative."""

_MOST_TAPS = 128
"""A float32 sum of more, taken one by one, drifts."""
_MOST_READS = 32
"""For each element of the input and the result."""
BLOCK_SIZE = 2**23
"""How many elements a convolution unfolds at a time."""
_TABLE_COST = 8
"""While it is made, a table of positions takes the memory of so many channels."""

keep_by_shapes(filter_windows, shapes=2)
keep_by_shapes(pool_windows, shapes=1)


@tuned(tap_positions)
def _positions_from_host(ctx: Context, windows: Windows, sizes: Sequence[int]) -> Array:
    """One upload, in place of a dozen steps that 32-bit indices may not survive."""
    if has_symbols(chain(sizes, *windows.pads)):
        return NotImplemented
    return ctx.asarray(tap_positions(Context(host(), ctx.limits), windows, [*map(int, sizes)]))


keep_on_device(
    tap_positions, _positions_from_host, lambda windows, sizes: chain(sizes, *windows.pads)
)


@tuned(conv)
def _conv_in_blocks(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    group: int,
    bound: int | None = None,
    **placement: Any,
) -> Array:
    if has_symbols(x.shape):
        return NotImplemented
    planes = max(prod(x.shape[:2]), _TABLE_COST)

    def convolve(windows: Windows) -> Array:
        counts = windows.counts(x.shape[2:])
        if (
            planes * prod(windows.kernel) * prod(counts) <= BLOCK_SIZE
            or max(counts) == 1
            or windows.is_pointwise
        ):
            return conv(ctx, x, w, bias, group=group, bound=bound, **windows.placement)
        axis = next(axis for axis, count in enumerate(counts) if count > 1)
        (before, after), stride, half = windows.pads[axis], windows.strides[axis], counts[axis] // 2
        parts = []
        for own in (
            (before, after - (counts[axis] - half) * stride),
            (before - half * stride, after),
        ):
            pads = (*windows.pads[:axis], own, *windows.pads[axis + 1 :])
            parts.append(convolve(windows._replace(pads=pads)))
        return ctx.xp.concat(parts, axis=axis + 2)

    return convolve(Windows(w.shape[2:], **placement))


@tuned(count_taps)
def _count_by_axis(
    ctx: Context, x: Array, windows: Windows, padding: Sequence[tuple[int, int]] | None
) -> Array | float:
    is_fixed = not has_symbols(chain(*windows.pads))
    every = padding or ((0, 0),) * len(windows.pads)
    if padding is windows.pads or (is_fixed and every == windows.pads):
        return float(prod(windows.kernel))
    sizes, rest = uncounted(x.shape[2:], windows, padding)
    if has_symbols(sizes):
        return NotImplemented
    taps = [_runs(rest, axis, size)[1] for axis, size in enumerate(sizes)]
    return ctx.asarray(np.maximum(prod(np.ix_(*taps), start=1.0), 1.0)[None, None], x.dtype)


@tuned(sum_pool)
def sum_by_axes(ctx: Context, x: Array, *, windows: Windows) -> Array:
    if has_symbols(x.shape[2:]):
        return NotImplemented
    if (tiles := _tiles(ctx, x, windows)) is not None:
        return ctx.xp.sum(tiles, axis=tuple(range(3, tiles.ndim, 2)))
    axes = _pooled_axes(windows, x.shape[2:])
    if len(axes) < 2:
        return reduce_windows(ctx, [x], windows, lambda a, b: [a[0] + b[0]], [0])[0]
    for axis in axes:  # A library may take each of these, though it declined the whole.
        x = ctx.primitives.sum_pool(x, windows=windows.along(axis))
    return x


@tuned(max_pool)
def max_by_axes(ctx: Context, x: Array, *, windows: Windows) -> Array:
    if has_symbols(x.shape[2:]):
        return NotImplemented

    def larger(a: Parts, b: Parts) -> Parts:
        return [ctx.xp.where((a[0] >= b[0]) | (a[0] != a[0]), a[0], b[0])]

    axes = _pooled_axes(windows, x.shape[2:], last_first=True)
    if len(axes) == 1 and (tiles := _tiles(ctx, x, windows)) is not None:
        xp, taps = ctx.xp, 3 + 2 * axes[0]
        y = ctx.primitives.take_along_axis(
            tiles, xp.argmax(tiles, axis=taps, keepdims=True), axis=taps
        )
        return xp.reshape(y, (*x.shape[:2], *tiles.shape[2::2]))
    if len(axes) < 2:
        return reduce_windows(ctx, [x], windows, larger, [lowest(ctx, x)])[0]
    if axes != sorted(axes, reverse=True):  # In any other order, only positions can break a tie.
        return ctx.primitives.find_maxima(x, windows=windows)[0]
    for axis in axes:
        x = ctx.primitives.max_pool(x, windows=windows.along(axis))
    return x


@tuned(find_maxima)
def find_maxima_by_axes(ctx: Context, x: Array, *, windows: Windows) -> Any:
    if has_symbols(x.shape[2:]):
        return NotImplemented
    xp, size = ctx.xp, prod(x.shape[2:])

    def larger(first: Parts, second: Parts) -> Parts:
        (a, a_at), (b, b_at) = first, second
        keeps = ((a_at < b_at) & ((a >= b) | (a != a))) | ~((a <= b) | (b != b))
        return [xp.where(keeps, a, b), xp.where(keeps, a_at, b_at)]

    if 0 in x.shape:
        positions = xp.zeros(x.shape, dtype=ctx.index_dtype, device=ctx.device)
    else:
        numbers = xp.arange(size, dtype=ctx.index_dtype, device=ctx.device)
        positions = xp.broadcast_to(xp.reshape(numbers, x.shape[2:]), x.shape)
    return reduce_windows(ctx, [x, positions], windows, larger, [lowest(ctx, x), size])


@primitive
def store(ctx: Context, x: Array) -> Array:
    """x itself. A compiler should keep its values, and not work them out again for each use."""
    return x


def suits_taps(x: Array, windows: Windows, steps: Callable[[Iterable[int]], int] = prod) -> bool:
    """Whether a library's own pool, which pads and then goes tap by tap, is cheap and accurate."""
    sizes, taps = x.shape[2:], steps(windows.kernel)
    if has_symbols(sizes):
        return taps <= _MOST_TAPS
    size, count = prod(sizes), prod(windows.counts(sizes))
    reads = max(taps * count, 4 * prod(windows.padded(sizes)))
    return (
        0 not in x.shape
        and count > 0
        and taps <= _MOST_TAPS
        and reads <= _MOST_READS * (size + count)
    )


def reduce_windows(
    ctx: Context, parts: Parts, windows: Windows, combine: Combine, of_nothing: Sequence[float]
) -> Parts:
    """Combine the taps of each window that lie on the input. Each part has a value `of_nothing`."""
    xp, (batch, channels, *sizes) = ctx.xp, parts[0].shape
    shape = (batch, channels, *windows.counts(sizes))
    if 0 in shape:  # Made from the input, so that a gradient finds its way back.
        return [xp.reshape(xp.reshape(x, (prod(x.shape),))[:0], shape) for x in parts]
    blanks = [
        xp.full((), value, dtype=x.dtype, device=ctx.device)
        for x, value in zip(parts, of_nothing, strict=True)
    ]

    def join(first: Parts, second: Parts) -> Parts:
        return [ctx.primitives.store(x) for x in combine(first, second)]

    for axis in _pooled_axes(windows, sizes):
        starts, lengths = _runs(windows, axis, sizes[axis])
        if not lengths.any():
            return [xp.broadcast_to(blank, shape) for blank in blanks]
        step = min(windows.dilations[axis], sizes[axis])
        parts = _reduce_runs(ctx, parts, axis + 2, starts, lengths, step, join, blanks)
    return parts


def _tiles(ctx: Context, x: Array, windows: Windows) -> Array | None:
    """[batch, channels, windows, taps, windows, taps, ...], if the windows lie side by side."""
    sizes, shape, spans = x.shape[2:], list(x.shape[:2]), []
    for size, count, taps, stride, dilation, (before, _) in zip(
        sizes, windows.counts(sizes), *windows, strict=True
    ):
        length = min(taps, size)
        if before or dilation > 1 or (count > 1 and (taps != stride or count * taps > size)):
            return None
        shape += [count, length]
        spans.append(slice(count * length))
    return None if 0 in shape else ctx.xp.reshape(x[(..., *spans)], tuple(shape))


def _pooled_axes(windows: Windows, sizes: Sequence[int], last_first: bool = False) -> list[int]:
    """Those that grow come last, so that nothing on the way outgrows both the input and result."""
    counts = windows.counts(sizes)
    axes = [axis for axis in range(len(sizes)) if not windows.along(axis).is_pointwise]
    grows = [count > size for count, size in zip(counts, sizes, strict=True)]
    return sorted(axes[::-1] if last_first else axes, key=grows.__getitem__)


def _runs(windows: Windows, axis: int, size: int) -> tuple[HostArray, HostArray]:
    """For each window along an axis: where its first tap on the input is, and how many are."""
    taps, stride, dilation = windows.kernel[axis], windows.strides[axis], windows.dilations[axis]
    size, before, after = map(simplified, (size, *windows.pads[axis]))
    count = (before + size + after - windows.spans[axis]) // stride + 1
    is_vast = before + size + after + stride + dilation >= 2**62
    origins = np.arange(count, dtype=object if is_vast else np.int64) * stride - before
    skipped = np.maximum(-(origins // dilation), 0)
    lengths = np.maximum(np.minimum(-((origins - size) // dilation), taps) - skipped, 0)
    firsts = np.where(lengths > 0, origins + skipped * dilation, 0)
    return firsts.astype(np.int64), lengths.astype(np.int64)


def _reduce_runs(
    ctx: Context,
    parts: Parts,
    axis: int,
    starts: HostArray,
    lengths: HostArray,
    step: int,
    combine: Combine,
    blanks: Parts,
) -> Parts:
    """From each start along an axis, combine so many elements that lie `step` apart."""
    total: Parts = ()
    while True:
        if (is_odd := lengths & 1 == 1).any():
            taken = _pick(ctx, parts, axis, starts, is_odd, blanks)
            total = combine(total, taken) if total else taken
        starts, lengths = starts + is_odd * step, lengths >> 1
        if not (is_open := lengths > 0).any():
            return total
        first, stop = int(starts[is_open].min()), parts[0].shape[axis] - step
        # Where no two pairs overlap, only those that are used are made.
        every = 1 if ((starts[is_open] - first) % (2 * step)).any() else 2 * step
        earlier, later = (slice(first + shift, stop + shift, every) for shift in (0, step))
        parts = combine(_sliced(parts, axis, earlier), _sliced(parts, axis, later))
        starts, step = (starts - first) // every, 2 * step // every


def _pick(
    ctx: Context, parts: Parts, axis: int, starts: HostArray, is_used: HostArray, blanks: Parts
) -> Parts:
    """The element at each start that is used, and a blank for each other."""
    gaps = np.diff(starts)
    gap = int(gaps[0]) if len(gaps) else 1
    if is_used.all() and gap > 0 and (gaps == gap).all():
        return _sliced(parts, axis, slice(int(starts[0]), int(starts[-1]) + 1, gap))
    indices = ctx.asarray(np.where(is_used, starts, 0))
    taken = [ctx.primitives.take(x, indices, axis=axis) for x in parts]
    if is_used.all():
        return taken
    mask = ctx.asarray(is_used.reshape(-1, *[1] * (parts[0].ndim - axis - 1)))
    return list(map(partial(ctx.xp.where, mask), taken, blanks))


def _sliced(parts: Parts, axis: int, span: slice) -> Parts:
    return [x[(*[slice(None)] * axis, span, ...)] for x in parts]
