"""Measure time to first result and peak memory, each engine in a new process (Linux only).

Both count from when the libraries are imported. The memory is the most that was resident, mapped
weights included, over loading and three runs.
"""

import re
import time
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks import engines
from benchmarks.engines import BASELINE
from benchmarks.models import MODELS
from benchmarks.tables import print_header, print_row

DEFAULT_MODELS = ["minilm", "resnet50", "distilgpt2", "whisper_encoder", "piper"]


def megabytes(field: str) -> float:
    (size,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(size) / 1024


def measure(name: str, model: str, device: str | None) -> tuple[float, float, float]:
    """Seconds to the first result, the rise in memory, and the whole process's peak."""
    path, feeds = MODELS[model].path(), MODELS[model].feeds()
    engines.import_libraries(name)
    Path("/proc/self/clear_refs").write_text("5")  # Forget the peak so far.
    before, start = megabytes("VmRSS"), time.perf_counter()
    engine = engines.start(name, path, device)
    feeds = {key: engine.upload(array) for key, array in feeds.items()}
    engine.run(feeds)
    seconds = time.perf_counter() - start
    engine.run(feeds)
    engine.run(feeds)
    return seconds, megabytes("VmHWM") - before, megabytes("VmHWM")


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=DEFAULT_MODELS)
    engines.add_engine_options(parser, ["numpy", "torch"])
    arguments = parser.parse_args()

    columns = ["first result (s)", "memory (MB)", f"over {BASELINE}", "with imports (MB)"]
    print_header(["model", "engine", *columns])
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for model in arguments.models:
            rises = {}
            for name in [BASELINE, *arguments.on]:
                job = pool.submit(measure, name, model, arguments.device)
                seconds, rises[name], peak = job.result()
                memory = [f"{rises[name]:.0f}", f"{rises[name] / rises[BASELINE]:.2f}"]
                print_row([model, name, f"{seconds:.2f}", *memory, f"{peak:.0f}"])


if __name__ == "__main__":
    main()
