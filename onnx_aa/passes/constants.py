"""A model's constants as arrays, each read once and uploaded once for each backend."""

from __future__ import annotations

from collections.abc import Hashable
from threading import RLock

import onnx_ir as ir

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error, InvalidModelError
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import Array, HostArray, read_only, tensor_to_numpy


class Constants:
    def __init__(self) -> None:
        # Tensors are not all hashable. Each entry keeps its tensor, and so its id, alive.
        self._arrays: dict[Hashable, tuple[ir.TensorProtocol, Array]] = {}
        self._lock = RLock()

    def clear(self) -> None:
        self._arrays = {}

    def on_host(self, tensor: ir.TensorProtocol) -> HostArray:
        key = (id(tensor), None, False)
        with self._lock:
            if key not in self._arrays:
                self._arrays[key] = tensor, _read(tensor)
            return self._arrays[key][1]  # type: ignore[no-any-return]

    def on_device(self, tensor: ir.TensorProtocol, backend: Backend, shape: bool) -> Array:
        if backend.is_host:
            array = self.on_host(tensor)
            return backend.upload_constant(array) if backend.upload_constant else array
        # A backend shares its arrays with its portable and wide forms.
        place = backend.name, backend.place, backend.storage.get(tensor.dtype)
        key = (id(tensor), place, shape and tensor.dtype in backend.narrowed)
        with self._lock:
            if key not in self._arrays:
                try:
                    array = transfer.to_device(
                        backend, _read(tensor), tensor.dtype, constant=True, shape=shape
                    )
                except Error as error:
                    error.locate(f'weight "{tensor.name}"')
                    raise
                self._arrays[key] = tensor, array
            return self._arrays[key][1]


def _read(tensor: ir.TensorProtocol) -> HostArray:
    try:
        return read_only(transfer.admit(host(), tensor_to_numpy(tensor), tensor.dtype))
    except (OSError, ValueError) as error:
        raise InvalidModelError(f'the weight "{tensor.name}" cannot be read: {error}') from error
