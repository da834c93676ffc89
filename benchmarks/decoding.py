"""Time greedy decoding with distilgpt2 and its key-value cache, beside onnxruntime."""

from argparse import ArgumentParser
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from benchmarks import engines
from benchmarks.engines import BASELINE, Engine
from benchmarks.models import VARIANTS
from benchmarks.tables import print_header, print_row
from onnx_aa.research.profile import interleave

MODEL = VARIANTS["distilgpt2_kv"]
TOKENS = 64


def decode(engine: Engine, prompt: Mapping[str, Any]) -> list[int]:
    """The cache goes from one run to the next as the engine's own arrays."""
    feeds = {name: engine.upload(array) for name, array in prompt.items()}
    tokens = []
    for _ in range(TOKENS):
        logits, *cache = engine.run(feeds)
        tokens.append(int(logits[0, -1].argmax()))
        feeds = dict(zip(feeds, [engine.upload(np.array([tokens[-1:]])), *cache], strict=True))
    return tokens


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    engines.add_engine_options(parser, ["numpy", "torch", "torch-compiled"])
    arguments = parser.parse_args()

    runs = {
        name: partial(decode, engines.start(name, MODEL.path(), arguments.device), MODEL.feeds())
        for name in [BASELINE, *arguments.on]
    }
    tokens = {name: run() for name, run in runs.items()}
    seconds = interleave(runs, arguments.rounds)
    print_header(["engine", f"{TOKENS} tokens (s)", f"over {BASELINE}", "same tokens"])
    for name, time in seconds.items():
        is_same = "yes" if tokens[name] == tokens[BASELINE] else "no"
        print_row([name, f"{time:.2f}", f"{time / seconds[BASELINE]:.2f}", is_same])


if __name__ == "__main__":
    main()
