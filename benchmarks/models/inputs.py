"""Seeded inputs with the statistics of text, pictures and speech, made with NumPy alone."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Feeds = dict[str, NDArray[Any]]

SAMPLE_RATE = 16_000
GPT2_LAYERS, GPT2_HEADS, GPT2_HEAD_SIZE = 6, 12, 64
GPT2_CACHE = [f"{layer}.{part}" for layer in range(GPT2_LAYERS) for part in ("key", "value")]


def _tokens(length: int, first: int, stop: int) -> NDArray[np.int64]:
    # Vocabularies are roughly sorted by frequency, so log-uniform ranks follow Zipf's law.
    ranks = (stop - first) ** np.random.default_rng(0).random((1, length))
    return first + ranks.astype(np.int64)


def _speech(length: int) -> NDArray[np.float64]:
    """A vowel with a wavering pitch, four syllables a second, over faint noise."""
    time = np.arange(length) / SAMPLE_RATE
    pitch = 130 + 25 * np.sin(2 * np.pi * 0.7 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE
    voice = np.zeros(length)
    for harmonic in range(1, 25):
        gain = sum(1 / (1 + ((harmonic * pitch - peak) / 90) ** 2) for peak in (700, 1200, 2600))
        voice += gain / harmonic * np.sin(harmonic * phase)
    noise = np.random.default_rng(0).normal(0, 0.002, length)
    voice *= 0.3 * np.cos(2 * np.pi * 2 * time) ** 2
    return voice + noise


def bert_text() -> Feeds:
    ids = _tokens(128, 1995, 29_612)  # The English words of BERT's uncased vocabulary.
    ids[0, [0, -1]] = 101, 102  # [CLS], [SEP]
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def minilm_text() -> Feeds:
    feeds = bert_text()
    return feeds | {"token_type_ids": np.zeros_like(feeds["input_ids"])}


def t5_text() -> Feeds:
    ids = _tokens(128, 2, 32_000)
    ids[0, -1] = 1  # </s>
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def gpt2_text(length: int = 64) -> Feeds:
    return {"input_ids": _tokens(length, 255, 50_256)}  # Earlier ids are single bytes.


def short_prompt() -> Feeds:
    return {"input_ids": _tokens(16, 255, 49_152)}


def gpt2_prompt(past: int = 0) -> Feeds:
    """Eight tokens, and a key-value cache of `past` positions."""
    shape = (1, GPT2_HEADS, past, GPT2_HEAD_SIZE)
    cache = {f"past_key_values.{name}": np.zeros(shape, np.float32) for name in GPT2_CACHE}
    return gpt2_text(8) | cache


def picture() -> Feeds:
    """A normalised image whose amplitude spectrum falls as 1/f, as a photograph's does."""
    size = 224
    rng = np.random.default_rng(0)
    # The three colours share most of their brightness.
    noise = rng.normal(size=(1, 1, size, size)) + 0.4 * rng.normal(size=(1, 3, size, size))
    frequency = np.hypot(np.fft.fftfreq(size)[:, None], np.fft.rfftfreq(size))
    pixels = np.fft.irfft2(np.fft.rfft2(noise) / np.maximum(frequency, 1 / size))
    return {"pixel_values": (pixels / pixels.std()).clip(-2, 2).astype(np.float32)}


def spectrogram() -> Feeds:
    """Thirty seconds of speech as 80 log-mel bands, on Whisper's scale."""
    bands, frames, window, hop = 80, 3000, 400, 160
    pieces = np.lib.stride_tricks.sliding_window_view(_speech(frames * hop + window), window)
    power = np.abs(np.fft.rfft(pieces[::hop][:frames] * np.hanning(window))) ** 2
    mel = np.log1p(np.fft.rfftfreq(window, 1 / SAMPLE_RATE) / 700)
    centres, spacing = np.linspace(0, mel[-1], bands + 2, retstep=True)
    triangles = np.maximum(0, 1 - np.abs(mel - centres[1:-1, None]) / spacing)
    level = np.log10(np.maximum(triangles @ power.T / 40, 1e-10))
    features = (np.maximum(level, level.max() - 8) + 4) / 4
    return {"input_features": features[None].astype(np.float32)}


def waveform() -> Feeds:
    """Two seconds of speech with unit variance."""
    samples = _speech(2 * SAMPLE_RATE)
    return {"input_values": (samples / samples.std())[None].astype(np.float32)}


def speech_chunk() -> Feeds:
    return {
        "input": _speech(576)[None].astype(np.float32),
        # Not the initial zeros, which would hide a recurrent layer that ignores its state.
        "state": np.random.default_rng(0).normal(0, 0.2, (2, 1, 128)).astype(np.float32),
        "sr": np.array(SAMPLE_RATE, np.int64),
    }


def phonemes() -> Feeds:
    """The words "Hello world, good day." as Piper's 50 ids, spoken without noise."""
    hello_world = [20, 59, 24, 120, 27, 100, 3, 35, 120, 62, 122, 24, 17, 8]
    good_day = [3, 66, 100, 17, 3, 17, 120, 18, 74, 10]
    start, pad, end = 1, 0, 2
    ids = [start, *(each for sound in hello_world + good_day for each in (sound, pad)), end]
    return {
        "input": np.array([ids], np.int64),
        "input_lengths": np.array([len(ids)], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


def kokoro_phonemes() -> Feeds:
    """Sixteen ids between and including two pads, in a style of zeros."""
    ids = [0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]
    return {
        "input_ids": np.array([ids], np.int64),
        "style": np.zeros((1, 256), np.float32),
        "speed": np.ones(1, np.float32),
    }
