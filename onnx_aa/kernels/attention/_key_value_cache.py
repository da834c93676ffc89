"""GroupQueryAttention's cache. Positions are [batch, 1, 1, 1], as each item has its own."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels.attention._heads import positions


def write_cache(
    ctx: Context,
    pasts: tuple[Array | None, Array | None],
    news: tuple[Array, Array],
    starts: Array,
    total: int,
) -> list[Array]:
    """For keys and values: each item's past rows up to its start, its new rows, and zeros."""
    xp = ctx.xp
    batch, heads, count, _ = news[0].shape
    stored = 0 if pasts[0] is None else pasts[0].shape[2]
    capacity = max(stored, total)
    if stored == 0 and capacity == count:
        return list(news)
    ctx.reserve((batch, heads, capacity, news[0].shape[3]), news[0].dtype)
    starts = checked_indices(ctx, starts, stored + 1, negative=False)

    # Each row of the result is a row of: past, new, and one of zeros.
    position, starts, length = positions(ctx, capacity), starts[..., 0], stored + count + 1
    later = xp.where(position < starts + count, position - starts + stored, length - 1)
    first_rows = xp.reshape(positions(ctx, batch * heads) * length, (batch, heads, 1))
    rows = first_rows + xp.where(position < starts, position, later)
    caches = []
    for past, new in zip(pasts, news, strict=True):
        blank = xp.zeros((batch, heads, 1, new.shape[3]), dtype=new.dtype, device=ctx.device)
        joined = xp.concat([x for x in (past, new, blank) if x is not None], axis=2)
        joined = xp.reshape(joined, (batch * heads * length, new.shape[3]))
        caches.append(ctx.primitives.take(joined, rows, axis=0))
    return caches


def evicted(ctx: Context, tokens: Array, capacity: int, window: int) -> Array:
    """How many of so many tokens a sliding cache has dropped, and so the position of its row 0.

    When it is full, it drops all that lies before the window at once.
    """
    step = capacity - window + 1
    return ctx.xp.where(tokens > capacity, (tokens - window) // step * step, 0)


def shifted(ctx: Context, x: Array, first: Array, count: int, axis: int) -> Array:
    """For each item, `count` slices from `first` on. Past the end, the last one repeats."""
    xp, batch, size = ctx.xp, first.shape[0], x.shape[axis]
    along = first + xp.reshape(positions(ctx, count), (count, *(1,) * (3 - axis)))
    shape = [batch, *x.shape[1:]]
    x = xp.broadcast_to(x, tuple(shape))
    shape[axis] = count
    along = xp.broadcast_to(xp.where(along < size, along, size - 1), tuple(shape))
    return ctx.primitives.take_along_axis(x, along, axis=axis)
