"""Finds the values that decide a shape or a branch, and are therefore wanted on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnx_aa.dispatcher.operator import Operator
from onnx_aa.dispatcher.parameters import Role
from onnx_aa.graph.nodes import subgraphs


def wanted_on_host(
    nodes: Iterable[ir.Node],
    operator_of: Callable[[ir.Node], Operator | None],
    conditions: Iterable[ir.Value] = (),
) -> set[ir.Value]:
    """Every host parameter and condition, and all that they are computed from short of a Shape."""
    wanted = set(conditions)

    def visit(node: ir.Node) -> None:
        operator = operator_of(node)
        if operator is None or operator.reads_shape_only:
            return
        passes_on = not operator.has_bodies and not wanted.isdisjoint(node.outputs)
        for index, value in enumerate(node.inputs):
            if value is not None and (passes_on or operator.role(index) in _HOST_ROLES):
                wanted.add(value)
        for body in subgraphs(node).values():
            pairs = links(node, body)
            before = None
            while before != len(wanted):  # What a Loop carries goes round.
                before = len(wanted)
                if node.op_type == "Loop":
                    wanted.update(body.outputs[:1])
                wanted.update([source for source, target in pairs if source and target in wanted])
                for inner in reversed(body):
                    visit(inner)

    for node in reversed(list(nodes)):
        visit(node)
    return wanted


_HOST_ROLES = (Role.HOST, Role.CONDITION)


def links(node: ir.Node, body: ir.Graph) -> list[tuple[ir.Value | None, ir.Value]]:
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
