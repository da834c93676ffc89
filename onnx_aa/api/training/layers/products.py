"""Recognises linear layers, convolutions and embeddings."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnx_aa.api.training.layers.paths import scope_of
from onnx_aa.api.training.layers.site import Site, is_per_channel
from onnx_aa.api.training.layers.tensors import Tensor, Tensors
from onnx_aa.core.value_types import NUMPY_DTYPES, HostArray, element_type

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
    quantize = known.maker(node.inputs[0], "DynamicQuantizeLinear")
    cast = known.only_reader(node.outputs[0])
    product = (
        known.only_reader(cast[0].outputs[0]) if cast and known.op(cast[0]) == "Cast" else None
    )
    if quantize is None or product is None or known.op(product[0]) != "Mul":
        return None
    root, (_, scale, zero_point) = product[0], quantize.outputs
    scales = known.maker(root.inputs[1 - product[1]], "Mul")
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
    kernel, strides, dilations = map(
        site.arguments.__getitem__, ("kernel_size", "stride", "dilation")
    )
    spans = tuple((size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True))
    site.arguments["padding"] = (0,) * len(kernel)
    if auto_pad.startswith("SAME"):
        if set(strides) != {1} or not all(span % 2 for span in spans):
            upper = int(auto_pad == "SAME_UPPER")
            site.call, site.attributes = (
                "SamePadded",
                {"strides": strides, "spans": spans, "upper": upper},
            )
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
    reader, width = known.only_reader(site.y), _width(site)
    is_linear = site.kind == "Linear"
    # TensorFlow multiplies the rows of a tensor as one matrix, and adds the bias afterwards.
    if is_linear and reader and known.op(reader[0]) == "Reshape" and not reader[1]:
        ends_alike = _last_size(known, reader[0].inputs[-1]) == width
        reader = known.only_reader(reader[0].outputs[0]) if ends_alike else None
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
    if (maker := known.maker(shape, "Cast", "Concat")) is not None:
        return _last_size(known, maker.inputs[-1])
    sizes = known.evaluate(shape)
    return None if sizes is None or not sizes.size else int(sizes.flat[-1])
