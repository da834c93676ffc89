"""The Reduce operators."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import TypeAlias

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, DType
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._elementwise import is_integer, narrowest_type, through_floats
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels.math._integer_reductions import integer_mean, integer_norm
from onnx_aa.primitives.ranges import (
    Axes,
    average,
    count_along,
    is_known_finite,
    norm,
    with_headroom,
    without_overflow,
)

Reduction: TypeAlias = Callable[[Context, Array, Axes, bool], Array]


def _reduction(op_type: str) -> Callable[[Reduction], Reduction]:
    """Register a function of at least one axis, each counted from the front, and `keepdims`."""

    def register(function: Reduction) -> Reduction:
        @kernel(op_type)
        def reduce(
            ctx: Context,
            data: Array,
            keepdims: bool,
            axes: tuple[int, ...] = (),
            noop_with_empty_axes: bool = False,
        ) -> Array:
            if axes:  # A repeated axis counts once, as in onnxruntime.
                distinct = {normalize_axis(axis, data.ndim) for axis in axes}
                return function(ctx, data, tuple(sorted(distinct)), keepdims)
            if data.ndim and not noop_with_empty_axes:
                return function(ctx, data, tuple(range(data.ndim)), keepdims)
            # Each element is reduced alone, so steps such as squaring still apply.
            return function(ctx, ctx.xp.expand_dims(data, axis=0), (0,), False)

        return function

    return register


@_reduction("ReduceSum")
def reduce_sum(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    if is_integer(ctx, x):
        return _plain_sum(ctx, x, axes, keepdims)
    y = without_overflow(ctx, lambda x: _plain_sum(ctx, x, axes, True), x)
    return _finish(ctx, y, axes, keepdims)


@_reduction("ReduceProd")
def reduce_prod(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    if is_integer(ctx, x):
        return ctx.xp.prod(x, axis=axes, keepdims=keepdims, dtype=_total_dtype(ctx, x))
    return _finish(ctx, _float_product(ctx, x, axes), axes, keepdims)


def _float_product(ctx: Context, x: Array, axes: Axes) -> Array:
    """Through logarithms, where finite factors overflowed or underflowed on the way."""
    xp, along = ctx.xp, {"axis": axes, "keepdims": True}
    y, tiny = xp.prod(x, **along), float(xp.finfo(x.dtype).smallest_normal)
    if is_known_finite(ctx, xp.abs(y), tiny):
        return y
    is_plain = xp.isfinite(y) & ((xp.abs(y) >= tiny) | xp.any(x == 0, **along))
    is_plain = is_plain | ~xp.all(xp.isfinite(x), **along)
    # Each formula sees only its own rows, which keeps the other's gradient finite.
    sizes = xp.astype(xp.where(is_plain | (x == 0), 1.0, xp.abs(x)), ctx.widest_float)
    size = xp.astype(xp.exp(xp.sum(xp.log(sizes), **along)), x.dtype)
    signs = xp.astype(x > 0, x.dtype) - xp.astype(x < 0, x.dtype)
    y = xp.prod(xp.where(is_plain, x, signs), **along)
    return y * xp.where(y == 0, 1.0, size)


@_reduction("ReduceMean")
def reduce_mean(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    # The mean of nothing is 0, as in onnxruntime.
    y = (integer_mean if is_integer(ctx, x) else average)(ctx, x, axes)
    return _finish(ctx, y, axes, keepdims)


@_reduction("ReduceMax")
def reduce_max(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    if ctx.type_of(x) == DataType.BOOL:
        return ctx.xp.any(x, axis=axes, keepdims=keepdims)
    if not count_along(x, axes):
        lowest = int(narrowest_type(ctx, x).min) if is_integer(ctx, x) else -inf
        return _reduce_nothing(ctx, x, axes, keepdims, lowest)
    return ctx.primitives.extreme(x, largest=True, axis=axes, keepdims=keepdims)


@_reduction("ReduceMin")
def reduce_min(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    if ctx.type_of(x) == DataType.BOOL:
        return ctx.xp.all(x, axis=axes, keepdims=keepdims)
    if not count_along(x, axes):
        highest = int(narrowest_type(ctx, x).max) if is_integer(ctx, x) else inf
        return _reduce_nothing(ctx, x, axes, keepdims, highest)
    return ctx.primitives.extreme(x, largest=False, axis=axes, keepdims=keepdims)


@_reduction("ReduceSumSquare")
def reduce_sum_square(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    return _plain_sum(ctx, x * x, axes, keepdims)


@_reduction("ReduceL1")
def reduce_l1(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    return _plain_sum(ctx, ctx.xp.abs(x), axes, keepdims)


@_reduction("ReduceL2")
def reduce_l2(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    y = integer_norm(ctx, x, axes) if is_integer(ctx, x) else norm(ctx, x, axes, 2)
    return _finish(ctx, y, axes, keepdims)


@_reduction("ReduceLogSum")
def reduce_log_sum(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    def log_sum(real: Array) -> Array:
        total, unit = with_headroom(ctx, lambda x: _plain_sum(ctx, x, axes, True), real)
        y = ctx.xp.log(total)
        return _finish(ctx, y if unit is None else y + ctx.xp.log(unit), axes, keepdims)

    return through_floats(ctx, log_sum, x)


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    xp = ctx.xp

    def log_sum_exp(real: Array) -> Array:
        peak = reduce_max(ctx, real, axes, True)
        peak = xp.where(xp.isfinite(peak), peak, 0.0)
        # The peak adds exactly 1 to the sum, which would swallow small terms. It is counted apart.
        shifted = real - peak
        ones = xp.astype(shifted == 0, real.dtype)
        small = _plain_sum(ctx, xp.exp(shifted) - ones, axes, keepdims)
        excess = small + (_plain_sum(ctx, ones, axes, keepdims) - 1.0)
        y = xp.log1p(excess)
        return y + xp.reshape(peak, y.shape)

    return through_floats(ctx, log_sum_exp, x)


def _plain_sum(ctx: Context, x: Array, axes: Axes, keepdims: bool) -> Array:
    return ctx.xp.sum(x, axis=axes, keepdims=keepdims, dtype=_total_dtype(ctx, x))


def _finish(ctx: Context, y: Array, axes: Axes, keepdims: bool) -> Array:
    """Drop the axes that were reduced to size one, unless they are to be kept."""
    return y if keepdims else ctx.xp.squeeze(y, axis=axes)


def _total_dtype(ctx: Context, x: Array) -> DType:
    """Left to themselves, libraries total integers in 64 bits, which a device may lack."""
    if not is_integer(ctx, x) or ctx.has(DataType.INT64):
        return None
    return ctx.dtype(DataType.INT32 if ctx.type_of(x).is_signed() else DataType.UINT32)


def _reduce_nothing(ctx: Context, x: Array, axes: Axes, keepdims: bool, identity: float) -> Array:
    zeros = ctx.xp.sum(x, axis=axes, keepdims=keepdims, dtype=x.dtype)
    return zeros + ctx.asarray(identity, x.dtype)
