"""Checks on axes, shared by all families."""

from collections.abc import Sequence
from typing import Any

from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array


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
