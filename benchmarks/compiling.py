"""Compare compiled sessions with their interpreters, each in a new process (Linux only).

A cold start has empty caches, Inductor's own too, and a warm one finds the code that the cold one
stored. Times and memory count from when the libraries are imported. A run's time is the least of
those in a second, and the memory is the rise of the resident peak.
"""

import os
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks import engines
from benchmarks.models import KOKORO, MODELS, OTHERS, VARIANTS
from benchmarks.models.tool_files import TOOL_FILES
from benchmarks.startup import megabytes
from benchmarks.tables import print_header, print_row

USUAL = MODELS | {KOKORO.name: KOKORO} | TOOL_FILES
KNOWN = USUAL | VARIANTS | OTHERS


class Figures(NamedTuple):
    first: float
    run: float
    memory: float


def measure(name: str, model: str, device: str | None, folder: str | None) -> Figures:
    path, feeds = KNOWN[model].path(), KNOWN[model].feeds()
    if folder:
        os.environ.update(XDG_CACHE_HOME=folder, TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
    engines.import_libraries(name)
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before, times = megabytes("VmRSS"), [time.perf_counter()]
    engine = engines.start(name, path, device)
    feeds = {key: engine.upload(array) for key, array in feeds.items()}
    while len(times) < 5 or times[-1] - times[1] < 1:
        engine.run(feeds)
        times.append(time.perf_counter())
    first, *later = map(float.__sub__, times[1:], times)
    return Figures(first, min(later), megabytes("VmHWM") - before)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.compiling", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=KNOWN, default=list(USUAL))
    parser.add_argument("--on", nargs="+", choices=["torch", "jax"], default=["torch", "jax"])
    parser.add_argument("--device", help='such as "cuda"')
    parser.add_argument("--warm", action="store_true", help="start from your own caches instead")
    arguments = parser.parse_args()

    columns = ["interpreted (ms)", "compiled, over that", "first result (s): cold", "warm"]
    print_header(["model", "library", *columns, "memory (MB): interpreted", "cold", "warm"])
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for model in arguments.models:
            for library in arguments.on:
                with TemporaryDirectory() as scratch:
                    place = (model, arguments.device, None if arguments.warm else scratch)
                    names = [library, *[f"{library}-compiled"] * 2]
                    plain, cold, warm = (pool.submit(measure, n, *place).result() for n in names)
                times = [f"{plain.run * 1e3:.3g}", f"{warm.run / plain.run:.2f}"]
                starts = [f"{each.first:.1f}" for each in (cold, warm)]
                memory = [f"{each.memory:.0f}" for each in (plain, cold, warm)]
                print_row([model, library, *times, *starts, *memory])


if __name__ == "__main__":
    main()
