"""Measure what ten times the nodes, Loop trips or batch costs, as a multiple of the time."""

from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx.parser

import onnx_aa as aa
from benchmarks.models import MODELS
from benchmarks.tables import print_header, print_row
from onnx_aa.research.profile import interleave

HEADER = '<ir_version: 10, opset_import: ["" : 21]>'
X = {"x0": np.ones(16, dtype=np.float32)}
LOOP = """
g (float[16] x0, int64 trips) => (float[16] y, float[?, 16] rows) {
    y, rows = Loop(trips, , x0) <body = step (int64 i, bool go, float[16] a)
            => (bool go, float[16] b, float[16] row) {
        b = Sin(a)
        row = Add(a, b)
    }>
}"""

Work = Callable[[], object]


def chain(nodes: int) -> onnx.ModelProto:
    lines = (f"x{i + 1} = {'Sin' if i % 2 else 'Tanh'}(x{i})" for i in range(nodes))
    graph = f"g (float[16] x0) => (float[16] x{nodes}) {{ {' '.join(lines)} }}"
    return onnx.parser.parse_model(HEADER + graph)


def load_nodes(backend: str, scale: int) -> Work:
    model = chain(1000 * scale)
    return lambda: aa.Session(model, backend)(X)


def run_nodes(backend: str, scale: int) -> Work:
    return partial(aa.Session(chain(1000 * scale), backend), X)


def run_trips(backend: str, scale: int) -> Work:
    session = aa.Session(onnx.parser.parse_model(HEADER + LOOP), backend)
    return partial(session, {**X, "trips": np.array(1000 * scale)})


def run_batch(backend: str, scale: int) -> Work:
    model = MODELS["minilm"]
    feeds = {name: array.repeat(scale, axis=0) for name, array in model.feeds().items()}
    return partial(aa.Session(model.path(), backend), feeds)


CASES = {
    "1,000 to 10,000 nodes: load and first run": load_nodes,
    "1,000 to 10,000 nodes: run": run_nodes,
    "1,000 to 10,000 Loop trips": run_trips,
    "minilm, batch 1 to 10": run_batch,
}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--on", nargs="+", default=["numpy", "torch", "jax"], metavar="BACKEND")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    print_header(["growth", *arguments.on])
    for title, prepare in CASES.items():
        ratios = []
        for backend in arguments.on:
            # Ten small runs last about as long as a large one, so that both meet the same share
            # of noise and of garbage collections.
            runs = {
                "small": partial(repeat, prepare(backend, 1), 10),
                "large": partial(repeat, prepare(backend, 10), 1),
            }
            seconds = interleave(runs, arguments.rounds)
            ratios.append(f"{seconds['large'] / (seconds['small'] / 10):.1f}")
        print_row([title, *ratios])


def repeat(work: Work, times: int) -> None:
    for _ in range(times):
        aa.to_numpy(work())  # JAX returns before it has computed.


if __name__ == "__main__":
    main()
