"""Knows a model's constants from other arrays, and keeps their prepacked forms while they live."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.quantization import split_fields, zero_points_of

_forms: dict[int, dict[Hashable, tuple[object, Any]]] = {}
"""By the `id` of each constant: what has been made of it, for each use."""


def note_constant(array: Array) -> Array:
    if id(array) not in _forms:
        _forms[id(array)] = {}
        weakref.finalize(array, _forms.pop, id(array), None)
    return array


def is_constant(array: Array) -> bool:
    return id(array) in _forms


def prepacked(constant: Array, use: Hashable, pack: Callable[[], Any], given: object = None) -> Any:
    """Keep what `pack` gives, for as long as what else it depends on, `given`, stays equal."""
    forms = _forms[id(constant)]
    if (kept := forms.get(use)) is None or kept[0] != given:
        kept = forms[use] = (given, pack())
    return kept[1]


_SIZE, _NARROWEST = 2**20, 128
"""A tile has about so many elements, but at least so many outputs."""
_FEW_ROWS = 8
"""Up to here it is faster to scale each block's products than its weights."""


@dataclass(frozen=True)
class Tiles:
    """A weight of `block_linear`, which becomes floats a tile at a time.

    The codes keep their size. They lie with the outputs last, so that every pass over a tile has
    long rows, and each field is signed, so that moving it to the top of its byte centres it.
    """

    bits: int
    codes: list[Array]
    """Each is int8 [blocks, bytes, outputs]. Field `i` of the bytes holds part `i` of a block."""
    scales: list[Array]
    """Each is [blocks, 1, outputs], for fields at the top of their bytes."""
    shifts: Array | None
    """[blocks, outputs]: what zero points that are off the middle add to a block's weights."""

    @classmethod
    def of(
        cls, ctx: Context, codes: Array, scales: Array, zero_points: Array | None, bits: int
    ) -> Tiles:
        """From the arguments of `block_linear`."""
        xp, (width, blocks, length), middle = ctx.xp, codes.shape, 2 ** (bits - 1)
        count = -(-width // max(_SIZE * bits // (8 * blocks * length), _NARROWEST))
        step = -(-width // count // 16) * 16
        tiles, factors = [], []
        for start in range(0, width, step):
            fields = split_fields(ctx, codes[start : start + step], bits) ^ middle
            parts = fields.reshape(len(fields), blocks, 8 // bits, length)
            packed = sum(parts[:, :, i] << (8 - bits * (i + 1)) for i in range(8 // bits))
            tiles.append(_outputs_last(ctx, packed).view(xp.int8))
            factors.append(
                _outputs_last(ctx, scales[start : start + step, :, None] / 2 ** (8 - bits))
            )
        shifts = None
        if zero_points is not None:
            off = middle - zero_points_of(ctx, zero_points, scales, bits)
            shifts = _outputs_last(ctx, off * scales) if off.any() else None
        return cls(bits, tiles, factors, shifts)

    def linear(self, ctx: Context, x: Array, bias: Array | None) -> Array:
        xp, (blocks, length, widest), parts = ctx.xp, self.codes[0].shape, 8 // self.bits
        rows, depth = x.reshape(-1, x.shape[-1]), blocks * parts * length
        if depth > x.shape[-1]:
            rows = ctx.primitives.pad(rows, [(0, 0), (0, depth - x.shape[-1])])
        by_block = rows.reshape(len(rows), blocks, -1).swapaxes(0, 1)
        buffer = xp.empty(depth * widest, dtype=x.dtype, device=ctx.device)
        top, products = -(2 ** (8 - self.bits)), []
        for codes, scales in zip(self.codes, self.scales, strict=True):
            weight = buffer[: depth * codes.shape[2]].reshape(blocks, parts * length, -1)
            for i in range(parts):
                fields = codes * 2 ** (self.bits * i) if i else codes
                weight[:, i * length : (i + 1) * length] = fields & top if i < parts - 1 else fields
            if len(rows) <= _FEW_ROWS:
                partial = by_block @ weight
                partial *= scales
                products.append(partial.sum(0))
            else:
                weight *= scales
                products.append(rows @ weight.reshape(depth, -1))
        y = products[0] if len(products) == 1 else xp.concat(products, axis=1)
        if self.shifts is not None:
            y += by_block.sum(2).T @ self.shifts
        if bias is not None:
            y += bias
        return y.reshape(*x.shape[:-1], -1)


def _outputs_last(ctx: Context, x: Array) -> Array:
    turned = ctx.xp.empty((*x.shape[1:], len(x)), dtype=x.dtype, device=ctx.device)
    turned[...] = ctx.xp.moveaxis(x, 0, -1)
    return turned
