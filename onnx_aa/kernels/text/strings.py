"""Operators on strings, which are NumPy arrays of `str` whichever library runs the model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._checks import check_choice, check_shape
from onnx_aa.kernels._kernel import contrib, kernel

_ON_HOST = "it works on strings"
_TURKIC_LOWER, _TURKIC_UPPER = {"I": "\N{LATIN SMALL LETTER DOTLESS I}"}, {"i": "İ"}


@kernel("StringConcat", since=20, broadcasts=True, host_only=_ON_HOST)
def string_concat(ctx: Context, x: Array, y: Array) -> HostArray:
    """x + y, element by element."""
    try:
        np.broadcast_shapes(x.shape, y.shape)
    except ValueError as error:
        raise InvalidArgumentError(
            f"the shapes {list(x.shape)} and {list(y.shape)} do not broadcast. Counting from the "
            "last axis, sizes must be equal or 1."
        ) from error
    return np.asarray(x + y, dtype=object)


@kernel("StringSplit", since=20, host_only=_ON_HOST, data_dependent=True)
def string_split(
    ctx: Context, x: Array, delimiter: str = "", maxsplit: int = -1
) -> tuple[HostArray, HostArray]:
    """Each string's parts between delimiters, on a new last axis, and their number.

    Without a delimiter, runs of white space part them. Short rows are filled with empty strings.
    """
    texts = x.flat if delimiter else map(str.strip, x.flat)
    # As in onnxruntime, an empty string has no substrings, whatever the delimiter.
    splits = [text.split(delimiter or None, maxsplit) if text else [] for text in texts]
    counts = np.array([len(parts) for parts in splits], dtype=np.int64).reshape(x.shape)
    shape = (*x.shape, int(counts.max(initial=0)))
    padded = ctx.xp.full(shape, "", dtype=x.dtype)
    is_part = np.arange(shape[-1]) < counts[..., None]
    padded[is_part] = np.array([part for parts in splits for part in parts], dtype=object)
    return padded, counts


@kernel("StringNormalizer", since=10, host_only=_ON_HOST, data_dependent=True)
def string_normalizer(
    ctx: Context,
    x: Array,
    case_change_action: str,
    is_case_sensitive: bool,
    locale: str = "en_US",
    stopwords: tuple[str, ...] = (),
) -> HostArray:
    """The words that are no stopwords, in the new case. If none is left, one empty string."""
    check_choice("case_change_action", case_change_action, ("LOWER", "UPPER", "NONE"))
    check_shape("X", x, ["words"], [1, "words"])
    # Only Turkish and Azerbaijani pair letters differently, so no locale need be installed.
    is_turkic = locale.lower().replace("-", "_").split(".")[0].split("_")[0] in ("tr", "az")
    fold = "NONE" if is_case_sensitive else "LOWER"
    dropped = ctx.primitives.folded_words(stopwords, fold, is_turkic)
    kept = [w for w in x.flat if not dropped or _change_case(w, fold, is_turkic) not in dropped]
    words = [_change_case(word, case_change_action, is_turkic) for word in kept]
    return np.array(words or [""], dtype=object).reshape(*x.shape[:-1], -1)


@kernel("RegexFullMatch", since=20, host_only=_ON_HOST)
def regex_full_match(ctx: Context, x: Array, pattern: str) -> HostArray:
    """Whether the whole of each string matches an RE2 pattern."""
    expression = ctx.primitives.compile_patterns(pattern)[0]
    matches = [expression.fullmatch(text.encode()) is not None for text in x.flat]
    return np.array(matches, dtype=bool).reshape(x.shape)


@primitive
def compile_patterns(ctx: Context, *patterns: str, longest_match: bool = False) -> list[Any]:
    """RE2 expressions without groups, which match UTF-8 in linear time.

    With `longest_match`, the order of alternatives does not decide among matches that start first.
    """
    import re2  # Few models need it, so the others do not wait for it.

    options = re2.Options()
    options.log_errors, options.never_capture, options.longest_match = False, True, longest_match
    expressions = []
    for pattern in patterns:
        try:
            expressions.append(re2.compile(pattern.encode(), options))
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            raise InvalidArgumentError(
                f"cannot use the pattern {pattern!r:.200}: {reason:.200}. Write it in RE2's "
                "syntax, which has no lookaround and no backreferences."
            ) from error
    return expressions


@primitive
def folded_words(ctx: Context, words: tuple[str, ...], action: str, is_turkic: bool) -> set[str]:
    """The set of these words, each with its case changed."""
    return {_change_case(word, action, is_turkic) for word in words}


def _change_case(word: str, action: str, is_turkic: bool) -> str:
    """One letter for one letter, as in onnxruntime: "ß" stays, and no sigma becomes final."""
    if action == "NONE":
        return word
    if is_turkic:
        word = word.translate(str.maketrans(_TURKIC_LOWER if action == "LOWER" else _TURKIC_UPPER))
    if word.isascii():
        return word.lower() if action == "LOWER" else word.upper()
    return "".join(letter.lower()[0] if action == "LOWER" else _upper(letter) for letter in word)


def _upper(letter: str) -> str:
    return next(form for form in (letter.upper(), letter.title(), letter) if len(form) == 1)


_START, _END = "\x02", "\x03"


@contrib("Tokenizer", "X: string -> Y: string", {}, host_only=_ON_HOST, data_dependent=True)
def tokenizer(
    ctx: Context,
    x: Array,
    mark: bool,
    mincharnum: int,
    pad_value: str,
    separators: tuple[str, ...] = (),
    tokenexp: str = "",
) -> HostArray:
    """Each string's tokens, on a new last axis: the matches of `tokenexp`, or what separators part.

    Tokens of fewer than `mincharnum` letters are dropped, and short rows are filled with
    `pad_value`. With `mark`, each row begins with U+0002 and ends with U+0003.
    """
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

    patterns = ctx.primitives.compile_patterns(*separators or [tokenexp], longest_match=True)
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
    y: HostArray = ctx.xp.full((len(rows), width), pad_value, dtype=x.dtype)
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
