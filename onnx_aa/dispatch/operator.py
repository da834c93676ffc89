"""An operator at one opset: its signature, joined to the parameters of its kernel."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import onnx
from onnx_ir import DataType

from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.dispatch.attributes import coerce, to_data_type
from onnx_aa.dispatch.parameters import Parameter, Parameters, Role, parameters_of
from onnx_aa.dispatch.signature import Attribute, Formal, Signature
from onnx_aa.kernels._kernel import KERNELS, Kernel

_MEMORY_HINT = "consumed_inputs"
"""An attribute of many opset 1 operators that never had an effect on results."""


@dataclass(frozen=True, eq=False)
class Operator:
    op_type: str
    domain: str
    opset: int
    schema: onnx.defs.OpSchema | None
    kernel: Kernel
    from_function_body: bool = False
    """It has no kernel of its own: `kernel` runs the schema's function body."""

    def __str__(self) -> str:
        return f"{qualified_name(self.domain, self.op_type)} (opset {self.opset})"

    @property
    def is_built_in(self) -> bool:
        return self.kernel in KERNELS.get((self.domain, self.op_type), {}).values()

    @property
    def formula(self) -> str:
        """What it computes, in its kernel's words."""
        if self.from_function_body:
            return "It runs as the function body of its schema."
        return inspect.getdoc(self.kernel.definition or self.kernel.function) or ""

    def default_of(self, attribute: str) -> Any:
        """The schema's default, or else the kernel's. None if there is neither."""
        default = self.signature.attributes[attribute].default
        if default is not None or (parameter := self.attribute_parameter(attribute)) is None:
            return default
        return None if parameter.required else parameter.default

    @cached_property
    def parameters(self) -> Parameters:
        return parameters_of(self.kernel.function)

    @cached_property
    def signature(self) -> Signature:
        if self.schema is not None:
            return Signature.from_schema(self.schema)
        declared = self.parameters.by_name.values()
        if self.kernel.signature is None:  # A user's kernel: any parameter may be either.
            inputs = (Formal(p.name, "", None, True, p.variadic) for p in declared)
            outputs = (Formal("outputs", variadic=True),)
            return Signature(tuple(inputs), outputs, {p.name: Attribute() for p in declared})
        signature = Signature.parse(self.kernel.signature, self.kernel.constraints)
        taken = {self._parameter_name(formal.name) for formal in signature.inputs}
        attributes = {p.name: Attribute(required=p.required) for p in declared}
        return replace(
            signature, attributes={n: a for n, a in attributes.items() if n not in taken}
        )

    @cached_property
    def input_parameters(self) -> tuple[Parameter | None, ...]:
        """The kernel's parameter for each formal input: by name, else by position."""
        by_name = self.parameters.by_name
        by_position = list(by_name.values())
        names = [self._parameter_name(formal.name) for formal in self.signature.inputs]
        taken = {*names, *map(self._parameter_name, self.signature.attributes)}

        def find(index: int, name: str) -> Parameter | None:
            if name in by_name:
                return by_name[name]
            for position, parameter in enumerate(by_position[: index + 1]):
                if (parameter.variadic or position == index) and parameter.name not in taken:
                    return parameter
            return None

        return tuple(find(index, name) for index, name in enumerate(names))

    def input_parameter(self, index: int) -> Parameter | None:
        if not self.input_parameters:
            return None
        return self.input_parameters[min(index, len(self.input_parameters) - 1)]

    def attribute_parameter(self, name: str) -> Parameter | None:
        return self.parameters.by_name.get(self._parameter_name(name))

    def role(self, index: int) -> Role:
        parameter = self.input_parameter(index)
        return Role.UNUSED if parameter is None else parameter.role

    @cached_property
    def reads_shape_only(self) -> bool:
        return {p.role for p in self.input_parameters if p} == {Role.SHAPE}

    @cached_property
    def has_bodies(self) -> bool:
        return any(parameter.wants_body for parameter in self.parameters.by_name.values())

    def check_attributes(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes in their declared types, with the schema's defaults."""
        declared = self.signature.attributes
        is_open = self.schema is None and self.parameters.takes_any_attribute
        values = {name: a.default for name, a in declared.items() if a.default is not None}
        for name, value in given.items():
            if name not in declared and not is_open:
                name = self._declared_name(name)
            parameter = self.attribute_parameter(name)
            if parameter is not None and parameter.kind is DataType:
                values[name] = to_data_type(value)
            else:
                values[name] = coerce(name, value, declared.get(name, Attribute()).type)
        for name, attribute in declared.items():
            if attribute.required and name not in values:
                raise InvalidArgumentError(f'the required attribute "{name}" is missing. Give it.')
        values.pop(_MEMORY_HINT, None)
        return values

    def _declared_name(self, name: str) -> str:
        declared = self.signature.attributes
        if self.schema is None and self._parameter_name(name) in declared:
            return self._parameter_name(name)
        inputs = [formal.name for formal in self.signature.inputs]
        raise InvalidArgumentError(
            f'it has no attribute "{name}" at this opset.{did_you_mean(name, [*declared, *inputs])}'
            f" Its attributes are: {', '.join(sorted(declared)) or 'none'}; its inputs are: "
            f"{', '.join(inputs) or 'none'}."
        )

    def _parameter_name(self, name: str) -> str:
        if name in self.parameters.by_name:
            return name
        return self.kernel.renamed.get(name.lower(), name.lower())


def qualified_name(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def did_you_mean(name: str, known: list[str]) -> str:
    """A sentence, with its leading space, that suggests the nearest name, if any is near."""
    by_lower = {candidate.lower(): candidate for candidate in known if candidate != name}
    near = get_close_matches(name.lower(), by_lower, n=1)
    return f' Did you mean "{by_lower[near[0]]}"?' if near else ""
