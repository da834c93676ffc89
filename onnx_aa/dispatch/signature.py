"""What an operator takes and gives, and its attributes in the one form that kernels see."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import AttributeType, DataType

from onnx_aa.core import transfer
from onnx_aa.core.errors import InvalidArgumentError, InvalidOutputCountError
from onnx_aa.core.libraries import library_of
from onnx_aa.core.value_types import (
    UNKNOWN,
    HostArray,
    MapOf,
    SequenceOf,
    Type,
    element_type,
    from_ir_type,
    parse_type,
    read_only,
    tensor_to_numpy,
    type_name,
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


_Option = onnx.defs.OpSchema.FormalParameterOption


@dataclass(frozen=True)
class Formal:
    """One input or output."""

    name: str
    variable: str = ""
    """Those with the same variable must have the same type. Empty where no other has to."""
    allowed: frozenset[Type] | None = None
    optional: bool = False
    variadic: bool = False
    min_count: int = 1


@dataclass(frozen=True)
class Attribute:
    type: AttributeType | None = None
    required: bool = False
    default: Any = None


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    attributes: Mapping[str, Attribute] = field(default_factory=dict)

    @classmethod
    def from_schema(cls, schema: onnx.defs.OpSchema) -> Signature:
        def formal(parameter: Any) -> Formal:
            is_variadic = parameter.option == _Option.Variadic
            return Formal(
                name=parameter.name,
                variable=parameter.type_str if parameter.is_homogeneous else "",
                allowed=frozenset(map(parse_type, texts(parameter.type_str))),
                optional=parameter.option == _Option.Optional,
                variadic=is_variadic,
                min_count=parameter.min_arity if is_variadic else 1,
            )

        def texts(variable: str) -> Sequence[str]:
            """onnx may know a type that onnx_ir does not yet, and that no tensor then has."""
            return [
                text
                for text in constraints.get(variable, [variable])
                if re.findall(r"\w+", text)[-1].upper() in DataType.__members__
            ]

        def attribute(declared: Any) -> Attribute:
            proto = declared.default_value
            has_default = proto.type != onnx.AttributeProto.UNDEFINED
            value = (
                from_ir_attribute(ir.serde.deserialize_attribute(proto)) if has_default else None
            )
            return Attribute(AttributeType(int(declared.type)), declared.required, value)

        constraints = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
        return cls(
            tuple(map(formal, schema.inputs)),
            tuple(map(formal, schema.outputs)),
            {name: attribute(declared) for name, declared in schema.attributes.items()},
        )

    @classmethod
    def parse(cls, text: str, constraints: Mapping[str, Collection[DataType]]) -> Signature:
        """Read a declaration such as `X: T, bias?: T, rest...: T -> Y: T, mask?: int32`."""

        def formal(part: str) -> Formal:
            match = re.fullmatch(r"\s*(\w+)(\?|\.\.\.)?\s*:\s*(\w+)\s*", part)
            if match is None:
                raise InvalidArgumentError(
                    f"cannot read {part.strip()!r} in the signature {text!r}. "
                    'Write it like "X: T, bias?: T -> Y: T".'
                )
            name, mark, variable = match.groups()
            fixed = DataType.__members__.get(variable.upper())
            types = constraints.get(variable, None if fixed is None else [fixed])
            allowed: frozenset[Type] | None = None if types is None else frozenset(types)
            variable = "" if variable == "any" else variable  # Each has a type of its own.
            return Formal(name, variable, allowed, mark == "?", mark == "...")

        inputs, _, outputs = text.partition("->")
        return cls(
            tuple(formal(part) for part in inputs.split(",") if part.strip()),
            tuple(map(formal, outputs.split(","))),
        )

    def input(self, index: int) -> Formal:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def output(self, index: int) -> Formal:
        return self.outputs[min(index, len(self.outputs) - 1)]

    @property
    def default_output_count(self) -> int:
        """The required outputs; all where none is required; 0 where the arguments decide."""
        if self.outputs[-1].variadic:
            return 0
        return _fewest(self.outputs) or len(self.outputs)

    def check_output_count(self, count: int) -> None:
        fewest = max(_fewest(self.outputs), 1)
        most = None if self.outputs[-1].variadic else len(self.outputs)
        if count < fewest or (most is not None and count > most):
            span = f"{fewest} or more" if most is None else f"{fewest} to {most}"
            span = str(most) if most == fewest else span
            names = ", ".join(formal.name for formal in self.outputs)
            raise InvalidOutputCountError(
                f"the number of outputs asked for is {count}, but it has {span} ({names}). "
                f"Ask for {span}."
            )

    def check_input_count(self, given: Sequence[bool]) -> None:
        """Check which inputs are present."""
        names = ", ".join(formal.name for formal in self.inputs) or "none"
        if len(given) > len(self.inputs) and not (self.inputs and self.inputs[-1].variadic):
            raise InvalidArgumentError(
                f"it got {len(given)} inputs, but takes at most {len(self.inputs)} ({names}) at "
                "this opset. Remove the extra ones, or give attributes by name."
            )
        for index, formal in enumerate(self.inputs):
            count = sum(given[index:] if formal.variadic else given[index : index + 1])
            if count < formal.min_count and not formal.optional:
                raise InvalidArgumentError(
                    f'the required input "{formal.name}" is missing. Its inputs are: {names}.'
                )

    def bind_types(self, input_types: Sequence[Type | None]) -> dict[str, Type]:
        """Check the inputs' types, and return the type that each variable stands for."""
        bound: dict[str, tuple[str, Type]] = {}
        for index, type_ in enumerate(input_types):
            if type_ is None or element_type(type_) == UNKNOWN:
                continue
            formal = self.input(index)
            if formal.allowed is not None and type_ not in formal.allowed:
                allowed = ", ".join(sorted(map(type_name, formal.allowed)))
                raise InvalidArgumentError(
                    f'input "{formal.name}" is a {type_name(type_)}, which this version of the '
                    f"operator does not take. Cast it to one of: {allowed}."
                )
            if formal.variable:
                first, expected = bound.setdefault(formal.variable, (formal.name, type_))
                if type_ != expected:
                    raise InvalidArgumentError(
                        f'inputs "{first}" and "{formal.name}" must have the same type, but are '
                        f"{type_name(expected)} and {type_name(type_)}. Cast one of them."
                    )
        return {variable: type_ for variable, (_, type_) in bound.items()}


def _fewest(formals: Sequence[Formal]) -> int:
    counts = (i + formal.min_count for i, formal in enumerate(formals) if not formal.optional)
    return max(counts, default=0)
