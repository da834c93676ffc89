"""array-api-strict: the standard and nothing else, which proves that kernels need no more."""

from __future__ import annotations

from traceback import walk_tb
from typing import Any

import array_api_strict
import numpy as np

from onnx_aa.core.backend import Backend

_RETURN_INDICES = {"argmax", "argmin", "argsort", "nonzero", "searchsorted"}


def start(device: Any) -> Backend:
    """`device` is one of its mock devices, such as "device1", or None for its CPU."""
    xp: Any = array_api_strict
    cpu = xp.Device("CPU_DEVICE")
    if device is None or isinstance(device, str):
        device = cpu if device in (None, "cpu") else xp.Device(device)
    return Backend.from_namespace(
        "strict",
        xp,
        device,
        download=lambda x: np.asarray(x.to_device(cpu)),
        is_unsupported=_is_unsupported,
    )


def _is_unsupported(error: Exception) -> bool:
    # These functions always return int64, which the "no_x64" device then refuses.
    called = {frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)}
    is_index = "does not support dtype" in str(error) and not called.isdisjoint(_RETURN_INDICES)
    return is_index or isinstance(error, NotImplementedError)
