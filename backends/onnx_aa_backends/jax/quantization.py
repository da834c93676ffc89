"""Division that XLA leaves as it is, and weights that it unpacks in one pass."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.block_weights import block_linear
from onnx_aa.primitives.quantization import exact_divide
from onnx_aa_backends._overrides import override


@override(exact_divide)
def jax_exact_divide(ctx: Context, x: Array, divisor: Array) -> Array:
    # XLA multiplies by the reciprocal of a divisor that it knows to be constant or broadcast.
    return x / jax.lax.optimization_barrier(jnp.broadcast_to(divisor, x.shape))  # type: ignore[no-untyped-call]


@override(block_linear)
def jax_block_linear(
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
    portable = partial(block_linear, ctx, bits=bits, may_round=may_round)
    return ctx.once((block_linear, bits), lambda: jax.jit(portable))(
        x, codes, scales, zero_points, bias
    )
