"""Layers together with what follows them, for libraries that can do both in one pass."""

from __future__ import annotations

from typing import Unpack

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.windows import Placement


@primitive
def activate(ctx: Context, x: Array, activation: str | None) -> Array:
    """Apply "relu", "relu6", "gelu", "gelu_tanh" or "silu". None does nothing."""
    if activation is None:
        return x
    if activation == "relu":
        return ctx.primitives.relu(x)
    if activation == "relu6":
        return ctx.primitives.clip(x, 0.0, 6.0)
    if activation == "silu":
        wide = upcast(ctx, x)
        return ctx.xp.astype(wide * ctx.primitives.sigmoid(wide), x.dtype, copy=False)
    return ctx.primitives.gelu(x, approximate={"gelu": False, "gelu_tanh": True}[activation])


@primitive
def fused_linear(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None = None,
    *,
    activation: str | None,
) -> Array:
    """`activate(x @ weight + bias + residual)` for floats of one dtype.

    `x` is [..., in], `weight` [in, out] and `bias` [out]. `residual` has the result's shape.
    """
    y = ctx.primitives.linear(x, weight, bias)
    return ctx.primitives.activate(y if residual is None else y + residual, activation)


@primitive
def fused_conv(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    residual: Array | None = None,
    *,
    activation: str | None,
    group: int,
    **placement: Unpack[Placement],
) -> Array:
    """`activate(conv(x, w, bias) + residual)` for floats. `residual` has the result's shape."""
    y = ctx.primitives.conv(x, w, bias, group=group, **placement)
    return ctx.primitives.activate(y if residual is None else y + residual, activation)


@primitive
def quantized_linear(
    ctx: Context,
    a: Array,
    b: Array,
    a_zero_point: Array | None,
    b_zero_point: Array | None,
    scale: Array,
    bias: Array | None,
) -> Array:
    """`float32(quantized_matmul(...)) * scale + bias`, rounded after each of the three steps.

    `a` is [..., rows, in] with a scalar zero point, `b` is [in, out], and `bias` is [out]. `scale`
    and `b_zero_point` are scalars or [out].
    """
    product = ctx.primitives.quantized_matmul(a, b, a_zero_point, b_zero_point)
    y = ctx.xp.astype(product, scale.dtype) * scale
    return y if bias is None else y + bias
