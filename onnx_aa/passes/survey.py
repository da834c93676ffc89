"""Binds each node that some values need, which tells every value's type, and holds constants."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from threading import RLock
from typing import Any

import onnx_ir as ir

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error, InvalidModelError, located
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import (
    UNKNOWN,
    Array,
    HostArray,
    Type,
    declared_type,
    element_type,
    read_only,
    tensor_to_numpy,
)
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.binder import Bindings, Bound, Call
from onnx_aa.dispatch.fallback import explain
from onnx_aa.dispatch.operator import Operator, expand_function_body
from onnx_aa.dispatch.parameters import Role
from onnx_aa.dispatch.signature import from_ir_attribute
from onnx_aa.load import nodes


class Constants:
    """A model's constants as arrays, each read once and uploaded once for each backend."""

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
                with located(f'weight "{tensor.name}"'):
                    array = transfer.to_device(
                        backend, _read(tensor), tensor.dtype, constant=True, shape=shape
                    )
                self._arrays[key] = tensor, array
            return self._arrays[key][1]


def _read(tensor: ir.TensorProtocol) -> HostArray:
    try:
        return read_only(transfer.admit(host(), tensor_to_numpy(tensor), tensor.dtype))
    except (OSError, ValueError) as error:
        raise InvalidModelError(f'the weight "{tensor.name}" cannot be read: {error}') from error


@dataclass(frozen=True)
class Part:
    """The nodes between some values of a graph, all bound."""

    inputs: Sequence[ir.Value]
    nodes: Sequence[ir.Node]
    outputs: Sequence[ir.Value]
    opsets: Mapping[str, int]


@dataclass(frozen=True)
class Survey:
    """What is known about a graph and its subgraphs before any value is."""

    backend: Backend
    opsets: Mapping[str, int]
    limits: Limits
    kernels: registry.Kernels = field(default_factory=dict)
    constants: Constants = field(default_factory=Constants)
    problems: list[Error] | None = None
    """If given, errors are collected here, and their nodes are left out."""
    types: dict[ir.Value, Type] = field(default_factory=dict)
    """The type of each value that is fed or computed. The others are constants."""
    calls: dict[ir.Node, Call] = field(default_factory=dict)
    bound: dict[ir.Node, Bound] = field(default_factory=dict)
    """The same nodes, but for those whose input types only running will tell."""
    bindings: Bindings = field(default_factory=Bindings)

    def bind(
        self, graph: ir.Graph, inputs: Mapping[ir.Value, Type], outputs: Sequence[ir.Value]
    ) -> Part:
        self.types.update(inputs)
        needed = self.needed_nodes(graph, outputs)
        for node in needed:
            try:
                types = self._bind_node(node)
            except Error as error:
                if self.problems is None:
                    raise
                self.problems.append(error)
                types = [UNKNOWN] * len(node.outputs)
            for value, type_ in zip(node.outputs, types, strict=False):
                if value not in inputs:
                    self.types[value] = type_
        with located("an output of the graph"):
            for value in outputs:
                self.type_of(value)
        return Part(list(inputs), [n for n in needed if n in self.calls], outputs, self.opsets)

    def operator_of(self, node: ir.Node) -> Operator | None:
        if node in self.calls:
            return self.calls[node].operator
        try:
            return nodes.operator_of(node, self.opsets, self.kernels)
        except Error:
            return None  # It is reported when the node is bound.

    def constant(self, value: ir.Value) -> ir.TensorProtocol | None:
        return None if value in self.types else value.const_value

    def type_of(self, value: ir.Value) -> Type:
        if value in self.types:
            return self.types[value]
        if value.const_value is None:
            raise InvalidModelError(
                f'it reads "{value.name}", which is not fed, is no weight, and is the output of '
                "no earlier node. Feed it, or give it in `weights=`."
            )
        return value.const_value.dtype

    def needed_nodes(self, graph: ir.Graph, outputs: Sequence[ir.Value]) -> list[ir.Node]:
        live = set(outputs)
        needed = []
        for node in reversed(graph):
            if any(
                v in live and v not in self.types and v.const_value is None for v in node.outputs
            ):
                needed.append(node)
                live.update(nodes.reads(node))
        return needed[::-1]

    def _bind_node(self, node: ir.Node) -> list[Type]:
        operator = nodes.operator_of(node, self.opsets, self.kernels)
        try:
            call = self._call(node, operator)
            is_late = not call.bodies and any(
                type_ is not None and element_type(type_) == UNKNOWN for type_ in call.input_types
            )
            bound = None if is_late else self.bindings.bind(call, self.backend, self.limits)
        except Exception as error:
            where = nodes.describe(node, self.opsets)
            raise explain(error, where, self.backend, None, ()) from error.__cause__
        self.calls[node], count = call, call.num_outputs or 0
        if bound is None:
            return [UNKNOWN] * count
        self.bound[node] = bound
        return list(map(bound.output_type, range(count)))

    def _call(self, node: ir.Node, operator: Operator) -> Call:
        types = [None if value is None else self.type_of(value) for value in node.inputs]
        while types and types[-1] is None:
            types.pop()
        constants = {
            index: self.constants.on_host(tensor)
            for index, value in enumerate(node.inputs)
            if value is not None
            and (tensor := self.constant(value)) is not None
            and operator.role(index) is Role.HOST
            and not operator.signature.input(index).variadic
        }
        bodies = {name: Subgraph(self, graph) for name, graph in nodes.subgraphs(node).items()}
        attributes: dict[str, Any] = {
            name: from_ir_attribute(attribute)
            for name, attribute in node.attributes.items()
            if name not in bodies and attribute.value is not None
        }
        is_variadic = operator.signature.outputs[-1].variadic
        count = len(node.outputs) if is_variadic else nodes.wanted_outputs(node)
        if operator.from_function_body:
            graph = expand_function_body(operator, types, attributes, count)
            bodies = {"body": Subgraph(replace(self, opsets=graph.opset_imports), graph)}
        omitted = frozenset(index for index, value in enumerate(node.outputs) if not value.name)
        return Call(operator, types, attributes, count, constants, bodies, omitted)


class Subgraph:
    """A graph attribute, which its node's type rule binds. Its captures follow its inputs."""

    def __init__(self, survey: Survey, graph: ir.Graph) -> None:
        self._survey = survey
        self.graph = graph
        self.captures = [v for v in nodes.captures(graph) if survey.constant(v) is None]
        fed = (value for value in graph.inputs if not value.is_initializer())
        self.declared_inputs = {str(value.name): declared_type(value) for value in fed}
        self.input_shapes = list(map(_declared_shape, graph.inputs))
        self.output_shapes = list(map(_declared_shape, graph.outputs))
        self.part: Part | None = None
        """None if its kernel, a user's, has no type rule."""

    def infer(self, input_types: Sequence[Type]) -> Sequence[Type]:
        graph, survey = self.graph, self._survey
        inputs = list(graph.inputs)
        if len(inputs) != len(input_types):  # Old models list their weights as inputs.
            inputs = [value for value in inputs if not value.is_initializer()]
        if len(inputs) != len(input_types):
            raise InvalidModelError(
                f'its subgraph "{graph.name}" has {len(inputs)} inputs, but is given '
                f"{len(input_types)}. Make the two agree."
            )
        types = {value: type_ or UNKNOWN for value, type_ in zip(inputs, input_types, strict=True)}
        types.update({value: survey.type_of(value) for value in self.captures})
        self.part = survey.bind(graph, types, list(graph.outputs))
        return list(map(survey.type_of, graph.outputs))


def _declared_shape(value: ir.Value) -> tuple[int | None, ...] | None:
    dims = value.shape
    return None if dims is None else tuple(d if isinstance(d, int) else None for d in dims)


def survey_types(model: ir.Model, kernels: registry.Kernels, limits: Limits) -> Survey:
    """Bind every node, to learn each value's type. Errors wait until a run needs their node."""
    graph = model.graph
    survey = Survey(host(), model.opset_imports, limits, kernels, problems=[])
    inputs = {value: declared_type(value) for value in graph.inputs if not value.is_initializer()}
    survey.bind(graph, inputs, [value for node in graph for value in node.outputs if value.name])
    return survey
