"""DirectML, through torch-directml."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnx_aa.backend import Backend
from onnx_aa.errors import DeviceInitError


def start(device: Any) -> Backend:
    try:
        import torch_directml
    except ImportError as error:
        raise DeviceInitError(
            f"DirectML is not available: {error}. It needs Windows or WSL, and onnx-aa's "
            "`directml` extra."
        ) from error
    from onnx_aa_backends import torch

    return replace(torch.start(torch_directml.device(device)), name="directml", compiler=None)
