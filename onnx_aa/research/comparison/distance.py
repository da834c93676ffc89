"""How far apart two values are. Large tensors are read piece by piece, to keep memory low."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnx_aa.core.value_types import FLOATS, NUMPY_DTYPES, HostArray, Value

FLOAT_DTYPES = frozenset(NUMPY_DTYPES[type_] for type_ in FLOATS)
_PIECE = 2**15


def is_float(x: Value) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype in FLOAT_DTYPES


def tensors(value: Value) -> list[HostArray]:
    """The real arrays in a tensor, sequence, map or optional."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return [x for item in value for x in tensors(item)]
    if isinstance(value, Mapping):
        items = np.asarray([value[key] for key in sorted(value)])
        # Engines hand back Python floats for a map's float32.
        items = items.astype(np.float32) if items.dtype.kind == "f" else items
        return [*tensors(np.asarray(sorted(value))), *tensors(items)]
    x = np.asarray(value)
    if x.dtype.kind == "c":
        return [np.stack([x.real, x.imag], axis=-1)]
    return [x.astype(str).astype(object) if x.dtype.kind in "USO" else x]


def form(value: Value, any_float: bool = False, shapes: bool = True) -> str:
    """A value's type and shape in words. Values of one form can be compared element by element."""
    if value is None:
        return "nothing"
    if isinstance(value, list | tuple):
        forms = (form(item, any_float, shapes) for item in value)
        return f"sequence({', '.join(forms if shapes else dict.fromkeys(forms))})"
    if isinstance(value, Mapping):
        return f"map of {len(value)}" if shapes else "map"
    x = np.asarray(value)
    name = "float" if any_float and x.dtype in FLOAT_DTYPES else str(x.dtype)
    return f"{'string' if x.dtype.kind in 'USO' else name}{list(x.shape) if shapes else ''}"


def has_same_shapes(a: Value, b: Value) -> bool:
    """Return whether two values have one structure, shapes and types, taking all floats for one."""
    return form(a, any_float=True) == form(b, any_float=True)


def is_identical(a: Value, b: Value) -> bool:
    if a is b:
        return True
    return form(a) == form(b) and all(map(np.array_equal, tensors(a), tensors(b)))


def gaps(a: HostArray, b: HostArray) -> HostArray:
    """|a - b| of flat arrays. NaN equals NaN, and is infinitely far from anything else."""
    if a.dtype == object or b.dtype == object:
        return np.asarray(a != b, np.float64)
    wide_a, wide_b = a.astype(np.float64), b.astype(np.float64)
    gap: HostArray = np.abs(wide_a - wide_b)
    if a.dtype.kind in "iu":  # float64 cannot tell large integers apart.
        gap = np.maximum(gap, a != b)
    elif not math.isfinite(gap.sum()):
        gap[np.isnan(gap)] = np.inf
        gap[(wide_a == wide_b) | (np.isnan(wide_a) & np.isnan(wide_b))] = 0
    return gap


def sizes(x: HostArray) -> HostArray:
    """|x| of a flat array, with 0 for what is not finite and 1 for a string."""
    if x.dtype == object:
        return np.ones(x.size)
    size: HostArray = np.abs(x.astype(np.float64))
    return size if math.isfinite(size.sum()) else np.nan_to_num(size, posinf=0)


def pieces(a: HostArray, b: HostArray) -> Iterator[tuple[int, HostArray, HostArray]]:
    """For each piece of two tensors: where it starts, the gaps, and the sizes of b."""
    a, b = a.reshape(-1), b.reshape(-1)
    for start in range(0, a.size, _PIECE):
        part = slice(start, start + _PIECE)
        yield start, gaps(a[part], b[part]), sizes(b[part])


def relative_error(a: Value, b: Value) -> float:
    """|a - b| / |b| in the L2 norm, or |a - b| where b is all zeros. Infinite for other shapes."""
    if not has_same_shapes(a, b):
        return math.inf
    pairs = list(zip(tensors(a), tensors(b), strict=True))
    if all(x is y or np.array_equal(x, y) for x, y in pairs):
        return 0.0
    gap_norm = norm = 0.0
    for x, y in pairs:
        for _, gap, size in pieces(x, y):
            gap_norm, norm = math.hypot(gap_norm, _norm(gap)), math.hypot(norm, _norm(size))
    return gap_norm / (norm or 1.0)


def largest_error(a: Sequence[Value], b: Sequence[Value]) -> float:
    """Return the largest relative error among a node's or a model's outputs."""
    return max(map(relative_error, a, b), default=0.0)


def _norm(x: HostArray) -> float:
    # Dividing first keeps the squares of float64's extremes in range.
    largest = float(x.max())
    return largest * float(np.linalg.norm(x / largest)) if 0 < largest < math.inf else largest


def largest_difference(a: Value, b: Value) -> tuple[str, str, str]:
    """Where two values differ most, and what each has there."""
    if not has_same_shapes(a, b):
        return "", form(a), form(b)
    largest, found = 0.0, ("", form(a), form(b))
    for x, y in zip(tensors(a), tensors(b), strict=True):
        for start, gap, _ in pieces(x, y):
            if gap.max() > largest:
                largest, at = gap.max(), np.unravel_index(start + gap.argmax(), x.shape)
                found = f" at {list(map(int, at))}" if at else "", str(x[at]), str(y[at])
    return found
