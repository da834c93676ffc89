"""Weights of a few bits each, with a scale for every block: products with them, and lookups."""

from __future__ import annotations

from itertools import product
from math import prod

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import check_broadcasts, check_choice, check_shape, normalize_axis
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import FUSED, contrib, kernel
from onnx_aa.kernels.quantized.quantization import NARROW_FLOATS, dequantize_linear
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.quantization import split_fields, unpack_blocks, zero_points_of

_ALLOW_BFLOAT16 = (3, 4)
"""The values of `accuracy_level` that let the input be rounded to bfloat16, or to int8."""


@contrib(
    "MatMulNBits",
    "A: T1, B: uint8, scales: T1, zero_points?: T3, g_idx?: int32, bias?: T1 -> Y: T1",
    {"T1": NARROW_FLOATS, "T3": (DataType.UINT8, *NARROW_FLOATS)},
)
def matmul_nbits(
    ctx: Context,
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    """A @ Wᵀ + bias, for the [N, K] weight W = (codes - zero_points) * scales.

    B packs each row's codes into bytes, lowest bits first. A scale and a zero point serve
    `block_size` inputs in a row, or those that `g_idx` assigns to them. The zero point defaults to
    2 ** (bits - 1). An `accuracy_level` of 3 or 4 allows a product in bfloat16.
    """
    packed = _packed_shape(k, n, block_size, bits, weight_prepacked)
    check_shape("A", a, (*a.shape[:-1], k))
    check_shape("bias", bias, (n,))
    if 0 in b.shape:  # An omitted projection.
        check_shape("B", b, [size and full for size, full in zip(b.shape, packed, strict=False)])
        y = ctx.xp.zeros((*a.shape[:-1], n), dtype=a.dtype, device=ctx.device)
        return y if bias is None else y + bias

    if g_idx is not None:
        weight = nbits_weight(ctx, b, scales, zero_points, g_idx, k, n, block_size, bits)
        return ctx.primitives.linear(a, weight, bias)
    tables = _tables(ctx, b, scales, zero_points, packed, bits)
    may_round = accuracy_level in _ALLOW_BFLOAT16
    return ctx.primitives.block_linear(a, b, *tables, bias, bits=bits, may_round=may_round)


@kernel(
    "BlockLinear",
    domain=FUSED,
    signature="X: float, codes: uint8, scales: float, zero_points?: float -> Y: float",
)
def fused_block_linear(
    ctx: Context, x: Array, codes: Array, scales: Array, zero_points: Array, k: int, bits: int
) -> Array:
    """MatMulNBits of X. Rewrites make it of a product with a dequantised weight."""
    n, size = codes.shape[0], codes.shape[2] * 8 // bits
    return matmul_nbits(ctx, x, codes, scales, zero_points, k=k, n=n, block_size=size, bits=bits)


def nbits_weight(
    ctx: Context,
    b: Array,
    scales: Array,
    zero_points: Array | None,
    g_idx: Array | None,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Array:
    """The weight as [k, n] floats."""
    packed = _packed_shape(k, n, block_size, bits, weight_prepacked)
    scales, zero_points = _tables(ctx, b, scales, zero_points, packed, bits)
    xp, blocks = ctx.xp, scales.shape[1]
    if g_idx is None:
        return xp.matrix_transpose(unpack_blocks(ctx, b, scales, zero_points, bits=bits)[:, :k])
    check_shape("g_idx", g_idx, (k,), (blocks * block_size,))
    g_idx = checked_indices(ctx, g_idx[:k], blocks, negative=False)
    tables = zero_points_of(ctx, zero_points, scales, bits), scales
    zero_points, scales = (ctx.primitives.take(x, g_idx, axis=1) for x in tables)
    codes = xp.astype(xp.reshape(split_fields(ctx, b, bits), (n, -1))[:, :k], scales.dtype)
    return xp.matrix_transpose((codes - zero_points) * scales)


def check_blocks(block_size: int) -> None:
    if block_size < 16 or block_size.bit_count() != 1:
        raise InvalidArgumentError(f'"block_size" is {block_size}. Give a power of two from 16 on.')


def _check_sizes(k: int, n: int) -> None:
    if min(k, n) < 0:
        raise InvalidArgumentError(f'"K" is {k} and "N" is {n}. Give the sizes of the weight.')


def _packed_shape(k: int, n: int, block_size: int, bits: int, weight_prepacked: int) -> list[int]:
    """The shape that these attributes, once checked, give B: outputs, blocks and bytes."""
    if bits not in (2, 4, 8):
        raise InvalidArgumentError(f'"bits" is {bits}. Choose 2, 4 or 8.')
    check_blocks(block_size)
    _check_sizes(k, n)
    if weight_prepacked:
        raise InvalidArgumentError(
            f'"weight_prepacked" is {weight_prepacked}, so "B" is in a layout that is private to '
            "onnxruntime's CUDA kernels. Export the model without prepacking."
        )
    return [n, -(-k // block_size), block_size * bits // 8]


def _tables(
    ctx: Context, b: Array, scales: Array, zero_points: Array | None, packed: list[int], bits: int
) -> tuple[Array, Array | None]:
    """The checked scales and zero points, with a row for each output."""
    check_shape("B", b, packed)
    n, blocks, _ = packed
    if zero_points is not None:
        is_packed = ctx.type_of(zero_points) == DataType.UINT8
        columns = -(-blocks * bits // 8) if is_packed else blocks
        zero_points = _per_block(ctx, "zero_points", zero_points, n, columns)
    return _per_block(ctx, "scales", scales, n, blocks), zero_points


def _per_block(ctx: Context, name: str, values: Array, *shape: int) -> Array:
    """Older exporters store these tables flat."""
    if values.shape == shape:
        return values
    check_shape(name, values, shape, (prod(shape),), (*shape, 1))
    return ctx.xp.reshape(values, shape)


_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_BNB4_VALUES = {0: _FP4, 1: _NF4}
"""By `quant_type`: what each code stands for, as a share of its block's largest magnitude."""


@contrib("MatMulBnb4", "A: T, B: uint8, absmax: T -> Y: T", {"T": NARROW_FLOATS})
def matmul_bnb4(
    ctx: Context,
    a: Array,
    b: Array,
    absmax: Array,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    transb: bool = True,
    training_mode: bool = False,  # It only chooses among onnxruntime's CUDA kernels.
) -> Array:
    """A @ Wᵀ, or without `transB` A @ W, for the [N, K] weight W = value[code] * absmax.

    The 16 values are bitsandbytes' FP4 for `quant_type` 0, and its NF4 for 1. Each `absmax` serves
    `block_size` weights, which run on across the rows. A byte holds two codes, the higher first.
    """
    _check_sizes(k, n)
    check_shape("A", a, (*a.shape[:-1], k if transb else n))
    weight = bnb4_weight(ctx, b, absmax, k, n, block_size, quant_type, transb)
    return ctx.primitives.matmul(a, weight)


def bnb4_weight(
    ctx: Context,
    b: Array,
    absmax: Array,
    k: int,
    n: int,
    block_size: int,
    quant_type: int,
    transb: bool = True,
) -> Array:
    """The right operand of the product, as floats."""
    check_choice("quant_type", quant_type, _BNB4_VALUES)
    check_blocks(block_size)
    xp, count = ctx.xp, n * k
    size, blocks = -(-count // 2), -(-count // block_size)
    check_shape("B", b, (size,), (size, 1))
    check_shape("absmax", absmax, (blocks,))

    pairs = ctx.primitives.bnb4_pairs(quant_type)
    b = ctx.primitives.pad(xp.reshape(b, (size,)), [(0, blocks * block_size // 2 - size)])
    shares = xp.reshape(ctx.primitives.take(pairs, b, axis=0), (blocks, block_size))
    weight = xp.reshape(xp.reshape(shares * absmax[:, None], (-1,))[:count], (n, k))
    return xp.matrix_transpose(weight) if transb else weight


@primitive
def bnb4_pairs(ctx: Context, quant_type: int) -> Array:
    """For each byte, the values of its two codes."""
    return ctx.asarray(list(product(_BNB4_VALUES[quant_type], repeat=2)))


_CODES = (
    *(DataType.INT4, DataType.UINT4, DataType.UINT8, DataType.FLOAT4E2M1),
    *(DataType.FLOAT8E4M3FN, DataType.FLOAT8E4M3FNUZ, DataType.FLOAT8E5M2, DataType.FLOAT8E5M2FNUZ),
)


@contrib(
    "GatherBlockQuantized",
    "data: T1, indices: Tind, scales: T2, zero_points?: T1 -> output: T2",
    {"T1": _CODES, "T2": NARROW_FLOATS, "Tind": (DataType.INT32, DataType.INT64)},
    halves=True,
    exact_types=True,
)
def gather_block_quantized(
    ctx: Context,
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Gather along `gather_axis` from the table (data - zero_points) * scales.

    A scale and a zero point serve `block_size` elements along `quantize_axis`. uint8 data packs
    codes of `bits` bits, lowest first, and its zero point defaults to 2 ** (bits - 1).
    """
    xp, type_ = ctx.xp, ctx.input_types[0]
    gather_axis = normalize_axis(gather_axis, data.ndim)
    quantize_axis = normalize_axis(quantize_axis, data.ndim)
    check_choice("bits", bits, (2, 4, 8))
    per_byte = 8 // bits if type_ == DataType.UINT8 else 1
    if per_byte > 1 and not gather_axis < quantize_axis == data.ndim - 1:
        raise InvalidArgumentError(
            f"gather_axis is {gather_axis} and quantize_axis is {quantize_axis}. Values of "
            f"{bits} bits are packed along the last axis: quantise that one, and gather on another."
        )
    shape = [*data.shape[:-1], data.shape[-1] * per_byte]
    if block_size or type_.is_integer():
        check_blocks(block_size)
    block_size = block_size or max(shape[quantize_axis], 1)
    blocks = [
        -(-size // block_size) if i == quantize_axis else size for i, size in enumerate(shape)
    ]
    if not type_.is_integer():
        check_broadcasts("scales", scales, blocks)
        scales = xp.broadcast_to(scales, tuple(blocks))
    check_shape("scales", scales, blocks)
    check_shape("zero_points", zero_points, (*blocks[:-1], -(-blocks[-1] // per_byte)))
    before, size, after = shape[:gather_axis], shape[gather_axis], shape[gather_axis + 1 :]
    result = (*before, *indices.shape, *after)
    rows = checked_indices(ctx, xp.reshape(indices, (-1,)), size)
    if size == 0:
        return xp.zeros(result, dtype=scales.dtype, device=ctx.device)

    rows = block_rows = xp.astype(rows, ctx.index_dtype, copy=False) % size
    if gather_axis == quantize_axis:  # Each row that is taken becomes a block of its own.
        block_rows, block_size = rows // block_size, 1

    def unpacked(table: Array, rows: Array) -> Array:
        taken = ctx.primitives.take(table, rows, axis=gather_axis)
        return split_fields(ctx, taken, 8 // per_byte)

    scales = upcast(ctx, ctx.primitives.take(scales, block_rows, axis=gather_axis))
    if zero_points is not None:
        zero_points = unpacked(zero_points, block_rows)[..., : scales.shape[-1]]
    elif type_ == DataType.UINT8:
        zero_points = xp.full_like(scales, 2 ** (bits - 1))
    y = dequantize_linear(ctx, unpacked(data, rows), scales, zero_points, quantize_axis, block_size)
    return xp.reshape(y, result)
