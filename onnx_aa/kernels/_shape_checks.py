"""Checks that an input has the shape that the others call for."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array


def check_shape(name: str, x: Array | None, *shapes: Sequence[int | str]) -> None:
    """`x`, if given, must have one of the shapes. A size that is given by name may be anything."""
    if x is None:
        return
    actual = x.shape
    for shape in shapes:
        if len(shape) == len(actual) and all(
            isinstance(size, str) or size == other
            for size, other in zip(shape, actual, strict=True)
        ):
            return
    wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
    raise InvalidArgumentError(
        f'"{name}" has the shape {list(actual)}. Give it the shape {wanted}.'
    )


def as_scalar(ctx: Context, name: str, x: Array | None) -> Array | None:
    """A single value, if given, at rank 0. Exporters write rank 1 too, and onnxruntime takes it."""
    if x is None or not x.ndim:
        return x
    check_shape(name, x, (), (1,))
    return ctx.xp.reshape(x, ())


def check_broadcasts(name: str, x: Array | None, shape: Sequence[int]) -> None:
    """`x`, if given, must broadcast to the shape without enlarging it."""
    if x is None or x.shape == shape[len(shape) - x.ndim :]:
        return
    pairs = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(size not in (1, other) for size, other in pairs):
        raise InvalidArgumentError(
            f'"{name}" has the shape {list(x.shape)}, which does not broadcast to {list(shape)}. '
            "Counting from the last axis, give each that size or 1."
        )


def check_rank(name: str, x: Array, least: int) -> None:
    if x.ndim < least:
        raise InvalidArgumentError(
            f'"{name}" has the shape {list(x.shape)}. Give it a rank of at least {least}.'
        )


def check_together(**pair: Array | None) -> None:
    """Of two optional inputs, neither may be given without the other."""
    (first, a), (second, b) = pair.items()
    if (a is None) != (b is None):
        raise InvalidArgumentError(
            f'only one of "{first}" and "{second}" is given. Give both or neither.'
        )
