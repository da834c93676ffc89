"""Fused normalisation."""

from __future__ import annotations

import torch
from torch.nn import functional

from onnx_aa.context import Context
from onnx_aa.primitives.matmul import widen
from onnx_aa.primitives.normalization import layer_norm, rms_norm
from onnx_aa.value_types import Array
from onnx_aa_backends._overrides import override


def _fuses(parameter: Array | None, x: Array, shape: torch.Size) -> bool:
    return parameter is None or (parameter.shape == shape and parameter.dtype is x.dtype)


@override(layer_norm)
def torch_layer_norm(
    ctx: Context, x: Array, scale: Array | None, bias: Array | None, *, axis: int, epsilon: float
) -> Array:
    shape = x.shape[axis:]
    if x.numel() == 0:
        return NotImplemented
    if _fuses(scale, x, shape) and _fuses(bias, x, shape):
        return functional.layer_norm(x, shape, scale, bias, epsilon)
    if scale is None or bias is None:
        return NotImplemented
    y = functional.layer_norm(widen(ctx, x), shape, eps=epsilon)
    return torch.addcmul(widen(ctx, bias), y, widen(ctx, scale)).to(x.dtype)


@override(rms_norm)
def torch_rms_norm(
    ctx: Context, x: Array, scale: Array | None, *, axis: int, epsilon: float
) -> Array:
    shape = x.shape[axis:]
    if x.numel() == 0 or not _fuses(scale, x, shape):
        return NotImplemented
    # torch 2.4 would square halves as they are.
    scale = None if scale is None else widen(ctx, scale)
    return functional.rms_norm(widen(ctx, x), list(shape), scale, epsilon).to(x.dtype)
