"""Operators that make a tensor from a description of it."""

from collections.abc import Mapping, Sequence
from math import ceil, isfinite
from typing import Any

import numpy as np
from onnx import SparseTensorProto
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.sparse import to_dense
from onnx_aa.core.symbols import (
    as_numbers,
    cannot_stay_symbolic,
    has_negative,
    has_symbols,
    is_at_least,
    is_zero,
    larger,
    smaller,
)
from onnx_aa.core.transfer import type_of
from onnx_aa.core.value_types import HALVES, Array, Type
from onnx_aa.kernels._checks import check_shape, normalize_axis
from onnx_aa.kernels._indices import diagonals, positions_along
from onnx_aa.kernels._kernel import Number, kernel, type_from
from onnx_aa.primitives.matmul import upcast

_LITERALS = {"float": DataType.FLOAT, "int": DataType.INT64, "string": DataType.STRING}


def _constant_type(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Type:
    if len(attributes) != 1:
        raise InvalidArgumentError(
            f"it has the attributes {sorted(attributes)}. Give it one attribute, such as `value`."
        )
    [(name, value)] = attributes.items()
    if name == "sparse_value":
        return DataType(value.values.data_type)
    if name == "value":
        return type_of(value)
    return _LITERALS[name.removeprefix("value_").removesuffix("s")]


@kernel("Constant", output_types=_constant_type)
def constant(ctx: Context, sparse_value: SparseTensorProto | None = None, **given: Any) -> Array:
    """The tensor that its one attribute holds. A sparse one is made dense."""
    # Only eager calls come here. In a model, the output of a Constant is a weight.
    [value] = given.values() if sparse_value is None else [to_dense(sparse_value)]
    type_ = ctx.output_types[0]
    array = np.array(value, dtype=type_.numpy())
    return ctx.to_device(array.astype(ctx.empty_on_host((0,), type_).dtype))


def _fill_type(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Type:
    return type_of(attributes["value"]) if "value" in attributes else DataType.FLOAT


@kernel("ConstantOfShape", since=9, output_types=_fill_type)
def constant_of_shape(ctx: Context, input: tuple[int, ...], value: Array | None = None) -> Array:
    """A tensor of the shape `input`, filled with `value`, or else with float zeros."""
    xp = ctx.xp
    if has_negative(input):
        raise InvalidArgumentError(f"the shape {list(input)} is negative. Give sizes of 0 or more.")
    if value is not None and any(size != 1 for size in value.shape):
        raise InvalidArgumentError(f'"value" has the shape {list(value.shape)}. Give one element.')
    if value is None:
        return xp.zeros(input, dtype=xp.float32, device=ctx.device)
    return xp.broadcast_to(xp.reshape(value, ()), input)


@kernel("Range", since=11, exact_types=True)
def range_(
    ctx: Context, start: Number, limit: Number, delta: Number, stash_type: DataType = DataType.FLOAT
) -> Array:
    """y[i] = start + i * delta, for 0 <= i < ceil((limit - start) / delta).

    Halves are computed in `stash_type`.
    """
    type_ = ctx.input_types[0]
    if type_ in HALVES and stash_type not in (DataType.FLOAT, DataType.DOUBLE):
        raise InvalidArgumentError(f"stash_type is {stash_type.name}. Choose FLOAT or DOUBLE.")
    if is_symbolic := has_symbols((start, limit, delta)):
        start, limit, delta = _as_integers(start, limit, delta)
    count = _range_length(start, limit, delta)
    if type_.is_integer():
        dtype = ctx.index_dtype
        if not is_symbolic and count and not ctx.has(DataType.INT64):
            # This refuses ends that int32 cannot hold.
            ctx.to_device(np.array([start, start + (count - 1) * delta], dtype=np.int64))
    else:
        is_double = (stash_type if type_ in HALVES else type_) == DataType.DOUBLE
        dtype = ctx.widest_float if is_double else ctx.xp.float32
    steps = ctx.xp.arange(count, dtype=dtype, device=ctx.device)
    # A step or start that no element uses need not fit the dtype.
    steps = steps if delta == 1 or is_at_least(1, count) else steps * delta
    return steps if is_zero(start) or is_zero(count) else steps + start


def _as_integers(start: Any, limit: Any, delta: Any) -> list[int]:
    as_numbers([delta], "for a step")
    numbers = [int(x) if isinstance(x, float) and x % 1 == 0 else x for x in (start, limit, delta)]
    if any(isinstance(x, float) for x in numbers):
        raise cannot_stay_symbolic([start, limit], "beside a fraction")
    return numbers


def _range_length(start: Number, limit: Number, delta: Number) -> int:
    if delta == 0 or (isinstance(delta, float) and not isfinite((limit - start) / delta)):
        raise InvalidArgumentError(
            f"a range from {start} to {limit} in steps of {delta} has no length. Give finite "
            "numbers, and a step other than 0."
        )
    if isinstance(delta, int):
        span: Any = limit - start if delta > 0 else start - limit
        return larger((span + abs(delta) - 1) // abs(delta), 0)
    return max(ceil((limit - start) / delta), 0)


@kernel("EyeLike", since=9, halves=True, output_types=type_from("dtype"))
def eye_like(ctx: Context, input: Array, k: int, dtype: DataType | None = None) -> Array:
    """y[i, j] = 1 if j - i == k, and else 0, in the shape of the matrix `input`."""
    check_shape("input", input, ("rows", "columns"))
    rows, columns = input.shape
    return diagonals(ctx, rows, columns) == larger(-rows, smaller(k, columns))


@kernel("OneHot", since=11, halves=True, exact_types=True)
def one_hot(ctx: Context, indices: Array, depth: int, values: Array, axis: int) -> Array:
    """y[..., c, ...] = values[1] if indices[...] == c, and else values[0], for 0 <= c < depth.

    The new axis is `axis`. Floats are truncated, a negative index counts from `depth`, and one that
    is out of range selects no class.
    """
    classes = _classes(ctx, indices, depth)
    if ctx.input_types[0].is_signed():
        classes = ctx.xp.where(classes < 0, classes + depth, classes)
    return _one_hot(ctx, classes, depth, values, axis)


@kernel("OneHot", since=9, halves=True, exact_types=True)
def one_hot_9(ctx: Context, indices: Array, depth: int, values: Array, axis: int) -> Array:
    """y[..., c, ...] = values[1] if indices[...] == c, and else values[0], for 0 <= c < depth.

    Before opset 11, a negative index is out of range, and selects no class.
    """
    return _one_hot(ctx, _classes(ctx, indices, depth), depth, values, axis)


def _classes(ctx: Context, indices: Array, depth: int) -> Array:
    xp = ctx.xp
    if depth < 1:
        raise InvalidArgumentError(f"depth is {depth}. Give 1 or more.")
    if ctx.input_types[0].is_floating_point():
        # Libraries cast NaN and huge values differently, some of them to a valid class.
        indices = upcast(ctx, indices)
        indices = xp.where(xp.abs(indices) < depth + 1, indices, depth)
    return xp.astype(indices, ctx.index_dtype, copy=False)


def _one_hot(ctx: Context, classes: Array, depth: int, values: Array, axis: int) -> Array:
    xp, rank = ctx.xp, classes.ndim + 1
    check_shape("values", values, (2,))
    axis = normalize_axis(axis, rank)
    is_on = xp.expand_dims(classes, axis=axis) == positions_along(ctx, depth, axis, rank)
    return xp.where(is_on, values[1, ...], values[0, ...])
