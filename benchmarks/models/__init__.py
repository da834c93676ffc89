"""Real models, fetched or exported on demand into `$ONNX_AA_CACHE` (`~/.cache/onnx_aa`).

Filling the cache takes benchmarks/requirements.txt; using a filled one takes only NumPy. To make a
model afresh, delete its folder. Some keep their weights in a second file, so load them by path.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.models import inputs, sources, tools
from benchmarks.models.cache import cached
from benchmarks.models.sources import distilgpt2_module, resnet50_module

__all__ = [
    "KOKORO",
    "MODELS",
    "OTHERS",
    "VARIANTS",
    "Model",
    "distilgpt2_module",
    "relative_error",
    "resnet50_module",
]


@dataclass(frozen=True)
class Model:
    """A model, inputs for it, and the relative L2 error allowed against onnxruntime."""

    name: str
    build: Callable[[Path], None]
    feeds: Callable[[], inputs.Feeds]
    bound: float = 1e-4

    def path(self) -> Path:
        """Return the ONNX file, fetching or exporting it if the cache lacks it."""
        return cached(self.name, self.build)


def relative_error(actual: ArrayLike, expected: ArrayLike) -> float:
    """Return |actual - expected| / |expected| in the L2 norm, or infinity if that is undefined.

    Equal arrays give zero, even if all zeros. NaN is never returned, as `max` would drop it.
    """
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    if actual.shape != expected.shape:
        raise ValueError(f"Cannot compare shape {actual.shape} with the expected {expected.shape}.")
    if np.array_equal(actual, expected):
        return 0.0
    with np.errstate(all="ignore"):
        error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return math.inf if math.isnan(error) else error


def _by_name(*models: Model) -> dict[str, Model]:
    return {model.name: model for model in models}


def _from_minilm(convert: Callable[[Path, Path], None]) -> Callable[[Path], None]:
    return lambda file: convert(MODELS["minilm"].path(), file)


def _digit_rows() -> inputs.Feeds:
    return {"X": np.load(MODELS["forest"].path().with_name("rows.npy"))}


_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}
_MINILM = "Xenova/all-MiniLM-L6-v2"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

MODELS: dict[str, Model] = _by_name(
    Model("minilm", partial(sources.download, _MINILM, "onnx/model.onnx"), inputs.minilm_text),
    Model(
        "minilm_int8",
        partial(sources.download, _MINILM, "onnx/model_quantized.onnx"),
        inputs.minilm_text,
        # Dynamic quantisation turns one-ulp differences into whole steps: onnxruntime's own
        # optimised and plain runs differ by up to 0.13.
        bound=0.15,
    ),
    Model("resnet50", sources.resnet50, inputs.picture),
    Model("distilgpt2", sources.distilgpt2, inputs.gpt2_text),
    Model("whisper_encoder", sources.whisper_encoder, inputs.spectrogram),
    Model(
        "piper", partial(sources.download, "rhasspy/piper-voices", _VOICE), inputs.phonemes, 1e-2
    ),
    Model("silero", sources.silero, inputs.speech_chunk),
    Model("forest", sources.forest, _digit_rows),
)

# Models above in the forms in which they are deployed.
VARIANTS: dict[str, Model] = _by_name(
    Model("minilm_optimized", _from_minilm(sources.fuse_transformer), inputs.minilm_text),
    Model("minilm_int4", _from_minilm(partial(tools.quantize_n_bits, bits=4)), inputs.minilm_text),
    Model("distilgpt2_kv", sources.distilgpt2_kv, inputs.gpt2_prompt),
)

# Its phases are atan2 of bins near zero, so two runtimes agree only on the length of its audio.
KOKORO = Model(
    "kokoro",
    partial(sources.download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    inputs.kokoro_phonemes,
    math.inf,
)

# Further architectures, which show whether results carry over.
OTHERS: dict[str, Model] = _by_name(
    Model("dinov2", sources.dinov2, inputs.picture),
    Model("t5_encoder", sources.t5_encoder, inputs.t5_text),
    Model("wav2vec2", sources.wav2vec2, inputs.waveform),
    Model("distilbert", sources.distilbert, inputs.bert_text),
    Model("mobilenet_v1", partial(sources.mobile_network, "mobilenet_v1"), inputs.picture),
    Model("mobilenet_v2", partial(sources.mobile_network, "mobilenet_v2"), inputs.picture),
    Model(
        "efficientnet_b0", partial(sources.mobile_network, "efficientnet", **_B0), inputs.picture
    ),
    Model("llama", sources.llama, inputs.short_prompt),
)
