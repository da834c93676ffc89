"""Names a float type, says whether it holds some values, and converts them to it."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum, auto
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import backend_of
from onnx_aa.core.value_types import FLOATS, NUMPY_DTYPES, Array, HostArray
from onnx_aa.passes.floats.uses import Use

MAY_OVERFLOW = "may_overflow"
"""In an input's `meta`: an experiment wants to see what rounding does to any feed."""
_BY_NAME = {NUMPY_DTYPES[type_].name: type_ for type_ in FLOATS}
_RANGES = {
    limits.dtype: (float(limits.smallest_subnormal), float(limits.max))
    for limits in map(ml_dtypes.finfo, (NUMPY_DTYPES[type_] for type_ in FLOATS))
}
_SHORT = 64
_MASK_HEADROOM = 4
"""A saturated mask is this many times too small to overflow: two of them and a score still fit."""
_HIDING, _LOWEST = -1e9, -1e38
"""A mask is no greater than the first. One below the second was written as "the lowest float"."""
_LOST = 0.01
"""A number that rounding changes by more than this share of it is too small for the type."""


class MisfitError(InvalidArgumentError):
    """A value is too large or too small for a float type."""


class Fit(Enum):
    """How a tensor takes a narrower type."""

    ROUNDED = auto()
    MASK = auto()
    """Its lowest values only hide scores, which a finite one does as well."""
    EPSILON = auto()
    """It only has to stay above zero."""
    NONE = auto()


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


def is_narrower(type_: DataType, than: DataType) -> bool:
    return float(type_.max) < float(than.max)


def fit_of(array: HostArray, type_: DataType, use: Use, lost: float = _LOST) -> Fit:
    """`lost` is the share that rounding may take from each element of a factor."""
    least, most = _RANGES[NUMPY_DTYPES[type_]]
    if not array.size or most >= _RANGES[np.dtype(array.dtype.type)][1]:
        return Fit.ROUNDED
    shape, array = array.shape, array if array.itemsize > 2 else array.astype(np.float32)
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        array = array[np.isfinite(array)]
        low, high = float(array.min(initial=0)), float(array.max(initial=0))

    if high <= most and low <= -most:
        highest = float(array.max(initial=low, where=array <= -most))
        is_one_level = highest <= low * (1 - 1e-6) or highest <= _LOWEST
        if is_one_level and (low <= _HIDING or low == -most) and use.is_mask(low <= _LOWEST):
            return Fit.MASK
    largest = np.array([max(-low, high)])
    if np.isinf(_rounded(largest, type_)).any():
        return Fit.NONE
    if _loses(largest, type_, _LOST):
        if array.size == 1:
            return Fit.EPSILON if use.is_epsilon() else Fit.NONE
        return Fit.ROUNDED if use.is_addend() else Fit.NONE
    # Trained tables and gains have elements that are all but zero, and that count for nothing.
    is_table = array.size > max(shape, default=1) and not use.is_divisor()
    if array.size > _SHORT and (is_table or use.is_gain()):
        return Fit.ROUNDED
    if use.is_factor() and _loses(array[np.abs(array) < least / lost], type_, lost):
        return Fit.NONE
    return Fit.ROUNDED


def convert_floats(array: HostArray, type_: DataType, fit: Fit = Fit.ROUNDED) -> HostArray:
    least, most = _RANGES[NUMPY_DTYPES[type_]]
    if fit is Fit.MASK:
        array = np.where(np.isfinite(array) & (array <= -most), -most / _MASK_HEADROOM, array)
    elif fit is Fit.EPSILON:
        array = np.copysign(np.maximum(np.abs(array), least), array)
    return _rounded(np.asarray(array), type_)


def convert_or_refuse(array: HostArray, type_: DataType, use: Use, remedy: str) -> HostArray:
    """For values that cannot keep their own type. Only an element that vanishes is refused."""
    if (fit := fit_of(array, type_, use, lost=0.5)) is not Fit.NONE:
        return convert_floats(array, type_, fit)
    sizes = np.abs(array[np.isfinite(array) & (array != 0)].astype(np.float64))
    is_large = sizes.max() > float(type_.max)
    raise MisfitError(
        f"it has a value of magnitude {sizes.max() if is_large else sizes.min():.6g}, which is too "
        f"{'large' if is_large else 'small'} for {NUMPY_DTYPES[type_].name}. {remedy}"
    )


def convert_feed(declared: ir.Value, feed: Array, type_: DataType) -> Array:
    """A feed of a retyped model, in a form that rounding to `type_` leaves right."""
    source = backend_of(feed)
    if not source.on_cpu or source.is_traced(feed):
        return feed  # Reading it would stall a device, or break a trace.
    array, use = transfer.to_numpy(feed), Use.of(declared, is_data=True)
    if (fit := fit_of(array, type_, use)) is Fit.ROUNDED:
        return feed
    if fit is Fit.NONE and declared.meta.get(MAY_OVERFLOW):
        return feed
    remedy = "Rescale it, or choose a wider `float_dtype`."
    converted = convert_or_refuse(array, type_, use, remedy)
    if source.is_host or fit is not Fit.MASK:
        return converted
    is_hidden = source.xp.isfinite(feed) & (feed <= -float(type_.max))
    return source.xp.where(is_hidden, -float(type_.max) / _MASK_HEADROOM, feed)  # For gradients.


def _rounded(array: HostArray, type_: DataType) -> HostArray:
    with np.errstate(all="ignore"):
        return array.astype(NUMPY_DTYPES[type_], copy=False)


def _loses(array: HostArray, type_: DataType, share: float) -> bool:
    exact = array.astype(np.float64)
    return bool((np.abs(_rounded(array, type_).astype(float) - exact) > share * abs(exact)).any())
