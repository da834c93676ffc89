"""Operators that read or change a tensor's shape, or reorder or repeat its elements."""

from math import prod

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    as_numbers,
    has_negative,
    has_symbols,
    is_at_least,
    is_symbol,
    is_zero,
    simplified,
)
from onnx_aa.core.value_types import Array, Symbolic, Value
from onnx_aa.kernels._checks import check_choice, check_shape, normalize_axes, normalize_axis
from onnx_aa.kernels._kernel import Shaped, kernel


@kernel("Identity", halves=True)
@kernel("MemcpyFromHost", halves=True, signature="input: T -> output: T")
@kernel("MemcpyToHost", halves=True, signature="input: T -> output: T")
def identity(ctx: Context, input: Value) -> Value:
    """The input. onnxruntime saves its copies between devices as nodes, which change no value."""
    return input


@kernel("Shape")
def shape(ctx: Context, data: Shaped, start: int = 0, end: int | None = None) -> Array:
    """The sizes of the axes from `start` up to `end`, as a Python slice takes them."""
    sizes = tuple(data.shape)[start:end]
    return _as_value(ctx, sizes, (len(sizes),))


@kernel("Size")
def size(ctx: Context, data: Shaped) -> Array:
    """The number of elements."""
    return _as_value(ctx, (prod(data.shape),), ())


def _as_value(ctx: Context, sizes: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    if has_symbols(sizes := tuple(map(simplified, sizes))):
        return Symbolic.of(sizes, shape)
    return ctx.asarray(sizes if shape else sizes[0], ctx.index_dtype)


@kernel("Reshape", halves=True)
def reshape(ctx: Context, data: Array, shape: tuple[int, ...], allowzero: bool = False) -> Array:
    """The same elements in row-major order, in a new shape.

    One size may be -1, which stands for what is left. A 0 copies the input's size on that axis,
    unless `allowzero`.
    """
    old, new = data.shape, list(shape)
    # Only a number asks for a copy or for the rest.
    codes = [1 if is_symbol(size) else size for size in shape] if has_symbols(shape) else shape
    if 0 in codes and not allowzero:
        if 0 in codes[len(old) :]:
            raise InvalidArgumentError(
                f"a 0 in the shape {list(shape)} copies a size that {list(old)} does not have. "
                "Give the size itself, or set allowzero=1 for an empty axis."
            )
        new = [shape[axis] if code else old[axis] for axis, code in enumerate(codes)]
    if -1 in codes:
        new[codes.index(-1)] = _missing_size(old, new, shape)
    if prod(new) != prod(old) or has_negative(new):
        raise InvalidArgumentError(
            f"cannot give the {prod(old)} elements of {list(old)} the shape {list(shape)}. Give "
            "sizes with that product; one of them may be -1, and no other negative."
        )
    return ctx.xp.reshape(data, tuple(new))


def _missing_size(old: tuple[int, ...], new: list[int], asked: tuple[int, ...]) -> int:
    """The size that -1 stands for."""
    if known := -prod(new):
        return prod(old) // known
    raise InvalidArgumentError(
        f"the -1 in the shape {list(asked)} could be any size, since another axis is empty (the "
        f"input has the shape {list(old)}). Give the size itself."
    )


@kernel("Flatten", halves=True)
def flatten(ctx: Context, input: Array, axis: int) -> Array:
    """A matrix whose rows span the axes before `axis`, and whose columns span the rest."""
    shape = input.shape
    if not -len(shape) <= axis <= len(shape):
        raise InvalidArgumentError(
            f"axis {axis} is out of range for rank {len(shape)}. Choose one from {-len(shape)} to "
            f"{len(shape)}."
        )
    return ctx.xp.reshape(input, (prod(shape[:axis]), prod(shape[axis:])))


@kernel("Squeeze", halves=True)
def squeeze(ctx: Context, data: Array, axes: tuple[int, ...] = ()) -> Array:
    """Remove `axes`, which must have size one. By default all such axes are removed."""
    shape = data.shape
    if not axes:
        as_numbers([size for size in shape if not is_at_least(size, 2)], "to tell if it is 1")
        return ctx.xp.reshape(data, tuple(size for size in shape if size != 1))
    dropped = {normalize_axis(axis, len(shape)) for axis in axes}
    if any(shape[axis] != 1 for axis in dropped):
        raise InvalidArgumentError(
            f"cannot remove the axes {list(axes)} from the shape {list(shape)}. Name only axes of "
            "size 1."
        )
    return ctx.xp.reshape(data, tuple(n for axis, n in enumerate(shape) if axis not in dropped))


@kernel("Unsqueeze", halves=True)
def unsqueeze(ctx: Context, data: Array, axes: tuple[int, ...]) -> Array:
    """Insert axes of size one. `axes` counts in the result's rank."""
    rank = data.ndim + len(axes)
    shape = list(data.shape)
    for axis in sorted(normalize_axes(axes, rank)):
        shape.insert(axis, 1)
    return ctx.xp.reshape(data, tuple(shape))


@kernel("Transpose", halves=True)
def transpose(ctx: Context, data: Array, perm: tuple[int, ...] | None = None) -> Array:
    """Reorder the axes: axis i of the result is axis perm[i]. By default they are reversed."""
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
    """Broadcast `input` with `shape`. A size of 1 on either side gives way to the other."""
    old = tuple(input.shape)
    extra = len(shape) - len(old)
    pairs = list(zip((1,) * extra + old, (1,) * -extra + shape, strict=True))
    if has_negative(shape) or any(own != 1 and asked not in (1, own) for own, asked in pairs):
        raise InvalidArgumentError(
            f"the shape {list(old)} does not broadcast with {list(shape)}. Counting from the last "
            "axis, sizes must be equal or one of them 1, and none negative."
        )
    new = tuple(asked if own == 1 else own for own, asked in pairs)
    is_same = extra <= 0 and all(is_zero(size - own) for size, own in zip(new, old, strict=True))
    return input if is_same else ctx.xp.broadcast_to(input, new)


@kernel("Tile", since=6, halves=True)
def tile(ctx: Context, input: Array, repeats: tuple[int, ...]) -> Array:
    """Repeat the whole tensor repeats[i] times along each axis i."""
    if len(repeats) != input.ndim or has_negative(repeats):
        raise InvalidArgumentError(
            f"repeats {list(repeats)} do not fit the shape {list(input.shape)}. Give one count of "
            "0 or more for each axis."
        )
    shape = tuple(size * count for size, count in zip(input.shape, repeats, strict=True))
    if 0 in shape:  # The other repeats could be of any size.
        return ctx.xp.zeros(shape, dtype=input.dtype, device=ctx.device)
    return input if all(count == 1 for count in repeats) else ctx.xp.tile(input, repeats)


@kernel("Tile", since=1, halves=True)
def tile_1(ctx: Context, input: Array, tiles: int, axis: int) -> Array:
    """Repeat the whole tensor `tiles` times along `axis`. From opset 6, each axis has a count."""
    axis = normalize_axis(axis, input.ndim)
    return tile(ctx, input, tuple(tiles if other == axis else 1 for other in range(input.ndim)))


@kernel("DepthToSpace", halves=True)
def depth_to_space(ctx: Context, input: Array, blocksize: int, mode: str = "DCR") -> Array:
    """Move channels into blocks of b by b pixels: y[n, c, h * b + i, w * b + j] = x[n, k, h, w].

    With C channels in the result, k is (i * b + j) * C + c in the mode DCR, and (c * b + i) * b + j
    in CRD.
    """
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
    """Move blocks of b by b pixels into channels: y[n, k, h, w] = x[n, c, h * b + i, w * b + j].

    With C channels in the input, k is (i * b + j) * C + c in the mode DCR, and (c * b + i) * b + j
    in CRD.
    """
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
