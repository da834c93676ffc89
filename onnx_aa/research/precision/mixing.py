"""Writes a model in which some nodes work in a half type. Its inputs and outputs stay float32."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import NUMPY_DTYPES, HostArray, Value, tensor_to_numpy
from onnx_aa.load import nodes, structure
from onnx_aa.passes.floats.formats import Fit, convert_floats
from onnx_aa.passes.floats.ranges import FloatRanges
from onnx_aa.passes.floats.uses import READ_BITS
from onnx_aa.passes.sizes import FloatSizes
from onnx_aa.passes.survey import survey_types
from onnx_aa.research.comparison.excerpt import whole_proto
from onnx_aa.research.comparison.judge import error_between
from onnx_aa.research.watch import Watcher
from onnx_aa.runtime.plan import Step
from onnx_aa.runtime.program import Program

_INDIFFERENT = ("Shape", "Size", "Cast")
"""They compute nothing in their input's type, and read it in whichever it was made."""


class Narrowing(NamedTuple):
    """The positions of a node's inputs and outputs that take the half type together."""

    inputs: Collection[int]
    outputs: Collection[int]


class Mixer:
    def __init__(self, program: Program, target: DataType) -> None:
        self._model, self.target = program.model, target
        graph, opsets = self._model.graph, self._model.opset_imports
        for node in graph.all_nodes():
            if nodes.opset_of(node, opsets) != opsets.get(node.domain):
                raise InvalidArgumentError(
                    f"{nodes.describe(node, opsets)} is in a function with another opset than the "
                    "model's, which one graph cannot hold. Convert the model to a single opset."
                )
        self._sizes = FloatSizes(graph, survey_types(self._model, program.kernels, program.limits))
        self._fits = FloatRanges(graph, self._sizes, target).fits
        self.narrowings = {node: found for node in graph if (found := self._narrowing(node))}
        """The nodes that can work in the half type."""
        self.misfits = {
            node
            for node, narrowing in self.narrowings.items()
            for index in narrowing.inputs
            if (value := node.inputs[index]) and self._fits.get(value) is Fit.NONE
        }
        """Those of them that read a constant which it cannot hold."""

    def _narrowing(self, node: ir.Node) -> Narrowing | None:
        if node.op_type in (*_INDIFFERENT, *READ_BITS) or nodes.subgraphs(node):
            return None
        if node in self._sizes.nodes:  # Other feeds may have sizes that a half cannot count.
            return None
        opset = self._model.opset_imports.get(node.domain, 1)
        if node.domain or not onnx.defs.has(node.op_type, opset):
            return None
        schema = onnx.defs.get_schema(node.op_type, opset)
        inputs, outputs = (
            {
                index: formal.type_str
                for index, value in enumerate(values)
                if value is not None and value.name and self._sizes.type_of(value) == DataType.FLOAT
                if f"tensor({self.target.name.lower()})"
                in (formal := formals[min(index, len(formals) - 1)]).types
            }
            for values, formals in [(node.inputs, schema.inputs), (node.outputs, schema.outputs)]
        )
        # A type that no output shares saves nothing, or is tied to a sequence or an attribute.
        shared = set(inputs.values()) & set(outputs.values())
        read, made = ([i for i, t in side.items() if t in shared] for side in (inputs, outputs))
        return Narrowing(read, made) if made else None

    def weight(self, value: ir.Value) -> HostArray | None:
        """A constant in the half type. None if the value is computed, or may be fed."""
        if value.const_value is None or (value.is_graph_input() and self._model.ir_version > 3):
            return None
        fit = self._fits.get(value, Fit.ROUNDED)
        return convert_floats(tensor_to_numpy(value.const_value), self.target, fit)

    def mixed(self, keep: Collection[ir.Node]) -> onnx.ModelProto:
        writer = _Writer(self, self._model)
        for node in self._model.graph:
            writer.add(node, None if node in keep else self.narrowings.get(node))
        return writer.finish()


class _Writer:
    def __init__(self, mixer: Mixer, model: ir.Model) -> None:
        self._mixer, self._graph, self._proto = mixer, model.graph, whole_proto(model)
        self._nodes: list[onnx.NodeProto] = []
        self._halves: dict[ir.Value, str] = {}
        self._only_half: set[ir.Value] = set()
        self._read: set[str | None] = set()
        """The values that are read in their own type."""
        self._taken = {node.name for node in model.graph.all_nodes()}
        for graph, _ in structure.graphs(model.graph):
            made = (value for node in graph for value in node.outputs)
            self._taken.update(v.name for v in (*graph.inputs, *graph.initializers.values(), *made))

    def add(self, node: ir.Node, narrowing: Narrowing | None) -> None:
        proto = ir.serde.serialize_node(node)
        inputs, outputs = narrowing or ((), ())
        for index, value in enumerate(node.inputs):
            is_indifferent = node.op_type in _INDIFFERENT and value in self._only_half
            if value is not None:
                is_half = index in inputs or is_indifferent
                proto.input[index] = self._half(value) if is_half else self._own(value)
        for body in nodes.subgraphs(node).values():
            for value in nodes.captures(body):
                self._own(value)
        for index in outputs:
            value = node.outputs[index]
            proto.output[index] = self._halves[value] = self._name(value, self._mixer.target)
            self._only_half.add(value)
        self._nodes.append(proto)

    def finish(self) -> onnx.ModelProto:
        proto, graph = self._proto, self._proto.graph
        for value in self._graph.outputs:
            self._own(value)
        unread = {v.name for v in self._halves if v.const_value is not None} - self._read
        for declared in (graph.initializer, graph.input):
            for index in reversed(range(len(declared))):
                if declared[index].name in unread:
                    del declared[index]
        del graph.node[:], graph.value_info[:]
        graph.node.extend(node for node in self._nodes if unread.isdisjoint(node.output))
        proto.ir_version = max(proto.ir_version, 4)  # Before it, a weight had to be an input.
        return proto

    def _half(self, value: ir.Value) -> str:
        if value not in self._halves:
            name = self._halves[value] = self._name(value, self._mixer.target)
            if (weight := self._mixer.weight(value)) is not None:
                self._proto.graph.initializer.append(numpy_helper.from_array(weight, name))
            else:
                self._cast(self._own(value), name, name, self._mixer.target)
        return self._halves[value]

    def _own(self, value: ir.Value) -> str:
        if value in self._only_half and value.name not in self._read:
            name = self._name(value, DataType.FLOAT)
            self._cast(self._halves[value], str(value.name), name, DataType.FLOAT)
        self._read.add(value.name)
        return str(value.name)

    def _cast(self, source: str, result: str, name: str, to: DataType) -> None:
        self._nodes.append(helper.make_node("Cast", [source], [result], name, to=int(to)))

    def _name(self, value: ir.Value, type_: DataType) -> str:
        name = f"{value.name}_{NUMPY_DTYPES[type_].name}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name


class Rounded(Watcher):
    """Each node that is not kept rounds its inputs and its outputs."""

    def __init__(
        self,
        session: Session,
        mixer: Mixer,
        weights: dict[ir.Value, Value],
        keep: Collection[ir.Node] = (),
    ) -> None:
        super().__init__(session, host())
        self._mixer, self._weights, self._keep = mixer, weights, keep
        self._rounded: set[ir.Value] = set()

    def compute(self, step: Step, *inputs: Value) -> Sequence[Value]:
        node = step.node
        if node is None or node in self._keep or node not in self._mixer.narrowings:
            return step.run(*inputs)
        read, made = self._mixer.narrowings[node]
        given = (self._input(node.inputs[i], x) if i in read else x for i, x in enumerate(inputs))
        self._rounded.update(node.outputs[index] for index in made)
        return [self._round(y) if i in made else y for i, y in enumerate(step.run(*given))]

    def _input(self, value: ir.Value | None, x: Value) -> Value:
        if value is None or value in self._rounded:
            return x
        if value not in self._weights and (weight := self._mixer.weight(value)) is not None:
            self._weights[value] = weight.astype(np.float32)
        return self._weights[value] if value in self._weights else self._round(x)

    def _round(self, x: Value) -> Value:
        return convert_floats(x, self._mixer.target).astype(np.float32)


class OwnErrors(Rounded):
    """Each node tries the half type on exact inputs, and then hands on its exact results."""

    def __init__(self, session: Session, mixer: Mixer, weights: dict[ir.Value, Value]) -> None:
        super().__init__(session, mixer, weights)
        self.errors: dict[ir.Node, float] = {}

    def compute(self, step: Step, *inputs: Value) -> Sequence[Value]:
        exact = step.run(*inputs)
        if step.node is not None and step.node in self._mixer.narrowings:
            self.errors[step.node] = error_between(super().compute(step, *inputs), exact)
            self._rounded.clear()
        return exact
