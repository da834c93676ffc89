"""NonMaxSuppression.

Boxes are ranked and compared on the device, and the host makes the greedy choice. All classes
advance together, a block of candidates at a time, until each has enough boxes or no candidates.
Tables are padded to powers of two, so that a library that compiles each shape meets few.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape

_BLOCK = 64
"""How many candidates of one class are judged in a round."""
_PAIRS = 2**17
"""About how many pairs of boxes are compared at once. More would leave a CPU's cache."""


@kernel("NonMaxSuppression", since=10, data_dependent=True)
def non_max_suppression(
    ctx: Context,
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float | None = None,
    center_point_box: int = 0,
) -> Array:
    check_choice("center_point_box", center_point_box, (0, 1))
    check_shape("boxes", boxes, ["num_batches", "spatial_dimension", 4])
    batch, count, _ = boxes.shape
    check_shape("scores", scores, [batch, "num_classes", count])
    if not 0 <= iou_threshold <= 1:
        raise InvalidArgumentError(f'"iou_threshold" is {iou_threshold}. Give one from 0 to 1.')
    if max_output_boxes_per_class <= 0 or 0 in scores.shape:
        return ctx.asarray(np.zeros((0, 3), np.int64))

    queues = _ranked_candidates(ctx, scores, score_threshold)
    table = _box_table(ctx, boxes, is_centred=center_point_box == 1)
    chosen = _select(ctx, table, queues, max_output_boxes_per_class, iou_threshold)
    classes = np.repeat(np.arange(len(chosen)), [len(kept) for kept in chosen]) % scores.shape[1]
    images, indices = np.divmod(np.concatenate(chosen), count)
    return ctx.asarray(np.stack([images, classes, indices], axis=1))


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


def _box_table(ctx: Context, boxes: Array, is_centred: bool) -> Array:
    """A column for each box: its two low bounds, two high bounds and area.

    One more box, which padding points at, is empty and so overlaps nothing.
    """
    xp = ctx.xp
    empty = xp.zeros((1, 4), dtype=boxes.dtype, device=ctx.device)
    rows = xp.concat([xp.reshape(boxes, (-1, 4)), empty])
    columns = xp.stack(xp.unstack(rows, axis=1))  # Not a transposed view, which gathers slowly.
    first, second = columns[:2, :], columns[2:, :]
    if is_centred:
        low, high = first - second / 2, first + second / 2
        sides = second
    else:
        low, high = xp.minimum(first, second), xp.maximum(first, second)
        sides = high - low
    return xp.concat([low, high, sides[:1, :] * sides[1:, :]])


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
