"""Bit patterns as views, which keep subnormals and the payloads of NaNs."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.bits import bitcast
from onnx_aa_backends._overrides import override


@override(bitcast)
def numpy_bitcast(ctx: Context, x: Array, *, to: DataType) -> Array:
    return np.asarray(x).view(ctx.dtype(to))
