"""An operator at one opset: its signature, joined to the parameters of its kernel."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType
from onnx_ir.passes.common import InlinePass

from onnx_aa.core.errors import InvalidArgumentError, NoKernelError
from onnx_aa.core.value_types import Type, to_ir_type
from onnx_aa.dispatch.parameters import Parameter, Parameters, Role, parameters_of
from onnx_aa.dispatch.signature import Attribute, Formal, Signature, coerce, to_data_type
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


def expand_function_body(
    operator: Operator,
    input_types: Sequence[Type | None],
    attributes: Mapping[str, Any],
    num_outputs: int,
    shapes: Sequence[Sequence[int] | None] = (),
) -> ir.Graph:
    """A graph with one input for each of `input_types`, and its own opset imports.

    Some schemas give a body only if they know the inputs' `shapes`.
    """
    schema: Any = operator.schema
    inputs = [ir.Value(name=f"input_{i}", type=to_ir_type(t)) for i, t in enumerate(input_types)]
    for value, shape in zip(inputs, shapes, strict=False):
        value.shape = None if shape is None else ir.Shape(shape)
    given = [None if t is None else value for t, value in zip(input_types, inputs, strict=True)]
    values = {
        name: ir.tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in operator.check_attributes(attributes).items()
    }
    node = ir.node(operator.op_type, given, values, domain=operator.domain, num_outputs=num_outputs)
    graph = ir.Graph(inputs, node.outputs, nodes=[node], name=operator.op_type)

    if schema.has_function:
        body = schema.function_body
    else:
        types = [ir.serde.serialize_value(value).type for value in inputs]
        body = onnx.FunctionProto.FromString(
            schema.get_context_dependent_function(
                ir.to_proto(node).SerializeToString(), [t.SerializeToString() for t in types]
            )
        )
    if not body.node:
        raise NoKernelError(
            "it has no kernel, and its schema gives no function body for these inputs. Supply a "
            "kernel with `aa.register_kernel`.",
            operator.op_type,
            operator.domain,
        )
    # The inliner wants the call in a domain of its own.
    body.name, body.domain = operator.op_type, "expansion"
    node.domain = body.domain
    function = ir.serde.deserialize_function(body)
    graph.opset_imports.update({operator.domain: operator.opset, **function.opset_imports})
    InlinePass()(ir.Model(graph, ir_version=onnx.IR_VERSION, functions=[function]))
    return graph
