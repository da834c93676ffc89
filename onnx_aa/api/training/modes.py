"""The nodes that were exported for training: their eval mode, and their running statistics."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.convenience import get_const_tensor

from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.load import nodes
from onnx_aa.load.copying import copy_model

STATISTICS = (3, 4)
"""The positions of the mean and variance among BatchNormalization's inputs."""


class Update(NamedTuple):
    """A stored statistic, and the value of the graph that is to replace it."""

    key: str
    result: str
    momentum: float
    problem: str | None


class Modes:
    """Nodes go by their position among all of the model's, which a copy keeps."""

    def __init__(self, model: ir.Model, statistics: Collection[str]) -> None:
        """Gives each BatchNormalization that trains the outputs for its new statistics."""
        self.updates: dict[int, list[Update]] = {}
        """For every node that trains."""
        self.has_seeded_dropout = False
        for position, node in enumerate(nodes.all_nodes(model.graph)):
            if _is_seeded_dropout(node):
                is_fed = any(node.inputs[2:]) and constant_input(node, 2) is None
                self.has_seeded_dropout |= is_fed or trains(node, model.opset_imports)
            if trains(node, model.opset_imports):
                is_dropout = node.op_type == "Dropout"
                self.updates[position] = [] if is_dropout else _updates(node, model, statistics)

    def pending(self, eval_nodes: Collection[int]) -> list[Update]:
        """Return the updates of the nodes in training mode, in the order in which those run."""
        updates = [u for at, own in self.updates.items() if at not in eval_nodes for u in own]
        for update in updates:
            if update.problem:
                raise InvalidArgumentError(
                    f'the running statistic "{update.key}" cannot be updated, because '
                    f"{update.problem}. Train with `aa.to_torch(model, layers=True)`, or run the "
                    "model in inference mode."
                )
        return updates


def updated(
    updates: Collection[Update], results: Collection[Array], old: Mapping[str, Array]
) -> dict[str, Array]:
    new: dict[str, Array] = {}
    for (key, _, momentum, _), result in zip(updates, results, strict=True):
        # Each call of a layer began from the old value, and should have from the one before.
        new[key] = result + momentum * (new[key] - old[key]) if key in new else result
    return new


def trains(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    """Whether the file fixes a node in training mode. One whose mode is fed obeys its feed."""
    if node.domain or node.op_type not in ("Dropout", "BatchNormalization"):
        return False
    if _has_is_test(node, opsets):
        return not node.attributes.get_int("is_test")
    if node.op_type == "Dropout":
        mode = constant_input(node, 2)
        return mode is not None and bool(mode.numpy().any())
    return bool(node.attributes.get_int("training_mode")) or nodes.wanted_outputs(node) > 1


def constant_input(node: ir.Node, index: int) -> ir.TensorProtocol | None:
    value = node.inputs[index] if index < len(node.inputs) else None
    return None if value is None else get_const_tensor(origin(value))


def origin(value: ir.Value) -> ir.Value:
    """What a value is a copy of, in any type."""
    node = value.producer()
    sources = node.inputs[:1] if node is not None and node.op_type in ("Identity", "Cast") else ()
    return next(map(origin, filter(None, sources)), value)


def _is_seeded_dropout(node: ir.Node) -> bool:
    return node.op_identifier() == ("", "Dropout", "") and "seed" in node.attributes


def in_mode(model: ir.Model, eval_nodes: Collection[int], reseeds: bool) -> ir.Model:
    """Return a copy in which these nodes run as for inference.

    With `reseeds`, Dropout nodes lose their own seeds, and so follow that of the call.
    """
    copy = copy_model(model)
    pairs = zip(nodes.all_nodes(model.graph), list(nodes.all_nodes(copy.graph)), strict=True)
    for position, (original, node) in enumerate(pairs):
        if reseeds and _is_seeded_dropout(node):
            del node.attributes["seed"]
        if position not in eval_nodes:
            continue
        if _has_is_test(original, model.opset_imports):
            node.attributes["is_test"] = ir.AttrInt64("is_test", 1)
        if node.op_type == "Dropout":
            node.resize_inputs(min(len(node.inputs), 2))
        else:
            node.attributes.pop("training_mode", None)
            _output_stored_statistics(node)
    return copy


def _has_is_test(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    return (nodes.opset_of(node, opsets) or 7) < 7


def _output_stored_statistics(node: ir.Node) -> None:
    """The further outputs, which are means and variances in turn, become the stored ones."""
    assert node.graph is not None
    for index, output in enumerate(node.outputs[1:]):
        if output.name:
            same = ir.Value(name=output.name, type=output.type, shape=output.shape)
            stored = node.inputs[STATISTICS[index % 2]]
            node.graph.insert_after(node, ir.Node("", "Identity", [stored], outputs=[same]))
            output.replace_all_uses_with(same, replace_graph_outputs=True)
    node.resize_outputs(1)


def _updates(node: ir.Node, model: ir.Model, statistics: Collection[str]) -> list[Update]:
    updates = []
    momentum = node.attributes.get_float("momentum", 0.9)
    for place, value in enumerate(node.inputs[3:5], 1):
        if value is None or (key := str(origin(value).name)) not in statistics:
            continue
        node.resize_outputs(max(len(node.outputs), 3))
        result = node.outputs[place]
        result.name = result.name or f"{node.outputs[0].name}/statistic {place}"
        problem = None
        if node.graph is not model.graph:
            problem = "its node lies in a subgraph"
        elif not _is_only_for(origin(value), node, place + 2):
            problem = "the exporter has merged it with another tensor of equal values"
        updates.append(Update(key, result.name, momentum, problem))
    return updates


def _is_only_for(value: ir.Value, layer: ir.Node, position: int) -> bool:
    """Whether nothing reads a statistic but the calls of one layer."""

    def weights(node: ir.Node) -> list[ir.Value]:
        return [origin(value) for value in filter(None, node.inputs[1:])]

    def scopes(node: ir.Node) -> str:
        return node.metadata_props.get("pkg.torch.onnx.name_scopes", "").rpartition(",")[0]

    return all(
        _is_only_for(node.outputs[0], layer, position)
        if node.op_type in ("Identity", "Cast")
        else (index, weights(node), scopes(node)) == (position, weights(layer), scopes(layer))
        for node, index in value.uses()
    )
