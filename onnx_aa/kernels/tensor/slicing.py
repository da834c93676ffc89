"""Cutting, joining, cropping and padding tensors."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError, InvalidOutputCountError
from onnx_aa.core.symbols import has_negative, is_at_least, is_zero, larger, smaller
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import (
    as_scalar,
    check_choice,
    check_rank,
    normalize_axes,
    normalize_axis,
)
from onnx_aa.kernels._indices import diagonals
from onnx_aa.kernels._kernel import kernel
from onnx_aa.primitives.indexing import slice_axis

Span = tuple[int, int, int, int]


@kernel("Slice", halves=True)
def slice_(
    ctx: Context,
    data: Array,
    starts: tuple[int, ...],
    ends: tuple[int, ...],
    axes: tuple[int, ...] = (),
    steps: tuple[int, ...] = (),
) -> Array:
    """data[starts[i]:ends[i]:steps[i]] along each axes[i].

    Negative bounds count from the end, and bounds are clamped to the axis. By default the axes are
    the first ones, and the steps are 1.
    """
    axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
        raise InvalidArgumentError(
            f"starts {list(starts)}, ends {list(ends)}, axes {list(axes)} and steps {list(steps)} "
            "make no slice. Give equally many of each, and no step of 0."
        )
    spans = zip(normalize_axes(axes, data.ndim), starts, ends, steps, strict=True)
    return ctx.primitives.strided_slice(data, list(spans))


@primitive
def strided_slice(ctx: Context, x: Array, spans: Sequence[Span]) -> Array:
    """`x[start:end:step]` along distinct axes, for each (axis, start, end, step)."""
    index, backward = [slice(None)] * (max(spans, default=[-1])[0] + 1), []
    for axis, start, end, step in spans:
        # Python's rules, except that a backward slice from before the first element starts on it.
        chosen = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        if len(chosen) > 1 and step < 0:  # torch has no negative steps.
            chosen = chosen[::-1]
            backward.append(axis)
        stride = chosen.step if len(chosen) > 1 else 1
        index[axis] = slice(chosen[0], chosen[-1] + 1, stride) if chosen else slice(0, 0)
    part = x[(*index, ...)]
    return ctx.xp.flip(part, axis=tuple(backward)) if backward else part


@kernel("Concat", halves=True)
def concat(ctx: Context, inputs: Sequence[Array], axis: int = 1) -> Array:
    """Join tensors along `axis`. Their sizes on all other axes must agree."""
    rank = inputs[0].ndim
    axis = normalize_axis(axis, rank)
    if not _line_up(inputs, axis):
        # As in onnxruntime, what adds nothing need not fit, such as a cache for another batch size.
        kept = [x for x in inputs if x.ndim != rank or x.shape[axis]] or inputs[:1]
        if kept[0].ndim != rank or not _line_up(kept, axis):
            shapes = ", ".join(dict.fromkeys(str(list(x.shape)) for x in inputs))
            raise InvalidArgumentError(
                f"cannot join the shapes {shapes:.200} along axis {axis}. They must have the same "
                "rank, and the same size on every other axis."
            )
        inputs = kept
    return ctx.xp.concat(inputs, axis=axis) if len(inputs) > 1 else inputs[0]


def _line_up(arrays: Sequence[Array], axis: int) -> bool:
    first = arrays[0].shape
    before, after = first[:axis], first[axis + 1 :]
    for x in arrays[1:]:
        shape = x.shape
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            return False
    return True


@kernel("Split", since=1, halves=True)
def split_1(
    ctx: Context, input: Array, split: tuple[int, ...] = (), axis: int = 0
) -> tuple[Array, ...]:
    """Cut `input` along `axis` into parts of the sizes `split`, or else into equal ones."""
    axis = normalize_axis(axis, input.ndim)
    size, count = input.shape[axis], len(split) or ctx.num_outputs
    _check_count(ctx, count)
    if not split and size % count:
        raise InvalidArgumentError(
            f"an axis of size {size} has no {count} equal parts. Give their sizes in `split`."
        )
    return tuple(cut(input, axis, split or (size // count,) * count))


@kernel("Split", since=18, halves=True)
def split_18(
    ctx: Context,
    input: Array,
    axis: int,
    split: tuple[int, ...] = (),
    num_outputs: int | None = None,
) -> tuple[Array, ...]:
    """Cut `input` along `axis` into parts of the sizes `split`, or into `num_outputs` parts.

    Those have the size ceil(size / num_outputs), except that the last may be smaller.
    """
    if num_outputs is None:
        return split_1(ctx, input, split, axis)
    if split or num_outputs < 1:
        raise InvalidArgumentError(
            f"num_outputs is {num_outputs} and split is {list(split)}. Give only one of them, for "
            "at least one part."
        )
    _check_count(ctx, num_outputs)
    axis = normalize_axis(axis, input.ndim)
    size = input.shape[axis]
    chunk = -(-size // num_outputs)
    last = size - chunk * (num_outputs - 1)
    if has_negative([last]):
        raise InvalidArgumentError(
            f"an axis of size {size} has no {num_outputs} parts of which only the last is smaller. "
            "Give their sizes in `split`."
        )
    return tuple(cut(input, axis, (chunk,) * (num_outputs - 1) + (last,)))


def _check_count(ctx: Context, count: int) -> None:
    if not count:
        raise InvalidArgumentError(
            "nothing says how many parts to make. Give `split`, `outputs` or, from opset 18, "
            "`num_outputs`."
        )
    if ctx.num_outputs not in (0, count):
        raise InvalidOutputCountError(
            f"{ctx.num_outputs} outputs are asked for, but the arguments make {count} parts. Ask "
            "for that many."
        )


def cut(x: Array, axis: int, sizes: Sequence[int]) -> list[Array]:
    """Consecutive parts that make up a non-negative axis."""
    if sum(sizes) != x.shape[axis] or has_negative(sizes):
        raise InvalidArgumentError(
            f"split {list(sizes)} does not fit an axis of size {x.shape[axis]}. Give sizes of 0 or "
            "more with that sum."
        )
    return [slice_axis(x, axis, *span) for span in pairwise(accumulate(sizes, initial=0))]


# float8e8m0 has no zero. This is its smallest value, whose bits are all zero.
_ZEROS = {DataType.STRING: "", DataType.BOOL: False, DataType.FLOAT8E8M0: 2.0**-127}


@kernel("Pad", since=11, halves=True)
def pad(
    ctx: Context,
    data: Array,
    pads: tuple[int, ...],
    mode: str,
    constant_value: Array | None = None,
    axes: tuple[int, ...] | None = None,
) -> Array:
    """Add pads[i] elements before axes[i], and pads[len(axes) + i] after it.

    A negative amount removes elements, and does so first. With two before [1, 2, 3], the modes
    give:

        constant    c c 1 2 3    (`constant_value`, or else zero)
        edge        1 1 1 2 3
        reflect     3 2 1 2 3
        wrap        2 3 1 2 3
    """
    value = _zero(ctx)
    if constant_value is not None and mode == "constant":
        value = as_scalar(ctx, "constant_value", constant_value)
    return _pad(ctx, data, _pairs(pads, axes, data.ndim), mode, value)


@kernel("Pad", since=1, halves=True, renamed={"paddings": "pads"})
def pad_1(ctx: Context, data: Array, pads: tuple[int, ...], mode: str, value: float) -> Array:
    """Add pads[i] elements before axis i, and pads[rank + i] after it.

    Before opset 11, the amounts and the constant `value` are attributes.
    """
    # As an array, because torch refuses a number that overflows the dtype.
    fill = ctx.asarray(value, data.dtype) if value else value
    return _pad(ctx, data, _pairs(pads, None, data.ndim), mode, fill)


@kernel("CenterCropPad", since=18, halves=True)
def center_crop_pad(
    ctx: Context, input_data: Array, shape: tuple[int, ...], axes: tuple[int, ...] | None = None
) -> Array:
    """Crop or pad with zeros on both sides, so that `axes` have the sizes `shape`.

    Of an odd difference, the larger half is at the end.
    """
    rank = input_data.ndim
    chosen = range(rank) if axes is None else normalize_axes(axes, rank)
    if len(shape) != len(chosen) or has_negative(shape):
        raise InvalidArgumentError(
            f"the shape {list(shape)} does not fit the axes {list(chosen)}. Give one size of 0 or "
            "more for each."
        )
    pairs = [(0, 0)] * rank
    for axis, size in zip(chosen, shape, strict=True):
        change = size - input_data.shape[axis]
        before = larger(change, 0) // 2 - larger(-change, 0) // 2
        pairs[axis] = (before, change - before)
    return _pad(ctx, input_data, pairs, "constant", _zero(ctx))


@kernel("Trilu", since=14, halves=True)
def trilu(ctx: Context, input: Array, upper: bool, k: Array | None = None) -> Array:
    """Keep x[..., i, j] where j - i >= k if `upper`, else where j - i <= k. The rest is zero."""
    check_rank("input", input, 2)
    offsets = diagonals(ctx, *input.shape[-2:])
    edge = 0 if k is None else as_scalar(ctx, "k", k)
    return ctx.xp.where(offsets >= edge if upper else offsets <= edge, input, _zero(ctx))


def _pairs(pads: Sequence[int], axes: Sequence[int] | None, rank: int) -> list[tuple[int, int]]:
    """(before, after) for every axis."""
    axes = range(rank) if axes is None else normalize_axes(axes, rank)
    if len(pads) != 2 * len(axes):
        raise InvalidArgumentError(
            f"pads {list(pads)} do not fit the axes {list(axes)}. Give {2 * len(axes)} amounts: "
            "those before each axis, then those after."
        )
    pairs = [(0, 0)] * rank
    for index, axis in enumerate(axes):
        pairs[axis] = (pads[index], pads[len(axes) + index])
    return pairs


def _pad(ctx: Context, x: Array, pairs: Sequence[tuple[int, int]], mode: str, value: Any) -> Array:
    check_choice("mode", mode, ("constant", "edge", "reflect", "wrap"))
    shape = []
    for axis, (size, (before, after)) in enumerate(zip(x.shape, pairs, strict=True)):
        total, kept = before + size + after, smaller(before, 0) + size + smaller(after, 0)
        if has_negative([total]):
            raise InvalidArgumentError(
                f"pads of {before} and {after} remove more than the {size} elements of axis "
                f"{axis}. Remove fewer."
            )
        if mode != "constant" and is_at_least(0, kept) and not is_zero(total):
            raise InvalidArgumentError(
                f"with pads of {before} and {after}, axis {axis} of size {size} has nothing for "
                f'"{mode}" to copy. Keep an element, or use the mode "constant".'
            )
        shape.append(total)
    if any(map(is_zero, shape)):  # The other pads could be of any size.
        return ctx.xp.zeros(tuple(shape), dtype=x.dtype, device=ctx.device)
    return ctx.primitives.pad(x, pairs, mode=mode, value=value)


def _zero(ctx: Context) -> Any:
    return _ZEROS.get(ctx.input_types[0], 0)
