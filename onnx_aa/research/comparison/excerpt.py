"""Some nodes of a model as a model of their own, which any engine can run."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from onnx_aa.api.stored import type_proto
from onnx_aa.core import transfer
from onnx_aa.core.value_types import UNKNOWN, Type, Value, element_type
from onnx_aa.load import nodes
from onnx_aa.research.report import Case

_SMALL = 64
"""The most elements of a constant that a generic model holds. Larger ones are fed to it."""
_FIRST_IR_VERSION = 4
"""Before it, every initializer had to be an input too."""


class Facts(Protocol):
    """What is known of a model's values. A `Lowering` knows it."""

    def type_of(self, value: ir.Value) -> Type: ...

    def constant(self, value: ir.Value) -> object | None: ...


@dataclass(frozen=True)
class Runnable:
    model: onnx.ModelProto
    inputs: Mapping[str, ir.Value]
    """For each of its inputs, the value of the original model."""

    def feeds(self, contents: Mapping[ir.Value, Value]) -> dict[str, Value]:
        return {name: contents[value] for name, value in self.inputs.items()}

    @cached_property
    def serialized(self) -> bytes:
        return bytes(self.model.SerializeToString())


def outer_values(part: Sequence[ir.Node], outputs: Sequence[ir.Value] = ()) -> list[ir.Value]:
    """Return what some nodes read, and those of `outputs`, that none of the nodes makes."""
    made = {value for node in part for value in node.outputs}
    read = [*(value for node in part for value in nodes.reads(node)), *outputs]
    return [value for value in read if value not in made]


@dataclass(frozen=True, eq=False)
class Excerpt:
    source: ir.Model
    facts: Facts
    nodes: Sequence[ir.Node]
    inputs: Mapping[ir.Value, Value]
    """All that the nodes read from outside, constants included, as one run had it."""
    outputs: Mapping[ir.Value, Value]
    """What they gave in that run. Without any, the last node's outputs are left untyped."""

    @cached_property
    def has_subgraphs(self) -> bool:
        return any(map(nodes.subgraphs, self.nodes))

    @cached_property
    def generic(self) -> Runnable:
        """Without names, shapes or weights, so that like nodes share one model."""
        values = [*self.inputs, *(value for node in self.nodes for value in node.outputs)]
        names = {value: f"v{index}" for index, value in enumerate(values) if value.name}
        held = [value for value in self._constants if _is_small(self.inputs[value])]
        # Subgraphs read outer values by name.
        return self._build({} if self.has_subgraphs else names, held, shapes=False)

    def concrete(self) -> Runnable:
        """Return it with the original's names, shapes and weights."""
        return self._build({}, self._constants, shapes=True)

    def case(self, outputs: Sequence[Value] | None = None) -> Case:
        """Return the concrete model, its feeds, and these outputs or else its own."""
        part = self.concrete()
        return part.model, part.feeds(self.inputs), outputs or list(self.outputs.values())

    @cached_property
    def _constants(self) -> list[ir.Value]:
        return [value for value in self.inputs if self.facts.constant(value) is not None]

    def _build(
        self, names: Mapping[ir.Value, str], held: Collection[ir.Value], shapes: bool
    ) -> Runnable:
        def name(value: ir.Value | None) -> str:
            return "" if value is None else names.get(value, value.name or "")

        model = onnx.ModelProto(ir_version=max(self.source.ir_version, _FIRST_IR_VERSION))
        graph = model.graph
        graph.name = "excerpt"
        for node in self.nodes:
            proto = graph.node.add()
            ir.serde.serialize_node_into(proto, node)
            if names:
                proto.input[:], proto.output[:] = map(name, node.inputs), map(name, node.outputs)
                for field in ("name", "doc_string", "metadata_props"):
                    proto.ClearField(field)
        for value in held:
            array = np.asarray(self.inputs[value], element_type(self.facts.type_of(value)).numpy())
            graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name(value)))
        fed = [value for value in self.inputs if value not in held]
        graph.input.extend(self._declare(v, name(v), self.inputs[v], shapes) for v in fed)
        graph.output.extend(self._declare(v, name(v), x, shapes) for v, x in self.outputs.items())
        if self.nodes and not self.outputs:
            made = filter(None, graph.node[-1].output)
            graph.output.extend(map(helper.make_empty_tensor_value_info, made))

        opsets = {**self.source.opset_imports}
        if len(self.nodes) == 1 and self.nodes[0].version:
            opsets[self.nodes[0].domain] = self.nodes[0].version
        model.opset_import.extend(helper.make_opsetid(*item) for item in opsets.items())
        model.functions.extend(map(ir.serde.serialize_function, self.source.functions.values()))
        return Runnable(model, {name(value): value for value in fed})

    def _declare(
        self, value: ir.Value, name: str, content: Value, shapes: bool
    ) -> onnx.ValueInfoProto:
        type_ = self.facts.type_of(value)
        type_ = transfer.type_of(content) if element_type(type_) == UNKNOWN else type_
        shape = getattr(content, "shape", None) if shapes else None
        if shape is not None and self.has_subgraphs:
            # A branch that is not taken need not be valid for these sizes.
            shape = [None] * len(shape)
        proto, maker = type_proto(type_, shape), value.producer()
        is_optional = isinstance(value.type, ir.OptionalType) or content is None
        if is_optional or (maker is not None and maker.op_type == "Optional"):
            proto = helper.make_optional_type_proto(proto)
        return helper.make_value_info(name, proto)


def _is_small(constant: Value) -> bool:
    """onnxruntime cannot be fed types that NumPy lacks, so those stay too."""
    return bool(constant.size <= _SMALL or constant.dtype.isbuiltin == 2)
