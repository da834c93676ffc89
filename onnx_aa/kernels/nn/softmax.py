"""Softmax, LogSoftmax and Hardmax."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._kernel import kernel
from onnx_aa.primitives.matmul import widen

_LEEWAY = 0.95 * 2**-12
"""As a share of any float16, this is less than half a unit in its last place."""


@kernel("Softmax", since=13, halves=True)
def softmax(ctx: Context, input: Array, axis: int) -> Array:
    axis = normalize_axis(axis, input.ndim)
    if ctx.type_of(input) == DataType.FLOAT16 and input.shape[axis]:
        return _float16_softmax(ctx, input, axis)
    return ctx.primitives.softmax(input, axis=axis)


def _float16_softmax(ctx: Context, x: Array, axis: int) -> Array:
    """One of the two float16 numbers beside the true value, so within a unit in the last place.

    The schema's function body rounds the exponentials and their sum, and so strays further. We
    lean its way as far as that bound allows: ONNX's expanded Attention cases depend on it.
    """
    xp = ctx.xp

    def rounded(y: Array) -> Array:
        return widen(ctx, xp.astype(y, x.dtype))

    wide = widen(ctx, x)
    weights = xp.exp(wide - xp.max(wide, axis=axis, keepdims=True))
    exact = weights / xp.sum(weights, axis=axis, keepdims=True)
    weights = rounded(weights)
    stepwise = weights / rounded(xp.sum(weights, axis=axis, keepdims=True))
    low, high = exact * (1 - _LEEWAY), exact * (1 + _LEEWAY)
    return xp.where(stepwise < low, low, xp.where(stepwise > high, high, stepwise))


@kernel("LogSoftmax", since=13, halves=True)
def log_softmax(ctx: Context, input: Array, axis: int) -> Array:
    return ctx.primitives.log_softmax(input, axis=normalize_axis(axis, input.ndim))


@kernel("Hardmax", since=13)
def hardmax(ctx: Context, input: Array, axis: int) -> Array:
    xp, axis = ctx.xp, normalize_axis(axis, input.ndim)
    if 0 in input.shape:
        return input
    first = xp.argmax(input, axis=axis, keepdims=True)
    positions = xp.arange(input.shape[axis], dtype=first.dtype, device=ctx.device)
    positions = xp.reshape(positions, (-1, *(1,) * (input.ndim - axis - 1)))
    return xp.astype(positions == first, input.dtype)


@kernel("Softmax", since=1, halves=True)
def softmax_1(ctx: Context, input: Array, axis: int) -> Array:
    return _on_flattened(ctx, softmax, input, axis)


@kernel("LogSoftmax", since=1, halves=True)
def log_softmax_1(ctx: Context, input: Array, axis: int) -> Array:
    return _on_flattened(ctx, log_softmax, input, axis)


@kernel("Hardmax", since=1)
def hardmax_1(ctx: Context, input: Array, axis: int) -> Array:
    return _on_flattened(ctx, hardmax, input, axis)


def _on_flattened(ctx: Context, function: Callable[..., Array], x: Array, axis: int) -> Array:
    """Before opset 13, all dimensions from `axis` onward form one row."""
    axis, shape = normalize_axis(axis, x.ndim), x.shape
    if axis == x.ndim - 1:
        return function(ctx, x, axis)
    rows = ctx.xp.reshape(x, (prod(shape[:axis]), prod(shape[axis:])))
    return ctx.xp.reshape(function(ctx, rows, 1), shape)
