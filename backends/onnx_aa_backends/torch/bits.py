"""Bit patterns as views, which keep subnormals and the payloads of NaNs."""

from __future__ import annotations

import torch
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.bits import bitcast
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import is_jit_tracing

_BATCHES_VIEWS = torch.__version__ >= "2.13"
"""torch 2.4 cannot view another dtype under `vmap`. The versions between are untested.
`torch.jit.trace` never can."""


@override(bitcast)
def torch_bitcast(ctx: Context, x: Array, *, to: DataType) -> Array:
    if is_jit_tracing() or (not _BATCHES_VIEWS and _private.is_wrapped(x)):
        return NotImplemented
    return x.detach().resolve_conj().resolve_neg().view(ctx.dtype(to))
