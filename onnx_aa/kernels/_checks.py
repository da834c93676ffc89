"""Checks of a kernel's arguments: shapes, axes and choices."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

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


def normalize_axis(axis: int, rank: int) -> int:
    """Count a possibly negative axis from the front."""
    if not -rank <= axis < rank:
        advice = f"Choose one from {-rank} to {rank - 1}." if rank else "A scalar has no axes."
        raise InvalidArgumentError(f"axis {axis} is out of range for rank {rank}. {advice}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Count distinct axes from the front, keeping their order."""
    normalized = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(normalized)) < len(normalized):
        raise InvalidArgumentError(
            f"axes {list(axes)} name the same axis twice at rank {rank}. List each axis once."
        )
    return normalized


def move_axis(xp: Any, x: Array, source: int, destination: int) -> Array:
    """`xp.moveaxis` for one axis, which `torch.vmap` can batch only if it is given tuples."""
    return xp.moveaxis(x, (source,), (destination,))


def check_choice(name: str, value: str | int, choices: Collection[str | int]) -> None:
    if value not in choices:
        raise InvalidArgumentError(
            f'"{name}" is {value!r}, which this operator does not know. Choose from: '
            f"{', '.join(map(str, choices))}."
        )
