"""NumPy: the host, and the backend that has every element type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import array_api_compat.numpy as compat
import numpy as np
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.namespaces import with_steady_sums
from onnx_aa.core.value_types import NUMPY_DTYPES, WIDER, Array, DType
from onnx_aa_backends._overrides import overrides_in
from onnx_aa_backends._prepacking import note_constant
from onnx_aa_backends.numpy.attention import is_growing_cache

_HELD = WIDER.keys() - {DataType.UINT16, DataType.UINT32}


def start(device: Any) -> Backend:
    if device not in (None, "cpu"):
        raise ValueError('NumPy has only "cpu"')
    return Backend(
        name="numpy",
        xp=xp,
        device=None,
        dtypes={t: dtype for t, dtype in NUMPY_DTYPES.items() if t not in _HELD},
        holds={t: NUMPY_DTYPES[t] for t in _HELD},
        upload=np.asarray,
        upload_constant=lambda array: note_constant(array) if array.ndim else array,
        download=np.asarray,
        overrides=overrides_in(__name__),
        release=_release,
        memory_of=_memory_of,
    )


def _release(x: Array, borrowed: Sequence[Array]) -> Array:
    # Constants are read-only, and so is every view of one.
    is_shared = borrowed or type(x) is not np.ndarray or not x.flags.writeable
    is_cache = is_shared and type(x) is np.ndarray and is_growing_cache(x)
    return np.array(x) if is_shared and not is_cache else x


def _memory_of(x: Array) -> int:
    while (base := getattr(x, "base", None)) is not None:
        x = base
    return id(x)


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
