"""MLX, on its default device. Its arrays have no device, and its functions NumPy's parameters."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import mlx.core
import numpy as np
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.namespaces import amended, with_nan_extremes
from onnx_aa.core.value_types import NUMPY_DTYPES, Array, DType, HostArray

mx: Any = mlx.core

_DTYPES = {
    type_: getattr(mx, "bool_" if dtype.name == "bool" else dtype.name, None)
    for type_, dtype in NUMPY_DTYPES.items()
}
_BFLOAT16 = NUMPY_DTYPES[DataType.BFLOAT16]


def start(device: Any) -> Backend:
    if device is not None:
        raise ValueError("MLX's arrays have no device; choose it with `mx.set_default_device`")
    return Backend.from_namespace(
        "mlx",
        with_nan_extremes(_NAMESPACE),
        # Its GPU lacks float64, and on its CPU many functions round that to float32.
        dtypes={t: dtype for t, dtype in _DTYPES.items() if dtype and t != DataType.DOUBLE},
        holds={DataType.DOUBLE: mx.float64},
        upload=_upload,
        download=_download,
        release=lambda x, borrowed: mx.array(x),  # Writing changes that one Python object alone.
        on_cpu=mx.default_device() == mx.cpu,
        wait=lambda results: mx.eval(results),
    )


def _upload(array: HostArray) -> Array:
    array = np.asarray(array, order="C")  # It refuses negative strides.
    if array.dtype == _BFLOAT16:
        return mx.array(array.view(np.uint16)).view(mx.bfloat16)
    # Left to itself, it narrows float64.
    return mx.array(array, dtype=mx.float64) if array.dtype == np.float64 else mx.array(array)


def _download(x: Array) -> HostArray:
    return np.array(x.view(mx.uint16)).view(_BFLOAT16) if x.dtype == mx.bfloat16 else np.array(x)


def _without_device(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *arguments, device=None, **keywords: function(*arguments, **keywords)


def _in_type(function: Callable[..., Array], x: Array, dtype: DType = None, **rest: Any) -> Array:
    y = function(x if dtype is None else x.astype(dtype), **rest)
    return y if dtype is None else y.astype(dtype)


def _running(
    function: Callable[..., Array],
    initial: int,
    x: Array,
    axis: int | None = None,
    dtype: DType = None,
    include_initial: bool = False,
) -> Array:
    axis = (axis or 0) % x.ndim
    y = _in_type(function, x, dtype, axis=axis)
    if not include_initial:
        return y
    first = mx.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), initial, y.dtype)
    return mx.concatenate([first, y], axis)


def _signed(function: Callable[..., Array]) -> Callable[..., Array]:
    """Its indices are uint32."""
    return lambda *arguments, **keywords: function(*arguments, **keywords).astype(mx.int64)


def _place_of_extreme(function: Callable[..., Array], x: Array, **options: Any) -> Array:
    """It refuses an array with no rows."""
    return function(x, **options) if x.size else mx.sum(x, **options)


def _exp(x: Array) -> Array:
    """Its own overflows from 88 on, a little too early."""
    excess = mx.clip(x - 80, 0, 16)
    return mx.exp(mx.where(x > 80, 80, x)) * mx.exp(excess)


def _argsort(x: Array, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    if not descending:
        return mx.argsort(x, axis)
    return x.shape[axis] - 1 - mx.flip(mx.argsort(mx.flip(x, axis), axis), axis)


def _nonzero(x: Array) -> tuple[Array, ...]:
    is_zero = mx.flatten(x == 0)
    places = mx.argsort(is_zero)[: x.size - mx.sum(is_zero).item()].astype(mx.int64)
    return tuple(places // prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim))


def _moveaxis(x: Array, source: Any, destination: Any) -> Array:
    # An array with no elements and a size of its own on each axis shows the new order.
    marked = np.empty(range(x.ndim))
    return mx.transpose(x, np.moveaxis(marked, source, destination).shape)


def _signbit(x: Array) -> Array:
    return x.view(mx.int32 if x.dtype == mx.float32 else mx.int16) < 0


def _clip(x: Array, min: Any = None, max: Any = None) -> Array:
    return x if min is None and max is None else mx.clip(x, min, max)


def _arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DType = None,
    device: Any = None,
) -> Array:
    return mx.arange(*((0, start) if stop is None else (start, stop)), step, dtype=dtype)


_MAKERS = ("asarray", "zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "eye")
_NAMESPACE = amended(
    mx,
    **{name: _without_device(getattr(mx, name)) for name in _MAKERS},
    argmax=_signed(partial(_place_of_extreme, mx.argmax)),
    argmin=_signed(partial(_place_of_extreme, mx.argmin)),
    searchsorted=_signed(mx.searchsorted),
    exp=_exp,
    bool=mx.bool_,
    arange=_arange,
    argsort=_signed(_argsort),
    astype=lambda x, dtype, copy=True: x.astype(dtype),
    reshape=lambda x, shape, copy=None: mx.reshape(x, shape),
    clip=_clip,
    sum=partial(_in_type, mx.sum),
    prod=partial(_in_type, mx.prod),
    cumulative_sum=partial(_running, mx.cumsum, 0),
    cumulative_prod=partial(_running, mx.cumprod, 1),
    signbit=_signbit,
    copysign=lambda x, sign: mx.where(_signbit(sign), -mx.abs(x), mx.abs(x)),
    nonzero=_nonzero,
    moveaxis=_moveaxis,
)
