"""Keeps `torch.autocast` out of the kernels whose results it would spoil."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

is_enabled = torch._C._is_any_autocast_enabled


def unmixed(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_unmixed(*inputs: Any) -> Any:
        if not is_enabled():
            return run(*inputs)
        with torch._C._DisableAutocast():
            return run(*inputs)

    return run_unmixed
