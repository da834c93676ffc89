"""Recipes for casts, quantisation, packing and quantised layers."""

from __future__ import annotations

from math import ceil, log2, prod
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS, HALVES, INTEGERS, SMALL_FLOATS, HostArray
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.kernels.quantized.gguf import FORMATS
from onnx_aa.research.generation.draw import Draw, draw_scales, has_nan, limits, recipe, types_of
from onnx_aa.research.generation.layers import product_shapes, recurrent
from onnx_aa.research.generation.windows import convolution_shapes, pool

_E8M0 = DataType.FLOAT8E8M0
_NARROWED = {
    "FLOAT": "FLOAT16 BFLOAT16 FLOAT8E4M3FN FLOAT8E5M2 FLOAT8E8M0 INT32 INT64 UINT8 BOOL",
    "DOUBLE": "FLOAT16 UINT64",
    "INT64": "FLOAT INT32",
    "INT32": "INT8",
    "UINT64": "DOUBLE",
}
_CASTS = [(DataType[a], DataType[b]) for a, names in _NARROWED.items() for b in names.split()]
"""The casts that runtimes write by hand. Large cases take them in turn."""


@recipe("Cast CastLike", exact=True)
def cast(d: Draw) -> None:
    first, second = d.pick(*_CASTS) if d.focus.is_large else (DataType.UNDEFINED,) * 2
    d.prefer(first)
    source = d.type(0)
    d.prefer(second)
    target = d.output_type()
    d.cover(cast=f"{first} to {second}")
    if source == DataType.STRING:
        numbers = d.values(DataType.INT8, d.shape(), 0, 1 if target.name[-1] == "2" else 7)
        d.set(input=(numbers / 4 if target in FLOATS else numbers).astype(str))
        d.mark("strings to this type", target not in FLOATS | INTEGERS | {source})
    else:
        x = d.tensor(0, d.shape(), -5, 5, special=True)
        d.plant(x, _awkward_to_cast(d, source, target), 0.7)
        is_bounded = target.is_integer() or target == _E8M0
        if source.is_floating_point() and is_bounded and d.chance(0.8):
            wide = x.astype(np.float64)
            x[~((wide >= target.min) & (wide < target.max))] = 1
        _mark_open_casts(d, x.astype(np.float64), source, target)
    d.set(to=target.name if d.version == 1 else target)
    d.tensors(target_type=d.shape(0, 1))
    if target in SMALL_FLOATS:
        d.maybe(saturate=d.integer(0, 1), round_mode=d.pick("up", "down", "nearest"))


def _awkward_to_cast(d: Draw, source: DataType, target: DataType) -> Any:
    """Halfway points of the target with the source's neighbours of each, and both types' limits."""
    if source.is_integer():
        # Just past a halfway point of bfloat16, float32 or float64, which a detour would lose.
        ties = [2**top + 2 ** (top - p) + i for top in (30, 60) for p in (8, 24) for i in (0, 1)]
        return [*d.whole_range(source), *(n for n in [2049, 2051, *ties] if n <= source.max)]
    if source not in FLOATS or target in (DataType.STRING, _E8M0):
        return [1.0]
    if target.is_floating_point():
        eps, tiny, most = limits(target)
        halfway = np.outer([1, 4, tiny], 1 + eps * np.array([0.5, 1.5, 2.5])).ravel()
        points = [*halfway, tiny * eps / 2, tiny * eps * 1.5, most, most * (1 + eps / 4), most * 2]
    else:
        points = [0.5, 1, 1.5, 2.5, 256, 1e-30]
        points += d.whole_range(target) if target.is_integer() else []
    exact = np.array(points, float)
    step = limits(source)[0]
    near = np.concatenate([exact, exact * (1 + step), exact * (1 - step)])
    # Many processors flush the subnormal numbers of float32 and float64.
    return d.rng.permutation(np.outer([1, -1], near[near > 2e-38]).ravel())


def _mark_open_casts(d: Draw, x: HostArray, source: DataType, target: DataType) -> None:
    d.mark("how numbers are spelt", target == DataType.STRING)
    if target.is_integer() and source.is_floating_point():
        fits = np.all((x >= target.min) & (x < target.max + 1))
        d.mark("a float that is out of the integer type's range", not fits)
        d.mark("rounding to an integer of under 8 bits", target.bitwidth < 8 and np.any(x % 1))
    if target in SMALL_FLOATS:
        d.mark("NaN in a type that has none", target.bitwidth < 8 and has_nan(x))
        d.mark("zero or less in float8e8m0", target == _E8M0 and np.any(x <= 0))


@recipe("BitCast", exact=True)
def bit_cast(d: Draw) -> None:
    source = d.type(0)
    x = d.tensor(0, d.shape(), special=source.is_integer())
    as_wide = [t for t in types_of(d.signature.outputs[0]) if t.bitwidth == source.bitwidth]
    target = d.output_type(as_wide)
    d.set(to=target)
    d.mark("bytes above 1 as bool", target == DataType.BOOL and np.any(x.view(np.uint8) > 1))


@recipe("QuantizeLinear", exact=True)
@recipe("QuantizeLinear", domain=MICROSOFT, exact=True)
@recipe("DequantizeLinear")
@recipe("DequantizeLinear", domain=MICROSOFT)
def quantize(d: Draw) -> None:
    is_forward = d.op_type == "QuantizeLinear"
    scale, zero = (formal.name for formal in d.signature.inputs[1:])
    d.prefer(*d.pick([DataType.INT8], [DataType.UINT8], [], []), DataType.FLOAT, *d.focus.types)
    x = d.tensor(0, d.shape(1, 3), -40, 40, special=not is_forward)
    quantised, shape = d.type(zero), []
    if d.has("axis") and d.chance(0.6):
        axis = d.axis(x.ndim)
        d.set(axis=axis)
        shape = [x.shape[axis]]
        if d.has("block_size") and d.chance():
            d.set(block_size=d.pick(2, 3, 16) if x.shape[axis] > 16 else 2)
            shape = list(x.shape)
            shape[axis] = ceil(shape[axis] / d.get("block_size"))
    draw_scales(d, scale, shape)
    if is_forward and d.type(0) in FLOATS:  # Halfway between steps of each scale, and far outside.
        d.plant(x, np.outer([1, 3, 5, 7, -1, -3, -5, 17, 19], [1 / 4, 1 / 8, 1 / 16]).ravel())
        d.plant(x, [300.0, -300, 6e4, -6e4, 3e9, -3e9][: 4 if d.type(0) in HALVES else 6], 0.1)
    if d.chance(0.7) or (is_forward and not d.has("output_dtype")):
        is_offset = quantised.is_integer() and quantised != DataType.INT32
        d.tensor(zero, shape, *(() if is_offset else (0, 0)), special=is_offset)
    elif is_forward:
        d.set(output_dtype=quantised)
    if not is_forward and d.type(scale) == _E8M0:
        d.set(output_dtype=d.output_type())
    if quantised in SMALL_FLOATS:
        d.flags("saturate")
    is_mixed = is_forward and (d.type(0) != d.type(scale) or d.type(0).is_integer())
    d.mark("the precision of the division", is_mixed and d.type(scale) != DataType.FLOAT)


@recipe("DynamicQuantizeLinear")
def dynamic_quantize(d: Draw) -> None:
    x, sign = _with_exact_range(d, d.shape(1)), d.pick(0, 0, 1, -1)
    if sign:  # All lie on one side of zero, which the range must take in.
        x = sign * np.clip(abs(x), 1, 255 / 16)
        x.flat[:1] = sign * 255 / 16
    d.set(x=x)
    d.cover(sign=sign)
    d.mark("the range of fewer than two values", d.inputs[0].size < 2)


def _with_exact_range(d: Draw, shape: list[int]) -> HostArray:
    """Values that span 255 sixteenths, so that the scale and the ties are exact."""
    low = d.integer(-255, 0)
    x = np.asarray(d.rng.randint(2 * low, 2 * (low + 255), shape) / 32)
    x.flat[:2] = low / 16, (low + 255) / 16
    return x


def _bytes(d: Draw) -> tuple[int, int]:
    """Bounds for the whole range of either byte type, or for small sums, which often tie."""
    return (-9, 9) if d.focus.values == "ties" else (-128, 255)


def _fitting(d: Draw, depth: int) -> int:
    """The exponent of an output scale at which some sums of so many products saturate."""
    return -3 if d.focus.values == "ties" else 2 + int(0.75 * log2(depth + 1))


@recipe("MatMulInteger QLinearMatMul ConvInteger QLinearConv", exact=True)
@recipe("QLinearConv", domain=MICROSOFT, exact=True)
def quantized_product(d: Draw) -> None:
    is_conv = "Conv" in d.op_type
    if d.operator.domain and d.type("y_zero_point", [d.type("x")]) == DataType.INT8:
        d.type("w", [DataType.INT8])  # onnxruntime's own form has kernels for no other mix.
    shapes = (
        convolution_shapes(d)
        if is_conv
        else product_shapes(d, 1 if d.op_type == "MatMulInteger" else 2)
    )
    names = [name for name in ("A", "a", "b", "x", "w") if d.has(name)]
    for name, shape in zip([*names, "B"], shapes, strict=False):
        d.tensor(name, shape, *_bytes(d))
    depth = prod(shapes[1][1:]) if is_conv else shapes[0][-1]
    channels = d.pick(
        [], [shapes[1][0 if is_conv else -1]] if len(shapes[1]) not in (1, 3) or is_conv else []
    )
    per_tensor = {"a": [], "x": [], "y": [], "b": channels, "w": channels}
    for name, shape in per_tensor.items():
        zero = f"{name}_zero_point"
        if d.has(zero):
            d.tensors(*(_bytes(d) if d.type(zero).is_integer() else (0, 0)), **{zero: shape})
        if d.has(f"{name}_scale"):
            draw_scales(d, f"{name}_scale", shape, _fitting(d, depth) if name == "y" else -3)
    if is_conv:
        d.tensors(-9999, 9999, B=shapes[1][:1])
    if "Integer" in d.op_type and d.constants:  # As after DynamicQuantizeLinear, which feeds both.
        d.constants -= {2}
        d.tensor(2, [], *_bytes(d))
    d.cover(types=f"{d.type(0)} by {d.type(names[-1] if len(names) > 1 else 1)}, {d.focus.values}")
    if d.has("channels_last") and d.chance():
        d.set(channels_last=1, x=np.moveaxis(d.get("x"), 1, -1))
    if d.op_type == "QLinearConv":
        d.mark("whether ties round before the zero point is added", d.get("y_zero_point") % 2)
    if d.op_type == "QLinearMatMul":
        types = {d.type(name) for name in ("a", "b", "y_zero_point", "a_scale")}
        d.mark("the precision of the product", types - INTEGERS - {DataType.FLOAT})


@recipe("DynamicQuantizeMatMul MatMulIntegerToFloat", domain=MICROSOFT)
def product_to_float(d: Draw) -> None:
    rows, inner, columns = d.sizes(3, 2, 4)
    d.tensors(*_bytes(d), A=[rows, inner], B=[inner, columns], a_zero_point=[])
    d.tensors(bias=[columns])
    if d.has("a_scale"):
        draw_scales(d, "a_scale", [])
    else:
        d.set(A=_with_exact_range(d, [rows, inner]))
    channels = d.pick([], [columns])
    draw_scales(d, "b_scale", channels)
    d.tensors(b_zero_point=channels)


@recipe("MatMulNBits", domain=MICROSOFT)
def matmul_nbits(d: Draw) -> None:
    bits, block = d.pick(2, 4, 4, 8), d.pick(16, 32)
    inner, columns = d.pick(16, 32, 40, 136), d.size(1)
    blocks = ceil(inner / block)
    d.attributes.update(K=inner, N=columns, bits=bits, block_size=block)
    d.tensors(A=[*d.shape(1, 2, empty=False), inner], bias=[columns])
    draw_scales(d, "scales", [columns, blocks], -bits - 2)
    d.type("zero_points", [DataType.UINT8])
    d.tensors(0, 255, B=[columns, blocks, block * bits // 8])
    d.tensors(0, 255, zero_points=[columns, ceil(blocks * bits / 8)])
    d.slack = 4


@recipe("Pack Unpack", exact=True)
def packing(d: Draw) -> None:
    count, shape = d.size(0, 9), d.shape(1, 3)
    d.maybe(axis=d.axis(len(shape)))
    axis, bits = d.get("axis"), d.integer(1, 8)
    if d.op_type == "Unpack":
        shape[axis] = ceil(count * bits / d.type(0).bitwidth)
        d.set(X=d.rng.randint(0, d.type(0).max + 1, shape, np.int64), bits=bits, count=count)
        return
    shape[axis] = count
    radix = d.pick(None, d.integer(2, 11))
    d.tensor(0, shape, 0, (radix or 2**bits) - 1)
    d.set(**({"radix": radix, "group_size": d.integer(1, 5)} if radix else {"bits": bits}))
    d.maybe(output_type=d.output_type())


@recipe("DequantizePacked")
def dequantize_packed(d: Draw) -> None:
    name, rows = d.pick(*sorted(FORMATS)), d.integer(1, 2)
    elements, size, _ = FORMATS[name]
    # With no byte above 63, a scale of any float type is finite and below 2.
    d.tensor(0, [rows * size], 32, 63)
    d.set(format=name, shape=[rows, elements], output_dtype=d.output_type())


def _per_tensor(d: Draw, smallest: int = -3) -> None:
    """Give each scale and zero point a single value."""
    for formal in d.signature.inputs:
        if formal.name.endswith("_scale"):
            draw_scales(d, formal.name, [], smallest)
        elif formal.name.endswith("_zero_point"):
            d.tensor(formal.name, [], -9, 9)  # onnxruntime needs even the optional ones.


def _per_column(d: Draw, name: str, shape: list[int], smallest: int) -> None:
    draw_scales(d, f"{name}_scale", shape, smallest)
    d.tensor(f"{name}_zero_point", shape, *_bytes(d))


@recipe("QLinearAdd QLinearMul QLinearWhere", domain=MICROSOFT, exact=True)
def elementwise(d: Draw) -> None:
    shape = d.shape()
    for name in ("condition", "X", "Y") if d.has("condition") else ("A", "B"):
        d.tensor(name, d.broadcastable(shape), -20, 20, special=True)
    _per_tensor(d)


@recipe("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax", domain=MICROSOFT, exact=True)
def activation(d: Draw) -> None:
    x = d.tensor(0, d.shape(1), *_bytes(d))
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
        triple = d.values(type_, shape, -20, 20, special=True), scale, d.values(type_, [], -9, 9)
        d.inputs.update(enumerate(triple, first))


@recipe("QLinearAveragePool QLinearGlobalAveragePool NhwcMaxPool", domain=MICROSOFT, exact=True)
def quantized_pool(d: Draw) -> None:
    if d.has("kernel_shape"):
        pool(d)
    else:
        d.tensor(0, d.shape(3, 5, empty=False), *_bytes(d))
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
    rows, inner, columns = d.sizes(3)
    d.flags("transA transB")
    d.maybe(alpha=0.5)
    d.tensor("A", [inner, rows] if d.get("transA") else [rows, inner], *_bytes(d))
    d.tensor("B", [columns, inner] if d.get("transB") else [inner, columns], *_bytes(d))
    d.tensors(-99, 99, C=d.broadcastable([rows, columns]))
    _per_column(d, "a", [], -3)
    _per_column(d, "b", d.pick([], [columns]), -3)
    if d.chance(0.7):
        d.type("y_zero_point", [d.type("A")])
        _per_column(d, "y", [], _fitting(d, inner))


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
    inner, columns, block = d.pick(3, 16, 21), d.size(1), d.pick(16, 32)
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
