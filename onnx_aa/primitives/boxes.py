"""Compares boxes with each other."""

from __future__ import annotations

import numpy as np

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array


@primitive
def overlaps(ctx: Context, table: Array, numbers: Array, threshold: float, *, first: int) -> Array:
    """Whether each of the `first` boxes of a row of `numbers` overlaps each box of that row.

    `table` has a column for each box: its two low bounds, two high bounds and area. Two boxes
    overlap if their intersection over their union is above the threshold.
    """
    xp = ctx.xp
    boxes = ctx.primitives.take(table, numbers, axis=1)
    one, other = boxes[:, :, :first, None], boxes[:, :, None, :]
    height, width = (
        xp.minimum(one[low + 2, ...], other[low + 2, ...])
        - xp.maximum(one[low, ...], other[low, ...])
        for low in (0, 1)
    )
    intersection = height * width
    union = one[4, ...] + other[4, ...] - intersection
    meet = (height > 0) & (width > 0) & (union > 0)
    with np.errstate(divide="ignore", invalid="ignore"):  # NumPy warns of the empty boxes.
        return meet & (xp.divide(intersection, union) > threshold)
