"""The primitives of `to_source(library="torch")`: torch's own layers, with nothing prepacked."""

from __future__ import annotations

from math import inf
from typing import Any

import torch
from torch.nn import functional

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.attention import both_masks, causal_mask
from onnx_aa.primitives.matmul import can_multiply
from onnx_aa.primitives.windows import Windows, add_bias
from onnx_aa_backends.torch.activations import (
    _FUSED_GELU_FROM,
    torch_erfc,
    torch_leaky_relu,
    torch_sigmoid,
)
from onnx_aa_backends.torch.conv_shapes import CONV_TRANSPOSES, CONVS, is_sound, may_miss_input
from onnx_aa_backends.torch.indexing import torch_pad
from onnx_aa_backends.torch.matmul import multiplies_natively


def torch_relu(ctx: Context, x: Array) -> Array:
    return torch.relu(x)


def torch_erf(ctx: Context, x: Array) -> Array:
    return torch.erf(x)


def torch_gelu(ctx: Context, x: Array, *, approximate: bool) -> Array:
    if x.is_cpu and (x.element_size() == 2 or not (approximate or x.numel() >= _FUSED_GELU_FROM)):
        return NotImplemented  # torch's own is rough below zero, and saves little here.
    return functional.gelu(x, approximate="tanh" if approximate else "none")


def torch_softmax(ctx: Context, x: Array, *, axis: int) -> Array:
    return torch.softmax(x, dim=axis)


def torch_clip(ctx: Context, x: Array, low: Any, high: Any) -> Array:
    return x.clamp(min=low).clamp(max=high)


def torch_take(ctx: Context, x: Array, indices: Array, *, axis: int) -> Array:
    return torch.ops.aten.index(x, [*[None] * (axis % x.ndim), indices.long()])


def torch_matmul(ctx: Context, a: Array, b: Array, *, bound: int | None = None) -> Array:
    return a @ b if multiplies_natively(a) and can_multiply(a, b) else NotImplemented


def torch_linear(ctx: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    if (
        weight.ndim == 2
        and bias is not None
        and bias.shape == weight.shape[1:]
        and x.is_floating_point()
    ):
        return functional.linear(x, weight.T, bias)
    y = ctx.primitives.matmul(x, weight)
    return y if bias is None else y + bias


def torch_layer_norm(
    ctx: Context, x: Array, scale: Array | None, bias: Array | None, *, axis: int, epsilon: float
) -> Array:
    shape = x.shape[axis:]
    if all(p is None or (p.shape == shape and p.dtype == x.dtype) for p in (scale, bias)):
        return functional.layer_norm(x, shape, scale, bias, epsilon)
    y = functional.layer_norm(x, shape, eps=epsilon)
    y = y if scale is None else y * scale
    return y if bias is None else y + bias


def torch_rms_norm(
    ctx: Context, x: Array, scale: Array | None, *, axis: int, epsilon: float
) -> Array:
    y = functional.rms_norm(x, x.shape[axis:], eps=epsilon)
    return y if scale is None else y * scale


def torch_attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float,
    is_causal: bool = False,
) -> Array:
    mask = both_masks(ctx, mask, causal_mask(ctx, q, k)) if is_causal else mask
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)].to(
            torch.bool if mask.dtype == torch.bool else q.dtype
        )
    if q.shape[1] != k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def torch_conv(
    ctx: Context, x: Array, w: Array, bias: Array | None, *, group: int, **placement: Any
) -> Array:
    placement.pop("bound", None)
    windows = Windows(w.shape[2:], **placement)
    if not (_is_layer(x) and w.numel() and is_sound(x, w, windows)):
        return NotImplemented
    x, padding = _padded(x, windows, 0, may_miss_input(x.shape[2:], windows))
    return CONVS[x.ndim](x, w, bias, windows.strides, padding, windows.dilations, group)


def torch_conv_transpose(
    ctx: Context, x: Array, w: Array, bias: Array | None, *, group: int, **placement: Any
) -> Array:
    windows = Windows(w.shape[2:], **placement)
    if not (_is_layer(x) and w.numel() and is_sound(x, w, windows, transposed=True)):
        return NotImplemented
    y = CONV_TRANSPOSES[x.ndim](x, w, None, windows.strides, 0, 0, group, windows.dilations)
    return add_bias(ctx, functional.pad(y, [-n for pair in windows.pads[::-1] for n in pair]), bias)


def torch_max_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    if not _is_layer(x) or 0 in windows.counts(x.shape[2:]):
        return NotImplemented
    x, padding = _padded(x, windows, -inf, always=True)
    if x.ndim == 4 and x.is_cpu:  # A CPU pools with vector instructions only across channels.
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    pool: Any = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)[x.ndim - 3]
    return pool(x, windows.kernel, windows.strides, padding, windows.dilations).contiguous()


def torch_sum_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    if not _is_layer(x) or 0 in windows.counts(x.shape[2:]) or max(windows.dilations) > 1:
        return NotImplemented
    x, _ = _padded(x, windows, 0, always=True)
    pool: Any = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[x.ndim - 3]
    return pool(x, windows.kernel, windows.strides) * torch.Size(windows.kernel).numel()


def _is_layer(x: Array) -> bool:
    return x.ndim in CONVS and x.is_floating_point() and 0 not in x.shape


def _padded(x: Array, windows: Windows, fill: float, always: bool) -> tuple[Array, list[int]]:
    """The input and the padding for torch's layers, which pad both ends alike."""
    pads = [pad for pair in reversed(windows.pads) for pad in pair]
    if any(pads) and (always or pads[::2] != pads[1::2] or min(pads) < 0):
        return functional.pad(x, pads, value=fill), [0] * len(windows.pads)
    return x, [before for before, _ in windows.pads]


FORMS = {
    form.__name__.removeprefix("torch_"): form
    for form in (
        *(torch_relu, torch_leaky_relu, torch_sigmoid, torch_erf, torch_erfc, torch_gelu),
        *(torch_softmax, torch_clip, torch_take, torch_pad, torch_matmul, torch_linear),
        *(torch_layer_norm, torch_rms_norm, torch_attention, torch_conv, torch_conv_transpose),
        *(torch_max_pool, torch_sum_pool),
    )
}
