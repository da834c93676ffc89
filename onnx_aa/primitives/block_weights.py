"""Weights of a few bits each, packed into bytes, with a scale for every block."""

from __future__ import annotations

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array

_MOST_UNPACKED = 2**24
"""How many elements of a weight are floats at one time."""


@primitive
def block_linear(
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
    """`x @ weight.T + bias` in float32, for the weight that `unpack_blocks` gives.

    `x` is [..., in], where the last block may be partial. With `may_round`, an override may
    multiply in bfloat16.
    """
    xp, (width, blocks, size) = ctx.xp, codes.shape
    step, parts = max(_MOST_UNPACKED * bits // max(8 * blocks * size, 1), 1), []
    for start in range(0, max(width, 1), step):
        span = slice(start, min(start + step, width))
        tables = (None if t is None else t[span, ...] for t in (codes, scales, zero_points))
        weight = unpack_blocks(ctx, *tables, bits=bits)[:, : x.shape[-1]]
        parts.append(ctx.primitives.matmul(x, xp.matrix_transpose(weight)))
    y = parts[0] if len(parts) == 1 else xp.concat(parts, axis=-1)
    return y if bias is None else y + bias


def unpack_blocks(
    ctx: Context, codes: Array, scales: Array, zero_points: Array | None, *, bits: int
) -> Array:
    """[out, in] floats, from uint8 codes [out, blocks, bytes] and scales [out, blocks]."""
    xp, middles = ctx.xp, zero_points_of(ctx, zero_points, scales, bits)
    steps = xp.astype(split_fields(ctx, codes, bits), scales.dtype) - middles[..., None]
    return xp.reshape(steps * scales[..., None], (steps.shape[0], steps.shape[1] * steps.shape[2]))


def zero_points_of(ctx: Context, given: Array | None, scales: Array, bits: int) -> Array:
    """One float for each scale. They come as that, packed by row, or not at all."""
    if given is None:
        return ctx.xp.full_like(scales, 2 ** (bits - 1))
    if ctx.type_of(given) == DataType.UINT8:
        given = split_fields(ctx, given, bits)[:, : scales.shape[1]]
    return ctx.xp.astype(given, scales.dtype, copy=False)


def split_fields(ctx: Context, words: Array, bits: int, *, run: int = 1, width: int = 8) -> Array:
    """Cut the low `width` bits of each word along the last axis into fields, lowest first.

    With `run`, that many words give their first fields, then their second fields, and so on.
    """
    if bits == width:
        return words
    xp, (*rest, size) = ctx.xp, words.shape
    runs = xp.reshape(words, (*rest, size // run, run))
    fields = [(runs >> shift) & (2**bits - 1) for shift in range(0, width, bits)]
    return xp.reshape(xp.stack(fields, axis=-2), (*rest, size * len(fields)))
