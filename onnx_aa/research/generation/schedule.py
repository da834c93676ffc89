"""What each plain case is to cover: its sizes, values and types, and which inputs are constant."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import inf, nan

from onnx_ir import DataType


@dataclass(frozen=True)
class Focus:
    """What a case is drawn for. By default: small sizes and values, of any type, all fed."""

    sizes: tuple[int, ...] = ()
    """Each goes to one axis. The other axes stay small."""
    values: str = "plain"
    """Or "ties", for multiples of a half, or "extreme", for a type's whole range."""
    types: tuple[DataType, ...] = ()
    """An input has the first of these that it may have."""
    constants: range = range(0)
    """The positions of the inputs that are initializers."""
    non_finite: tuple[float, ...] = (nan, inf, -inf)
    """Those that extreme floats may hold."""

    @property
    def is_large(self) -> bool:
        return max(self.sizes, default=0) > 4


_FLOAT, _WEIGHTS = DataType.FLOAT, range(1, 99)
# An operator with hard cases has room for only the first ten in its default set.
_SCHEDULE = (
    Focus((67, 33, 19), "plain", (_FLOAT,), _WEIGHTS),
    Focus((17, 35, 9), "extreme", (DataType.INT64, _FLOAT)),
    Focus((1, 1, 1), constants=_WEIGHTS),
    Focus((16, 64, 8), "ties", (_FLOAT,)),
    Focus((15, 31, 7), "extreme", (_FLOAT,)),
    Focus((6, 13), "extreme", (DataType.INT8, DataType.UINT32, DataType.FLOAT16)),
    Focus((1031,), "plain", (_FLOAT,)),
    Focus((18, 34, 10), "extreme", (DataType.INT32, _FLOAT), _WEIGHTS),
    Focus((0,)),
    Focus((5, 21), "extreme", (DataType.UINT64, DataType.DOUBLE)),
    Focus((33, 17, 65), "extreme", (DataType.UINT8, _FLOAT)),
    Focus((), "ties", (_FLOAT,), _WEIGHTS),
    Focus((259, 9), "ties", (_FLOAT,)),
    Focus((9, 5), "extreme", (DataType.INT16, DataType.BFLOAT16)),
    Focus((), "plain", (DataType.STRING, _FLOAT), range(1)),
    Focus((130, 11, 6), "plain", (_FLOAT,)),
    Focus((12, 20), "extreme", (DataType.UINT32, _FLOAT)),
    Focus((7, 10), "ties", (DataType.FLOAT16,)),
    Focus((14, 32), "extreme", (DataType.UINT16, _FLOAT), _WEIGHTS),
    Focus(),
)


def focus_of(index: int, start: int) -> Focus:
    """The focus of a case. Each ten begin at `start`, so that short series differ.

    Every second pass through the schedule leaves the types open, for the rarer ones.
    """
    tens, place = divmod(index, 10)
    focus = _SCHEDULE[tens % 2 * 10 + (place + start) % 10]
    return replace(focus, types=()) if tens % 4 > 1 else focus
