"""Exact products and convolutions of bytes, on an x86 processor's own instructions.

oneDNN multiplies uint8 by int8. Without VNNI it adds each two products in 16 bits, where they
saturate unless the weights are within ±64. So a weight is packed as a sum of pieces within that
range: an input channel whose weights need a second piece is given to oneDNN twice.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Unpack

import torch

from onnx_aa.core.context import Context
from onnx_aa.core.memory import release_pages
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.fused import quantized_linear
from onnx_aa.primitives.quantization import centered, per_map, quantized_conv, quantized_matmul
from onnx_aa.primitives.windows import Placement, Windows
from onnx_aa.tuned.quantized import EXACT, rescaled
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import has_vnni, onednn
from onnx_aa_backends.torch.conv_shapes import is_sound, may_miss_input
from onnx_aa_backends.torch.modes import is_plain_inference
from onnx_aa_backends.torch.onednn import HAS_ONEDNN, has_avx, is_whole_constant, packed_once
from onnx_aa_backends.torch.quantization import is_transformed

_POINTWISE = ((1, 1), (0, 0), (1, 1), 1)
_PLAIN_SUMS: Any = (1.0, 0, torch.float32, "none", [], "")
"""The last arguments of oneDNN's layers: the result is not quantised, and nothing follows it."""


@dataclass(frozen=True)
class _Packed:
    weight: Array
    repeated: Array | None
    """The input channels that follow the others once more."""
    is_doubled: bool
    """Those are all of them, in order."""
    largest: int
    """The greatest magnitude of a sum."""
    total: int
    """That of the sum of an output's weights."""

    def spread(self, x: Array) -> Array:
        """An input, whose channels are its last axis, with the channels that the weight has."""
        if self.repeated is None:
            return x
        if self.is_doubled:
            return torch.cat([x, x], -1)
        return torch.cat([x, x.gather(-1, self.repeated.expand(*x.shape[:-1], -1))], -1)

    def exact(self, sums: Array, offset: int) -> Array | None:
        """The float32 sums, unless rounded. oneDNN may take off the zero point's share so too."""
        if self.largest < EXACT:
            return sums
        least, most = torch.aminmax(sums)
        return sums if max(-least.item(), most.item()) + offset * self.total < EXACT else None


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
    if not _suits(a, b, a_zero_point, b_zero_point, scale, bias):
        return NotImplemented
    if (sums := _product(ctx, a, b, a_zero_point, b_zero_point)) is None:
        return NotImplemented
    # oneDNN could scale and add the bias too, but would round once where ONNX rounds twice.
    return rescaled(ctx, sums, None, scale, bias)


def _product(
    ctx: Context, a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None
) -> Array | None:
    """The exact sums as float32, if they fit."""
    # With AVX2, oneDNN's linear layers repack their weight on every call. Its convolutions do not.
    as_conv = not _has_byte_products()

    def pack() -> _Packed:
        w = centered(ctx, b, b_zero_point, torch.int16).T
        return _pack(b, w[..., None, None], _POINTWISE, None) if as_conv else _pack(b, w)

    packed = packed_once(b, "bytes", pack, _content(b_zero_point))
    a, offset = _unsigned(a, a_zero_point)
    rows = packed.spread(a)
    if as_conv:
        y = _convolve(rows.reshape(1, 1, -1, rows.shape[-1]), offset, packed, _POINTWISE)
        return packed.exact(y.permute(0, 2, 3, 1).reshape(*a.shape[:-1], -1), offset)
    y = onednn.qlinear_pointwise.default(
        rows, 1.0, offset, packed.weight, *_unit(), None, *_PLAIN_SUMS
    )
    return packed.exact(y, offset)


@override(quantized_conv)
def torch_quantized_conv(
    ctx: Context,
    x: Array,
    w: Array,
    x_zero_point: Array | None,
    w_zero_point: Array | None,
    offset: Array | None,
    scale: Array,
    bias: Array | None,
    *,
    group: int,
    **placement: Unpack[Placement],
) -> Array:
    if x.ndim > 4 or not _suits(x, w, x_zero_point, w_zero_point, offset, scale, bias):
        return NotImplemented
    windows = Windows(w.shape[2:], **placement)
    if 0 in windows.counts(x.shape[2:]):
        return NotImplemented
    if group == 1:
        sums = _dense_conv(ctx, x, w, x_zero_point, w_zero_point, windows)
    elif w[0].numel() * 255 * 255 <= EXACT and torch.backends.mkldnn.enabled:
        # These have few weights, and no pieces could be added to them.
        image = centered(ctx, x, x_zero_point, torch.float32)
        filters = centered(ctx, w, per_map(ctx, w_zero_point, w.ndim - 1), torch.float32)
        sums = ctx.primitives.conv(image, filters, None, group=group, **placement)
    else:
        sums = None
    return NotImplemented if sums is None else rescaled(ctx, sums, offset, scale, bias, x.ndim - 2)


def _dense_conv(
    ctx: Context,
    x: Array,
    w: Array,
    x_zero_point: Array | None,
    w_zero_point: Array | None,
    windows: Windows,
) -> Array | None:
    """The exact sums as float32, if they fit."""
    if not is_sound(x, w, windows) or windows.is_mostly_padding(x.shape):
        return None
    image, offset = _unsigned(x if x.ndim == 4 else x.unsqueeze(2), x_zero_point)
    image, pads = image.permute(0, 2, 3, 1), ((0, 0), *windows.pads)[-2:]
    is_plain = not offset and not may_miss_input(x.shape[2:], windows)
    if any(before != after or (before and not is_plain) for before, after in pads):
        image = torch.constant_pad_nd(image, (0, 0, *pads[1], *pads[0]), offset)
        pads = ((0, 0), (0, 0))
    strides, dilations = (1, *windows.strides)[-2:], (1, *windows.dilations)[-2:]
    placement = (strides, (pads[0][0], pads[1][0]), dilations, 1)

    def pack() -> _Packed:
        filters = centered(ctx, w, per_map(ctx, w_zero_point, w.ndim - 1), torch.int16)
        filters = filters if w.ndim == 4 else filters.unsqueeze(2)
        return _pack(w, filters, placement, image.shape[:3], offset)

    # As for floats, the layout can depend on the input. It does on its having a zero point, too.
    given = (_content(w_zero_point), image.shape if _has_byte_products() else None, offset > 0)
    packed = packed_once(w, ("bytes", placement), pack, given)
    sums = _convolve(packed.spread(image), offset, packed, placement)
    return packed.exact(sums if x.ndim == 4 else sums.squeeze(2), offset)


def _convolve(image: Array, offset: int, packed: _Packed, placement: Sequence[Any]) -> Array:
    """The image has its channels last, and the result on axis 1."""
    x, convolve = image.contiguous().permute(0, 3, 1, 2), onednn.qconv2d_pointwise.default
    return convolve(x, 1.0, offset, packed.weight, *_unit(), None, *placement, *_PLAIN_SUMS)


def _pack(
    original: Array,
    w: Array,
    placement: Sequence[Any] | None = None,
    image: Sequence[int] | None = None,
    offset: int = 1,
) -> _Packed:
    """`w` is [outputs, channels, ...], less its zero point. Only a convolution has a placement."""
    low, high = (-128, 127) if _has_byte_products() else (-64, 64)
    sizes, totals = w.abs().flatten(1).sum(1), w.flatten(1).sum(1).abs()
    bounds = 255 * int((sizes + totals).max()) // 2, int(totals.max())
    count = w.shape[1]
    channels, pieces, repeated = torch.arange(count, device=w.device), [], []
    while True:
        pieces.append(w.clamp(low, high))
        w = w - pieces[-1]
        needs_more = w.transpose(0, 1).flatten(1).any(1)
        if not needs_more.any():
            break
        if len(pieces) > 1 or needs_more.sum() < count / 2:  # Copying is faster than picking.
            w, channels = w[:, needs_more], channels[needs_more]
        repeated.append(channels)
    weight = torch.cat(pieces, 1).to(torch.int8).contiguous()
    if placement is None:
        weight = onednn.qlinear_prepack(weight, None)
    else:
        shape = image and [image[0], weight.shape[1], *image[1:]]
        weight = onednn.qconv_prepack(weight, _unit()[0], 1.0, offset, *placement, shape)
    release_pages(original.data_ptr(), original.nbytes)
    is_doubled = [len(channels) for channels in repeated] == [count]
    return _Packed(weight, torch.cat(repeated) if repeated else None, is_doubled, *bounds)


def _suits(x: Array, weight: Array, *others: Array | None) -> bool:
    return bool(
        x.is_cpu
        and x.numel()
        and min(weight.shape[:2]) > 0
        and weight.numel() // weight.shape[weight.ndim == 2] * 255 * 255 < 2**31
        and is_whole_constant(weight)
        and is_plain_inference([x, *others])
        and _has_operators()
    )


def _content(zero_point: Array | None) -> object:
    if zero_point is None:
        return None
    if not is_whole_constant(zero_point):
        return zero_point.numpy().tobytes()
    return packed_once(zero_point, "content", lambda: zero_point.numpy().tobytes())


def _unsigned(x: Array, zero_point: Array | None) -> tuple[Array, int]:
    """The same differences, between uint8 values and a number."""
    offset = 0 if zero_point is None else zero_point.item()
    return (x, offset) if x.dtype is torch.uint8 else (x.view(torch.uint8) ^ 128, offset + 128)


@cache
def _unit() -> tuple[Array, Array]:
    """The scale and zero point that change nothing."""
    with torch.inference_mode(False):
        one = torch.ones(1, dtype=torch.float32, device="cpu")
        return one, torch.zeros_like(one, dtype=torch.int64)


@cache
def _has_operators() -> bool:
    names = ("qconv_prepack", "qconv2d_pointwise", "qlinear_prepack", "qlinear_pointwise")
    return has_avx() and HAS_ONEDNN and all(hasattr(onednn, name) for name in names)


@override(quantized_matmul)
def torch_quantized_matmul(
    ctx: Context, a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None
) -> Array:
    is_plain = b.ndim == 2 and min(b.shape) > 1 and a.shape[-1] == b.shape[0]
    has_one_zero = a_zero_point is None or not a_zero_point.ndim
    if is_plain and has_one_zero and _suits(a, b, a_zero_point, b_zero_point):
        sums = _product(ctx, a, b, a_zero_point, b_zero_point)
        if sums is not None:
            return sums.int()
    if not is_plain or a.device.type != "cpu" or not _has_byte_products():
        return NotImplemented
    if is_transformed(a, b, a_zero_point, b_zero_point) or ctx.is_in_users_trace(a):
        return NotImplemented

    # (a - p) @ (b - q) = a @ b - p * (the column sums of b) - q * (the row sums of a - p)
    depth, columns = b.shape
    a, p = _signed(a, a_zero_point)
    b, q = _signed(b, b_zero_point)
    # A row of ones yields the column sums without another pass over the weights.
    rows = torch.cat([a.reshape(-1, depth), a.new_ones(1, depth)])
    product = _private.int8_product(rows.contiguous(), b.contiguous())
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


@cache
def _has_byte_products() -> bool:
    # Without AVX-512 VNNI, `_int_mm` overflows or is a plain loop:
    # https://github.com/pytorch/pytorch/pull/136942
    is_capped = any(os.environ.get(f"{name}_MAX_CPU_ISA") for name in ("ONEDNN", "DNNL"))
    return HAS_ONEDNN and has_vnni() and not is_capped
