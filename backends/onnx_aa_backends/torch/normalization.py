"""Fused normalisation."""

from __future__ import annotations

import torch
from torch.nn import functional

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.matmul import widen
from onnx_aa.primitives.normalization import (
    layer_norm,
    rms_norm,
    trailing_axes,
)
from onnx_aa.tuned.ranges import SAFE_SUM
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch.modes import is_plain_inference


def _fuses(parameter: Array | None, x: Array, shape: torch.Size) -> bool:
    return parameter is None or (parameter.shape == shape and parameter.dtype is x.dtype)


@override(layer_norm)
def torch_layer_norm(
    ctx: Context, x: Array, scale: Array | None, bias: Array | None, *, axis: int, epsilon: float
) -> Array:
    shape = x.shape[axis:]
    is_fused = _fuses(scale, x, shape) and _fuses(bias, x, shape)
    if x.numel() == 0 or not epsilon > SAFE_SUM:
        return NotImplemented
    if not is_fused and (scale is None or bias is None):
        return NotImplemented
    rows, weight, shift = (x, scale, bias) if is_fused else (widen(ctx, x), None, None)
    if x.dtype is torch.float16 or ctx.is_in_users_trace(x):  # No square of a float16 overflows.
        y = functional.layer_norm(rows, shape, weight, shift, epsilon)
    else:
        y, _, inverse = torch.native_layer_norm(rows, shape, weight, shift, epsilon)
        if not (inverse.min().item() > 0 if ctx.may_read(x) else ctx.assume(inverse > 0)):
            return NotImplemented
    return y if is_fused else torch.addcmul(widen(ctx, bias), y, widen(ctx, scale)).to(x.dtype)


@override(rms_norm)
def torch_rms_norm(
    ctx: Context, x: Array, scale: Array | None, *, axis: int, epsilon: float
) -> Array:
    shape = x.shape[axis:]
    if x.numel() == 0 or not _fuses(scale, x, shape) or not epsilon > SAFE_SUM:
        return NotImplemented
    if (
        x.is_cpu
        and x.dtype is torch.float32
        and is_plain_inference([x, scale])
        and _is_token(x, shape)
    ):
        square = torch.linalg.vector_norm(x).item() ** 2 / x.numel() + epsilon
        if SAFE_SUM < square < 1e38:
            y = x.mul(square**-0.5)
            return y if scale is None else y.mul_(scale)
    # torch 2.4 would square halves as they are.
    wide, scale = widen(ctx, x), None if scale is None else widen(ctx, scale)
    if ctx.is_in_users_trace(x):
        return functional.rms_norm(wide, list(shape), scale, epsilon).to(x.dtype)
    square = (wide * wide).mean(trailing_axes(x, axis), keepdim=True)
    if not (square.max().item() < torch.inf if ctx.may_read(x) else ctx.assume(square < torch.inf)):
        return NotImplemented
    y = wide * (square + epsilon).rsqrt()
    return (y if scale is None else y * scale).to(x.dtype)


def _is_token(x: Array, shape: torch.Size) -> bool:
    """A language model normalises one short row at a time, which takes fewer calls."""
    return bool(x.numel() == shape.numel() <= 2**14)
