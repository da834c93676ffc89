"""GreedySearch, BeamSearch and WhisperBeamSearch, which are one loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError, InvalidModelError
from onnx_aa.core.value_types import FLOATS, Array, Type
from onnx_aa.kernels._kernel import contrib
from onnx_aa.kernels.attention._heads import refuse_options
from onnx_aa.kernels.search._decoding import decode, prompt_of
from onnx_aa.kernels.search._options import BeamOptions, Options, constrained

_LONGEST, _MOST_BEAMS = 16384, 128
"""onnxruntime's limits."""
_MASKS = "vocab_mask?: int32, prefix_vocab_mask?: int32, attention_mask?: int32"
_BEAM_INPUTS = (
    "input_ids: F, max_length: int32, min_length?: int32, num_beams: int32, "
    f"num_return_sequences: int32, length_penalty?: T, repetition_penalty?: T, {_MASKS}, "
    "decoder_input_ids?: int32, logits_processor?: int32"
)
_BEAM_OUTPUTS = "sequences: int32, sequences_scores?: T, scores?: T"


def _search_types(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Type:
    for name in ("encoder", "init_decoder", "decoder"):
        body = attributes.get(name)
        if body is not None and not body.infer(list(body.declared_inputs.values())):
            raise InvalidModelError(f"{name} is no graph with outputs. Give one.")
    return DataType.FLOAT


_TYPES = {"F": (*FLOATS, DataType.INT32), "T": FLOATS}
_FACTS = {"output_types": _search_types, "halves": True, "data_dependent": True}


@contrib(
    "GreedySearch",
    "input_ids: int32, max_length: int32, min_length?: int32, repetition_penalty?: T, "
    f"{_MASKS} -> sequences: int32",
    _TYPES,
    **_FACTS,
)
def greedy_search(ctx: Context, **options: Unpack[Options]) -> Array:
    """Append the token with the highest logit, until that is `eos_token_id`.

    It is BeamSearch with one beam, except that `repetition_penalty` applies to the logits.
    """
    return _search(ctx, _Beams(), True, **options)[0][:, 0, :]


@contrib("BeamSearch", f"{_BEAM_INPUTS} -> {_BEAM_OUTPUTS}", _TYPES, **_FACTS)
@contrib(
    "WhisperBeamSearch",
    f"{_BEAM_INPUTS}, cross_qk_layer_head?: int32, extra_decoding_ids?: int32, temperature?: T "
    f"-> {_BEAM_OUTPUTS}, cross_qk?: float, non_speech_probs?: T",
    _TYPES,
    **_FACTS,
)
def beam_search(
    ctx: Context,
    num_beams: int,
    num_return_sequences: int,
    length_penalty: float = 1.0,
    early_stopping: bool = False,
    **options: Unpack[BeamOptions],
) -> tuple[Array | None, ...]:
    """Extend each item's `num_beams` likeliest sequences token by token, and return the best.

    A candidate is a beam and a next token, with the sum of their log-probabilities. One among the
    best `num_beams` whose token is `eos_token_id` is finished, without that token, and its score is
    sum / length ** length_penalty. An item is done when `num_beams` are finished and, unless
    `early_stopping`, its best candidate scores no better than they. At `max_length` all are
    finished. The sequences start with the prompt, and are padded with `pad_token_id`.

    `decoder` gives logits and its next cache. `init_decoder` may take its first step. With an
    `encoder`, which reads `input_ids`, the prompt is `decoder_input_ids` or the start token.

    Masks, `min_length`, `no_repeat_ngram_size` and, with a `logits_processor` of 1, Whisper's rules
    for timestamps ban tokens. `repetition_penalty` multiplies the log-probability of a token that
    has occurred, and `temperature` divides all. `scores` has the candidates' sums at each step, and
    `non_speech_probs` the probability that the first token is `no_speech_token_id`.
    """
    refuse_options(  # onnxruntime has these only for CUDA.
        cross_qk=ctx.wants(3), extra_decoding_ids=options.get("extra_decoding_ids") is not None
    )
    if not 1 <= num_return_sequences <= num_beams <= _MOST_BEAMS:
        raise InvalidArgumentError(
            f"num_beams is {num_beams}, and num_return_sequences is {num_return_sequences}. Give "
            f"at most {_MOST_BEAMS} beams, and return from one to all of them."
        )
    beams = _Beams(num_beams, num_return_sequences, length_penalty, early_stopping)
    typed = zip(_search(ctx, beams, False, **options), ctx.output_types, strict=False)
    return tuple(y if y is None else ctx.xp.astype(y, ctx.dtype(type_)) for y, type_ in typed)


@dataclass(frozen=True)
class _Beams:
    width: int = 1
    returned: int = 1
    length_penalty: float = 1.0
    stops_early: bool = True

    def score(self, total: float, tokens: list[int]) -> float:
        return float(total / len(tokens) ** self.length_penalty)


@dataclass
class _Item:
    """The search for one item of the batch."""

    beams: _Beams
    finished: list[tuple[float, list[int]]] = field(default_factory=list)
    """The best sequences with their scores, in order."""
    is_done: bool = False

    def finish(self, total: float, tokens: list[int]) -> None:
        found = [*self.finished, (self.beams.score(total, tokens), tokens)]
        self.finished = sorted(found, key=lambda pair: -pair[0])[: self.beams.width]

    def choose(
        self, candidates: list[tuple[float, int, int]], rows: list[list[int]], eos: int
    ) -> list[tuple[float, int, int]]:
        """The candidates that go on. Each is a sum, a row and a token, and the best comes first."""
        width = self.beams.width
        for total, row, token in candidates[:width]:
            if token == eos:
                self.finish(total, rows[row])
        if len(self.finished) == width:
            best = self.beams.score(candidates[0][0], rows[0])
            self.is_done = self.beams.stops_early or best <= self.finished[-1][0]
        return [candidate for candidate in candidates if candidate[2] != eos][:width]


def _search(
    ctx: Context, beams: _Beams, is_greedy: bool, **options: Unpack[BeamOptions]
) -> tuple[Array, Array, Array | None, None, Array | None]:
    """BeamSearch's outputs. Each beam of each item is a row."""
    xp, width, prompt = ctx.xp, beams.width, prompt_of(ctx, options)
    max_length, eos, pad = options["max_length"], options["eos_token_id"], options["pad_token_id"]
    batch, start = prompt.shape
    if not (batch and 0 < start < max_length <= _LONGEST):
        raise InvalidArgumentError(
            f"the prompts have the shape {[batch, start]}, and max_length is {max_length}. Give "
            f"some tokens, and a length above theirs, up to {_LONGEST}."
        )
    items = [_Item(beams) for _ in range(batch)]
    rows = [row for row in ctx.to_host(prompt).tolist() for _ in range(width)]
    totals = [0.0, *[-1e9] * (width - 1)] * batch  # The beams start alike, so only one counts.
    decoding = decode(ctx, prompt, width, options)
    logits, history, silence = next(decoding), [], None
    if ctx.wants(4):
        token = options.get("no_speech_token_id", -1)
        if not 0 <= token < logits.shape[1]:
            raise InvalidArgumentError(f"no_speech_token_id is {token}. Give one of the tokens.")
        silence = ctx.primitives.softmax(logits[::width, :], axis=-1)[:, token]

    while True:
        scores = logits if is_greedy else ctx.primitives.log_softmax(logits, axis=-1)
        scores = constrained(ctx, scores, rows, prompt, options)
        scores = scores if is_greedy else scores + ctx.asarray(totals, scores.dtype)[:, None]
        history += [xp.reshape(scores, (batch, width, -1))] if ctx.wants(2) else []

        # Each beam has one way to end, so twice as many candidates hold enough that go on.
        vocabulary, scores = scores.shape[1], xp.reshape(scores, (batch, -1))
        best = ctx.primitives.top_k(scores, 2 * width, largest=True)
        sums = ctx.to_host(ctx.primitives.take_along_axis(scores, best, axis=1)).tolist()
        chosen: list[tuple[float, int, int]] = []
        for index, (item, places) in enumerate(zip(items, ctx.to_host(best).tolist(), strict=True)):
            first = index * width
            candidates = [
                (total, first + place // vocabulary, place % vocabulary)
                for total, place in zip(sums[index], places, strict=True)
            ]
            idle = [(0.0, first, pad)] * width
            chosen += idle if item.is_done else item.choose(candidates, rows, eos)
        totals = [total for total, _, _ in chosen]
        rows = [[*rows[parent], token] for _, parent, token in chosen]
        if len(rows[0]) == max_length or all(item.is_done for item in items):
            break
        logits = decoding.send((rows, [parent for _, parent, _ in chosen]))

    for row, total in enumerate(totals):
        if not items[row // width].is_done:
            items[row // width].finish(total, rows[row])
    found = [item.finished[: beams.returned] for item in items]
    sequences = [[(row + [pad] * max_length)[:max_length] for _, row in own] for own in found]
    final = ctx.asarray([[score for score, _ in own] for own in found], logits.dtype)
    unused = [(0, max_length - start - len(history)), (0, 0), (0, 0), (0, 0)]
    steps = ctx.primitives.pad(xp.stack(history), unused, value=0.0) if history else None
    return ctx.asarray(sequences, xp.int32), final, steps, None, silence
