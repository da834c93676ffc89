"""The operators that graph rewrites put in place of several nodes.

A rewrite rarely knows ranks and shapes, so each kernel checks that its inputs are the ones that its
primitive takes. If it raises one of our errors, the nodes that it stands for run in its place: they
give the general result, or the error in the user's own terms.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf, nan
from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._kernel import FUSED, F, kernel
from onnx_aa.kernels._shape_checks import check_broadcasts
from onnx_aa.kernels.nn._windows import Ints, conv_windows
from onnx_aa.kernels.quantized.matmul import is_layer, layer
from onnx_aa.primitives.matmul import may_drift, widen


def _fused(op_type: str, signature: str, halves: bool = True) -> Callable[[F], F]:
    return kernel(op_type, domain=FUSED, signature=signature, halves=halves)


def _require(fits: object) -> None:
    if not fits:
        raise InvalidArgumentError("its inputs do not fit the fused kernel.")


def _has_shape(x: Array | None, *shapes: tuple[int, ...]) -> bool:
    return x is None or x.shape in shapes


@_fused("Activation", "X: T -> Y: T")
def activate(ctx: Context, x: Array, *, activation: str, rank: int) -> Array:
    """Here and below, `rank` is that of the pattern's constants, which broadcast `x` to it."""
    _require(x.ndim >= rank)
    return ctx.primitives.activate(x, activation)


@_fused("WholePower", "X: T -> Y: T", halves=False)
def whole_power(ctx: Context, x: Array, *, exponent: int, rank: int) -> Array:
    _require(x.ndim >= rank)
    square = x * x
    return square if exponent == 2 else square * (x if exponent == 3 else square)


@_fused("LayerNorm", "X: T, scale?: T, bias?: T -> Y: T")
def layer_norm(
    ctx: Context,
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axes: Ints,
    epsilon: float,
    rank: int,
) -> Array:
    axis = _first_of_last_axes(x, axes, rank, scale, bias)
    return ctx.primitives.layer_norm(x, scale, bias, axis=axis, epsilon=epsilon)


@_fused("RMSNorm", "X: T, scale?: T, bias?: T -> Y: T")
def rms_norm(
    ctx: Context,
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    axes: Ints,
    epsilon: float,
    rank: int,
) -> Array:
    axis = _first_of_last_axes(x, axes, rank, scale, bias)
    if bias is None:
        return ctx.primitives.rms_norm(x, scale, axis=axis, epsilon=epsilon)
    y = ctx.primitives.rms_norm(widen(ctx, x), scale, axis=axis, epsilon=epsilon)
    return y + widen(ctx, bias)


def _first_of_last_axes(x: Array, axes: Ints, rank: int, *parameters: Array | None) -> int:
    first = x.ndim - len(axes)
    counted = sorted(axis + x.ndim if axis < 0 else axis for axis in axes)
    _require(x.ndim >= rank and first >= 0 and counted == list(range(first, x.ndim)))
    for parameter in parameters:
        check_broadcasts("weight", parameter, x.shape)
    return int(first)


@_fused("Linear", "X: T, weight: T, bias?: T, residual?: T -> Y: T")
def linear(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str | None = None,
    transposed: bool = False,
    matrix_only: bool = False,
    rank: int = 0,
) -> Array:
    _require(weight.ndim == 2 and (x.ndim == 2 if matrix_only else x.ndim) and x.ndim >= rank)
    weight = ctx.xp.matrix_transpose(weight) if transposed else weight
    depth, width = weight.shape
    if residual is None and not _has_shape(bias, (width,)):  # A feed may be either.
        bias, residual = None, bias
    _require(x.shape[-1] == depth and _has_shape(bias, (width,)))
    _require(_has_shape(residual, (*x.shape[:-1], width)) and not may_drift(ctx, x, weight))
    ctx.reserve((*x.shape[:-1], width), x.dtype)
    return ctx.primitives.fused_linear(x, weight, bias, residual, activation=activation)


@_fused("Conv", "X: T, W: T, B?: T, residual?: T -> Y: T")
def conv(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    residual: Array | None = None,
    *,
    activation: str | None = None,
    rank: int = 0,
    group: int = 1,
    **placement: Any,
) -> Array:
    x, windows = conv_windows(ctx, x, w, b, group=group, **placement)
    _require(x.ndim >= rank)
    if residual is not None:
        _require(residual.shape == (x.shape[0], w.shape[0], *windows.counts(x.shape[2:])))
    return ctx.primitives.fused_conv(
        x, w, b, residual, activation=activation, group=group, **windows.placement
    )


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
