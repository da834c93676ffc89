"""Time a token of SmolLM2, and measure its memory, each engine in a new process (Linux only).

The time is the median over the tokens that follow a prompt, each with the cache of the last. The
memory is the rise of the resident peak from when the libraries are imported.
"""

import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx

from benchmarks import engines
from benchmarks.engines import BASELINE
from benchmarks.models.inputs import Feeds
from benchmarks.models.language import decode, empty_cache
from benchmarks.models.tool_files import TOOL_FILES
from benchmarks.startup import megabytes
from benchmarks.tables import print_header, print_row

PRECISIONS = ("fp32", "int4")
TOKENS = 48


def measure(name: str, path: Path, prompt: int, device: str | None) -> tuple[float, float]:
    """Seconds for a token, and the rise in memory."""
    outputs = [value.name for value in onnx.load(path, load_external_data=False).graph.output]
    cache, tokens = (
        empty_cache(path),
        np.random.default_rng(0).integers(200, 20_000, (1, prompt + TOKENS)),
    )
    engines.import_libraries(name)
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before, seconds = megabytes("VmRSS"), []
    engine = engines.start(name, path, device)

    def run(feeds: Feeds) -> list[Any]:
        start = time.perf_counter()
        results = engine.run(feeds)
        seconds.append(time.perf_counter() - start)
        # `decode` would keep the logits of every step.
        return [None if key == "logits" else y for key, y in zip(outputs, results, strict=True)]

    decode(run, outputs, cache, np.split(tokens, range(prompt, prompt + TOKENS), axis=1))
    return median(seconds[1:]), megabytes("VmHWM") - before


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.language", description=__doc__)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--prompt", type=int, default=8, help="how many tokens come first")
    engines.add_engine_options(parser, ["numpy", "torch"])
    arguments = parser.parse_args()

    over = f"over {BASELINE}"
    print_header(["SmolLM2", "engine", "a token (ms)", over, "memory (MB)", over])
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for precision in arguments.precisions:
            path, found = TOOL_FILES[f"smollm2_{precision}"].path(), {}
            for name in [BASELINE, *arguments.on]:
                job = pool.submit(measure, name, path, arguments.prompt, arguments.device)
                seconds, rise = found[name] = job.result()
                times = [f"{seconds * 1e3:.1f}", f"{seconds / found[BASELINE][0]:.2f}"]
                print_row(
                    [precision, name, *times, f"{rise:.0f}", f"{rise / found[BASELINE][1]:.2f}"]
                )


if __name__ == "__main__":
    main()
