"""Names a float type, and converts weights to it."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np
from onnx_ir import DataType

from onnx_aa.errors import InvalidArgumentError
from onnx_aa.value_types import FLOATS, NUMPY_DTYPES, HostArray

_BY_NAME = {NUMPY_DTYPES[type_].name: type_ for type_ in FLOATS}
_MASK_HEADROOM = 4
"""A saturated mask is this many times too small to overflow: two of them and a score still fit."""


def float_type(dtype: Any) -> DataType:
    """The type that `float_dtype=` names: by text, or as any library's dtype."""
    if isinstance(dtype, DataType) and dtype in FLOATS:
        return dtype
    name = str(dtype).rpartition(".")[2]
    with suppress(TypeError, ValueError):
        name = name if isinstance(dtype, str) else np.dtype(dtype).name
    if name not in _BY_NAME:
        raise InvalidArgumentError(
            f"float_dtype={dtype!r} is no type that a model's floats can take. Choose from "
            f"{', '.join(sorted(_BY_NAME))}."
        )
    return _BY_NAME[name]


def convert_floats(array: HostArray, type_: DataType, is_bound: bool = False) -> HostArray:
    """Round to a type. What is finite stays finite, and a lone epsilon stays above zero.

    A bound, as of Clip, is never added to anything, so it saturates at the very limit.
    """
    dtype = NUMPY_DTYPES[type_]
    limits, old_limits = map(ml_dtypes.finfo, (dtype, array.dtype))
    if float(limits.max) >= float(old_limits.max):
        return array.astype(dtype, copy=False)
    wide = array if array.itemsize > 2 else array.astype(np.float32)
    is_past = np.isfinite(wide) & (np.abs(wide) >= float(limits.max))
    if is_past.any():
        most = float(limits.max) / (1 if is_bound else _MASK_HEADROOM)
        wide = np.where(is_past, np.copysign(most, wide), wide)
    if wide.size == 1 and 0 < abs(wide.item()) < float(limits.smallest_subnormal):
        wide = np.copysign(float(limits.smallest_subnormal), wide)
    return np.asarray(wide).astype(dtype)
