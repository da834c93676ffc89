"""The array API for NumPy, with less Python around the functions that every model calls."""

from __future__ import annotations

from typing import Any

import array_api_compat.numpy as compat
import numpy as np

from onnx_aa.core.namespaces import with_steady_sums
from onnx_aa.core.value_types import Array, DType


def _astype(x: Array, dtype: DType, /, *, copy: bool = True, **more: Any) -> Array:
    return compat.astype(x, dtype, copy=copy, **more) if more else x.astype(dtype, copy=copy)


def _reshape(x: Array, /, shape: tuple[int, ...], **more: Any) -> Array:
    is_plain = type(x) is np.ndarray and not more
    return x.reshape(shape) if is_plain else compat.reshape(x, shape, **more)


def _permute_dims(x: Array, /, axes: tuple[int, ...]) -> Array:
    return x.transpose(axes) if type(x) is np.ndarray else compat.permute_dims(x, axes)


def _matrix_transpose(x: Array, /) -> Array:
    return x.mT if type(x) is np.ndarray else compat.matrix_transpose(x)


def _stack(arrays: Any, /, axis: int = 0, **more: Any) -> Array:
    if len(arrays) == 1 and axis >= 0 and type(x := arrays[0]) is np.ndarray and not more:
        return x[(*[slice(None)] * axis, None)].copy()
    return compat.stack(arrays, axis=axis, **more)


xp = with_steady_sums(compat)
vars(xp).update(
    astype=_astype,
    reshape=_reshape,
    permute_dims=_permute_dims,
    matrix_transpose=_matrix_transpose,
    stack=_stack,
)
