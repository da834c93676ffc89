"""The options of a search, and how they change the scores of the next token."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypedDict

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array
from onnx_aa.kernels._checks import check_choice, check_shape
from onnx_aa.kernels._kernel import Body

_BANNED = -3.4028234663852886e38
"""The lowest float32, as in onnxruntime."""
_LATEST_START = 50
"""Whisper's first timestamp is at most a second, in steps of 20 ms."""


class _Required(TypedDict):
    input_ids: Array
    max_length: int
    decoder: Body
    eos_token_id: int
    pad_token_id: int


class Options(_Required, total=False):
    encoder: Body
    init_decoder: Body
    model_type: int  # The subgraphs' inputs tell it too.
    vocab_size: int
    decoder_start_token_id: int
    attention_mask: Array
    min_length: int
    repetition_penalty: float
    no_repeat_ngram_size: int
    vocab_mask: Array
    prefix_vocab_mask: Array


class BeamOptions(Options, total=False):
    decoder_input_ids: Array
    temperature: float
    logits_processor: int
    beginning_timestamp_token_id: int
    no_timestamps_token_id: int
    start_of_lm_token_id: int
    transcribe_token_id: int
    translate_token_id: int
    no_speech_token_id: int
    extra_decoding_ids: Array
    cross_qk_layer_head: Array
    decoder_output_cross_qk: bool


def constrained(
    ctx: Context, scores: Array, rows: list[list[int]], prompt: Array, options: BeamOptions
) -> Array:
    """The scores [rows, vocabulary] after penalties and bans."""
    xp, length, vocabulary, (batch, start) = ctx.xp, len(rows[0]), scores.shape[1], prompt.shape
    penalty, temperature = options.get("repetition_penalty", 1), options.get("temperature", 1)
    if not penalty > 0 or vocabulary < 2:
        raise InvalidArgumentError(
            f"repetition_penalty is {penalty}, and the vocabulary has {vocabulary} tokens. Give a "
            "positive penalty, and at least two tokens."
        )
    if penalty != 1:
        penalized = xp.where(scores < 0, scores * penalty, scores / penalty)
        scores = xp.where(_marked(ctx, rows, vocabulary), penalized, scores)

    banned = [[options["eos_token_id"]] * (length < options.get("min_length", 0)) for _ in rows]
    if (size := options.get("no_repeat_ngram_size", 0)) > 0:
        for own, row in zip(banned, rows, strict=True):
            ngrams = (row[i : i + size] for i in range(length - size + 1))
            own += [ngram[-1] for ngram in ngrams if ngram[:-1] == row[length - size + 1 :]]
    if any(banned):
        scores = xp.where(_marked(ctx, banned, vocabulary), _BANNED, scores)
    if (allowed := options.get("vocab_mask")) is not None:
        check_shape("vocab_mask", allowed, (vocabulary,))
        scores = xp.where(allowed == 0, _BANNED, scores)
    if (allowed := options.get("prefix_vocab_mask")) is not None and length == start:
        check_shape("prefix_vocab_mask", allowed, (batch, vocabulary))
        scores = xp.where(xp.repeat(allowed, len(rows) // batch, axis=0) == 0, _BANNED, scores)

    scores = scores / temperature if temperature > 0 else scores
    check_choice("logits_processor", processor := options.get("logits_processor", 0), (0, 1))
    if processor:
        own_scores = zip(xp.unstack(scores), rows, strict=True)
        scores = xp.stack([_with_timestamps(ctx, x, row, options) for x, row in own_scores])
    return scores


def _marked(ctx: Context, tokens: Sequence[Iterable[int]], vocabulary: int) -> Array:
    """For each row and each token of the vocabulary, whether the row lists it."""
    xp = ctx.xp
    places = [
        i * vocabulary + t for i, row in enumerate(tokens) for t in row if 0 <= t < vocabulary
    ]
    indices = ctx.asarray(places, ctx.index_dtype)
    marks = xp.zeros(len(tokens) * vocabulary, dtype=indices.dtype, device=ctx.device)
    marks = ctx.primitives.scatter(marks, indices, xp.ones_like(indices))
    return xp.reshape(marks, (len(tokens), vocabulary)) > 0


def _with_timestamps(ctx: Context, scores: Array, row: list[int], options: BeamOptions) -> Array:
    """One row's scores under Whisper's rules: timestamps come in pairs, and never go back."""
    xp, first = ctx.xp, options.get("beginning_timestamp_token_id", -1)
    if not 0 < first < scores.shape[0]:
        raise InvalidArgumentError(
            f"logits_processor is 1, but beginning_timestamp_token_id is {first}. Give that token."
        )
    token = xp.arange(scores.shape[0], device=ctx.device)
    stamps = [place for place, known in enumerate(row) if known >= first]
    has_begun = bool(stamps) and stamps[0] < len(row) - 1
    special = [options.get("no_timestamps_token_id", -1), options.get("start_of_lm_token_id", -1)]
    if has_begun:
        special += [options.get("transcribe_token_id", -1), options.get("translate_token_id", -1)]
        special += [options.get("decoder_start_token_id", -1)]
    banned = _marked(ctx, [special], scores.shape[0])[0, :]
    if not has_begun:
        banned = banned | (token > first + _LATEST_START)
    if stamps:
        is_open = (
            has_begun and row[-1] >= first > row[-2]
        )  # It ends a segment, and awaits its pair.
        banned = banned | ((token >= first) & (token < row[stamps[-1]] + (not is_open)))
        if row[-1] >= first:
            banned = banned | (token < options["eos_token_id"] if is_open else token >= first)
    scores = xp.where(banned, _BANNED, scores)

    # Where the timestamps together are likelier than any other token, one of them follows.
    highest = xp.max(scores[first:])
    together = highest + xp.log(xp.sum(xp.exp(scores[first:] - highest)))
    return xp.where((token < first) & (together > xp.max(scores[:first])), _BANNED, scores)
