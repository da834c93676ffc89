"""Turns the attributes that convolutions and pools share into checked `Windows`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias, TypedDict

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    as_numbers,
    expect_at_least,
    is_at_least,
    is_symbol,
    larger,
    simplified,
)
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.primitives.indexing import slice_axis
from onnx_aa.primitives.windows import Windows

Ints: TypeAlias = tuple[int, ...]

SAME = ("SAME_UPPER", "SAME_LOWER")
_AUTO_PADS = ("NOTSET", "VALID", *SAME)


class WindowAttributes(TypedDict, total=False):
    """The attributes that place the windows of a convolution or a pool. Kernels hand them on."""

    auto_pad: str
    dilations: Ints
    kernel_shape: Ints
    pads: Ints
    strides: Ints


def spatial_sizes(x: Array) -> Ints:
    """The sizes after the batch and the channels."""
    if x.ndim < 3:
        raise InvalidArgumentError(
            f'"X" has the shape {list(x.shape)}. Give it a batch axis, a channel axis and at least '
            "one spatial axis."
        )
    return tuple(x.shape[2:])


def per_axis(name: str, values: Ints | None, count: int, least: int) -> Ints:
    """Check an attribute with `count` values. Its default is the least that they may be."""
    if not values:
        return (least,) * count
    if len(values) != count or min(values) < least:
        raise InvalidArgumentError(
            f'"{name}" is {list(values)}. For this number of spatial axes, give it {count} '
            f"value{'s' * (count != 1)} of at least {least}."
        )
    return values


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Halve an axis's padding. Only SAME_UPPER puts the odd element at the end."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def place_windows(
    sizes: Ints,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Windows:
    """The windows over the given spatial sizes, with defaults and `auto_pad` worked out."""
    windows = _declared_windows(len(sizes), kernel_shape, auto_pad, dilations, pads, strides)
    if auto_pad not in SAME:
        return windows
    axes = zip(sizes, windows.strides, windows.spans, strict=True)
    totals = [larger(span - (size - 1) % stride - 1, 0) for size, stride, span in axes]
    return windows._replace(pads=tuple(split_padding(simplified(n), auto_pad) for n in totals))


def place_signed_windows(
    sizes: Ints,
    kernel_shape: Ints,
    auto_pad: str,
    dilations: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Windows:
    """`place_windows` for a convolution, whose pads may be negative, as tf2onnx writes them."""
    rank = len(sizes)
    if not pads or min(pads) >= 0 or len(pads) != 2 * rank:
        return place_windows(sizes, kernel_shape, auto_pad, dilations, pads, strides)
    windows = place_windows(sizes, kernel_shape, auto_pad, dilations, (*map(abs, pads),), strides)
    return windows._replace(pads=tuple(zip(pads[:rank], pads[rank:], strict=True)))


@lru_cache(maxsize=4096)
def _declared_windows(
    rank: int,
    kernel_shape: Ints,
    auto_pad: str,
    dilations: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Windows:
    if auto_pad not in (*_AUTO_PADS, ""):
        raise InvalidArgumentError(
            f'"auto_pad" is "{auto_pad}". Choose from: {", ".join(_AUTO_PADS)}.'
        )
    if not kernel_shape:
        raise InvalidArgumentError('"kernel_shape" is missing. Give a size for each spatial axis.')
    pads = per_axis("pads", pads, 2 * rank, least=0)
    if any(pads) and auto_pad not in ("NOTSET", ""):
        raise InvalidArgumentError(
            f'"pads" is {list(pads)}, but "auto_pad" is "{auto_pad}". Give only one of them.'
        )
    return Windows(
        per_axis("kernel_shape", kernel_shape, rank, least=1),
        per_axis("strides", strides, rank, least=1),
        per_axis("dilations", dilations, rank, least=1),
        tuple(zip(pads[:rank], pads[rank:], strict=True)),
    )


def filter_shape(x: Array, w: Array, kernel_shape: Ints | None) -> Ints:
    """The kernel's sizes, which the weight and the attribute must agree on."""
    kernel = as_numbers(w.shape[2:], "for the size of a filter")
    if w.ndim != x.ndim:
        raise InvalidArgumentError(
            f'"X" has the shape {list(x.shape)} and "W" {list(w.shape)}. Give them the same rank.'
        )
    if kernel_shape and kernel_shape != kernel:
        raise InvalidArgumentError(
            f'"kernel_shape" is {list(kernel_shape)}, but "W" has the shape {list(w.shape)}. '
            f"Make it {list(kernel)}, or leave it out."
        )
    return kernel


def check_groups(name: str, groups: int, *channel_counts: int) -> None:
    for count in channel_counts:
        if groups < 1 or count % groups:
            raise InvalidArgumentError(
                f'"{name}" is {groups}, which does not divide {count} channels into equal groups. '
                "Choose a positive divisor."
            )


def refuse_small_input(sizes: Sequence[int], windows: Windows) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"a window spans {list(windows.spans)}, which does not fit in the spatial sizes "
        f"{list(sizes)} with the padding {list(windows.pads)}. Use a larger input or more padding."
    )


def conv_windows(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> tuple[Array, Windows]:
    """Check the arguments of a convolution. Return x less its negative pads, and the windows."""
    sizes, kernel = spatial_sizes(x), filter_shape(x, w, kernel_shape)
    (batch, channels), maps = x.shape[:2], w.shape[0]
    check_groups("group", group, channels, maps)
    if w.shape[1] * group != channels:
        raise InvalidArgumentError(
            f'"X" has {channels} channels, but "W" of shape {list(w.shape)} with group={group} '
            f"takes {w.shape[1] * group}. Check that the channels are on axis 1 of both."
        )
    check_shape("B", b, (maps,))
    windows = place_signed_windows(sizes, kernel, auto_pad, dilations, pads, strides)
    counts = windows.counts(sizes)
    if 0 in counts and 0 not in sizes:
        raise refuse_small_input(sizes, windows)
    ctx.reserve((batch, maps, *counts), x.dtype)
    return _cut_negative_pads(x, windows) if pads and min(pads) < 0 else (x, windows)


def _cut_negative_pads(x: Array, windows: Windows) -> tuple[Array, Windows]:
    for axis, (before, after) in enumerate(windows.pads, start=2):
        start, stop = max(-before, 0), x.shape[axis] + min(after, 0)
        if is_at_least(start, stop):
            raise InvalidArgumentError(
                f"the negative pads cut all of axis {axis} from the input. Use a larger input."
            )
        x = slice_axis(x, axis, start, stop)
    pads = tuple((max(before, 0), max(after, 0)) for before, after in windows.pads)
    return x, windows._replace(pads=pads)


def pool_windows(
    ctx: Context,
    x: Array,
    ceil_mode: bool,
    kernel_shape: Ints = (),
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> tuple[Windows, Windows]:
    """A pool's windows, with and without the end padding that the last one overhangs."""
    sizes = spatial_sizes(x)
    if auto_pad in ("VALID", *SAME):
        pads = None  # onnxruntime ignores them in a pool, and refuses them in a convolution.
    declared = place_windows(sizes, kernel_shape, auto_pad, dilations, pads, strides)
    axes = zip(sizes, declared.pads, declared.spans, declared.strides, strict=True)
    extended = []
    for size, (before, after), span, stride in axes:
        room = before + size + after - span
        if is_symbol(size):
            expect_at_least(room, 0, f"a window of {span} does not fit in the padded input.")
            if ceil_mode and auto_pad not in SAME:  # No window starts in the end padding.
                as_numbers([size] if after >= span else [], "for padding as long as a window")
                after = min(after + stride, span) - 1
            extended.append((before, after))
            continue
        # onnxruntime rounds toward zero, so a first window may overhang by less than a stride.
        rounds_up = ceil_mode or (room < 0 and size > 0)
        last_start = room + -room % stride if rounds_up else room - room % stride
        if last_start < -stride and size:
            raise refuse_small_input(sizes, declared)
        if rounds_up:
            last_start -= stride * (last_start >= before + size)
            after = max(last_start + span - before - size, 0)
        extended.append((before, after))
    windows = declared._replace(pads=tuple(extended))
    ctx.reserve((*x.shape[:2], *windows.counts(sizes)), x.dtype)
    return windows, declared
