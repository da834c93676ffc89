"""onnxruntime's Tokenizer, with which scikit-learn's text vectorisers begin."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._kernel import MICROSOFT, kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.text.strings import compile_pattern

_START, _END = "\x02", "\x03"


@kernel(
    "Tokenizer",
    domain=MICROSOFT,
    signature="X: string -> Y: string",
    host_only="it works on strings",
    data_dependent=True,
)
def tokenizer(
    ctx: Context,
    x: Array,
    mark: bool,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> HostArray:
    check_shape("X", x, ["C"], ["N", "C"])
    if not separators and not tokenexp:
        raise InvalidArgumentError('it has neither "separators" nor "tokenexp". Give one of them.')
    is_by_letter = separators == ("",) if separators else tokenexp == "."
    if mincharnum < 1 or (is_by_letter and mincharnum > 1):
        raise InvalidArgumentError(
            f'"mincharnum" is {mincharnum}. Make it positive, and 1 where each letter is a token.'
        )
    if 0 in x.shape:
        return np.empty((*x.shape[:-1], 0), dtype=object)

    texts = separators or [tokenexp]
    patterns = ctx.once("patterns", lambda: [compile_pattern(t, longest_match=True) for t in texts])
    cut = _between if separators else _matches

    def tokens_of(text: str) -> list[str]:
        pieces = [text.encode()]
        for pattern in patterns:
            pieces = [part for piece in pieces for part in cut(pattern, piece, mincharnum)]
        return [piece.decode() for piece in pieces]

    rows = [list(text) if is_by_letter else tokens_of(text) for text in x.flat]
    if mark and any(rows):
        rows = [[_START, *row, _END] for row in rows]
    width = max(map(len, rows))
    ctx.reserve((*x.shape, width), x.dtype)
    y = np.full((len(rows), width), pad_value, dtype=object)
    for padded, row in zip(y, rows, strict=True):
        padded[: len(row)] = row
    return y.reshape(*x.shape, width)


def _matches(pattern: Any, text: bytes, fewest: int) -> Iterator[bytes]:
    start = 0
    while start < len(text) and (found := pattern.search(text, start)):
        if len(found[0].decode()) >= fewest:
            yield found[0]
            start = found.end()
        else:
            start = _next_letter(text, found.start())


def _between(separator: Any, text: bytes, fewest: int) -> Iterator[bytes]:
    start = 0
    while start < len(text):
        found = separator.search(text, start)
        end, after = found.span() if found else (len(text), len(text))
        if len(text[start:end].decode()) >= fewest:
            yield text[start:end]
        start = after if after > end else _next_letter(text, end)


def _next_letter(text: bytes, position: int) -> int:
    position += 1
    while position < len(text) and text[position] & 0xC0 == 0x80:  # It continues a letter.
        position += 1
    return position
