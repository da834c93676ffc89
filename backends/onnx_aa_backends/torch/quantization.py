"""Between floats and integers, in place."""

from __future__ import annotations

from typing import Any

import torch
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.quantization import dequantize, dynamic_quantize, quantize
from onnx_aa.tuned.quantized import dynamic_steps, steps_of
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch._private import is_wrapped
from onnx_aa_backends.torch.modes import is_plain_inference
from onnx_aa_backends.torch.onednn import is_whole_constant, packed_once


@override(quantize)
def torch_quantize(ctx: Context, x: Array, zero_point: Array | None, *, to: DataType) -> Array:
    if is_transformed(x, zero_point):
        return NotImplemented
    y, (low, high) = x.detach().round(), steps_of(to)
    if zero_point is not None and not is_all_zero(zero_point):
        y.add_(zero_point.detach())
    y.nan_to_num_(float(low)).clamp_(low, high)
    # The direct conversion to bytes is not vectorised, and takes four times as long.
    return (y.to(torch.int16) if to.bitwidth <= 8 else y).to(ctx.dtype(to))


@override(dequantize)
def torch_dequantize(ctx: Context, x: Array, scale: Array, zero_point: Array | None) -> Array:
    if not is_plain_inference([x, scale, zero_point]):
        return NotImplemented
    y = x.to(scale.dtype, copy=True)
    if zero_point is not None and not is_all_zero(zero_point):
        y.sub_(zero_point.to(y.dtype))
    return y.mul_(scale)


@override(dynamic_quantize)
def torch_dynamic_quantize(ctx: Context, x: Array) -> Any:
    # On a CPU, the arithmetic on the range is far cheaper in Python's numbers than in tensors.
    if not (x.is_cpu and x.dtype is torch.float32 and is_plain_inference([x]) and x.numel()):
        return NotImplemented
    least, most = torch.aminmax(x)
    if (steps := dynamic_steps(least.item(), most.item())) is None:
        return NotImplemented
    scale, zero_point, saturates = steps
    divisor = torch.scalar_tensor(scale, dtype=x.dtype, device=x.device)
    y = x.div(divisor).round_().to(torch.int16).add_(zero_point)
    if saturates:
        y.clamp_(0, 255)
    return (
        y.to(torch.uint8),
        divisor,
        torch.scalar_tensor(zero_point, dtype=torch.uint8, device=x.device),
    )


def is_transformed(*tensors: Array | None) -> bool:
    """Whether `torch.func` is at work, under which writing in place can fail."""
    return any(x is not None and is_wrapped(x) for x in tensors)


def is_all_zero(x: Array) -> bool:
    """Whether it is a constant of zeros, on a CPU."""
    if not (x.is_cpu and is_whole_constant(x) and is_plain_inference([x])):
        return False
    return not packed_once(x, "any", lambda: bool(x.any()))
