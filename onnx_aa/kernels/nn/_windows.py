"""Turns the attributes that convolutions and pools share into checked `Windows`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypedDict, Unpack

from onnx_aa.core.context import Context, primitive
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
from onnx_aa.kernels._checks import check_choice, check_rank, check_shape, move_axis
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


def spatial_sizes(shape: Ints) -> Ints:
    """The sizes after the batch and the channels."""
    if len(shape) < 3:
        raise InvalidArgumentError(
            f'"X" has the shape {list(shape)}. Give it a batch axis, a channel axis and at least '
            "one spatial axis."
        )
    return tuple(shape[2:])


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
    kernel_shape: Ints = (),
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    *,
    may_crop: bool = False,
) -> Windows:
    """The windows over the given spatial sizes, with defaults and `auto_pad` worked out.

    SAME pads so that there are ceil(size / stride) windows. `may_crop` admits negative pads, which
    tf2onnx writes in convolutions.
    """
    rank = len(sizes)
    check_choice("auto_pad", auto_pad or "NOTSET", _AUTO_PADS)
    if not kernel_shape:
        raise InvalidArgumentError('"kernel_shape" is missing. Give a size for each spatial axis.')
    if not (may_crop and len(pads) == 2 * rank):
        pads = per_axis("pads", pads, 2 * rank, least=0)
    if any(pads) and auto_pad not in ("NOTSET", ""):
        raise InvalidArgumentError(
            f'"pads" is {list(pads)}, but "auto_pad" is "{auto_pad}". Give only one of them.'
        )
    windows = Windows(
        per_axis("kernel_shape", kernel_shape, rank, least=1),
        per_axis("strides", strides, rank, least=1),
        per_axis("dilations", dilations, rank, least=1),
        tuple(zip(pads[:rank], pads[rank:], strict=True)),
    )
    if auto_pad not in SAME:
        return windows
    axes = zip(sizes, windows.strides, windows.spans, strict=True)
    totals = [larger(span - (size - 1) % stride - 1, 0) for size, stride, span in axes]
    return windows._replace(pads=tuple(split_padding(simplified(n), auto_pad) for n in totals))


def place_filter(x_shape: Ints, w_shape: Ints, kernel_shape: Ints = (), **window: Any) -> Windows:
    """`place_windows` for a weight, which `kernel_shape` must agree with."""
    sizes, kernel = spatial_sizes(x_shape), as_numbers(w_shape[2:], "for the size of a filter")
    if len(w_shape) != len(x_shape):
        raise InvalidArgumentError(
            f'"X" has the shape {list(x_shape)} and "W" {list(w_shape)}. Give them the same rank.'
        )
    if kernel_shape and kernel_shape != kernel:
        raise InvalidArgumentError(
            f'"kernel_shape" is {list(kernel_shape)}, but "W" has the shape {list(w_shape)}. '
            f"Make it {list(kernel)}, or leave it out."
        )
    return place_windows(sizes, kernel, may_crop=True, **window)


def check_groups(name: str, groups: int, *channel_counts: int) -> None:
    for count in channel_counts:
        if groups < 1 or count % groups:
            raise InvalidArgumentError(
                f'"{name}" is {groups}, which does not divide {count} channels into equal groups. '
                "Choose a positive divisor."
            )


def _refuse_small_input(sizes: Sequence[int], windows: Windows) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"a window spans {list(windows.spans)}, which does not fit in the spatial sizes "
        f"{list(sizes)} with the padding {list(windows.pads)}. Use a larger input or more padding."
    )


def conv_windows(
    ctx: Context,
    x: Array,
    w: Array,
    b: Array | None = None,
    group: int = 1,
    **window: Unpack[WindowAttributes],
) -> tuple[Array, Windows]:
    """Check the arguments of a convolution. Return x less its negative pads, and the windows."""
    windows = ctx.primitives.filter_windows(x.shape, w.shape, group, **window)
    check_shape("B", b, (w.shape[0],))
    pads = window.get("pads")
    return _cut_negative_pads(x, windows) if pads and min(pads) < 0 else (x, windows)


@primitive
def filter_windows(
    ctx: Context, x_shape: Ints, w_shape: Ints, group: int, **window: Unpack[WindowAttributes]
) -> Windows:
    """The windows of a convolution, whose channels must fit its weight."""
    windows, channels, sizes = place_filter(x_shape, w_shape, **window), x_shape[1], x_shape[2:]
    check_groups("group", group, channels, w_shape[0])
    if w_shape[1] * group != channels:
        raise InvalidArgumentError(
            f'"X" has {channels} channels, but "W" of shape {list(w_shape)} with group={group} '
            f"takes {w_shape[1] * group}. Check that the channels are on axis 1 of both."
        )
    if 0 in windows.counts(sizes) and 0 not in sizes:
        raise _refuse_small_input(sizes, windows)
    return windows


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


@primitive
def pool_windows(
    ctx: Context, shape: Ints, ceil_mode: bool, **window: Unpack[WindowAttributes]
) -> tuple[Windows, Windows]:
    """A pool's windows, with and without the end padding that the last one overhangs.

    `ceil_mode` rounds their number up, unless the last would then start in the end padding. As in
    onnxruntime, a first window may always overhang by less than a stride.
    """
    sizes, auto_pad = spatial_sizes(shape), window.get("auto_pad")
    if auto_pad in ("VALID", *SAME):
        window["pads"] = ()  # onnxruntime ignores them in a pool, and refuses them in a Conv.
    declared = place_windows(sizes, **window)
    pads = []
    for size, (before, after), span, stride in zip(
        sizes, declared.pads, declared.spans, declared.strides, strict=True
    ):
        room = before + size + after - span
        if is_symbol(size):  # The same count, in a form that compares no size.
            expect_at_least(room, 0, f"a window of {span} does not fit in the padded input.")
            if ceil_mode and auto_pad not in SAME:
                as_numbers([size] if after >= span else [], "for padding as long as a window")
                after = min(after + stride, span) - 1
        elif ceil_mode or (room < 0 < size):
            last_start = room + -room % stride
            if last_start < -stride and size:
                raise _refuse_small_input(sizes, declared)
            if last_start >= before + size:
                last_start -= stride
            after = max(last_start + span - before - size, 0)
        pads.append((before, after))
    return declared._replace(pads=tuple(pads)), declared


def by_channel(
    ctx: Context, function: Callable[[Array], Array], x: Array, channels_last: bool
) -> Array:
    """Apply a function that has the channels on axis 1."""
    check_rank("X", x, 3)
    if not channels_last:
        return function(x)
    return move_axis(ctx.xp, function(move_axis(ctx.xp, x, -1, 1)), 1, -1)
