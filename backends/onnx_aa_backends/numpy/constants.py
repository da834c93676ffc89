"""Knows a model's constants from other arrays, and keeps other forms of them while they live."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from onnx_aa.core.value_types import HostArray

_forms: dict[int, dict[Hashable, tuple[object, Any]]] = {}
"""By the `id` of each constant: what has been made of it, for each use."""


def note_constant(array: HostArray) -> HostArray:
    if array.ndim and id(array) not in _forms:
        _forms[id(array)] = {}
        weakref.finalize(array, _forms.pop, id(array), None)
    return array


def is_constant(array: HostArray) -> bool:
    return id(array) in _forms


def made_once(
    constant: HostArray, use: Hashable, make: Callable[[], Any], given: object = None
) -> Any:
    """Keep what `make` gives, for as long as what else it depends on, `given`, stays equal."""
    forms = _forms[id(constant)]
    if (kept := forms.get(use)) is None or kept[0] != given:
        kept = forms[use] = (given, make())
    return kept[1]


def in_other_order(matrix: HostArray) -> HostArray:
    """A constant's lasting copy, by columns if it lies by rows and the reverse. Others stay."""
    if not is_constant(matrix):
        return matrix
    order: Any = "F" if matrix.flags.c_contiguous else "C"
    return made_once(matrix, "turned", lambda: np.array(matrix, order=order))  # type: ignore[no-any-return]
