"""Index arithmetic, and checks on indices, which some libraries would silently clamp or drop."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import is_at_least
from onnx_aa.core.value_types import Array


def checked_indices(ctx: Context, indices: Array, size: int, *, negative: bool = True) -> Array:
    """Refuse indices outside an axis of this size. Use the result, which a trace ties to that."""
    if size == 0 and 0 not in indices.shape:
        raise InvalidArgumentError(
            "the indices point into an axis of size 0, where every index is out of range. Give "
            "that axis elements, or give no indices."
        )
    first = -size if negative else 0
    return ctx.primitives.check_range(
        indices,
        first,
        size - 1,
        lambda index: (
            f"{'an index' if index is None else f'index {index}'} is out of range for an axis of "
            f"size {size}. Give indices from {first} to {size - 1}."
        ),
    )


def checked_range(ctx: Context, name: str, x: Array, first: int, last: int) -> Array:
    """The same for integers that must lie within a range."""
    return ctx.primitives.check_range(
        x,
        first,
        last,
        lambda value: (
            f'"{name}" holds {"a value that" if value is None else f"{value}, which"} is out of '
            f"range. Give values from {first} to {last}."
        ),
    )


def check_element_indices(data: Array, indices: Array, axis: int) -> None:
    """The shape rule of GatherElements and ScatterElements."""
    pairs = enumerate(zip(indices.shape, data.shape, strict=False))
    if indices.ndim != data.ndim or any(
        is_at_least(own, size + 1) for other, (own, size) in pairs if other != axis
    ):
        raise InvalidArgumentError(
            f"indices of shape {list(indices.shape)} do not fit data of shape {list(data.shape)}. "
            f"Give them the same rank, and no larger size except on axis {axis}."
        )


def normalize_indices(ctx: Context, indices: Array, size: int) -> Array:
    """Check indices, and count them from the front in `ctx.index_dtype`."""
    indices = ctx.xp.astype(checked_indices(ctx, indices, size), ctx.index_dtype, copy=False)
    return ctx.xp.where(indices < 0, indices + size, indices)


@primitive
def flat_positions(ctx: Context, coordinates: Array, sizes: Sequence[int]) -> Array:
    """Check the coordinates along the last axis, and make row-major positions of them."""
    if not sizes:
        return ctx.xp.zeros(coordinates.shape[:-1], dtype=ctx.index_dtype, device=ctx.device)
    positions = normalize_indices(ctx, coordinates[..., 0], sizes[0])
    for axis, size in enumerate(sizes[1:], 1):
        positions = positions * size + normalize_indices(ctx, coordinates[..., axis], size)
    return positions


def reshape_along(ctx: Context, vector: Array, axis: int, rank: int) -> Array:
    """A vector that broadcasts along one non-negative axis of an array of this rank."""
    shape = [1] * rank
    shape[axis] = vector.shape[0]
    return ctx.xp.reshape(vector, tuple(shape))


def positions_along(ctx: Context, size: int, axis: int, rank: int) -> Array:
    """0, 1, ... along one axis of an array of this rank."""
    positions = ctx.xp.arange(size, dtype=ctx.index_dtype, device=ctx.device)
    return reshape_along(ctx, positions, axis, rank)


def diagonals(ctx: Context, rows: int, columns: int) -> Array:
    """For each element of a matrix, how far above the main diagonal it lies."""
    return positions_along(ctx, columns, 1, 2) - positions_along(ctx, rows, 0, 2)
