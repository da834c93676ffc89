"""Recognises the nodes of each kind of layer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import numpy as np
import onnx_ir as ir

from onnx_aa.api.training.layers.sites import (
    Site,
    Tensor,
    Tensors,
    is_per_channel,
    is_whole_shape,
    scope_of,
)
from onnx_aa.api.training.modes import constant_input, trains
from onnx_aa.api.training.split import is_used
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import NUMPY_DTYPES, HostArray, element_type
from onnx_aa.load import nodes
from onnx_aa.passes.rewrites import NORMALIZATIONS, Folder, sweep
from onnx_aa.passes.rewrites.formulas import LAYER_NORM, RMS_NORM
from onnx_aa.passes.rewrites.graph import Operation, Part, all_nodes
from onnx_aa.passes.rewrites.simplifier import Simplifier

_NBITS_BIAS = 5


def matmul(known: Tensors, node: ir.Node) -> Site | None:
    weight = known.read(node, 1)
    if weight is None or weight.array.ndim != 2:
        return None
    return _with_later_bias(known, _linear(node, weight.transposed()))


def gemm(known: Tensors, node: ir.Node) -> Site | None:
    weight, given = known.read(node, 1), node.attributes
    factors = {given.get_float("alpha", 1.0), given.get_float("beta", 1.0)}
    if weight is None or weight.array.ndim != 2 or factors != {1} or given.get_int("transA"):
        return None
    site = _linear(node, weight if given.get_int("transB") else weight.transposed())
    return _with_bias(known, site, 2)


def packed_matmul(known: Tensors, node: ir.Node) -> Site | None:
    """MatMulNBits and MatMulBnb4, whose product with the identity is their weight."""
    depth = node.attributes.get_int("K" if node.attributes.get_int("transB", 1) else "N", 0)
    dtype = NUMPY_DTYPES[element_type(known.survey.type_of(node.outputs[0]))]
    array = known.run(node, np.eye(max(depth, 0), dtype=dtype), zeroed=_NBITS_BIAS)
    if array is None or not array.size:
        return None
    return _with_bias(known, _linear(node, _unpacked(array, node, node)), _NBITS_BIAS)


def integer_matmul(known: Tensors, node: ir.Node) -> Site | None:
    """Cast(MatMulInteger(q, w)) * (q's scale * w's scale), as dynamic quantisation writes it."""
    quantize = known.producer(node.inputs[0], "DynamicQuantizeLinear")
    cast = known.only_reader(node.outputs[0], "Cast")
    product = cast and known.only_reader(cast[0].outputs[0], "Mul")
    if quantize is None or product is None:
        return None
    root, (_, scale, zero_point) = product[0], quantize.outputs
    scales = known.producer(root.inputs[1 - product[1]], "Mul")
    if scales is None or scale not in scales.inputs or zero_point not in node.inputs[2:3]:
        return None
    steps, units = map(known.evaluate, (node.inputs[1], scales.inputs[scales.inputs[0] is scale]))
    offsets = known.evaluate(node.inputs[3]) if any(node.inputs[3:]) else np.int8(0)
    if steps is None or units is None or offsets is None or steps.ndim != 2:
        return None
    if not {units.shape, offsets.shape} <= {(), (1,), steps.shape[1:]}:
        return None
    array = (steps.astype(units.dtype) - offsets) * units
    site = _linear(node, _unpacked(array, node, root, quantize))
    site.y, site.quantized_by = root.outputs[0], quantize
    return _with_later_bias(known, site)


def _unpacked(
    array: HostArray, node: ir.Node, root: ir.Node, quantize: ir.Node | None = None
) -> Tensor:
    """The weight of a quantised product, which begins at `node` and ends at `root`."""
    operands = quantize.outputs if quantize else node.inputs[:1]
    names = tuple(str(value and value.name) for value in operands)
    name = str(node.inputs[1] and node.inputs[1].name)
    return Tensor(array, root, 1, array.shape, None, name, operands=names).transposed()


def _linear(node: ir.Node, weight: Tensor) -> Site:
    width, depth = weight.array.shape
    return Site.at(node, "Linear", {"weight": weight}, in_features=depth, out_features=width)


def conv(known: Tensors, node: ir.Node) -> Site | None:
    weight, given = known.read(node, 1), node.attributes
    if weight is None or not 3 <= weight.array.ndim <= 5:
        return None
    first, second, *kernel = weight.array.shape
    rank, groups = len(kernel), given.get_int("group", 1)
    strides, dilations = (tuple(given.get_ints(n) or [1] * rank) for n in ("strides", "dilations"))
    auto_pad = given.get_string("auto_pad") or "NOTSET"
    pads = tuple((given.get_ints("pads") if auto_pad == "NOTSET" else None) or [0] * 2 * rank)
    is_valid = len(strides) == len(dilations) == len(pads) / 2 == rank and min(pads) >= 0
    if not is_valid or groups < 1 or first % groups:
        return None
    site = Site.at(node, f"{node.op_type}{rank}d", {"weight": weight}, groups=groups)
    site.arguments.update(kernel_size=tuple(kernel), stride=strides, dilation=dilations)
    if node.op_type == "Conv":
        site.arguments.update(in_channels=second * groups, out_channels=first)
        _pad(site, auto_pad, pads)
    else:
        site.arguments.update(in_channels=first, out_channels=second * groups)
        if auto_pad.startswith("SAME") or "output_shape" in given or not _crop(site, pads):
            return None
    return _with_bias(known, site, 2)


def _pad(site: Site, auto_pad: str, pads: tuple[int, ...]) -> None:
    """torch's layers pad both sides alike. Any other padding is done before them."""
    kernel, strides, dilations = itemgetter("kernel_size", "stride", "dilation")(site.arguments)
    spans = tuple((size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True))
    site.arguments["padding"] = (0,) * len(kernel)
    if auto_pad.startswith("SAME"):
        if set(strides) != {1} or not all(span % 2 for span in spans):
            upper = int(auto_pad == "SAME_UPPER")
            site.call = "SamePadded"
            site.attributes = {"strides": strides, "spans": spans, "upper": upper}
            return
        pads = tuple(span // 2 for span in spans) * 2
    if pads[: len(kernel)] == pads[len(kernel) :]:
        site.arguments["padding"] = pads[: len(kernel)]
    else:
        site.call, site.attributes = "Padded", {"pads": pads}


def _crop(site: Site, pads: tuple[int, ...]) -> bool:
    """The same for a transposed convolution, if torch's layer can give at least its result."""
    strides = site.arguments["stride"]
    rank = len(strides)
    extras = site.node.attributes.get_ints("output_padding") or [0] * rank
    gains = [e + start - end for e, start, end in zip(extras, pads, pads[rank:], strict=False)]
    site.arguments.update(padding=pads[:rank], output_padding=tuple(max(g, 0) for g in gains))
    if min(gains) < 0:
        site.call, site.attributes = "Cropped", {"ends": [max(-gain, 0) for gain in gains]}
    return len(extras) == rank and all(g < stride for g, stride in zip(gains, strides, strict=True))


def embedding(known: Tensors, node: ir.Node) -> Site | None:
    weight, indices = known.read(node, 0), node.inputs[1]
    if weight is None or weight.array.ndim != 2 or node.attributes.get_int("axis") or not indices:
        return None
    if (fixed := known.evaluate(indices)) is not None and not fixed.ndim:  # One row of a matrix.
        return None
    count, width = weight.array.shape
    site = Site.at(node, "Embedding", {"weight": weight}, num_embeddings=count, embedding_dim=width)
    return replace(site, x=indices, call="Embedding", attributes={"count": count})


def _with_bias(known: Tensors, site: Site, index: int) -> Site | None:
    """With the node's own bias, which must be a weight too, or else with a later one."""
    if not any(site.node.inputs[index:]):
        return _with_later_bias(known, site)
    bias = known.read(site.node, index)
    if bias is None or not is_per_channel(bias.array.shape, _width(site), 2):
        return None
    site.tensors["bias"] = bias.flat()
    return site


def _with_later_bias(known: Tensors, site: Site) -> Site:
    reader, width = known.only_reader(site.y, "Reshape", "Add"), _width(site)
    is_linear = site.kind == "Linear"
    # TensorFlow multiplies the rows of a tensor as one matrix, and adds the bias afterwards.
    if is_linear and reader and known.op(reader[0]) == "Reshape" and not reader[1]:
        ends_alike = _last_size(known, reader[0].inputs[-1]) == width
        reader = known.only_reader(reader[0].outputs[0], "Add") if ends_alike else None
    if reader is None or known.op(reader[0]) != "Add" or "broadcast" in reader[0].attributes:
        return site
    (add, index), scope = reader, scope_of(site.node)
    bias = known.read(add, 1 - index)
    if bias is None or (scope and scope_of(add) not in ((), scope)):
        return site
    shape, rank = bias.array.shape, site.tensors["weight"].array.ndim
    if shape == (width,) if is_linear else is_per_channel(shape, width, rank):
        site.tensors["bias"], site.bias_sum = bias.flat(), reader
    return site


def _width(site: Site) -> int:
    return int(site.arguments.get("out_features") or site.arguments["out_channels"])


def _last_size(known: Tensors, shape: ir.Value | None) -> int | None:
    if (producer := known.producer(shape, "Cast", "Concat")) is not None:
        return _last_size(known, producer.inputs[-1])
    sizes = known.evaluate(shape)
    return None if sizes is None or not sizes.size else int(sizes.flat[-1])


def layer_norm(known: Tensors, node: ir.Node) -> Site | None:
    """LayerNormalization, and the operators for RMS normalisation."""
    tensors = _tensors(known, node, "weight", "bias")
    if tensors is None:
        return None
    kind = "LayerNorm" if node.op_type == "LayerNormalization" else "RMSNorm"
    site = Site.at(node, kind, tensors, eps=_epsilon(node))
    axis = node.attributes.get_int("axis", -1)
    end = 0 if axis < 0 else known.rank(site.x) or 0
    return _over_last_axes(known, site, tuple(range(axis, end)))


def decomposed(known: Tensors) -> Iterator[Site]:
    """The layer and RMS normalisations that the rewrites would fuse."""
    graph, survey = known.model.graph, known.survey
    if not any(node.op_type == "ReduceMean" for node in graph.all_nodes()):
        return
    folder = Folder(host(), survey.constants, survey.limits)
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    copy = Simplifier(survey, folder, ()).run(graph, inputs, graph.outputs)
    sweep(copy, NORMALIZATIONS)
    for node in all_nodes(copy):
        if node.op in (LAYER_NORM, RMS_NORM) and (site := _fused_site(known, node.operation)):
            yield site


def _fused_site(known: Tensors, norm: Operation) -> Site | None:
    parts = list(_leaves(norm))
    tensors = {}
    for name, value in zip(("weight", "bias"), norm.parameters[1:], strict=True):
        part = next((part for part in parts if value is not None and value in part.inputs), None)
        if part and (tensor := known.read(part.operation.source, part.inputs.index(value))):
            tensors[name] = tensor
    kind, site = "LayerNorm" if norm.op == LAYER_NORM else "RMSNorm", None
    has_bias = norm.parameters[2] is not None
    if "weight" in tensors and has_bias == ("bias" in tensors):
        site = Site.at(parts[0].operation.source, kind, tensors, eps=norm.attribute("epsilon"))
        site.y = parts[-1].operation.source.outputs[0]
        site = _over_last_axes(known, site, norm.attribute("axes"))
    # What was added may be no bias of the layer's.
    return _fused_site(known, norm.parts[0].operation) if site is None and has_bias else site


def _leaves(operation: Operation) -> Iterator[Part]:
    for part in operation.parts:
        yield from _leaves(part.operation) if part.operation.parts else [part]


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
    site.stays_in_eval = not trains(node, known.model.opset_imports)
    return _by_channel(known, site, {2: "1d", 3: "1d", 4: "2d", 5: "3d"})


def instance_norm(known: Tensors, node: ir.Node) -> Site | None:
    if (site := _decomposed_group_norm(known, node)) is not None:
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


def _decomposed_group_norm(known: Tensors, node: ir.Node) -> Site | None:
    """Reshape, an InstanceNormalization of each group, Reshape, Mul and Add."""
    split = known.producer(node.inputs[0], "Reshape")
    ones, zeros = map(known.evaluate, node.inputs[1:])
    if split is None or ones is None or zeros is None or (ones != 1).any() or zeros.any():
        return None
    chain = [(node, 0)]
    for op in ("Reshape", "Mul", "Add"):
        if (reader := known.only_reader(chain[-1][0].outputs[0], op)) is None:
            return None
        chain.append(reader)
    x, sizes = split.inputs[0], known.evaluate(split.inputs[-1])
    weight, bias = (known.read(reader, 1 - index) for reader, index in chain[2:])
    if x is None or sizes is None or weight is None or bias is None:
        return None
    shape, channels = list(known.shape(x) or ()), weight.array.size
    if len(shape) < 2 or sizes.tolist() not in ([n, ones.size, -1] for n in (0, shape[0])):
        return None
    fits = all(is_per_channel(t.array.shape, channels, len(shape)) for t in (weight, bias))
    if not fits or channels == 1 or not _is_shape_of(known, chain[1][0].inputs[-1], x):
        return None
    site = _in_groups(node, {"weight": weight.flat(), "bias": bias.flat()}, ones.size)
    return site and replace(site, x=x, y=chain[-1][0].outputs[0])


def _is_shape_of(known: Tensors, sizes: ir.Value | None, x: ir.Value) -> bool:
    if (measure := known.producer(sizes, "Shape")) is not None and measure.inputs[0] is not None:
        return is_whole_shape(measure) and known.original(measure.inputs[0]) is known.original(x)
    fixed = known.evaluate(sizes)
    return fixed is not None and fixed.tolist() == list(known.shape(x) or ())


def _in_groups(node: ir.Node, tensors: dict[str, Tensor], groups: int) -> Site | None:
    channels = tensors["weight"].array.size
    is_flat = all(tensor.array.shape == (channels,) for tensor in tensors.values())
    if groups < 1 or channels % groups or not is_flat:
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
    site.stays_in_eval = not trains(node, known.model.opset_imports)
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


_RECOGNISERS = {
    "MatMul": matmul,
    "Gemm": gemm,
    "MatMulNBits": packed_matmul,
    "MatMulBnb4": packed_matmul,
    "MatMulInteger": integer_matmul,
    "Conv": conv,
    "ConvTranspose": conv,
    "Gather": embedding,
    "LayerNormalization": layer_norm,
    "RMSNormalization": layer_norm,
    "SimplifiedLayerNormalization": layer_norm,
    "BatchNormalization": batch_norm,
    "InstanceNormalization": instance_norm,
    "GroupNormalization": group_norm,
    "Dropout": dropout,
}


def find_sites(known: Tensors) -> list[Site]:
    """Return the calls of layers, in the order in which they run."""
    order = {node: position for position, node in enumerate(nodes.all_nodes(known.model.graph))}
    found = (
        _RECOGNISERS[op](known, node) for node in order if (op := known.op(node)) in _RECOGNISERS
    )
    sites = [*filter(None, found), *decomposed(known)]
    return sorted(sites, key=lambda site: order[site.node])
