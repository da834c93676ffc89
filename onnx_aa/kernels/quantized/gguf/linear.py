"""The formats whose codes stand for evenly spaced values. Each reads its fields in order."""

from __future__ import annotations

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels.quantized.gguf._blocks import Blocks, layout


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
    return b.scaled(scale, steps(scales, shared & 15)), b.scaled(
        -depth, steps(offsets, shared >> 4)
    )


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
