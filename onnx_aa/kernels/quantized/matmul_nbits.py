"""MatMulNBits: floats times weights of a few bits each, with a scale for every block."""

from __future__ import annotations

from math import prod

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import HALVES, Array
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.quantized._bit_fields import split_fields

NARROW_FLOATS = (DataType.FLOAT, *HALVES)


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
    accuracy_level: int = 0,  # The least that is acceptable. We always give float32's.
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

    weight = unpack_weight(ctx, b, scales, zero_points, g_idx, k, n, block_size, bits)
    return ctx.primitives.linear(a, weight, bias)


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
    xp, blocks = ctx.xp, -(-k // block_size)
    check_shape("B", b, (n, blocks, block_size * bits // 8))
    codes = xp.astype(split_fields(ctx, b, bits), scales.dtype)
    scales = _per_block(ctx, "scales", scales, n, blocks)
    zero_points = _zero_points(ctx, zero_points, scales, bits)
    if g_idx is None:
        weight = (codes - zero_points[..., None]) * scales[..., None]
        weight = xp.reshape(weight, (n, -1))[:, :k]
    else:
        check_shape("g_idx", g_idx, (k,), (blocks * block_size,))
        g_idx = checked_indices(ctx, g_idx[:k], blocks, negative=False)
        take = ctx.primitives.take
        zero_points, scales = (take(x, g_idx, axis=1) for x in (zero_points, scales))
        weight = (xp.reshape(codes, (n, -1))[:, :k] - zero_points) * scales
    return xp.matrix_transpose(weight)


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


def _zero_points(ctx: Context, given: Array | None, scales: Array, bits: int) -> Array:
    """One for each scale, as floats."""
    xp, (n, blocks) = ctx.xp, scales.shape
    if given is None:
        return xp.full_like(scales, 2 ** (bits - 1))
    if ctx.type_of(given) != DataType.UINT8:
        return xp.astype(_per_block(ctx, "zero_points", given, n, blocks), scales.dtype, copy=False)
    packed = _per_block(ctx, "zero_points", given, n, -(-blocks * bits // 8))
    return xp.astype(split_fields(ctx, packed, bits)[:, :blocks], scales.dtype)


def _per_block(ctx: Context, name: str, values: Array, *shape: int) -> Array:
    """Older exporters store these tables flat."""
    check_shape(name, values, shape, (prod(shape),), (*shape, 1))
    return ctx.xp.reshape(values, shape)
