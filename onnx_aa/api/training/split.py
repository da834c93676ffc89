"""Takes the weights out of a model, and makes them inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_aa import load
from onnx_aa.api.training.cut import Names, cut, is_used, remove_unused
from onnx_aa.api.training.keys import tensors_by_key
from onnx_aa.api.training.modes import STATISTICS, trains
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import FLOATS, HostArray, tensor_to_numpy
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.parameters import Role
from onnx_aa.load import ModelSource, structure
from onnx_aa.passes.sizes import FloatSizes
from onnx_aa.passes.survey import survey_types

_MASK_RANGE = (-65504.0, 1e9)
"""A tensor that reaches these bounds, as a mask does, is not trained. Stored keys hang on them."""


@dataclass(frozen=True)
class Split:
    model: ir.Model
    """Its inputs are the user's, and then the weights."""
    parameters: dict[str, HostArray]
    statistics: dict[str, HostArray]


def split_weights(
    source: ModelSource,
    inputs: Names,
    outputs: Names,
    options: Mapping[str, Any],
    with_statistics: bool,
) -> Split:
    """`options` are those of `Session`. Statistics that never change may stay in the model."""
    kernels: registry.Kernels = options.get("kernels") or {}
    limits = options.get("limits") or Limits()
    given = load.read(source, limits, options.get("weights"))
    tensors = tensors_by_key(given)
    model = load.finish(given, source, kernels, limits)
    graph = model.graph
    survey = survey_types(model, kernels, limits)
    cut(graph, inputs, outputs, survey)
    sizes = FloatSizes(graph, survey_types(model, kernels, limits) if inputs else survey)

    # The calls of a function all have the very tensor that the function stores.
    values: dict[int, list[ir.Value]] = {}
    for value in filter(is_used, _constants(graph)):
        values.setdefault(id(value.const_value), []).append(value)
    split, learns = Split(model, {}, {}), partial(trains, opsets=model.opset_imports)
    for key, tensor in tensors.items():
        sharing = values.pop(id(tensor), [])
        if sharing and _is_weight(tensor, sharing, sizes):
            is_statistic = any(map(_is_statistic, sharing))
            if (
                with_statistics
                or not is_statistic
                or any(_is_statistic(v, learns) for v in sharing)
            ):
                group = split.statistics if is_statistic else split.parameters
                group[key] = tensor_to_numpy(tensor)
                _make_input(graph, key, tensor, sharing)
    remove_unused(graph)
    load.record_versions(graph)
    return split


def _constants(root: ir.Graph) -> Iterator[ir.Value]:
    for graph, _ in structure.graphs(root):
        values = [*graph.initializers.values(), *(v for node in graph for v in node.outputs)]
        yield from (value for value in values if value.const_value is not None)


def _is_weight(tensor: ir.TensorProtocol, values: Sequence[ir.Value], sizes: FloatSizes) -> bool:
    if tensor.dtype not in FLOATS or not len(tensor.shape) or not tensor.size:
        return False
    roles = {sizes.role(node, index) for value in values for node, index in value.uses()}
    if Role.HOST in roles or not sizes.values.isdisjoint(values):
        return False
    array, (low, high) = tensor_to_numpy(tensor), _MASK_RANGE
    with np.errstate(invalid="ignore"):
        is_extreme = float(array.min()) <= low or float(array.max()) >= high
    return not is_extreme or any(map(_is_statistic, values))


def _is_statistic(value: ir.Value, counts: Callable[[ir.Node], bool] = lambda node: True) -> bool:
    return any(
        (node.op_type == "BatchNormalization" and index in STATISTICS and counts(node))
        or (node.op_type in ("Identity", "Cast") and _is_statistic(node.outputs[0], counts))
        for node, index in value.uses()
    )


def _make_input(
    graph: ir.Graph, key: str, tensor: ir.TensorProtocol, values: Sequence[ir.Value]
) -> None:
    fed = ir.Value(name=key, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()))
    for value in values:
        owner = value.graph
        assert isinstance(owner, ir.Graph)
        if value.is_graph_input():
            owner.inputs.remove(value)
        stand_in = fed
        if value.is_graph_output() and (owner is not graph or value.name != key):
            # A subgraph cannot return a value of an enclosing graph as it is.
            stand_in = ir.Value(name=f"{value.name}/output", type=value.type)
            copy = ir.Node("", "Identity", [fed], outputs=[stand_in], name="")
            owner.insert_before(owner[0], copy) if len(owner) else owner.append(copy)
        value.replace_all_uses_with(stand_in, replace_graph_outputs=True)
    graph.inputs.append(fed)
