"""Operators that read or write elements at positions which another tensor gives."""

from math import prod

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import as_numbers, is_at_least, smaller
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._checks import check_choice, check_shape, normalize_axis
from onnx_aa.kernels._indices import (
    check_element_indices,
    checked_indices,
    checked_range,
    normalize_indices,
    positions_along,
    reshape_along,
)
from onnx_aa.kernels._kernel import kernel
from onnx_aa.primitives.indexing import slice_axis
from onnx_aa.primitives.matmul import upcast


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
    size = smaller(input.shape[axis], condition.shape[0])
    if isinstance(condition, np.ndarray):
        chosen = ctx.asarray(np.flatnonzero(condition[: as_numbers([size], "to count them")[0]]))
    else:
        chosen = ctx.primitives.nonzero(slice_axis(ctx.to_device(condition), 0, 0, size))[0, :]
    return ctx.primitives.take(input, chosen, axis=axis)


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


_FOR_NUMBERS = ("none", "add", "mul", "max", "min", "mean")
_REDUCTIONS = {
    DataType.BOOL: ("none", "add", "mul", "max", "min"),
    DataType.STRING: ("none", "add", "max", "min"),
    DataType.COMPLEX64: ("none", "add", "mul"),
    DataType.COMPLEX128: ("none", "add", "mul"),
}


@kernel("Scatter", since=9, halves=True)
@kernel("ScatterElements", since=11, halves=True)
def scatter_elements(
    ctx: Context, data: Array, indices: Array, updates: Array, axis: int, reduction: str = "none"
) -> Array:
    """A copy of `data` in which y[indices[i, j], j] = updates[i, j], and likewise on any `axis`.

    A `reduction` combines each element with all of its updates. Without one, the last update wins.
    Negative indices count from the end.
    """
    axis = normalize_axis(axis, data.ndim)
    check_element_indices(data, indices, axis)
    check_shape("updates", updates, indices.shape)
    targets = normalize_indices(ctx, indices, data.shape[axis]) * prod(data.shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis and not is_at_least(1, size):
            stride = prod(data.shape[other + 1 :])
            targets = targets + positions_along(ctx, size, other, data.ndim) * stride
    return _scatter(ctx, data, targets, updates, data.ndim, reduction)


@kernel("ScatterND", since=11, halves=True)
def scatter_nd(
    ctx: Context, data: Array, indices: Array, updates: Array, reduction: str = "none"
) -> Array:
    """A copy of `data` in which y[*indices[i]] = updates[i], for each row of coordinates.

    A `reduction` combines each element with all of its updates. Without one, the last update wins.
    Negative indices count from the end.
    """
    if not indices.ndim or indices.shape[-1] > data.ndim:
        raise InvalidArgumentError(
            f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}. "
            f"Their last axis must hold at most {data.ndim} coordinates."
        )
    depth = indices.shape[-1]
    check_shape("updates", updates, (*indices.shape[:-1], *data.shape[depth:]))
    targets = ctx.primitives.flat_positions(indices, data.shape[:depth])
    return _scatter(ctx, data, targets, updates, depth, reduction)


def _scatter(
    ctx: Context, data: Array, targets: Array, updates: Array, depth: int, reduction: str
) -> Array:
    """Write at flat positions in the first `depth` axes."""
    xp, type_ = ctx.xp, ctx.input_types[0]
    if reduction not in (known := _REDUCTIONS.get(type_, _FOR_NUMBERS)):
        raise InvalidArgumentError(
            f'there is no reduction "{reduction}" of {type_.name.lower()} tensors. Choose from: '
            f"{', '.join(known)}."
        )
    if 0 in updates.shape:
        return data
    row = tuple(data.shape[depth:])
    x, updates = xp.reshape(data, (-1, *row)), xp.reshape(updates, (-1, *row))
    targets = xp.reshape(targets, (-1,))
    if type_ == DataType.BOOL and reduction != "none":  # Adding is or, and multiplying is and.
        x, updates = xp.astype(x, xp.uint8), xp.astype(updates, xp.uint8)
        reduction = "max" if reduction in ("add", "max") else "min"
    elif reduction != "none":
        x, updates = upcast(ctx, x), upcast(ctx, updates)
    if reduction == "mean":
        y = ctx.primitives.scatter_mean(x, targets, updates)
    else:
        y = ctx.primitives.scatter(x, targets, updates, reduction=reduction)
    return xp.reshape(y, data.shape)


@primitive
def scatter_mean(ctx: Context, x: Array, targets: Array, updates: Array) -> Array:
    """The mean of each row of `x` and the updates that target it. Integers are rounded down."""
    xp, type_ = ctx.xp, ctx.type_of(x)

    def total(own: Array, others: Array) -> Array:
        return ctx.primitives.scatter(own, targets, others, reduction="add")

    if type_.is_integer() and type_.bitwidth < 32:
        x, updates = xp.astype(x, ctx.index_dtype), xp.astype(updates, ctx.index_dtype)
    zeros = xp.zeros(x.shape[:1], dtype=targets.dtype, device=ctx.device)
    hits = total(zeros, xp.ones_like(targets))
    counts = reshape_along(ctx, xp.astype(hits + 1, x.dtype), 0, x.ndim)
    if not type_.is_integer():
        return xp.divide(total(x, updates), counts)
    # Quotients and remainders are summed apart, so that no sum wraps around.
    shares = ctx.primitives.take(counts, targets, axis=0)
    remainders = total(x % counts, updates % shares)
    return total(x // counts, updates // shares) + remainders // counts


@kernel("TensorScatter", since=24, halves=True)
def tensor_scatter(
    ctx: Context,
    past_cache: Array,
    update: Array,
    axis: int,
    mode: str,
    write_indices: Array | None = None,
) -> Array:
    """A copy of the cache in which y[b, ..., write_indices[b] + t, ...] = update[b, ..., t, ...].

    t runs along `axis`, and the indices are 0 by default. In the mode "circular", positions wrap
    around the cache's length.
    """
    xp, shape, rank = ctx.xp, past_cache.shape, past_cache.ndim
    axis = normalize_axis(axis, rank)
    if axis == 0:
        raise InvalidArgumentError("axis 0 is the batch. Give the axis of the sequence.")
    check_choice("mode", mode, ("linear", "circular"))
    check_shape("update", update, (*shape[:axis], "length", *shape[axis + 1 :]))
    check_shape("write_indices", write_indices, shape[:1])
    capacity, length = shape[axis], update.shape[axis]
    if is_at_least(length, capacity + 1):
        raise InvalidArgumentError(
            f"an update of length {length} does not fit a cache of length {capacity}. Enlarge the "
            "cache."
        )
    if 0 in update.shape:
        return past_cache

    # Each position of the cache looks up the one of the update that lands on it.
    sources = positions_along(ctx, capacity, axis, rank)
    if write_indices is not None:
        if mode == "linear":
            write_indices = checked_range(ctx, "write_indices", write_indices, 0, capacity - length)
        starts = reshape_along(ctx, write_indices, 0, rank)
        sources = sources - starts if mode == "linear" else (sources - starts % capacity) % capacity
    is_written = (sources >= 0) & (sources < length)
    if length > 1:
        update = ctx.primitives.take_along_axis(update, xp.where(is_written, sources, 0), axis=axis)
    return xp.where(is_written, update, past_cache)
