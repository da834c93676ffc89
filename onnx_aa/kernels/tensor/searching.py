"""Where the extreme, nonzero or distinct elements are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from operator import or_

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import expect_at_least, has_negative
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import move_axis, normalize_axis
from onnx_aa.kernels._kernel import kernel


@kernel("ArgMax")
def arg_max(
    ctx: Context, data: Array, axis: int, keepdims: bool, select_last_index: bool = False
) -> Array:
    """The index of the largest element along `axis`. NaN counts as the largest.

    A tie gives the first index, or the last with `select_last_index`.
    """
    return _locate(ctx, ctx.xp.argmax, data, axis, keepdims, select_last_index)


@kernel("ArgMin")
def arg_min(
    ctx: Context, data: Array, axis: int, keepdims: bool, select_last_index: bool = False
) -> Array:
    """The index of the smallest element along `axis`. NaN counts as the smallest.

    A tie gives the first index, or the last with `select_last_index`.
    """
    return _locate(ctx, ctx.xp.argmin, data, axis, keepdims, select_last_index)


def _locate(
    ctx: Context, find_first: Callable[..., Array], x: Array, axis: int, keepdims: bool, last: bool
) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if x.shape[axis] == 0:
        raise InvalidArgumentError(
            f"axis {axis} of the shape {list(x.shape)} is empty, so there is no index to return. "
            "Give it at least one element."
        )
    if not last:
        return find_first(x, axis=axis, keepdims=keepdims)
    from_end = find_first(ctx.xp.flip(x, axis=axis), axis=axis, keepdims=keepdims)
    return -from_end + (x.shape[axis] - 1)


@kernel("TopK")
def top_k(
    ctx: Context, x: Array, k: int, axis: int, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    """The k largest elements along `axis`, or else the k smallest, and their indices.

    The most extreme comes first, even with sorted=0. Ties give the lower index first, and NaN is
    larger than all else.
    """
    xp, axis = ctx.xp, normalize_axis(axis, x.ndim)
    if has_negative([k, x.shape[axis] - k]):
        raise InvalidArgumentError(
            f"k is {k}, but axis {axis} of the shape {list(x.shape)} has {x.shape[axis]} elements. "
            f"Choose k from 0 to {x.shape[axis]}."
        )
    expect_at_least(x.shape[axis], k, f"TopK's axis has fewer than {k} elements.")
    rows = move_axis(xp, x, axis, -1)
    indices = move_axis(xp, ctx.primitives.top_k(rows, k, largest=largest), -1, axis)
    return ctx.primitives.take_along_axis(x, indices, axis=axis), indices


@kernel("NonZero", since=9, halves=True, data_dependent=True, exact_types=True)
def non_zero(ctx: Context, x: Array) -> Array:
    """The coordinates of the elements that are not zero, as [rank, count] in row-major order."""
    type_ = ctx.input_types[0]
    is_set = x if type_ == DataType.BOOL else x != ("" if type_ == DataType.STRING else 0)
    return ctx.primitives.nonzero(is_set)


@kernel("Unique", since=11, data_dependent=True, exact_types=True)
def unique(ctx: Context, x: Array, sorted: bool, axis: int | None = None) -> tuple[Array, ...]:
    """The distinct elements of `x`, or its distinct slices along `axis`.

    They ascend if `sorted`, and else come in the order of their first occurrence. NaN equals NaN.
    The other outputs are each one's first position in `x`, each element's position among them, and
    how often each occurs.
    """
    xp, take = ctx.xp, ctx.primitives.take
    if axis is None:
        x, axis = xp.reshape(x, (prod(x.shape),)), 0
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    if size == 0:
        return x, *(xp.zeros(0, dtype=ctx.index_dtype, device=ctx.device) for _ in range(3))

    slices = xp.permute_dims(x, (axis, *range(axis), *range(axis + 1, x.ndim)))
    order, is_first = _sort(ctx, _slice_keys(ctx, slices))
    starts = ctx.primitives.nonzero(is_first)[0, :]
    indices = take(order, starts, axis=0)
    inverse = _ranks(ctx, order, is_first)
    counts = ctx.primitives.pad(starts, [(-1, 1)], value=size) - starts
    if not sorted:
        arrival = xp.argsort(indices)
        indices, counts = take(indices, arrival, axis=0), take(counts, arrival, axis=0)
        inverse = take(xp.argsort(arrival), inverse, axis=0)
    return take(x, indices, axis=axis), indices, inverse, counts


def _slice_keys(ctx: Context, x: Array) -> Sequence[Array]:
    """Vectors that sort as the slices `x[i, ...]` do, element by element."""
    xp, type_ = ctx.xp, ctx.type_of(x)
    size, width = x.shape[0], prod(x.shape[1:])
    if width == 0:
        return [xp.zeros(size, dtype=ctx.index_dtype, device=ctx.device)]
    flat = xp.reshape(x, (-1,))
    if type_ in (DataType.COMPLEX64, DataType.COMPLEX128):
        keys = [xp.real(flat), xp.imag(flat)]
    else:
        keys = [xp.astype(flat, xp.uint8) if type_ == DataType.BOOL else flat]
    while width > 1:  # Each pass halves the width: two neighbours become the keys of one element.
        ranks = xp.reshape(_ranks(ctx, *_sort(ctx, keys)), (size, width))
        pairs = xp.reshape(ctx.primitives.pad(ranks, [(0, 0), (0, width % 2)]), (-1, 2))
        keys, width = [pairs[:, 0], pairs[:, 1]], (width + 1) // 2
    return keys


def _sort(ctx: Context, keys: Sequence[Array]) -> tuple[Array, Array]:
    """The stable order by these keys, and in it the first of each run of equals. NaN equals NaN."""
    xp, take = ctx.xp, ctx.primitives.take
    order = ctx.primitives.sort_order(keys[-1])
    for key in keys[-2::-1]:
        order = take(order, ctx.primitives.sort_order(take(key, order, axis=0)), axis=0)
    changes = []
    for key in keys:
        ordered = take(key, order, axis=0)
        previous = xp.roll(ordered, 1)
        both_nan = (ordered != ordered) & (previous != previous)
        changes.append((ordered != previous) & ~both_nan)
    is_start = xp.arange(order.shape[0], device=ctx.device) == 0
    return order, reduce(or_, changes, is_start)


def _ranks(ctx: Context, order: Array, is_first: Array) -> Array:
    """For each element in its original place, how many distinct ones are smaller."""
    xp = ctx.xp
    ranks = xp.cumulative_sum(xp.astype(is_first, ctx.index_dtype)) - 1
    return ctx.primitives.take(ranks, xp.argsort(order), axis=0)
