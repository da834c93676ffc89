"""Real models in the forms that onnxruntime's tools give them, made on demand into the cache.

A result is right if it is at most 1.5 times as far from the float model's as onnxruntime's is.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models import MODELS, Model, inputs, tools
from benchmarks.models.language import empty_cache

_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _made(source: str, form: str, convert: Callable[[Path, Path], None]) -> Model:
    original = MODELS[source]

    def build(file: Path) -> None:
        convert(original.path(), file)

    return Model(f"{source}_{form}", build, original.feeds, math.inf)


def _static(form: str) -> Callable[[Path, Path], None]:
    return lambda *files: tools.quantize_static(*files, samples=[inputs.picture()], form=form)


def _smollm2(precision: str) -> Model:
    def prompt() -> inputs.Feeds:
        ids = np.random.default_rng(0).integers(200, 20_000, (1, 8))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids)} | empty_cache(model.path())

    build = partial(tools.build_language_model, _SMOLLM2, precision=precision)
    model = Model(f"smollm2_{precision}", build, prompt, math.inf)
    return model


TOOL_FILES: dict[str, Model] = {
    model.name: model
    for model in (
        _made("minilm", "extended", tools.save_optimized),
        _made("minilm", "float16", tools.convert_to_float16),
        _made("minilm", "fused_int8", tools.fuse_and_quantize),
        _made("minilm", "bnb4", tools.quantize_bnb4),
        _made("resnet50", "extended", tools.save_optimized),
        _made("resnet50", "float16", tools.convert_to_float16),
        _made("resnet50", "qdq", _static("QDQ")),
        _made("resnet50", "qoperator", _static("QOperator")),
        _smollm2("fp32"),
        _smollm2("int4"),
    )
}
