"""The operators of object detectors: NonMaxSuppression, and pooling over regions of interest."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array, HostArray
from onnx_aa.kernels._checks import check_choice, check_shape
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import contrib, kernel
from onnx_aa.primitives.resampling import pixel_rows


@kernel("NonMaxSuppression", since=10, data_dependent=True, exact_types=True)
def non_max_suppression(
    ctx: Context,
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float | None = None,
    center_point_box: int = 0,
) -> Array:
    """For each image and class, keep boxes by falling score, skipping any that overlaps a kept one.

    Two boxes overlap if their intersection over their union is above `iou_threshold`. Only scores
    above `score_threshold` count. Of equal scores the earlier box comes first, and NaN counts as
    -inf. A box is two opposite corners, or with `center_point_box` its centre and its sides. Each
    row of the result is (image, class, box).
    """
    check_choice("center_point_box", center_point_box, (0, 1))
    check_shape("boxes", boxes, ["num_batches", "spatial_dimension", 4])
    batch, count, _ = boxes.shape
    check_shape("scores", scores, [batch, "num_classes", count])
    if not 0 <= iou_threshold <= 1:
        raise InvalidArgumentError(f'"iou_threshold" is {iou_threshold}. Give one from 0 to 1.')
    if max_output_boxes_per_class <= 0 or 0 in scores.shape:
        return ctx.asarray(np.zeros((0, 3), np.int64))

    table = _box_table(ctx.xp, boxes, is_centred=center_point_box == 1)
    return ctx.primitives.suppress(
        table, scores, max_output_boxes_per_class, iou_threshold, score_threshold
    )


@primitive
def suppress(
    ctx: Context,
    boxes: Array,
    scores: Array,
    limit: int,
    iou_threshold: float,
    score_threshold: float | None,
) -> Array:
    """The greedy loop of NonMaxSuppression. `boxes` is [5, batch, count], as `overlap` takes it."""
    xp, selected = ctx.xp, []
    for image, label in np.ndindex(*scores.shape[:2]):
        score = scores[image, label, :]
        candidates = ctx.to_host(xp.argsort(xp.where(xp.isnan(score), xp.inf, -score), stable=True))
        if score_threshold is not None:
            candidates = candidates[ctx.to_host(score > score_threshold)[candidates]]
        kept: list[int] = []
        while len(candidates) and len(kept) < limit:
            best, others = int(candidates[0]), candidates[1:]
            kept.append(best)
            is_covered = overlap(xp, boxes[:, image, best], boxes[:, image, :], iou_threshold)
            candidates = others[~ctx.to_host(is_covered)[others]]
        selected += [(image, label, box) for box in kept]
    return ctx.asarray(np.array(selected, np.int64).reshape(-1, 3))


def overlap(xp: Any, one: Array, other: Array, threshold: float) -> Array:
    """Whether the intersection of two boxes over their union is above the threshold.

    Along its first axis, a box is its two low bounds, its two high bounds and its area.
    """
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


def _box_table(xp: Any, boxes: Array, is_centred: bool) -> Array:
    """[batch, count, 4] as [5, batch, count], in the form that `overlap` takes."""
    columns = xp.stack(xp.unstack(boxes, axis=2))  # Not a transposed view, which gathers slowly.
    first, second = columns[:2, ...], columns[2:, ...]
    if is_centred:
        low, high = first - second / 2, first + second / 2
        sides = second
    else:
        low, high = xp.minimum(first, second), xp.maximum(first, second)
        sides = high - low
    return xp.concat([low, high, sides[:1, ...] * sides[1:, ...]])


@kernel(
    "RoiAlign",
    since=10,
    data_dependent=True,
    exact_types=True,
    traceable_if=lambda attributes: bool(attributes.get("sampling_ratio")),
)
def roi_align(
    ctx: Context,
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",  # All there was before opset 16.
) -> Array:
    """Split each region into bins, and pool a regular grid of bilinear samples in each.

    A region is (x1, y1, x2, y2) times `spatial_scale`. With half_pixel it moves by -0.5, and
    otherwise its sides are at least 1. A sample more than a pixel outside the image is 0. The mode
    avg takes the mean. As ONNX's own test expects, max takes the largest weighted corner of any
    sample. A bin has `sampling_ratio` samples along each axis, or at 0 as many as its size rounded
    up. Only then are the regions read on the host, so any other ratio can be traced.
    """
    xp, bins, transformation = ctx.xp, (output_height, output_width), coordinate_transformation_mode
    check_choice("mode", mode, ("avg", "max"))
    check_choice(
        "coordinate_transformation_mode", transformation, ("half_pixel", "output_half_pixel")
    )
    check_shape("rois", rois, ["num_rois", 4])
    check_shape("batch_indices", batch_indices, [rois.shape[0]])
    shape = _pooled_shape(x, rois, bins)
    batch_indices = checked_indices(ctx, batch_indices, x.shape[0], negative=False)
    if sampling_ratio < 0:
        raise InvalidArgumentError(
            f'"sampling_ratio" is {sampling_ratio}. Give a positive count, or 0 to adapt it.'
        )
    if 0 in shape or 0 in x.shape:
        return xp.zeros(shape, dtype=x.dtype, device=ctx.device)

    corners = rois * spatial_scale - (0.5 if transformation == "half_pixel" else 0.0)
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    if transformation == "output_half_pixel":
        extents = xp.where(extents < 1, 1.0, extents)
    rows = pixel_rows(ctx, x)
    regions = (xp.astype(batch_indices, ctx.index_dtype), starts, extents)
    if sampling_ratio:
        y = ctx.primitives.align_regions(rows, x.shape, regions, bins, (sampling_ratio,) * 2, mode)
    else:
        y = _align_adaptively(ctx, rows, x.shape, regions, bins, mode)
    return xp.permute_dims(y, (0, 3, 1, 2))


def _pooled_shape(x: Array, rois: Array, bins: Sequence[int]) -> tuple[int, ...]:
    check_shape("X", x, ["N", "C", "H", "W"])
    if len(bins) != 2 or min(bins) < 1:
        raise InvalidArgumentError(
            f"cannot pool a region into {list(bins)} bins. Give a positive height and width."
        )
    return rois.shape[0], x.shape[1], *bins


def _align_adaptively(
    ctx: Context,
    rows: Array,
    shape: Sequence[int],
    regions: Sequence[Array],
    bins: tuple[int, int],
    mode: str,
) -> Array:
    """Regions that take the same number of samples are pooled together."""
    take = ctx.primitives.take
    # Rounding up first gives the same counts, and has no gradient, so `jax.grad` lets it be read.
    counts = _sample_counts(ctx.to_host(ctx.xp.ceil(regions[2])), bins)
    distinct, groups = np.unique(counts, axis=0, return_inverse=True)
    parts = []
    for group, samples in enumerate(distinct):
        members = ctx.asarray(np.flatnonzero(groups == group))
        chosen = [take(column, members, axis=0) for column in regions]
        parts.append(
            ctx.primitives.align_regions(rows, shape, chosen, bins, tuple(map(int, samples)), mode)
        )
    places = np.argsort(np.argsort(groups.ravel(), kind="stable"))
    return take(ctx.xp.concat(parts), ctx.asarray(places), axis=0)


def _sample_counts(extents: HostArray, bins: tuple[int, int]) -> HostArray:
    """For each region, the samples that a bin takes down and across."""
    if not np.isfinite(extents).all():
        raise InvalidArgumentError(
            f"region {np.argwhere(~np.isfinite(extents))[0, 0]} has no finite size, from which "
            'to choose a number of samples. Give finite "rois".'
        )
    counts: HostArray = np.ceil(extents[:, ::-1] / np.array(bins, extents.dtype))
    return counts.clip(min=0)


@primitive
def align_regions(
    ctx: Context,
    rows: Array,
    shape: Sequence[int],
    regions: Sequence[Array],
    bins: tuple[int, int],
    samples: Sequence[int],
    mode: str,
) -> Array:
    """Pool regions, given by image, start and extent, into [regions, *bins, channels]."""
    xp, (_, channels, height, width), (images, starts, extents) = ctx.xp, shape, regions
    count, taps = images.shape[0], 4 * prod(samples)
    pooled = (count, *bins, channels)
    if not taps:
        return xp.zeros(pooled, dtype=rows.dtype, device=ctx.device)

    ys, y_weights = _bin_taps(ctx, starts[:, 1], extents[:, 1], height, bins[0], samples[0])
    xs, x_weights = _bin_taps(ctx, starts[:, 0], extents[:, 0], width, bins[1], samples[1])
    ys = (ys + images[:, None, None] * height) * width
    indices = xp.reshape(ys[:, :, None, :, None] + xs[:, None, :, None, :], (-1, taps))
    weights = xp.reshape(
        y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :], (-1, taps)
    )

    return xp.reshape(ctx.primitives.pool_samples(rows, indices, weights, mode), pooled)


@primitive
def pool_samples(ctx: Context, rows: Array, indices: Array, weights: Array, mode: str) -> Array:
    """[bins, channels], from the pixels [bins, taps] that each bin weighs, four for each sample."""
    pixels = ctx.primitives.take(rows, indices, axis=0)
    if mode == "max":
        return ctx.xp.max(pixels * weights[:, :, None], axis=1)
    sums = ctx.primitives.matmul(weights[:, None, :], pixels)[:, 0, :]
    return ctx.xp.divide(sums, indices.shape[1] // 4)


def _bin_taps(
    ctx: Context, starts: Array, extents: Array, length: int, bins: int, samples: int
) -> tuple[Array, Array]:
    """Along one axis, the pixels that bins read and their weights: [regions, bins, 2 * samples]."""
    xp = ctx.xp
    shares = (np.arange(bins * samples).reshape(bins, samples) + 0.5) / (bins * samples)
    points = starts[:, None, None] + extents[:, None, None] * ctx.asarray(shares, starts.dtype)
    is_inside = (points >= -1) & (points <= length)
    points = xp.clip(xp.where(is_inside, points, 0.0), 0.0, length - 1.0)
    low = xp.floor(points)
    pixels = xp.concat([low, xp.where(low < length - 1, low + 1, low)], axis=-1)
    weights = [xp.where(is_inside, share, 0.0) for share in (low + 1 - points, points - low)]
    return xp.astype(pixels, ctx.index_dtype), xp.concat(weights, axis=-1)


@kernel("MaxRoiPool", exact_types=True)
def max_roi_pool(
    ctx: Context, x: Array, rois: Array, pooled_shape: tuple[int, ...], spatial_scale: float
) -> Array:
    """Split each region into bins of whole pixels, and take the maximum of each.

    A region is (image, x1, y1, x2, y2), scaled and then rounded half away from zero, and includes
    both corners. The edges of a bin are rounded outward. A bin outside the image gives 0.
    """
    xp = ctx.xp
    check_shape("rois", rois, ["num_rois", 5])
    shape = _pooled_shape(x, rois, pooled_shape)
    images = xp.astype(rois[:, 0], ctx.index_dtype)
    images = checked_indices(ctx, images, x.shape[0], negative=False)
    if 0 in shape or 0 in x.shape:
        return xp.zeros(shape, dtype=x.dtype, device=ctx.device)

    scaled = rois[:, 1:] * spatial_scale
    corners = xp.trunc(xp.where(scaled < 0, scaled - 0.5, scaled + 0.5))
    rows, has_rows = _bins(ctx, corners[:, 1], corners[:, 3], x.shape[2], pooled_shape[0])
    columns, has_columns = _bins(ctx, corners[:, 0], corners[:, 2], x.shape[3], pooled_shape[1])
    maxima = ctx.primitives.bin_maxima(x, images, rows, columns)
    return xp.where(has_rows[:, None, :, None] & has_columns[:, None, None, :], maxima, 0.0)


def _bins(
    ctx: Context, first: Array, last: Array, length: int, bins: int
) -> tuple[tuple[Array, Array], Array]:
    """Along one axis: the start and stop of each bin, and whether it has any pixel."""
    xp = ctx.xp
    extent = xp.where(last > first, last - first + 1, 1.0)
    size = xp.divide(extent, bins)
    edges = size[:, None] * ctx.asarray(np.arange(bins + 1), extent.dtype)

    def within(edge: Array) -> Array:
        edge = edge + first[:, None]
        return xp.astype(xp.clip(xp.where(edge > 0, edge, 0.0), max=float(length)), ctx.index_dtype)

    start, stop = within(xp.floor(edges[:, :-1])), within(xp.ceil(edges[:, 1:]))
    is_filled = stop > start
    return (xp.where(is_filled, start, 0), xp.where(is_filled, stop, 1)), is_filled


@primitive
def bin_maxima(
    ctx: Context, x: Array, images: Array, rows: Sequence[Array], columns: Sequence[Array]
) -> Array:
    """max(x[image, :, top:bottom, left:right]) for each bin of each region. None is empty.

    `rows` is (top, bottom) and `columns` is (left, right), each as [regions, bins].
    """
    xp, pooled = ctx.xp, []
    for region in range(images.shape[0]):
        y = ctx.primitives.take(x, images[region], axis=0)
        for start, stop in (columns, rows):  # Each takes the last axis, and gives the second.
            at = xp.arange(y.shape[-1], dtype=start.dtype, device=ctx.device)
            is_in_bin = (start[region, :, None, None] <= at) & (at < stop[region, :, None, None])
            masked = xp.where(is_in_bin, y[:, None, ...], -xp.inf)
            y = xp.max(masked, axis=3)
        pooled.append(y)
    return xp.stack(pooled)


@contrib(
    "CropAndResize",
    "X: T, rois: T, batch_indices: int32, crop_size: int32 -> Y: T",
    {"T": FLOATS},
    exact_types=True,
)
def crop_and_resize(
    ctx: Context,
    x: Array,
    rois: Array,
    batch_indices: Array,
    crop_size: tuple[int, ...],
    mode: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Array:
    """Sample each box (y1, x1, y2, x2) at `crop_size` points, from corner to corner.

    0 and 1 are the centres of the first and the last pixel, and points beyond them give
    `extrapolation_value`. A single point lies in the middle. "nearest" rounds a half upward.
    """
    check_choice("mode", mode.lower(), ("bilinear", "nearest"))
    check_shape("X", x, ("N", "C", "H", "W"))
    check_shape("rois", rois, ("boxes", 4))
    check_shape("batch_indices", batch_indices, rois.shape[:1])
    if len(crop_size) != 2 or min(crop_size) < 1 or 0 in x.shape[2:]:
        raise InvalidArgumentError(
            f'"crop_size" is {list(crop_size)}, and "X" has the shape {list(x.shape)}. Give both a '
            "positive height and width."
        )
    xp, (batch, _, height, width) = ctx.xp, x.shape
    images = xp.astype(checked_indices(ctx, batch_indices, batch, negative=False), ctx.index_dtype)

    def along(axis: int) -> tuple[Array, Array, Array, Array]:
        """For each box and point: whether it is inside, the pixels around it, and the fraction."""
        start, end = rois[:, axis : axis + 1], rois[:, axis + 2 : axis + 3]
        count, last = crop_size[axis], x.shape[2 + axis] - 1
        steps = xp.arange(count, dtype=x.dtype, device=ctx.device)
        step = xp.divide((end - start) * last, ctx.asarray(max(count - 1, 1), x.dtype))
        at = xp.where(steps == count - 1, end * last, start * last + steps * step)
        at = (start + end) / 2 * last if count == 1 else at
        is_inside = (at >= 0) & (at <= last)
        at = xp.where(is_inside, at, 0.0)
        at = xp.floor(at + 0.5) if mode.lower() == "nearest" else at
        low = xp.astype(xp.floor(at), ctx.index_dtype)
        return is_inside, low, xp.astype(xp.ceil(at), ctx.index_dtype), at - xp.floor(at)

    rows_inside, top, bottom, down = (v[:, :, None, None] for v in along(0))
    columns_inside, left, right, across = (v[:, None, :, None] for v in along(1))
    pixels = pixel_rows(ctx, x)

    def along_row(row: Array) -> Array:
        first = (images[:, None, None, None] * height + row) * width
        a, b = (ctx.primitives.take(pixels, (first + i)[..., 0], axis=0) for i in (left, right))
        return xp.where(across == 0, a, a + (b - a) * across)

    upper, lower = along_row(top), along_row(bottom)
    y = xp.where(down == 0, upper, upper + (lower - upper) * down)
    y = xp.where(rows_inside & columns_inside, y, extrapolation_value)
    return xp.permute_dims(y, (0, 3, 1, 2))
