"""NumPy: the host, and the backend that has every element type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.value_types import NUMPY_DTYPES, WIDER, Array
from onnx_aa_backends._overrides import overrides_in
from onnx_aa_backends.numpy.attention import is_growing_cache
from onnx_aa_backends.numpy.constants import note_constant
from onnx_aa_backends.numpy.namespace import xp

_HELD = WIDER.keys() - {DataType.UINT16, DataType.UINT32}


def start(device: Any) -> Backend:
    if device not in (None, "cpu"):
        raise ValueError('NumPy has only "cpu"')
    return Backend(
        name="numpy",
        xp=xp,
        device=None,
        dtypes={t: dtype for t, dtype in NUMPY_DTYPES.items() if t not in _HELD},
        holds={t: NUMPY_DTYPES[t] for t in _HELD},
        upload=np.asarray,
        upload_constant=note_constant,
        download=np.asarray,
        overrides=overrides_in(__name__),
        release=_release,
        memory_of=_memory_of,
    )


def _release(x: Array, borrowed: Sequence[Array]) -> Array:
    # Constants are read-only, and so is every view of one.
    is_shared = borrowed or type(x) is not np.ndarray or not x.flags.writeable
    is_cache = is_shared and type(x) is np.ndarray and is_growing_cache(x)
    return np.array(x) if is_shared and not is_cache else x


def _memory_of(x: Array) -> int:
    while (base := getattr(x, "base", None)) is not None:
        x = base
    return id(x)
