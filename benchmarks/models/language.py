"""Feeds and decoding steps for the language models that the genai builder writes."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from benchmarks.models.inputs import Feeds


def empty_cache(path: Path, sliding_rows: int = 0) -> Feeds:
    """The state before a prompt. A sliding cache has a fixed number of rows; the others grow."""
    config = json.loads(path.with_name("genai_config.json").read_text(encoding="utf-8"))
    sizes = {
        "batch_size": 1,
        "past_sequence_length": 0,
        "past_sliding_length": sliding_rows,
        "kv_cache_dim": config["model"]["decoder"]["head_size"],
    }
    cache = {}
    for value in onnx.load(path, load_external_data=False).graph.input:
        if value.name.startswith("past"):
            type_ = value.type.tensor_type
            shape = [d.dim_value or sizes[d.dim_param] for d in type_.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(type_.elem_type)
            cache[value.name] = np.zeros(shape, dtype)
    return cache


def decode(
    run: Callable[[Feeds], Sequence[Any]],
    output_names: Sequence[str],
    cache: Feeds,
    steps: Iterable[NDArray[np.int64]],
) -> list[Any]:
    """The logits of each step, whose tokens are [1, length]. Its cache goes to the next."""
    logits, total = [], 0
    for tokens in steps:
        total += tokens.shape[1]
        feeds = {"input_ids": tokens, "attention_mask": np.ones((1, total), np.int64), **cache}
        results = dict(zip(output_names, run(feeds), strict=True))
        cache = {name: results[re.sub(r"^past\w*", "present", name)] for name in cache}
        logits.append(results["logits"])
    return logits
