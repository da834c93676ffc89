"""Operators that read elements at positions which another tensor gives."""

from math import prod

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    as_numbers,
    smaller,
)
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._indices import (
    check_element_indices,
    checked_indices,
    checked_range,
    positions_along,
    reshape_along,
)
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.primitives.indexing import slice_axis


@kernel("Gather", halves=True)
def gather(ctx: Context, data: Array, indices: Array, axis: int) -> Array:
    """y[i..., j..., k...] = data[i..., indices[j...], k...], where i spans the axes before `axis`.

    Negative indices count from the end. One that is out of range is an error.
    """
    axis = normalize_axis(axis, data.ndim)
    indices = checked_indices(ctx, indices, data.shape[axis])
    return ctx.primitives.take(data, indices, axis=axis)


@kernel("GatherElements", since=11, halves=True)
def gather_elements(ctx: Context, data: Array, indices: Array, axis: int) -> Array:
    """y[i, j] = data[indices[i, j], j], and likewise on any `axis` and at any rank.

    Negative indices count from the end. One that is out of range is an error.
    """
    xp, axis = ctx.xp, normalize_axis(axis, data.ndim)
    check_element_indices(data, indices, axis)
    indices = checked_indices(ctx, indices, data.shape[axis])
    for other, size in enumerate(indices.shape):
        if other != axis:  # Smaller indices cover a corner of the data, and do not broadcast.
            data = slice_axis(data, other, 0, size)
    return ctx.primitives.take_along_axis(
        data, xp.astype(indices, ctx.index_dtype, copy=False), axis=axis
    )


@kernel("GatherND", since=11, halves=True)
def gather_nd(ctx: Context, data: Array, indices: Array, batch_dims: int = 0) -> Array:
    """y[b..., i...] = data[b..., *indices[b..., i...]], where b spans the first `batch_dims` axes.

    The last axis of `indices` holds coordinates. Negative ones count from the end.
    """
    xp, shape = ctx.xp, tuple(data.shape)
    batch = shape[:batch_dims]
    if not (
        0 <= batch_dims < min(data.ndim, indices.ndim)
        and indices.shape[:batch_dims] == batch
        and 1 <= indices.shape[-1] <= data.ndim - batch_dims
    ):
        raise InvalidArgumentError(
            f"indices of shape {list(indices.shape)} do not fit data of shape {list(shape)} with "
            f"batch_dims={batch_dims}. Both must begin with the batch axes, and the last axis of "
            "the indices must hold a coordinate for one or more of the data's further axes."
        )
    indexed = shape[batch_dims : batch_dims + indices.shape[-1]]
    rows = ctx.primitives.flat_positions(indices, indexed)
    if batch:
        items = xp.arange(prod(batch), dtype=ctx.index_dtype, device=ctx.device)
        rows = rows + xp.reshape(items, batch + (1,) * (rows.ndim - batch_dims)) * prod(indexed)
    table = xp.reshape(data, (prod(batch + indexed), *shape[len(batch + indexed) :]))
    return ctx.primitives.take(table, rows, axis=0)


@kernel("Compress", since=9, halves=True)
def compress(ctx: Context, input: Array, condition: HostArray, axis: int | None = None) -> Array:
    """The slices along `axis` at which `condition` is true, or such elements of the flat input.

    Slices past the end of `condition` are dropped.
    """
    check_shape("condition", condition, ("length",))
    if axis is None:
        input, axis = ctx.xp.reshape(input, (prod(input.shape),)), 0
    axis = normalize_axis(axis, input.ndim)
    (size,) = as_numbers([smaller(input.shape[axis], len(condition))], "to count what is chosen")
    chosen = np.flatnonzero(condition[:size])
    return ctx.primitives.take(input, ctx.asarray(chosen), axis=axis)


@kernel("ReverseSequence", since=10, halves=True)
def reverse_sequence(
    ctx: Context, input: Array, sequence_lens: Array, batch_axis: int, time_axis: int
) -> Array:
    """Reverse the first sequence_lens[b] steps of each item b, and leave the rest in place."""
    xp, rank = ctx.xp, input.ndim
    if rank < 2 or {batch_axis, time_axis} != {0, 1}:
        raise InvalidArgumentError(
            f"batch_axis={batch_axis} and time_axis={time_axis} do not fit the shape "
            f"{list(input.shape)}. One must be its axis 0, and the other its axis 1."
        )
    check_shape("sequence_lens", sequence_lens, (input.shape[batch_axis],))
    sequence_lens = checked_range(ctx, "sequence_lens", sequence_lens, 0, input.shape[time_axis])
    if 0 in input.shape:
        return input
    lengths = reshape_along(ctx, sequence_lens, batch_axis, rank)
    times = positions_along(ctx, input.shape[time_axis], time_axis, rank)
    sources = xp.where(times < lengths, lengths - 1 - times, times)
    return ctx.primitives.take_along_axis(input, sources, axis=time_axis)
