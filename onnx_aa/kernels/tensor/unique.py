"""NonZero and Unique, whose outputs have a size that depends on the data."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from operator import or_

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._kernel import kernel


@kernel("NonZero", since=9, halves=True, data_dependent=True, exact_types=True)
def non_zero(ctx: Context, x: Array) -> Array:
    """The coordinates of the elements that are not zero, as [rank, count] in row-major order."""
    xp, type_ = ctx.xp, ctx.input_types[0]
    is_set = x if type_ == DataType.BOOL else x != ("" if type_ == DataType.STRING else 0)
    count = _count(ctx, is_set)
    if not count or not x.ndim:
        return xp.zeros((x.ndim, count), dtype=ctx.index_dtype, device=ctx.device)
    return xp.stack(xp.nonzero(is_set))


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
    count = _count(ctx, is_first)
    starts = xp.nonzero(is_first)[0]
    indices = take(order, starts, axis=0)
    inverse = _ranks(ctx, order, is_first)
    counts = ctx.primitives.pad(starts, [(-1, 1)], value=size) - starts
    if not sorted and count > 1:
        arrival = xp.argsort(indices)
        indices, counts = take(indices, arrival, axis=0), take(counts, arrival, axis=0)
        inverse = take(xp.argsort(arrival), inverse, axis=0)
    return take(x, indices, axis=axis), indices, inverse, counts


def _count(ctx: Context, mask: Array) -> int:
    """Reading the size on the host also refuses a trace, which would bake it in."""
    return int(ctx.to_host(ctx.xp.count_nonzero(mask)))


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
    order = xp.argsort(keys[-1], stable=True)
    for key in keys[-2::-1]:
        order = take(order, xp.argsort(take(key, order, axis=0), stable=True), axis=0)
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
