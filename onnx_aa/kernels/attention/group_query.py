"""onnxruntime's GroupQueryAttention, whose cache holds a different length for each item."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_broadcasts, check_shape, check_together
from onnx_aa.kernels.attention._heads import (
    Stage,
    attend,
    check_heads,
    check_past,
    merge_heads,
    per_item,
    positions,
    refuse_options,
    split_heads,
    window,
)
from onnx_aa.kernels.attention._key_value_cache import evicted, shifted, write_cache
from onnx_aa.kernels.attention.rotary import angles_at, rotate
from onnx_aa.primitives.attention import both_masks

_STAGES = {0: None, 1: Stage.MASKED, 2: Stage.WEIGHTS}


@kernel(
    "GroupQueryAttention",
    domain=MICROSOFT,
    signature="query: T, key?: T, value?: T, past_key?: C, past_value?: C, seqlens_k: int32, "
    "total_sequence_length: int32, cos_cache?: T, sin_cache?: T, position_ids?: int64, "
    "attention_bias?: T, head_sink?: T, k_scale?: float, v_scale?: float, q_norm_weight?: T, "
    "k_norm_weight?: T, query_seqlens?: int32 "
    "-> output: T, present_key?: T, present_value?: T, output_qk?: T",
    constraints={"T": FLOATS},
    halves=True,
)
def group_query_attention(
    ctx: Context,
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    seqlens_k: Array,
    total_sequence_length: int,
    cos_cache: Array | None,
    sin_cache: Array | None,
    position_ids: Array | None,
    attention_bias: Array | None,
    head_sink: Array | None,
    k_scale: Array | None,
    v_scale: Array | None,
    q_norm_weight: Array | None,
    k_norm_weight: Array | None,
    query_seqlens: Array | None,
    num_heads: int,
    kv_num_heads: int,
    causal: bool = True,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: bool = False,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Array | None, ...]:
    refuse_options(
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        kv_cache_bit_width=kv_cache_bit_width != 0,
        k_scale=k_scale is not None,
        v_scale=v_scale is not None,
    )
    _check_attributes(ctx, causal, local_window_size, qk_output)
    xp, keys = ctx.xp, total_sequence_length
    q, k, v = _unpack(ctx, query, key, value, num_heads, kv_num_heads)
    check_past(past_key, past_value, k, v)
    _check_cache(past_key, past_value, k, keys, query_seqlens is not None or sliding_window_cache)
    capacity = 0 if past_key is None else past_key.shape[2]
    if sliding_window_cache:
        _check_sliding(ctx, capacity, local_window_size, k)
    queries = q.shape[2]
    is_plain = query_seqlens is None and position_ids is None and not sliding_window_cache
    appends = is_plain and _all_append(ctx, seqlens_k, k, capacity, queries, keys)
    starts, ends = (capacity, keys) if appends else _spans(ctx, seqlens_k, query_seqlens, q, keys)

    check_together(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    q = _normalized(ctx, "q_norm_weight", q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(ctx, "k_norm_weight", k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary and appends:
        # Queries and keys turn alike, and for one token each call counts.
        cos, sin = _angles(ctx, cos_cache, sin_cache, slice(starts, ends), q)
        both = rotate(ctx, xp.concat([q, k], axis=1), cos, sin, rotary_interleaved)
        q, k = both[:, :num_heads, ...], both[:, num_heads:, ...]
    elif do_rotary:
        if position_ids is None:  # Padding stays at the last real position, within the caches.
            position_ids = xp.minimum(starts + positions(ctx, queries), ends - 1)[:, 0, 0, :]
        elif keys == queries and query_seqlens is None:  # A first prompt uses only the first.
            first = xp.astype(xp.reshape(position_ids, (-1,))[:1], ctx.index_dtype)
            position_ids = first + positions(ctx, queries)[None, :]
        cos, sin = _angles(ctx, cos_cache, sin_cache, position_ids, q)
        q = rotate(ctx, q, cos, sin, rotary_interleaved)
        k = rotate(ctx, k, cos, sin, rotary_interleaved) if k.shape[2] else k
    if attention_bias is not None and attention_bias.ndim and attention_bias.shape[-1] > keys:
        attention_bias = attention_bias[..., :keys]
    check_broadcasts("attention_bias", attention_bias, (*q.shape[:3], keys))

    to_drop = None
    if sliding_window_cache and keys > capacity:
        # From here on, positions count from the cache's row 0. It shrinks again after this step.
        first = evicted(ctx, starts, capacity, local_window_size)
        to_drop = evicted(ctx, ends, capacity, local_window_size) - first
        starts, ends, keys = starts - first, ends - first, capacity + queries
        if attention_bias is not None:
            attention_bias = attention_bias[(*(None,) * (4 - attention_bias.ndim), ...)]
            attention_bias = shifted(ctx, attention_bias, first, keys, axis=3)
    if appends and capacity:
        k, v = ctx.primitives.extend_cache(past_key, k), ctx.primitives.extend_cache(past_value, v)
    elif not appends:  # Without new keys, the queries read a cache that another layer has filled.
        k, v = write_cache(
            ctx, (past_key, past_value), (k, v), starts if k.shape[2] else ends, keys
        )

    check_shape("head_sink", head_sink, (num_heads,))
    if head_sink is None and smooth_softmax == 1:
        head_sink = xp.zeros((1,), dtype=q.dtype, device=ctx.device)
    reach = max(local_window_size - 1, -1)  # The window includes the query's own position.
    near = window(ctx, queries, keys, starts, left=reach, right=0 if causal else -1)
    seen = near if appends else both_masks(ctx, positions(ctx, keys) < ends, near)
    y, scores = attend(
        ctx,
        q,
        k if appends else k[:, :, :keys, :],
        v if appends else v[:, :, :keys, :],
        both_masks(ctx, attention_bias, seen),
        scale=scale or None,
        softcap=softcap,
        sink=head_sink,
        stage=_STAGES[qk_output] if ctx.wants(3) else None,
    )
    if to_drop is not None:
        k, v = (shifted(ctx, x, to_drop, capacity, axis=2) for x in (k, v))
    if scores is not None and seen is not None:
        scores = xp.where(seen, scores, 0.0)
    return merge_heads(ctx, y), k, v, scores


def _check_attributes(ctx: Context, causal: bool, local_window_size: int, qk_output: int) -> None:
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise InvalidArgumentError(
            f"local_window_size is {local_window_size} and causal is {causal:d}. Give -1 for no "
            "window, or a positive size for causal attention."
        )
    if qk_output not in _STAGES or (ctx.wants(3) and not qk_output):
        raise InvalidArgumentError(
            f'qk_output is {qk_output}. Choose 1 for "output_qk" before the softmax, 2 for after '
            "it, or 0 where that output is omitted."
        )


def _unpack(
    ctx: Context, query: Array, key: Array | None, value: Array | None, heads: int, groups: int
) -> tuple[Array, Array, Array]:
    check_together(key=key, value=value)
    if min(heads, groups) < 1:
        raise InvalidArgumentError(
            f"num_heads is {heads} and kv_num_heads is {groups}. Give positive numbers."
        )
    if key is None:
        packed = split_heads(ctx, "query", query, heads + 2 * groups)
        q, k, v = packed[:, :heads, ...], packed[:, heads:-groups, ...], packed[:, -groups:, ...]
    else:
        q = split_heads(ctx, "query", query, heads)
        k, v = split_heads(ctx, "key", key, groups), split_heads(ctx, "value", value, groups)
        check_shape("key", key, ("batch", q.shape[2], "hidden"), ("batch", 0, "hidden"))
    check_heads(q, k, v)
    return q, k, v


def _check_cache(
    past_key: Array | None, past_value: Array | None, k: Array, total: int, may_exceed: bool
) -> None:
    if any(x is not None and x.dtype != k.dtype for x in (past_key, past_value)):
        raise InvalidArgumentError(
            '"past_key" and "past_value" must have the type of "query": a quantised cache is not '
            "supported. Cast them."
        )
    fewest = max(k.shape[2], 1)
    most = k.shape[2] + (0 if past_key is None else past_key.shape[2])
    if total < fewest or (total > most and past_key is not None and not may_exceed):
        raise InvalidArgumentError(
            f"total_sequence_length is {total}. Count the past and the new tokens: from {fewest} "
            f"to {most} here."
        )


def _check_sliding(ctx: Context, capacity: int, size: int, k: Array) -> None:
    if not 0 < size <= capacity:
        raise InvalidArgumentError(
            f'sliding_window_cache is set, local_window_size is {size}, and "past_key" has '
            f"{capacity} rows. Give a positive window, and a cache of a fixed length that holds "
            "it, even for the first prompt."
        )
    if ctx.wants(3) or not k.shape[2]:
        raise InvalidArgumentError(
            'sliding_window_cache needs new keys, and gives no "output_qk". Give "key" some rows, '
            "and omit that output."
        )


def _all_append(
    ctx: Context, seqlens_k: Array, k: Array, stored: int, queries: int, total: int
) -> bool:
    """Whether every item's new tokens are known to follow a full cache, with no padding."""
    if not ctx.on_cpu or ctx.is_traced(seqlens_k) or ctx.is_traced(k):
        return False
    if seqlens_k.shape != k.shape[:1] or not 0 < k.shape[2] == queries == total - stored:
        return False
    return all(last == total - 1 for last in ctx.to_host(seqlens_k).tolist())


def _spans(
    ctx: Context, seqlens_k: Array, query_seqlens: Array | None, q: Array, total: int
) -> tuple[Array, Array]:
    """For each item, the positions at which its new tokens start and end."""
    batch, _, queries, _ = q.shape
    check_shape("seqlens_k", seqlens_k, (batch,), (batch, 1), () if batch == 1 else (batch,))
    seqlens_k = checked_indices(ctx, seqlens_k, total, negative=False)
    ends = per_item(ctx, ctx.xp.reshape(seqlens_k, (batch,))) + 1
    if query_seqlens is None:  # Fewer tokens than queries make a prompt that is padded.
        return ctx.xp.where(ends > queries, ends - queries, 0), ends
    check_shape("query_seqlens", query_seqlens, (batch,))
    query_seqlens = checked_indices(ctx, query_seqlens, queries + 1, negative=False)
    starts = ends - per_item(ctx, query_seqlens)
    starts = checked_indices(ctx, starts, total + 1, negative=False)
    return starts, ends


def _normalized(ctx: Context, name: str, x: Array, weight: Array | None, epsilon: float) -> Array:
    check_shape(name, weight, x.shape[-1:])
    return x if weight is None else ctx.primitives.rms_norm(x, weight, axis=-1, epsilon=epsilon)


def _angles(
    ctx: Context,
    cos_cache: Array | None,
    sin_cache: Array | None,
    position_ids: Array | slice,
    q: Array,
) -> tuple[Array, Array]:
    batch, _, queries, size = q.shape
    if cos_cache is None or sin_cache is None or cos_cache.shape[-1] > size // 2:
        raise InvalidArgumentError(
            f'do_rotary needs "cos_cache" and "sin_cache". Give both, with at most {size // 2} '
            "columns."
        )
    check_shape("cos_cache", cos_cache, ("positions", "pairs"))
    if isinstance(position_ids, slice):
        if position_ids.stop <= cos_cache.shape[0] and sin_cache.shape == cos_cache.shape:
            return cos_cache[None, position_ids, :], sin_cache[None, position_ids, :]
        position_ids = (positions(ctx, queries) + position_ids.start)[None, :]
    check_shape("position_ids", position_ids, (batch, queries), (1, queries))
    return angles_at(ctx, cos_cache, sin_cache, position_ids)
