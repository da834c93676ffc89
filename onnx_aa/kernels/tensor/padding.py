"""Operators that crop a tensor, or fill around or within it."""

from collections.abc import Sequence
from typing import Any

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    has_negative,
    is_at_least,
    is_zero,
    larger,
    smaller,
)
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._axes import normalize_axes
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._indices import diagonals
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import as_scalar, check_rank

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
