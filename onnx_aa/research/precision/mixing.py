"""Writes a model in which some nodes work in a half type. Its inputs and outputs stay float32."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import HostArray, Value, tensor_to_numpy
from onnx_aa.load import nodes
from onnx_aa.load.copying import copy_model
from onnx_aa.passes.float_ranges import Fit, FloatRanges, convert_floats
from onnx_aa.passes.float_uses import READ_BITS
from onnx_aa.passes.retype import Retyper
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
        self.out_of_range = {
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
        """The model in which all nodes that can work in the half type do, except these."""
        model, made_half = copy_model(self._model), set[ir.Value | None]()
        retyper = Retyper(model.graph)
        pairs = zip(nodes.all_nodes(self._model.graph), nodes.all_nodes(model.graph), strict=True)
        for source, node in list(pairs):
            inputs, outputs = (source not in keep and self.narrowings.get(source)) or ((), ())
            for index in inputs:
                self._convert_weight(retyper, source.inputs[index], node.inputs[index])
            if node.op_type not in _INDIFFERENT:
                halves = (index for index, value in enumerate(node.inputs) if value in made_half)
                types = dict.fromkeys(halves, DataType.FLOAT) | dict.fromkeys(inputs, self.target)
                retyper.read_as(node, types)
            for index in outputs:
                node.outputs[index].dtype = self.target
                made_half.add(node.outputs[index])
        for value in dict.fromkeys(model.graph.outputs):
            if value in made_half:
                retyper.expose_as(value, DataType.FLOAT)
        _remove_unread(model.graph, [value for value, _ in retyper.converted])
        proto = whole_proto(model)
        del proto.graph.value_info[:]
        proto.ir_version = max(proto.ir_version, 4)  # Before it, a weight had to be an input.
        return proto

    def _convert_weight(self, retyper: Retyper, source: Any, value: Any) -> None:
        """If `source` is a constant, give `value`, its copy, an initializer in the half type."""
        key = (value, self.target)
        if key not in retyper.converted and (weight := self.weight(source)) is not None:
            name = retyper.name_for(value, self.target)
            retyper.converted[key] = ir.val(name, const_value=ir.Tensor(weight, self.target))
            retyper.root.register_initializer(retyper.converted[key])


def _remove_unread(graph: ir.Graph, values: Sequence[ir.Value]) -> None:
    """Remove the constants among these values that are now read only in the half type."""
    unread = [value for value in values if not value.uses() and not value.is_graph_output()]
    graph.remove(filter(None, (value.producer() for value in unread)))
    for value in filter(ir.Value.is_initializer, unread):
        del graph.initializers[str(value.name)]
        if value.is_graph_input():
            graph.inputs.remove(value)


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
