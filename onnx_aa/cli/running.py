"""The subcommands that run or time a model, or say where it can run."""

from __future__ import annotations

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from timeit import repeat
from typing import Any

import numpy as np

from onnx_aa.api.onnxruntime.values import moved_to
from onnx_aa.api.session import Session
from onnx_aa.api.source import to_source
from onnx_aa.api.training.save import refuse_data_file
from onnx_aa.cli.arguments import (
    BACKEND,
    INPUTS,
    MODEL,
    command,
    feeds_from,
    option,
    storable,
    write_arrays,
)
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import DeviceInitError, Error, InvalidArgumentError
from onnx_aa.core.libraries import available_backends, get_backend, libraries
from onnx_aa.core.output import plain, print_table, replacing
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import NUMPY_DTYPES, HostArray, Value
from onnx_aa.load import naming_file
from onnx_aa.research.profile import (
    ONNXRUNTIME,
    ROUNDS,
    Cost,
    Feeds,
    Run,
    chrome_trace,
    interleave,
    onnxruntime_on,
    profile,
    start_session,
)
from onnx_aa.research.selftest import SECONDS, selftest, versions
from onnx_aa.runtime.lower import placements
from onnx_aa.runtime.plan import RUN_LOOP
from onnx_aa.runtime.program import Options, Program

_DIGITS_SHOWN = 8
_SHADES = " .:*#"
_TOLERANCE = 1e-4


@command("demo", option("--device", help='where backends other than NumPy run, such as "cuda"'))
def demo_command(arguments: Namespace) -> int:
    """Read handwritten digits with a small trained model, on every installed backend."""
    data = files("onnx_aa") / "data"
    model = (data / "digits.onnx").read_bytes()
    with (data / "digits.npz").open("rb") as file, np.load(file) as digits:
        images, labels = digits["images"], digits["labels"]
    print(f"A convolutional network reads {len(images)} handwritten digits. The first ones:\n")
    _print_digits(images[:_DIGITS_SHOWN, 0])

    backends = _backends(available_backends(), arguments.device, strict=False)
    if arguments.device and len(backends) == 1:
        raise DeviceInitError(f'no installed backend has the device "{arguments.device}".')
    results = {name: _classify(model, backend, images) for name, backend in backends.items()}
    differences = {name: np.abs(y - results["numpy"][0]).max() for name, (y, _) in results.items()}
    rows = []
    for name, (probabilities, seconds) in results.items():
        predictions = probabilities.argmax(axis=1)
        shown = " ".join(map(str, predictions[:_DIGITS_SHOWN]))
        right = f"{np.sum(predictions == labels)} of {len(labels)}"
        rows.append([name, shown, right, f"{differences[name]:.1e}", f"{seconds * 1e3:.1f} ms"])
    print_table(["backend", "predictions", "right", "difference from numpy", "time"], rows)

    if len(results) == 1:
        print("\nInstall torch or JAX to see the same kernels run there too.")
        return 0
    agree = all(difference <= _TOLERANCE for difference in differences.values())
    print(f"\nThe backends {'agree' if agree else 'do not agree'} to within {_TOLERANCE}.")
    return 0 if agree else 1


def _classify(model: bytes, backend: Backend, images: HostArray) -> tuple[HostArray, float]:
    """The probabilities, and the best time of a few runs after the first."""
    session = Session(model, backend)

    def run() -> HostArray:
        return np.asarray(to_numpy(session({"images": images})["probabilities"]))

    return run(), min(repeat(run, number=1, repeat=5))


def _print_digits(images: HostArray) -> None:
    shades = np.rint(images / images.max() * (len(_SHADES) - 1)).astype(int)
    for rows in shades.transpose(1, 0, 2):
        print("  ".join("".join(_SHADES[shade] for shade in row) for row in rows).rstrip())
    print()


_SHOWN = 6


@command(
    "run",
    MODEL,
    *INPUTS,
    *BACKEND,
    option(
        "-o", "--output", type=Path, metavar="FILE", help="an .npz file, or .npy for one result"
    ),
    option(
        "--value",
        action="append",
        metavar="NAME",
        help="compute this value, which need not be an output; may be repeated",
    ),
)
def run_command(arguments: Namespace) -> int:
    """Run a model on .npy or .npz files, or on seeded random inputs."""
    if arguments.output and arguments.output.suffix not in (".npy", ".npz"):
        raise InvalidArgumentError(f'the output "{arguments.output}" must end in .npy or .npz.')
    if arguments.output:
        with naming_file(arguments.model):
            refuse_data_file(arguments.output, arguments.model)
    session = Session(arguments.model, arguments.backend, arguments.device)
    feeds = feeds_from(arguments, session)
    names = arguments.value or [info.name for info in session.get_outputs()]
    results = zip(names, to_numpy(session.run(names, feeds)), strict=True)
    arrays = dict(item for name, value in results for item in _arrays(name, value))
    print_table(
        ["output", "type", "shape", "first values"],
        ([name, x.dtype, list(x.shape), _first_values(x)] for name, x in arrays.items()),
    )
    if arguments.output:
        write_arrays(arguments.output, arrays)
    return 0


def _arrays(name: str, value: Value) -> Iterator[tuple[str, HostArray]]:
    """A value as named arrays. An empty optional has none."""
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        yield f"{name}.keys", np.array(list(value[0]))  # The rows of a ZipMap share their keys.
        yield f"{name}.values", np.array([list(row.values()) for row in value])
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _arrays(f"{name}.{index}", item)
    elif isinstance(value, Mapping):
        yield from _arrays(name, [value])
    elif value is not None:
        yield name, value


def _first_values(x: HostArray) -> str:
    items = storable(x.reshape(-1)[:_SHOWN]).tolist()
    texts = [f"{item:.5g}" if isinstance(item, float) else repr(item) for item in items]
    return " ".join(texts) + " ..." * (x.size > _SHOWN)


@command(
    "check",
    MODEL,
    *BACKEND,
    option("--nodes", action="store_true", help="list every node, not a summary"),
)
def check_command(arguments: Namespace) -> int:
    """List everything that a backend lacks for a model, and where each node runs.

    The exit status is 1 if the model cannot run there.
    """
    backend = get_backend(arguments.backend, arguments.device)
    problems: list[Error] = []
    found = placements(Program(arguments.model, None, Options()).survey(backend, problems))

    counts = Counter((place.backend, place.reason) for place in found)
    print_table(["nodes", "run on", "why"], ([n, *key] for key, n in counts.most_common()))
    if listed := [place for place in found if arguments.nodes or place.is_fallback]:
        print()
        rows = ([place.node, place.op_type, place.backend, place.reason] for place in listed)
        print_table(["node", "operator", "runs on", "why"], rows)

    print()
    if problems:
        print(f"The model cannot run on {backend}:")
        for problem in problems:
            print(f"- {plain(problem)}")
        return 1
    fallbacks = sum(place.is_fallback for place in found)
    ending = f", but {fallbacks} of its nodes fall back to NumPy" if fallbacks else ""
    print(f"The model runs on {backend}{ending}.")
    return 0


@command(
    "backends", option("names", nargs="*", metavar="NAME", help='try these, such as "torch:cuda"')
)
def backends_command(arguments: Namespace) -> int:
    """List the backends, and say why any of them does not start."""
    names = arguments.names or sorted(libraries())
    print_table(["backend", "starts", "notes"], map(_describe, names))
    return 0


def _describe(name: str) -> list[str]:
    try:
        backend = get_backend(name)
    except DeviceInitError as error:
        return [name, "no", str(error)]
    device = "its default device" if backend.device is None else backend.device
    types = f"{len(backend.storage)} of {len(NUMPY_DTYPES)} element types"
    narrowed = " (64-bit ones narrowed)" if backend.narrowed else ""
    native = f"{len(backend.overrides)} native primitives"
    return [name, "yes", f"on {device}; {types}{narrowed}; {native}"]


@command(
    "bench",
    MODEL,
    *INPUTS,
    option(
        "--on",
        nargs="+",
        metavar="ENGINE",
        help='backends, such as "torch" or "jax:gpu", and "onnxruntime" (default: all that are '
        "installed, except strict)",
    ),
    option("--device", help='where backends other than NumPy run, such as "cuda"'),
    option(
        "--compile", action="store_true", help="also time each backend that can compile, compiled"
    ),
    option(
        "--trace", type=Path, metavar="FILE.json", help="write each node's time as a Chrome trace"
    ),
    option("--rounds", type=int, default=ROUNDS, help=f"(default: {ROUNDS})"),
)
def bench_command(arguments: Namespace) -> int:
    """Time a model on each backend and on onnxruntime, and list time by operator.

    The engines take turns in one process. A run's time is the median over the rounds of the best
    in a short burst, with the feeds already on the device. The first result includes loading the
    model and compiling it, but not importing the library.
    """
    if arguments.rounds < 1:
        raise InvalidArgumentError(f"--rounds is {arguments.rounds}. Give 1 or more.")
    if arguments.trace and arguments.trace.suffix != ".json":
        raise InvalidArgumentError(f'--trace is "{arguments.trace}". Name a .json file.')
    feeds = feeds_from(arguments, Session(arguments.model))
    names = arguments.on or _installed()
    backends = _backends(names, arguments.device, strict=bool(arguments.on))

    runs, first, failures = {}, {}, {}
    for name, start in _engines(arguments, backends, ONNXRUNTIME in names):
        try:
            began = perf_counter()
            run = start(arguments.model, feeds)
            run()
            runs[name], first[name] = run, perf_counter() - began
        except Error as error:
            failures[name] = error
    if not runs:
        raise next(iter(failures.values()))

    seconds, baseline = interleave(runs, arguments.rounds), next(iter(runs))
    rows = [
        [name, f"{time * 1e3:.3f}", f"{time / seconds[baseline]:.2f}", f"{first[name] * 1e3:.0f}"]
        for name, time in seconds.items()
    ]
    print_table(["engine", "run (ms)", f"over {baseline}", "first result (ms)"], rows)
    for name, failure in failures.items():
        print(f"{name} cannot run it: {plain(failure)}")
    working = {name: backend for name, backend in backends.items() if name in runs}
    runs.clear()  # Each holds a copy of the weights.
    profiles = {}
    for name, backend in working.items():
        print(f"\nTime by operator on {name}, interpreted, waiting for each node:")
        placed = {key: moved_to(backend, feed) for key, feed in feeds.items()}
        profiles[name] = profile(arguments.model, backend, placed, arguments.rounds)
        _print_costs(profiles[name].costs)
    if arguments.trace:
        with replacing(arguments.trace) as scratch:
            scratch.write_text(chrome_trace(profiles), encoding="utf-8")
        print(f"\nOpen {arguments.trace} in Perfetto or chrome://tracing to see each node.")
    return 0


def _installed() -> list[str]:
    names = [name for name in available_backends() if name != "strict"]
    return [*names, ONNXRUNTIME] if find_spec(ONNXRUNTIME) else names


def _backends(names: Sequence[str], device: str | None, strict: bool) -> dict[str, Backend]:
    """The backends by label. Unless `strict`, those without the device are passed over."""
    backends = {}
    for name in (name for name in names if name != ONNXRUNTIME):
        takes_device = device is not None and name != "numpy" and ":" not in name
        label = f"{name}:{device}" if takes_device else name
        try:
            backends[label] = get_backend(label)
        except DeviceInitError as error:
            if strict:
                raise
            print(f"Leaving out {name}: {plain(error)}")
    return backends


def _engines(
    arguments: Namespace, backends: Mapping[str, Backend], with_onnxruntime: bool
) -> Iterator[tuple[str, Callable[[Path, Feeds], Run]]]:
    """For each row, how to load the model. The first row is the baseline."""
    if with_onnxruntime:
        yield onnxruntime_on(arguments.device)
    for name, backend in backends.items():
        yield name, partial(start_session, backend)
        if arguments.compile and backend.compiler is not None:
            yield f"{name} compiled", partial(start_session, backend, compile=True)


def _print_costs(costs: Sequence[Cost]) -> None:
    total = sum(cost.seconds for cost in costs)
    rows = [
        [name, "" if name == RUN_LOOP else calls, f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}"]
        for name, calls, seconds in costs
    ]
    rows.append(["all", "", f"{total * 1e3:.3f}", ""])
    print_table(["operator", "calls", "ms", "share"], rows)


@command(
    "source",
    MODEL,
    option("-o", "--output", required=True, metavar="FOLDER", help="a new or empty folder"),
    option("--library", choices=["torch", "jax"], help="use its own layers, not the array API"),
)
def source_command(arguments: Namespace) -> int:
    """Write a model as a Python package that needs neither onnx_aa nor onnx."""
    to_source(arguments.model, arguments.output, arguments.library)
    return 0


@command(
    "selftest",
    option(
        "--on",
        nargs="+",
        metavar="ENGINE",
        help='backends, such as "torch:cuda" or "jax:gpu" (default: all that are installed, except '
        "strict, on their default devices)",
    ),
    option("--json", type=Path, metavar="FILE", help="write the whole report as JSON"),
    option("--seconds", type=float, default=SECONDS, help=f"for each engine (default: {SECONDS})"),
    option(
        "--only",
        nargs="+",
        default=[],
        metavar="NAME",
        help="operators, graphs or models, or single operators and models by name",
    ),
)
def selftest_command(arguments: Namespace) -> int:
    """Check each operator, random graphs and whole models on a device, and time the models.

    It needs no network, and its output suits a bug report. The exit status is 1 after a wrong
    result, a crash or a hang, and 2 if an engine does not start or gets to no check.
    """
    report: dict[str, Any] = {"versions": versions(), "engines": {}}
    print(", ".join(f"{name} {version}" for name, version in report["versions"].items()))
    with replacing(arguments.json) if arguments.json else nullcontext() as scratch:
        for engine in arguments.on or [name for name in _installed() if name != ONNXRUNTIME]:
            report["engines"][engine] = selftest(engine, arguments.seconds, arguments.only)
            _print_selftest(engine, report["engines"][engine])
        if scratch:
            scratch.write_text(json.dumps(report, indent=1), encoding="utf-8")
    reports = report["engines"].values()
    if any(each.get("problems") for each in reports):
        return 1
    return 0 if all(any(map(each.get, each.get("out_of_time", ()))) for each in reports) else 2


def _print_selftest(engine: str, report: Mapping[str, Any]) -> None:
    if "failure" in report:
        print("", plain(f"{engine} does not start: {report['failure']}"), sep="\n")
        return
    print("", plain(f"{engine}, on {report['device']}, in {report['seconds']} s"), "", sep="\n")
    rows = []
    for part, left_out in report["out_of_time"].items():
        done = report[part]
        gradients = sum(bool(outcome.get("has_gradient")) for outcome in done)
        rows.append([part, len({each["name"] for each in done}), len(done), gradients, left_out])
    print_table(["part", "items", "checks", "with gradients", "left out for time"], rows)
    if timed := sorted((m for m in report["models"] if "seconds" in m), key=lambda m: m["name"]):
        print()
        rows = [
            [
                m["name"],
                m["form"],
                f"{m['error']:.1e}",
                f"{m['seconds'] * 1e3:.3f}",
                f"{m['first']:.1f}",
            ]
            for m in timed
        ]
        print_table(["model", "form", "error", "run (ms)", "first result (s)"], rows)
    print(f"\nProblems: {len(report['problems'])}", *map(plain, report["problems"]), sep="\n- ")
