"""Replaces a model's layers by calls, and says what a module needs in order to run them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_aa import load
from onnx_aa.api.training.layers.calls import DOMAIN
from onnx_aa.api.training.layers.origins import Origin, origin_of
from onnx_aa.api.training.layers.paths import (
    Path,
    distinct,
    first_call,
    owners,
    paths_of,
    weight_path,
)
from onnx_aa.api.training.layers.patterns import find_sites
from onnx_aa.api.training.layers.sites import Site, Tensor, Tensors
from onnx_aa.api.training.split import Split, is_used, remove_unused
from onnx_aa.core.limits import Limits
from onnx_aa.dispatch.registry import Kernels
from onnx_aa.load import nodes
from onnx_aa.passes.survey import survey_types


class Layer(NamedTuple):
    kind: str
    arguments: dict[str, Any]
    tensors: dict[str, Tensor]
    """Layers that are tied have the very same."""
    stays_in_eval: bool


@dataclass
class Layout:
    """The layers, and the weights that the graph still reads, with their dotted paths."""

    layers: dict[str, Layer] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """For each of the graph's weights: its path."""
    borrowed: dict[str, tuple[bool, tuple[int, ...]]] = field(default_factory=dict)
    """For those that are a layer's: whether the graph has them transposed, and in what shape."""
    origins: list[Origin] = field(default_factory=list)


def take_layers(split: Split, kernels: Kernels, limits: Limits) -> Layout:
    """Change the model, and leave only the weights that it still reads in `split`."""
    graph, weights = split.model.graph, split.parameters | split.statistics
    sites = find_sites(Tensors(split.model, survey_types(split.model, kernels, limits), weights))
    layers = _gather(sites)
    origins = {
        (site, name): origin_of(tensor, weights)
        for site in sites
        for name, tensor in site.tensors.items()
    }
    callers = {site: _insert_call(site) for site in sites}
    for site, caller in callers.items():
        _redirect_uses(site, caller)
    remaining = _drop_unread_weights(split)

    # A weight that a layer has, and other nodes read too, stays one parameter.
    lent = {
        tensor.key: (calls[0], name)
        for _, calls in reversed(layers)
        for name, tensor in calls[0].tensors.items()
        if tensor.key in remaining and not tensor.is_uniform
    }
    own = {key: weight_path(key, reader) for key, reader in remaining.items() if key not in lent}
    paths = distinct([(path, calls[0].kind) for path, calls in layers], list(own.values()))
    path_of = {
        site: path for (_, calls), path in zip(layers, paths, strict=False) for site in calls
    }

    layout = Layout(places=dict(zip(own, paths[len(layers) :], strict=True)))
    for site, tensors in _tied([calls[0] for _, calls in layers]):
        layout.layers[path_of[site]] = Layer(site.kind, site.arguments, tensors, site.stays_in_eval)
    for key, (site, name) in lent.items():
        layout.places[str(key)] = f"{path_of[site]}.{name}"
        layout.borrowed[str(key)] = site.tensors[name].is_stored_transposed, weights[str(key)].shape
    for (site, name), origin in origins.items():
        layout.origins.append(origin._replace(path=f"{path_of[site]}.{name}"))
    for site, caller in callers.items():
        caller.attributes["path"] = ir.AttrString("path", path_of[site])
    graph.opset_imports[DOMAIN] = 1
    load.record_versions(graph)
    return layout


def _gather(sites: Sequence[Site]) -> list[tuple[Path, list[Site]]]:
    """The calls of each layer."""
    layers: list[tuple[Path, list[Site]]] = []
    by_path: dict[Path, list[list[Site]]] = {}
    for site, path in zip(sites, paths_of(sites), strict=True):
        is_telling = bool(site.tensors) and not site.tensors["weight"].is_uniform
        candidates = by_path.get(path, []) if path or is_telling else []
        if is_telling and not any(owners(site)):
            candidates = [*candidates, *by_path.get(first_call(path), [])]
        calls = next((calls for calls in candidates if _are_alike(calls[0], site)), [])
        if not calls:
            layers.append((path, calls))
            by_path.setdefault(path, []).append(calls)
        calls.append(site)
    return layers


def _are_alike(one: Site, other: Site) -> bool:
    def outline(site: Site) -> object:
        return site.kind, site.arguments, site.stays_in_eval, list(site.tensors)

    return outline(one) == outline(other) and all(
        np.array_equal(tensor.array, other.tensors[name].array)
        for name, tensor in one.tensors.items()
    )


def _tied(layers: Sequence[Site]) -> Iterator[tuple[Site, dict[str, Tensor]]]:
    """Each layer's tensors, with the same object for those that were one parameter.

    Exporters also merge tensors that are merely equal, and copy a tied one to transpose it.
    """
    tables = [site.tensors["weight"] for site in layers if site.kind == "Embedding"]
    first: dict[object, Tensor] = {}

    def identity(tensor: Tensor) -> object:
        return tensor.key, tensor.name, tensor.is_stored_transposed, tensor.array.shape

    for site in layers:
        tensors, weight = site.tensors, site.tensors.get("weight")
        if weight is not None and weight.key and not weight.is_uniform:
            if site.kind == "Linear":
                equal = (t for t in tables if t.key and np.array_equal(t.array, weight.array))
                tensors = tensors | {"weight": next(equal, weight)}
            owner = identity(tensors["weight"])
            tensors = {
                name: first.setdefault((owner, name, identity(tensor)), tensor)
                for name, tensor in tensors.items()
            }
        yield site, tensors


def _insert_call(site: Site) -> ir.Node:
    last, inputs, added = site.y.producer(), [site.x], []
    assert last is not None and last.graph is not None
    if site.quantized_by is not None:
        added.append(ir.node("DequantizeLinear", site.quantized_by.outputs, version=13))
        inputs = [added[0].outputs[0]]
    if site.call == "Embedding":
        like = ir.tensor(np.zeros((), site.tensors["weight"].array.dtype))
        added.append(ir.node("Constant", [], {"value": like}, version=13))
        inputs.append(added[0].outputs[0])
    for node in added:
        node.outputs[0].name = f"{site.y.name}/input"
    name = nodes.node_name(site.node)
    caller = ir.node(site.call, inputs, site.attributes, domain=DOMAIN, name=name)
    last.graph.insert_after(last, [*added, caller])
    return caller


def _redirect_uses(site: Site, caller: ir.Node) -> None:
    old, (new,) = site.y, caller.outputs
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name, new.type, new.shape = old.name, old.type, old.shape
    if site.bias_sum is not None:
        add, index = site.bias_sum
        add.op_type = "Identity"
        add.replace_input_with(0, add.inputs[index])
        add.resize_inputs(1)


def _drop_unread_weights(split: Split) -> dict[str, ir.Node | None]:
    """Return the others, each with a node that reads it."""
    graph, readers = split.model.graph, {}
    remove_unused(graph)
    for value in list(graph.inputs):
        key = str(value.name)
        group = split.parameters if key in split.parameters else split.statistics
        if key in group and is_used(value):
            readers[key] = next(iter(value.consumers()), None)
        elif key in group:
            graph.inputs.remove(value)
            del group[key]
    return readers
