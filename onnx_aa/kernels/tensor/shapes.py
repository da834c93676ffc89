"""Operators that read or change a tensor's shape, and leave its elements as they are."""

from math import prod

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    as_numbers,
    has_negative,
    has_symbols,
    is_at_least,
    is_symbol,
    simplified,
)
from onnx_aa.core.value_types import Array, Symbolic, Value
from onnx_aa.kernels._axes import normalize_axes, normalize_axis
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
