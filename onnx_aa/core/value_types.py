"""The ONNX type of a value, which the runtime tracks beside the value itself.

A tensor's type is its element type. An optional has the type of its content, and is None when
it is empty.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Annotated, Any, NoReturn, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.errors import SymbolicSizeError

Array: TypeAlias = Annotated[Any, "array"]
"""An array of the library that the call runs in."""
HostArray: TypeAlias = np.ndarray[Any, Any]
"""A NumPy array: the form of shapes, tables and strings, whichever library runs the call."""
DType: TypeAlias = Any
"""A dtype of the library that the call runs in."""
Value: TypeAlias = Any
"""An array, a list (a sequence), a dict (a map) or None (an empty optional)."""


@dataclass(frozen=True, eq=False)
class FloatOfSize:
    """A float that is computed from one symbolic size."""

    size: int
    compute: Callable[[HostArray], HostArray] = lambda sizes: sizes
    """Its value at each of some sizes."""

    def __repr__(self) -> str:
        return f"float({self.size})"


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A value on the host that depends on symbolic sizes, and so is no NumPy array."""

    type: DataType
    items: HostArray | None
    """Objects: numbers, symbols and `FloatOfSize`. None if only the device can compute them."""
    array: Array = None
    """The same value on the device, unless the items are all numbers and symbols."""
    source: str = ""
    """The operator that left it without items."""
    is_all_set: bool = False
    """Whether it is known all the same that no element is zero."""

    @classmethod
    def of(
        cls, sizes: Sequence[int], shape: Sequence[int], type_: DataType = DataType.INT64
    ) -> Symbolic:
        return cls(type_, np.fromiter(sizes, object).reshape(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((self.array if self.items is None else self.items).shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def refuse(self) -> NoReturn:
        what = f"a result of {self.source}" if self.items is None else self.items.tolist()
        raise SymbolicSizeError(
            f"it needs numbers, but gets {what}, which depends on a size that is symbolic in this "
            "trace. Trace with a fixed size on the axes that decide it."
        )

    def __array__(self, *args: object, **options: object) -> NoReturn:
        self.refuse()


HOST_ARRAYS = (np.ndarray, np.generic)
ON_HOST = (*HOST_ARRAYS, Symbolic, dict, type(None), int, tuple)
"""The classes of the values, short of sequences, that are on the host. The last two are sizes."""


@dataclass(frozen=True)
class SequenceOf:
    element: Type


@dataclass(frozen=True)
class MapOf:
    key: DataType
    value: Type


Type: TypeAlias = DataType | SequenceOf | MapOf

UNKNOWN = DataType.UNDEFINED
"""The type of a value that only running will tell, such as the result of a user's kernel."""

HALVES = frozenset({DataType.FLOAT16, DataType.BFLOAT16})
FLOATS = HALVES | {DataType.FLOAT, DataType.DOUBLE}
INTEGERS = frozenset(t for t in DataType if t.is_integer())
SMALL_FLOATS = frozenset(t for t in DataType if t.is_floating_point()) - FLOATS

WIDER: dict[DataType, DataType] = {
    **dict.fromkeys(SMALL_FLOATS, DataType.FLOAT),
    DataType.INT2: DataType.INT8,
    DataType.INT4: DataType.INT8,
    DataType.UINT2: DataType.UINT8,
    DataType.UINT4: DataType.UINT8,
    DataType.UINT16: DataType.INT32,
    DataType.UINT32: DataType.INT64,
}
"""For a type that a library may be unable to compute in, one that holds all its values."""

NUMPY_DTYPES: dict[DataType, np.dtype[Any]] = {t: t.numpy() for t in DataType if t != UNKNOWN}


def element_type(type_: Type) -> DataType:
    """The type of the tensors in a tensor, sequence or map."""
    if isinstance(type_, SequenceOf):
        return element_type(type_.element)
    return element_type(type_.value) if isinstance(type_, MapOf) else type_


def type_name(type_: Type) -> str:
    """Spell a type as ONNX's schemas do: `tensor(float)`, `seq(tensor(int64))`."""
    if isinstance(type_, SequenceOf):
        return f"seq({type_name(type_.element)})"
    if isinstance(type_, MapOf):
        return f"map({type_.key.name.lower()}, {element_type(type_).name.lower()})"
    return f"tensor({type_.name.lower()})"


def parse_type(text: str) -> Type:
    """Read a type as ONNX's schemas spell it."""
    match = re.fullmatch(r"(\w+)\((.*)\)", text.strip())
    if match is None:
        return DataType[text.strip().upper()]
    kind, inner = match.groups()
    if kind == "map":
        key, value = inner.split(",", 1)
        return MapOf(DataType[key.upper()], parse_type(value))
    return SequenceOf(parse_type(inner)) if kind == "seq" else parse_type(inner)


def from_ir_type(type_: ir.TypeProtocol | None) -> Type:
    """The type that a model declares for a value, or UNKNOWN."""
    if isinstance(type_, ir.SequenceType):
        return SequenceOf(from_ir_type(type_.elem_type))
    if isinstance(type_, ir.OptionalType):
        return from_ir_type(type_.elem_type)
    return type_.dtype if isinstance(type_, ir.TensorType) else UNKNOWN


def declared_type(value: ir.Value) -> Type:
    """onnx_ir has no map types, so the loader notes those in the value's `meta`."""
    return value.meta.get("type") or from_ir_type(value.type)


def to_ir_type(type_: Type | None) -> ir.TypeProtocol | None:
    """The reverse of `from_ir_type`. onnx_ir has no maps."""
    if isinstance(type_, SequenceOf):
        element = to_ir_type(type_.element)
        return None if element is None else ir.SequenceType(element)
    return ir.TensorType(type_) if isinstance(type_, DataType) and type_ != UNKNOWN else None


def tensor_to_numpy(tensor: ir.TensorProtocol) -> HostArray:
    """A model's tensor as a read-only array, with strings as `str`."""
    if tensor.dtype == DataType.STRING:
        is_stored = isinstance(tensor, ir.StringTensor)
        items = tensor.string_data() if is_stored else tensor.numpy().ravel()  # type: ignore[attr-defined]
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in items]
        return read_only(np.array(texts, dtype=object).reshape(tensor.shape.numpy()))
    return read_only(tensor.numpy())


def writable(array: HostArray) -> HostArray:
    """A view of numbers that is not marked read-only, whatever the array is."""
    bytes_ = array.view(f"V{array.itemsize}")  # The interface cannot spell bfloat16 or float8.
    interface = bytes_.__array_interface__ | {"data": (array.ctypes.data, False)}
    view = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return view.view(array.dtype)


def read_only(array: HostArray) -> HostArray:
    """A view that marks the array as shared between runs: it is copied before a user gets it."""
    view = array.view()
    view.flags.writeable = False
    return view
