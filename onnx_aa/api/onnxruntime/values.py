"""`OrtValue`, a value on a device, and `IOBinding`, which keeps such values from run to run."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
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
from onnx_aa.core.value_types import (
    NUMPY_DTYPES,
    Array,
    HostArray,
    Value,
    element_type,
    read_only,
    writable,
)
from onnx_aa.runtime.feeds import spelling

_PROVIDERS = {"cpu": CPU_PROVIDER, "cuda": "CUDAExecutionProvider", "dml": "DmlExecutionProvider"}

ElementType = np.dtype[Any] | type | int
"""A NumPy type, or ONNX's number for one."""


class OrtValue:
    """A tensor, sequence or map. On the CPU, it shares the memory of an array in C order."""

    def __init__(self, value: Value, device_type: str = "cpu") -> None:
        if isinstance(value, np.ndarray):  # `data_ptr` promises this layout.
            value = value.astype(value.dtype.newbyteorder("="), order="C", copy=False)
        self._value, self._device_type = value, device_type

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: HostArray, /, device_type: str = "cpu", device_id: int = 0
    ) -> Self:
        if not isinstance(numpy_obj, np.ndarray):
            raise InvalidArgumentError(f"got a {type(numpy_obj).__name__}. Give a NumPy array.")
        return cls(moved_to(device(device_type, device_id), numpy_obj), device_type)

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: HostArray, /, onnx_element_type: int) -> Self:
        """Reads the array's bytes as a type that NumPy lacks, such as bfloat16."""
        dtype = _dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InvalidArgumentError(
                f"{data.dtype} cannot be read as {dtype}. Give elements of {dtype.itemsize} bytes."
            )
        return cls(np.asarray(data, order="C").view(dtype))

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
        """Share the memory of a tensor, or of a capsule that one has made."""
        if type(data).__name__ == "PyCapsule":
            data = _from_capsule(data)
        if not hasattr(data, "__dlpack__"):
            raise InvalidArgumentError(
                f"a {type(data).__name__} has no `__dlpack__`. Give a tensor or a DLPack capsule."
            )
        kind, index = data.__dlpack_device__()
        if kind != DLPACK_CPU:
            return cls(in_c_order(device("cuda", index).xp.from_dlpack(data)), "cuda")
        try:
            array = np.from_dlpack(data)
        except RuntimeError:  # NumPy's own reader lacks bfloat16 and float8.
            array = transfer.to_numpy(data)
        # Whatever was written to a copy would never reach the caller's tensor.
        return cls(array if array.flags.c_contiguous else read_only(np.ascontiguousarray(array)))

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


def moved_to(backend: Backend, value: Value) -> Value:
    """Return a value as a user of the backend's library would have it."""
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
        return moved_to(device(device_type, device_id), np.zeros(shape, dtype))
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


def _from_capsule(capsule: Any) -> Array:
    """The tensor in a DLPack capsule, which does not tell its device until it is opened."""
    try:
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: capsule))
    except (BufferError, RuntimeError):  # NumPy leaves it unopened.
        return get_backend("torch").xp.from_dlpack(capsule)
    except ValueError as error:
        raise InvalidArgumentError(
            "the capsule holds no tensor, or has been used already. Make a new one."
        ) from error
    # A capsule cannot say that its memory is writable, so NumPy assumes that it is not.
    return writable(array)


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


class IOBinding:
    """A bound input is read at each run, so it may be changed in place between them."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._feeds: dict[str, Value] = {}
        self._places: dict[str, OrtValue | tuple[Backend, str]] = {}
        """For each output: its buffer, or the backend and the type of its device."""
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: HostArray) -> None:
        self._feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._feeds[name] = value_of(ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._feeds[name] = at_address(device_type, device_id, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._places[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._places[name] = device(device_type, device_id), device_type
        elif element_type is None or shape is None:
            raise InvalidArgumentError("a `buffer_ptr` needs `element_type` and `shape` too.")
        else:
            buffer = at_address(device_type, device_id, element_type, shape, buffer_ptr)
            self._places[name] = OrtValue(buffer, device_type)

    def get_outputs(self) -> list[OrtValue]:
        """Those of the latest run, in the order in which they were first bound."""
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Value]:
        return [deepcopy(result.numpy()) for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """A run uses the library's own stream, so there is nothing to wait for."""

    def synchronize_outputs(self) -> None:
        self._session._session.backend.wait([value_of(result) for result in self._results])

    def _run(self, run: Callable[[Sequence[str], Mapping[str, Value]], list[Value]]) -> None:
        if not self._places:
            raise InvalidArgumentError("no output is bound. Call `bind_output` for at least one.")
        results = []
        values = run(list(self._places), self._feeds)
        for (name, place), value in zip(self._places.items(), values, strict=True):
            if isinstance(place, tuple):
                place = OrtValue(in_c_order(moved_to(place[0], value)), place[1])
            else:
                write(value_of(place), value, f'the output "{name}"')
            results.append(place)
        self._results = results
