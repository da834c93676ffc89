"""What the elementwise operators and the reductions share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import INTEGERS, Array
from onnx_aa.kernels._checks import check_broadcasts
from onnx_aa.kernels._conversion import convert
from onnx_aa.kernels._kernel import kernel

F = TypeVar("F", bound=Callable[..., Any])


def binary_kernel(op_type: str, **facts: Any) -> Callable[[F], F]:
    """Register a kernel from opset 7 on, and behind `broadcast` and `axis` for earlier opsets."""

    def register(function: F) -> F:
        @kernel(op_type, since=1, definition=function, **facts)
        def legacy(
            ctx: Context, a: Array, b: Array, broadcast: bool = False, axis: int | None = None
        ) -> Array:
            return function(ctx, a, _align(ctx, a, b, broadcast, axis))

        return kernel(op_type, since=7, broadcasts=True, **facts)(function)

    return register


def _align(ctx: Context, a: Array, b: Array, broadcast: bool, axis: int | None) -> Array:
    """Shape `b` so that its first axis meets axis `axis` of `a`."""
    if not broadcast and a.shape != b.shape:
        raise InvalidArgumentError(
            f"its inputs have the shapes {list(a.shape)} and {list(b.shape)}. Before opset 7 they "
            "must be equal, unless you pass broadcast=1."
        )
    if broadcast and axis is not None and any(size != 1 for size in b.shape):
        trailing = (-axis if axis < 0 else a.ndim - axis) - b.ndim
        if trailing < 0:
            raise InvalidArgumentError(
                f"the shape {list(b.shape)} does not fit into {list(a.shape)} from axis {axis} on. "
                "Choose an earlier axis."
            )
        b = ctx.xp.reshape(b, (*b.shape, *(1,) * trailing))
    check_broadcasts("B", b, a.shape)
    return b


def is_integer(ctx: Context, x: Array) -> bool:
    return ctx.type_of(x) in INTEGERS


def narrowest_type(ctx: Context, x: Array) -> DataType:
    """The type whose range `x`, the first input, has: ONNX's, or a narrower one that carries it."""
    storage, declared = ctx.type_of(x), ctx.input_types[0]
    return declared if declared in INTEGERS and declared.bitwidth < storage.bitwidth else storage


def wide_integers_as_floats(ctx: Context, x: Array) -> Array:
    """As float64. A device with 64-bit integers and without that type leaves the node to NumPy."""
    if ctx.has(DataType.INT64) and narrowest_type(ctx, x).bitwidth > 16:
        ctx.require(DataType.DOUBLE, "computing with wide integers as real numbers")
    return ctx.xp.astype(x, ctx.widest_float)


def through_floats(ctx: Context, function: Callable[[Array], Array], x: Array) -> Array:
    """Apply a function of floats. For integers, its result is truncated as Cast does it."""
    if not is_integer(ctx, x):
        return function(x)
    return convert(ctx, function(wide_integers_as_floats(ctx, x)), narrowest_type(ctx, x))
