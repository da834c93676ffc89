"""Pack and Unpack.

Both change base twice. Codes are the digits of a group's index, and indices and storage words are
both cut into fields: the largest runs of bits that never straddle either.
"""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, DType
from onnx_aa.kernels._checks import move_axis, normalize_axis
from onnx_aa.kernels._kernel import kernel, type_from


class _Groups(NamedTuple):
    radix: int
    size: int
    width: int
    """The bits that an index takes."""
    field: int
    """The bits in a field."""
    dtype: DType
    """One that holds an index."""


@kernel("Pack", since=29, output_types=type_from("output_type"), exact_types=True)
def pack(
    ctx: Context,
    x: Array,
    axis: int,
    output_type: DataType,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Array:
    """Write the codes along `axis` as a stream of bits, lowest first, cut into words.

    A code takes `bits` bits. Or else each `group_size` codes are the digits of one number in base
    `radix`, lowest first, which takes as few bits as it can. Zeros fill the last group and word.
    """
    xp, groups = ctx.xp, _groups(ctx, bits, radix, group_size)
    axis = normalize_axis(axis, x.ndim)
    if (last := groups.radix - 1) < xp.iinfo(x.dtype).max:
        advice = f"Give codes from 0 to {last}, or allow more."
        x = ctx.primitives.check_range(
            x, 0, last, lambda code: f'"X" holds the code {code or f"{last + 1} or more"}. {advice}'
        )
    indices = _join(ctx, move_axis(xp, x, axis, -1), groups.radix, groups.size, groups.dtype)
    fields = _split(ctx, indices, 2**groups.field, groups.width // groups.field)
    per_word = output_type.bitwidth // groups.field
    words = _join(ctx, fields, 2**groups.field, per_word, ctx.dtype(output_type))
    return move_axis(xp, words, -1, axis)


@kernel("Unpack", since=29, exact_types=True)
def unpack(
    ctx: Context,
    x: Array,
    count: int,
    axis: int,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Array:
    """Read `count` codes from the words along `axis`, as Pack wrote them with these attributes."""
    xp, groups = ctx.xp, _groups(ctx, bits, radix, group_size)
    axis, word_bits = normalize_axis(axis, x.ndim), ctx.input_types[0].bitwidth
    if count < 0:
        raise InvalidArgumentError(f'"count" is {count}. Give the number of codes, 0 or more.')
    used_bits = -(-count // groups.size) * groups.width
    if x.shape[axis] != (words := -(-used_bits // word_bits)):
        raise InvalidArgumentError(
            f'{count} codes take {words} words, but "X" has {x.shape[axis]} along axis {axis}. '
            'Give the "count" and the attributes that it was packed with.'
        )
    fields = _split(ctx, move_axis(xp, x, axis, -1), 2**groups.field, word_bits // groups.field)
    fields = fields[..., : used_bits // groups.field]
    indices = _join(ctx, fields, 2**groups.field, groups.width // groups.field, groups.dtype)
    codes = _split(ctx, indices, groups.radix, groups.size)
    return move_axis(xp, codes[..., :count], -1, axis)


def _groups(ctx: Context, bits: int | None, radix: int | None, size: int | None) -> _Groups:
    given = f'"bits" is {bits}, "radix" is {radix} and "group_size" is {size}.'
    if bits is not None and radix is None and size is None and 1 <= bits <= 8:
        radix, size = 2**bits, 1
    elif bits is not None or radix is None or size is None:
        raise InvalidArgumentError(f'{given} Give either "bits" from 1 to 8, or both the others.')
    if not (2 <= radix <= 256 and 1 <= size < 63 and radix**size < 2**63):
        raise InvalidArgumentError(
            f"{given} Give a radix from 2 to 256, and a positive size for which radix ** size is "
            "below 2 ** 63."
        )
    width = (radix**size - 1).bit_length()
    if width > 31:
        ctx.require(DataType.INT64, f"a group of {width} bits")
    dtype = ctx.dtype(DataType.INT64 if width > 31 else DataType.INT32)
    return _Groups(radix, size, width, gcd(width, 8), dtype)


def _join(ctx: Context, digits: Array, base: int, count: int, dtype: DType) -> Array:
    """Read each `count` digits as a number, lowest first. Zeros fill up the last."""
    xp, (*rest, size) = ctx.xp, digits.shape
    digits = xp.astype(digits, dtype, copy=False)
    if count == 1:
        return digits
    if missing := -size % count:
        zeros = xp.zeros((*rest, missing), dtype=dtype, device=ctx.device)
        digits = xp.concat([digits, zeros], axis=-1)
    digits = xp.reshape(digits, (*rest, (size + missing) // count, count))
    return xp.sum(digits * ctx.primitives.place_values(base, count, dtype), axis=-1, dtype=dtype)


def _split(ctx: Context, numbers: Array, base: int, count: int) -> Array:
    """The reverse of `_join`."""
    if count == 1:
        return numbers
    digits = numbers[..., None] // ctx.primitives.place_values(base, count, numbers.dtype) % base
    return ctx.xp.reshape(digits, (*numbers.shape[:-1], numbers.shape[-1] * count))


@primitive
def place_values(ctx: Context, base: int, count: int, dtype: DType) -> Array:
    """1, base, base², and so on, for `count` digits."""
    return ctx.asarray([base**place for place in range(count)], dtype)
