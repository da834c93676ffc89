"""onnxruntime's Attention, MultiHeadAttention and DecoderMaskedMultiHeadAttention."""

from __future__ import annotations

from itertools import accumulate, pairwise

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, HALVES, Array
from onnx_aa.kernels._checks import check_broadcasts, check_shape
from onnx_aa.kernels._indices import checked_range
from onnx_aa.kernels._kernel import contrib
from onnx_aa.kernels.attention._heads import (
    Stage,
    append_to_past,
    attend,
    check_heads,
    check_past,
    merge_heads,
    per_item,
    positions,
    refuse_options,
    split_heads,
)
from onnx_aa.primitives.matmul import upcast


@contrib(
    "Attention",
    "input: T, weights: T, bias?: T, mask_index?: int32, past?: T, attention_bias?: T, "
    "past_sequence_length?: int32 -> output: T, present?: T",
    {"T": FLOATS},
    halves=True,
)
def attention(
    ctx: Context,
    input: Array,
    weights: Array,
    bias: Array | None,
    mask_index: Array | None,
    past: Array | None,
    attention_bias: Array | None,
    past_sequence_length: int | None,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...] = (),
    unidirectional: bool = False,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    do_rotary: bool = False,
    rotary_embedding_dim: int = 0,  # It has a meaning only with do_rotary.
    past_present_share_buffer: bool = False,
) -> tuple[Array, Array | None]:
    """Self-attention, with query, key and value side by side in `input @ weights + bias`.

    Each head is softmax(scale * Q @ Kᵀ + attention_bias + padding) @ V. The padding is
    `mask_filter_value` for the keys that `mask_index` hides. `past` and `present` stack the keys
    on the values. With `unidirectional`, a query sees no later key. With
    `past_present_share_buffer` they have a fixed size, of which `past_sequence_length` is filled.
    """
    refuse_options(do_rotary=do_rotary)
    filled = _filled(past_present_share_buffer, past, past_sequence_length)
    check_shape("input", input, ("batch", "length", "hidden"))
    check_shape("weights", weights, (input.shape[2], "hidden"))
    check_shape("bias", bias, weights.shape[1:])
    projected = ctx.primitives.linear(input, weights, bias)
    options = (num_heads, qkv_hidden_sizes, unidirectional, scale, mask_filter_value)
    return self_attention(ctx, projected, mask_index, past, attention_bias, *options, filled)


def self_attention(
    ctx: Context,
    projected: Array,
    mask_index: Array | None,
    past: Array | None,
    attention_bias: Array | None,
    num_heads: int,
    qkv_hidden_sizes: tuple[int, ...],
    unidirectional: bool,
    scale: float,
    mask_filter_value: float,
    filled: int | None = None,
) -> tuple[Array, Array | None]:
    """The output and the cache of Attention, given query, key and value side by side."""
    batch, _, columns = projected.shape
    check_shape("past", past, (2, batch, num_heads, "length", "size"))
    sizes = qkv_hidden_sizes or (columns // 3,) * 3
    if len(sizes) != 3 or min(sizes) < 1 or sum(sizes) != columns:
        raise InvalidArgumentError(
            f'"weights" has {columns} columns, but query, key and value take {list(sizes)}. Give '
            "three positive qkv_hidden_sizes with that sum."
        )
    spans = zip(("query", "key", "value"), pairwise((0, *accumulate(sizes))), strict=True)
    q, k, v = (split_heads(ctx, name, projected[..., i:j], num_heads) for name, (i, j) in spans)
    check_heads(q, k, v)
    past_key, past_value = (None, None) if past is None else (past[0, ...], past[1, ...])
    k, v, offset, present = _with_past(ctx, past_key, past_value, k, v, filled)

    mask = _additive_mask(ctx, "mask_index", mask_index, mask_filter_value, attention_bias, q, k)
    causal_offset = offset if unidirectional else None
    y, _ = attend(ctx, q, k, v, mask, scale=scale or None, causal_offset=causal_offset)
    return merge_heads(ctx, y), ctx.xp.stack(present) if ctx.wants(1) else None


@contrib(
    "MultiHeadAttention",
    "query: T, key?: T, value?: T, bias?: T, key_padding_mask?: int32, "
    "attention_bias?: T, past_key?: T, past_value?: T, past_sequence_length?: int32, "
    "cache_indirection?: int32 -> output: T, present_key?: T, present_value?: T, qk?: T",
    {"T": FLOATS},
    halves=True,
)
def multi_head_attention(
    ctx: Context,
    query: Array,
    key: Array | None,
    value: Array | None,
    bias: Array | None,
    key_padding_mask: Array | None,
    attention_bias: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    past_sequence_length: int | None,
    cache_indirection: Array | None,
    num_heads: int,
    unidirectional: bool = False,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Array | None, ...]:
    """softmax(scale * Q @ Kᵀ + attention_bias + padding) @ V for each head.

    `bias` is added to Q, K and V, which may come packed into one input or two. K and V are then
    appended to the past ones. The padding is `mask_filter_value` for the keys that
    `key_padding_mask` hides. With `unidirectional`, a query sees no later key.

    With `past_sequence_length` the cache has a fixed size, and only so many rows are filled. Beam j
    of item i then reads row t from that item's beam `cache_indirection[i, j, t]`.
    """
    q, k, v = _unpack(ctx, query, key, value, num_heads)
    check_heads(q, k, v)
    if bias is not None:
        hidden = num_heads * q.shape[3]
        check_shape("bias", bias, (2 * hidden + num_heads * v.shape[3],))
        parts = (bias[:hidden], bias[hidden : 2 * hidden], bias[2 * hidden :])
        q_bias, k_bias, v_bias = (ctx.xp.reshape(part, (num_heads, 1, -1)) for part in parts)
        q = q + q_bias
        if key is None or key.ndim != 4:  # Cached keys and values have theirs already.
            k, v = k + k_bias, v + v_bias
    buffer = past_sequence_length, cache_indirection
    k, v, offset, present = _with_past(ctx, past_key, past_value, k, v, *buffer)

    padding = ("key_padding_mask", key_padding_mask, mask_filter_value)
    mask = _additive_mask(ctx, *padding, attention_bias, q, k)
    lead = _causal_offset(ctx, offset, q, k) if unidirectional else None
    stage = Stage.MASKED if ctx.wants(3) else None
    y, scores = attend(ctx, q, k, v, mask, scale=scale or None, causal_offset=lead, stage=stage)
    return merge_heads(ctx, y), *present, scores


@contrib(
    "DecoderMaskedMultiHeadAttention",
    "query: T, key?: T, value?: T, mask_index?: int32, attention_bias?: T, past_key?: T, "
    "past_value?: T, past_sequence_length?: int32, beam_width?: int32, cache_indirection?: int32, "
    "bias?: T -> output: T, present_key?: T, present_value?: T, qk?: T",
    {"T": FLOATS},
    halves=True,
)
def decoder_masked_multi_head_attention(
    ctx: Context,
    query: Array,
    key: Array | None,
    value: Array | None,
    mask_index: Array | None,
    attention_bias: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    past_sequence_length: int | None,
    beam_width: int | None,
    cache_indirection: Array | None,
    bias: Array | None,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: bool = False,
    output_qk: bool = False,  # It says whether "qk" is an output, as the node does.
) -> tuple[Array | None, ...]:
    """MultiHeadAttention of one token to a cache of fixed size, or to another sequence.

    Without `key` and `value`, `query` holds all three side by side.
    """
    check_shape("query", query, ("batch", 1, "hidden"))
    if key is None and value is None:
        query, key, value = ctx.xp.unstack(split_heads(ctx, "query", query, 3), axis=1)
    if past_key is not None and (beam_width or 1) > 1 and cache_indirection is None:
        raise InvalidArgumentError(f'beam_width is {beam_width}. Give "cache_indirection" too.')
    filled = _filled(past_present_share_buffer, past_key, past_sequence_length)
    inputs = (query, key, value, bias, mask_index, attention_bias, past_key, past_value, filled)
    return multi_head_attention(
        ctx, *inputs, cache_indirection, num_heads, False, scale, mask_filter_value
    )


def _filled(is_buffer: bool, past: Array | None, length: int | None) -> int | None:
    """How many rows of a cache of fixed size are filled. None stands for a cache that grows."""
    if is_buffer and past is not None and length is None:
        raise InvalidArgumentError('past_present_share_buffer is set. Give "past_sequence_length".')
    return length if is_buffer else None


def _with_past(
    ctx: Context,
    past_key: Array | None,
    past_value: Array | None,
    k: Array,
    v: Array,
    filled: int | None,
    beams: Array | None = None,
) -> tuple[Array, Array, int, list[Array]]:
    """The keys and the values to attend to, how many of them are past, and the two new caches."""
    if filled is None or past_key is None or past_value is None:
        k, v, offset = append_to_past(ctx, past_key, past_value, k, v)
        return k, v, offset, [k, v]
    check_past(past_key, past_value, k, v)
    xp, end, (batch, _, rows, _) = ctx.xp, filled + k.shape[2], past_key.shape
    if filled < 0 or end > rows:
        raise InvalidArgumentError(
            f"past_sequence_length is {filled}, and {k.shape[2]} tokens are new, but the cache has "
            f"{rows} rows. Give a length from 0 on, and a cache that holds both."
        )
    pasts = [x[:, :, :filled, :] for x in (past_key, past_value)]
    present = [
        xp.concat([past, new, whole[:, :, end:, :]], axis=2)
        for past, new, whole in zip(pasts, (k, v), (past_key, past_value), strict=True)
    ]
    if beams is not None:
        width = max(beams.shape[1], 1) if beams.ndim == 3 else 1
        check_shape("cache_indirection", beams, (batch // width, width, rows))
        beams = checked_range(ctx, "cache_indirection", beams[..., :filled], 0, width - 1)
        first = per_item(ctx, positions(ctx, batch) // width * width)
        sources = first + xp.astype(xp.reshape(beams, (batch, 1, filled, 1)), ctx.index_dtype)
        pasts = [ctx.primitives.take_along_axis(x, sources, axis=0) for x in pasts]
    k, v = (xp.concat(pair, axis=2) for pair in zip(pasts, (k, v), strict=True))
    return k, v, filled, present


def _causal_offset(ctx: Context, past: int, q: Array, k: Array) -> int | Array:
    """In onnxruntime the last query sees every key, also of another, longer sequence."""
    queries, keys = q.shape[2], k.shape[2]
    if keys <= past + queries:
        return past
    return ctx.asarray([*[past] * (queries - 1), keys][:queries])[:, None]


def _unpack(
    ctx: Context, query: Array, key: Array | None, value: Array | None, heads: int
) -> tuple[Array, ...]:
    """Query, key and value as heads, from any of the forms in which they come."""

    def unpacked(name: str, x: Array, count: int) -> tuple[Array, ...]:
        check_shape(name, x, ("batch", "length", heads, count, "size"))
        return tuple(ctx.xp.unstack(ctx.xp.permute_dims(x, (3, 0, 2, 1, 4))))

    if key is None:
        if value is not None:
            raise InvalidArgumentError('"value" is given without "key". Give both or neither.')
        return unpacked("query", query, 3)
    q = split_heads(ctx, "query", query, heads)
    if value is None:
        return q, *unpacked("key", key, 2)
    if key.ndim == 4:
        check_shape("key", key, ("batch", heads, "length", "size"))
        return q, key, value
    return q, split_heads(ctx, "key", key, heads), split_heads(ctx, "value", value, heads)


def _seen_keys(ctx: Context, name: str, mask: Array, q: Array, k: Array) -> Array:
    """Whether each query sees each key, from any of the forms of a padding mask."""
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    if mask.ndim == 1:
        # Ends; then starts, or else running sums of the lengths, which say nothing new.
        check_shape(name, mask, (batch,), (2 * batch,), (3 * batch + 2,))
        position = positions(ctx, keys)
        seen = position < per_item(ctx, mask[:batch])
        has_starts = mask.shape[0] == 2 * batch > 0
        return seen & (position >= per_item(ctx, mask[batch:])) if has_starts else seen
    if mask.ndim == 4 and min(mask.shape[2:]) >= keys >= queries:
        check_shape(name, mask, (batch, 1, "longest", "longest"))
        return mask[:, :, keys - queries : keys, :keys] > 0
    check_shape(name, mask, (batch, keys), (batch, 1), (1, 1), (batch, queries, keys))
    return (mask[:, None, None, :] if mask.ndim == 2 else mask[:, None, :, :]) > 0


def _additive_mask(
    ctx: Context,
    name: str,
    mask: Array | None,
    penalty: float,
    bias: Array | None,
    q: Array,
    k: Array,
) -> Array | None:
    """The bias plus a finite penalty for padding, so a query that sees only padding still sees."""
    check_broadcasts("attention_bias", bias, (*q.shape[:3], k.shape[2]))
    if mask is None:
        return bias
    xp, seen = ctx.xp, _seen_keys(ctx, name, mask, q, k)
    dtype = xp.float32 if ctx.type_of(q) in HALVES else q.dtype
    padding = xp.where(seen, xp.zeros((), dtype=dtype, device=ctx.device), penalty)
    return padding if bias is None else padding + upcast(ctx, bias)
