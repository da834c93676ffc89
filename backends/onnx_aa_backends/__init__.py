"""The backends that ship with onnx_aa. Each imports its library only when it is started."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from importlib import import_module
from operator import attrgetter
from typing import Any

import array_api_compat

from onnx_aa.core.backend import Backend, Library, Symbols
from onnx_aa.core.value_types import HOST_ARRAYS


def _start(module: str) -> Callable[[Any], Backend]:
    return lambda device: import_module(f"{__name__}.{module}").start(device)


def _torch_symbols(size: object) -> Symbols | None:
    torch = sys.modules.get("torch")
    return _symbols("torch") if torch and isinstance(size, torch.SymInt) else None


def _jax_symbols(size: object) -> Symbols | None:
    export = sys.modules.get("jax.export")
    return _symbols("jax") if export and export.is_symbolic_dim(size) else None


def _symbols(package: str) -> Symbols:
    return import_module(f"{__name__}.{package}.namespace").SYMBOLS  # type: ignore[no-any-return]


def _is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, (jax.Array, jax.core.Tracer))


def _jax_device(x: Any) -> Hashable:
    """None for an array that JAX places itself: a tracer, or one that is sharded or uncommitted."""
    if isinstance(x, sys.modules["jax"].core.Tracer) or not x.committed:
        return None
    devices = x.sharding.device_set
    return next(iter(devices)) if len(devices) == 1 else None


def _jax_mode() -> Hashable:
    try:
        return bool((sys.modules.get("jax") or import_module("jax")).config.jax_enable_x64)
    except ImportError:
        return None  # Starting the backend reports this.


NUMPY = Library(
    owns=lambda value: isinstance(value, HOST_ARRAYS),
    start=_start("numpy"),
    device_of=lambda x: None,
)
TORCH = Library(
    owns=array_api_compat.is_torch_array,
    start=_start("torch"),
    device_of=attrgetter("device"),
    symbols=_torch_symbols,
)
JAX = Library(
    owns=_is_jax_array,
    start=_start("jax"),
    device_of=_jax_device,
    mode=_jax_mode,
    symbols=_jax_symbols,
)
STRICT = Library(
    owns=lambda value: type(value).__module__.startswith("array_api_strict."),
    start=_start("strict"),
)
DIRECTML = Library(owns=lambda value: False, start=_start("directml"))


def _followed(name: str, owns: Callable[[object], bool]) -> Library:
    return Library(owns=owns, start=_start(name), device_of=lambda x: None, is_listed=False)


DASK = _followed("dask", array_api_compat.is_dask_array)
MLX = _followed(
    "mlx", lambda value: type(value).__module__ == "mlx.core" and hasattr(value, "shape")
)
NDONNX = _followed("ndonnx", array_api_compat.is_ndonnx_array)
