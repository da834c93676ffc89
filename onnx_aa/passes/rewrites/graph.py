"""The onnx_ir graph that rewrites change, with what patterns ask about its nodes and values."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Any, NamedTuple, cast

import onnx_ir as ir
from onnx_ir import DataType
from onnx_ir.convenience import convert_attribute

from onnx_aa.core.value_types import FLOATS, Type
from onnx_aa.dispatch.binder import Call
from onnx_aa.dispatch.operator import qualified_name
from onnx_aa.kernels._kernel import FUSED
from onnx_aa.load import nodes

MAX_CHAIN = 4
"""How far a search follows a chain of like nodes. It keeps the rewrites linear in time."""
_MANY_USES = 64
"""No pattern reads one of its own values this often."""


class Value(ir.Value):
    """A value whose `dtype` is set if it is a tensor, and whose `const_value` if it is constant."""

    is_upcast = False
    """It is float32, where the model declares float16."""
    is_result = False
    """It is to be an output of its graph, so no other value may stand in for it."""
    _use_count = 0

    def __init__(
        self, name: str | None, type_: Type | None, tensor: ir.TensorProtocol | None = None
    ) -> None:
        tensor_type = ir.TensorType(type_) if isinstance(type_, DataType) else None
        super().__init__(name=name, type=tensor_type, const_value=tensor)

    @property
    def declared_type(self) -> DataType | None:
        return DataType.FLOAT16 if self.is_upcast else self.dtype

    @property
    def readers(self) -> list[Node]:
        """The live nodes that read it, each as often as it does."""
        return [node for node, _ in self.uses() if isinstance(node, Node) and not node.is_dead]

    @property
    def use_count(self) -> int:
        """How often it is read or returned. Many uses are counted once, to keep time linear."""
        if self._use_count < _MANY_USES:
            self._use_count = len(self.readers) + self.is_graph_output()
        return self._use_count

    @property
    def constant_shape(self) -> tuple[int, ...] | None:
        """Its shape, if it is a constant."""
        return None if self.const_value is None else tuple(self.const_value.shape.numpy())

    @property
    def scalar(self) -> float | None:
        """The number in a constant that has only one."""
        tensor = self.const_value
        is_number = tensor is not None and (tensor.dtype in FLOATS or tensor.dtype.is_integer())
        return float(tensor.numpy().item()) if tensor and is_number and tensor.size == 1 else None

    @property
    def constant_list(self) -> list[int] | None:
        """The numbers in a constant of rank 1."""
        tensor = self.const_value
        return tensor.numpy().tolist() if tensor is not None and len(tensor.shape) == 1 else None

    @property
    def is_weight(self) -> bool:
        """Whether it is a constant or a feed, perhaps transposed or converted."""
        value = self
        for _ in range(MAX_CHAIN):
            if (node := value.made_by("Transpose", "Cast", "DequantizeLinear")) is not None:
                value = node.inputs[0]
        return value.producer() is None

    def made_by(self, *ops: str) -> Node | None:
        """Its producer, if that is one of these operators."""
        node = self.producer()
        return node if isinstance(node, Node) and node.op in ops and not self.index() else None


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """What a node computes, apart from its place in a graph."""

    source: ir.Node
    """The user's node that it runs, or that messages name for it."""
    call: Call | None
    """How the source was bound. None if it is fused, or nothing may be assumed about it."""
    op: str
    """The operator's qualified name. Empty for a node that no pattern may match."""
    changed: Mapping[str, Any] = field(default_factory=dict)
    """The attributes that differ from the source's. A fused node has only these."""
    parts: Sequence[Part] = ()
    """For a fused node: the nodes that it stands for, in order."""
    parameters: Sequence[Value | None] = ()
    """The values by which those know its inputs."""

    def attribute(self, name: str) -> Any:
        """An attribute's value or default. None if it has neither."""
        if name in self.changed or self.call is None:
            return self.changed.get(name)
        declared = self.call.operator.signature.attributes.get(name)
        return self.call.attributes.get(name, declared and declared.default)

    def spell_out(self) -> ir.Graph:
        """The parts as a graph, with an input for each input that the fused node is given."""
        given = list(filter(None, self.parameters))
        inputs = [Value(value.name, value.dtype) for value in given]
        copies: dict[Value | None, Any] = {None: None, **dict(zip(given, inputs, strict=True))}

        def copy(value: Any) -> Any:
            if value not in copies:
                copies[value] = Value(value.name, value.dtype, value.const_value)
                copies[value].is_upcast = value.is_upcast
            return copies[value]

        made = [Node(op, [*map(copy, xs)], [*map(copy, ys)]) for op, xs, ys in self.parts]
        return ir.Graph(inputs, made[-1].outputs, nodes=made)


class Part(NamedTuple):
    """A node as it was before it was fused."""

    operation: Operation
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]


class Node(ir.Node):
    """A node whose operator and attributes follow from its `operation`."""

    inputs: Sequence[Any]
    outputs: Sequence[Value]
    is_dead = False
    """Its reads count no more. To detach them, onnx_ir takes time quadratic in their number."""

    def __init__(
        self, operation: Operation, inputs: Sequence[Value | None], outputs: Sequence[Value]
    ) -> None:
        super().__init__("", "", inputs, outputs=outputs)
        self.become(operation)

    def become(self, operation: Operation) -> None:
        """Compute something else, in the same place."""
        self.operation, self.op, self.attribute = operation, operation.op, operation.attribute
        source, self.name = operation.source, nodes.node_name(operation.source)
        self.attributes.data = {} if operation.parts else dict(source.attributes.data)
        if operation.parts:
            self.domain, self.op_type, self.version = FUSED, self.op.removeprefix(f"{FUSED}."), 1
            self.meta[FUSED] = nodes.Fusion(source, operation.spell_out)
        else:
            self.domain, self.op_type, self.version = source.domain, source.op_type, source.version
        for name, value in operation.changed.items():
            if value is not None and value != ():
                self.attributes[name] = convert_attribute(name, value)
        self.bodies = [x for x in operation.changed.values() if type(x) is ir.Graph]
        self.meta[nodes.OWN_KERNEL] = None if operation.parts else source.meta.get(nodes.OWN_KERNEL)
        self.meta[nodes.UNMIXED] = bool(self.outputs) and self.outputs[0].is_upcast

    def change(self, **attributes: Any) -> None:
        self.become(replace(self.operation, changed=attributes))

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def read(self, inputs: Sequence[Value | None]) -> None:
        """Take other inputs."""
        self.resize_inputs(len(inputs))
        for index, value in enumerate(inputs):
            self.replace_input_with(index, value)

    def either_way(self) -> Iterator[tuple[Value, Value]]:
        """The operands of Add or Mul, in both orders."""
        return permutations(self.inputs, 2)

    def fuse(
        self,
        parts: Sequence[Node],
        op_type: str,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, Any],
        named_after: Node | None = None,
    ) -> bool:
        """Become a fused node for itself and `parts`, unless others need what those make."""
        parts = _in_order(self, set(parts))
        inside = Counter(value for node in [*parts, self] for value in node.inputs)
        for part in parts:
            if part.graph is not self.graph:  # It would run on every trip of a loop.
                return False
            if any(value.use_count != inside[value] or value in inputs for value in part.outputs):
                return False
        spelt_out = [Part(node.operation, node.inputs, node.outputs) for node in [*parts, self]]
        source = (named_after or self).operation.source
        self.become(Operation(source, None, fused(op_type), attributes, spelt_out, inputs))
        self.read(inputs)
        for part in parts:
            part.is_dead = True
        return True


def all_nodes(graph: ir.Graph) -> Iterator[Node]:
    """The nodes at any depth, each after those whose results it reads."""
    for node in cast(Iterable[Node], graph):
        for body in node.bodies:
            yield from all_nodes(body)
        yield node


def remove_dead_nodes(graph: ir.Graph) -> None:
    """Remove the nodes that no output needs, at any depth."""
    own = cast(list[Node], list(graph))
    for node in reversed(own):
        node.is_dead = not any(value.readers or value.is_graph_output() for value in node.outputs)
        for body in node.bodies:
            if node.is_dead:
                body.outputs.clear()
            remove_dead_nodes(body)
    graph.remove(node for node in own if node.is_dead)


def fused(op_type: str) -> str:
    return qualified_name(FUSED, op_type)


def _in_order(root: Node, pending: set[Node]) -> list[Node]:
    """Those of the pending nodes that lead to `root`, each after those that it reads."""
    order = []
    for value in root.inputs:
        if value is not None and (producer := value.producer()) in pending:
            pending.remove(producer)
            order += [*_in_order(producer, pending), producer]
    return order


def are_constants(values: Iterable[Value | None]) -> bool:
    """Whether each value is a constant, or is left out."""
    return all(value is None or value.const_value is not None for value in values)
