"""What the formats share: a reader that goes through the fields of all blocks at once."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._conversion import from_codes, look_up
from onnx_aa.primitives.block_weights import split_fields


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

    def decode(self, table: Callable[[], HostArray], codes: Array) -> Array:
        """Replace each code by its row of a table."""
        ctx = self.ctx
        rows = ctx.once(table, lambda: ctx.asarray(table().astype(np.float32)))
        if rows.ndim == 1:
            return look_up(ctx, rows, codes)
        values = ctx.primitives.take(rows, codes, axis=0)
        return ctx.xp.reshape(values, (codes.shape[0], codes.shape[1] * rows.shape[1]))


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
