"""The formats whose codes select from a table. Each reads its fields in order.

grids.npz holds the six large tables that ONNX's specification of the operator defines. They come
from ggml (copyright 2023-2026 the ggml authors, MIT licence).
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._conversion import from_codes, values_by_code
from onnx_aa.kernels.quantized.gguf._blocks import Blocks, layout


def _load(name: str) -> HostArray:
    with files(__package__).joinpath("grids.npz").open("rb") as file:
        return np.asarray(np.load(file)[name])


@cache
def _grid(name: str) -> Callable[[], HostArray]:
    return partial(_load, name)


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
    sizes = b.decode(_grid("iq2_xxs"), b.split(words[:, ::2], 8, width=32))
    steps, signs = _steps_and_signs(b, words[:, 1::2])
    return _on_grid(b, scale / 8, steps, sizes * signs)


@layout(256, 74)
def iq2_xs(b: Blocks) -> Array:
    scale, words = b.read_half(), b.read_words(32)
    values = b.decode(_grid("iq2_xs"), words & 511) * b.decode(_even_signs, words >> 9)
    return _on_grid(b, scale / 8, b.read_fields(8, 4), values)


@layout(256, 82)
def iq2_s(b: Blocks) -> Array:
    scale, low, signs = b.read_half(), b.read(32), b.decode(_signs, b.read(32))
    sizes = b.decode(_grid("iq2_s"), low | b.read_fields(8, 2) << 8)
    return _on_grid(b, scale / 8, b.read_fields(8, 4), sizes * signs)


@layout(256, 98)
def iq3_xxs(b: Blocks) -> Array:
    scale, sizes = b.read_half(), b.decode(_grid("iq3_xxs"), b.read(64))
    steps, signs = _steps_and_signs(b, b.read_words(8, size=4))
    return _on_grid(b, scale / 4, steps, sizes * signs)


@layout(256, 110)
def iq3_s(b: Blocks) -> Array:
    scale, codes = b.read_half(), b.read(64) | b.read_fields(8, 1) << 8
    values = b.decode(_grid("iq3_s"), codes) * b.decode(_signs, b.read(32))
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
    return b.scaled(xp.ones_like(shifts), b.decode(_grid("iq1"), codes), shifts)
