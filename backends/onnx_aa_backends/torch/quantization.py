"""Quantisation in place, and products of bytes on the processor's own instructions."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.fused import quantized_linear
from onnx_aa.primitives.quantization import dynamic_quantize, quantize, quantized_matmul
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch.modes import is_plain_inference
from onnx_aa_backends.torch.onednn import is_whole_constant, packed_once


@override(quantize)
def torch_quantize(ctx: Context, x: Array, zero_point: Array | None, *, to: DataType) -> Array:
    if _is_transformed(x, zero_point):
        return NotImplemented
    y = x.detach().round()
    if zero_point is not None:
        y.add_(zero_point.detach())
    y.nan_to_num_(float(to.min)).clamp_(int(to.min), int(to.max))
    # The direct conversion to bytes is not vectorised, and takes four times as long.
    return (y.to(torch.int16) if to.bitwidth <= 8 else y).to(ctx.dtype(to))


@override(dynamic_quantize)
def torch_dynamic_quantize(ctx: Context, x: Array) -> Any:
    # On a CPU, the arithmetic on the range is far cheaper in NumPy's scalars than in tensors.
    if not (x.is_cpu and x.dtype is torch.float32 and x.numel() and is_plain_inference([x])):
        return NotImplemented
    least, most = torch.aminmax(x)
    low, high = np.float32(min(least.item(), 0)), np.float32(max(most.item(), 0))
    scale = (high - low) / np.float32(255)
    if not 0 < scale < np.inf:
        return NotImplemented
    zero_point = min(round(-low / scale), 255)
    divisor = torch.scalar_tensor(float(scale), dtype=x.dtype, device=x.device)
    y = x.div(divisor).round_().to(torch.int16).add_(zero_point)
    if not 0 <= round(low / scale) + zero_point <= round(high / scale) + zero_point <= 255:
        y.clamp_(0, 255)
    return (
        y.to(torch.uint8),
        divisor,
        torch.scalar_tensor(zero_point, dtype=torch.uint8, device=x.device),
    )


@override(quantized_linear)
def torch_quantized_linear(
    ctx: Context,
    a: Array,
    b: Array,
    a_zero_point: Array | None,
    b_zero_point: Array | None,
    scale: Array,
    bias: Array | None,
) -> Array:
    is_plain = a.is_cpu and (a.dtype, b.dtype) == (torch.uint8, torch.int8) and min(b.shape) > 1
    if not (is_plain and a.numel() and is_whole_constant(b)):
        return NotImplemented
    if not is_plain_inference([a, a_zero_point, b_zero_point, scale, bias]):
        return NotImplemented
    if b_zero_point is not None and _has_nonzero(b_zero_point):
        return NotImplemented
    if not (_has_byte_products() or packed_once(b, "pairs", lambda: _fits_pair_products(b))):
        return NotImplemented
    onednn = torch.ops.onednn
    weight, one, zero = packed_once(
        b, "bytes", lambda: (onednn.qlinear_prepack(b.T.contiguous(), None), *_unit(b.device))
    )
    offset = 0 if a_zero_point is None else a_zero_point.item()
    # oneDNN could scale and add the bias too, but would round once where ONNX rounds twice.
    y = onednn.qlinear_pointwise.default(
        a, 1.0, offset, weight, one, zero, None, 1.0, 0, torch.float32, "none", [], ""
    ).mul_(scale)
    return y if bias is None else y.add_(bias)


def _has_nonzero(x: Array) -> bool:
    def look() -> bool:
        return bool(x.any())

    return bool(packed_once(x, "any", look)) if is_whole_constant(x) else look()


def _fits_pair_products(weight: Array) -> bool:
    """AVX2 adds two products in 16 bits, which is exact for weights made with `reduce_range`."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return bool(is_x86 and torch._C._has_mkldnn and weight.min() >= -64 and weight.max() <= 64)


def _unit(device: torch.device) -> tuple[Array, Array]:
    """The scale and zero point that change nothing."""
    one = torch.ones(1, dtype=torch.float32, device=device)
    return one, torch.zeros_like(one, dtype=torch.int64)


@override(quantized_matmul)
def torch_quantized_matmul(
    ctx: Context, a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None
) -> Array:
    is_plain = b.ndim == 2 and min(b.shape) > 1 and a.shape[-1] == b.shape[0]
    if not is_plain or a.device.type != "cpu" or not _has_byte_products():
        return NotImplemented
    if _is_transformed(a, b, a_zero_point, b_zero_point):
        return NotImplemented

    # (a - p) @ (b - q) = a @ b - p * (the column sums of b) - q * (the row sums of a - p)
    depth, columns = b.shape
    a, p = _signed(a, a_zero_point)
    b, q = _signed(b, b_zero_point)
    # A row of ones yields the column sums without another pass over the weights.
    rows = torch.cat([a.reshape(-1, depth), a.new_ones(1, depth)])
    product = torch._int_mm(rows.contiguous(), b.contiguous())
    y = product[:-1].view(*a.shape[:-1], columns)
    if p is not None:
        y.sub_(p * product[-1])
    # Weights are mostly symmetric, with zero points of 0.
    if q is not None and (ctx.is_traced(q) or q.any()):
        sums = a.sum(-1, keepdim=True, dtype=torch.int32)
        y.addcmul_(sums if p is None else sums - depth * p, q, value=-1)
    return y


def _signed(x: Array, zero_point: Array | None) -> tuple[Array, Array | None]:
    """The same differences, between int8 values and an int32 zero point."""
    if x.dtype == torch.int8:
        return x, None if zero_point is None else zero_point.int()
    zero_point = x.new_zeros(()) if zero_point is None else zero_point
    return x.view(torch.int8) ^ -128, zero_point.int() - 128


def _is_transformed(*tensors: Array | None) -> bool:
    """Whether `torch.func` is at work, under which writing in place can fail."""
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
    return any(x is not None and is_wrapped(x) for x in tensors)


@cache
def _has_byte_products() -> bool:
    # Without AVX-512 VNNI, `_int_mm` overflows or is a plain loop:
    # https://github.com/pytorch/pytorch/pull/136942
    has_vnni = getattr(torch.cpu, "_is_vnni_supported", lambda: False)
    return bool(torch.backends.mkldnn.is_available() and has_vnni())  # type: ignore[no-untyped-call]
