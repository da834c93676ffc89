"""Reading, padding and writing by index, and the indices of the largest elements."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.symbols import (
    as_numbers,
    has_symbols,
    is_at_least,
    is_zero,
    larger,
    simplified,
    smaller,
)
from onnx_aa.core.value_types import Array


def slice_axis(x: Array, axis: int, start: int, stop: int) -> Array:
    """`x[start:stop]` along a non-negative axis, for bounds that lie within it."""
    if is_zero(simplified(x.shape[axis] - (stop - start))):
        return x
    span = slice(0, 0) if is_at_least(start, stop) else slice(start, stop)
    return x[(*(slice(None),) * axis, span, ...)]


@primitive
def take(ctx: Context, x: Array, indices: Array, *, axis: int) -> Array:
    """Replace `axis` by the axes of `indices`, which are in range and may be negative."""
    xp, axis = ctx.xp, axis % x.ndim
    if indices.dtype != ctx.index_dtype:  # Under `vmap`, torch 2.4 takes no other.
        indices = xp.astype(indices, ctx.index_dtype)
    if indices.ndim == 1:
        return xp.take(x, indices, axis=axis)
    taken = xp.take(x, xp.reshape(indices, (-1,)), axis=axis)
    return xp.reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@primitive
def take_along_axis(ctx: Context, x: Array, indices: Array, *, axis: int) -> Array:
    """y[i, j] = x[indices[i, j], j], and likewise on any `axis`. The other axes broadcast."""
    return ctx.xp.take_along_axis(x, indices, axis=axis)


@primitive
def pad(
    ctx: Context,
    x: Array,
    pads: Sequence[tuple[int, int]],
    *,
    mode: str = "constant",
    value: Array | float = 0,
) -> Array:
    """Add (before, after) elements to each axis. Negative amounts remove some, and do so first.

    `mode` is constant, edge, reflect or wrap. `value` is a Python scalar, or a 0-d array of the
    dtype of `x`.
    """
    for axis, (before, after) in enumerate(pads):
        size = x.shape[axis]
        total = before + size + after
        if not (is_at_least(before, 0) and is_at_least(after, 0)):
            start, stop = smaller(larger(-before, 0), size), larger(size + smaller(after, 0), 0)
            x = slice_axis(x, axis, start, stop)
            before = smaller(larger(before, 0), total)
            after = total - before - x.shape[axis]
        if is_zero(before) and is_zero(after):
            continue
        if mode == "constant":
            parts = [_border(ctx, x, axis, before, value), x, _border(ctx, x, axis, after, value)]
            x = ctx.xp.concat([part for part in parts if not is_zero(part.shape[axis])], axis=axis)
        else:
            sources = ctx.primitives.pad_sources(x.shape[axis], before, after, mode)
            x = ctx.primitives.take(x, sources, axis=axis)
    return x


def _border(ctx: Context, x: Array, axis: int, width: int, value: Array | float) -> Array:
    shape = (*x.shape[:axis], width, *x.shape[axis + 1 :])
    if hasattr(value, "shape"):
        return ctx.xp.broadcast_to(value, shape)
    return ctx.xp.full(shape, value, dtype=x.dtype, device=ctx.device)


@primitive
def pad_sources(ctx: Context, size: int, before: int, after: int, mode: str) -> Array:
    """For each position of a padded axis, the one that it copies."""
    is_symbolic = has_symbols((size, before, after))
    xp, where = (ctx.xp, {"device": ctx.device}) if is_symbolic else (np, {})
    positions = xp.arange(before + size + after, **where) - before
    if mode == "wrap":
        sources = positions % size
    elif mode == "edge":
        sources = xp.where(positions < 0, 0, xp.where(positions < size, positions, size - 1))
    else:
        period = larger(2 * (size - 1), 1)
        sources = xp.minimum(positions % period, -positions % period)
    return sources if is_symbolic else ctx.asarray(sources)


@primitive
def scatter(
    ctx: Context, x: Array, indices: Array, updates: Array, *, reduction: str = "none"
) -> Array:
    """A copy of `x` with row `updates[i]` written at row `indices[i]`, which is not negative.

    The reductions add, mul, max and min combine a row with all its updates, in the dtype of `x`
    (not bool), and pass NaN on. Under none, the last update wins.
    """
    xp, take = ctx.xp, ctx.primitives.take
    if indices.shape[0] == 0:
        return x
    # The standard cannot write by index. So the updates are sorted, and each row looks up its own.
    order = xp.argsort(indices, stable=True)
    targets = take(indices, order, axis=0)
    rows = xp.arange(x.shape[0], dtype=indices.dtype, device=ctx.device)
    last = xp.searchsorted(targets, rows, side="right") - 1
    is_hit = _by_row(ctx, take(targets, last, axis=0) == rows, x)
    if reduction == "none":
        return xp.where(is_hit, take(updates, take(order, last, axis=0), axis=0), x)
    totals = _running_totals(ctx, targets, take(updates, order, axis=0), reduction)
    return xp.where(is_hit, _combine(ctx, x, take(totals, last, axis=0), is_hit, reduction), x)


def _running_totals(ctx: Context, targets: Array, updates: Array, reduction: str) -> Array:
    """Combine each update with all before it that have its target, doubling the reach each pass."""
    xp, take, count = ctx.xp, ctx.primitives.take, targets.shape[0]
    positions = xp.arange(count, dtype=ctx.index_dtype, device=ctx.device)
    (most,) = as_numbers([count], "of updates to combine")
    for step in range((most - 1).bit_length()):
        earlier = positions - 2**step
        is_same = _by_row(
            ctx, (earlier >= 0) & (take(targets, earlier, axis=0) == targets), updates
        )
        combined = _combine(ctx, take(updates, earlier, axis=0), updates, is_same, reduction)
        updates = xp.where(is_same, combined, updates)
    return updates


def _combine(ctx: Context, first: Array, second: Array, is_used: Array, reduction: str) -> Array:
    xp = ctx.xp
    if reduction == "mul":  # An infinite factor of an unused product would make gradients NaN.
        return xp.where(is_used, first, 1) * xp.where(is_used, second, 1)
    return {"add": xp.add, "max": xp.maximum, "min": xp.minimum}[reduction](first, second)


def _by_row(ctx: Context, mask: Array, like: Array) -> Array:
    return ctx.xp.reshape(mask, (mask.shape[0], *(1,) * (like.ndim - 1)))


@primitive
def nonzero(ctx: Context, mask: Array) -> Array:
    """The coordinates of the true elements, as [rank, count] in row-major order."""
    xp = ctx.xp
    count = int(ctx.to_host(xp.count_nonzero(mask)))  # This also refuses a trace.
    if not count or not mask.ndim:
        return xp.zeros((mask.ndim, count), dtype=ctx.index_dtype, device=ctx.device)
    return xp.stack(xp.nonzero(mask))


@primitive
def sort_order(ctx: Context, x: Array, *, descending: bool = False) -> Array:
    """The indices that sort the last axis. Ties keep their order, and NaN is the largest."""
    xp = ctx.xp
    if not ctx.type_of(x).is_floating_point():
        return xp.argsort(x, descending=descending, stable=True)
    # The standard leaves open where NaN goes, and CUDA sorts it by its sign bit.
    is_nan, along = xp.isnan(x), ctx.primitives.take_along_axis
    order = xp.argsort(xp.where(is_nan, 0.0, x), descending=descending, stable=True)
    groups = along(xp.astype(is_nan, xp.uint8), order, axis=-1)
    return along(order, xp.argsort(groups, descending=descending, stable=True), axis=-1)


@primitive
def top_k(ctx: Context, x: Array, k: int, *, largest: bool) -> Array:
    """The indices of the k most extreme elements along the last axis, the most extreme first.

    Ties give the lower index first, and NaN is larger than everything else.
    """
    order = ctx.primitives.sort_order(x, descending=largest)
    if has_symbols((k, x.shape[-1])):  # A slice would have the smaller of the two as its size.
        return ctx.primitives.take(order, ctx.xp.arange(k, device=ctx.device), axis=-1)
    return order[..., :k]
