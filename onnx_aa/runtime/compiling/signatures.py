"""What compiled code is specific to, about the values that it is given."""

from __future__ import annotations

from collections.abc import Hashable

from onnx_aa.core.sequences import LISTS
from onnx_aa.core.value_types import HOST_ARRAYS, Value

_LONGEST_SEQUENCE = 64


def is_long_sequence(value: Value) -> bool:
    """Such a one is kept out of signatures, or a loop would go through it on every trip."""
    return isinstance(value, LISTS) and len(value) > _LONGEST_SEQUENCE


def shape_of(value: Value) -> Hashable:
    if isinstance(value, LISTS):
        return list, *map(shape_of, value)
    return getattr(value, "shape", None)


def content_of(value: Value) -> Hashable:
    if isinstance(value, LISTS):
        return list, *map(content_of, value)
    if not isinstance(value, HOST_ARRAYS):
        # Sizes can be compared too. Anything else makes the signature one of a kind.
        return value if isinstance(value, int | tuple | None) else object()
    return value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()
