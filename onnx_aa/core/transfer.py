"""Moves values between the user, the host and the device.

Users see each element type as their library's dtype for it, or as a NumPy array if it has none.
Inside a run, a value has the backend's storage type. `admit` and `publish` convert between the two;
`to_device` and `to_host` move admitted values, and do nothing to one that is there already.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

import array_api_compat
import numpy as np
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import InvalidArgumentError, NarrowingError, TracedValueError
from onnx_aa.core.libraries import backend_of, host, library_of, symbols_of
from onnx_aa.core.sequences import LISTS, SharedList, tensors_in
from onnx_aa.core.value_types import (
    HOST_ARRAYS,
    NUMPY_DTYPES,
    ON_HOST,
    UNKNOWN,
    Array,
    HostArray,
    MapOf,
    SequenceOf,
    Symbolic,
    Type,
    Value,
    element_type,
)

Memory: TypeAlias = dict[Hashable, list[Array]]

_SENTINEL = 2**62
"""Exporters write "to the end" as a Slice bound near the limits of int64."""


def is_on_host(value: Value) -> bool:
    if isinstance(value, LISTS):
        return SharedList.of(value).hosted == len(value)
    return isinstance(value, ON_HOST)


def device_arrays(values: Iterable[Value]) -> list[Array]:
    """Those of the values, and of the items of sequences, that are not on the host."""
    return [x for x in tensors_in(values) if not isinstance(x, ON_HOST)]


def is_sequence(value: Value) -> bool:
    """Whether a Python value is an ONNX sequence, as opposed to a tensor written as lists."""
    return isinstance(value, list | tuple) and any(
        isinstance(item, Mapping) or (library_of(item) and not isinstance(item, np.generic))
        for item in value
    )


def type_of(value: Value) -> Type:
    """The ONNX type of a user's array, list of arrays or dict."""
    if value is None:
        return UNKNOWN
    if isinstance(value, (*LISTS, tuple)):
        return SequenceOf(type_of(value[0]) if value else UNKNOWN)
    if isinstance(value, Mapping):
        if not value:
            return MapOf(UNKNOWN, UNKNOWN)
        key, item = next(iter(value.items()))
        return MapOf(python_type(np.asarray(key)), python_type(np.asarray(item)))
    if type(value) is Symbolic:
        return value.type
    dtype = getattr(value, "dtype", None)
    if isinstance(value, HOST_ARRAYS):
        if value.dtype.kind in "USTO":
            return DataType.STRING
        dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder()
    type_ = backend_of(value).element_types.get(dtype)
    if type_ is None:
        raise InvalidArgumentError(
            f"the dtype {dtype} is none of the ONNX element types that this backend has. "
            "Convert the array to one, such as float32 or int64."
        )
    return type_


def python_type(array: HostArray) -> DataType:
    """The type that Python values take where nothing else decides it."""
    kinds = {"f": DataType.FLOAT, "i": DataType.INT64, "c": DataType.COMPLEX64}
    return kinds.get(array.dtype.kind) or element_type(type_of(array))


def from_python(value: object, type_: DataType | None = None) -> HostArray:
    """Python numbers, strings or nested lists as an array. No fraction or high bit is dropped."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(f"cannot be read as a tensor: {error}") from error
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise InvalidArgumentError(
            f"cannot read a {type(value).__name__} as a tensor. Give an array, or numbers or "
            "strings in nested lists."
        )
    if type_ is None or type_ == UNKNOWN:
        type_ = python_type(array)
    is_too_complex = array.dtype.kind == "c" and NUMPY_DTYPES[type_].kind != "c"
    if is_too_complex or (array.size and (type_ == DataType.STRING) != (array.dtype.kind in "USO")):
        raise InvalidArgumentError(f"{value!r:.80} is not of type {type_.name.lower()}.")
    with np.errstate(all="ignore"):
        converted = array.astype(NUMPY_DTYPES[type_])
    if (type_.is_integer() or type_ == DataType.BOOL) and not np.array_equal(converted, array):
        raise InvalidArgumentError(
            f"{value!r:.80} does not fit the type {type_.name.lower()}. Give whole numbers "
            "within its range."
        )
    return converted


def admit(backend: Backend, value: Value, type_: Type) -> Value:
    """Take in a user's value. NumPy arrays, and those of other libraries, wait on the host."""
    is_plain = type_ in backend.dtypes and type_ != DataType.STRING
    if is_plain and getattr(value, "dtype", None) is backend.dtypes[type_]:  # type: ignore[index]
        is_array = type(value) is np.ndarray or not isinstance(value, ON_HOST)
        if is_array and backend_of(value) is backend:
            return value
    if value is None or isinstance(value, Mapping):
        return value if value is None else dict(value)
    element = element_type(type_)
    if isinstance(value, list | tuple):
        return SharedList.of(admit(backend, item, element) for item in value)
    if isinstance(value, (SharedList, Symbolic)):  # Only a run makes one, so it has been admitted.
        return value
    if not isinstance(value, HOST_ARRAYS):
        source = backend_of(value)
        is_own = source.xp is backend.xp and element in backend.storage
        if is_own and element in backend.narrowed and value.dtype != backend.dtype(element):
            raise _does_not_fit(backend, element, "")
        if is_own:
            # Widening comes first: the device may be unable to hold the type as it is.
            dtype = backend.dtype(element)
            value = value if value.dtype == dtype else backend.xp.astype(value, dtype)
            if source.device not in (backend.device, None) and backend.device is not None:
                return array_api_compat.to_device(value, backend.device)
            return value
        value = read(source, value)
    if element == DataType.STRING:
        return _strings(value)
    return value if element == UNKNOWN else np.asarray(value, dtype=host().dtype(element))


def memory_in_use(backend: Backend, values: Iterable[Value]) -> Memory:
    """The arrays that the user has, by their memory. `publish` adds the results."""
    in_use: Memory = {}
    for value in values:
        for x in value if isinstance(value, LISTS) else (value,):
            # On a device, a feed that waits on the host is uploaded as a copy.
            if isinstance(x, np.ndarray) if backend.is_host else not isinstance(x, ON_HOST):
                in_use.setdefault(backend.memory_of(x), []).append(x)
    return in_use


def publish(backend: Backend, value: Value, type_: Type, in_use: Memory | None = None) -> Value:
    """Hand a result to the user, sharing no memory with a constant or with what is in use."""
    if value is None or isinstance(value, dict):
        return value
    element = type_ if isinstance(type_, DataType) else element_type(type_)
    if isinstance(value, LISTS):
        return [publish(backend, item, element, in_use) for item in value]
    if element == UNKNOWN:
        element = element_type(type_of(value))
        value = admit(backend, value, element)
    if element in backend.dtypes or element in backend.narrowed:
        array = to_device(backend, value, element) if isinstance(value, ON_HOST) else value
        borrowed = [] if in_use is None else in_use.setdefault(backend.memory_of(array), [])
        if (released := backend.release(array, borrowed)) is array:
            borrowed.append(array)
        return released
    if element in backend.holds and not is_on_host(value):
        return backend.xp.astype(value, backend.holds[element])
    array = np.array(to_host(backend, value, element), dtype=NUMPY_DTYPES[element])
    return backend.upload(array) if element in backend.holds else array


def narrow_result(backend: Backend, value: Value, what: str, may_be_wide: bool = True) -> Value:
    """A result of `backend.wide` in the backend's own types, where it fits them."""
    if backend.widening is None or not backend.narrowed or is_on_host(value):
        return value
    if isinstance(value, list):
        return [narrow_result(backend, item, what, may_be_wide) for item in value]
    return backend.widening.narrow(value, what, may_be_wide)


def to_device(
    backend: Backend, value: Value, type_: Type, *, constant: bool = False, shape: bool = False
) -> Value:
    """Upload a value, unless the device lacks its type.

    A `constant` is kept for later runs. In a `shape`, sentinels saturate if int64 is narrowed.
    """
    element = element_type(type_)
    if isinstance(value, LISTS):
        items = SharedList.of(value)
        if not items.hosted or backend.is_host or element not in backend.storage:
            return items
        return SharedList.of(
            to_device(backend, item, element, constant=constant, shape=shape) for item in items
        )
    if backend.is_host or not isinstance(value, HOST_ARRAYS) or element not in backend.storage:
        return _upload_symbolic(backend, value) if type(value) is Symbolic else value
    array = np.asarray(value)
    if element in backend.narrowed:
        array = _narrow(backend, array, element, shape)
    array = array.astype(NUMPY_DTYPES[backend.storage[element]], copy=False)
    if not constant:
        return backend.upload(array)
    with backend.untraced():
        return (backend.upload_constant or backend.upload)(array)


def to_host(backend: Backend, value: Value, type_: Type) -> Value:
    """Download a value."""
    element = element_type(type_)
    if is_on_host(value):
        return value
    if isinstance(value, LISTS):
        return SharedList.of(to_host(backend, item, element) for item in value)
    array = read(backend, value)
    return array if element == UNKNOWN else array.astype(host().dtype(element), copy=False)


def read(backend: Backend, x: Array) -> HostArray:
    """The one way from a device to the host. A tracer would bake in whatever it returned."""
    if backend.is_unreadable(x):
        raise TracedValueError(
            "it needs the values of a tensor, which has none while tracing. Run this part of "
            "the model outside `jit`, `vmap` or `make_fx`."
        )
    return backend.download(x)


def to_numpy(value: Value) -> Value:
    """Convert a tensor, sequence, map or None from any backend to NumPy."""
    if isinstance(value, (*LISTS, tuple)):
        items = [to_numpy(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, Mapping):
        return {key: to_numpy(item) for key, item in value.items()}
    if library_of(value) is None:
        return value
    return np.asarray(value) if is_on_host(value) else read(backend_of(value), value)


def _upload_symbolic(backend: Backend, value: Symbolic) -> Array:
    if value.array is not None or value.items is None:
        return value.array
    xp, dtype = backend.xp, backend.dtype(value.type)
    scalars = [
        symbols.to_array(item, dtype, backend.device)
        if (symbols := symbols_of(item))
        else to_device(backend, np.array(item, NUMPY_DTYPES[value.type]), value.type, shape=True)
        for item in value.items.flat
    ]
    return xp.reshape(xp.stack(scalars), value.shape) if value.ndim else scalars[0]


def _strings(value: HostArray | np.generic) -> HostArray:
    texts = np.array(value, dtype=object)
    for index, item in enumerate(texts.flat):
        if not isinstance(item, str | bytes):
            raise InvalidArgumentError(
                f"an array of objects must hold strings, but item {index} is {item!r:.80}. "
                "Convert it with `astype`."
            )
        if isinstance(item, bytes):
            try:
                texts.flat[index] = item.decode()
            except UnicodeError as error:
                raise InvalidArgumentError(
                    f"its bytes are not UTF-8 text: {error}. Give `str` items."
                ) from error
    return texts


def _narrow(backend: Backend, array: HostArray, element: DataType, shape: bool) -> HostArray:
    small = backend.narrowed[element]
    with np.errstate(all="ignore"):
        narrow = array.astype(NUMPY_DTYPES[small])
    lost = narrow != array if element.is_integer() else np.isinf(narrow) & ~np.isinf(array)
    if shape and element == DataType.INT64:
        narrow = np.clip(array, small.min, small.max).astype(narrow.dtype)
        lost &= (array > -_SENTINEL) & (array < _SENTINEL)
    if lost.any():
        raise _does_not_fit(backend, element, f" {array[lost].flat[0]}")
    return narrow


def _does_not_fit(backend: Backend, element: DataType, value: str) -> NarrowingError:
    return NarrowingError(
        f"the {element.name.lower()} value{value} does not fit in "
        f"{backend.narrowed[element].name.lower()}, which {backend.name} uses in its place. "
        f"{backend.narrowing_advice}"
    )
