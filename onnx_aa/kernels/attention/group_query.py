"""onnxruntime's GroupQueryAttention and SparseAttention, whose items each have their own length."""

from __future__ import annotations

from math import prod

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._checks import check_broadcasts, check_choice, check_shape, check_together
from onnx_aa.kernels._conversion import convert
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import contrib
from onnx_aa.kernels.attention._heads import (
    Stage,
    attend,
    check_heads,
    check_past,
    merge_heads,
    per_item,
    positions,
    split_heads,
    window,
)
from onnx_aa.kernels.attention.rotary import angles_at, rotate
from onnx_aa.primitives.attention import both_masks
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.quantization import split_fields

_STAGES = {0: None, 1: Stage.MASKED, 2: Stage.WEIGHTS}
"""By `qk_output`."""
_CODES = {(DataType.INT8, 8), (DataType.FLOAT8E4M3FN, 8), (DataType.UINT8, 4)}
"""The types of a quantised cache, each with its `kv_cache_bit_width`."""


@contrib(
    "GroupQueryAttention",
    "query: T, key?: T, value?: T, past_key?: C, past_value?: C, seqlens_k: int32, "
    "total_sequence_length: int32, cos_cache?: T, sin_cache?: T, position_ids?: int64, "
    "attention_bias?: T, head_sink?: T, k_scale?: float, v_scale?: float, q_norm_weight?: T, "
    "k_norm_weight?: T, query_seqlens?: int32 "
    "-> output: T, present_key?: C, present_value?: C, output_qk?: T",
    {"T": FLOATS, "C": (*FLOATS, *dict(_CODES))},
    output_types=lambda attributes, input_types: input_types[0],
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
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_seqlens: Array | None = None,
    *,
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
    """Attention of new tokens to a key-value cache, in which each item has its own length.

    The new keys and values are written into the cache so that they end at row `seqlens_k`. Each
    head is then softmax(scale * Q @ Kᵀ + attention_bias) @ V, over the rows up to the query's own,
    or the last `local_window_size` of them. Adjacent query heads share a head of K and V.

    Before that, Q and K may be RMS-normalised, and turned as by RotaryEmbedding. `softcap` bounds
    the scores as in Attention. `head_sink` is one more score in each softmax, with no value;
    `smooth_softmax` makes it 0. A `sliding_window_cache` keeps its length by dropping old rows.

    A quantised cache holds round(K / k_scale) and round(V / v_scale), and attention reads those
    times their scales, of which there is one, or one for each head and channel.
    """
    _check_attributes(ctx, causal, local_window_size, qk_output)

    # Split the heads, and find the positions at which each item's new tokens start and end.
    q, k, v = split_qkv(ctx, query, key, value, num_heads, kv_num_heads)
    queries, keys = q.shape[2], total_sequence_length
    k_scale = _cache_scale(ctx, "k", k, k_scale, k_quant_type, kv_cache_bit_width)
    v_scale = _cache_scale(ctx, "v", v, v_scale, v_quant_type, kv_cache_bit_width)
    starts, ends = _spans(ctx, seqlens_k, query_seqlens, q, keys)
    bias = bias_for(attention_bias, q, keys)

    # Normalise and rotate.
    epsilons = q_norm_epsilon or qk_norm_epsilon, k_norm_epsilon or qk_norm_epsilon
    q, k = normalize_qk(ctx, q, k, q_norm_weight, k_norm_weight, *epsilons)
    if do_rotary:
        is_prompt = keys == queries and query_seqlens is None
        position_ids = _token_positions(ctx, position_ids, starts, ends, queries, is_prompt)
        cos, sin = _angles(ctx, cos_cache, sin_cache, position_ids, q)
        q = rotate(ctx, q, cos, sin, rotary_interleaved)
        k = rotate(ctx, k, cos, sin, rotary_interleaved) if k.shape[2] else k

    # Append to the cache. Once one has slid, positions count from its row 0.
    k, v = _quantize(ctx, k, k_scale), _quantize(ctx, v, v_scale)
    check_cache(past_key, past_value, k, v, keys, query_seqlens is not None or sliding_window_cache)
    capacity = _sliding_rows(ctx, past_key, local_window_size, k) if sliding_window_cache else keys
    if slides := keys > capacity:
        first, next_first = (_evicted(ctx, n, capacity, local_window_size) for n in (starts, ends))
        starts, ends, keys = starts - first, ends - first, capacity + queries
        bias = None if bias is None else _slices_from(ctx, bias, first, keys, axis=3)
    k, v = ctx.primitives.append_to_cache((past_key, past_value), (k, v), starts, ends, keys)

    # Attend.
    near = local_window(ctx, queries, keys, starts, local_window_size, causal)
    seen = both_masks(ctx, positions(ctx, keys) < ends, near)
    y, scores = attend(
        ctx,
        q,
        _dequantize(ctx, k[:, :, :keys, :], k_scale, q),
        _dequantize(ctx, v[:, :, :keys, :], v_scale, q),
        both_masks(ctx, bias, seen),
        scale=scale or None,
        softcap=softcap,
        sink=sink_for(ctx, head_sink, smooth_softmax, q),
        stage=_STAGES[qk_output] if ctx.wants(3) else None,
    )
    if slides:
        k, v = (_slices_from(ctx, x, next_first - first, capacity, axis=2) for x in (k, v))
    return merge_heads(ctx, y), k, v, None if scores is None else ctx.xp.where(seen, scores, 0.0)


@contrib(
    "SparseAttention",
    "query: T, key?: T, value?: T, past_key: T, past_value: T, block_row_indices: int32, "
    "block_col_indices: int32, total_sequence_length: int32, key_total_sequence_lengths: int32, "
    "cos_cache?: T, sin_cache?: T -> output: T, present_key: T, present_value: T",
    {"T": FLOATS},
    halves=True,
)
def sparse_attention(
    ctx: Context,
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array,
    past_value: Array,
    block_row_indices: Array,
    block_col_indices: Array,
    total_sequence_length: int,
    key_total_sequence_lengths: Array,
    cos_cache: Array | None,
    sin_cache: Array | None,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    scale: float = 0.0,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
) -> tuple[Array | None, ...]:
    """GroupQueryAttention in which a block of queries sees only some blocks of keys.

    A layout says which, as a matrix in compressed sparse rows. The heads take the layouts in turn.
    `key_total_sequence_lengths` counts each item's past and new tokens.
    """
    check_shape("block_row_indices", block_row_indices, ("layouts", "blocks + 1"))
    xp, (layouts, bounds), keys = ctx.xp, block_row_indices.shape, total_sequence_length
    check_shape("block_col_indices", block_col_indices, (layouts, "entries"))
    if min(layouts, sparse_block_size, keys) < 1 or keys > (bounds - 1) * sparse_block_size:
        raise InvalidArgumentError(
            f"{layouts} layouts of {bounds - 1} blocks of {sparse_block_size} tokens do not cover "
            f"a total_sequence_length of {keys}. Give layouts that do."
        )
    q, _, _ = split_qkv(ctx, query, key, value, num_heads, kv_num_heads)
    starts, _ = _spans(ctx, key_total_sequence_lengths - 1, None, q, keys)

    # Each layout as a dense table of the blocks in use. A last row and column take the others.
    side, tables = (keys - 1) // sparse_block_size + 2, []
    entries = xp.arange(block_col_indices.shape[1], dtype=xp.int32, device=ctx.device)
    empty = xp.zeros(side * side, dtype=xp.int32, device=ctx.device)
    for layout in range(layouts):
        rows = xp.searchsorted(block_row_indices[layout, 1:], entries, side="right")
        columns = xp.astype(block_col_indices[layout, :], rows.dtype)
        cells = xp.clip(rows, 0, side - 1) * side + xp.clip(columns, 0, side - 1)
        tables.append(ctx.primitives.scatter(empty, cells, xp.ones_like(entries)) > 0)
    table = (positions(ctx, num_heads) % layouts)[:, None, None]
    row = (starts + positions(ctx, q.shape[2])[:, None]) // sparse_block_size
    cells = (table * side + row) * side + positions(ctx, keys) // sparse_block_size

    return group_query_attention(
        ctx,
        *(query, key, value, past_key, past_value, key_total_sequence_lengths - 1, keys),
        *(cos_cache, sin_cache),
        attention_bias=ctx.primitives.take(xp.concat(tables), cells, axis=0),
        num_heads=num_heads,
        kv_num_heads=kv_num_heads,
        scale=scale,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
    )


@primitive
def append_to_cache(
    ctx: Context,
    pasts: tuple[Array | None, Array | None],
    news: tuple[Array, Array],
    starts: Array,
    ends: Array,
    total: int,
) -> list[Array]:
    """For keys and for values: each item's past rows up to its start, its new rows, and zeros.

    The result has at least `total` rows. Without new rows, the queries read a cache that another
    layer has filled up to `ends`.
    """
    xp, (batch, heads, count, _) = ctx.xp, news[0].shape
    stored = 0 if pasts[0] is None else pasts[0].shape[2]
    if stored == 0 and total == count:
        return list(news)
    starts = checked_indices(ctx, starts if count else ends, stored + 1, negative=False)[..., 0]

    # Each row of the result is a row of: past, new, and one of zeros.
    position, length = positions(ctx, max(stored, total)), stored + count + 1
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


def _cache_scale(
    ctx: Context, name: str, x: Array, scale: Array | None, mode: str, bits: int
) -> Array | None:
    """The scale of a quantised cache, as something that broadcasts to its heads `x`."""
    check_choice(f"{name}_quant_type", mode, ("NONE", "PER_TENSOR", "PER_CHANNEL"))
    if mode == "NONE" and not bits:
        return None
    shape = (x.shape[1], 1, x.shape[3]) if mode == "PER_CHANNEL" else (1,)
    if mode == "NONE" or (ctx.input_types[3], bits) not in _CODES:
        raise InvalidArgumentError(
            f"{name}_quant_type is {mode}, kv_cache_bit_width is {bits}, and the past is "
            f"{ctx.input_types[3].name.lower()}. To quantise it, choose a mode, and give int8 or "
            "float8e4m3fn with 8 bits, or uint8 with 4."
        )
    if scale is None or prod(scale.shape) != prod(shape):
        raise InvalidArgumentError(f'{mode} needs a "{name}_scale". Give {prod(shape)} values.')
    return ctx.xp.astype(ctx.xp.reshape(scale, shape), upcast(ctx, x).dtype, copy=False)


def _quantize(ctx: Context, x: Array, scale: Array | None) -> Array:
    """Rows as a cache holds them. A uint8 has two codes of 4 bits, plus 8, the first in its low."""
    if scale is None:
        return x
    xp, to, steps = ctx.xp, ctx.input_types[3], ctx.xp.divide(upcast(ctx, x), scale)
    if to == DataType.FLOAT8E4M3FN:
        return convert(ctx, steps, to, saturate=True)
    if to == DataType.INT8:
        return ctx.primitives.quantize(steps, None, to=to)
    codes = xp.astype(ctx.primitives.quantize(steps, None, to=DataType.INT4) + 8, xp.uint8)
    codes = ctx.primitives.pad(codes, [(0, 0), (0, 0), (0, 0), (0, x.shape[3] % 2)], value=0)
    return codes[..., 0::2] + 16 * codes[..., 1::2]


def _dequantize(ctx: Context, x: Array, scale: Array | None, q: Array) -> Array:
    """The rows of a cache as floats like the queries."""
    if scale is None:
        return x
    if ctx.input_types[3] == DataType.UINT8:
        x = ctx.xp.astype(split_fields(ctx, x, 4)[..., : q.shape[3]], scale.dtype) - 8
    return ctx.xp.astype(ctx.primitives.dequantize(x, scale, None), q.dtype, copy=False)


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


def split_qkv(
    ctx: Context, query: Array, key: Array | None, value: Array | None, heads: int, groups: int
) -> tuple[Array, Array, Array]:
    """Query, key and value as heads. Without "key" and "value", "query" holds all three."""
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


def check_cache(
    past_key: Array | None, past_value: Array | None, k: Array, v: Array, total: int, is_open: bool
) -> None:
    """The past must fit the new rows, and unless `is_open`, both together must reach `total`."""
    check_past(past_key, past_value, k, v)
    if any(x is not None and x.dtype != k.dtype for x in (past_key, past_value)):
        raise InvalidArgumentError(
            '"past_key" and "past_value" must have the type of "query". Cast them, or describe a '
            "quantised cache with k_quant_type and v_quant_type."
        )
    fewest = max(k.shape[2], 1)
    most = k.shape[2] + (0 if past_key is None else past_key.shape[2])
    if total < fewest or (total > most and past_key is not None and not is_open):
        raise InvalidArgumentError(
            f"total_sequence_length is {total}. Count the past and the new tokens: from {fewest} "
            f"to {most} here."
        )


def _sliding_rows(ctx: Context, past_key: Array | None, size: int, k: Array) -> int:
    """The fixed length of a sliding cache, which must hold a window of this size."""
    capacity = 0 if past_key is None else past_key.shape[2]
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
    return capacity


def _evicted(ctx: Context, tokens: Array, capacity: int, size: int) -> Array:
    """How many of so many tokens a sliding cache has dropped, and so the position of its row 0.

    When it is full, it drops all that lies before the window at once.
    """
    step = capacity - size + 1
    return ctx.xp.where(tokens > capacity, (tokens - size) // step * step, 0)


def _slices_from(ctx: Context, x: Array, first: Array, count: int, axis: int) -> Array:
    """For each item, `count` slices from `first` on. Past the end, the last one repeats."""
    xp, shape = ctx.xp, [first.shape[0], *(1, 1, 1, *x.shape)[-3:]]
    along = first + xp.reshape(positions(ctx, count), (count, *(1,) * (3 - axis)))
    x, size = xp.broadcast_to(x, tuple(shape)), shape[axis]
    shape[axis] = count
    along = xp.broadcast_to(xp.where(along < size, along, size - 1), tuple(shape))
    return ctx.primitives.take_along_axis(x, along, axis=axis)


def _spans(
    ctx: Context, seqlens_k: Array, query_seqlens: Array | None, q: Array, total: int
) -> tuple[Array, Array]:
    """For each item, where its new tokens start and end. Both are [batch, 1, 1, 1]."""
    batch, _, queries, _ = q.shape
    check_shape("seqlens_k", seqlens_k, (batch,), (batch, 1), () if batch == 1 else (batch,))
    seqlens_k = checked_indices(ctx, seqlens_k, total, negative=False)
    ends = per_item(ctx, ctx.xp.reshape(seqlens_k, (batch,))) + 1
    if query_seqlens is None:  # Fewer tokens than queries make a prompt that is padded.
        return ctx.xp.where(ends > queries, ends - queries, 0), ends
    check_shape("query_seqlens", query_seqlens, (batch,))
    query_seqlens = checked_indices(ctx, query_seqlens, queries + 1, negative=False)
    starts = ends - per_item(ctx, query_seqlens)
    return checked_indices(ctx, starts, total + 1, negative=False), ends


def normalize_qk(
    ctx: Context, q: Array, k: Array, q_weight: Array | None, k_weight: Array | None, *eps: float
) -> tuple[Array, Array]:
    """The RMS normalisation of each head of queries and keys, if they have weights for it."""
    check_together(q_norm_weight=q_weight, k_norm_weight=k_weight)
    if q_weight is None:
        return q, k
    check_shape("q_norm_weight", q_weight, q.shape[-1:])
    check_shape("k_norm_weight", k_weight, k.shape[-1:])
    norm = ctx.primitives.rms_norm
    return norm(q, q_weight, axis=-1, epsilon=eps[0]), norm(k, k_weight, axis=-1, epsilon=eps[1])


def _token_positions(
    ctx: Context, given: Array | None, starts: Array, ends: Array, count: int, is_prompt: bool
) -> Array:
    """The position by which each token turns. A first prompt counts on from the first one given."""
    xp = ctx.xp
    if given is None:  # Padding stays at the last real position, within the caches.
        return xp.minimum(starts + positions(ctx, count), ends - 1)[:, 0, 0, :]
    if not is_prompt:
        return given
    return xp.astype(xp.reshape(given, (-1,))[:1], ctx.index_dtype) + positions(ctx, count)[None, :]


def _angles(
    ctx: Context, cos_cache: Array | None, sin_cache: Array | None, position_ids: Array, q: Array
) -> tuple[Array, Array]:
    batch, _, queries, size = q.shape
    if cos_cache is None or sin_cache is None or cos_cache.shape[-1] > size // 2:
        raise InvalidArgumentError(
            f'do_rotary needs "cos_cache" and "sin_cache". Give both, with at most {size // 2} '
            "columns."
        )
    check_shape("cos_cache", cos_cache, ("positions", "pairs"))
    check_shape("position_ids", position_ids, (batch, queries), (1, queries))
    return angles_at(ctx, cos_cache, sin_cache, position_ids)


def local_window(
    ctx: Context, queries: int, keys: int, starts: int | Array, size: int, causal: bool
) -> Array | None:
    """Whether each query may see each key. A window's size includes the query's own position."""
    return window(ctx, queries, keys, starts, left=max(size - 1, -1), right=0 if causal else -1)


def bias_for(bias: Array | None, q: Array, keys: int) -> Array | None:
    """An attention bias without its columns past the last key."""
    if bias is not None and bias.ndim and bias.shape[-1] > keys:
        bias = bias[..., :keys]
    check_broadcasts("attention_bias", bias, (*q.shape[:3], keys))
    return bias


def sink_for(ctx: Context, head_sink: Array | None, smooth_softmax: int, q: Array) -> Array | None:
    """Each head's extra score in the softmax, if there is one."""
    check_shape("head_sink", head_sink, q.shape[1:2])
    if head_sink is None and smooth_softmax == 1:
        return ctx.xp.zeros((1,), dtype=q.dtype, device=ctx.device)
    return head_sink
