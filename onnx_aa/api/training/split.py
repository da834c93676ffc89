"""Cuts a model down to the part that is wanted, and makes its weights inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_aa import load
from onnx_aa.api.training.keys import tensors_by_key
from onnx_aa.api.training.modes import STATISTICS, trains
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import FLOATS, HostArray, tensor_to_numpy, to_ir_type
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.dispatch.parameters import Role
from onnx_aa.load import ModelSource, nodes, structure
from onnx_aa.passes.sizes import FloatSizes
from onnx_aa.passes.survey import Survey, survey_types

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
        replacement = fed
        if value.is_graph_output() and (owner is not graph or value.name != key):
            # A subgraph cannot return a value of an enclosing graph as it is.
            replacement = ir.Value(name=f"{value.name}/output", type=value.type)
            copy = ir.Node("", "Identity", [fed], outputs=[replacement], name="")
            owner.insert_before(owner[0], copy) if len(owner) else owner.append(copy)
        value.replace_all_uses_with(replacement, replace_graph_outputs=True)
    graph.inputs.append(fed)


Names = str | Sequence[str] | None


def cut(graph: ir.Graph, inputs: Names, outputs: Names, survey: Survey) -> None:
    """Change a graph in place. `survey` knows its types."""
    made = (value for node in graph for value in node.outputs)
    values = {v.name: v for v in [*graph.inputs, *graph.initializers.values(), *made] if v.name}
    if outputs is not None:
        graph.outputs[:] = _find(values, outputs, "outputs")
    given = [value for value in graph.inputs if not value.is_initializer()]
    if inputs is not None:
        chosen = [_as_input(graph, value, survey) for value in _find(values, inputs, "inputs")]
        graph.inputs[:] = chosen
    remove_unused(graph)
    missing = [v.name for v in given if not v.is_graph_input() and is_used(v)]
    if missing:
        raise InvalidArgumentError(
            f"inputs={inputs!r} are not enough: the outputs also depend on {missing}. Add those to "
            "`inputs`, or choose other `outputs`."
        )


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def remove_unused(graph: ir.Graph) -> None:
    for node in reversed(list(graph)):
        is_needed = any(map(is_used, node.outputs))
        for body in nodes.subgraphs(node).values():
            if not is_needed:
                body.outputs.clear()
            remove_unused(body)
        if not is_needed:
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]


def _find(values: dict[str, ir.Value], names: str | Sequence[str], option: str) -> list[ir.Value]:
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in values:
            raise InvalidArgumentError(
                f'{option}= names "{name}", which is no value of the main graph.'
                f"{did_you_mean(str(name), list(values))} Name an input, weight or node output."
            )
    if len(set(names)) < len(names) or (option == "outputs" and not names):
        raise InvalidArgumentError(f"{option}={names!r}: name each value that you want, once.")
    return [values[name] for name in names]


def _as_input(graph: ir.Graph, value: ir.Value, survey: Survey) -> ir.Value:
    if value.producer() is None and not value.is_initializer():
        return value
    type_ = value.const_value.dtype if value.const_value else survey.types.get(value)
    # No shape: what exporters note about inner values is often only true of their example.
    fed = ir.Value(name=value.name, type=to_ir_type(type_))
    value.replace_all_uses_with(fed, replace_graph_outputs=True)
    value.name = f"{value.name} before the cut"
    return fed
