"""Gives each Gradient node the part of the graph that it differentiates, as a subgraph."""

from __future__ import annotations

import onnx_ir as ir

from onnx_aa.core.errors import InvalidModelError, LimitError
from onnx_aa.core.limits import Limits
from onnx_aa.load import nodes, structure
from onnx_aa.load.copying import copy_part

_GRADIENT = ("ai.onnx.preview.training", "Gradient", "")


def attach_bodies(model: ir.Model, limits: Limits) -> None:
    attacher = _Attacher(model, limits)
    for root in structure.roots(model):
        for graph, _ in reversed(list(structure.graphs(root))):
            for node in graph:
                attacher.attach(node, graph, root)
    if attacher.started:
        structure.put_in_order(model)


class _Attacher:
    def __init__(self, model: ir.Model, limits: Limits) -> None:
        self.started: set[ir.Node] = set()
        self._model = model
        self._room = self._most = limits.max_nodes

    def attach(self, node: ir.Node, graph: ir.Graph, root: ir.Graph) -> None:
        if node.op_identifier() != _GRADIENT or "body" in node.attributes:
            return
        where = f'Gradient, node "{nodes.node_name(node)}"'
        if node in self.started:
            raise InvalidModelError(f'{where}: its "y" depends on its own results. Name another.')
        self.started.add(node)
        *sources, y = _named_values(node, graph, root, where)

        live, part = {y}, []
        for other in reversed(graph):
            if other.op_type != "Constant" and live.intersection(other.outputs).difference(sources):
                self.attach(other, graph, root)  # A gradient of a gradient.
                part.append(other)
                live.update(nodes.reads(other))
        body = copy_part(self._model, sources, part[::-1], y, f"{nodes.node_name(node)}/")
        node.attributes["body"] = ir.AttrGraph("body", body)
        self._room -= sum(len(inner) for inner, _ in structure.graphs(body))
        if self._room < 0:
            raise LimitError(
                f"{where}: the model's gradients take more than {self._most:,} nodes, which is the "
                "limit. If that is intended, pass `limits=aa.Limits(max_nodes=...)`."
            )


def _named_values(node: ir.Node, graph: ir.Graph, root: ir.Graph, where: str) -> list[ir.Value]:
    """Those of "xs" and "zs", and last that of "y"."""
    xs, zs = (node.attributes.get_strings(name, ()) for name in ("xs", "zs"))
    if not xs or len(xs) + len(zs) != len(node.inputs):
        raise InvalidModelError(
            f'{where}: it has {len(node.inputs)} inputs, but "xs" and "zs" name {[*xs, *zs]}. Give '
            'one input for each name, and at least one name in "xs".'
        )
    known = {
        value.name: value
        for scope in (root, graph)
        for value in [
            *scope.inputs,
            *scope.initializers.values(),
            *(value for other in scope for value in [*nodes.reads(other), *other.outputs]),
        ]
    }
    names = [*xs, *zs, node.attributes.get_string("y", "")]
    for name in names:
        if not name or name not in known:
            raise InvalidModelError(
                f'{where}: "xs", "zs" or "y" names "{name}", which is no value of its graph. '
                "Correct the name."
            )
    return [known[name] for name in names]
