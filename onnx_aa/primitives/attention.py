"""Scaled dot-product attention, and its steps for operators that put something between them."""

from __future__ import annotations

from math import inf

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.matmul import upcast


@primitive
def attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float,
    is_causal: bool = False,
) -> Array:
    """`softmax(scale * q @ k.mT + mask) @ v` for [batch, heads, length, size] arrays of one dtype.

    Adjacent query heads share a head of `k` and `v` where those have fewer. `mask` broadcasts to
    the scores; a boolean one is true where a key is seen. With `is_causal`, query i sees no key
    after key i. A query that sees no key gives zeros.
    """
    scores = scores_of(ctx, q, k, scale)
    mask = both_masks(ctx, mask, causal_mask(ctx, q, k)) if is_causal else mask
    bias = None if mask is None else as_bias(ctx, mask, scores)
    weights = ctx.primitives.masked_softmax(scores if bias is None else scores + bias, bias)
    return ctx.xp.astype(grouped_matmul(ctx, weights, upcast(ctx, v)), q.dtype, copy=False)


@primitive
def extend_cache(ctx: Context, past: Array, new: Array) -> Array:
    """Join [batch, heads, length, size] arrays of one dtype along their lengths.

    An override may give the result room for later rows, and fill that when the result comes back
    as `past`. Nothing that is done to either array may change the other.
    """
    return ctx.xp.concat([past, new], axis=2)


def scores_of(ctx: Context, q: Array, k: Array, scale: float) -> Array:
    """`scale * q @ k.mT`, in float32 for halves."""
    return grouped_matmul(ctx, upcast(ctx, q) * scale, ctx.xp.matrix_transpose(upcast(ctx, k)))


def causal_mask(ctx: Context, q: Array, k: Array) -> Array:
    """Whether each query sees each key, where query i sees keys 0 to i."""
    queries, keys = (ctx.xp.arange(x.shape[2], device=ctx.device) for x in (q, k))
    return keys <= queries[:, None]


def grouped_matmul(ctx: Context, a: Array, b: Array) -> Array:
    """Multiply [batch, heads, m, k] by [batch, groups, k, n], a group for each run of heads."""
    batch, heads, rows, depth = a.shape
    groups = b.shape[1]
    if groups == heads:
        return ctx.primitives.matmul(a, b)
    stacked = ctx.xp.reshape(a, (batch, groups, heads // groups * rows, depth))
    return ctx.xp.reshape(ctx.primitives.matmul(stacked, b), (batch, heads, rows, b.shape[-1]))


def both_masks(ctx: Context, mask: Array | None, seen: Array | None) -> Array | None:
    """A boolean or additive mask that also hides the keys where `seen` is false."""
    if mask is None or seen is None:
        return seen if mask is None else mask
    return mask & seen if mask.dtype == ctx.xp.bool else ctx.xp.where(seen, mask, -inf)


def as_bias(ctx: Context, mask: Array, scores: Array) -> Array:
    """A boolean or additive mask as something to add to the scores."""
    xp = ctx.xp
    if mask.dtype != xp.bool:
        return xp.astype(mask, scores.dtype, copy=False)
    return xp.where(mask, xp.zeros((), dtype=scores.dtype, device=ctx.device), -inf)


def sees_nothing(ctx: Context, bias: Array) -> Array:
    """For each query, whether an additive mask hides every key. The keys' axis is kept."""
    return ctx.xp.all(bias == -inf, axis=-1 if bias.ndim else None, keepdims=True)


@primitive
def masked_softmax(ctx: Context, scores: Array, bias: Array | None) -> Array:
    """The softmax of scores that include `bias`; zeros where the bias hides every key."""
    if bias is None:
        return ctx.primitives.softmax(scores, axis=-1)
    is_empty = sees_nothing(ctx, bias)
    weights = ctx.primitives.softmax(ctx.xp.where(is_empty, 0.0, scores), axis=-1)
    return ctx.xp.where(is_empty, 0.0, weights)
