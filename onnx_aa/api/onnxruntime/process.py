"""onnxruntime's functions that concern the whole process."""

from __future__ import annotations

from typing import Any

from onnx_aa.core.errors import DeviceInitError
from onnx_aa.core.libraries import CPU_PROVIDER, EXECUTION_PROVIDERS, start_provider


def get_available_providers() -> list[str]:
    """onnxruntime's names for the backends that start here. This imports their libraries."""
    available = []
    for provider in EXECUTION_PROVIDERS:
        try:
            start_provider(provider)
        except DeviceInitError:
            continue
        available.append(provider)
    return available


def get_all_providers() -> list[str]:
    """The providers of onnxruntime that a backend stands for."""
    return list(EXECUTION_PROVIDERS)


def get_device() -> str:
    """Gives "GPU" if a provider for one starts, and otherwise "CPU"."""
    return "CPU" if get_available_providers() == [CPU_PROVIDER] else "GPU"


def set_default_logger_severity(severity: int) -> None:
    """No effect: onnx_aa keeps no log."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """No effect: onnx_aa keeps no log."""


def disable_telemetry_events() -> None:
    """No effect: onnx_aa sends no telemetry."""


def enable_telemetry_events() -> None:
    """No effect: onnx_aa sends no telemetry."""


def preload_dlls(*arguments: Any, **keywords: Any) -> None:
    """No effect: each array library loads its own."""
