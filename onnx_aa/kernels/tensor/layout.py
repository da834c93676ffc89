"""Operators that reorder or repeat a tensor's elements in a fixed pattern."""

from math import prod

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    has_negative,
)
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._axes import normalize_axis
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape

_MAX_TILE_RANK = 4
"""Some devices repeat no tensor of a higher rank."""


@kernel("Transpose", halves=True)
def transpose(ctx: Context, data: Array, perm: tuple[int, ...] | None = None) -> Array:
    axes = list(range(data.ndim))
    if perm is None:
        perm = tuple(reversed(axes))
    elif sorted(perm) != axes:
        raise InvalidArgumentError(
            f"perm {list(perm)} does not fit the shape {list(data.shape)}. List each of the axes "
            f"{axes} once."
        )
    return ctx.xp.permute_dims(data, perm)


@kernel("Expand", since=8, halves=True)
def expand(ctx: Context, input: Array, shape: tuple[int, ...]) -> Array:
    old = tuple(input.shape)
    extra = len(shape) - len(old)
    pairs = list(zip((1,) * extra + old, (1,) * -extra + shape, strict=True))
    if has_negative(shape) or any(own != 1 and asked not in (1, own) for own, asked in pairs):
        raise InvalidArgumentError(
            f"the shape {list(old)} does not broadcast with {list(shape)}. Counting from the last "
            "axis, sizes must be equal or one of them 1, and none negative."
        )
    new = tuple(asked if own == 1 else own for own, asked in pairs)
    if new == old:
        return input
    ctx.reserve(new, input.dtype)
    return ctx.xp.broadcast_to(input, new)


@kernel("Tile", since=6, halves=True)
def tile(ctx: Context, input: Array, repeats: tuple[int, ...]) -> Array:
    if len(repeats) != input.ndim or has_negative(repeats):
        raise InvalidArgumentError(
            f"repeats {list(repeats)} do not fit the shape {list(input.shape)}. Give one count of "
            "0 or more for each axis."
        )
    if all(count == 1 for count in repeats):
        return input
    shape = tuple(size * count for size, count in zip(input.shape, repeats, strict=True))
    ctx.reserve(shape, input.dtype)
    if 0 in shape:  # The other repeats could be of any size.
        return ctx.xp.zeros(shape, dtype=input.dtype, device=ctx.device)
    if input.ndim <= _MAX_TILE_RANK:
        return ctx.xp.tile(input, repeats)
    for axis, count in enumerate(repeats):
        if count != 1:
            blocks = ctx.xp.reshape(input, (prod(shape[:axis]), -1))
            input = ctx.xp.tile(blocks, (1, count))
    return ctx.xp.reshape(input, shape)


@kernel("Tile", since=1, halves=True)
def tile_1(ctx: Context, input: Array, tiles: int, axis: int) -> Array:
    axis = normalize_axis(axis, input.ndim)
    return tile(ctx, input, tuple(tiles if other == axis else 1 for other in range(input.ndim)))


@kernel("DepthToSpace", halves=True)
def depth_to_space(ctx: Context, input: Array, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(input, blocksize, mode)
    xp, (batch, depth, height, width) = ctx.xp, input.shape
    channels = _divide(depth, blocksize**2, "the number of channels")
    if mode == "DCR":
        parts, order = (blocksize, blocksize, channels), (0, 3, 4, 1, 5, 2)
    else:
        parts, order = (channels, blocksize, blocksize), (0, 1, 4, 2, 5, 3)
    blocks = xp.permute_dims(xp.reshape(input, (batch, *parts, height, width)), order)
    return xp.reshape(blocks, (batch, channels, height * blocksize, width * blocksize))


@kernel("SpaceToDepth", halves=True)
def space_to_depth(ctx: Context, input: Array, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(input, blocksize, mode)
    xp, (batch, channels, height, width) = ctx.xp, input.shape
    rows = _divide(height, blocksize, "the height")
    columns = _divide(width, blocksize, "the width")
    blocks = xp.reshape(input, (batch, channels, rows, blocksize, columns, blocksize))
    blocks = xp.permute_dims(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return xp.reshape(blocks, (batch, channels * blocksize**2, rows, columns))


def _check_blocks(input: Array, blocksize: int, mode: str) -> None:
    check_shape("input", input, ("N", "C", "H", "W"))
    if blocksize < 1:
        raise InvalidArgumentError(f"blocksize is {blocksize}. Give 1 or more.")
    check_choice("mode", mode, ("DCR", "CRD"))


def _divide(size: int, block: int, what: str) -> int:
    if size % block:
        raise InvalidArgumentError(
            f"{what} is {size}, which leaves part of a block over. Make it a multiple of {block}, "
            "or change blocksize."
        )
    return size // block
