"""What onnxruntime's optimiser for Stable Diffusion writes. Channels are on the last axis."""

from __future__ import annotations

from typing import Unpack

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import FLOATS, Array
from onnx_aa.kernels._checks import check_choice, check_rank, check_shape, move_axis
from onnx_aa.kernels._kernel import contrib
from onnx_aa.kernels.nn._windows import WindowAttributes, by_channel
from onnx_aa.kernels.nn.conv import conv
from onnx_aa.kernels.nn.normalization import group_normalization
from onnx_aa.kernels.quantized.quantization import NARROW_FLOATS

_TYPES = {"T": NARROW_FLOATS, "M": NARROW_FLOATS}


@contrib("NhwcConv", "X: T, W: T, B?: T -> Y: T", {"T": FLOATS}, halves=True)
def nhwc_conv(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> Array:
    """Conv of X, W and a result that all have their channels on the last axis."""
    check_rank("W", w, 3)
    w = move_axis(ctx.xp, w, -1, 1)
    return by_channel(ctx, lambda x: conv(ctx, x, w, b, group, **window), x, channels_last=True)


@contrib("GroupNorm", "X: T, gamma: M, beta: M -> Y: T", _TYPES)
def group_norm(
    ctx: Context,
    x: Array,
    gamma: Array,
    beta: Array,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: bool = True,
) -> Array:
    """y = (x - mean) / sqrt(variance + epsilon) * gamma + beta, over each group of channels.

    With an `activation` of 1, the result is y * sigmoid(y).
    """
    check_choice("activation", activation, (0, 1))
    y = by_channel(
        ctx, lambda x: group_normalization(ctx, x, gamma, beta, groups, epsilon), x, channels_last
    )
    return y * ctx.primitives.sigmoid(y) if activation else y


@contrib("SkipGroupNorm", "X: T, gamma: M, beta: M, skip: T, bias?: T -> Y: T, S?: T", _TYPES)
def skip_group_norm(
    ctx: Context,
    x: Array,
    gamma: Array,
    beta: Array,
    skip: Array,
    bias: Array | None,
    groups: int,
    activation: int,
    epsilon: float = 1e-5,
    channels_last: bool = True,
) -> tuple[Array, Array]:
    """GroupNorm of S = X + skip + bias, and S. `skip` may have one pixel for each sample."""
    check_shape("X", x, ("N", "H", "W", "C") if channels_last else ("N", "C", "H", "W"))
    batch, channels = x.shape[0], x.shape[3 if channels_last else 1]
    pixel = (1, 1, channels) if channels_last else (channels, 1, 1)
    check_shape("skip", skip, x.shape, (batch, *pixel), (batch, channels))
    check_shape("bias", bias, (channels,))
    s = x + (skip if skip.ndim == 4 else ctx.xp.reshape(skip, (batch, *pixel)))
    s = s if bias is None else s + ctx.xp.reshape(bias, pixel)
    return group_norm(ctx, s, gamma, beta, groups, activation, epsilon, channels_last), s


@contrib("BiasSplitGelu", "X: T, bias: T -> Y: T", _TYPES)
def bias_split_gelu(ctx: Context, x: Array, bias: Array) -> Array:
    """a * Gelu(b), where a and b are the halves of the last axis of X + bias."""
    check_rank("X", x, 1)
    half = x.shape[-1] // 2
    check_shape("X", x, (*x.shape[:-1], 2 * half))
    check_shape("bias", bias, x.shape[-1:])
    x = x + bias
    return x[..., :half] * ctx.primitives.gelu(x[..., half:], approximate=False)


@contrib("BiasAdd", "X: T, bias: T, skip: T -> Y: T", _TYPES)
def bias_add(ctx: Context, x: Array, bias: Array, skip: Array) -> Array:
    """X + bias + skip, with a bias for the last axis."""
    check_shape("bias", bias, x.shape[-1:])
    check_shape("skip", skip, x.shape)
    return x + bias + skip
