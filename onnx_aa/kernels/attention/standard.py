"""ONNX's softmax attention operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError, InvalidModelError
from onnx_aa.core.value_types import INTEGERS, UNKNOWN, Array, Type, type_name
from onnx_aa.kernels._checks import check_broadcasts, check_shape
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import Body, kernel
from onnx_aa.kernels.attention._heads import (
    Stage,
    append_to_past,
    attend,
    check_heads,
    in_precision,
    merge_heads,
    per_item,
    positions,
    scale_or_default,
    split_heads,
    weighted_values,
    window,
)
from onnx_aa.primitives.attention import both_masks, scores_of


@kernel("Attention", since=23, halves=True)
def attention_23(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    softmax_precision: DataType | None = None,
    **attributes: Any,
) -> tuple[Array | None, ...]:
    """softmax(scale * Q @ Kᵀ + attn_mask) @ V for each head, as at opset 24.

    Before that opset, a mask whose last axis is 1 broadcasts along the keys, and is not padded.
    """
    if attn_mask is not None:
        keys = sum(x.shape[-2] for x in (past_key, k) if x is not None and x.ndim > 1)
        shape = (*attn_mask.shape[:-1], keys)
        check_broadcasts("attn_mask", attn_mask, shape)
        attn_mask = ctx.xp.broadcast_to(attn_mask, shape)
    inputs = (q, k, v, attn_mask, past_key, past_value, None)
    return attention(ctx, *inputs, softmax_precision=softmax_precision, **attributes)


@kernel("Attention", since=24, halves=True)
def attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    nonpad_kv_seqlen: Array | None,
    *,
    is_causal: bool,
    softcap: float,
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softmax_precision: DataType | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Array | None, ...]:
    """softmax(scale * Q @ Kᵀ + attn_mask) @ V for each head.

    The inputs are [batch, heads, length, size], or [batch, length, heads * size]. Adjacent query
    heads share a head of K and V where those have fewer. K and V are appended to the past ones,
    and returned. `scale` defaults to 1 / sqrt(size). A positive `softcap` turns each score s into
    softcap * tanh(s / softcap) before the mask is added.

    A key is hidden where a boolean mask is false, past the mask's end, from `nonpad_kv_seqlen` on,
    outside the window about the query, and with `is_causal` after the query. The queries follow
    the past, or end at `nonpad_kv_seqlen`. A query that sees no key gives zeros.
    """
    if qk_matmul_output_mode not in tuple(Stage):
        raise InvalidArgumentError(
            f"qk_matmul_output_mode is {qk_matmul_output_mode}. Choose 0 to 3."
        )
    if min(left_window_size, right_window_size) < -1:
        raise InvalidArgumentError(
            f"the window sizes are {left_window_size} and {right_window_size}. Give each a "
            "number of keys, or -1 for no bound."
        )
    is_merged = q.ndim == 3
    q = _as_heads(ctx, "Q", q, q_num_heads, is_merged)
    k = _as_heads(ctx, "K", k, kv_num_heads, is_merged)
    v = _as_heads(ctx, "V", v, kv_num_heads, is_merged)
    check_heads(q, k, v)
    offset: int | Array
    k, v, offset = append_to_past(ctx, past_key, past_value, k, v)
    queries, keys = q.shape[2], k.shape[2]
    mask = None if attn_mask is None else _padded_mask(ctx, attn_mask, keys)
    check_broadcasts("attn_mask", mask, (*q.shape[:3], keys))

    if nonpad_kv_seqlen is not None:
        if past_key is not None:
            raise InvalidArgumentError(
                '"nonpad_kv_seqlen" describes a cache kept in K and V, but "past_key" is given '
                "too. Give one of them."
            )
        check_shape("nonpad_kv_seqlen", nonpad_kv_seqlen, q.shape[:1])
        nonpad_kv_seqlen = checked_indices(ctx, nonpad_kv_seqlen, keys + 1, negative=False)
        lengths = per_item(ctx, nonpad_kv_seqlen)
        mask, offset = both_masks(ctx, mask, positions(ctx, keys) < lengths), lengths - queries
    near = window(ctx, queries, keys, offset, left=left_window_size, right=right_window_size)
    y, scores = attend(
        ctx,
        q,
        k,
        v,
        both_masks(ctx, mask, near),
        scale=scale,
        causal_offset=offset if is_causal else None,
        softcap=softcap,
        precision=softmax_precision,
        stage=Stage(qk_matmul_output_mode) if ctx.wants(3) else None,
    )
    return merge_heads(ctx, y) if is_merged else y, k, v, scores


def _as_heads(ctx: Context, name: str, x: Array, heads: int | None, is_merged: bool) -> Array:
    if is_merged:
        return split_heads(ctx, name, x, heads)
    check_shape(name, x, ("batch", heads or "heads", "length", "size"))
    return x


def _padded_mask(ctx: Context, mask: Array, keys: int) -> Array:
    """A boolean or float mask that hides the keys past its end."""
    if ctx.type_of(mask) in INTEGERS:
        mask = ctx.xp.astype(mask, ctx.xp.float32)
    if not mask.ndim or mask.shape[-1] >= keys:
        return mask
    pads = [*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1])]
    return ctx.primitives.pad(mask, pads, value=False if mask.dtype == ctx.xp.bool else -inf)


def _flex_types(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Type:
    usual = DataType.DOUBLE if input_types[0] == DataType.DOUBLE else DataType.FLOAT
    precision = attributes.get("softmax_precision") or usual
    for name in ("score_mod", "prob_mod"):
        types = attributes[name].infer([precision]) if name in attributes else None
        if types is not None and list(types) not in ([precision], [UNKNOWN]):
            raise InvalidModelError(
                f"{name} gives ({', '.join(map(type_name, types))}). Make it give one "
                f"{type_name(precision)}, as it takes."
            )
    return input_types[0]


@kernel("FlexAttention", domain="ai.onnx.preview", output_types=_flex_types, halves=True)
def flex_attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    scale: float | None = None,
    softmax_precision: DataType | None = None,
    score_mod: Body | None = None,
    prob_mod: Body | None = None,
) -> Array:
    """prob_mod(softmax(score_mod(scale * Q @ Kᵀ))) @ V for each head.

    Each of the two subgraphs maps all of [batch, heads, queries, keys] to that shape, and may be
    absent. `scale` defaults to 1 / sqrt(size).
    """

    def modified(name: str, body: Body | None, x: Array) -> Array:
        if body is None:
            return x
        y = ctx.to_device(body(x)[0])
        check_shape(f"the result of {name}", y, x.shape)
        return y

    check_heads(q, k, v)
    # A node with subgraphs never falls back, so halves that the device lacks wait on the host.
    is_lacking = ctx.namespace_of(q) is not ctx.xp
    dtype = q.dtype
    if is_lacking:
        q, k, v = (ctx.to_device(_at_least_float32(ctx, x)) for x in (q, k, v))
    if score_mod is None and prob_mod is None:
        y, _ = attend(ctx, q, k, v, None, scale=scale, precision=softmax_precision)
    else:
        scores = scores_of(ctx, q, k, scale_or_default(scale, q))
        scores = modified("score_mod", score_mod, in_precision(ctx, scores, softmax_precision))
        weights = modified("prob_mod", prob_mod, ctx.primitives.softmax(scores, axis=-1))
        y = weighted_values(ctx, weights, v)
    return ctx.to_host(y).astype(dtype) if is_lacking else ctx.xp.astype(y, dtype, copy=False)


def _at_least_float32(ctx: Context, x: Array) -> Array:
    xp = ctx.namespace_of(x)
    return x if x.dtype == xp.float64 else xp.astype(x, xp.float32)
