"""Faster forms of recurrent layers, and of the operators on images and boxes."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from functools import reduce
from operator import add
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.overrides import tuned
from onnx_aa.core.symbols import cannot_stay_symbolic, expect_at_least, larger, smaller
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels.nn.recurrent import gate_activations
from onnx_aa.kernels.vision.detection import bin_maxima, overlap, pool_samples, suppress
from onnx_aa.primitives import recurrent
from onnx_aa.primitives.resampling import (
    Method,
    Stretch,
    filter_taps,
    filter_weight,
    filter_width,
    nearest_indices,
    pixel_rows,
    real_dtype,
    resize_axis,
)
from onnx_aa.tuned.tables import keep

_BLOCK = 64
"""How many candidates of one class are judged in a round."""
_PAIRS = 2**17
"""About how many pairs of boxes are compared at once. More would leave a CPU's cache."""
_CHUNK = 2**21
"""How many elements RoiAlign gathers at a time. A detector's regions would take gigabytes."""
_SIMPLE = 2**10
"""The largest denominator of a scale along an axis of symbolic size."""

keep(nearest_indices, filter_taps)
# The same functions on every run let a backend keep what it compiles from them.
keep(gate_activations)


def _without_a_full_mask(name: str) -> Any:
    """A library's own layer takes no mask, and exporters give lengths that hide no step."""

    def unmasked(ctx: Context, *arrays: Array, mask: Array | None = None, **options: Any) -> Any:
        if mask is None or not ctx.may_read(mask) or not ctx.to_host(mask).all():
            return NotImplemented
        return getattr(ctx.primitives, name)(*arrays, **options)

    return unmasked


for _layer in (recurrent.rnn, recurrent.gru, recurrent.lstm):
    tuned(_layer)(_without_a_full_mask(_layer.__name__))


@tuned(suppress)
def _suppress_in_blocks(
    ctx: Context,
    boxes: Array,
    scores: Array,
    limit: int,
    iou_threshold: float,
    score_threshold: float | None,
) -> Array:
    """All classes advance together, a block of candidates at a time.

    Boxes are ranked and compared on the device, and the host makes the greedy choice. Tables are
    padded to powers of two, so that a library that compiles each shape meets few.
    """
    xp, (_, labels, count) = ctx.xp, scores.shape
    empty = xp.zeros((5, 1), dtype=boxes.dtype, device=ctx.device)  # Padding points at this box.
    table = xp.concat([xp.reshape(boxes, (5, -1)), empty], axis=1)
    queues = _ranked_candidates(ctx, scores, score_threshold)
    chosen = _select(ctx, table, queues, limit, iou_threshold)
    classes = np.repeat(np.arange(len(chosen)), [len(kept) for kept in chosen]) % labels
    images, indices = np.divmod(np.concatenate(chosen), count)
    return ctx.asarray(np.stack([images, classes, indices], axis=1))


def suppress_in_a_loop(
    ctx: Context,
    boxes: Array,
    scores: Array,
    limit: Array,
    iou_threshold: float,
    score_threshold: float | None,
) -> Array:
    """For a trace. In each trip, every class keeps the best box that it has left."""
    xp, pad = ctx.xp, ctx.primitives.pad
    order = xp.argsort(xp.where(xp.isnan(scores), xp.inf, -scores), axis=2, stable=True)
    left = (
        xp.ones_like(scores, dtype=xp.bool) if score_threshold is None else scores > score_threshold
    )
    left = ctx.primitives.take_along_axis(left, order, axis=2)
    ranked = ctx.primitives.take_along_axis(boxes[:, :, None, :], order[None, ...], axis=3)
    # One more box, which is never kept, lets the program run without any.
    left, ranked = (pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)]) for x in (left, ranked))

    def keep_best(trip: Array, going: Array, left: Array, kept: Array) -> list[Array]:
        best = xp.argmax(xp.astype(left, xp.uint8), axis=2, keepdims=True)
        box = ctx.primitives.take_along_axis(ranked, best[None, ...], axis=3)
        is_best = left & (xp.cumulative_sum(xp.astype(left, xp.int32), axis=2) == 1)
        left = left & ~is_best & ~overlap(xp, box, ranked, iou_threshold)
        return [xp.any(left), left, kept | is_best]

    (_, kept), _ = ctx.primitives.loop(keep_best, limit, xp.any(left), [left, xp.zeros_like(left)])
    image, label, place = xp.unstack(ctx.primitives.nonzero(kept))
    return xp.stack([image, label, order[image, label, place]], axis=1)


@primitive
def overlaps(ctx: Context, table: Array, numbers: Array, threshold: float, *, first: int) -> Array:
    """Whether each of the `first` boxes of a row of `numbers` overlaps each box of that row."""
    boxes = ctx.primitives.take(table, numbers, axis=1)
    return overlap(ctx.xp, boxes[:, :, :first, None], boxes[:, :, None, :], threshold)


def _ranked_candidates(ctx: Context, scores: Array, threshold: float | None) -> list[HostArray]:
    """For each image and class: the boxes that score enough, best first, numbered across images."""
    xp, (batch, classes, count) = ctx.xp, scores.shape
    if threshold is None:
        passed = np.arange(batch * classes * count)
        scores = xp.where(xp.isnan(scores), -xp.inf, scores)
    else:
        passed = np.flatnonzero(ctx.to_host(scores > threshold))
    values = ctx.primitives.take(
        xp.reshape(scores, (-1,)), ctx.asarray(_padded([passed])[0]), axis=0
    )
    order = ctx.to_host(xp.argsort(-values, stable=True))
    rows, indices = np.divmod(passed[order[order < len(passed)]], count)

    numbers = rows // classes * count + indices
    by_row = np.argsort(rows.astype(np.min_scalar_type(batch * classes)), kind="stable")
    return np.split(numbers[by_row], np.cumsum(np.bincount(rows, minlength=batch * classes))[:-1])


def _select(
    ctx: Context, table: Array, queues: Sequence[HostArray], limit: int, threshold: float
) -> list[HostArray]:
    chosen = [queue[:0] for queue in queues]
    for start in range(0, max(map(len, queues)), _BLOCK):
        rows = [
            i for i, queue in enumerate(queues) if len(queue) > start and len(chosen[i]) < limit
        ]
        if not rows:
            break
        width = _BLOCK + max(len(chosen[row]) for row in rows)
        step = _power_of_two(_PAIRS // (2 * _BLOCK * width))
        for first in range(0, len(rows), step):
            group = rows[first : first + step]
            blocks = _padded([queues[row][start : start + _BLOCK] for row in group])
            survives = _survivors(ctx, table, blocks, [chosen[row] for row in group], threshold)
            for i, row in enumerate(group):
                chosen[row] = np.concatenate([chosen[row], blocks[i, survives[i]]])[:limit]
    return chosen


def _survivors(
    ctx: Context, table: Array, blocks: HostArray, chosen: Sequence[HostArray], threshold: float
) -> HostArray:
    """Which candidates in each row of `blocks` are chosen, given the row's earlier choices."""
    rivals = np.concatenate([blocks, _padded(chosen)], axis=1)
    overlaps = ctx.to_host(
        ctx.primitives.overlaps(table, ctx.asarray(rivals), threshold, first=_BLOCK)
    )
    eligible = (blocks >= 0) & ~overlaps[:, :, _BLOCK:].any(axis=2)
    threats = overlaps[:, :, :_BLOCK] & np.tri(_BLOCK, k=-1, dtype=bool)

    # A box falls only to a better one that itself survives. Each pass settles at least one more.
    survives: HostArray = eligible
    while True:
        revised = eligible & ~(threats & survives[:, None, :]).any(axis=2)
        if np.array_equal(revised, survives):
            return survives
        survives = revised


def _padded(rows: Sequence[HostArray]) -> HostArray:
    width = max(_BLOCK, *map(len, rows))
    table = np.full((_power_of_two(len(rows)), _power_of_two(width)), -1)
    for i, row in enumerate(rows):
        table[i, : len(row)] = row
    return table


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


@tuned(pool_samples)
def _pool_in_chunks(ctx: Context, rows: Array, indices: Array, weights: Array, mode: str) -> Array:
    if ctx.is_traced(rows) or ctx.is_traced(weights):  # A trace would unroll the chunks.
        return NotImplemented
    total, step = indices.shape[0], max(_CHUNK // (indices.shape[1] * rows.shape[1]), 1)
    spans = (slice(first, min(first + step, total)) for first in range(0, total, step))
    parts = [pool_samples(ctx, rows, indices[span, :], weights[span, :], mode) for span in spans]
    return ctx.xp.concat(parts)


@tuned(bin_maxima)
def _maxima_from_blocks(
    ctx: Context, x: Array, images: Array, rows: Sequence[Array], columns: Sequence[Array]
) -> Array:
    """Four overlapping blocks cover a bin. A table has the maxima of all whose sides are 2 ** n."""
    xp, (batch, channels, height, width) = ctx.xp, x.shape
    ctx.reserve([height.bit_length(), width.bit_length(), *x.shape], x.dtype)
    pixels = xp.reshape(pixel_rows(ctx, x), (batch, height, width, channels))
    table = _block_maxima(ctx, _block_maxima(ctx, pixels, axis=2), axis=1)
    ys, xs = _covering_blocks(ctx, height, *rows), _covering_blocks(ctx, width, *columns)
    ys = (ys + images[:, None] * table.shape[1]) * table.shape[2]
    blocks = ys[:, None, :, :, None] + xs[None, :, :, None, :]
    maxima = ctx.primitives.take(xp.reshape(table, (-1, channels)), blocks, axis=0)
    return xp.permute_dims(xp.max(maxima, axis=(0, 1)), (0, 3, 1, 2))


def _block_maxima(ctx: Context, x: Array, axis: int) -> Array:
    """The maxima of the 1, 2, 4, ... elements from each position on, joined along the axis."""
    length, levels = x.shape[axis], [x]
    for level in range(length.bit_length() - 1):
        ahead = ctx.asarray(np.minimum(np.arange(length) + 2**level, length - 1))
        levels.append(ctx.xp.maximum(levels[-1], ctx.primitives.take(levels[-1], ahead, axis=axis)))
    return ctx.xp.concat(levels, axis=axis)


def _covering_blocks(ctx: Context, length: int, start: Array, stop: Array) -> Array:
    """Along one axis, the two blocks that cover each bin."""
    levels = np.array([0, *(size.bit_length() - 1 for size in range(1, length + 1))])
    level = ctx.primitives.take(ctx.asarray(levels), stop - start, axis=0)
    side = ctx.primitives.take(ctx.asarray(2**levels), stop - start, axis=0)
    return ctx.xp.stack([start, stop - side]) + level * length


@tuned(resize_axis)
def _resize_tap_by_tap(
    ctx: Context, x: Array, axis: int, stretch: Stretch, method: Method
) -> Array:
    """torch takes three times as long to gather a few taps at once and sum over them."""
    if method.mode == "nearest" or stretch.is_symbolic or filter_width(stretch, method)[1] > 2:
        return NotImplemented
    indices, weights = ctx.primitives.filter_taps(stretch, method, real_dtype(ctx, x))
    spread = [None] * (x.ndim - axis - 1)
    terms = (
        ctx.primitives.take(x, indices[tap, :], axis=axis) * weights[tap, :, *spread]
        for tap in range(indices.shape[0])
    )
    return reduce(add, terms)


@tuned(resize_axis)
def _resize_symbolic(ctx: Context, x: Array, axis: int, stretch: Stretch, method: Method) -> Array:
    """For a symbolic size the device makes the tables, from coordinates as exact fractions."""
    if not stretch.is_symbolic:
        return NotImplemented
    xp, (length, resized, _, _) = ctx.xp, stretch
    if method.antialias and method.mode != "nearest":
        raise cannot_stay_symbolic([length, resized], "to antialias")
    step, first, unit = _coordinate_line(stretch, method)
    if not ctx.has(DataType.INT64):
        expect_at_least(2**30, step * resized + unit, "Resize needs 64-bit integers at this size.")
    scaled = xp.arange(resized, dtype=ctx.index_dtype, device=ctx.device) * step + first
    if method.transformation == "pytorch_half_pixel":
        scaled = scaled * smaller(resized - 1, 1)

    def read(at: Array) -> Array:
        inside = xp.where(at < 0, 0, xp.where(at < length, at, length - 1))
        return ctx.primitives.take(x, inside, axis=axis)

    if method.mode == "nearest":
        shifts = {"floor": 0, "ceil": 2 * unit - 1, "round_prefer_ceil": unit}
        return read((2 * scaled + shifts.get(method.nearest_mode, unit - 1)) // (2 * unit))
    reach, below = 2 if method.mode == "cubic" else 1, scaled // unit
    fraction = xp.divide(xp.astype(scaled - below * unit, real_dtype(ctx, x)), unit)
    taps = {}
    for tap in range(1 - reach, reach + 1):
        weight = filter_weight(xp, xp.abs(tap - fraction), method)
        if method.exclude_outside:
            weight = xp.where((below + tap >= 0) & (below + tap < length), weight, 0.0)
        taps[tap] = xp.reshape(weight, (resized, *[1] * (x.ndim - axis - 1)))
    total = sum(taps.values())
    return sum(read(below + tap) * (weight / total) for tap, weight in taps.items())


def _coordinate_line(stretch: Stretch, method: Method) -> tuple[int, int, int]:
    """Integers (a, b, c), such that element i of the output lies at (a * i + b) / c."""
    length, resized, scale, _ = stretch
    above, below = resized, length
    if isinstance(scale[0], float):
        exact = Fraction(scale[0]).limit_denominator(_SIMPLE)
        # Where float32 rounds a scale, it also decides the ties between nearest elements.
        is_close = method.mode != "nearest" and np.float32(exact) == np.float32(scale[0])
        if exact != scale[0] and not is_close:
            raise cannot_stay_symbolic(length, f"for the scale {scale[0]}")
        above, below = exact.as_integer_ratio()
    match method.transformation:
        case "asymmetric":
            return below, 0, above
        case "align_corners":
            return length - 1, 0, larger(resized - 1, 1)
        case "half_pixel" | "pytorch_half_pixel":
            return 2 * below, below - above, 2 * above
        case "tf_half_pixel_for_nn":
            return 2 * below, below, 2 * above
        case "half_pixel_symmetric":
            return 2 * below, (length - 1) * above - (resized - 1) * below, 2 * above
    raise cannot_stay_symbolic([length, resized], "to crop")
