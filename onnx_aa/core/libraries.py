"""Finds backends: by name, by preference, or from an array."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from typing import Any, TypeAlias

import array_api_compat
import numpy as np
from onnx_ir import DataType

from onnx_aa.core.backend import Backend, Library, Symbols, device_key
from onnx_aa.core.errors import DeviceInitError, FallbackWarning, InvalidArgumentError
from onnx_aa.core.value_types import Array

Provider: TypeAlias = str | Backend | tuple[str, Mapping[str, Any]]
"""A backend, its name, or onnxruntime's name for it. Of a name's options, `device_id` counts."""

DLPACK_CPU = 1
CPU_PROVIDER = "CPUExecutionProvider"
EXECUTION_PROVIDERS = {
    "CUDAExecutionProvider": ("torch:cuda", "jax:gpu"),
    "DmlExecutionProvider": ("directml",),
    CPU_PROVIDER: ("numpy",),
}
"""The backends that stand for each provider of onnxruntime, in the order they are tried."""

_started: dict[tuple[Library, Hashable, Hashable], Backend] = {}
_library_by_class: dict[type, Library | None] = {}
_symbols_by_class: dict[type, Symbols | None] = {}


@cache
def libraries() -> dict[str, Library]:
    """Every registered library, installed or not."""
    return {point.name: point.load() for point in entry_points(group="onnx_aa.backends")}


def get_backend(name: str | Backend, device: Any = None) -> Backend:
    """The backend of a library on a device. The name may carry the device: "torch:cuda:1"."""
    if isinstance(name, Backend):
        if device is not None:
            raise InvalidArgumentError(
                f"device={device!r} was given with the backend {name}, which has its device "
                "already. Leave it out, or give the backend by name."
            )
        return name
    name, _, named_device = str(name).partition(":")
    if name not in libraries():
        raise InvalidArgumentError(
            f"there is no backend named {name!r}. Choose from {', '.join(sorted(libraries()))}."
        )
    return _start(libraries()[name], (named_device or None) if device is None else device, name)


def has_modes(name: str | Backend) -> bool:
    """Whether a name stands for another backend once a setting, such as JAX's x64, changes."""
    return not isinstance(name, Backend) and bool(libraries()[str(name).partition(":")[0]].mode)


def available_backends() -> list[str]:
    """The names of the backends that start on this machine. This imports their libraries."""
    names = []
    listed = [name for name, library in libraries().items() if library.is_listed]
    for name in sorted(listed, key=lambda name: (name != "numpy", name)):
        try:
            get_backend(name)
        except DeviceInitError:
            continue
        names.append(name)
    return names


def first_that_starts(providers: Sequence[Provider]) -> str | Backend:
    """The first of the providers that starts, or else NumPy. Warns once about those passed over."""
    chosen: str | Backend = "numpy"
    reasons = []
    for provider in providers:
        try:
            chosen = start_provider(provider)
        except DeviceInitError as error:
            reasons.append(str(error))
        else:
            break
    if reasons:
        warnings.warn(f"Running on {chosen}: {' '.join(reasons)}", FallbackWarning, stacklevel=3)
    return chosen


def start_provider(provider: Provider) -> str | Backend:
    """Start the backend that a provider stands for, and return it as `get_backend` takes it."""
    match provider:
        case (str(name), Mapping() as options):
            index = f":{options['device_id']}" if "device_id" in options else ""
        case str(name):
            index = ""
        case Backend():
            return provider
        case _:
            raise InvalidArgumentError(
                f"{provider!r:.80} is no provider. Give a name, or a pair of a name and a dict."
            )
    if not name.endswith("ExecutionProvider"):
        get_backend(name + index)
        return name + index
    reasons = []
    for backend in EXECUTION_PROVIDERS.get(name, ()):
        try:
            return start_provider(backend if name == CPU_PROVIDER else backend + index)
        except DeviceInitError as error:
            reasons.append(str(error))
    raise DeviceInitError(f"{name}: {' '.join(reasons) or 'no backend stands for it.'}")


@cache
def host() -> Backend:
    """NumPy, which computes shapes and whatever a device cannot."""
    return get_backend("numpy")


def library_of(value: object) -> Library | None:
    """The library that an array belongs to, or None if the value is no array."""
    try:
        return _library_by_class[type(value)]
    except KeyError:
        library = next((known for known in libraries().values() if known.owns(value)), None)
        if library is None and array_api_compat.is_array_api_obj(value):
            library = _unregistered_library(array_api_compat.array_namespace(value))
        return _library_by_class.setdefault(type(value), library)


def symbols_of(size: object) -> Symbols | None:
    """None unless a size is one that a library's trace leaves symbolic."""
    try:
        return _symbols_by_class[type(size)]
    except KeyError:
        found = filter(None, (library.symbols(size) for library in libraries().values()))
        return _symbols_by_class.setdefault(type(size), next(found, None))


def backend_of(array: Array) -> Backend:
    """The backend of an array's library and device."""
    library = _library_by_class.get(type(array)) or library_of(array)
    if library is None:
        raise InvalidArgumentError(
            f"expected an array, but got a {type(array).__name__}. Convert it with the "
            "`asarray` of your array library."
        )
    device = library.device_of(array)
    try:
        return _started[library, device, library.mode and library.mode()]
    except (KeyError, TypeError):  # It is the first, or its device cannot be hashed.
        return _start(library, device, type(array).__module__)


def _start(library: Library, device: Any, name: str) -> Backend:
    key = (library, device_key(device), library.mode and library.mode())
    if key not in _started:
        try:
            backend = library.start(device)
        except DeviceInitError:
            raise
        except ImportError as error:
            raise DeviceInitError(
                f"the {name} backend cannot start: {error}. Install onnx-aa with its "
                f"`{name}` extra, or choose another backend."
            ) from error
        except Exception as error:  # Libraries report a missing device with any exception.
            raise DeviceInitError(
                f"the {name} backend cannot start on device {device!r}: {error}. Choose a "
                "device that this machine has; `onnx-aa backends` lists what starts."
            ) from error
        # One device has many spellings, and all must give the same object.
        _started[key] = _started.setdefault((library, backend.place, key[2]), backend)
    return _started[key]


@cache
def _unregistered_library(xp: Any) -> Library:
    name = xp.__name__.removeprefix("array_api_compat.")

    def start(device: Any) -> Backend:
        sample = xp.asarray(np.zeros(1, np.float32), device=device)
        on_cpu = sample.__dlpack_device__()[0] == DLPACK_CPU
        # CuPy makes arrays and runs kernels on its current device, whatever `device=` says.
        is_scope = isinstance(device, AbstractContextManager)
        scope = device if is_scope else nullcontext()
        backend = Backend.from_namespace(name, xp, device, on_cpu=on_cpu, current=scope)
        if not hasattr(xp, "float16"):  # The standard has none, so its list of dtypes has none.
            return backend
        half = xp.asarray(np.zeros(1, np.float16), device=device).dtype
        return replace(backend, dtypes={**backend.dtypes, DataType.FLOAT16: half})

    return Library(owns=lambda value: False, start=start)
