"""Interpolation of elements that are not floats."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import INTEGERS, NUMPY_DTYPES, Array
from onnx_aa.kernels._elementwise import wide_integers_as_floats

_NOISE = 1e-4
"""How far rounding may leave a weighted sum of bytes short of the whole number that it equals."""


def to_inexact(ctx: Context, x: Array, type_: DataType, mode: str) -> Array:
    """Integers and booleans as floats, so that they can be weighted."""
    if type_ == DataType.STRING:
        raise InvalidArgumentError(
            f'strings cannot be interpolated with the mode "{mode}". Use the mode "nearest".'
        )
    if type_ not in INTEGERS and type_ != DataType.BOOL:
        return x
    return (
        ctx.xp.astype(x, ctx.xp.float32) if type_.bitwidth <= 8 else wide_integers_as_floats(ctx, x)
    )


def from_inexact(ctx: Context, y: Array, type_: DataType, *, truncate: bool) -> Array:
    """The reverse of `to_inexact`. Integers saturate, as cubic weights can overshoot."""
    xp = ctx.xp
    if type_ == DataType.BOOL:
        return xp.abs(y) > _NOISE
    if type_ not in INTEGERS:
        return y
    y = xp.trunc(xp.where(y < 0, y - _NOISE, y + _NOISE)) if truncate else xp.round(y)
    carrier = xp.iinfo(ctx.dtype(type_))
    low, high = max(int(type_.min), carrier.min), min(int(type_.max), carrier.max)
    # The largest integer may have no float of its own. The next float up would overflow.
    beyond = NUMPY_DTYPES[ctx.type_of(y)].type(high + 1)
    largest = float(np.nextafter(beyond, np.zeros_like(beyond)))
    return xp.astype(xp.clip(y, float(low), largest), ctx.dtype(type_))
