"""Time the other libraries that run ONNX models in torch or JAX, over onnxruntime's time.

Two of them import torchvision, so `nox -s rivals` runs this in an environment of its own.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import onnx

import onnx_aa as aa
from benchmarks import engines
from benchmarks.engines import BASELINE
from benchmarks.models import MODELS, Model, relative_error
from benchmarks.models.inputs import Feeds
from benchmarks.speed import KNOWN
from benchmarks.tables import print_header, print_row
from onnx_aa.research.profile import interleave

Run = Callable[[], Any]


def in_order(model: onnx.ModelProto, feeds: Feeds) -> list[Any]:
    return [feeds[value.name] for value in model.graph.input if value.name in feeds]


def as_module(convert: Callable[[Any], Any], path: Path, feeds: Feeds) -> Run:
    import torch

    model = onnx.load(path)
    tensors, module = list(map(torch.from_numpy, in_order(model, feeds))), convert(model).eval()
    return torch.no_grad()(lambda: module(*tensors))


def with_onnx2torch(path: Path, feeds: Feeds) -> Run:
    import onnx2torch

    return as_module(onnx2torch.convert, path, feeds)


def with_onnx2pytorch(path: Path, feeds: Feeds) -> Run:
    import onnx2pytorch

    return as_module(partial(onnx2pytorch.ConvertModel, experimental=True), path, feeds)


def with_jaxonnxruntime(path: Path, feeds: Feeds) -> Run:
    """Under `jit`, with the weights as arguments."""
    import jax
    from jaxonnxruntime import call_onnx, config_class

    config_class.config.update("jaxort_only_allow_initializers_as_static_args", False)
    model = onnx.load(path)
    arrays = list(map(jax.numpy.asarray, in_order(model, feeds)))
    function, weights = call_onnx.call_onnx_model(model, arrays)
    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(weights, arrays))


def with_engine(name: str, path: Path, feeds: Feeds) -> Run:
    engine = engines.start(name, path)
    return partial(engine.run, {key: engine.upload(x) for key, x in feeds.items()})


STARTS = {
    "onnx2torch": with_onnx2torch,
    "onnx2pytorch": with_onnx2pytorch,
    "jaxonnxruntime": with_jaxonnxruntime,
    **{name: partial(with_engine, name) for name in ("torch", *engines.COMPILED)},
}


def measure(model: Model, names: list[str], rounds: int) -> list[str]:
    """The cells of a row. Why an engine fails goes to the standard error."""
    runs, cells = {BASELINE: with_engine(BASELINE, model.path(), model.feeds())}, {}
    expected = runs[BASELINE]()
    for name in names:
        try:
            results = (run := STARTS[name](model.path(), model.feeds()))()
            results = aa.to_numpy(results if isinstance(results, list | tuple) else [results])
            error = max(relative_error(*pair) for pair in zip(results, expected, strict=True))
        except Exception as failure:
            print(f"{model.name} on {name}: {failure!r:.200}", file=sys.stderr)
            cells[name] = "fails"
            continue
        if error > 3 * model.bound:
            cells[name] = f"off by {error:.0e}"
        else:
            runs[name] = run
    seconds = interleave(runs, rounds)
    ratios = {name: f"{time / seconds[BASELINE]:.2f}" for name, time in seconds.items()}
    return [f"{seconds[BASELINE] * 1e3:.3g}", *((cells | ratios)[name] for name in names)]


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.rivals", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=KNOWN, default=list(MODELS))
    parser.add_argument("--on", nargs="+", choices=STARTS, default=list(STARTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    print_header(["model", f"{BASELINE} (ms)", *arguments.on])
    for model in arguments.models:
        print_row([model, *measure(KNOWN[model], arguments.on, arguments.rounds)])


if __name__ == "__main__":
    main()
