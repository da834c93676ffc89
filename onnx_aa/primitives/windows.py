"""Sliding windows over any number of spatial axes, and the convolutions and pools made of them."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from operator import mul
from typing import Any, NamedTuple, TypedDict, Unpack

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.symbols import is_at_least, is_zero, larger
from onnx_aa.core.value_types import INTEGERS, Array
from onnx_aa.primitives.matmul import upcast

_LARGE = 2**23
"""How many elements a padded copy may have without a second thought."""


class Placement(TypedDict):
    """`Windows` as the keywords of the convolutions, whose weight gives the kernel."""

    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]


class Windows(NamedTuple):
    """Where the windows lie along each spatial axis of a tensor [batch, channels, *sizes].

    Tap t of window n reads the element n * stride + t * dilation - before, where the pads are
    (before, after). A negative pad leaves elements out.
    """

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[int, int]]

    @property
    def spans(self) -> tuple[int, ...]:
        """The length of a window, from its first tap to its last."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def is_pointwise(self) -> bool:
        """Whether each element is a window of its own."""
        is_single = prod(self.kernel) == prod(self.strides) == 1
        return is_single and all(is_zero(pad) for pair in self.pads for pad in pair)

    @property
    def placement(self) -> Placement:
        """The reverse of `Windows(w.shape[2:], **placement)`."""
        return {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}

    def along(self, axis: int) -> Windows:
        """These windows along one axis, and single elements along the others."""
        fields: list[Any] = [[value] * len(self.kernel) for value in (1, 1, 1, (0, 0))]
        for values, own in zip(fields, self, strict=True):
            values[axis] = own[axis]
        return Windows(*fields)

    def padded(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """The sizes with their padding."""
        return tuple(size + sum(pads) for size, pads in zip(sizes, self.pads, strict=True))

    def is_mostly_padding(self, shape: Sequence[int]) -> bool:
        """Whether a padded copy would be large, and dwarf both the tensor and its windows."""
        batch, channels, *sizes = shape
        padded = prod(self.padded(sizes))
        is_large = is_at_least(batch * channels * padded, _LARGE + 1)
        return is_large and is_at_least(padded - 1, 16 * (prod(sizes) + prod(self.counts(sizes))))

    def counts(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """How many windows fit along each axis."""
        axes = zip(sizes, self.pads, self.spans, self.strides, strict=True)
        return tuple(
            larger((size + sum(pads) - span) // stride + 1, 0) for size, pads, span, stride in axes
        )

    def covered(self, counts: Sequence[int]) -> tuple[int, ...]:
        """The sizes that so many windows cover, less the padding."""
        axes = zip(counts, self.pads, self.spans, self.strides, strict=True)
        return tuple((count - 1) * stride + span - sum(pads) for count, pads, span, stride in axes)


@primitive
def tap_positions(ctx: Context, windows: Windows, sizes: Sequence[int]) -> Array:
    """[taps, *counts]: the flat position that each tap reads, or prod(sizes) in the padding."""
    xp, rank, counts = ctx.xp, len(sizes), windows.counts(sizes)

    def numbers(count: int, axis: int) -> Array:
        row = xp.arange(count, dtype=ctx.index_dtype, device=ctx.device)
        return xp.reshape(row, (count, *[1] * (2 * rank - axis - 1)))

    flat: Array = 0
    is_inside: Array = True
    for axis, (taps, stride, dilation, (before, _)) in enumerate(zip(*windows, strict=True)):
        at = numbers(counts[axis], rank + axis) * stride - before + numbers(taps, axis) * dilation
        flat, is_inside = at + flat * sizes[axis], (at >= 0) & (at < sizes[axis]) & is_inside
    return xp.reshape(xp.where(is_inside, flat, prod(sizes)), (prod(windows.kernel), *counts))


def unfold(ctx: Context, x: Array, windows: Windows, fill: float = 0) -> Array:
    """[batch, channels, taps, *counts]: what each tap of each window reads. Padding is `fill`."""
    if windows.is_pointwise:
        return x[:, :, None, ...]
    xp, planes, sizes = ctx.xp, x.shape[:2], x.shape[2:]
    padding = xp.full((*planes, 1), fill, dtype=x.dtype, device=ctx.device)
    elements = xp.concat([xp.reshape(x, (*planes, prod(sizes))), padding], axis=2)
    return ctx.primitives.take(elements, ctx.primitives.tap_positions(windows, sizes), axis=2)


@primitive
def fold(ctx: Context, columns: Array, *, windows: Windows, sizes: Sequence[int]) -> Array:
    """Add each tap of windows [batch, channels, *kernel, *counts] to the element that it lies on.

    The result is [batch, channels, *sizes]. Taps in the padding are dropped.
    """
    xp, planes, size = ctx.xp, prod(columns.shape[:2]), prod(sizes)
    taps = xp.reshape(columns, (planes, prod(columns.shape[2:]))).T
    positions = xp.reshape(ctx.primitives.tap_positions(windows, sizes), taps.shape[:1])
    zero = "" if ctx.type_of(columns) == DataType.STRING else 0
    zeros = xp.full((size + 1, planes), zero, dtype=columns.dtype, device=ctx.device)
    sums = ctx.primitives.scatter(zeros, positions, taps, reduction="add")
    return xp.reshape(sums[:size, :].T, (*columns.shape[:2], *sizes))


@primitive
def conv(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    group: int,
    bound: int | None = None,
    **placement: Unpack[Placement],
) -> Array:
    """Correlate x [batch, channels, *sizes] with w [maps, channels / group, *kernel].

    That is, in each group, the product of its filters and its unfolded windows. All three arrays
    have one dtype, which the result keeps. Halves accumulate in float32. Integers are exact, and
    `bound` is `matmul`'s. The keywords are `strides`, `dilations` and `pads`, as in `Windows`.
    """
    xp, batch, maps, depth = ctx.xp, x.shape[0], w.shape[0], prod(w.shape[1:])
    taps = unfold(ctx, upcast(ctx, x), Windows(w.shape[2:], **placement))
    counts = taps.shape[3:]
    filters = xp.reshape(upcast(ctx, w), (group, maps // group, depth))
    columns = xp.reshape(taps, (batch, group, depth, prod(counts)))
    y = xp.reshape(ctx.primitives.matmul(filters, columns, bound=bound), (batch, maps, *counts))
    return xp.astype(add_bias(ctx, y, bias), x.dtype, copy=False)


@primitive
def conv_transpose(
    ctx: Context,
    x: Array,
    w: Array,
    bias: Array | None,
    *,
    group: int,
    **placement: Unpack[Placement],
) -> Array:
    """Spread each element of x over a window, weighted by w [channels, maps / group, *kernel].

    That is a convolution with the mirrored kernel, of x with stride - 1 zeros between its elements.
    The pads are cut from the result. A negative one is a margin that holds only the bias.
    """
    xp, rank, windows = ctx.xp, x.ndim - 2, Windows(w.shape[2:], **placement)
    gaps, margins = [(0, 0), (0, 0)], [(0, 0), (0, 0)]
    axes = zip(windows.strides, windows.spans, windows.pads, strict=True)
    for stride, span, (before, after) in axes:
        gaps += [(0, 0), (0, stride - 1)]
        margins.append((span - 1 - before, span - stride - after))
    spaced = ctx.primitives.pad(x[(..., *(slice(None), None) * rank)], gaps)
    spaced = xp.reshape(spaced, (*x.shape[:2], *map(mul, x.shape[2:], windows.strides)))
    plain = windows._replace(strides=(1,) * rank, pads=((0, 0),) * rank)
    return ctx.primitives.conv(
        ctx.primitives.pad(spaced, margins),
        mirrored(xp, w, group),
        bias,
        group=group,
        **plain.placement,
    )


def mirrored(xp: Any, w: Array, group: int) -> Array:
    """The weight of a transposed convolution as that of a plain one."""
    channels, maps, *kernel = w.shape
    by_group = xp.reshape(w, (group, channels // group, maps, *kernel))
    swapped = xp.moveaxis(by_group, (1,), (2,))
    filters = xp.reshape(swapped, (group * maps, channels // group, *kernel))
    return xp.flip(filters, axis=tuple(range(2, w.ndim)))


def add_bias(ctx: Context, y: Array, bias: Array | None) -> Array:
    """Add a value to each channel of y [batch, channels, *sizes]."""
    if bias is None:
        return y
    return y + ctx.xp.reshape(upcast(ctx, bias), (y.shape[1], *[1] * (y.ndim - 2)))


@primitive
def sum_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    """The sum of each window of x, which is float32 or float64."""
    return ctx.xp.sum(unfold(ctx, x, _trimmed(windows, x.shape[2:])), axis=2)


@primitive
def max_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    """The maximum of each window: NaN if it holds one, `lowest` if it holds only padding.

    At a tie, the whole gradient goes to the first of the maxima.
    """
    taps = unfold(ctx, x, _trimmed(windows, x.shape[2:]), lowest(ctx, x))
    first = ctx.xp.argmax(taps, axis=2, keepdims=True)
    return ctx.primitives.take_along_axis(taps, first, axis=2)[:, :, 0, ...]


@primitive
def find_maxima(ctx: Context, x: Array, *, windows: Windows) -> Sequence[Array]:
    """What `max_pool` gives, and the flat position in its channel of each window's first maximum.

    For a window that holds only padding, that is the position past the last.
    """
    xp, sizes = ctx.xp, x.shape[2:]
    windows = _trimmed(windows, sizes)
    taps, maxima = unfold(ctx, x, windows, lowest(ctx, x)), max_pool(ctx, x, windows=windows)
    is_maximum = (taps == maxima[:, :, None, ...]) | (taps != taps)
    positions = xp.where(is_maximum, ctx.primitives.tap_positions(windows, sizes), prod(sizes))
    return [maxima, xp.min(positions, axis=2)]


def _trimmed(windows: Windows, sizes: Sequence[int]) -> Windows:
    """The same pool, less the taps that lie past the end of the input in every window."""
    kernel, pads = [], []
    for size, taps, _, dilation, (before, after) in zip(sizes, *windows, strict=True):
        reach = larger((before + size - 1) // dilation + 1, 1)
        kernel.append(reach if is_at_least(taps, reach) else taps)
        pads.append((before, after - (taps - kernel[-1]) * dilation))
    return windows._replace(kernel=kernel, pads=pads)


def lowest(ctx: Context, x: Array) -> float:
    """The value of x's type that no other is below."""
    type_ = ctx.type_of(x)
    return int(type_.min) if type_ in INTEGERS else -inf
