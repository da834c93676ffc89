"""Keeps quantised weights as they are stored, in layers that multiply them so."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.value_types import HostArray
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.kernels.quantized.block_weights import bnb4_weight, nbits_weight
from onnx_aa.kernels.quantized.layers import lstm_weight
from onnx_aa.kernels.quantized.quantization import BYTES
from onnx_aa.passes.rewrites.folding import Arrays, Folder, call_of
from onnx_aa.passes.rewrites.graph import Node, Value, are_constants, fused
from onnx_aa.passes.rewrites.layers import conv_attributes, is_plain_gemm, transposed

DEQUANTIZE = ("DequantizeLinear", f"{MICROSOFT}.DequantizeLinear")
LAYERS = ("Conv", "MatMul", "Gemm")

_SMALL = 2**16
"""With fewer elements, unpacking on each run costs more time than the floats take memory."""
_BLOCK = 128
"""For a weight that has a scale for each whole column."""
_CODES = (DataType.INT4, DataType.UINT4, DataType.INT8, DataType.UINT8)
_DEEPEST = 2**31 // 255**2
"""Longer sums of bytes could wrap in int32."""


def is_layer_weight(node: Node) -> bool:
    """Whether it dequantises a weight that layers alone read. Its folding waits for the rules."""
    if node.op not in DEQUANTIZE or node.outputs[0].dtype != DataType.FLOAT:
        return False
    uses = node.operation.source.outputs[0].uses()
    return not node.outputs[0].is_result and all(u.op_type in LAYERS and i == 1 for u, i in uses)


def fold_weight(folder: Folder, node: Node) -> None:
    """Dequantise once what no rule has taken."""
    if is_layer_weight(node) and (weights := folder.fold(node)):
        node.outputs[0].replace_all_uses_with(weights[0])


def integer_layer(folder: Folder, node: Node) -> None:
    """A layer whose input and weight are both dequantised bytes, as in a QDQ model."""
    x, w = (value.made_by(*DEQUANTIZE) for value in node.inputs[:2])
    if x is None or w is None or not (_reads_bytes(x) and _reads_bytes(w)):
        return
    weight, is_conv = w.inputs[0], node.op == "Conv"
    if x.inputs[1].scalar is None or (node.op == "Gemm" and not is_plain_gemm(node)):
        return
    shape, is_transposed = weight.constant_shape or (), bool(node.attribute("transB"))
    axis = 0 if is_conv or is_transposed else 1
    if len(shape) < 2 or (len(shape) > 2) != is_conv or not _varies_along(w, axis, shape):
        return
    if not 0 < prod(shape) <= _DEEPEST * shape[axis]:
        return
    scales = [x.inputs[1], w.inputs[1]]
    scale = folder.constants("product of scales", scales, _product_of_scales, scales[1:])
    matrix = transposed(folder, weight) if is_transposed else [weight]
    if scale is None or matrix is None:
        return
    inputs = [x.inputs[0], *matrix, x.input(2), w.input(2), *scale, node.input(2)]
    parts = [_own_copy(node, 0), _own_copy(node, 1)]
    if is_conv:
        node.fuse(parts, "QuantizedConv", inputs, {**conv_attributes(node), "per_map": True})
    else:
        node.fuse(parts, "QuantizedLinear", inputs, {"matrix_only": node.op == "Gemm"})


def scaled_integer_layer(node: Node) -> None:
    """Cast(MatMulInteger(...)) * scale, or ConvInteger's, as dynamic quantisation writes them."""
    for y, scale in node.either_way():
        cast = y.made_by("Cast") if y.dtype == DataType.FLOAT else None
        layer = cast and cast.inputs[0].made_by("MatMulInteger", "ConvInteger")
        if cast is not None and layer is not None:
            inputs = [*map(layer.input, range(4)), scale, None]
            if layer.op == "ConvInteger":
                node.fuse([cast, layer], "QuantizedConv", inputs, conv_attributes(layer), layer)
            else:
                node.fuse([cast, layer], "QuantizedLinear", inputs, {}, layer)
            return


def absorb_bias(node: Node) -> None:
    for y, bias in node.either_way():
        layer = y.made_by(fused("QuantizedLinear"))
        if layer is not None and layer.inputs[-1] is None and bias.is_weight:
            inputs = [*layer.inputs[:-1], bias]
            node.fuse([layer], "QuantizedLinear", inputs, layer.operation.changed, layer)
            return


def _has_constant_scales(dequantize: Node) -> bool:
    is_float = dequantize.inputs[1].dtype == dequantize.outputs[0].dtype == DataType.FLOAT
    return is_float and are_constants(dequantize.inputs[1:])


def _reads_bytes(dequantize: Node) -> bool:
    is_bytes = dequantize.inputs[0].dtype in BYTES and not dequantize.attribute("block_size")
    is_flat = len(dequantize.inputs[1].constant_shape or ()) < 2
    return is_bytes and is_flat and _has_constant_scales(dequantize)


def _varies_along(dequantize: Node, axis: int, shape: Sequence[int]) -> bool:
    """Whether it has one scale and zero point, or one of each for every index on this axis."""
    shapes = {value.constant_shape for value in filter(None, dequantize.inputs[1:])}
    is_along = _axis_of(dequantize) in (axis, axis - len(shape))
    return shapes <= {(), (1,)} or (is_along and shapes == {(shape[axis],)})


def _axis_of(dequantize: Node) -> int | None:
    axis: int | None = dequantize.attribute("axis")
    return 1 if axis is None and dequantize.op != "DequantizeLinear" else axis


def _own_copy(node: Node, index: int) -> Node:
    """Have a node read a copy of an input's producer, which others may go on using."""
    shared = node.inputs[index]
    producer, own = shared.producer(), Value(shared.name, shared.dtype)
    node.prepend(copy := Node(producer.operation, producer.inputs, [own]))
    node.replace_input_with(index, own)
    return copy


def _product_of_scales(x_scale: HostArray, w_scale: HostArray) -> Arrays:
    product = x_scale.reshape(()) * (w_scale.reshape(()) if w_scale.size == 1 else w_scale)
    is_normal = np.isfinite(product) & (abs(product) >= np.finfo(np.float32).tiny)
    return [product] if is_normal.all() else None


def block_linear(folder: Folder, node: Node) -> None:
    """A product with a dequantised weight runs as MatMulNBits does."""
    w = node.inputs[1].made_by(*DEQUANTIZE)
    if w is None or w.inputs[0].const_value is None or w.inputs[0].dtype not in _CODES:
        return
    stored = w.inputs[0].const_value
    shape, block_size = stored.shape.numpy(), w.attribute("block_size")
    if len(shape) != 2 or stored.size < _SMALL or not _has_constant_scales(w):
        return
    if block_size:
        shapes = {value.constant_shape for value in filter(None, w.inputs[1:])}
        is_by_depth = _axis_of(w) in (0, -2) and shapes == {(-(-shape[0] // block_size), shape[1])}
        if not is_by_depth or block_size < 16 or block_size.bit_count() != 1:
            return
    elif not _varies_along(w, 1, shape):
        return
    size, types = block_size or _BLOCK, (DataType.UINT8, DataType.FLOAT, DataType.FLOAT)
    like = [Value(w.inputs[0].name, type_) for type_ in types]
    repack = partial(_in_blocks, stored.dtype, size)
    if tables := folder.constants(("blocks", size), [*map(w.input, range(3))], repack, like):
        attributes = {"k": shape[0], "bits": stored.dtype.bitwidth}
        node.fuse([_own_copy(node, 1)], "BlockLinear", [node.inputs[0], *tables], attributes)


def unpack_matmul_nbits(folder: Folder, node: Node) -> None:
    """A small weight becomes floats. So does one in no order of blocks, while there is room."""
    layout = _layout(node, "accuracy_level")
    if layout["k"] * layout["n"] < _SMALL or node.input(4) is not None:
        unpack = partial(nbits_weight, folder.context, **layout)
        _become_linear(folder, node, 4, unpack, node.input(5))
        return

    # Older files store these flat. A backend would not know a reshaped one for a constant.
    def by_row(table: HostArray) -> Arrays:
        return [table.reshape(layout["n"], -1)]

    for index, table in enumerate(node.inputs[2:4], 2):
        is_flat = table is not None and len(table.constant_shape or ()) == 1
        if is_flat and (rows := folder.constants(("rows", layout["n"]), [table], by_row, [table])):
            node.replace_input_with(index, rows[0])


def unpack_matmul_bnb4(folder: Folder, node: Node) -> None:
    """No library multiplies its codes, and looking them up takes as long as thirty rows do."""
    layout = _layout(node, "training_mode")
    unpack = partial(bnb4_weight, folder.context, **layout)
    _become_linear(folder, node, 2, unpack, None)


def unpack_lstm(folder: Folder, node: Node) -> None:
    """DynamicQuantizeLSTM reads its weights at every step, so they become floats."""
    weights = []
    for index, steps in ((1, slice(8, 10)), (2, slice(10, 12))):
        stored = [node.inputs[index], *node.inputs[steps]]
        if not are_constants(stored):
            return

        def unpack(*arrays: HostArray) -> Arrays:
            if not folder.may_unpack(arrays[0].size):
                return None
            return [np.ascontiguousarray(lstm_weight(folder.context, "W", *arrays))]

        like = [Value(stored[0].name, DataType.FLOAT)]
        weights += folder.constants("LSTM", stored, unpack, like) or []
    if len(weights) == 2:
        inputs = [node.inputs[0], *weights, *node.inputs[3:8]]
        node.fuse([], "LSTM", inputs, call_of(node).attributes)


def _layout(node: Node, ignored: str) -> dict[str, Any]:
    return {name.lower(): x for name, x in call_of(node).attributes.items() if name != ignored}


def _become_linear(
    folder: Folder, node: Node, count: int, unpack: partial[HostArray], bias: Value | None
) -> None:
    x, packed = node.inputs[0], [node.input(1 + index) for index in range(count)]
    # The kernels unpack to float32 even for halves, and a weight of halves would round that.
    if x.dtype != DataType.FLOAT or not are_constants(packed):
        return

    def compute(*arrays: HostArray | None) -> Arrays:
        size = unpack.keywords["k"] * unpack.keywords["n"]
        return [unpack(*arrays)] if size < _SMALL or folder.may_unpack(size) else None

    purpose = (node.op, *unpack.keywords.items())
    if weight := folder.constants(purpose, packed, compute, [Value(node.inputs[1].name, x.dtype)]):
        # The packed inputs are constants, so the node can still run as it was.
        node.fuse([], "Linear", [x, *weight, bias, None], {})


def _in_blocks(
    type_: DataType, size: int, w: HostArray, scale: HostArray, zero_point: HostArray | None
) -> Arrays:
    """The codes, scales and zero points of MatMulNBits."""
    (depth, width), blocks, least = w.shape, -(-len(w) // size), int(type_.min)
    codes = np.zeros((width, blocks * size), np.uint8)
    codes[:, :depth] = w.T.astype(np.int16) - least
    if type_.bitwidth == 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    middle = (0 if zero_point is None else zero_point.astype(np.float32)) - least
    tables = (np.broadcast_to(table, (blocks, width)).T.copy() for table in (scale, middle))
    return [codes.reshape(width, blocks, -1), *tables]
