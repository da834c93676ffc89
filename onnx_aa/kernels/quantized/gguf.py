"""DequantizePacked, and the block formats of GGUF. Each decoder reads a block's fields in order.

gguf_grids.npz holds the six large tables that ONNX's specification of the operator defines. They
come from ggml (copyright 2023-2026 the ggml authors, MIT licence).
"""

from __future__ import annotations

from collections.abc import Callable
from importlib.resources import files
from math import prod
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._checks import check_shape
from onnx_aa.kernels._conversion import from_codes, look_up, values_by_code
from onnx_aa.kernels._kernel import kernel, type_from
from onnx_aa.primitives.quantization import split_fields


@kernel("DequantizePacked", since=29, output_types=type_from("output_dtype"), exact_types=True)
def dequantize_packed(
    ctx: Context, x: Array, format: str, shape: tuple[int, ...], output_dtype: DataType
) -> Array:
    """The floats that a row of GGUF blocks stands for, in the given shape.

    Each block is a fixed number of bytes, and holds its scales and its codes. A value is its scale
    times its code or its entry in a codebook, and in some formats plus an offset.
    """
    if format not in FORMATS:
        raise InvalidArgumentError(
            f'"format" is "{format}". Choose from: {", ".join(sorted(FORMATS))}.'
        )
    elements, size, decode = FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise InvalidArgumentError(
            f'"shape" is {list(shape)}, and a block of {format} has {elements} elements. Give '
            f"sizes of 0 or more, the last a multiple of {elements}."
        )
    count = prod(shape) // elements
    check_shape("x", x, (count * size,))
    return ctx.xp.reshape(decode(Blocks(ctx, ctx.xp.reshape(x, (count, size)))), shape)


class Blocks:
    """Every array here has one row for each block. Integers are int32, and floats float32."""

    def __init__(self, ctx: Context, data: Array) -> None:
        self.ctx = ctx
        self._data = data
        self._position = 0

    def read(self, size: int) -> Array:
        """The next bytes."""
        start, self._position = self._position, self._position + size
        return self.ctx.xp.astype(self._data[:, start : self._position], self.ctx.xp.int32)

    def read_signed(self, size: int) -> Array:
        return (self.read(size) ^ 128) - 128

    def read_fields(self, size: int, bits: int, run: int = 1) -> Array:
        """The next bytes, as `split_fields` cuts them."""
        return self.split(self.read(size), bits, run=run)

    def read_words(self, count: int, size: int = 2) -> Array:
        """The next integers of `size` bytes. Those of four bytes may come out negative."""
        return self.join(self.read(count * size), 8, size)

    def read_half(self) -> Array:
        return from_codes(self.ctx, self.read_words(1), DataType.FLOAT16)

    def split(self, words: Array, bits: int, *, run: int = 1, width: int = 8) -> Array:
        return split_fields(self.ctx, words, bits, run=run, width=width)

    def join(self, fields: Array, bits: int, count: int) -> Array:
        """Put each `count` neighbouring fields together, lowest first."""
        words = fields[:, ::count]
        for place in range(1, count):
            words = words | fields[:, place::count] << (bits * place)
        return words

    def runs(self, values: Array, count: int) -> Array:
        """Divide each row into `count` equal runs, along a new last axis."""
        return self.ctx.xp.reshape(values, (values.shape[0], count, values.shape[1] // count))

    def scaled(self, scales: Array, values: Array, offsets: Array | None = None) -> Array:
        """`scales * values + offsets`, where each scale and offset serves a run of the values."""
        xp = self.ctx.xp
        runs = self.runs(xp.astype(values, xp.float32, copy=False), scales.shape[1])
        y = scales[..., None] * runs
        return xp.reshape(y if offsets is None else y + offsets[..., None], values.shape)

    def decode(self, table: Callable[[], HostArray] | str, codes: Array) -> Array:
        """Replace each code by its row of a table."""
        ctx = self.ctx
        rows = ctx.primitives.gguf_codebook(table)
        if rows.ndim == 1:
            return look_up(ctx, rows, codes)
        values = ctx.primitives.take(rows, codes, axis=0)
        return ctx.xp.reshape(values, (codes.shape[0], codes.shape[1] * rows.shape[1]))


@primitive
def gguf_codebook(ctx: Context, table: Callable[[], HostArray] | str) -> Array:
    """A table as float32 on the device: what a function makes, or a grid of gguf_grids.npz."""
    if not isinstance(table, str):
        return ctx.asarray(table().astype(np.float32))
    with files(__package__).joinpath("gguf_grids.npz").open("rb") as file:
        return ctx.asarray(np.load(file)[table].astype(np.float32))


class Format(NamedTuple):
    elements: int
    size: int
    """The bytes in a block."""
    decode: Callable[[Blocks], Array]


FORMATS: dict[str, Format] = {}


def layout(
    elements: int, size: int
) -> Callable[[Callable[[Blocks], Array]], Callable[[Blocks], Array]]:
    """Register a function as the decoder of the format that it is named after."""

    def register(decode: Callable[[Blocks], Array]) -> Callable[[Blocks], Array]:
        FORMATS[f"gguf:{decode.__name__}"] = Format(elements, size, decode)
        return decode

    return register


# The formats whose codes stand for evenly spaced values


@layout(128, 18)
def q1_0(b: Blocks) -> Array:
    return b.scaled(b.read_half(), 2 * b.read_fields(16, 1) - 1)


@layout(64, 18)
def q2_0(b: Blocks) -> Array:
    return b.scaled(b.read_half(), b.read_fields(16, 2) - 1)


@layout(32, 18)
def q4_0(b: Blocks) -> Array:
    return b.scaled(b.read_half(), b.read_fields(16, 4, run=16) - 8)


@layout(32, 20)
def q4_1(b: Blocks) -> Array:
    scale, offset = b.read_half(), b.read_half()
    return b.scaled(scale, b.read_fields(16, 4, run=16), offset)


@layout(32, 22)
def q5_0(b: Blocks) -> Array:
    return b.scaled(b.read_half(), _read_five_bit_codes(b) - 16)


@layout(32, 24)
def q5_1(b: Blocks) -> Array:
    scale, offset = b.read_half(), b.read_half()
    return b.scaled(scale, _read_five_bit_codes(b), offset)


def _read_five_bit_codes(b: Blocks) -> Array:
    return b.read_fields(4, 1) << 4 | b.read_fields(16, 4, run=16)


@layout(32, 34)
def q8_0(b: Blocks) -> Array:
    return b.scaled(b.read_half(), b.read_signed(32))


@layout(32, 36)
def q8_1(b: Blocks) -> Array:
    scale = b.read_half()
    b.read(2)  # The block's sum, which only products use.
    return b.scaled(scale, b.read_signed(32))


@layout(256, 84)
def q2_k(b: Blocks) -> Array:
    steps, codes = b.read(16), b.read_fields(64, 2, run=32)
    scale, depth = b.read_half(), b.read_half()
    return b.scaled(b.scaled(scale, steps & 15), codes, b.scaled(-depth, steps >> 4))


@layout(256, 110)
def q3_k(b: Blocks) -> Array:
    codes = b.read_fields(32, 1, run=32) << 2 | b.read_fields(64, 2, run=32)
    steps = b.read_fields(8, 4, run=8) | b.read_fields(4, 2, run=4) << 4
    return b.scaled(b.scaled(b.read_half(), steps - 32), codes - 4)


@layout(256, 144)
def q4_k(b: Blocks) -> Array:
    scales, offsets = _read_six_bit_header(b)
    return b.scaled(scales, b.read_fields(128, 4, run=32), offsets)


@layout(256, 176)
def q5_k(b: Blocks) -> Array:
    scales, offsets = _read_six_bit_header(b)
    codes = b.read_fields(32, 1, run=32) << 4 | b.read_fields(128, 4, run=32)
    return b.scaled(scales, codes, offsets)


def _read_six_bit_header(b: Blocks) -> tuple[Array, Array]:
    """Eight scales and eight offsets. The last four of each borrow two bits from the first four."""

    def steps(first: Array, nibbles: Array) -> Array:
        return b.ctx.xp.concat([first & 63, first >> 6 << 4 | nibbles], axis=1)

    scale, depth = b.read_half(), b.read_half()
    scales, offsets, shared = b.read(4), b.read(4), b.read(4)
    scales, offsets = steps(scales, shared & 15), steps(offsets, shared >> 4)
    return b.scaled(scale, scales), b.scaled(-depth, offsets)


@layout(256, 210)
def q6_k(b: Blocks) -> Array:
    codes = b.read_fields(128, 4, run=64) | b.read_fields(64, 2, run=32) << 4
    steps = b.read_signed(16)
    return b.scaled(b.scaled(b.read_half(), steps), codes - 32)


@layout(256, 292)
def q8_k(b: Blocks) -> Array:
    scale = b.ctx.primitives.bitcast(b.read_words(1, size=4), to=DataType.FLOAT)
    return b.scaled(scale, b.read_signed(256))


def _ternary_digits() -> HostArray:
    """Each byte's first five digits as a fraction in base 3, less one."""
    return np.asarray(np.arange(256)[:, None] * 3 ** np.arange(1, 6) // 256 % 3 - 1)


@layout(256, 54)
def tq1_0(b: Blocks) -> Array:
    xp = b.ctx.xp

    def read_digits(size: int, count: int) -> Array:
        digits = b.runs(b.decode(_ternary_digits, b.read(size)), size)
        return xp.concat([digits[..., place] for place in range(count)], axis=1)

    values = xp.concat([read_digits(32, 5), read_digits(16, 5), read_digits(4, 4)], axis=1)
    return b.scaled(b.read_half(), values)


@layout(256, 66)
def tq2_0(b: Blocks) -> Array:
    codes = b.read_fields(64, 2, run=32)
    return b.scaled(b.read_half(), codes - 1)


# The formats whose codes select from a table


def _nonlinear() -> HostArray:
    return np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


def _doubled_float4() -> HostArray:
    """ggml keeps these as integers, without -0, and halves the scales."""
    return (2 * values_by_code(DataType.FLOAT4E2M1)).astype(np.int8)


def _halved_powers() -> HostArray:
    """Unlike float8e8m0, these have no NaN."""
    return np.ldexp(1.0, np.arange(256) - 128)


def _halved_float8() -> HostArray:
    """The sign is ignored, and the positive NaN reads as 0."""
    finite = values_by_code(DataType.FLOAT8E4M3FN)[:127]
    return np.asarray(np.concatenate([finite, [0], finite, [480]]) / 2)


def _signs() -> HostArray:
    """Eight signs for each byte."""
    return 1 - 2 * (np.arange(256)[:, None] >> np.arange(8) & 1)


def _even_signs() -> HostArray:
    """Eight signs for each seven bits. The last makes their product positive."""
    seven = _signs()[:128, :7]
    return np.column_stack([seven, seven.prod(axis=1)])


@layout(32, 17)
def mxfp4(b: Blocks) -> Array:
    scale = b.decode(_halved_powers, b.read(1))
    return b.scaled(scale, b.decode(_doubled_float4, b.read_fields(16, 4, run=16)))


@layout(64, 36)
def nvfp4(b: Blocks) -> Array:
    scales = b.decode(_halved_float8, b.read(4))
    return b.scaled(scales, b.decode(_doubled_float4, b.read_fields(32, 4, run=8)))


@layout(32, 18)
def iq4_nl(b: Blocks) -> Array:
    return b.scaled(b.read_half(), b.decode(_nonlinear, b.read_fields(16, 4, run=16)))


@layout(256, 136)
def iq4_xs(b: Blocks) -> Array:
    scale, steps = b.read_half(), b.read_fields(2, 2) << 4 | b.read_fields(4, 4)
    values = b.decode(_nonlinear, b.read_fields(128, 4, run=16))
    return b.scaled(b.scaled(scale, steps - 32), values)


@layout(256, 66)
def iq2_xxs(b: Blocks) -> Array:
    scale, words = b.read_half(), b.read_words(16, size=4)
    sizes = b.decode("iq2_xxs", b.split(words[:, ::2], 8, width=32))
    steps, signs = _steps_and_signs(b, words[:, 1::2])
    return _on_grid(b, scale / 8, steps, sizes * signs)


@layout(256, 74)
def iq2_xs(b: Blocks) -> Array:
    scale, words = b.read_half(), b.read_words(32)
    values = b.decode("iq2_xs", words & 511) * b.decode(_even_signs, words >> 9)
    return _on_grid(b, scale / 8, b.read_fields(8, 4), values)


@layout(256, 82)
def iq2_s(b: Blocks) -> Array:
    scale, low, signs = b.read_half(), b.read(32), b.decode(_signs, b.read(32))
    sizes = b.decode("iq2_s", low | b.read_fields(8, 2) << 8)
    return _on_grid(b, scale / 8, b.read_fields(8, 4), sizes * signs)


@layout(256, 98)
def iq3_xxs(b: Blocks) -> Array:
    scale, sizes = b.read_half(), b.decode("iq3_xxs", b.read(64))
    steps, signs = _steps_and_signs(b, b.read_words(8, size=4))
    return _on_grid(b, scale / 4, steps, sizes * signs)


@layout(256, 110)
def iq3_s(b: Blocks) -> Array:
    scale, codes = b.read_half(), b.read(64) | b.read_fields(8, 1) << 8
    values = b.decode("iq3_s", codes) * b.decode(_signs, b.read(32))
    return _on_grid(b, scale, b.read_fields(4, 4), values)


@layout(256, 50)
def iq1_s(b: Blocks) -> Array:
    scale, low, words = b.read_half(), b.read(32), b.read_words(8)
    codes = low | b.split(words, 3, width=12) << 8
    return _on_grid(b, scale, words >> 12 & 7, _shifted_ternary(b, codes, words >> 15))


@layout(256, 56)
def iq1_m(b: Blocks) -> Array:
    low, nibbles, words = b.read(32), b.read_fields(16, 4), b.read_words(4)
    scale = from_codes(b.ctx, b.join(words >> 12, 4, 4), DataType.FLOAT16)
    values = _shifted_ternary(b, low | (nibbles & 7) << 8, nibbles >> 3)
    return _on_grid(b, scale, b.split(words, 3, width=12), values)


def _on_grid(b: Blocks, scale: Array, steps: Array, values: Array) -> Array:
    """Each run of values is scaled by an odd multiple of the block's scale."""
    return b.scaled(b.scaled(scale, 2 * steps + 1), values)


def _steps_and_signs(b: Blocks, words: Array) -> tuple[Array, Array]:
    return words >> 28 & 15, b.decode(_even_signs, b.split(words, 7, width=28))


def _shifted_ternary(b: Blocks, codes: Array, is_down: Array) -> Array:
    """Values of -1, 0 and 1, with each run moved up or down by an eighth."""
    xp = b.ctx.xp
    shifts = xp.astype(1 - 2 * is_down, xp.float32) / 8
    return b.scaled(xp.ones_like(shifts), b.decode("iq1", codes), shifts)
