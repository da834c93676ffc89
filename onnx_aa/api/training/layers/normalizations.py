"""Recognises normalisations, whole or spelt out, and Dropout."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from onnx_aa.api.training.cut import is_used
from onnx_aa.api.training.layers.site import Site, is_per_channel
from onnx_aa.api.training.layers.tensors import Tensor, Tensors, is_whole_shape
from onnx_aa.api.training.modes import constant_input, trains
from onnx_aa.core.libraries import host
from onnx_aa.passes.rewrites import Folder, draft, normalization
from onnx_aa.passes.rewrites.simplifier import Simplifier

_LAYER_NORM, _RMS_NORM = draft.fused("LayerNorm"), draft.fused("RMSNorm")
_RULES = (
    (("Mul", "Div"), normalization.rms_norm),
    ((_RMS_NORM,), normalization.layer_norm),
    (("Add", "Mul"), normalization.scale_and_bias),
)


def layer_norm(known: Tensors, node: ir.Node) -> Site | None:
    """LayerNormalization, and the operators for RMS normalisation."""
    tensors = _tensors(known, node, "weight", "bias")
    if tensors is None:
        return None
    kind = "LayerNorm" if node.op_type == "LayerNormalization" else "RMSNorm"
    site, axis = (
        Site.at(node, kind, tensors, eps=_epsilon(node)),
        node.attributes.get_int("axis", -1),
    )
    end = 0 if axis < 0 else known.rank(site.x) or 0
    return _over_last_axes(known, site, tuple(range(axis, end)))


def spelt_out(known: Tensors) -> Iterator[Site]:
    """The layer and RMS normalisations that the rewrites would fuse."""
    graph, survey = known.model.graph, known.survey
    if not any(node.op_type == "ReduceMean" for node in graph.all_nodes()):
        return
    folder = Folder(host(), survey.constants, survey.limits)
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    copy = Simplifier(survey, folder, ()).copy(graph, inputs, list(graph.outputs))
    copy.prune()
    for node in copy.all_nodes():
        for ops, rule in _RULES:
            if node.op in ops:
                rule(node)
    copy.prune()
    for node in copy.all_nodes():
        if node.op in (_LAYER_NORM, _RMS_NORM) and (site := _fused_site(known, node)):
            yield site


def _fused_site(known: Tensors, node: draft.Node) -> Site | None:
    parts = list(_leaves(node))
    tensors = {}
    for name, value in zip(("weight", "bias"), node.inputs[1:], strict=True):
        part = next((part for part in parts if value is not None and value in part.inputs), None)
        if part is not None and (tensor := known.read(part.source, part.inputs.index(value))):
            tensors[name] = tensor
    kind, site = "LayerNorm" if node.op == _LAYER_NORM else "RMSNorm", None
    has_bias = node.inputs[2] is not None
    if "weight" in tensors and has_bias == ("bias" in tensors):
        site = Site.at(parts[0].source, kind, tensors, eps=node.attribute("epsilon"))
        site.y = parts[-1].source.outputs[0]
        site = _over_last_axes(known, site, node.attribute("axes"))
    # What was added may be no bias of the layer's.
    return _fused_site(known, node.parts[0]) if site is None and has_bias else site


def _leaves(node: draft.Node) -> Iterator[draft.Node]:
    for part in node.parts:
        yield from _leaves(part) if part.parts else [part]


def _over_last_axes(known: Tensors, site: Site, axes: tuple[int, ...]) -> Site | None:
    shape = site.tensors["weight"].array.shape
    end = (known.rank(site.x) or 0) if axes and axes[0] >= 0 else 0
    # A weight of size 1 may be meant to broadcast.
    fits = axes == tuple(range(end - len(shape), end)) and min(shape, default=0) > 1
    if not fits or any(tensor.array.shape != shape for tensor in site.tensors.values()):
        return None
    types = {known.survey.type_of(value) for value in (site.x, site.y)}
    site.arguments["normalized_shape"] = shape
    return None if len(types) > 1 or (site.kind == "RMSNorm" and "bias" in site.tensors) else site


def batch_norm(known: Tensors, node: ir.Node) -> Site | None:
    tensors = _tensors(known, node, "weight", "bias", "running_mean", "running_var")
    if tensors is None or not node.attributes.get_int("spatial", 1):
        return None
    momentum = round(1 - node.attributes.get_float("momentum", 0.9), 7)
    site = Site.at(node, "BatchNorm", tensors, eps=_epsilon(node), momentum=momentum)
    site.rests = not trains(node, known.model.opset_imports)
    return _by_channel(known, site, {2: "1d", 3: "1d", 4: "2d", 5: "3d"})


def instance_norm(known: Tensors, node: ir.Node) -> Site | None:
    if (site := _spelt_out_group_norm(known, node)) is not None:
        return site
    if (tensors := _tensors(known, node, "weight", "bias")) is None:
        return None
    site = Site.at(node, "InstanceNorm", tensors, eps=_epsilon(node), affine=True)
    return _by_channel(known, site, {3: "1d", 4: "2d", 5: "3d"})


def _by_channel(known: Tensors, site: Site, suffixes: dict[int, str]) -> Site | None:
    shape, *others = {tensor.array.shape for tensor in site.tensors.values()}
    if others or len(shape) != 1:
        return None
    site.arguments["num_features"] = shape[0]
    if suffix := suffixes.get(known.rank(site.x) or 0):
        return replace(site, kind=site.kind + suffix)
    return replace(site, kind=site.kind + "1d", call="Flattened")


def group_norm(known: Tensors, node: ir.Node) -> Site | None:
    tensors = _tensors(known, node, "weight", "bias")
    # Before opset 21, the channels of a group share their weights.
    if tensors is None or known.survey.calls[node].operator.opset < 21:
        return None
    return _in_groups(node, tensors, node.attributes.get_int("num_groups", 0))


def _spelt_out_group_norm(known: Tensors, node: ir.Node) -> Site | None:
    """Reshape, an InstanceNormalization of each group, Reshape, Mul and Add."""
    split = known.maker(node.inputs[0], "Reshape")
    ones, zeros = map(known.evaluate, node.inputs[1:])
    if split is None or ones is None or zeros is None or (ones != 1).any() or zeros.any():
        return None
    chain = [(node, 0)]
    for op in ("Reshape", "Mul", "Add"):
        if (reader := known.only_reader(chain[-1][0].outputs[0])) is None or known.op(
            reader[0]
        ) != op:
            return None
        chain.append(reader)
    x, sizes = split.inputs[0], known.evaluate(split.inputs[-1])
    weight, bias = (known.read(reader, 1 - index) for reader, index in chain[2:])
    if x is None or sizes is None or weight is None or bias is None:
        return None
    shape, channels = known.shape(x), weight.array.size
    if (
        shape is None
        or len(shape) < 2
        or sizes.tolist() not in ([n, ones.size, -1] for n in (0, shape[0]))
    ):
        return None
    fits = all(is_per_channel(t.array.shape, channels, len(shape)) for t in (weight, bias))
    if not fits or channels == 1 or not _is_shape_of(known, chain[1][0].inputs[-1], x):
        return None
    site = _in_groups(node, {"weight": weight.flat(), "bias": bias.flat()}, ones.size)
    return site and replace(site, x=x, y=chain[-1][0].outputs[0])


def _is_shape_of(known: Tensors, sizes: ir.Value | None, x: ir.Value) -> bool:
    if (measure := known.maker(sizes, "Shape")) is not None and measure.inputs[0] is not None:
        return is_whole_shape(measure) and known.original(measure.inputs[0]) is known.original(x)
    fixed = known.evaluate(sizes)
    return fixed is not None and fixed.tolist() == list(known.shape(x) or ())


def _in_groups(node: ir.Node, tensors: dict[str, Tensor], groups: int) -> Site | None:
    channels = tensors["weight"].array.size
    if (
        groups < 1
        or channels % groups
        or any(t.array.shape != (channels,) for t in tensors.values())
    ):
        return None
    return Site.at(
        node, "GroupNorm", tensors, num_groups=groups, num_channels=channels, eps=_epsilon(node)
    )


def dropout(known: Tensors, node: ir.Node) -> Site | None:
    """One with a seed of its own, or whose ratio or mode is fed, stays a node."""
    is_fed = any(v and constant_input(node, i) is None for i, v in enumerate(node.inputs[1:], 1))
    if is_fed or "seed" in node.attributes or any(map(is_used, node.outputs[1:])):
        return None
    given = constant_input(node, 1)
    ratio = node.attributes.get_float("ratio", 0.5) if given is None else given.numpy().flat[0]
    site = Site.at(node, "Dropout", {}, p=round(float(ratio), 7))
    site.rests = not trains(node, known.model.opset_imports)
    return site if 0 <= ratio < 1 else None


def _tensors(known: Tensors, node: ir.Node, *names: str) -> dict[str, Tensor] | None:
    """The inputs after the first, if they are all weights of its type and one output is used."""
    given = {name: i for i, name in enumerate(names, 1) if any(node.inputs[i : i + 1])}
    tensors = {name: found for name, i in given.items() if (found := known.read(node, i))}
    types = {known.survey.type_of(value) for value in filter(None, node.inputs)}
    is_plain = tensors and len(tensors) == len(given) and len(types) == 1
    return tensors if is_plain and not any(map(is_used, node.outputs[1:])) else None


def _epsilon(node: ir.Node) -> float:
    return float(f"{node.attributes.get_float('epsilon', 1e-5):.7g}")
