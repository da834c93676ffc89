"""MatMulNBits: floats times weights of a few bits each, with a scale for every block."""

from __future__ import annotations

from math import prod

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import HALVES, Array
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import FUSED, MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.primitives.block_weights import split_fields, unpack_blocks, zero_points_of

NARROW_FLOATS = (DataType.FLOAT, *HALVES)
_ALLOW_BFLOAT16 = (3, 4)
"""The values of `accuracy_level` that let the input be rounded to bfloat16, or to int8."""


@kernel(
    "MatMulNBits",
    domain=MICROSOFT,
    signature="A: T1, B: uint8, scales: T1, zero_points?: T3, g_idx?: int32, bias?: T1 -> Y: T1",
    constraints={"T1": NARROW_FLOATS, "T3": (DataType.UINT8, *NARROW_FLOATS)},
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
    _check_layout(k, n, block_size, bits, weight_prepacked)
    check_shape("A", a, (*a.shape[:-1], k))
    check_shape("bias", bias, (n,))
    ctx.reserve((*a.shape[:-1], n), a.dtype)
    if 0 in b.shape:  # An omitted projection.
        packed = (n, -(-k // block_size), block_size * bits // 8)
        check_shape("B", b, [size and full for size, full in zip(b.shape, packed, strict=False)])
        y = ctx.xp.zeros((*a.shape[:-1], n), dtype=a.dtype, device=ctx.device)
        return y if bias is None else y + bias

    if g_idx is not None:
        weight = unpack_weight(ctx, b, scales, zero_points, g_idx, k, n, block_size, bits)
        return ctx.primitives.linear(a, weight, bias)
    tables = _tables(ctx, b, scales, zero_points, k, n, block_size, bits)
    may_round = accuracy_level in _ALLOW_BFLOAT16
    return ctx.primitives.block_linear(a, b, *tables, bias, bits=bits, may_round=may_round)


@kernel(
    "BlockLinear",
    domain=FUSED,
    signature="X: float, codes: uint8, scales: float, zero_points?: float -> Y: float",
)
def fused_block_linear(
    ctx: Context,
    x: Array,
    codes: Array,
    scales: Array,
    zero_points: Array | None,
    k: int,
    bits: int,
) -> Array:
    """What a rewrite makes of a product with a dequantised weight."""
    n, _, size = codes.shape
    return matmul_nbits(
        ctx, x, codes, scales, zero_points, k=k, n=n, block_size=size * 8 // bits, bits=bits
    )


def unpack_weight(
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
    _check_layout(k, n, block_size, bits, weight_prepacked)
    scales, zero_points = _tables(ctx, b, scales, zero_points, k, n, block_size, bits)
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


def check_sizes(k: int, n: int) -> None:
    if min(k, n) < 0:
        raise InvalidArgumentError(f'"K" is {k} and "N" is {n}. Give the sizes of the weight.')


def _check_layout(k: int, n: int, block_size: int, bits: int, weight_prepacked: int) -> None:
    if bits not in (2, 4, 8):
        raise InvalidArgumentError(f'"bits" is {bits}. Choose 2, 4 or 8.')
    check_blocks(block_size)
    check_sizes(k, n)
    if weight_prepacked:
        raise InvalidArgumentError(
            f'"weight_prepacked" is {weight_prepacked}, so "B" is in a layout that is private to '
            "onnxruntime's CUDA kernels. Export the model without prepacking."
        )


def _tables(
    ctx: Context,
    b: Array,
    scales: Array,
    zero_points: Array | None,
    k: int,
    n: int,
    block_size: int,
    bits: int,
) -> tuple[Array, Array | None]:
    """The checked scales and zero points, with a row for each output."""
    blocks = -(-k // block_size)
    check_shape("B", b, (n, blocks, block_size * bits // 8))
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
