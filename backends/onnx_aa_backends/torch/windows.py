"""torch's convolutions and pools of one to three spatial axes, and its forms of resampling."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import inf, prod
from operator import gt
from typing import TypeAlias, Unpack

import torch
from torch.nn import functional

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import has_symbols, is_at_least, is_zero, larger
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.matmul import upcast
from onnx_aa.primitives.resampling import Method, Stretch, grid_sample, resize
from onnx_aa.primitives.windows import (
    Placement,
    Windows,
    add_bias,
    conv,
    conv_transpose,
    max_pool,
    sum_pool,
)
from onnx_aa.tuned.windows import store, suits_taps
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import onednn
from onnx_aa_backends.torch._private import is_forward_mode
from onnx_aa_backends.torch.conv_shapes import CONVS, is_sound, may_miss_input
from onnx_aa_backends.torch.cudnn import convolution, replay_would_round
from onnx_aa_backends.torch.modes import stored

_ByRank: TypeAlias = Mapping[int, Callable[..., Array]]

_MAX_POOLS: _ByRank = {4: torch.max_pool2d, 5: torch.max_pool3d}
_AVERAGE_POOLS: _ByRank = {4: functional.avg_pool2d, 5: functional.avg_pool3d}
_VECTOR_LENGTH = 16
_LONG_KERNEL, _MOST_UNFOLDED = 128, 2**27
_LEAST_FOR_ONEDNN = 20480
"""torch may not hand a smaller input to oneDNN."""


@override(conv)
def torch_conv(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    group: int,
    bound: int | None = None,
    **placement: Unpack[Placement],
) -> Array:
    if not _is_supported(x) or 0 in w.shape or replay_would_round(x, w, bias):
        return NotImplemented
    windows = Windows(w.shape[2:], **placement)
    is_listed = is_sound(x, w, windows)
    if not is_listed and x.element_size() == 2:  # More shapes are sound in float32.
        x32, w32, bias32 = (None if t is None else upcast(ctx, t) for t in (x, w, bias))
        return ctx.primitives.conv(x32, w32, bias32, group=group, **placement).to(x.dtype)
    if not is_listed or _unfolds_too_much(x, w, windows.counts):
        return NotImplemented
    if not onednn.is_even(windows.pads) or may_miss_input(x.shape[2:], windows):
        if windows.is_mostly_padding(x.shape):
            return NotImplemented
        x, windows = _pad(ctx, x, windows.pads, 0), _unpadded(windows)
    y = onednn.packed_conv(ctx, x, w, bias, activation=None, group=group, **windows.placement)
    return convolution(x, w, bias, windows, group, transposed=False) if y is NotImplemented else y


@override(conv_transpose)
def torch_conv_transpose(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    group: int,
    **placement: Unpack[Placement],
) -> Array:
    windows = Windows(w.shape[2:], **placement)
    sizes, pads = windows.covered(x.shape[2:]), windows.pads
    if not _is_supported(x) or 0 in w.shape or 0 in sizes or replay_would_round(x, w, bias):
        return NotImplemented
    dtype = x.dtype
    if x.is_cpu:  # Without oneDNN, overlapping windows would be added up as halves.
        x, w, bias = upcast(ctx, x), upcast(ctx, w), None if bias is None else upcast(ctx, bias)
    if not is_sound(x, w, windows, transposed=True) or _unfolds_too_much(x, w, tuple):
        return NotImplemented
    y = onednn.packed_conv_transpose(x, w, bias, windows, group)
    if y is not NotImplemented:
        return y.to(dtype)
    if onednn.is_even(pads):
        return convolution(x, w, bias, windows, group, transposed=True).to(dtype)
    whole = convolution(x, w, None, _unpadded(windows), group, transposed=True)
    # Some devices cannot pad and cut in one call.
    margins = [(larger(-before, 0), larger(-after, 0)) for before, after in pads]
    starts = [larger(before, 0) for before, _ in pads]
    kept = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    return add_bias(ctx, _pad(ctx, whole, margins, 0)[(..., *kept)], bias).to(dtype)


@override(max_pool)
def torch_max_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    if x.dtype in (torch.uint8, torch.int8):
        y = torch_max_pool(ctx, x.float(), windows=windows)
        return (
            y if y is NotImplemented else y.clamp(min=torch.iinfo(x.dtype).min).short().to(x.dtype)
        )
    if not _is_supported(x) or not suits_taps(x, windows):
        return NotImplemented
    if x.ndim == 3:
        return torch_max_pool(ctx, x[:, :, None], windows=_as_row(windows))[:, :, 0]
    x, padding = _pool_padding(ctx, x, windows, -inf)
    pool = _MAX_POOLS[x.ndim]
    options = (windows.kernel, windows.strides, padding, windows.dilations)
    is_wide = x.ndim == 4 and is_at_least(x.shape[1], _VECTOR_LENGTH)
    if x.is_cpu and is_wide and not ctx.is_in_users_trace(x) and x.is_contiguous():
        # A CPU pools with vector instructions only across channels that lie side by side.
        return pool(x.movedim(1, -1).contiguous().movedim(-1, 1), *options).contiguous()
    return pool(x, *options)


@override(sum_pool)
def torch_sum_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    if not _is_supported(x) or not suits_taps(x, windows) or max(windows.dilations) > 1:
        return NotImplemented
    if x.ndim == 3:
        return torch_sum_pool(ctx, x[:, :, None], windows=_as_row(windows))[:, :, 0]
    x, padding = _pool_padding(ctx, x, windows, 0)
    native = _AVERAGE_POOLS[x.ndim]
    return native(x, windows.kernel, windows.strides, padding, divisor_override=1)


@override(store)
def torch_store(ctx: Context, x: Array) -> Array:
    return stored(x)


def _is_supported(x: Array) -> bool:
    return x.ndim in CONVS and x.is_floating_point() and 0 not in x.shape


def _unfolds_too_much(x: Array, w: Array, count: Callable[[Sequence[int]], Sequence[int]]) -> bool:
    """Without oneDNN, torch copies all of an image's windows, which a long kernel makes vast."""
    if not x.is_cpu or prod(w.shape[2:]) < _LONG_KERNEL:
        return False
    has_onednn = x.dtype is torch.float32 and is_at_least(x.numel(), _LEAST_FOR_ONEDNN + 1)
    return not has_onednn and is_at_least(
        prod(w.shape[1:]) * prod(count(x.shape[2:])), _MOST_UNFOLDED + 1
    )


def _unpadded(windows: Windows) -> Windows:
    return windows._replace(pads=((0, 0),) * len(windows.pads))


def _as_row(windows: Windows) -> Windows:
    """Windows along one axis, in an image of height 1. torch's 1-D pools lack some options."""
    kernel, strides, dilations, pads = windows
    return Windows((1, *kernel), (1, *strides), (1, *dilations), ((0, 0), *pads))


def _pool_padding(ctx: Context, x: Array, windows: Windows, fill: float) -> tuple[Array, list[int]]:
    """The input and the padding for torch's pools, which pad both ends alike, and only a little."""
    sizes, padding = x.shape[2:], [before for before, _ in windows.pads]
    is_allowed = all(map(is_at_least, windows.kernel, [2 * pad for pad in padding]))
    if is_allowed and has_symbols(sizes):
        if onednn.is_even(windows.pads) and max(windows.dilations) == 1 and x.ndim == 4:
            return x, padding
    elif is_allowed and not any(map(gt, windows.spans, sizes)):
        even = windows._replace(pads=[(pad, pad) for pad in padding])
        if even.counts(sizes) == windows.counts(sizes):
            return x, padding
    return _pad(ctx, x, windows.pads, fill), [0] * len(sizes)


def _pad(ctx: Context, x: Array, pads: Sequence[tuple[int, int]], fill: float) -> Array:
    if all(is_zero(pad) for pair in pads for pad in pair):
        return x
    sizes = [size + sum(pair) for size, pair in zip(x.shape[2:], pads, strict=True)]
    ctx.reserve((*x.shape[:2], *sizes), x.dtype)
    return functional.pad(x, [pad for pair in reversed(pads) for pad in pair], value=fill)


_HALF_PIXEL = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")


@override(resize)
def torch_resize(ctx: Context, x: Array, stretches: Mapping[int, Stretch], method: Method) -> Array:
    is_image = x.ndim == 4 and stretches.keys() == {2, 3} and x.is_floating_point()
    if not is_image or not all(_is_like_torch(stretch, method) for stretch in stretches.values()):
        return NotImplemented
    size = (stretches[2].resized, stretches[3].resized)
    if method.mode == "nearest":
        return torch.nn.functional.interpolate(x, size)
    align_corners = method.transformation == "align_corners"
    return torch.nn.functional.interpolate(x, size, mode="bilinear", align_corners=align_corners)


def _is_like_torch(stretch: Stretch, method: Method) -> bool:
    # torch derives the scale from the sizes.
    if stretch.is_symbolic:
        if not (isinstance(stretch.scale[0], float) and stretch.scale[0].is_integer()):
            return False
    elif stretch.resized * stretch.scale[1] != stretch.length * stretch.scale[0]:
        return False
    if method.mode == "nearest":
        # It finds indices in float32, which is exact for these factors.
        repeats = (method.transformation, method.nearest_mode) == ("asymmetric", "floor") or (
            method.transformation in _HALF_PIXEL and method.nearest_mode.startswith("round")
        )
        return repeats and stretch.factor in (2, 4, 8)
    # Shrinking is faster from tables. Growing also leaves antialiasing without effect.
    is_known = method.transformation in (*_HALF_PIXEL, "align_corners")
    return is_known and method.mode == "linear" and stretch.factor > 1


@override(grid_sample)
def torch_grid_sample(
    ctx: Context, x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: bool
) -> Array:
    # torch breaks the ties of "nearest" differently in a mirrored image.
    has_mode = x.ndim in {"linear": (4, 5), "cubic": (4,), "nearest": ()}[mode]
    if not has_mode or x.is_complex():
        return NotImplemented
    if is_forward_mode():  # torch's own has no forward derivative.
        return NotImplemented
    return torch.nn.functional.grid_sample(x, grid, f"bi{mode}", padding_mode, align_corners)
