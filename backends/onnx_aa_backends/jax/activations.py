"""Elementwise functions, softmax and normalisation, each compiled as one XLA computation."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.activations import (
    clip,
    erf,
    fitted_erfc,
    gelu,
    gelu_logit,
    power,
    relu,
    sigmoid,
)
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.normalization import layer_norm, rms_norm, softmax, trailing_axes
from onnx_aa.tuned.ranges import SAFE_SUM
from onnx_aa_backends._overrides import override
from onnx_aa_backends.jax.matmul import accumulator
from onnx_aa_backends.jax.tracing import by_platform

_relu = jax.jit(lambda x: jnp.where(x <= 0, 0, x))
_maximum: Any = jax.custom_jvp(lambda x: jnp.maximum(x, 0))
_maximum.defjvps(lambda tangent, y, x: jnp.where(x <= 0, 0, tangent))  # torch's, at 0 and NaN too.
_tanh_gelu = jax.jit(lambda x: x * jax.lax.logistic(gelu_logit(x)))
_plain_gelu = jax.jit(lambda x: x * (jax.lax.erfc(x * -(0.5**0.5)) * 0.5))
# On a CPU, XLA's own erfc takes twice as long. Its erf leaves few digits far below zero.
_exact_gelu = jax.jit(lambda x: x * (fitted_erfc(jnp, x * -(0.5**0.5)) * 0.5))
_softmax = jax.jit(jax.nn.softmax, static_argnames="axis")


@override(relu)
def jax_relu(ctx: Context, x: Array) -> Array:
    return _maximum(x) if ctx.is_in_users_trace(x) else _relu(x)


@override(sigmoid)
def jax_sigmoid(ctx: Context, x: Array) -> Array:
    return jax.lax.logistic(upcast(ctx, x)).astype(x.dtype)


@override(erf)
def jax_erf(ctx: Context, x: Array) -> Array:
    return jax.lax.erf(upcast(ctx, x)).astype(x.dtype)


@override(gelu)
def jax_gelu(ctx: Context, x: Array, *, approximate: bool) -> Array:
    wide = upcast(ctx, x)
    y = _tanh_gelu(wide) if approximate else by_platform(ctx, _exact_gelu, _plain_gelu, wide)
    return y.astype(x.dtype)


@override(softmax)
def jax_softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    return _softmax(upcast(ctx, x), axis=axis).astype(x.dtype)


@override(clip)
def jax_clip(ctx: Context, x: Array, low: Array | float, high: Array | float) -> Array:
    return ctx.xp.clip(x, low, high).astype(x.dtype) if ctx.is_traced(x) else NotImplemented


@override(power)
def jax_power(ctx: Context, x: Array, exponent: Array) -> Array:
    is_number = exponent.size == 1 and exponent.ndim <= x.ndim and ctx.may_read(exponent)
    number: Any = np.asarray(exponent).item() if is_number else None
    if number == 0.5:
        return jnp.sqrt(jnp.where(x == -jnp.inf, jnp.inf, x))
    if number in (2, 3):
        return x ** int(number)
    return x**exponent if exponent.dtype == x.dtype and ctx.is_in_users_trace(x) else NotImplemented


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
