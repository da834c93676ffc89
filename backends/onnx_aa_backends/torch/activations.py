"""Elementwise functions, softmax and normalisation as single torch calls."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import is_at_least
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.activations import (
    clip,
    ends_in_halves,
    erf,
    erfc,
    gelu,
    leaky_relu,
    power,
    relu,
    sigmoid,
)
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.normalization import layer_norm, rms_norm, softmax, trailing_axes
from onnx_aa.tuned.ranges import SAFE_SUM
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch.gradients import may_differentiate, needs_gradient
from onnx_aa_backends.torch.inductor import drifts
from onnx_aa_backends.torch.modes import is_plain_inference, is_recorded_on_cpu

_FUSED_GELU_FROM = 2**12
"""torch's exact GELU is off by up to 1e-6 on a CPU, which is much for small negative results. It
is three times faster than the spelt-out form on large tensors, but saves little below this size."""
_GELU_IS_IDENTITY = 10.0
_HAS_MKL = torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
"""Without it, as in Inductor or for halves, erf on a CPU is off by up to 4e-7: much, near zero."""


@override(relu)
def torch_relu(ctx: Context, x: Array) -> Array:
    return torch.relu(x)


@override(leaky_relu)
def torch_leaky_relu(ctx: Context, x: Array, alpha: float) -> Array:
    # torch multiplies 0 by alpha too, which shows where alpha is negative or infinite.
    return torch.nn.functional.leaky_relu(x, alpha) if 0 < alpha <= 1 else NotImplemented


@override(sigmoid)
def torch_sigmoid(ctx: Context, x: Array) -> Array:
    return torch.sigmoid(x)


@override(erf)
def torch_erf(ctx: Context, x: Array) -> Array:
    is_rough = x.is_cpu and (not _HAS_MKL or is_recorded_on_cpu(x) or x.dtype.itemsize == 2)
    return NotImplemented if is_rough and not ctx.is_in_users_trace(x) else torch.erf(x)


@override(erfc)
def torch_erfc(ctx: Context, x: Array) -> Array:
    return torch.erfc(x)


@override(gelu)
def torch_gelu(ctx: Context, x: Array, *, approximate: bool) -> Array:
    if x.is_cpu and ends_in_halves(ctx, x):  # torch's own is several steps off below zero.
        return NotImplemented
    if approximate:
        return torch.nn.functional.gelu(x, approximate="tanh")
    if is_at_least(_FUSED_GELU_FROM - 1, x.numel()):
        return NotImplemented
    y = torch.nn.functional.gelu(x)
    if not x.is_cpu or ctx.is_in_users_trace(y):
        return y
    if not ctx.is_traced(y) and not gelu_may_have_overflowed(ctx, y):
        return y
    return torch.where(x > _GELU_IS_IDENTITY, x, y)


def gelu_may_have_overflowed(ctx: Context, y: Array) -> bool:
    """With AVX-512, oneDNN's exact GELU gives inf past half the largest float, and NaN for inf."""
    if ctx.is_traced(y):
        return not ctx.assume(y.amax() < math.inf)
    return not math.isfinite(y.sum().item())


@override(softmax)
def torch_softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    if not x.is_cpu or ctx.is_in_users_trace(x):
        return torch.softmax(x, dim=axis)
    # Off the last axis, a CPU rounds the exponentials of halves before it divides them.
    if not drifts(x, [axis]) and (x.element_size() > 2 or axis in (-1, x.ndim - 1)):
        return torch.softmax(x, dim=axis)
    # `torch.sum` adds in a cascade, which softmax does not.
    y = torch.softmax(upcast(ctx, x), dim=axis)
    return (y / y.sum(axis, keepdim=True)).to(x.dtype)


@override(clip)
def torch_clip(ctx: Context, x: Array, low: Array | float, high: Array | float) -> Array:
    if may_differentiate(x):  # From torch 2.14 on, `clamp` passes no gradient at its bounds.
        return NotImplemented
    low, high = _as_number(ctx, low), _as_number(ctx, high)
    if isinstance(low, torch.Tensor) or isinstance(high, torch.Tensor):
        if is_recorded_on_cpu(x):  # Inductor fails to fuse a `clamp` by tensors into a layer.
            low, high = (b if torch.is_tensor(b) else x.new_full((), b) for b in (low, high))
            return torch.minimum(torch.maximum(x, low), high)
        return x.clamp(min=low).clamp(max=high)
    return x.clamp(low, high)


@override(power)
def torch_power(ctx: Context, x: Array, exponent: Array) -> Array:
    # Only for a Python number does torch turn a power into products or a root.
    number = _as_number(ctx, exponent) if exponent.ndim <= x.ndim else exponent
    if isinstance(number, torch.Tensor) and exponent.dtype == x.dtype and ctx.is_in_users_trace(x):
        return x**exponent
    if isinstance(number, torch.Tensor) or number not in (2, 3, 0.5):
        return NotImplemented
    return torch.where(x == -torch.inf, torch.inf, x).sqrt() if number == 0.5 else x**number


def _as_number(ctx: Context, x: Array | float) -> Any:
    """A tensor's one value, if reading it stalls no device and escapes no trace or gradient."""
    if not isinstance(x, torch.Tensor) or not x.is_cpu or x.numel() != 1:
        return x
    is_differentiated = x.requires_grad or _private.is_wrapped(x) or needs_gradient(x)
    return x if is_differentiated or ctx.is_traced(x) else x.item()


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
    rows, weight, shift = (x, scale, bias) if is_fused else (upcast(ctx, x), None, None)
    if x.dtype is torch.float16 or ctx.is_in_users_trace(x):  # No square of a float16 overflows.
        y = functional.layer_norm(rows, shape, weight, shift, epsilon)
    else:
        y, _, inverse = torch.native_layer_norm(rows, shape, weight, shift, epsilon)
        if not (inverse.min().item() > 0 if ctx.may_read(x) else ctx.assume(inverse, 0)):
            return NotImplemented
    return y if is_fused else torch.addcmul(upcast(ctx, bias), y, upcast(ctx, scale)).to(x.dtype)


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
    wide, scale = upcast(ctx, x), None if scale is None else upcast(ctx, scale)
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
