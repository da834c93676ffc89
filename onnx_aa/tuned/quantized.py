"""Large weights that are unpacked a part at a time: by outputs, or only for the chosen experts."""

from __future__ import annotations

from functools import cache
from operator import itemgetter
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.overrides import tuned
from onnx_aa.core.value_types import Array
from onnx_aa.kernels.nn.mixture_of_experts import Expert, run_experts
from onnx_aa.kernels.quantized.block_weights import bnb4_pairs
from onnx_aa.kernels.quantized.gguf import gguf_codebook
from onnx_aa.kernels.quantized.packing import place_values
from onnx_aa.primitives.quantization import block_linear, per_map
from onnx_aa.tuned.tables import keep
from onnx_aa.tuned.tensors import assign_blocks

MOST_UNPACKED = 2**24
"""How many elements of a weight are floats at one time."""

keep(bnb4_pairs, gguf_codebook, place_values)


@tuned(block_linear)
def block_linear_in_slices(ctx: Context, x: Array, *tables: Array, bits: int, **rest: Any) -> Array:
    """Takes a run of outputs at a time. Every table, the bias too, has a row for each output."""
    (width, blocks, size), parts = tables[0].shape, []
    step = max(MOST_UNPACKED * bits // max(8 * blocks * size, 1), 1)
    if width <= step:
        return block_linear(ctx, x, *tables, bits=bits, **rest)
    for start in range(0, width, step):
        own = (t if t is None else t[start : min(start + step, width), ...] for t in tables)
        parts.append(block_linear(ctx, x, *own, bits=bits, **rest))
    return ctx.xp.concat(parts, axis=-1)


@tuned(run_experts)
def _by_block(ctx: Context, expert: Expert, count: int, rows: Array, chosen: Array) -> Array:
    """Equal blocks of rows that each have one expert, which is at most twice the least work."""
    xp, take, (tokens, k) = ctx.xp, ctx.primitives.take, chosen.shape
    size = -(-tokens * k // count)
    slots, owners = assign_blocks(ctx, xp.reshape(chosen, (-1,)), count, size)
    routed = xp.arange(tokens * k, dtype=ctx.index_dtype, device=ctx.device) // k
    # A spare row repeats the first token, and nothing reads its result.
    sources = xp.zeros((owners.shape[0] * size,), dtype=routed.dtype, device=ctx.device)
    sources = xp.reshape(ctx.primitives.scatter(sources, slots, routed), (-1, size))

    def run(owner: Array, block: Array) -> list[Array]:
        return [expert(lambda table: take(table, owner, axis=0), block)]

    _, (y,) = ctx.primitives.scan(run, [], [owners, take(rows, sources, axis=0)])
    return take(xp.reshape(y, (-1, rows.shape[1])), xp.reshape(slots, chosen.shape), axis=0)


@tuned(run_experts)
def _by_expert(ctx: Context, expert: Expert, count: int, rows: Array, chosen: Array) -> Array:
    """Where the choices cost nothing to read, each chosen expert runs once, on its own rows."""
    if not ctx.may_read(chosen):
        return NotImplemented
    take, owners, parts = ctx.primitives.take, ctx.to_host(chosen), []
    for owner in np.unique(owners).tolist():
        own = take(rows, ctx.asarray(np.nonzero(owners == owner)[0]), axis=0)
        parts.append(expert(itemgetter((owner, ...)), own))
    places = np.argsort(np.argsort(owners, axis=None, kind="stable")).reshape(owners.shape)
    return take(ctx.xp.concat(parts), ctx.asarray(places), axis=0)


# For the backends' own quantisers

EXACT = 2**24
"""float32 holds every integer up to this."""


def dynamic_steps(least: float, most: float) -> tuple[float, int, bool] | None:
    """For float32 values in this range: the scale, the zero point, and whether any saturates.

    None unless the scale is positive and finite.
    """
    low, high = np.float32(min(least, 0)), np.float32(max(most, 0))
    scale = (high - low) / np.float32(255)
    if not 0 < scale < np.inf:
        return None
    first, last = round(float(low / scale)), round(float(high / scale))
    zero_point = min(-first, 255)
    return float(scale), zero_point, first + zero_point < 0 or last + zero_point > 255


@cache
def steps_of(type_: DataType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    return int(type_.min), int(type_.max)


def rescaled(
    ctx: Context, sums: Array, offset: Array | None, scale: Array, bias: Array | None, axes: int = 0
) -> Array:
    """`float32(sums + offset) * scale + bias`, in place on exact sums of float32 or int32.

    So many axes follow that of the outputs.
    """
    xp = ctx.xp
    if offset is not None:
        # The sum of two exact floats is rounded once, as that of the integers would be.
        if max(-int(offset.min()), int(offset.max())) > EXACT:
            sums = xp.astype(sums, xp.int32, copy=False)
        sums += per_map(ctx, xp.astype(offset, sums.dtype), axes)
    y = sums if sums.dtype == scale.dtype else xp.astype(sums, scale.dtype)
    y *= per_map(ctx, scale, axes) if axes else scale
    if bias is not None:
        y += per_map(ctx, bias, axes) if axes else bias
    return y
