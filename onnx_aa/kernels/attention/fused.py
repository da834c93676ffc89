"""The fused operators of transformers."""

from __future__ import annotations

from math import inf, nan

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._shape_checks import check_broadcasts
from onnx_aa.kernels.nn.fused import _fused, _has_shape, _require
from onnx_aa.kernels.quantized.matmul import is_layer, layer


@_fused(
    "QuantizedLinear",
    "A: T1, B: T2, a_zero_point?: T1, b_zero_point?: T2, scale: float, bias?: float -> Y: float",
)
def quantized_linear(
    ctx: Context,
    a: Array,
    b: Array,
    a_zero_point: Array | None,
    b_zero_point: Array | None,
    scale: Array,
    bias: Array | None = None,
    *,
    matrix_only: bool = False,
) -> Array:
    _require(is_layer(ctx, a, b, a_zero_point, b_zero_point, scale))
    _require(_has_shape(bias, b.shape[1:]) and (a.ndim == 2 or not matrix_only))
    return layer(ctx, a, b, a_zero_point, b_zero_point, scale, bias)


@_fused("Attention", "Q: T, K: T, V: T, mask?: M, bias?: T, divisor?: T -> Y: T")
def attention(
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
    """`k` comes transposed. A boolean mask is Where's condition, and any other is added."""
    xp, missing = ctx.xp, 4 - q.ndim
    _require(max(rank, 2) <= q.ndim == k.ndim == v.ndim <= 4 and axis in (-1, q.ndim - 1))
    _require(q.shape[:-2] == k.shape[:-2] == v.shape[:-2] and 0 not in (*q.shape, *v.shape))
    _require(q.shape[-1] == k.shape[-2] and k.shape[-1] == v.shape[-2])
    _require(_has_shape(divisor, (), (1,)))
    for addend in (mask, bias):
        check_broadcasts("mask", addend, (*q.shape[:-1], k.shape[-1]))
    mask = mask if bias is None else mask + bias
    q = q if divisor is None else q / divisor
    if missing:
        q, k, v = (xp.reshape(x, (*(1,) * missing, *x.shape)) for x in (q, k, v))

    k = xp.matrix_transpose(k)
    if mask is not None and mask.dtype == xp.bool:
        y = _attend_where(ctx, q, k, v, ~mask if true_hides else mask, scale)
    else:
        y = ctx.primitives.attention(q, k, v, mask, scale=scale)
        y = _clear_nan(ctx, y, v) if clears_nan else _nan_where_blind(ctx, y, mask)
    return xp.reshape(y, y.shape[missing:]) if missing else y


def _attend_where(ctx: Context, q: Array, k: Array, v: Array, seen: Array, scale: float) -> Array:
    """Where replaces scores. The primitive agrees if each query sees a key and no score is NaN."""
    xp = ctx.xp
    _require(seen.ndim and all(map(ctx.may_check, (q, k, v, seen))))
    _require(ctx.to_host(xp.all(xp.any(seen, axis=-1))))
    y = ctx.primitives.attention(q, k, v, seen, scale=scale)
    _require(_lacks_nan(ctx, y))
    return y


def _nan_where_blind(ctx: Context, y: Array, mask: Array | None) -> Array:
    """For a query that sees no key, Softmax gives NaN where the primitive gives zeros."""
    if mask is None:
        return y
    is_blind = ctx.xp.all(mask == -inf, axis=-1 if mask.ndim else None, keepdims=True)
    if ctx.may_check(is_blind) and not ctx.to_host(is_blind).any():
        return y
    return ctx.xp.where(is_blind, nan, y)


def _clear_nan(ctx: Context, y: Array, v: Array) -> Array:
    """Weights of NaN count as zeros, so only `v` can bring NaN into the result."""
    if _lacks_nan(ctx, y):
        return y
    return ctx.xp.where(ctx.xp.isnan(y), ctx.xp.sum(v * 0, axis=-2, keepdims=True), y)


def _lacks_nan(ctx: Context, y: Array) -> bool:
    """Whether an array is known to hold no NaN."""
    return ctx.may_check(y) and not ctx.to_host(ctx.xp.isnan(ctx.xp.sum(y)))
