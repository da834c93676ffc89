"""Says which values are sizes, and what decides them.

A size is what a host parameter or a condition is computed from, short of a Shape. Sizes are
computed on the host, are a part of compiled code's signature, and are neither retyped nor trained.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS, UNKNOWN, Type, element_type
from onnx_aa.dispatch.parameters import Role
from onnx_aa.load.nodes import all_nodes, subgraphs
from onnx_aa.passes.survey import Part, Survey

SMALL = 64
"""A float constant with more elements than this is a weight, and no size."""
_STEERING = (Role.HOST, Role.CONDITION)


class _Flow:
    """How sizes pass along some nodes, which may lie at any depth."""

    def __init__(self, survey: Survey, nodes: Iterable[ir.Node]) -> None:
        self._survey = survey
        self._nodes = list(nodes)
        self._handed: dict[ir.Value, list[ir.Value]] = defaultdict(list)
        """What If and Loop hand on unchanged, by the value that it becomes."""
        self._conditions: list[ir.Value] = []
        for node in self._nodes:
            for body in subgraphs(node).values():
                self._conditions += body.outputs[:1] if node.op_type == "Loop" else []
                for source, target in _links(node, body):
                    self._handed[target] += filter(None, [source])

    def role(self, node: ir.Node, index: int) -> Role:
        operator = self._survey.operator_of(node)
        return Role.DEVICE if operator is None else operator.role(index)

    def _inputs_as(self, nodes: Iterable[ir.Node], *roles: Role) -> Iterator[ir.Value]:
        for node in nodes:
            yield from (v for i, v in enumerate(node.inputs) if v and self.role(node, i) in roles)

    def _sources(
        self,
        sizes: Iterable[ir.Value],
        through: Callable[[ir.Node], bool],
        barred: Collection[ir.Value] = (),
        *,
        into_bodies: bool = True,
    ) -> set[ir.Value]:
        """Some sizes, and all that they are computed from by nodes of a kind."""
        found: set[ir.Value] = set()
        pending = list(sizes)
        while pending:
            if (value := pending.pop()) in found or value in barred:
                continue
            found.add(value)
            pending += self._handed.get(value, ()) if into_bodies else ()
            if (node := value.producer()) is not None and through(node):
                inputs = enumerate(node.inputs)
                pending += (v for i, v in inputs if v and self.role(node, i) is not Role.SHAPE)
        return found


class Sizes(_Flow):
    """The sizes of a part of a graph and of its subgraphs, and the nodes that compute them."""

    def __init__(self, survey: Survey, part: Part, conditions: Sequence[ir.Value] = ()) -> None:
        """`conditions` steer something outside the part."""
        parts = list(_with_bodies(survey, part))
        super().__init__(survey, (node for each in parts for node in each.nodes))
        steering = [*self._inputs_as(self._nodes, *_STEERING), *self._conditions, *conditions]
        self.known: set[ir.Value] = set()
        """What follows from shapes and constants alone."""
        for node in filter(survey.bound.__contains__, self._nodes):
            steering += self._note_known(node)
        self.values = self._sources(steering, self._has_no_bodies)
        self.arithmetic: set[ir.Node] = set()
        """The nodes that make sizes from what may be on the host, and run there if it is."""
        self.deciding: set[ir.Value] = set()
        """The sizes that only such nodes part from a host parameter or condition of their graph."""
        for each in parts:
            self._find_arithmetic(each)

    def _note_known(self, node: ir.Node) -> Sequence[ir.Value]:
        """Return its outputs if they are known, though a trace would have no shape for them."""
        survey, call = self._survey, self._survey.calls[node]
        self.known.update(v for v in node.inputs if v and survey.constant(v) is not None)
        is_known = call.operator.reads_shape_only or self.known.issuperset(
            filter(None, node.inputs)
        )
        if not is_known or call.bodies or call.operator.kernel.random:
            return ()
        self.known.update(node.outputs)
        return node.outputs if call.is_data_dependent and call.operator.is_built_in else ()

    def _has_no_bodies(self, node: ir.Node) -> bool:
        return node in self._survey.calls and not self._survey.calls[node].operator.has_bodies

    def _find_arithmetic(self, part: Part) -> None:
        survey, own = self._survey, set()
        on_host = {value for value in part.inputs if _is_integer(survey.type_of(value))}

        def may_be_on_host(value: ir.Value) -> bool:
            if (tensor := survey.constant(value)) is None:
                return value in on_host
            return not tensor.dtype.is_floating_point() or tensor.size <= SMALL

        for node in filter(survey.bound.__contains__, part.nodes):
            call = survey.calls[node]
            if call.bodies:
                on_host.update(node.outputs)
            elif call.operator.reads_shape_only or (
                not self.values.isdisjoint(node.outputs)
                and not call.operator.kernel.random
                and all(map(may_be_on_host, filter(None, node.inputs)))
            ):
                own.add(node)
                on_host.update(node.outputs)
        self.arithmetic |= own
        steering = self._inputs_as(part.nodes, *_STEERING)
        self.deciding |= self._sources(steering, own.__contains__, into_bodies=False)


class FloatSizes(_Flow):
    """The sizes that no float data goes into: Resize's scales, or `Floor(height * 0.7)`."""

    def __init__(self, graph: ir.Graph, survey: Survey) -> None:
        super().__init__(survey, all_nodes(graph))
        data = self._find_data(graph)
        plain = {n for n in self._nodes if not subgraphs(n) and data.isdisjoint(n.inputs)}
        casts = set(filter(self._makes_integers, plain))
        steering = [*self._inputs_as(self._nodes, *_STEERING)]
        steering += self._inputs_as(casts, Role.DEVICE, Role.ANYWHERE)
        self.values = self._sources([*steering, *self._conditions], plain.__contains__, data)
        self.nodes = casts | {node for node in plain if not self.values.isdisjoint(node.outputs)}
        """The nodes that compute them."""

    def type_of(self, value: ir.Value) -> Type:
        tensor = self._survey.constant(value)
        return self._survey.types.get(value, UNKNOWN) if tensor is None else tensor.dtype

    def is_float(self, value: ir.Value) -> bool:
        return element_type(self.type_of(value)) in FLOATS

    def _makes_integers(self, node: ir.Node) -> bool:
        is_cast = node.op_type in ("Cast", "CastLike")
        return is_cast and element_type(self.type_of(node.outputs[0])).is_integer()

    def _feeds_of_sizes(self, graph: ir.Graph) -> set[ir.Value]:
        """The short float inputs that end in sizes and in nothing else."""
        ending: set[ir.Value] = set()

        def ends_in_sizes(value: ir.Value) -> bool:
            return not value.is_graph_output() and all(
                self.role(node, index) is Role.HOST
                or self._makes_integers(node)
                or ending.issuperset(node.outputs)
                for node, index in value.uses()
            )

        for node in reversed(self._nodes):
            ending.update(v for v in node.outputs if self.is_float(v) and ends_in_sizes(v))
        return {v for v in graph.inputs if v.uses() and _is_short(v.shape) and ends_in_sizes(v)}

    def _find_data(self, graph: ir.Graph) -> set[ir.Value]:
        """The floats that come from a feed or a weight. An integer on the way ends the line."""
        data = set(filter(self.is_float, graph.inputs)) - self._feeds_of_sizes(graph)
        for node in self._nodes:
            for value in filter(None, node.inputs):
                tensor = self._survey.constant(value)
                if tensor is not None and not _is_short(tensor.shape):
                    data.update(filter(self.is_float, [value]))
            for body in subgraphs(node).values():
                unlinked = {*body.inputs, *node.outputs} - self._handed.keys()
                data.update(filter(self.is_float, unlinked))
        before = None
        while before != len(data):  # What a Loop carries goes round.
            before = len(data)
            data.update(v for v, sources in self._handed.items() if not data.isdisjoint(sources))
            for node in self._nodes:
                if not subgraphs(node) and not data.isdisjoint(node.inputs):
                    data.update(filter(self.is_float, node.outputs))
        return data


def _with_bodies(survey: Survey, part: Part) -> Iterator[Part]:
    yield part
    for node in part.nodes:
        for body in survey.calls[node].bodies.values():
            if body.part is not None:
                yield from _with_bodies(survey, body.part)


def _links(node: ir.Node, body: ir.Graph) -> list[tuple[ir.Value | None, ir.Value]]:
    """The pairs (source, target) along which If and Loop hand values on unchanged."""
    if node.op_type == "If":
        return list(zip(body.outputs, node.outputs, strict=False))
    if node.op_type != "Loop":
        return []
    initial, results = node.inputs[2:], body.outputs[1 : len(body.inputs) - 1]
    return [
        pair
        for sources in (initial, results)
        for targets in (body.inputs[2:], node.outputs)
        for pair in zip(sources, targets, strict=False)
    ]


def _is_integer(type_: Type) -> bool:
    element = element_type(type_)
    return element == DataType.BOOL or element.is_integer()


def _is_short(shape: ir.ShapeProtocol | ir.Shape | None) -> bool:
    if shape is None or len(shape) > 1:
        return False
    return all(isinstance(size, int) and 0 <= size <= SMALL for size in shape)
