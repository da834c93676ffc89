"""The copy of a graph that rewrites change.

It is lighter than an onnx_ir graph, knows each value's type and number of uses, and becomes an
onnx_ir graph again only for the nodes that are left.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import onnx_ir as ir

from onnx_aa.core.value_types import Type
from onnx_aa.dispatch.binder import Call
from onnx_aa.dispatch.operator import qualified_name
from onnx_aa.kernels._kernel import FUSED


@dataclass(eq=False, slots=True, repr=False)
class Value:
    name: str | None
    type: Type
    tensor: ir.TensorProtocol | None = None
    """Set if it is a constant."""
    producer: Node | None = None
    uses: int = 0
    is_result: bool = False
    """It is an output of its graph, so no other value may stand in for it."""
    is_widened: bool = False
    """It is float32, where the model declares float16."""

    @property
    def declared_type(self) -> Type:
        return ir.DataType.FLOAT16 if self.is_widened else self.type

    def made_by(self, *ops: str) -> Node | None:
        """Its producer, if that is one of these operators."""
        node = self.producer
        return node if node is not None and node.op in ops and node.outputs[0] is self else None


@dataclass(eq=False, slots=True, repr=False)
class Node:
    source: ir.Node
    """The user's node that it runs, or that messages name for it."""
    call: Call | None
    """How the source was bound. None if nothing may be assumed about what it does."""
    op: str
    """The operator's qualified name. Empty for a node that no pattern may match."""
    inputs: list[Any]
    outputs: list[Value]
    graph: Draft
    bodies: Mapping[str, Draft] = field(default_factory=dict)
    changed: Mapping[str, Any] = field(default_factory=dict)
    """Attributes that differ from the source's. A fused node has only these."""
    parts: Sequence[Node] = ()
    """For a fused node: the nodes that it stands for, in order."""

    def attribute(self, name: str) -> Any:
        """An attribute's value or default. None if it has neither."""
        if self.parts or name in self.changed or self.call is None:
            return self.changed.get(name)
        declared = self.call.operator.signature.attributes.get(name)
        return self.call.attributes.get(name, declared and declared.default)

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def read(self, inputs: Sequence[Value | None]) -> None:
        """Take other inputs."""
        count_uses(self.inputs, -1)
        self.inputs = list(inputs)
        count_uses(self.inputs, +1)


@dataclass(eq=False, slots=True, repr=False)
class Draft:
    source: ir.Graph
    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    parent: Draft | None = None

    @property
    def root(self) -> Draft:
        return self if self.parent is None else self.parent.root

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes and those of its subgraphs."""
        for node in self.nodes:
            for body in node.bodies.values():
                yield from body.all_nodes()
            yield node

    def prune(self) -> None:
        """Drop the nodes that no output needs, and count each value's uses afresh."""
        for node in self.all_nodes():
            for value in filter(None, [*node.inputs, *node.outputs]):
                value.uses = 0
        self._keep_used()

    def _keep_used(self) -> None:
        count_uses(self.outputs, +1)
        kept = []
        for node in reversed(self.nodes):
            if any(value.uses and value.producer is node for value in node.outputs):
                kept.append(node)
                count_uses(node.inputs, +1)
                for body in node.bodies.values():
                    body._keep_used()
        self.nodes = kept[::-1]


def count_uses(values: Sequence[Value | None], step: int) -> None:
    for value in values:
        if value is not None:
            value.uses += step


def fused(op_type: str) -> str:
    return qualified_name(FUSED, op_type)


def fuse(
    root: Node,
    parts: Sequence[Node],
    op_type: str,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, Any],
    named_after: Node | None = None,
) -> bool:
    """Turn `root` into a fused node for itself and `parts`, unless others need what those make."""
    parts = _in_order(root, set(parts))
    inside = Counter(value for node in [*parts, root] for value in node.inputs)
    for part in parts:
        if part.graph is not root.graph:  # It would run on every trip of a loop.
            return False
        if any(value.uses != inside[value] or value in inputs for value in part.outputs):
            return False
    spelt_out = (*parts, copy(root))
    for part in parts:
        count_uses(part.inputs, -1)
    root.read(inputs)
    root.op, root.changed, root.parts = fused(op_type), attributes, spelt_out
    root.source = (named_after or root).source
    return True


def _in_order(root: Node, pending: set[Node]) -> list[Node]:
    """Those of the pending nodes that lead to `root`, each after those that it reads."""
    order = []
    for value in root.inputs:
        if value is not None and value.producer in pending:
            pending.remove(value.producer)
            order += [*_in_order(value.producer, pending), value.producer]
    return order


def renamed(nodes: Sequence[Node], names: Mapping[Value, Value]) -> list[Node]:
    """Copies of a fused node's parts, with other values in place of some."""
    return [
        replace(
            node,
            inputs=[names.get(value, value) for value in node.inputs],
            outputs=[names.get(value, value) for value in node.outputs],
            parts=renamed(node.parts, names),
        )
        for node in nodes
    ]
