"""Operators that read or change a tensor's shape, and leave its elements as they are."""

from onnx_aa.context import Context
from onnx_aa.kernels._axes import normalize_axes
from onnx_aa.kernels._kernel import Shaped, kernel
from onnx_aa.value_types import Array, Value


@kernel("Identity", halves=True)
def identity(ctx: Context, input: Value) -> Value:
    return input


@kernel("Shape")
def shape(ctx: Context, data: Shaped, start: int = 0, end: int | None = None) -> Array:
    return ctx.asarray(tuple(data.shape)[start:end], ctx.index_dtype)


@kernel("Unsqueeze", halves=True)
def unsqueeze(ctx: Context, data: Array, axes: tuple[int, ...]) -> Array:
    rank = data.ndim + len(axes)
    shape = list(data.shape)
    for axis in sorted(normalize_axes(axes, rank)):
        shape.insert(axis, 1)
    return ctx.xp.reshape(data, tuple(shape))
