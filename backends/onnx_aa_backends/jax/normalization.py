"""Normalisation as one compiled call, where the portable version makes ten."""

from __future__ import annotations

from functools import partial

import jax

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.normalization import (
    layer_norm,
    rms_norm,
    trailing_axes,
)
from onnx_aa.tuned.ranges import SAFE_SUM
from onnx_aa_backends._overrides import override
from onnx_aa_backends.jax.matmul import accumulator


@partial(jax.jit, static_argnums=(3, 4, 5))
def _normalize(
    x: Array, scale: Array | None, bias: Array | None, axis: int, epsilon: float, center: bool
) -> tuple[Array, Array]:
    y, axes = x.astype(accumulator(x)), trailing_axes(x, axis)
    if center:  # Measured from its first element, a flat row has no mean to round.
        y = y - jax.lax.stop_gradient(y[(..., *[slice(1)] * len(axes))])
        y = y - y.mean(axes, keepdims=True)
    variance = (y * y).mean(axes, keepdims=True)
    y = y * jax.lax.rsqrt(variance + epsilon)
    y = y if scale is None else y * scale
    return (y if bias is None else y + bias).astype(x.dtype), variance


@override(layer_norm)
def jax_layer_norm(
    ctx: Context, x: Array, scale: Array | None, bias: Array | None, *, axis: int, epsilon: float
) -> Array:
    y, variance = _normalize(x, scale, bias, axis, epsilon, True)
    return y if ctx.is_in_range(variance, SAFE_SUM - epsilon) else NotImplemented


@override(rms_norm)
def jax_rms_norm(
    ctx: Context, x: Array, scale: Array | None, *, axis: int, epsilon: float
) -> Array:
    y, square = _normalize(x, scale, None, axis, epsilon, False)
    return y if ctx.is_in_range(square, SAFE_SUM - epsilon) else NotImplemented
