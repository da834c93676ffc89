"""Pooling over regions of interest: RoiAlign and MaxRoiPool."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.primitives.grid_sample import pixel_rows

_CHUNK = 2**21
"""How many elements RoiAlign gathers at a time. A detector's regions would take gigabytes."""


@kernel(
    "RoiAlign",
    since=10,
    data_dependent=True,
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
    """Only a `sampling_ratio` of 0 reads the regions on the host. Any other can be traced."""
    xp, bins, transformation = ctx.xp, (output_height, output_width), coordinate_transformation_mode
    check_choice("mode", mode, ("avg", "max"))
    check_choice(
        "coordinate_transformation_mode", transformation, ("half_pixel", "output_half_pixel")
    )
    check_shape("rois", rois, ["num_rois", 4])
    check_shape("batch_indices", batch_indices, [rois.shape[0]])
    shape = _pooled_shape(ctx, x, rois, bins)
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
        y = _align(ctx, rows, x.shape, regions, bins, (sampling_ratio,) * 2, mode)
    else:
        y = _align_adaptively(ctx, rows, x.shape, regions, bins, mode)
    return xp.permute_dims(y, (0, 3, 1, 2))


def _pooled_shape(ctx: Context, x: Array, rois: Array, bins: Sequence[int]) -> tuple[int, ...]:
    check_shape("X", x, ["N", "C", "H", "W"])
    if len(bins) != 2 or min(bins) < 1:
        raise InvalidArgumentError(
            f"cannot pool a region into {list(bins)} bins. Give a positive height and width."
        )
    shape = (rois.shape[0], x.shape[1], *bins)
    ctx.reserve(shape, x.dtype)
    return shape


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
        parts.append(_align(ctx, rows, shape, chosen, bins, tuple(map(int, samples)), mode))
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


def _align(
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
    ctx.reserve([count, *bins, taps], ctx.index_dtype)
    ctx.reserve([taps, channels], rows.dtype)

    ys, y_weights = _bin_taps(ctx, starts[:, 1], extents[:, 1], height, bins[0], samples[0])
    xs, x_weights = _bin_taps(ctx, starts[:, 0], extents[:, 0], width, bins[1], samples[1])
    ys = (ys + images[:, None, None] * height) * width
    indices = xp.reshape(ys[:, :, None, :, None] + xs[:, None, :, None, :], (-1, taps))
    weights = xp.reshape(
        y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :], (-1, taps)
    )

    def pool(span: slice) -> Array:
        pixels = ctx.primitives.take(rows, indices[span, :], axis=0)
        if mode == "avg":
            sums = ctx.primitives.matmul(weights[span, None, :], pixels)[:, 0, :]
            return ctx.xp.divide(sums, prod(samples))
        # The largest weighted corner, not the largest sample: ONNX's own test case expects this.
        return ctx.primitives.extreme(pixels * weights[span, :, None], largest=True, axis=1)

    total = indices.shape[0]
    is_traced = ctx.is_traced(rows) or ctx.is_traced(weights)  # A trace would unroll the chunks.
    step = total if is_traced else max(_CHUNK // (taps * channels), 1)
    parts = [pool(slice(first, min(first + step, total))) for first in range(0, total, step)]
    return xp.reshape(xp.concat(parts), pooled)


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


@kernel("MaxRoiPool")
def max_roi_pool(
    ctx: Context, x: Array, rois: Array, pooled_shape: tuple[int, ...], spatial_scale: float
) -> Array:
    xp = ctx.xp
    check_shape("rois", rois, ["num_rois", 5])
    shape = _pooled_shape(ctx, x, rois, pooled_shape)
    images = xp.astype(rois[:, 0], ctx.index_dtype)
    images = checked_indices(ctx, images, x.shape[0], negative=False)
    if 0 in shape or 0 in x.shape:
        return xp.zeros(shape, dtype=x.dtype, device=ctx.device)

    # Bins differ in size, but each is covered by four overlapping blocks whose sides are powers of
    # two. With the maxima of all such blocks in a table, no shape depends on the regions.
    batch, channels, height, width = x.shape
    ctx.reserve([height.bit_length(), width.bit_length(), *x.shape], x.dtype)
    pixels = xp.reshape(pixel_rows(ctx, x), (batch, height, width, channels))
    table = _block_maxima(ctx, _block_maxima(ctx, pixels, axis=2), axis=1)

    scaled = rois[:, 1:] * spatial_scale
    corners = xp.trunc(xp.where(scaled < 0, scaled - 0.5, scaled + 0.5))
    ys, has_rows = _covering_blocks(ctx, corners[:, 1], corners[:, 3], height, pooled_shape[0])
    xs, has_columns = _covering_blocks(ctx, corners[:, 0], corners[:, 2], width, pooled_shape[1])
    ys = (ys + images[:, None] * table.shape[1]) * table.shape[2]
    blocks = ys[:, None, :, :, None] + xs[None, :, :, None, :]
    maxima = ctx.primitives.take(xp.reshape(table, (-1, channels)), blocks, axis=0)
    is_filled = has_rows[:, :, None, None] & has_columns[:, None, :, None]
    pooled = ctx.primitives.extreme(maxima, largest=True, axis=(0, 1))
    return xp.permute_dims(xp.where(is_filled, pooled, 0.0), (0, 3, 1, 2))


def _block_maxima(ctx: Context, x: Array, axis: int) -> Array:
    """The maxima of the 1, 2, 4, ... elements from each position on, joined along the axis."""
    length, levels = x.shape[axis], [x]
    for level in range(length.bit_length() - 1):
        ahead = ctx.asarray(np.minimum(np.arange(length) + 2**level, length - 1))
        levels.append(ctx.xp.maximum(levels[-1], ctx.primitives.take(levels[-1], ahead, axis=axis)))
    return ctx.xp.concat(levels, axis=axis)


def _covering_blocks(
    ctx: Context, first: Array, last: Array, length: int, bins: int
) -> tuple[Array, Array]:
    """Along one axis: the two blocks that cover each bin, and whether the bin has any pixel."""
    xp = ctx.xp
    extent = xp.where(last > first, last - first + 1, 1.0)
    size = xp.divide(extent, bins)
    edges = size[:, None] * ctx.asarray(np.arange(bins + 1), extent.dtype)

    def within(edge: Array) -> Array:
        edge = edge + first[:, None]
        return xp.astype(xp.clip(xp.where(edge > 0, edge, 0.0), max=float(length)), ctx.index_dtype)

    start, stop = within(xp.floor(edges[:, :-1])), within(xp.ceil(edges[:, 1:]))
    is_filled = stop > start
    start, stop = xp.where(is_filled, start, 0), xp.where(is_filled, stop, 1)
    levels = np.array([0, *(size.bit_length() - 1 for size in range(1, length + 1))])
    level = ctx.primitives.take(ctx.asarray(levels), stop - start, axis=0)
    side = ctx.primitives.take(ctx.asarray(2**levels), stop - start, axis=0)
    return xp.stack([start, stop - side]) + level * length, is_filled
