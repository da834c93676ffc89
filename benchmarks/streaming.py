"""Streams rows through `aa.map_batches` on two workers, then ten times as many.

Each size gets a new cluster. The peak is the largest resident memory that the system saw in a
worker's process. Run it with `python -m benchmarks.streaming`, on Linux or macOS.
"""

from __future__ import annotations

import argparse
import resource
import sys
import time
from importlib.resources import files

import dask.array as da
import numpy as np
from dask.distributed import Client, LocalCluster

import onnx_aa as aa

MODEL = str(files("onnx_aa") / "data" / "digits.onnx")
IMAGE = (1, 8, 8)


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def stream(rows: int, chunk: int, backend: str, device: str | None) -> tuple[float, list[float]]:
    """The seconds that it takes, and each worker's peak."""
    cluster = LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, Client(cluster) as client:
        random = da.random.default_rng(0)
        images = random.random((rows, *IMAGE), dtype=np.float32, chunks=(chunk, *IMAGE))
        results = aa.map_batches(MODEL, {"images": images}, backend=backend, device=device)
        start = time.perf_counter()
        total = results["probabilities"].sum(dtype=np.float64).compute()
        seconds = time.perf_counter() - start
        if abs(total - rows) > chunk / 2:  # Each row sums to 1.
            raise SystemExit(f"{rows} rows went in, and {total:.0f} came out")
        return seconds, sorted(client.run(peak_megabytes).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="of the smaller run")
    parser.add_argument("--chunk", type=int, default=4_000, help="rows in a chunk")
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    print("| rows | input, MB | seconds | peak of each worker, MB |\n|---:|---:|---:|---:|")
    for rows in (arguments.rows, 10 * arguments.rows):
        seconds, peaks = stream(rows, arguments.chunk, arguments.backend, arguments.device)
        size, listed = rows * np.prod(IMAGE) * 4 / 1e6, ", ".join(f"{p:.0f}" for p in peaks)
        print(f"| {rows:,} | {size:.0f} | {seconds:.1f} | {listed} |")


if __name__ == "__main__":
    main()
