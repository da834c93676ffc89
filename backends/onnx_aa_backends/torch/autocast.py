"""Keeps `torch.autocast` out of the kernels whose results it would spoil."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx_aa_backends.torch import _private

is_enabled = _private.is_autocast_enabled


def unmixed(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_unmixed(*inputs: Any) -> Any:
        if not is_enabled():
            return run(*inputs)
        with _private.without_autocast():
            return run(*inputs)

    return run_unmixed
