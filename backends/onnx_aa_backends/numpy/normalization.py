"""Normalisation of the last axis, in place on one new array."""

from __future__ import annotations

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.primitives.normalization import layer_norm, rms_norm
from onnx_aa.tuned.ranges import SAFE_SUM, margin
from onnx_aa_backends._overrides import override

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
