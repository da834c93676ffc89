"""Chooses the form of a quantised weight whose layer takes floats."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.value_types import HostArray
from onnx_aa.kernels.quantized.block_weights import bnb4_weight, nbits_weight
from onnx_aa.kernels.quantized.layers import lstm_weight
from onnx_aa.passes.rewrites.draft import Node, Value, fuse
from onnx_aa.passes.rewrites.folding import Folder
from onnx_aa.passes.rewrites.quantized import (
    DEQUANTIZE,
    axis_of,
    has_constant_steps,
    own_copy,
    varies_along,
)

Arrays = Sequence[HostArray] | None

_SMALL = 2**16
"""With fewer elements, unpacking on each run costs more time than the floats take memory."""
_BLOCK = 128
"""For a weight that has a scale for each whole column."""
_CODES = (DataType.INT4, DataType.UINT4, DataType.INT8, DataType.UINT8)


def block_linear(folder: Folder, node: Node) -> None:
    """A product with a dequantised weight runs as MatMulNBits does."""
    w = node.inputs[1].made_by(*DEQUANTIZE)
    if w is None or w.inputs[0].tensor is None or w.inputs[0].type not in _CODES:
        return
    stored = w.inputs[0].tensor
    shape, block_size = stored.shape.numpy(), w.attribute("block_size")
    if len(shape) != 2 or stored.size < _SMALL or not has_constant_steps(w):
        return
    if block_size:
        shapes = {value.tensor.shape.numpy() for value in filter(None, w.inputs[1:])}
        is_by_depth = axis_of(w) in (0, -2) and shapes == {(-(-shape[0] // block_size), shape[1])}
        if not is_by_depth or block_size < 16 or block_size.bit_count() != 1:
            return
    elif not varies_along(w, 1, shape):
        return
    size, types = block_size or _BLOCK, (DataType.UINT8, DataType.FLOAT, DataType.FLOAT)
    like = [Value(w.inputs[0].name, type_) for type_ in types]
    repack = partial(_in_blocks, stored.dtype, size)
    if tables := folder.constants(("blocks", size), [*map(w.input, range(3))], repack, like):
        attributes = {"k": shape[0], "bits": stored.dtype.bitwidth}
        fuse(node, [own_copy(node, 1)], "BlockLinear", [node.inputs[0], *tables], attributes)


def unpack_matmul_nbits(folder: Folder, node: Node) -> None:
    """A small weight becomes floats. So does one in no order of blocks, while there is room."""
    layout = _layout(node, "accuracy_level")
    size = layout["k"] * layout["n"]
    if size < _SMALL or node.input(4) is not None:
        unpack = partial(nbits_weight, folder.context, **layout)
        _become_linear(folder, node, 4, unpack, size, node.input(5))
        return

    # Older files store these flat. A backend would not know a reshaped one for a constant.
    def by_row(table: HostArray) -> Arrays:
        return [table.reshape(layout["n"], -1)]

    inputs = list(node.inputs)
    for index, table in enumerate(inputs[2:4], 2):
        if table is not None and table.tensor is not None and len(table.tensor.shape) == 1:
            (inputs[index],) = folder.constants(
                ("rows", layout["n"]), [table], by_row, [table]
            ) or [table]
    node.read(inputs)


def unpack_matmul_bnb4(folder: Folder, node: Node) -> None:
    """No library multiplies its codes, and looking them up takes as long as thirty rows do."""
    layout = _layout(node, "training_mode")
    unpack = partial(bnb4_weight, folder.context, **layout)
    _become_linear(folder, node, 2, unpack, layout["k"] * layout["n"], None)


def unpack_lstm(folder: Folder, node: Node) -> None:
    """DynamicQuantizeLSTM reads its weights at every step, so they become floats."""
    weights = []
    for index, steps in ((1, slice(8, 10)), (2, slice(10, 12))):
        stored = [node.inputs[index], *node.inputs[steps]]
        if any(value.tensor is None for value in stored):
            return

        def unpack(*arrays: HostArray) -> Arrays:
            if not folder.may_unpack(arrays[0].size):
                return None
            return [np.ascontiguousarray(lstm_weight(folder.context, "W", *arrays))]

        weights += (
            folder.constants("LSTM", stored, unpack, [Value(stored[0].name, DataType.FLOAT)]) or []
        )
    if len(weights) == 2 and node.call is not None:
        inputs = [node.inputs[0], *weights, *node.inputs[3:8]]
        fuse(node, [], "LSTM", inputs, dict(node.call.attributes))


def _layout(node: Node, ignored: str) -> dict[str, Any]:
    assert node.call is not None
    return {name.lower(): value for name, value in node.call.attributes.items() if name != ignored}


def _become_linear(
    folder: Folder,
    node: Node,
    count: int,
    unpack: partial[HostArray],
    size: int,
    bias: Value | None,
) -> None:
    x, packed = node.inputs[0], [node.input(1 + index) for index in range(count)]
    # The kernels unpack to float32 even for halves, and a weight of halves would round that.
    if x.type != DataType.FLOAT or any(v is not None and v.tensor is None for v in packed):
        return

    def compute(*arrays: HostArray | None) -> Arrays:
        return [unpack(*arrays)] if size < _SMALL or folder.may_unpack(size) else None

    purpose = (node.op, *unpack.keywords.items())
    if weight := folder.constants(purpose, packed, compute, [Value(node.inputs[1].name, x.type)]):
        # The packed inputs are constants, so the node can still run as it was.
        fuse(node, [], "Linear", [x, *weight, bias, None], {})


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
