"""GreedySearch, BeamSearch and WhisperBeamSearch, against onnxruntime."""

import numpy as np
import pytest
from scipy.special import softmax

import onnx_aa as aa
from tests.kernels.floats import normal
from tests.kernels.search.models import PAD, VOCABULARY, decoder, encoder, gpt, search
from tests.oracles import run_onnxruntime
from tests.support import assert_matches

PROMPTS = np.array([[PAD, 5, 7], [2, 9, 4]])
SCORED = ("sequences", "sequences_scores")
BEAMS = {"input_ids": PROMPTS, "max_length": 10, "num_beams": 3, "num_return_sequences": 2}
GPT = {**BEAMS, "decoder": gpt(), "early_stopping": 1}
T5 = {**GPT, "decoder": decoder(), "encoder": encoder(), "model_type": 1}
T5 |= {"decoder_start_token_id": 1}
WHISPER = {**T5, "input_ids": normal(2, 8, 5), "model_type": 2}
WHISPER |= {"decoder": decoder(has_mask=False), "encoder": encoder(is_audio=True)}
CONSTRAINTS = {
    "none": {},
    "length": {"min_length": 7, "repetition_penalty": 1.7},
    "ngrams": {"no_repeat_ngram_size": 2, "min_length": 9},
    "masks": {
        "vocab_mask": np.arange(VOCABULARY) % 4 != 1,
        "prefix_vocab_mask": normal(2, VOCABULARY) > -0.3,
        "attention_mask": np.array([[1, 1, 1], [0, 1, 1]]),
    },
}


def assert_agrees(backend, op_type, outputs=SCORED, **arguments):
    model, feeds = search(op_type, outputs, **arguments)
    assert_matches(backend.run_model(model, feeds), run_onnxruntime(model, feeds), atol=1e-5)


@pytest.mark.parametrize("constraints", CONSTRAINTS)
@pytest.mark.full_on_jax
def test_greedy_search(backend, constraints):
    given = {"input_ids": PROMPTS, "max_length": 10, "decoder": gpt(), **CONSTRAINTS[constraints]}
    model, feeds = search("GreedySearch", **given)
    (expected,) = run_onnxruntime(model, feeds)
    # Once all items have ended, onnxruntime leaves the rest of its memory as it was.
    expected[:, 3:][:, np.logical_or.accumulate((expected[:, 3:] == PAD).all(axis=0))] = PAD
    assert_matches(backend.run_model(model, feeds), [expected])


@pytest.mark.parametrize("constraints", CONSTRAINTS)
@pytest.mark.parametrize("model", [GPT, T5], ids=["gpt", "t5"])
@pytest.mark.full_on_jax
def test_beam_search(backend, model, constraints):
    assert_agrees(backend, "BeamSearch", **model, **CONSTRAINTS[constraints])


@pytest.mark.parametrize("penalty", [0.0, 0.6, 2.0])
@pytest.mark.parametrize("eos", [1, 3, 8])
@pytest.mark.full_off_numpy
def test_each_item_stops_when_its_own_beams_cannot_improve(library, penalty, eos):
    """onnxruntime gets each item alone: in a batch, it looks at another item's candidates."""
    prompts = np.random.default_rng(eos).integers(1, VOCABULARY, (5, 2))
    options = GPT | {"early_stopping": 0, "length_penalty": penalty, "eos_token_id": eos}
    options |= {"max_length": 16, "num_beams": 2, "input_ids": prompts}
    actual = library.run_model(*search("BeamSearch", SCORED, **options))
    for item in range(5):
        alone = search("BeamSearch", SCORED, **options | {"input_ids": prompts[[item]]})
        assert_matches([y[[item]] for y in actual], run_onnxruntime(*alone), atol=1e-5)


@pytest.mark.x32
def test_the_scores_of_each_step(library):
    options = GPT | {"max_length": 6, "min_length": 6, "init_decoder": gpt()}
    assert_agrees(library, "BeamSearch", (*SCORED, "scores"), **options)


@pytest.mark.full_on_jax
def test_an_encoder_that_leaves_the_first_step_to_the_decoder(backend):
    assert_agrees(backend, "BeamSearch", **T5 | {"encoder": encoder(takes_a_step=False)})


@pytest.mark.parametrize(
    ("model", "buffered"),
    [(GPT, gpt(is_buffer=True)), (T5, decoder(is_buffer=True))],
    ids=["gpt", "t5"],
)
@pytest.mark.full_on_jax
def test_a_cache_of_fixed_size_changes_nothing(backend, model, buffered):
    # onnxruntime searches with one on GPUs only.
    actual = backend.run_model(*search("BeamSearch", SCORED, **model | {"decoder": buffered}))
    assert_matches(actual, run_onnxruntime(*search("BeamSearch", SCORED, **model)), atol=1e-5)


@pytest.mark.parametrize("prompt", [[[1], [1]], [[1, 2, 7], [1, 4, 8]]])
@pytest.mark.parametrize("has_timestamps", [0, 1])
@pytest.mark.full_on_jax
def test_whisper(backend, prompt, has_timestamps):
    tokens = {"translate": 2, "transcribe": 4, "start_of_lm": 5, "no_timestamps": 6}
    options = {f"{name}_token_id": token for name, token in tokens.items()}
    options |= {"beginning_timestamp_token_id": 7, "logits_processor": has_timestamps}
    options |= {"decoder_input_ids": prompt, "temperature": 0.7}
    assert_agrees(backend, "WhisperBeamSearch", **WHISPER, **options)


def test_the_probability_of_no_speech_is_that_of_the_first_token():
    # onnxruntime gives it on GPUs only.
    options = WHISPER | {"no_speech_token_id": 5}
    scores = run_onnxruntime(*search("WhisperBeamSearch", (*SCORED, "scores"), **options))[2]
    model, feeds = search("WhisperBeamSearch", ("sequences", "", "", "", "silence"), **options)
    assert_matches(aa.Session(model).run(None, feeds)[1], softmax(scores[0, :, 0], axis=1)[:, 5])


@pytest.mark.only("torch", "jax")
@pytest.mark.full
def test_a_compiled_search_finds_the_same(library):
    model, feeds = search("BeamSearch", SCORED, **T5 | {"max_length": 4})
    actual = library.run_model(model, feeds, compile=True)
    assert_matches(actual, run_onnxruntime(model, feeds), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("options", [GPT, WHISPER], ids=["gpt", "whisper"])
def test_a_search_in_another_float_type(dtype, options):
    model, feeds = search("BeamSearch", SCORED, **options)
    sequences, scores = run_onnxruntime(model, feeds)
    actual = aa.Session(model, float_dtype=dtype).run(None, feeds)
    assert_matches(actual, [sequences, scores.astype(dtype)], atol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 3}, "max_length is 3"),
        ({"max_length": 2**31 - 1}, "up to 16384"),
        ({"num_return_sequences": 4}, "num_beams is 3, and num_return_sequences is 4"),
        ({"repetition_penalty": 0.0}, "Give a positive penalty"),
        ({"vocab_mask": [1, 0]}, r"Give it the shape \[12\]"),
        ({"logits_processor": 1}, "beginning_timestamp_token_id is -1"),
        ({"encoder": encoder()}, "no decoder_start_token_id"),
        ({"decoder": gpt().replace("position_ids", "where")}, '"where" does not declare'),
    ],
)
def test_refusals(options, message):
    model, feeds = search("BeamSearch", **GPT | options)
    with pytest.raises(aa.Error, match=message):
        aa.Session(model).run(None, feeds)
