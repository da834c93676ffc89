"""ndonnx. On its lazy arrays, a run builds an ONNX graph of ndonnx's own."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import ndonnx
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.namespaces import with_nan_extremes
from onnx_aa.core.value_types import Array

ndx: Any = ndonnx

_LACKS = frozenset({"Det", "Inverse", "BitShift", "CumProd"})
"""Its shift by a type's whole width overflows, and its running product goes through logarithms."""


def start(device: Any) -> Backend:
    if device is not None:
        raise ValueError("ndonnx has no devices")
    xp = with_nan_extremes(ndx)
    backend = Backend.from_namespace(
        "ndonnx", xp, lacks=_LACKS, download=lambda x: x.unwrap_numpy(), is_traced=_is_lazy
    )
    dtypes = dict(backend.dtypes)
    held = {DataType.UINT64: dtypes.pop(DataType.UINT64)}  # It computes on these through floats.
    return replace(backend, dtypes=dtypes, holds=held)


def _is_lazy(x: Array) -> bool:
    try:
        x.unwrap_numpy()
    except ValueError:
        return True
    return False
