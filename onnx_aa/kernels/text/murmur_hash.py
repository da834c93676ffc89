"""The 32-bit MurmurHash3, in int32 arithmetic, which every library has and which wraps alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, Type
from onnx_aa.kernels._kernel import contrib
from onnx_aa.primitives.bits import SIGNED

_KEYS = (
    *(DataType.INT32, DataType.UINT32, DataType.INT64, DataType.UINT64),
    *(DataType.FLOAT, DataType.DOUBLE, DataType.STRING),
)


def _hash_type(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Type:
    return DataType.UINT32 if attributes.get("positive", 1) else DataType.INT32


@contrib(
    "MurmurHash3",
    "X: T1 -> Y: T2",
    {"T1": _KEYS, "T2": (DataType.INT32, DataType.UINT32)},
    output_types=_hash_type,
    exact_types=True,
)
def murmur_hash3(ctx: Context, x: Array, seed: int = 0, positive: bool = True) -> Array:
    """The 32-bit MurmurHash3 of each element's bytes, or of a string's UTF-8."""
    xp, type_ = ctx.xp, ctx.input_types[0]
    keys = xp.reshape(x, (-1,))
    state = xp.full(keys.shape, _signed(seed), dtype=xp.int32, device=ctx.device)
    if type_ == DataType.STRING:
        return xp.reshape(_hash_strings(state, keys), x.shape)
    if type_.is_floating_point():
        ctx.require(type_, "hashing the bits of a float")
        keys = ctx.primitives.bitcast(keys, to=SIGNED[type_.bitwidth])
    words = [keys]
    if type_.bitwidth == 64:  # In two shifts, as an int32 may carry the keys.
        keys = xp.astype(keys, ctx.index_dtype)
        words = [keys, keys >> 31 >> 1]
    for word in words:
        state = _absorb(state, xp.astype(word, xp.int32))
    return xp.reshape(_finish(state ^ 4 * len(words)), x.shape)


def _hash_strings(state: Array, texts: Array) -> Array:
    encoded = [text.encode() for text in texts]
    lengths = np.array([len(text) for text in encoded], dtype=np.int32)
    # Each is padded to whole words, the last of which holds what is left over, if anything.
    words = np.frombuffer(b"".join(text + bytes(4 - len(text) % 4) for text in encoded), "<i4")
    counts = lengths // 4
    starts = np.cumsum(counts + 1) - (counts + 1)
    for index in range(counts.max(initial=0)):
        unfinished = counts > index
        state[unfinished] = _absorb(state[unfinished], words[starts[unfinished] + index])
    return _finish(state ^ _scramble(words[starts + counts]) ^ lengths)


def _absorb(state: Array, word: Array) -> Array:
    return _rotate(state ^ _scramble(word), 13) * 5 + _signed(0xE6546B64)


def _scramble(word: Array) -> Array:
    return _rotate(word * _signed(0xCC9E2D51), 15) * 0x1B873593


def _finish(state: Array) -> Array:
    state = (state ^ _shift_right(state, 16)) * _signed(0x85EBCA6B)
    state = (state ^ _shift_right(state, 13)) * _signed(0xC2B2AE35)
    return state ^ _shift_right(state, 16)


def _rotate(x: Array, bits: int) -> Array:
    return (x << bits) | _shift_right(x, 32 - bits)


def _shift_right(x: Array, bits: int) -> Array:
    """With zeros coming in, as for an unsigned integer."""
    return (x >> bits) & (2 ** (32 - bits) - 1)


def _signed(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
