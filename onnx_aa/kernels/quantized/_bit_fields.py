"""Reads the small fields that quantised weights are packed in."""

from __future__ import annotations

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array


def split_fields(ctx: Context, words: Array, bits: int, *, run: int = 1, width: int = 8) -> Array:
    """Cut the low `width` bits of each word along the last axis into fields, lowest first.

    With `run`, that many words give their first fields, then their second fields, and so on.
    """
    if bits == width:
        return words
    xp, (*rest, size) = ctx.xp, words.shape
    runs = xp.reshape(words, (*rest, size // run, run))
    fields = [(runs >> shift) & (2**bits - 1) for shift in range(0, width, bits)]
    return xp.reshape(xp.stack(fields, axis=-2), (*rest, size * len(fields)))
