"""Count what a warm run asks of a GPU, on the tests' simulated CUDA device. Nothing is timed.

A launch is an operation that writes a tensor, and a fused kernel of torch's is one.
"""

from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.models import MODELS
from benchmarks.models.inputs import Feeds
from benchmarks.models.language import empty_cache
from benchmarks.models.tool_files import TOOL_FILES
from benchmarks.tables import print_header, print_row
from tests.backends.devices.simulated import count_launches

CACHED_TOKENS = 32


def whole_run(name: str) -> tuple[Path, Feeds]:
    return MODELS[name].path(), MODELS[name].feeds()


def one_token(name: str) -> tuple[Path, Feeds]:
    path = TOOL_FILES[name].path()
    feeds = {
        key: np.zeros((*x.shape[:2], CACHED_TOKENS, x.shape[3]), x.dtype)
        for key, x in empty_cache(path).items()
    }
    mask = np.ones((1, CACHED_TOKENS + 1), np.int64)
    return path, feeds | {"input_ids": np.array([[500]]), "attention_mask": mask}


TARGETS: dict[str, tuple[Callable[[], tuple[Path, Feeds]], int | None]] = {
    name: (partial(load, name), target)
    for name, load, target in [
        ("minilm", whole_run, 110),
        ("distilgpt2", whole_run, 120),
        ("resnet50", whole_run, 190),
        ("minilm_int8", whole_run, 600),
        ("smollm2_fp32", one_token, 1000),
        ("smollm2_int4", one_token, 1300),
        ("piper", whole_run, None),
    ]
}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.launches", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--operations", action="store_true", help="list the launches by name")
    arguments = parser.parse_args()

    print_header(["model", "launches", "target", "written (MB)", "uploads", "reads"])
    for name in arguments.models:
        load, target = TARGETS[name]
        device, _ = count_launches(*load())
        counts = [device.launches.total(), target or "", f"{device.written / 1e6:.0f}"]
        print_row([name, *counts, device.uploads, device.reads])
        if arguments.operations:
            print(dict(device.launches.most_common()))


if __name__ == "__main__":
    main()
