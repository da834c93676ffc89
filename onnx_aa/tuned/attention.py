"""Faster attention: decoding with a cache that grows in place, and the node that rewrites fuse."""

from __future__ import annotations

from inspect import signature
from math import inf
from types import SimpleNamespace
from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.overrides import tuned
from onnx_aa.core.run import current_run
from onnx_aa.core.symbols import has_symbols, is_at_least
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import check_broadcasts, check_shape
from onnx_aa.kernels._kernel import FUSED, kernel
from onnx_aa.kernels.attention import group_query as gqa
from onnx_aa.kernels.attention._heads import attend, merge_heads, positions
from onnx_aa.kernels.attention.rotary import angles_at, rotate
from onnx_aa.primitives.attention import both_masks, masked_softmax, sees_nothing
from onnx_aa.primitives.matmul import upcast

_DEFAULTS = {p.name: p.default for p in signature(gqa.group_query_attention).parameters.values()}
del _DEFAULTS["ctx"]


@tuned(masked_softmax)
def _every_query_sees_a_key(ctx: Context, scores: Array, bias: Array | None) -> Array:
    """Padded batches have queries that see none, so this looks and does not assume."""
    if bias is None or not ctx.may_read(bias):
        return NotImplemented
    # Under `jit`, what is computed from a constant is traced.
    if not ctx.may_read(is_blind := sees_nothing(ctx, bias)) or ctx.to_host(is_blind).any():
        return NotImplemented
    return ctx.primitives.softmax(scores, axis=-1)


@tuned(gqa.group_query_attention)
def _decode(ctx: Context, *inputs: Any, **keywords: Any) -> Any:
    """Where every item's new tokens follow a full cache, positions are numbers and rows slices."""
    a = SimpleNamespace(**_DEFAULTS | dict(zip(_DEFAULTS, inputs, strict=False)) | keywords)
    is_traced = ctx.is_traced(a.seqlens_k) or ctx.is_traced(a.query)
    if (is_traced and not current_run().is_compiling) or not _is_usual(ctx, a):
        return NotImplemented
    q, k, v = gqa.split_qkv(ctx, a.query, a.key, a.value, a.num_heads, a.kv_num_heads)
    (batch, heads, queries, size), keys = q.shape, a.total_sequence_length
    gqa.check_cache(a.past_key, a.past_value, k, v, keys, is_open=False)
    stored = 0 if a.past_key is None else a.past_key.shape[2]
    is_full = 0 < k.shape[2] == queries == keys - stored
    if not is_full or a.seqlens_k.shape not in ((batch,), (batch, 1)):
        return NotImplemented
    if not ctx.assume(a.seqlens_k == keys - 1):
        return NotImplemented

    epsilons = a.q_norm_epsilon or a.qk_norm_epsilon, a.k_norm_epsilon or a.qk_norm_epsilon
    q, k = gqa.normalize_qk(ctx, q, k, a.q_norm_weight, a.k_norm_weight, *epsilons)
    if a.do_rotary:
        cos, sin = a.cos_cache, a.sin_cache
        if cos is None or sin is None or cos.ndim != 2 or cos.shape != sin.shape:
            return NotImplemented
        if is_at_least(keys - 1, cos.shape[0]) or cos.shape[1] > size // 2:
            return NotImplemented
        if has_symbols([stored, keys]):  # No slice can tell that it ends within the tables.
            ids = ctx.xp.broadcast_to(positions(ctx, queries) + stored, (1, queries))
            cos, sin = angles_at(ctx, cos, sin, ids)
        else:
            cos, sin = cos[None, stored:keys, :], sin[None, stored:keys, :]
        # Queries and keys turn alike, and for one token each call counts.
        both = rotate(ctx, ctx.xp.concat([q, k], axis=1), cos, sin, a.rotary_interleaved)
        q, k = both[:, :heads, ...], both[:, heads:, ...]
    if stored:
        extend = ctx.primitives.extend_cache
        k, v = extend(a.past_key, k), extend(a.past_value, v)
    near = gqa.local_window(ctx, queries, keys, stored, a.local_window_size, a.causal)
    mask = both_masks(ctx, gqa.bias_for(a.attention_bias, q, keys), near)
    sink = gqa.sink_for(ctx, a.head_sink, a.smooth_softmax, q)
    y, _ = attend(ctx, q, k, v, mask, scale=a.scale or None, softcap=a.softcap, sink=sink)
    return merge_heads(ctx, y), k, v, None


def _is_usual(ctx: Context, a: SimpleNamespace) -> bool:
    """Whether GroupQueryAttention has none of the options that only its definition handles."""
    return (
        a.position_ids is a.query_seqlens is a.k_scale is a.v_scale is None
        and a.k_quant_type == a.v_quant_type == "NONE"
        and not (a.kv_cache_bit_width or a.sliding_window_cache or a.qk_output or ctx.wants(3))
        and (a.local_window_size == -1 or (a.local_window_size > 0 and a.causal))
    )


@kernel(
    "Attention",
    domain=FUSED,
    signature="Q: T, K: T, V: T, mask?: M, bias?: T, divisor?: T -> Y: T",
    halves=True,
)
def fused_attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    bias: Array | None = None,
    divisor: Array | None = None,
    *,
    scale: float,
    axis: int,
    rank: int,
    true_hides: bool,
    clears_nan: bool,
) -> Array:
    """softmax(scale * Q @ K / divisor + mask + bias) @ V, through the `attention` primitive.

    A boolean mask is the condition of a Where. With `clears_nan`, weights of NaN count as zeros.
    The nodes that this one stands for are its definition, and they run wherever it raises.
    """
    xp, missing = ctx.xp, 4 - q.ndim
    _require(max(rank, 2) <= q.ndim == k.ndim == v.ndim <= 4 and axis in (-1, q.ndim - 1))
    _require(q.shape[:-2] == k.shape[:-2] == v.shape[:-2] and 0 not in (*q.shape, *v.shape))
    _require(q.shape[-1] == k.shape[-2] and k.shape[-1] == v.shape[-2])
    check_shape("divisor", divisor, (), (1,))
    for addend in (mask, bias):
        check_broadcasts("mask", addend, (*q.shape[:-1], k.shape[-1]))

    # For a query that sees no key the primitive gives zeros, and the nodes may not.
    is_where = mask is not None and mask.dtype == xp.bool
    if mask is not None and is_where:  # Padded batches have such queries, so no trace assumes.
        _require(mask.ndim and not any(map(ctx.is_traced, (q, k, v, mask))))
        mask = ctx.shared(_inverted, mask) if true_hides else mask
        _require(ctx.shared(_leaves_each_a_key, mask))
    elif mask is not None:
        _require(clears_nan or not ctx.is_in_users_trace(mask))
        mask = mask if bias is None else mask + bias
        _require(clears_nan or ctx.shared(_leaves_each_a_key, mask))

    q = q if divisor is None else q / divisor
    if missing:
        q, k, v = (xp.reshape(x, (*(1,) * missing, *x.shape)) for x in (q, k, v))
    y = ctx.primitives.attention(q, xp.matrix_transpose(k), v, mask, scale=scale)
    if (is_where or clears_nan) and (
        ctx.is_in_users_trace(y) or not ctx.assume(xp.sum(upcast(ctx, y)))
    ):
        _require(not is_where)  # Where would have replaced the hidden scores of NaN.
        y = xp.where(xp.isnan(y), xp.sum(v * 0, axis=-2, keepdims=True), y)
    return xp.reshape(y, y.shape[missing:]) if missing else y


def _inverted(ctx: Context, mask: Array) -> Array:
    return ~mask


def _leaves_each_a_key(ctx: Context, mask: Array) -> bool:
    is_seen = mask if mask.dtype == ctx.xp.bool else mask != -inf
    return ctx.assume(ctx.xp.any(is_seen, axis=-1 if mask.ndim else None))


def _require(fits: object) -> None:
    if not fits:
        raise InvalidArgumentError("its inputs do not fit the fused kernel.")


# For the backends' own `extend_cache`, where each cache is a view of a buffer's first rows

LEAST_CACHE_BYTES = 2**17
"""A smaller key-value cache is copied as fast as it is looked up."""


def with_room(length: int) -> int:
    """How many rows a cache's new buffer gets. In all, each row is copied about five times."""
    return length + length // 4 + 16
