"""Written source beside `to_torch` and the jitted `to_function`: time, and library operations.

`python -m benchmarks.source [--count] [MODEL...]`. The target is 1.3 times their time.
"""

import argparse
import importlib
import sys
import tempfile
from collections import Counter
from functools import partial
from time import perf_counter

import jax
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import onnx_aa as aa
from benchmarks.models import MODELS

NAMES = ["minilm", "resnet50", "distilgpt2", "whisper_encoder", "silero"]
ROUNDS, LEAST_SECONDS = 7, 0.1


class Counting(TorchDispatchMode):
    """Counts the operations that are no views, and the bytes that they write."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        y = function(*args, **(kwargs or {}))
        if not function.is_view:
            results = y if isinstance(y, tuple | list) else [y]
            self.counts.update(operations=1, bytes=sum(getattr(x, "nbytes", 0) for x in results))
        return y


def on_torch(path, package, inputs):
    """Ours and the package's: a call of each, and a way to count its work."""
    tensors = [torch.from_numpy(x) for x in inputs]
    for function in (aa.to_torch(path).eval(), partial(package.forward, package.load(torch))):
        call = torch.no_grad()(partial(function, *tensors))

        def count(call=call):
            with Counting() as mode:
                call()
            return dict(mode.counts)

        yield call, count


def on_jax(path, package, inputs):
    scalars = [x for x in inputs if not x.ndim]  # They choose a branch, and come last.
    arrays = [jax.numpy.asarray(x) for x in inputs if x.ndim]
    for function, params in (
        aa.to_function(path, "jax"),
        (package.forward, package.load(jax.numpy)),
    ):
        jitted = jax.jit(lambda *xs, function=function: function(*xs, *scalars))
        compiled = jitted.lower(params, *arrays).compile()
        costs = {key: int(compiled.cost_analysis()[key]) for key in ("flops", "bytes accessed")}
        yield lambda f=compiled, p=params: jax.block_until_ready(f(p, *arrays)), costs.copy


def seconds(call):
    start, count = perf_counter(), 0
    while not count or perf_counter() - start < LEAST_SECONDS:
        call()
        count += 1
    return (perf_counter() - start) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=NAMES)
    parser.add_argument("--count", action="store_true", help="count the work, and time nothing")
    arguments = parser.parse_args()
    for name in arguments.models:
        path, feeds = MODELS[name].path(), MODELS[name].feeds()
        inputs = [np.array(feeds[value.name]) for value in aa.Session(path).get_inputs()]
        for library, prepare in (("torch", on_torch), ("jax", on_jax)):
            with tempfile.TemporaryDirectory() as folder:
                aa.to_source(path, f"{folder}/{name}_{library}", library)
                sys.path.append(folder)
                package = importlib.import_module(f"{name}_{library}")
                calls, counts = zip(*prepare(path, package, inputs), strict=True)
            if arguments.count:
                print(f"{name}, {library}: ours {counts[0]()}, source {counts[1]()}")
                continue
            ours, source = np.median([list(map(seconds, calls)) for _ in range(ROUNDS)], axis=0)
            print(f"{name}, {library}: {ours * 1e3:.2f} ms, source {source / ours:.2f} times that")


if __name__ == "__main__":
    main()
