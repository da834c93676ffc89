"""TfIdfVectorizer."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, DType, HostArray
from onnx_aa.kernels._checks import check_choice, check_shape
from onnx_aa.kernels._kernel import kernel
from onnx_aa.kernels.ml.encoders import Finder, finder


@dataclass(frozen=True)
class _Level:
    """The beginnings of one length among the pool's n-grams. A last entry stands for all others."""

    find: Finder
    """From a shorter beginning and the next word, to the number of this one."""
    columns: Array
    """Where each beginning is counted: in a spare last column, unless it is a whole n-gram."""
    weights: Array


@dataclass(frozen=True)
class _Pool:
    find_word: Finder
    base: int
    """One more than the number of distinct words."""
    levels: list[_Level]
    width: int


@kernel("TfIdfVectorizer", since=9)
def tf_idf_vectorizer(
    ctx: Context,
    x: Array,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...] = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> Array:
    """For each row and each n-gram of the pool: how often it occurs (TF), its weight if it occurs
    (IDF), or the product of the two (TFIDF).

    The words of an n-gram lie at equal distances, with up to `max_skip_count` words between them.
    """
    check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    check_shape("X", x, ["rows", "words"], ["words"])
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise InvalidArgumentError(
            f"it asks for n-grams of {min_gram_length} to {max_gram_length} words, skipping up to "
            f"{max_skip_count}. Give rising lengths from 1, and a skip count from 0."
        )

    xp, scales = ctx.xp, () if mode == "TF" else weights
    pool = ctx.primitives.read_pool(
        x.dtype, pool_int64s, pool_strings, ngram_counts, ngram_indexes, scales, max_gram_length
    )
    words = pool.find_word(x if x.ndim == 2 else x[None, :])
    count, stride = words.shape[0], pool.width + 1
    totals = xp.zeros(count * stride, dtype=ctx.dtype(DataType.FLOAT), device=ctx.device)
    starts = xp.arange(count, dtype=ctx.index_dtype, device=ctx.device)[:, None] * stride

    places, amounts = [], []
    for level, found in _occurrences(pool, words, min_gram_length, max_skip_count):
        places.append(xp.reshape(ctx.primitives.take(level.columns, found, axis=0) + starts, (-1,)))
        amounts.append(xp.reshape(ctx.primitives.take(level.weights, found, axis=0), (-1,)))
    if places:
        reduction = "none" if mode == "IDF" else "add"
        totals = ctx.primitives.scatter(
            totals, xp.concat(places), xp.concat(amounts), reduction=reduction
        )
    y = xp.reshape(totals, (count, stride))[:, : pool.width]
    return y if x.ndim == 2 else y[0, :]


def _occurrences(
    pool: _Pool, words: Array, shortest: int, most_skipped: int
) -> list[tuple[_Level, Array]]:
    """For each length and spacing, which beginning of an n-gram starts at each word."""
    size, results = words.shape[1], []
    for step in range(1, min(most_skipped + 1, size) + 1):
        found = None
        for length, level in enumerate(pool.levels, 1):
            reach = (length - 1) * step
            if reach >= size:
                break
            keys = words if found is None else found[:, :-step] * pool.base + words[:, reach:]
            found = level.find(keys)
            if length >= shortest and (length > 1 or step == 1):  # One word has no spacing.
                results.append((level, found))
    return results


def _pool_words(ctx: Context, numbers: tuple[int, ...], texts: tuple[str, ...]) -> HostArray:
    is_text = ctx.input_types[0] == DataType.STRING
    if (bool(texts), bool(numbers)) != (is_text, not is_text):
        raise InvalidArgumentError(
            f'"X" is of type {ctx.input_types[0].name.lower()}. Give its n-grams in '
            f'"{"pool_strings" if is_text else "pool_int64s"}", and no other pool.'
        )
    return np.array(texts, dtype=object) if is_text else np.array(numbers, dtype=np.int64)


def _split_pool(words: HostArray, starts: tuple[int, ...]) -> list[HostArray]:
    """The n-grams of each length, one to a row."""
    spans = list(enumerate(pairwise([*starts, len(words)]), 1))
    if not starts or starts[0] < 0 or any(b < a or (b - a) % n for n, (a, b) in spans):
        raise InvalidArgumentError(
            f'"ngram_counts" is {list(starts)}, which does not cut the {len(words)} words of the '
            "pool into whole n-grams. Give the position at which those of each length start."
        )
    return [words[start:end].reshape(-1, length) for length, (start, end) in spans]


@primitive
def read_pool(
    ctx: Context,
    dtype: DType,
    numbers: tuple[int, ...],
    texts: tuple[str, ...],
    starts: tuple[int, ...],
    indexes: tuple[int, ...],
    weights: tuple[float, ...],
    longest: int,
) -> _Pool:
    """The n-grams to be counted, as a trie with one level for each length."""
    grams = _split_pool(_pool_words(ctx, numbers, texts), starts)
    lengths = np.repeat(np.arange(1, len(grams) + 1), [len(rows) for rows in grams])
    if not indexes or min(indexes) < 0 or {len(indexes), len(weights or indexes)} != {len(lengths)}:
        raise InvalidArgumentError(
            f'the pool has {len(lengths)} n-grams, with {len(indexes)} "ngram_indexes" and '
            f'{len(weights)} "weights". Give each an index from 0, and each or none a weight.'
        )
    vocabulary, words = np.unique(np.concatenate(grams, axis=None), return_inverse=True)
    base, width = len(vocabulary) + 1, max(indexes) + 1
    columns, scales = np.array(indexes), np.array(weights or np.ones(len(indexes)))
    firsts, beginnings = np.cumsum(lengths) - lengths, np.zeros_like(lengths)

    levels = []
    for length in range(1, min(longest, lengths[-1]) + 1):
        is_longer, is_whole = lengths >= length, lengths == length
        keys = beginnings[is_longer] * base + words[firsts[is_longer] + length - 1]
        # Where indices have 32 bits, this refuses a pool whose keys would wrap.
        ctx.to_device(np.array((beginnings[is_longer].max() + 1) * base))
        distinct, beginnings[is_longer] = np.unique(keys, return_inverse=True)
        whole = beginnings[is_whole]
        if np.unique(whole).size < whole.size:
            raise InvalidArgumentError(f"the pool has the same {length}-gram twice. List it once.")
        level_columns = np.full(distinct.size + 1, width)
        level_weights = np.zeros(distinct.size + 1)
        level_columns[whole], level_weights[whole] = columns[is_whole], scales[is_whole]
        find = finder(ctx, distinct, ctx.index_dtype)
        levels.append(_Level(find, ctx.asarray(level_columns), ctx.asarray(level_weights)))
    return _Pool(finder(ctx, vocabulary, dtype), base, levels, width)
