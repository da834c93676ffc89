"""Attribute values in the one form that kernels see, whether from a model or from Python."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import AttributeType, DataType

from onnx_aa.core import transfer
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import library_of
from onnx_aa.core.value_types import (
    HostArray,
    MapOf,
    SequenceOf,
    Type,
    from_ir_type,
    parse_type,
    read_only,
    tensor_to_numpy,
)

_FEW = 64


def from_ir_attribute(attribute: ir.Attr) -> Any:
    """A model's attribute as a number, string, tuple, NumPy array, type or graph."""
    value = attribute.value
    match attribute.type:
        case AttributeType.TENSOR:
            return tensor_to_numpy(value)
        case AttributeType.TYPE_PROTO:
            return from_ir_type(value.type)
        case AttributeType.STRING:
            return _text(value)
        case AttributeType.STRINGS:
            return tuple(map(_text, value))
        case AttributeType.INTS | AttributeType.FLOATS:
            return tuple(value)
    return value


def coerce(name: str, value: Any, type_: AttributeType | None) -> Any:
    """Check an attribute's value against the type that its schema declares."""
    if type_ is None or type_ not in _COERCIONS:
        return tuple(value) if isinstance(value, list) else value
    try:
        return _COERCIONS[type_](value)
    except (TypeError, ValueError, KeyError) as error:
        raise InvalidArgumentError(
            f'attribute "{name}" must be of type {type_.name.lower()}, but is {value!r:.80}. '
            "Give a value of that type."
        ) from error


def freeze(value: Any) -> object:
    """A cache key for an attribute. It tells 1, 1.0 and True apart, and 0.0 from -0.0."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, list | tuple):
        return tuple, *map(freeze, value)
    if isinstance(value, Mapping):
        return dict, *((freeze(key), freeze(item)) for key, item in value.items())
    if library_of(value) is not None:
        array = transfer.to_numpy(value)
        content = tuple(array.flat) if array.dtype == object else array.tobytes()
        return array.dtype, array.shape, content
    if hasattr(value, "SerializeToString"):
        return kind, value.SerializeToString()
    if not isinstance(value, Hashable):
        raise InvalidArgumentError(
            f"a {kind.__name__} cannot be an attribute. Give a number, string, list or array."
        )
    return kind, value


def is_long(value: object) -> bool:
    """Whether an attribute is not worth freezing. Tree ensembles have millions of values."""
    if isinstance(value, np.ndarray):
        return value.size > _FEW
    return isinstance(value, tuple) and len(value) > _FEW


def to_data_type(value: Any) -> DataType:
    """An element type from its number, its ONNX name or a NumPy dtype."""
    try:
        if isinstance(value, str) and value.upper() in DataType.__members__:
            return DataType[value.upper()]
        if isinstance(value, int | np.integer):
            return DataType(int(value))
        return DataType.from_numpy(np.dtype(value))
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"{value!r} names no element type. Give one of `onnx.TensorProto`'s, such as FLOAT."
        ) from error


def _text(value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError
    return value.decode() if isinstance(value, bytes) else str(value)


def _int(value: Any) -> int:
    return int(value) if isinstance(value, np.bool_) else int(operator.index(value))


def _float(value: Any) -> float:
    if not isinstance(value, Real):
        raise TypeError
    return float(value)


def _scalar(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: convert(transfer.to_numpy(value).item() if library_of(value) else value)


def _many(convert: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def convert_all(values: Any) -> tuple[Any, ...]:
        if isinstance(values, str | bytes):
            raise TypeError
        items = transfer.to_numpy(values).tolist() if library_of(values) else values
        return tuple(map(convert, items))

    return convert_all


def _tensor(value: Any) -> HostArray:
    if isinstance(value, onnx.TensorProto | ir.TensorProtocol):
        return tensor_to_numpy(ir.tensor(value))
    array = transfer.to_numpy(value) if library_of(value) else transfer.from_python(value)
    return read_only(array.astype(object if array.dtype.kind in "UT" else array.dtype))


def _type(value: Any) -> Type:
    if isinstance(value, onnx.TypeProto):
        return from_ir_type(ir.serde.deserialize_type_proto_for_type(value))
    return value if isinstance(value, DataType | SequenceOf | MapOf) else parse_type(value)


_COERCIONS: dict[AttributeType, Callable[[Any], Any]] = {
    AttributeType.INT: _scalar(_int),
    AttributeType.FLOAT: _scalar(_float),
    AttributeType.STRING: _text,
    AttributeType.INTS: _many(_int),
    AttributeType.FLOATS: _many(_float),
    AttributeType.STRINGS: _many(_text),
    AttributeType.TENSOR: _tensor,
    AttributeType.TYPE_PROTO: _type,
}
