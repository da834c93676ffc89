"""Operators that write elements at positions which another tensor gives."""

from math import prod

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    is_at_least,
)
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._indices import (
    check_element_indices,
    checked_range,
    normalize_indices,
    positions_along,
    reshape_along,
)
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.primitives.matmul import widen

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
        x, updates = widen(ctx, x), widen(ctx, updates)
    if reduction == "mean":
        y = _scatter_mean(ctx, x, targets, updates)
    else:
        y = ctx.primitives.scatter(x, targets, updates, reduction=reduction)
    return xp.reshape(y, data.shape)


def _scatter_mean(ctx: Context, x: Array, targets: Array, updates: Array) -> Array:
    xp, type_ = ctx.xp, ctx.type_of(x)

    def total(own: Array, others: Array) -> Array:
        return ctx.primitives.scatter(own, targets, others, reduction="add")

    if type_.is_integer() and type_.bitwidth < 32:
        x, updates = xp.astype(x, ctx.index_dtype), xp.astype(updates, ctx.index_dtype)
    zeros = xp.zeros(x.shape[:1], dtype=targets.dtype, device=ctx.device)
    hits = total(zeros, xp.ones_like(targets))
    counts = reshape_along(ctx, xp.astype(hits + 1, x.dtype), 0, x.ndim)
    shares = ctx.primitives.take(counts, targets, axis=0)
    # The sum may overflow where the mean does not. Dividing first avoids that.
    if type_.is_integer():
        remainders = total(x % counts, updates % shares)
        return total(x // counts, updates // shares) + remainders // counts
    mean = xp.divide(total(x, updates), counts)
    return xp.where(xp.isfinite(mean), mean, total(x / counts, updates / shares))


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
