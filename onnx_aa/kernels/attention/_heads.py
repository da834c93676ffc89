"""What the attention operators share. Heads are laid out as [batch, heads, length, size]."""

from __future__ import annotations

from enum import IntEnum

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import as_numbers, is_at_least
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._checks import check_shape, check_together
from onnx_aa.primitives.attention import as_bias, both_masks, grouped_matmul, scores_of
from onnx_aa.primitives.matmul import upcast


class Stage(IntEnum):
    """How far the scores have come, as Attention's `qk_matmul_output_mode` numbers it."""

    PRODUCT = 0
    CAPPED = 1
    MASKED = 2
    WEIGHTS = 3


def head_size(name: str, x: Array, heads: int | None) -> int:
    """The size of each head in [batch, length, heads * size]."""
    check_shape(name, x, ("batch", "length", "hidden"))
    if not heads or heads < 0 or x.shape[2] % heads:
        raise InvalidArgumentError(
            f'"{name}" has the shape {list(x.shape)}, and the number of its heads is '
            f"{'not given' if heads is None else heads}. Give one that divides {x.shape[2]}."
        )
    return as_numbers([x.shape[2] // heads], "for the size of a head")[0]


def split_heads(ctx: Context, name: str, x: Array, heads: int | None) -> Array:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    size = head_size(name, x, heads)
    return ctx.xp.permute_dims(ctx.xp.reshape(x, (*x.shape[:2], heads, size)), (0, 2, 1, 3))


def merge_heads(ctx: Context, x: Array) -> Array:
    """[batch, heads, length, size] as [batch, length, heads * size]."""
    batch, heads, length, size = x.shape
    return ctx.xp.reshape(ctx.xp.permute_dims(x, (0, 2, 1, 3)), (batch, length, heads * size))


def check_heads(q: Array, k: Array, v: Array) -> None:
    check_shape("query", q, ("batch", "heads", "length", "size"))
    check_shape("key", k, (q.shape[0], "heads", "length", q.shape[3]))
    check_shape("value", v, (*k.shape[:3], "size"))
    if q.shape[1] != k.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise InvalidArgumentError(
            f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads evenly. Give a multiple."
        )


def check_past(past_key: Array | None, past_value: Array | None, k: Array, v: Array) -> None:
    check_together(past_key=past_key, past_value=past_value)
    if past_key is not None:
        check_shape("past_key", past_key, (*k.shape[:2], "length", k.shape[3]))
        check_shape("past_value", past_value, (*past_key.shape[:3], v.shape[3]))


def append_to_past(
    ctx: Context, past_key: Array | None, past_value: Array | None, k: Array, v: Array
) -> tuple[Array, Array, int]:
    """All the keys, all the values, and how many of them are past."""
    check_past(past_key, past_value, k, v)
    if past_key is None:
        return k, v, 0
    extend = ctx.primitives.extend_cache
    return extend(past_key, k), extend(past_value, v), past_key.shape[2]


def refuse_options(**is_set: bool) -> None:
    """Raise for the first of these unsupported options that is set."""
    for name, value in is_set.items():
        if value:
            raise InvalidArgumentError(
                f'"{name}" is not supported. Export the model without that option.'
            )


def positions(ctx: Context, count: int) -> Array:
    return ctx.xp.arange(count, dtype=ctx.index_dtype, device=ctx.device)


def per_item(ctx: Context, values: Array) -> Array:
    """An integer for each item of the batch, as something that broadcasts to the scores."""
    return ctx.xp.astype(ctx.xp.reshape(values, (values.shape[0], 1, 1, 1)), ctx.index_dtype)


def window(
    ctx: Context, queries: int, keys: int, offset: int | Array, *, left: int = -1, right: int = -1
) -> Array | None:
    """Whether each key is within reach of each query, the first of which is at `offset`.

    A negative reach has no bound. None stands for a window that hides nothing.
    """
    if isinstance(offset, int):
        left = -1 if is_at_least(left, offset + queries - 1) else left
        right = -1 if is_at_least(offset + right, keys - 1) else right
    if left < 0 and right < 0:
        return None
    columns = ctx.xp.broadcast_to(positions(ctx, keys), (queries, keys))
    ahead = columns - (positions(ctx, queries)[:, None] + offset)
    farthest = 2**31 - 1  # What every index type holds.
    not_too_early = None if left < 0 else ahead >= -min(left, farthest)
    return both_masks(ctx, not_too_early, None if right < 0 else ahead <= min(right, farthest))


def scale_or_default(scale: float | None, q: Array) -> float:
    """The scale that is given, or else 1 / sqrt(head size)."""
    if scale is not None:
        return scale
    return float(max(*as_numbers(q.shape[-1:], "for the size of a head"), 1) ** -0.5)


def in_precision(ctx: Context, scores: Array, precision: DataType | None) -> Array:
    """The scores in the type that `softmax_precision` names, if the device has it."""
    if precision is not None and precision not in FLOATS:
        raise InvalidArgumentError(
            f"softmax_precision is {precision.name.lower()}. Choose a float of 16, 32 or 64 bits."
        )
    if precision is None or not ctx.has(precision):
        return scores
    return ctx.xp.astype(scores, ctx.dtype(precision), copy=False)


def weighted_values(ctx: Context, weights: Array, v: Array) -> Array:
    """`weights @ v`, in the wider of their types and at least float32."""
    weights, v = upcast(ctx, weights), upcast(ctx, v)
    dtype = ctx.xp.result_type(weights, v)
    return grouped_matmul(ctx, *(ctx.xp.astype(x, dtype, copy=False) for x in (weights, v)))


def attend(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    *,
    scale: float | None,
    causal_offset: int | Array | None = None,
    softcap: float = 0.0,
    sink: Array | None = None,
    precision: DataType | None = None,
    stage: Stage | None = None,
) -> tuple[Array, Array | None]:
    """`softmax(cap(scale * q @ k.mT) + mask) @ v`, and the scores at `stage`.

    cap(s) is `softcap * tanh(s / softcap)`, if that is positive. With `causal_offset`, query i sees
    no key after key i + offset. `sink` is one more score for each head, which takes its share of
    the softmax and has no value.
    """
    xp, scale = ctx.xp, scale_or_default(scale, q)
    queries, keys = q.shape[2], k.shape[2]
    usual_precision = DataType.DOUBLE if ctx.type_of(q) == DataType.DOUBLE else DataType.FLOAT
    is_plain = softcap <= 0 and sink is None and stage is None and q.dtype == v.dtype
    is_plain = is_plain and precision in (None, usual_precision)
    if is_plain and mask is None and isinstance(causal_offset, int) and causal_offset == 0:
        return ctx.primitives.attention(q, k, v, scale=scale, is_causal=True), None
    if causal_offset is not None:
        mask = both_masks(ctx, mask, window(ctx, queries, keys, causal_offset, right=0))
    if is_plain:
        return ctx.primitives.attention(q, k, v, mask, scale=scale), None

    product = scores_of(ctx, q, k, scale)
    capped = softcap * xp.tanh(product / softcap) if softcap > 0 else product
    bias = None if mask is None else as_bias(ctx, mask, capped)
    masked = capped if bias is None else capped + bias
    scores = upcast(ctx, in_precision(ctx, masked, precision))
    if sink is None:
        weights = ctx.primitives.masked_softmax(scores, bias)
    else:
        sinks = xp.broadcast_to(xp.reshape(upcast(ctx, sink), (-1, 1, 1)), (*q.shape[:3], 1))
        weights = ctx.primitives.softmax(xp.concat([scores, sinks], axis=-1), axis=-1)[..., :keys]
    weights = in_precision(ctx, weights, precision)
    stages = (product, capped, masked, weights)
    return weighted_values(ctx, weights, v), None if stage is None else stages[stage]
