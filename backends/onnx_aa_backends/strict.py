"""array-api-strict: the standard and nothing else, which proves that kernels need no more."""

from __future__ import annotations

from typing import Any

import array_api_strict
import numpy as np

from onnx_aa.backend import Backend


def start(device: Any) -> Backend:
    """`device` is one of its mock devices, such as "device1", or None for its CPU."""
    xp: Any = array_api_strict
    cpu = xp.Device("CPU_DEVICE")
    if device is None or isinstance(device, str):
        device = cpu if device in (None, "cpu") else xp.Device(device)
    return Backend.from_namespace(
        "strict", xp, device, download=lambda x: np.asarray(x.to_device(cpu))
    )
