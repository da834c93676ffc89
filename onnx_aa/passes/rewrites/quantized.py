"""Keeps quantised weights as they are stored, in layers that multiply them so."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.value_types import HostArray
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.kernels.quantized.quantization import BYTES
from onnx_aa.passes.rewrites.draft import Node, Value, count_uses, fuse, fused
from onnx_aa.passes.rewrites.folding import Folder
from onnx_aa.passes.rewrites.layers import conv_attributes
from onnx_aa.passes.rewrites.matching import either_way, is_weight

DEQUANTIZE = ("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear")
LAYERS = ("Conv", "MatMul", "Gemm")

_DEEPEST = 2**31 // 255**2
"""Longer sums of bytes could wrap in int32."""


def is_layer_weight(node: Node) -> bool:
    """Whether it dequantises a weight that layers alone read. Its folding waits for the rules."""
    if node.op not in DEQUANTIZE or node.outputs[0].type != DataType.FLOAT:
        return False
    uses = node.source.outputs[0].uses()
    return not node.outputs[0].is_result and all(u.op_type in LAYERS and i == 1 for u, i in uses)


def fold_weight(folder: Folder, node: Node) -> None:
    """Dequantise once what no rule has taken."""
    if not is_layer_weight(node) or (tensors := folder.fold(node)) is None:
        return
    node.outputs[0].tensor, node.outputs[0].producer = tensors[0], None


def integer_layer(folder: Folder, node: Node) -> None:
    """A layer whose input and weight are both dequantised bytes, as in a QDQ model."""
    x, w = (value.made_by(*DEQUANTIZE) for value in node.inputs[:2])
    if x is None or w is None or not (_has_byte_steps(x) and _has_byte_steps(w)):
        return
    weight, is_conv = w.inputs[0], node.op == "Conv"
    if weight.tensor is None or x.inputs[1].tensor.size != 1 or not _is_plain(node):
        return
    shape, is_turned = weight.tensor.shape.numpy(), bool(node.attribute("transB"))
    axis = 0 if is_conv or is_turned else 1
    if len(shape) < 2 or (len(shape) > 2) != is_conv or not varies_along(w, axis, shape):
        return
    if not 0 < prod(shape) <= _DEEPEST * shape[axis]:
        return
    scales = [x.inputs[1], w.inputs[1]]
    scale = folder.constants("product of scales", scales, _product_of_scales, scales[1:])
    turned = (
        folder.constants("transposed", [weight], _transposed, [weight]) if is_turned else [weight]
    )
    if scale is None or turned is None:
        return
    inputs = [x.inputs[0], *turned, x.input(2), w.input(2), *scale, node.input(2)]
    parts = [own_copy(node, 0), own_copy(node, 1)]
    if is_conv:
        fuse(node, parts, "QuantizedConv", inputs, {**conv_attributes(node), "per_map": True})
    else:
        fuse(node, parts, "QuantizedLinear", inputs, {"matrix_only": node.op == "Gemm"})


def scaled_integer_layer(node: Node) -> None:
    """Cast(MatMulInteger(...)) * scale, or ConvInteger's, as dynamic quantisation writes them."""
    for y, scale in either_way(node):
        cast = y.made_by("Cast") if y.type == DataType.FLOAT else None
        layer = cast and cast.inputs[0].made_by("MatMulInteger", "ConvInteger")
        if cast is not None and layer is not None:
            inputs = [*map(layer.input, range(4)), scale, None]
            if layer.op == "ConvInteger":
                fuse(node, [cast, layer], "QuantizedConv", inputs, conv_attributes(layer), layer)
            else:
                fuse(node, [cast, layer], "QuantizedLinear", inputs, {}, layer)
            return


def absorb_bias(node: Node) -> None:
    for y, bias in either_way(node):
        layer = y.made_by(fused("QuantizedLinear"))
        if layer is not None and layer.inputs[-1] is None and is_weight(bias):
            fuse(node, [layer], "QuantizedLinear", [*layer.inputs[:-1], bias], layer.changed, layer)
            return


def has_constant_steps(dequantize: Node) -> bool:
    is_float = dequantize.inputs[1].type == dequantize.outputs[0].type == DataType.FLOAT
    return is_float and all(v is None or v.tensor is not None for v in dequantize.inputs[1:])


def _has_byte_steps(dequantize: Node) -> bool:
    is_bytes = dequantize.inputs[0].type in BYTES and not dequantize.attribute("block_size")
    return (
        is_bytes and has_constant_steps(dequantize) and dequantize.inputs[1].tensor.shape.rank() < 2
    )


def _is_plain(node: Node) -> bool:
    """Whether it is no Gemm that scales, or that transposes its input."""
    is_unscaled = node.attribute("alpha") == node.attribute("beta") == 1
    return node.op != "Gemm" or (is_unscaled and not node.attribute("transA"))


def varies_along(dequantize: Node, axis: int, shape: Sequence[int]) -> bool:
    """Whether it has one scale and zero point, or one of each for every index on this axis."""
    shapes = {value.tensor.shape.numpy() for value in filter(None, dequantize.inputs[1:])}
    is_along = axis_of(dequantize) in (axis, axis - len(shape))
    return shapes <= {(), (1,)} or (is_along and shapes == {(shape[axis],)})


def axis_of(dequantize: Node) -> int | None:
    axis: int | None = dequantize.attribute("axis")
    return 1 if axis is None and dequantize.op != "DequantizeLinear" else axis


def own_copy(node: Node, index: int) -> Node:
    """Have a node read a copy of an input's producer, which others may go on using."""
    shared: Value = node.inputs[index]
    assert shared.producer is not None
    own = Value(shared.name, shared.type)
    own.producer = copy = replace(shared.producer, outputs=[own], graph=node.graph)
    count_uses(copy.inputs, +1)
    node.read([own if i == index else value for i, value in enumerate(node.inputs)])
    return copy


def _product_of_scales(x_scale: HostArray, w_scale: HostArray) -> Sequence[HostArray] | None:
    product = x_scale.reshape(()) * (w_scale.reshape(()) if w_scale.size == 1 else w_scale)
    is_normal = np.isfinite(product) & (abs(product) >= np.finfo(np.float32).tiny)
    return [product] if is_normal.all() else None


def _transposed(weight: HostArray) -> Sequence[HostArray]:
    return [weight.T]
