"""Softmax, LogSoftmax and Hardmax."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._kernel import kernel


@kernel("Softmax", since=13, halves=True)
def softmax(ctx: Context, input: Array, axis: int) -> Array:
    """exp(x) / sum(exp(x)) along `axis`."""
    return ctx.primitives.softmax(input, axis=normalize_axis(axis, input.ndim))


@kernel("LogSoftmax", since=13, halves=True)
def log_softmax(ctx: Context, input: Array, axis: int) -> Array:
    """x - log(sum(exp(x))) along `axis`."""
    return ctx.primitives.log_softmax(input, axis=normalize_axis(axis, input.ndim))


@kernel("Hardmax", since=13)
def hardmax(ctx: Context, input: Array, axis: int) -> Array:
    """1 at the first maximum along `axis`, and 0 elsewhere."""
    xp, axis = ctx.xp, normalize_axis(axis, input.ndim)
    if 0 in input.shape:
        return input
    first = xp.argmax(input, axis=axis, keepdims=True)
    positions = xp.arange(input.shape[axis], dtype=first.dtype, device=ctx.device)
    positions = xp.reshape(positions, (-1, *(1,) * (input.ndim - axis - 1)))
    return xp.astype(positions == first, input.dtype)


@kernel("Softmax", since=1, halves=True)
def softmax_1(ctx: Context, input: Array, axis: int) -> Array:
    """exp(x) / sum(exp(x)) over all axes from `axis` on, which form one row."""
    return _on_flattened(ctx, softmax, input, axis)


@kernel("LogSoftmax", since=1, halves=True)
def log_softmax_1(ctx: Context, input: Array, axis: int) -> Array:
    """x - log(sum(exp(x))) over all axes from `axis` on, which form one row."""
    return _on_flattened(ctx, log_softmax, input, axis)


@kernel("Hardmax", since=1)
def hardmax_1(ctx: Context, input: Array, axis: int) -> Array:
    """1 at the first maximum and 0 elsewhere, over all axes from `axis` on, which form one row."""
    return _on_flattened(ctx, hardmax, input, axis)


def _on_flattened(ctx: Context, function: Callable[..., Array], x: Array, axis: int) -> Array:
    """Before opset 13, all dimensions from `axis` onward form one row."""
    axis, shape = normalize_axis(axis, x.ndim), x.shape
    if axis == x.ndim - 1:
        return function(ctx, x, axis)
    rows = ctx.xp.reshape(x, (prod(shape[:axis]), prod(shape[axis:])))
    return ctx.xp.reshape(function(ctx, rows, 1), shape)
