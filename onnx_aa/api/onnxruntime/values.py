"""`OrtValue`: a value, and the device that it is on."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from math import prod
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import (
    CPU_PROVIDER,
    DLPACK_CPU,
    backend_of,
    get_backend,
    library_of,
    start_provider,
)
from onnx_aa.core.value_types import NUMPY_DTYPES, Array, HostArray, Value, element_type
from onnx_aa.runtime.feeds import spelling

_PROVIDERS = {"cpu": CPU_PROVIDER, "cuda": "CUDAExecutionProvider", "dml": "DmlExecutionProvider"}

ElementType = np.dtype[Any] | type | int
"""A NumPy type, or ONNX's number for one."""


class OrtValue:
    """A tensor, sequence or map. On the CPU, it shares the memory of the array it is made from."""

    def __init__(self, value: Value, device_type: str = "cpu") -> None:
        self._value, self._device_type = value, device_type

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: HostArray, /, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgumentError(f"got a {type(numpy_obj).__name__}. Give a NumPy array.")
        return cls(moved(numpy_obj, device_type, device_id), device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: HostArray, /, onnx_element_type: int) -> Self:
        """Reads the array's bytes as a type that NumPy lacks, such as bfloat16."""
        dtype = _dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InvalidArgumentError(
                f"{data.dtype} cannot be read as {dtype}. Give elements of {dtype.itemsize} bytes."
            )
        return cls(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
    ) -> Self:
        zeros = np.zeros(shape, _dtype(element_type))
        return cls.ortvalue_from_numpy(zeros, device_type, device_id)

    @classmethod
    def from_dlpack(cls, data: Array, /) -> Self:
        kind, index = data.__dlpack_device__()
        if kind == DLPACK_CPU:
            return cls(np.from_dlpack(data))
        return cls(device("cuda", index).xp.from_dlpack(data), "cuda")

    def numpy(self) -> Value:
        return transfer.to_numpy(self._value)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._value.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._value.__dlpack_device__()

    def update_inplace(self, data: HostArray | OrtValue) -> None:
        write(self._value, value_of(data), "the new contents")

    def data_ptr(self) -> int:
        return _address(self._value)

    def device_name(self) -> str:
        return self._device_type

    def shape(self) -> list[int]:
        return list(self._value.shape)

    def data_type(self) -> str:
        return spelling(transfer.type_of(self._value))

    def element_type(self) -> int:
        return int(element_type(transfer.type_of(self._value)))

    def tensor_size_in_bytes(self) -> int:
        return int(prod(self._value.shape) * DataType(self.element_type()).itemsize)

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return hasattr(self._value, "shape")

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and all(hasattr(x, "shape") for x in self._value)


def value_of(feed: Value | OrtValue) -> Value:
    return feed._value if isinstance(feed, OrtValue) else feed


def device(device_type: str, device_id: int) -> Backend:
    if device_type not in _PROVIDERS:
        raise InvalidArgumentError(
            f"there is no device type {device_type!r}. Choose from {', '.join(_PROVIDERS)}."
        )
    return get_backend(start_provider((_PROVIDERS[device_type], {"device_id": device_id}))).wide


def moved(value: Value, device_type: str, device_id: int) -> Value:
    backend = device(device_type, device_id)
    if backend.is_host:
        return transfer.to_numpy(value)
    type_ = transfer.type_of(value)
    return transfer.publish(backend, transfer.admit(backend, value, type_), type_)


def at_address(
    device_type: str, device_id: int, type_: ElementType, shape: Sequence[int], address: int
) -> Array:
    """An array over the caller's memory, which the caller keeps alive."""
    dtype, shape = _dtype(type_), tuple(shape)
    if dtype.hasobject or min(shape, default=0) < 0 or (0 not in shape and address <= 0):
        raise InvalidArgumentError(
            f"{dtype}{list(shape)} at address {address} is no buffer. Give a type of numbers, "
            "sizes of 0 or more, and the `data_ptr()` of a tensor."
        )
    if 0 in shape:
        return moved(np.zeros(shape, dtype), device_type, device_id)
    if device_type == "cpu":
        memory = (ctypes.c_char * (prod(shape) * dtype.itemsize)).from_address(address)
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)
    if device_type == "cuda":
        interface = {"shape": shape, "typestr": dtype.str, "data": (address, False), "version": 2}
        buffer = SimpleNamespace(__cuda_array_interface__=interface)
        array = device(device_type, device_id).xp.asarray(buffer)
        if _address(array) == address:  # A copy would miss what is written later.
            return array
    raise InvalidArgumentError(
        f"the backend for {device_type!r} cannot use memory by its address. Bind an OrtValue."
    )


def write(buffer: Array, value: Value, what: str) -> None:
    def describe(x: Value) -> str:
        return f"{spelling(transfer.type_of(x))}{list(getattr(x, 'shape', ()))}"

    if describe(value) != describe(buffer):
        raise InvalidArgumentError(
            f"{what}, a {describe(value)}, does not fit the buffer, a {describe(buffer)}. Give a "
            "buffer of that very type and shape."
        )
    backend = backend_of(buffer)
    if backend.is_host:
        value = transfer.to_numpy(value)
    elif transfer.is_on_host(value):
        value = backend.upload(value)
    try:
        buffer[...] = value
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{what} cannot be written, because the buffer is read-only. Give one that is not."
        ) from error


def _address(x: Array) -> int:
    interface = x.__array_interface__ if isinstance(x, np.ndarray) else x.__cuda_array_interface__
    return int(interface["data"][0])


def _dtype(type_: ElementType) -> np.dtype[Any]:
    try:
        return NUMPY_DTYPES[DataType(type_)] if isinstance(type_, int) else np.dtype(type_)
    except (KeyError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{type_!r} is no element type. Give a NumPy type, or one of `onnx.TensorProto`."
        ) from error


def in_c_order(value: Value) -> Value:
    """Clients hand results to code that reads them by address, and write to them."""
    if isinstance(value, np.ndarray):
        return value if value.flags.carray else np.array(value, order="C")
    if isinstance(value, list):
        return list(map(in_c_order, value))
    if library_of(value) is None:
        return value
    xp = backend_of(value).xp
    return xp.reshape(xp.reshape(value, (-1,)), value.shape)
