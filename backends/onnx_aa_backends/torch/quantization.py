"""Quantisation in place, and products with weights of a few bits, which stay that small."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import is_at_least
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.quantization import (
    block_linear,
    dequantize,
    dynamic_quantize,
    quantize,
    split_fields,
    zero_points_of,
)
from onnx_aa.tuned.quantized import MOST_UNPACKED, dynamic_steps, steps_of
from onnx_aa_backends._overrides import override
from onnx_aa_backends._prepacking import Tiles
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import is_wrapped
from onnx_aa_backends.torch.modes import (
    is_compiled,
    is_for_inductor,
    is_inference,
    is_plain_inference,
)
from onnx_aa_backends.torch.onednn import (
    has_avx,
    is_whole_constant,
    packed_once,
    packing_context,
    release,
)


@override(quantize)
def torch_quantize(ctx: Context, x: Array, zero_point: Array | None, *, to: DataType) -> Array:
    if is_transformed(x, zero_point):
        return NotImplemented
    y, (low, high) = x.detach().round(), steps_of(to)
    if is_for_inductor():  # Two selections are the least work there, and the first takes NaN.
        y = y if zero_point is None else y + zero_point.detach().to(y.dtype)
        y = torch.where(y > low, y, low)
        return torch.where(y < high, y, high).to(ctx.dtype(to))
    if zero_point is not None and not is_all_zero(zero_point):
        y.add_(zero_point.detach())
    y.nan_to_num_(float(low)).clamp_(low, high)
    # The direct conversion to bytes is not vectorised, and takes four times as long.
    return (y.to(torch.int16) if to.bitwidth <= 8 else y).to(ctx.dtype(to))


@override(dequantize)
def torch_dequantize(ctx: Context, x: Array, scale: Array, zero_point: Array | None) -> Array:
    if not is_plain_inference([x, scale, zero_point]):
        return NotImplemented
    y = x.to(scale.dtype, copy=True)
    if zero_point is not None and not is_all_zero(zero_point):
        y.sub_(zero_point.to(y.dtype))
    return y.mul_(scale)


@override(dynamic_quantize)
def torch_dynamic_quantize(ctx: Context, x: Array) -> Any:
    if is_for_inductor() and x.is_cpu:  # Else it works all three out wherever they are read.
        x = ctx.primitives.store(x) if x.ndim < 4 else x  # An image keeps its channels last.
        scale, zero_point = map(ctx.primitives.store, dynamic_quantize(ctx, x)[1:])
        return ctx.primitives.quantize(x / scale, zero_point, to=DataType.UINT8), scale, zero_point
    # On a CPU, the arithmetic on the range is far cheaper in Python's numbers than in tensors.
    if not (x.is_cpu and x.dtype is torch.float32 and is_plain_inference([x]) and x.numel()):
        return NotImplemented
    least, most = torch.aminmax(x)
    if (steps := dynamic_steps(least.item(), most.item())) is None:
        return NotImplemented
    scale, zero_point, saturates = steps
    divisor = torch.scalar_tensor(scale, dtype=x.dtype, device=x.device)
    y = x.div(divisor).round_().to(torch.int16).add_(zero_point)
    if saturates:
        y.clamp_(0, 255)
    return (
        y.to(torch.uint8),
        divisor,
        torch.scalar_tensor(zero_point, dtype=torch.uint8, device=x.device),
    )


def is_transformed(*tensors: Array | None) -> bool:
    """Whether `torch.func` is at work, under which writing in place can fail."""
    return any(x is not None and is_wrapped(x) for x in tensors)


def is_all_zero(x: Array) -> bool:
    """Whether it is a constant of zeros, on a CPU."""
    if not (x.is_cpu and is_whole_constant(x) and is_plain_inference([x])):
        return False
    return not packed_once(_has_any, x)


def _has_any(x: Array) -> bool:
    return bool(x.any())


_BLOCK_SIZES = (32, 64, 128, 256)
_MOST_ROWS = 128
"""torch's own product unpacks the weight again for every four rows."""
_PACKED_TOGETHER = 2**12
"""A multiple of the 64 outputs that torch's layout interleaves."""


@override(block_linear)
def torch_block_linear(
    ctx: Context,
    x: Array,
    codes: Array,
    scales: Array,
    zero_points: Array | None,
    bias: Array | None,
    *,
    bits: int,
    may_round: bool,
) -> Array:
    tables = (codes, scales) if zero_points is None else (codes, scales, zero_points)
    if not (x.is_cpu and x.dtype is torch.float32 and is_inference([x, bias])):
        return NotImplemented
    if 0 in (*x.shape, *codes.shape) or not all(map(is_whole_constant, tables)):
        return NotImplemented
    (width, blocks, length), depth = codes.shape, x.shape[-1]
    is_regular = 2 * length in _BLOCK_SIZES and depth == 2 * length * blocks and not width % 16
    has_kernel = bits == 4 and has_avx() and _private.int4_product is not None
    is_native = may_round and is_regular and has_kernel
    if is_native and x.numel() <= _MOST_ROWS * depth:
        weight, steps = packed_once(_pack_4_bits, codes, scales, zero_points)
        rows = x.reshape(-1, depth).bfloat16().contiguous()
        y = _private.int4_product(rows, weight, 2 * length, steps).float()
        return (y if bias is None else y + bias).view(*x.shape[:-1], width)
    if is_compiled():
        return _by_fields(ctx, x, codes, scales, zero_points, bias, bits)
    if is_native:
        return NotImplemented
    return packed_once(_pack_tiles, codes, scales, zero_points, bits).linear(ctx, x, bias)


def _by_fields(
    ctx: Context, x: Array, codes: Array, scales: Array, zero_points: Any, bias: Any, bits: int
) -> Array:
    """A product for each field of the bytes, which Inductor unpacks with vector instructions."""
    (width, blocks, length), count = codes.shape, 8 // bits
    is_row = is_at_least(1, prod(x.shape[:-1]))  # Then no weight is ever stored as a float.
    if not is_row and codes.numel() * count > MOST_UNPACKED:
        return NotImplemented
    rows = torch.constant_pad_nd(x, (0, blocks * length * count - x.shape[-1]))
    parts = ctx.primitives.store(rows.reshape(-1, blocks, length, count).movedim(-1, 0))
    if zero_points is not None and zero_points.dtype is torch.uint8:
        zero_points = packed_once(_unpack_zero_points, zero_points, scales, bits)
    middles = zero_points_of(ctx, zero_points, scales, bits)
    y: Array = 0
    for index, part in enumerate(parts):
        fields = (codes.int() >> index * bits) & (2**bits - 1)
        w = (fields.float() - middles[..., None]) * scales[..., None]
        y = y + (w * part if is_row else part.flatten(1) @ w.flatten(1).T)
    y = (y.sum((1, 2)) if is_row else y).view(*x.shape[:-1], width)
    return y if bias is None else y + bias


def _unpack_zero_points(zero_points: Array, scales: Array, bits: int) -> Array:
    return zero_points_of(packing_context(), zero_points, scales, bits)


def _pack_tiles(codes: Array, scales: Array, zero_points: Array | None, bits: int) -> Tiles:
    tiles = Tiles.of(packing_context(), codes, scales, zero_points, bits)
    release(codes, scales, zero_points)
    return tiles


def _pack_4_bits(codes: Array, scales: Array, zero_points: Array | None) -> tuple[Array, Array]:
    """torch takes a weight for `(code - 8) * scale + shift`."""
    ctx = packing_context()
    weight: Array = torch.empty_like(codes.flatten(1), memory_format=torch.contiguous_format)
    for part, packed in zip(
        codes.split(_PACKED_TOGETHER), weight.split(_PACKED_TOGETHER), strict=True
    ):
        fields = split_fields(ctx, part, 4).flatten(1).int().contiguous()
        packed.copy_(_private.pack_int4(fields, 1))
    shifts = (8 - zero_points_of(ctx, zero_points, scales, 4)) * scales
    steps = torch.stack([scales.T.bfloat16(), shifts.T.bfloat16()], -1).contiguous()
    release(codes, scales, zero_points)
    return weight, steps
