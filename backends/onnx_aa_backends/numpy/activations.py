"""Elementwise functions, softmax and normalisation in few passes, each in place on the result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.primitives import activations
from onnx_aa.primitives.activations import GELU_CUBIC, GELU_SCALE, ends_in_halves
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.normalization import layer_norm, rms_norm, softmax
from onnx_aa.tuned.ranges import SAFE_SUM, margin
from onnx_aa_backends._overrides import override

_BLOCK = 2**15
"""Elements to work on at a time: three float32 blocks fit a second-level cache."""

_SMALL = 2**12

_ATANH_OF_ERF = (
    1.12837927,
    0.102769056,
    -1.91830563e-4,
    -6.19784859e-4,
    8.76374006e-5,
    -5.66848725e-6,
    1.41852873e-7,
)
"""erf(x) = tanh(x P(x²)) within a relative 1e-7: a minimax fit up to 4.2, past which P grows."""

# As (1 + tanh(t)) / 2 = 1 / (1 + exp(-2t)), both forms of GELU are x / (1 + exp(x Q(x²))).
_EXACT_GELU = tuple(-math.sqrt(2) * c / 2**n for n, c in enumerate(_ATANH_OF_ERF))
_TANH_GELU = (-2 * GELU_SCALE, -2 * GELU_SCALE * GELU_CUBIC)


@override(activations.relu)
def numpy_relu(ctx: Context, x: Array) -> Array:
    if x.dtype in (np.float32, np.float64):
        # Against a scalar, `clip` is twice as fast, but costs more to call.
        return x.clip(0, np.inf) if x.size > _SMALL else np.maximum(x, 0)
    return np.maximum(x, x.dtype.type(0))


@override(activations.leaky_relu)
def numpy_leaky_relu(ctx: Context, x: Array, alpha: float) -> Array:
    return np.maximum(x, x * alpha) if 0 < alpha <= 1 else NotImplemented


@override(activations.clip)
def numpy_clip(ctx: Context, x: Array, low: Array | float, high: Array | float) -> Array:
    return x.clip(low, high).astype(x.dtype, copy=False)


@override(activations.power)
def numpy_power(ctx: Context, x: Array, exponent: Array) -> Array:
    number = exponent.item() if exponent.size == 1 and exponent.ndim <= x.ndim else None
    if number == 0.5:
        return np.sqrt(np.where(x == -np.inf, np.inf, x))
    if number not in (2, 3):
        return NotImplemented
    y = np.square(x)
    if number == 3:
        y *= x
    return y


@override(activations.sigmoid)
def numpy_sigmoid(ctx: Context, x: Array) -> Array:
    y = np.asarray(-upcast(ctx, x))
    np.exp(y, out=y)
    y += 1
    return np.divide(1, y, out=y).astype(x.dtype, copy=False)


@override(activations.erf)
def numpy_erf(ctx: Context, x: Array) -> Array:
    if x.dtype == np.float64:
        return NotImplemented
    y = np.empty_like(x, dtype=np.float32)
    for _, block in _odd_polynomial(_ATANH_OF_ERF, upcast(ctx, x), y):
        np.tanh(block, out=block)
    return y.astype(x.dtype, copy=False)


@override(activations.gelu)
def numpy_gelu(ctx: Context, x: Array, *, approximate: bool) -> Array:
    if x.dtype == np.float64 or (not approximate and ends_in_halves(ctx, x)):
        return NotImplemented
    y = np.empty_like(x, dtype=np.float32)
    coefficients = _TANH_GELU if approximate else _EXACT_GELU
    for source, block in _odd_polynomial(coefficients, upcast(ctx, x), y):
        np.exp(block, out=block)
        block += 1
        np.divide(source, block, out=block)
    return y.astype(x.dtype, copy=False)


@override(softmax)
def numpy_softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    wide = upcast(ctx, x)
    y = wide - wide.max(axis, keepdims=True, initial=-np.inf)
    np.exp(y, out=y)
    y /= ctx.xp.sum(y, axis=axis, keepdims=True)
    return y.astype(x.dtype, copy=False)


def _odd_polynomial(
    coefficients: Sequence[float], x: HostArray, y: HostArray
) -> Iterator[tuple[HostArray, HostArray]]:
    """Write x P(x²) to `y`, and yield each block of both while it is still in the cache."""
    scratch = np.empty(min(x.size, _BLOCK), dtype=y.dtype)
    with np.nditer(
        (x, y),
        flags=("external_loop", "buffered", "zerosize_ok"),
        op_flags=(("readonly",), ("writeonly",)),
        buffersize=_BLOCK,
    ) as blocks:
        for source, block in blocks:
            square = np.square(source, out=scratch[: source.size])
            np.multiply(square, coefficients[-1], out=block)
            for coefficient in coefficients[-2:0:-1]:
                block += coefficient
                block *= square
            block += coefficients[0]
            block *= source
            yield source, block


_SHORT = 1024
_LONGEST_TOKEN, _LARGEST_SQUARE = 2**14, 1e38
"""A language model normalises one such row at a time, and Python's floats cost less than arrays."""


@override(layer_norm)
def numpy_layer_norm(
    ctx: Context, x: Array, scale: Array | None, bias: Array | None, *, axis: int, epsilon: float
) -> Array:
    if not _suits(x, axis):
        return NotImplemented
    mean = _mean(x)
    y = x - mean
    deviation = _root_mean_square(y, epsilon)
    if deviation is None or not margin(mean, deviation * deviation).min() > 0:
        return NotImplemented
    y /= deviation
    if scale is not None:
        y *= scale
    if bias is not None:
        y += bias
    return y


@override(rms_norm)
def numpy_rms_norm(
    ctx: Context, x: Array, scale: Array | None, *, axis: int, epsilon: float
) -> Array:
    if not _suits(x, axis):
        return NotImplemented
    if x.size == x.shape[-1] <= _LONGEST_TOKEN and x.flags.c_contiguous:
        square = float(np.vdot(x, x)) / x.size + epsilon
        deviation: Array = square**0.5 if SAFE_SUM < square < _LARGEST_SQUARE else None
    else:
        deviation = _root_mean_square(x, epsilon)
    if deviation is None:
        return NotImplemented
    y = x / deviation
    if scale is not None:
        y *= scale
    return y


def _suits(x: Array, axis: int) -> bool:
    return bool(x.dtype.char in "fd" and x.size and axis in (-1, x.ndim - 1))


def _mean(x: HostArray) -> Array:
    if _has_many_short_rows(x):
        return (x @ np.ones(x.shape[-1], x.dtype))[..., None] / x.shape[-1]
    # Only along a contiguous axis does NumPy add in pairs.
    return np.add.reduce(np.ascontiguousarray(x), -1, keepdims=True) / x.shape[-1]


def _has_many_short_rows(x: HostArray) -> bool:
    """NumPy's sum pays for each row. BLAS does not, and adds short ones well enough."""
    return x.shape[-1] <= _SHORT and x.size >= 8 * x.shape[-1] and x.flags.c_contiguous


def _root_mean_square(x: HostArray, epsilon: float) -> Array | None:
    """None if the squares leave the range of their type."""
    if _has_many_short_rows(x):
        square = np.vecdot(x, x)[..., None] / x.shape[-1] + epsilon
    else:
        square = _mean(x * x) + epsilon
    is_in_range = square.max() < np.inf and (epsilon > SAFE_SUM or square.min() > SAFE_SUM)
    return np.sqrt(square) if is_in_range else None
