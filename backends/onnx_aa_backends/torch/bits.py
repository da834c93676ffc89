"""Bit patterns as views, which keep subnormals and the payloads of NaNs."""

from __future__ import annotations

from onnx_ir import DataType

from onnx_aa.context import Context
from onnx_aa.primitives.bits import bitcast
from onnx_aa.value_types import Array
from onnx_aa_backends._overrides import override


@override(bitcast)
def torch_bitcast(ctx: Context, x: Array, *, to: DataType) -> Array:
    return x.detach().resolve_conj().resolve_neg().view(ctx.dtype(to))
