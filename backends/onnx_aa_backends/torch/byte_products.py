"""Exact products and convolutions of bytes, on an x86 processor's own instructions.

oneDNN multiplies uint8 by int8. Without VNNI it adds each two products in 16 bits, where they
saturate unless the weights are within ±64. So a weight is packed as a sum of pieces within that
range: an input channel whose weights need a second piece is given to oneDNN twice.
"""

from __future__ import annotations

import os
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Unpack

import torch

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import has_symbols
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.fused import quantized_linear
from onnx_aa.primitives.quantization import centered, per_map, quantized_conv, quantized_matmul
from onnx_aa.primitives.windows import Placement, Windows
from onnx_aa.tuned.quantized import EXACT, rescaled
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import has_vnni, onednn
from onnx_aa_backends.torch.conv_shapes import is_sound, may_miss_input
from onnx_aa_backends.torch.modes import is_compiled, is_for_inductor, is_plain_inference
from onnx_aa_backends.torch.onednn import (
    HAS_ONEDNN,
    has_avx,
    has_one_layout,
    is_even,
    is_whole_constant,
    packed_once,
    release,
)
from onnx_aa_backends.torch.quantization import is_transformed

_POINTWISE = ((1, 1), (0, 0), (1, 1), 1)
_PLAIN_SUMS: Any = (1.0, 0, torch.float32, "none", [], "")
"""The last arguments of oneDNN's layers: the result is not quantised, and nothing follows it."""


class _Packed(NamedTuple):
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

    def exact(self, ctx: Context, sums: Array, offset: Any) -> Array | None:
        """The float32 sums, unless rounded. oneDNN may take off the zero point's share so too."""
        if self.largest < EXACT:
            return sums
        if is_compiled():
            return (
                sums if ctx.assume(sums.abs().amax() + offset.int() * self.total < EXACT) else None
            )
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
    if not _suits(a, b, b_zero_point, a_zero_point, scale, bias):
        return NotImplemented
    if (sums := _product(ctx, a, b, a_zero_point, b_zero_point)) is None:
        return NotImplemented
    # oneDNN could scale and add the bias too, but would round once where ONNX rounds twice.
    return _rescaled(ctx, sums, None, scale, bias)


def _product(
    ctx: Context, a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None
) -> Array | None:
    """The exact sums as float32, if they fit."""
    # With AVX2, oneDNN's linear layers repack their weight on every call. Its convolutions do not.
    as_conv = not _has_byte_products()
    packed = packed_once(_pack_matrix, b, as_conv, given=(_numbers(b_zero_point),))
    a, offset = _unsigned(a, a_zero_point)
    rows = packed.spread(a)
    if as_conv:
        y = _convolve(rows.reshape(1, 1, -1, rows.shape[-1]), offset, packed, _POINTWISE)
        return packed.exact(ctx, y.permute(0, 2, 3, 1).reshape(*a.shape[:-1], -1), offset)
    y = _call("qlinear_pointwise", rows.reshape(-1, rows.shape[-1]), offset, packed)
    return packed.exact(ctx, y.view(*a.shape[:-1], -1), offset)


def _pack_matrix(b: Array, as_conv: bool, zero_points: Sequence[int]) -> _Packed:
    w = b.T[..., None, None] if as_conv else b.T
    return _pack(w, zero_points, _POINTWISE if as_conv else None)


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
    if x.ndim > 4 or not _suits(x, w, w_zero_point, x_zero_point, offset, scale, bias):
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
    return NotImplemented if sums is None else _rescaled(ctx, sums, offset, scale, bias, x.ndim - 2)


def _rescaled(
    ctx: Context, sums: Array, offset: Array | None, scale: Array, bias: Array | None, axes: int = 0
) -> Array:
    """Compiled code fuses the plain formula with whatever quantises its result."""
    if not is_compiled():
        return rescaled(ctx, sums, offset, scale, bias, axes)
    if offset is not None:
        sums = (sums.int() + per_map(ctx, offset, axes)).float()
    y = sums * per_map(ctx, scale, axes)
    return y if bias is None else y + per_map(ctx, bias, axes)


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
    if has_symbols(x.shape) and not has_one_layout(x):
        return None
    image, offset = _unsigned(x if x.ndim == 4 else x.unsqueeze(2), x_zero_point)
    image, pads = image.permute(0, 2, 3, 1), ((0, 0), *windows.pads)[-2:]
    has_offset = _has_offset(x, x_zero_point)
    is_plain = not has_offset and not may_miss_input(x.shape[2:], windows)
    if not is_even(pads) or (any(before for before, _ in pads) and not is_plain):
        margins = (0, 0, *pads[1], *pads[0])
        if is_compiled():  # Bytes wrap around, and back.
            image = torch.constant_pad_nd(image - offset, margins) + offset
        else:
            image = torch.constant_pad_nd(image, margins, offset)
        pads = ((0, 0), (0, 0))
    strides, dilations = (1, *windows.strides)[-2:], (1, *windows.dilations)[-2:]
    placement = (strides, (pads[0][0], pads[1][0]), dilations, 1)
    # As for floats, the layout can depend on the input. It does on its having a zero point, too.
    is_fixed = _has_byte_products() and not has_symbols(image.shape)
    given = (_numbers(w_zero_point), image.shape[:3] if is_fixed else None, int(has_offset))
    packed = packed_once(_pack_filters, w, placement, given=given)
    sums = _convolve(packed.spread(image), offset, packed, placement)
    return packed.exact(ctx, sums if x.ndim == 4 else sums.squeeze(2), offset)


def _pack_filters(w: Array, placement: Sequence[Any], zero_points: Any, *input_: Any) -> _Packed:
    return _pack(w if w.ndim == 4 else w.unsqueeze(2), zero_points, placement, *input_)


def _convolve(image: Array, offset: Any, packed: _Packed, placement: Sequence[Any]) -> Array:
    """The image has its channels last, and the result on axis 1."""
    name = "qconv_pointwise" if is_compiled() else "qconv2d_pointwise"
    return _call(name, image.contiguous().permute(0, 3, 1, 2), offset, packed, *placement)


def _call(name: str, x: Array, offset: Any, packed: _Packed, *placement: Any) -> Array:
    """One of oneDNN's layers. In compiled code, the input's zero point is a tensor."""
    layer, (one, zero) = getattr(onednn, name), _unit()
    rest = (packed.weight, one, zero, None, *placement, *_PLAIN_SUMS)
    if isinstance(offset, int):
        return layer.default(x, 1.0, offset, *rest)
    return layer.tensor(x, one, offset.int(), *rest)


def _pack(
    original: Array,
    zero_points: Sequence[int],
    placement: Sequence[Any] | None,
    image: Sequence[int] | None = None,
    offset: int = 1,
) -> _Packed:
    """The weight is [outputs, channels, ...]. Only a convolution has a placement."""
    zero = torch.tensor(zero_points, dtype=torch.int16, device=original.device)
    w = original.short() - zero.view(-1, *[1] * (original.ndim - 1))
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
    release(original)
    is_doubled = [len(channels) for channels in repeated] == [count]
    return _Packed(weight, torch.cat(repeated) if repeated else None, is_doubled, *bounds)


def _suits(x: Array, weight: Array, zero_point: Array | None, *others: Array | None) -> bool:
    return bool(
        x.is_cpu
        and 0 not in x.shape
        and min(weight.shape[:2]) > 0
        and weight.numel() // weight.shape[weight.ndim == 2] * 255 * 255 < 2**31
        and is_whole_constant(weight)
        and _has_operators()
        and (is_plain_inference([x, zero_point, *others]) or _suits_compiling(zero_point))
    )


def _suits_compiling(zero_point: Array | None) -> bool:
    is_known = zero_point is None or is_whole_constant(zero_point)
    return is_compiled() and is_known and hasattr(onednn, "qconv_pointwise")


def _numbers(zero_point: Array | None) -> Sequence[int]:
    if zero_point is None:
        return array("h", [0])
    return packed_once(_read, zero_point) if is_whole_constant(zero_point) else _read(zero_point)


def _read(x: Array) -> Sequence[int]:
    return array("h", x.flatten().tolist())


def _has_offset(x: Array, zero_point: Array | None) -> bool:
    """Whether the zero point may be other than the least of its type."""
    is_hidden = zero_point is not None and is_compiled() and not is_whole_constant(zero_point)
    return is_hidden or _numbers(zero_point)[0] != torch.iinfo(x.dtype).min


def _unsigned(x: Array, zero_point: Array | None) -> tuple[Array, Any]:
    """The same differences, between uint8 values and a number, or in compiled code a tensor."""
    if is_compiled():
        offset = x.new_zeros(()) if zero_point is None else zero_point.reshape(())
        shift = 0 if x.dtype is torch.uint8 else 128
        return tuple((t.int() + shift).byte() if shift else t for t in (x, offset))
    offset = 0 if zero_point is None else zero_point.item()
    return (x, offset) if x.dtype is torch.uint8 else (x.view(torch.uint8) ^ 128, offset + 128)


@cache
def _unit() -> tuple[Array, Array]:
    """The scale and zero point that change nothing."""
    with _private.without_dispatch_modes(), torch.inference_mode(False):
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
    if is_plain and has_one_zero and _suits(a, b, b_zero_point, a_zero_point):
        sums = _product(ctx, a, b, a_zero_point, b_zero_point)
        if sums is not None:
            return sums.int()
    if not is_plain or a.device.type != "cpu" or not _has_byte_products():
        return NotImplemented
    may_run_elsewhere = ctx.is_in_users_trace(a) and not is_for_inductor()
    if may_run_elsewhere or is_transformed(a, b, a_zero_point, b_zero_point):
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
