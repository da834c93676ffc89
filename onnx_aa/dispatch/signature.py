"""What an operator takes and gives: from its ONNX schema, or as its kernel declares."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir import AttributeType, DataType

from onnx_aa.core.errors import InvalidArgumentError, InvalidOutputCountError
from onnx_aa.core.value_types import UNKNOWN, Type, element_type, parse_type, type_name
from onnx_aa.dispatch.attributes import from_ir_attribute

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
            return constraints.get(variable, [variable])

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
