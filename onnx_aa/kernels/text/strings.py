"""Operators on strings, which are NumPy arrays of `str` whichever library runs the model."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels._shape_checks import check_shape

_ON_HOST = "it works on strings"
_TURKIC_LOWER, _TURKIC_UPPER = {"I": "\N{LATIN SMALL LETTER DOTLESS I}"}, {"i": "İ"}


@kernel("StringConcat", since=20, host_only=_ON_HOST)
def string_concat(ctx: Context, x: Array, y: Array) -> HostArray:
    try:
        shape = np.broadcast_shapes(x.shape, y.shape)
    except ValueError as error:
        raise InvalidArgumentError(
            f"the shapes {list(x.shape)} and {list(y.shape)} do not broadcast. Counting from the "
            "last axis, sizes must be equal or 1."
        ) from error
    ctx.reserve(shape, x.dtype)
    return np.asarray(x + y, dtype=object)


@kernel("StringSplit", since=20, host_only=_ON_HOST, data_dependent=True)
def string_split(
    ctx: Context, x: Array, delimiter: str = "", maxsplit: int = -1
) -> tuple[HostArray, HostArray]:
    texts = x.flat if delimiter else map(str.strip, x.flat)
    # As in onnxruntime, an empty string has no substrings, whatever the delimiter.
    splits = [text.split(delimiter or None, maxsplit) if text else [] for text in texts]
    counts = np.array([len(parts) for parts in splits], dtype=np.int64).reshape(x.shape)
    shape = (*x.shape, int(counts.max(initial=0)))
    ctx.reserve(shape, x.dtype)
    padded = np.full(shape, "", dtype=object)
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
    check_choice("case_change_action", case_change_action, ("LOWER", "UPPER", "NONE"))
    check_shape("X", x, ["words"], [1, "words"])
    # Only Turkish and Azerbaijani pair letters differently, so no locale need be installed.
    is_turkic = locale.lower().replace("-", "_").split(".")[0].split("_")[0] in ("tr", "az")

    def key(word: str) -> str:
        return word if is_case_sensitive else _change_case(word, "LOWER", is_turkic)

    dropped = ctx.once("stopwords", lambda: frozenset(map(key, stopwords)))
    kept = [word for word in x.flat if not dropped or key(word) not in dropped]
    words = [_change_case(word, case_change_action, is_turkic) for word in kept]
    return np.array(words or [""], dtype=object).reshape(*x.shape[:-1], -1)


@kernel("RegexFullMatch", since=20, host_only=_ON_HOST)
def regex_full_match(ctx: Context, x: Array, pattern: str) -> HostArray:
    expression = ctx.once("pattern", lambda: compile_pattern(pattern))
    matches = [expression.fullmatch(text.encode()) is not None for text in x.flat]
    return np.array(matches, dtype=bool).reshape(x.shape)


def compile_pattern(pattern: str, *, longest_match: bool = False) -> Any:
    """An RE2 expression without groups, which matches UTF-8 in linear time.

    With `longest_match`, the order of alternatives does not decide among matches that start first.
    """
    import re2  # Few models need it, so the others do not wait for it.

    options = re2.Options()
    options.log_errors, options.never_capture, options.longest_match = False, True, longest_match
    try:
        return re2.compile(pattern.encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise InvalidArgumentError(
            f"cannot use the pattern {pattern!r:.200}: {reason:.200}. Write it in RE2's syntax, "
            "which has no lookaround and no backreferences."
        ) from error


def _change_case(word: str, action: str, is_turkic: bool) -> str:
    """One letter for one letter, as in onnxruntime: "ß" stays, and no sigma becomes final."""
    if action == "NONE":
        return word
    if is_turkic:
        word = word.translate(str.maketrans(_TURKIC_LOWER if action == "LOWER" else _TURKIC_UPPER))
    if word.isascii():
        return word.lower() if action == "LOWER" else word.upper()
    return "".join(letter.lower()[0] if action == "LOWER" else _upper(letter) for letter in word)


@cache
def _upper(letter: str) -> str:
    return next(form for form in (letter.upper(), letter.title(), letter) if len(form) == 1)
