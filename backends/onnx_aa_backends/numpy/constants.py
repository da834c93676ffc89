"""Knows a model's constants from other arrays, and keeps other layouts of them while they live."""

from __future__ import annotations

import weakref

import numpy as np

from onnx_aa.core.value_types import HostArray

_turned: dict[int, HostArray | None] = {}
"""By the `id` of each constant matrix: its copy in the other order, once that has been made."""


def note_constant(array: HostArray) -> HostArray:
    if array.ndim == 2 and id(array) not in _turned:
        _turned[id(array)] = None
        weakref.finalize(array, _turned.pop, id(array), None)
    return array


def in_other_order(matrix: HostArray) -> HostArray:
    """A constant's lasting copy, by columns if it lies by rows and the reverse. Others stay."""
    if id(matrix) not in _turned:
        return matrix
    if (copy := _turned[id(matrix)]) is None:
        copy = _turned[id(matrix)] = np.array(
            matrix, order="F" if matrix.flags.c_contiguous else "C"
        )
    return copy
