"""Weights that XLA unpacks in one pass."""

from __future__ import annotations

from functools import partial

import jax

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.quantization import block_linear
from onnx_aa.tuned.quantized import block_linear_in_slices
from onnx_aa_backends._overrides import override


@override(block_linear)
def jax_block_linear(ctx: Context, *arrays: Array, bits: int, may_round: bool) -> Array:
    portable = partial(block_linear_in_slices, ctx, bits=bits, may_round=may_round)
    return ctx.once((block_linear, bits), lambda: jax.jit(portable))(*arrays)
