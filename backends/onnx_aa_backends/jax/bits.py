"""Bit patterns as views, which keep subnormals and the payloads of NaNs."""

from __future__ import annotations

import jax
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.bits import bitcast
from onnx_aa_backends._overrides import override


@override(bitcast)
def jax_bitcast(ctx: Context, x: Array, *, to: DataType) -> Array:
    if DataType.COMPLEX64 in (to, ctx.type_of(x)):
        return x.reshape(-1).view(ctx.dtype(to)).reshape(x.shape)
    return jax.lax.bitcast_convert_type(x, ctx.dtype(to))
