"""Normalisation of the last axis, in place on one new array."""

from __future__ import annotations

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.primitives.normalization import layer_norm, margin, rms_norm
from onnx_aa.primitives.ranges import SAFE_SUM
from onnx_aa_backends._overrides import override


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
    if not _suits(x, axis) or (deviation := _root_mean_square(x, epsilon)) is None:
        return NotImplemented
    y = x / deviation
    if scale is not None:
        y *= scale
    return y


def _suits(x: Array, axis: int) -> bool:
    return bool(x.dtype.char in "fd" and x.size and axis in (-1, x.ndim - 1))


def _mean(x: HostArray) -> Array:
    # Only along a contiguous axis does NumPy add in pairs.
    return np.add.reduce(np.ascontiguousarray(x), -1, keepdims=True) / x.shape[-1]


def _root_mean_square(x: HostArray, epsilon: float) -> Array | None:
    """None if the squares leave the range of their type."""
    square = _mean(x * x) + epsilon
    is_in_range = square.max() < np.inf and (epsilon > SAFE_SUM or square.min() > SAFE_SUM)
    return np.sqrt(square) if is_in_range else None
