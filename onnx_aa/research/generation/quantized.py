"""Recipes for the operators that onnxruntime's quantisers write."""

from __future__ import annotations

from math import ceil

import numpy as np
from onnx_ir import DataType

from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.research.generation.conversion import draw_scales
from onnx_aa.research.generation.draw import Draw, recipe
from onnx_aa.research.generation.layers import recurrent
from onnx_aa.research.generation.windows import pool


def _per_tensor(d: Draw, smallest: int = -3) -> None:
    """Give each scale and zero point a single value."""
    for formal in d.signature.inputs:
        if formal.name.endswith("_scale"):
            draw_scales(d, formal.name, [], smallest)
        elif formal.name.endswith("_zero_point"):
            d.tensor(formal.name, [], -9, 9)  # onnxruntime needs even the optional ones.


def _per_column(d: Draw, name: str, shape: list[int], smallest: int) -> None:
    draw_scales(d, f"{name}_scale", shape, smallest)
    d.tensor(f"{name}_zero_point", shape)


@recipe("QLinearAdd QLinearMul QLinearWhere", domain=MICROSOFT, exact=True)
def elementwise(d: Draw) -> None:
    shape = d.shape()
    for name in ("condition", "X", "Y") if d.has("condition") else ("A", "B"):
        d.tensor(name, d.broadcastable(shape), -20, 20, special=True)
    _per_tensor(d)


@recipe("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax", domain=MICROSOFT, exact=True)
def activation(d: Draw) -> None:
    x = d.tensor(0, d.shape(1), -20, 20)
    _per_tensor(d)
    d.maybe(alpha=0.25, axis=d.integer(-x.ndim, x.ndim - 1))
    if d.op_type == "QLinearSoftmax":
        d.set(opset=d.pick(11, 13), y_scale=1 / 64, y_zero_point=0)


@recipe("QLinearConcat", domain=MICROSOFT, exact=True)
def concat(d: Draw) -> None:
    shape, type_ = d.shape(1, empty=False), d.type("Y_zero_point")
    axis = d.integer(-len(shape), len(shape) - 1)
    d.set(axis=axis)
    _per_tensor(d)
    for first in range(2, 2 + 3 * d.integer(1, 3), 3):
        shape[axis] = d.integer(1, 3)
        scale = np.asarray(2.0 ** d.integer(-3, -1), np.float32)
        triple = d.values(type_, shape, -20, 20, special=True), scale, d.values(type_, [])
        d.inputs.update(enumerate(triple, first))


@recipe("QLinearAveragePool QLinearGlobalAveragePool NhwcMaxPool", domain=MICROSOFT, exact=True)
def quantized_pool(d: Draw) -> None:
    if d.has("kernel_shape"):
        pool(d)
    else:
        d.tensor(0, d.shape(3, 5, empty=False), -20, 20)
    _per_tensor(d)
    if d.op_type == "QLinearAveragePool":
        is_global = list(d.inputs[0].shape[2:]) == d.get("kernel_shape")
        is_odd = d.get("y_zero_point") % 2
        d.mark("whether ties round before the zero point is added", is_global and is_odd)
    d.flags("channels_last")
    if d.get("channels_last") or d.op_type == "NhwcMaxPool":
        d.inputs[0] = np.moveaxis(d.inputs[0], 1, -1)


@recipe("QGemm", domain=MICROSOFT, exact=True)
def gemm(d: Draw) -> None:
    rows, inner, columns = d.integers(3, 1, 4)
    d.flags("transA transB")
    d.maybe(alpha=0.5)
    d.tensor("A", [inner, rows] if d.get("transA") else [rows, inner], -20, 20)
    d.tensor("B", [columns, inner] if d.get("transB") else [inner, columns], -20, 20)
    d.tensors(-99, 99, C=d.broadcastable([rows, columns]))
    _per_column(d, "a", [], -3)
    _per_column(d, "b", d.pick([], [columns]), -3)
    if d.chance(0.7):
        d.type("y_zero_point", [d.type("A")])
        _per_column(d, "y", [], -2)


@recipe("QAttention", domain=MICROSOFT)
def attention(d: Draw) -> None:
    batch, steps, heads = d.integers(3, 1, 3)
    size, past = d.pick(2, 4), d.pick(0, d.integer(1, 2))
    width = heads * size
    d.tensors(-9, 9, input=[batch, steps, width], weight=[width, 3 * width])
    d.tensors(-1, 1, bias=[3 * width])
    _per_tensor(d, -5)
    if d.chance():
        _per_column(d, "weight", [3 * width], -5)
    if past:
        d.tensor("past", [2, batch, heads, past, size], -1, 1)
    d.tensors(1, past + steps, mask_index=[batch])
    d.maybe(num_heads=heads, scale=0.25, unidirectional=d.integer(0, 1))
    d.outputs, d.slack = 1 + bool(past), 4


@recipe("QEmbedLayerNormalization", domain=MICROSOFT)
def embed_normalization(d: Draw) -> None:
    tokens, size = d.integers(2, 1, 3), 8
    d.tensor("input_ids", tokens, 0, 2)
    d.tensors(-20, 20, word_embedding_quant=[3, size], position_embedding_quant=[3, size])
    d.tensors(gamma_quant=[size], beta_quant=[size])
    _per_tensor(d)
    if d.chance():
        d.tensor("segment_ids", tokens, 0, 1)
        d.tensor("segment_embedding", [2, size], -20, 20)
    else:
        for name in ("segment_embedding_scale", "segment_embedding_zero_point"):
            del d.inputs[d.position(name)]
    d.tensors(0, 1, mask=tokens)
    d.maybe(epsilon=0.01)
    d.outputs, d.slack = 2, 4


@recipe("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(d: Draw) -> None:
    recurrent(d)
    is_per_unit = d.chance()
    for name in "WR":
        ways, units, inputs = d.get(name).shape
        d.tensor(name, [ways, inputs, units], -30, 30)
        shape = [ways, units] if is_per_unit else [ways]
        draw_scales(d, f"{name}_scale", shape, -8)
        d.set(**{f"{name}_zero_point": np.full(shape, 15 * (d.type(name) == DataType.UINT8))})
    d.precision = DataType.BFLOAT16  # The activations may be rounded to 8 bits.


@recipe("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(d: Draw) -> None:
    inner, columns, block = d.pick(3, 16, 21), d.integer(1, 4), d.pick(16, 32)
    d.set(K=inner, N=columns, block_size=block, quant_type=d.integer(0, 1))
    d.flags("transB")
    d.tensor("A", [*d.shape(1, 2, empty=False), columns if d.get("transB") == 0 else inner])
    d.tensor("B", [ceil(inner * columns / 2)], 0, 255)
    d.tensor("absmax", [ceil(inner * columns / block)], 0, 1)
    d.slack = 4


@recipe("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(d: Draw) -> None:
    shape, type_ = d.shape(2, 3, empty=False), d.type("data")
    is_packed = type_ == DataType.UINT8
    gather, quantize = (0, len(shape) - 1) if is_packed else d.integers(2, 0, len(shape) - 1)
    bits = d.pick(2, 4, 4, 8) if is_packed else 4
    d.set(gather_axis=gather, quantize_axis=quantize, bits=bits, block_size=16)
    per_byte = 8 // bits if is_packed else 1
    shape[quantize] = d.pick(16, 32, 40)
    d.tensor("indices", d.shape(0, 2), -shape[gather], shape[gather] - 1)
    blocks = [ceil(size / 16) if axis == quantize else size for axis, size in enumerate(shape)]
    draw_scales(d, "scales", blocks)
    bounds = (-8, 255) if type_.is_integer() else (-4, 4)
    d.tensor("data", [*shape[:-1], shape[-1] // per_byte], *bounds)
    if type_.is_integer():
        d.tensors(*bounds, zero_points=[*blocks[:-1], ceil(blocks[-1] / per_byte)])
