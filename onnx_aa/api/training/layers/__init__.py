"""Takes a model's layers out of its graph, so that a library's own can run in their place.

`patterns` recognises the layers, and `sites` says what the file stores for each and where it was in
the exported module. This module turns those into plain data and replaces their nodes by the ones of
`calls`. `origins` records which stored tensor each parameter is, and writes it back.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnx_aa import load
from onnx_aa.api.training.layers.calls import DOMAIN
from onnx_aa.api.training.layers.origins import Origin, origin_of
from onnx_aa.api.training.layers.patterns import find_sites
from onnx_aa.api.training.layers.sites import (
    Path,
    Site,
    Tensor,
    Tensors,
    distinct,
    first_call,
    owners,
    paths_of,
    weight_path,
)
from onnx_aa.api.training.split import Split, is_used, remove_unused
from onnx_aa.core import transfer
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import HostArray
from onnx_aa.dispatch.registry import Kernels
from onnx_aa.load import nodes
from onnx_aa.passes.survey import survey_types


class Layer(NamedTuple):
    kind: str
    arguments: dict[str, Any]
    tensors: dict[str, Tensor]
    """Layers that are tied have the very same."""
    is_transposed: bool
    """It is a Linear whose weight is the transpose of that tensor."""
    stays_in_eval: bool


@dataclass
class Layout:
    """The layers, and the weights that the graph still reads, with their dotted paths."""

    layers: dict[str, Layer] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """For each of the graph's weights: its path."""
    origins: list[Origin] = field(default_factory=list)
    twins: dict[str, str] = field(default_factory=dict)
    """For a layer that only equals an earlier one: the path of that."""


def take_layers(split: Split, kernels: Kernels, limits: Limits) -> Layout:
    """Change the model, and leave only the weights that it still reads in `split`."""
    graph, weights = split.model.graph, split.weights()
    known = Tensors(split.model, survey_types(split.model, kernels, limits), weights)
    sites = _tieable(find_sites(known))
    wanted = dict(zip(sites, paths_of(sites), strict=True))
    firsts, twins = _gather(wanted)
    layers = [*firsts, *(calls for calls, _ in twins)]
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
    held = [(calls[0], *item) for calls in layers for item in calls[0].tensors.items()]
    shared: dict[str, tuple[Site, str]] = {}
    for site, name, tensor in sorted(held, key=lambda item: bool(item[2].alias)):
        if tensor.key in remaining and tensor.is_tied_by_key:
            shared.setdefault(tensor.key, (site, name))
    own = {key: weight_path(key, reader) for key, reader in remaining.items() if key not in shared}
    kinds = [(wanted[calls[0]], calls[0].kind) for calls in layers]
    paths = iter(distinct(kinds[: len(firsts)], list(own.values()), kinds[len(firsts) :]))
    path_of = {site: path for calls, path in zip(firsts, paths, strict=False) for site in calls}
    layout = Layout(places=dict(zip(own, paths, strict=False)))
    for (calls, first), path in zip(twins, paths, strict=True):
        path_of.update(dict.fromkeys(calls, path))
        layout.twins[path] = path_of[first]

    tied = _tied({calls[0]: wanted[calls[0]] for calls in layers})
    layout.layers = {path_of[site]: tied[site] for site in sites if site in tied}
    layout.places |= {key: f"{path_of[site]}.{name}" for key, (site, name) in shared.items()}
    for (site, name), origin in origins.items():
        layout.origins.append(origin._replace(path=f"{path_of[site]}.{name}"))
    for site, caller in callers.items():
        caller.attributes["path"] = ir.AttrString("path", path_of[site])
    graph.opset_imports[DOMAIN] = 1
    load.record_versions(graph)
    return layout


def misread_key(split: Split, params: Mapping[str, Any], is_torchs: bool) -> str | None:
    """Return a key by which a dict may be that of a module with layers, and would be saved wrongly.

    Nothing but its values tells a square matrix from its transpose. A dict of torch's tensors must
    be clearly the model's, and any other is taken for that unless it is clearly not.
    """
    stored, layout = split.weights(), take_layers(split, {}, Limits())
    own = {origin.path: origin for origin in layout.origins if origin.key == origin.path}
    given = {key: transfer.to_numpy(params[key]) for key in own.keys() & params.keys()}
    if params.keys() - {*own, *layout.places.values()} or any(
        x.shape != own[key].shape for key, x in given.items()
    ):
        return None
    for origin in layout.origins if is_torchs else ():
        path, _, name = origin.path.rpartition(".")
        tied = layout.layers[path].tensors[name].key
        is_stale = tied in given and origin.key not in params and origin.key != tied
        if is_stale and not np.array_equal(given[str(tied)], stored[str(tied)]):
            return tied  # The exporter's copy of it would keep its old values.
    square = [
        key
        for key, x in sorted(given.items())
        if own[key].is_stored_transposed and x.shape == x.T.shape and not np.array_equal(x, x.T)
    ]
    near = sum(_distance(given[key], stored[key]) for key in square)
    far = sum(_distance(given[key], stored[key].T) for key in square)
    return square[0] if square and (2 * near >= far if is_torchs else 4 * far < near) else None


def _distance(one: HostArray, other: HostArray) -> float:
    """Return one less the correlation of two tensors' elements."""
    a, b = (x.astype(np.float64).ravel() for x in (one, other))
    a, b = a - a.mean(), b - b.mean()
    return float(1 - a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1))


def _linear_last(sites: Iterable[Site]) -> list[Site]:
    """Return the order in which layers claim a shared tensor. Only a Linear can transpose one."""
    return sorted(sites, key=lambda site: site.kind == "Linear")


def _tieable(sites: Sequence[Site]) -> list[Site]:
    """Leave out the sites that need another layer's tensor in a form that torch cannot share."""
    forms: dict[object, tuple[object, ...]] = {}

    def agrees(site: Site, tensor: Tensor) -> bool:
        form = forms.setdefault(tensor.source, tensor.form)
        is_matrix = site.kind == "Linear" and form[:2] == tensor.form[:2] and form[1] == 2
        return is_matrix or form == tensor.form

    kept = {
        site
        for site in _linear_last(sites)
        if all(agrees(site, tensor) for tensor in site.tensors.values() if tensor.is_tied_by_key)
    }
    return [site for site in sites if site in kept]


def _gather(paths: Mapping[Site, Path]) -> tuple[list[list[Site]], list[tuple[list[Site], Site]]]:
    """Return the calls of each layer. Those that only equal an earlier one come apart, with it."""
    firsts: list[list[Site]] = []
    twins: dict[object, tuple[list[Site], Site]] = {}
    by_values: dict[object, list[list[Site]]] = {}
    for site, path in paths.items():
        tensors = site.tensors.values()
        values = tuple(tensor.fingerprint() for tensor in tensors)
        is_telling = bool(tensors) and not site.tensors["weight"].is_uniform
        candidates = by_values.get((path, values), []) if path or is_telling else []
        if is_telling and not any(owners(site)):
            candidates = [*candidates, *by_values.get((first_call(path), values), [])]
        calls = next((calls for calls in candidates if _are_equal(calls[0], site)), [])
        if not calls:
            firsts.append(calls)
            by_values.setdefault((path, values), []).append(calls)
        elif not all(
            # An exporter may copy a parameter for each call of its module.
            one.source == other.source or (path and (one.is_copy() or other.is_copy()))
            for one, other in zip(tensors, calls[0].tensors.values(), strict=True)
        ):
            sources = (calls[0], *(tensor.source for tensor in tensors))
            calls, _ = twins.setdefault(sources, ([], calls[0]))
        calls.append(site)
    return firsts, list(twins.values())


def _are_equal(one: Site, other: Site) -> bool:
    def outline(site: Site) -> object:
        return site.kind, site.arguments, site.stays_in_eval, list(site.tensors)

    return outline(one) == outline(other) and all(
        np.array_equal(tensor.array, other.tensors[name].array)
        for name, tensor in one.tensors.items()
    )


def _tied(paths: Mapping[Site, Path]) -> dict[Site, Layer]:
    """Return each site's layer, with one object for the tensors that are one parameter."""
    tables: dict[object, list[tuple[Path, Tensor]]] = {}
    first: dict[object, Tensor] = {}
    layers = {}
    for site in _linear_last(paths):
        tensors, path, weight = dict(site.tensors), paths[site], site.tensors.get("weight")
        owner = None
        if weight is not None and weight.is_tied_by_key:
            if site.kind == "Embedding":
                tables.setdefault(weight.fingerprint(), []).append((path, weight))
            elif site.kind == "Linear" and weight.is_copy():
                weight = tensors["weight"] = _table_of(weight, path, tables)
            owner = weight.source, weight.form
        for name, tensor in tensors.items():
            if tensor.is_tied_by_key and name in ("weight", "bias"):
                tensors[name] = first.setdefault(tensor.source, tensor)
            elif owner:  # Exporters merge fresh biases and statistics, so those follow the weight.
                tensors[name] = first.setdefault((owner, name, tensor.source), tensor)
        is_transposed = weight is not None and weight.form != tensors["weight"].form
        layers[site] = Layer(site.kind, site.arguments, tensors, is_transposed, site.stays_in_eval)
    return layers


def _table_of(
    copy: Tensor, path: Path, tables: Mapping[object, list[tuple[Path, Tensor]]]
) -> Tensor:
    """Return the nearest embedding table that an exporter may have copied, or else the copy."""
    equal = (
        x for x in tables.get(copy.fingerprint(), ()) if np.array_equal(x[1].array, copy.array)
    )

    def agreement(table: tuple[Path, Tensor]) -> list[bool]:
        return [one == other for one, other in zip(table[0], path, strict=False)]

    return max(equal, key=agreement, default=((), copy))[1]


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
    graph, groups = split.model.graph, (split.parameters, split.statistics, split.constants)
    remove_unused(graph)
    keys = split.weights().keys()
    unread = {str(v.name) for v in graph.inputs if v.name in keys and not is_used(v)}
    graph.inputs[:] = [value for value in graph.inputs if value.name not in unread]
    for group in groups:
        for key in unread & group.keys():
            del group[key]
    return {str(v.name): next(iter(v.consumers()), None) for v in graph.inputs if v.name in keys}
