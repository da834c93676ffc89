"""Elementwise functions and softmax, each compiled as one XLA computation."""

from __future__ import annotations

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
from onnx_aa.primitives.matmul import widen
from onnx_aa.primitives.normalization import softmax
from onnx_aa_backends._overrides import override
from onnx_aa_backends.jax._staging import by_platform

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
    return jax.lax.logistic(widen(ctx, x)).astype(x.dtype)


@override(erf)
def jax_erf(ctx: Context, x: Array) -> Array:
    return jax.lax.erf(widen(ctx, x)).astype(x.dtype)


@override(gelu)
def jax_gelu(ctx: Context, x: Array, *, approximate: bool) -> Array:
    wide = widen(ctx, x)
    y = _tanh_gelu(wide) if approximate else by_platform(ctx, _exact_gelu, _plain_gelu, wide)
    return y.astype(x.dtype)


@override(softmax)
def jax_softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    return _softmax(widen(ctx, x), axis=axis).astype(x.dtype)


@override(clip)
def jax_clip(ctx: Context, x: Array, low: Array | float, high: Array | float) -> Array:
    return ctx.xp.clip(x, low, high).astype(x.dtype) if ctx.is_in_users_trace(x) else NotImplemented


@override(power)
def jax_power(ctx: Context, x: Array, exponent: Array) -> Array:
    is_number = exponent.size == 1 and exponent.ndim <= x.ndim and ctx.may_read(exponent)
    number: Any = np.asarray(exponent).item() if is_number else None
    if number == 0.5:
        return jnp.sqrt(jnp.where(x == -jnp.inf, jnp.inf, x))
    if number in (2, 3):
        return x ** int(number)
    return x**exponent if exponent.dtype == x.dtype and ctx.is_in_users_trace(x) else NotImplemented
