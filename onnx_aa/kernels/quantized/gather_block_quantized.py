"""GatherBlockQuantized: a lookup in a quantised table, which unpacks only the rows taken."""

from __future__ import annotations

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_broadcasts, check_shape
from onnx_aa.kernels.quantized.matmul_nbits import NARROW_FLOATS, check_blocks
from onnx_aa.kernels.quantized.quantization import dequantize_linear
from onnx_aa.primitives.block_weights import split_fields
from onnx_aa.primitives.matmul import widen

_CODES = (
    *(DataType.INT4, DataType.UINT4, DataType.UINT8, DataType.FLOAT4E2M1),
    *(DataType.FLOAT8E4M3FN, DataType.FLOAT8E4M3FNUZ, DataType.FLOAT8E5M2, DataType.FLOAT8E5M2FNUZ),
)


@kernel(
    "GatherBlockQuantized",
    domain=MICROSOFT,
    signature="data: T1, indices: Tind, scales: T2, zero_points?: T1 -> output: T2",
    constraints={"T1": _CODES, "T2": NARROW_FLOATS, "Tind": (DataType.INT32, DataType.INT64)},
    halves=True,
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
    ctx.reserve(result, scales.dtype)
    rows = checked_indices(ctx, xp.reshape(indices, (-1,)), size)
    if size == 0:
        return xp.zeros(result, dtype=scales.dtype, device=ctx.device)

    rows = block_rows = xp.astype(rows, ctx.index_dtype, copy=False) % size
    if gather_axis == quantize_axis:  # Each row that is taken becomes a block of its own.
        block_rows, block_size = rows // block_size, 1

    def unpacked(table: Array, rows: Array) -> Array:
        taken = ctx.primitives.take(table, rows, axis=gather_axis)
        return split_fields(ctx, taken, 8 // per_byte)

    scales = widen(ctx, ctx.primitives.take(scales, block_rows, axis=gather_axis))
    if zero_points is not None:
        zero_points = unpacked(zero_points, block_rows)[..., : scales.shape[-1]]
    elif type_ == DataType.UINT8:
        zero_points = xp.full_like(scales, 2 ** (bits - 1))
    y = dequantize_linear(ctx, unpacked(data, rows), scales, zero_points, quantize_axis, block_size)
    return xp.reshape(y, result)
