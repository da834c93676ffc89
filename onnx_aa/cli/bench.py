"""The subcommand that times a model."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

from onnx_aa.api.session import Session
from onnx_aa.cli.arguments import add_inputs, add_model, command, feeds_from
from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import DeviceInitError, DispatchError, Error, InvalidArgumentError
from onnx_aa.core.libraries import available_backends, get_backend
from onnx_aa.core.output import plain, print_table, replacing
from onnx_aa.core.value_types import HostArray, Value
from onnx_aa.research.profile import ROUNDS, Cost, chrome_trace, interleave, profile
from onnx_aa.runtime.plan import RUN_LOOP

_ONNXRUNTIME = "onnxruntime"

Feeds = Mapping[str, HostArray]
Run = Callable[[], object]


def _bench_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_inputs(parser)
    parser.add_argument(
        "--on",
        nargs="+",
        metavar="ENGINE",
        help='backends, such as "torch" or "jax:gpu", and "onnxruntime" (default: all that are '
        "installed, except strict)",
    )
    parser.add_argument("--device", help='where backends other than NumPy run, such as "cuda"')
    parser.add_argument(
        "--compile", action="store_true", help="also time each backend that can compile, compiled"
    )
    parser.add_argument(
        "--trace", type=Path, metavar="FILE.json", help="write each node's time as a Chrome trace"
    )
    parser.add_argument("--rounds", type=int, default=ROUNDS, help=f"(default: {ROUNDS})")


@command("bench", _bench_arguments)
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
    feeds = feeds_from(arguments, Session(arguments.model).get_inputs())
    names = arguments.on or _installed()
    backends = _backends(names, arguments.device, strict=bool(arguments.on))

    runs, first, failures = {}, {}, {}
    for name, start in _engines(arguments, backends, _ONNXRUNTIME in names):
        try:
            began = perf_counter()
            run = start(arguments.model, feeds)
            run()
            runs[name], first[name] = run, perf_counter() - began
        except Error as error:
            failures[name] = error
    if not runs:
        raise next(iter(failures.values()))

    _print_times(interleave(runs, arguments.rounds), first)
    for name, failure in failures.items():
        print(f"{name} cannot run it: {plain(failure)}")
    working = {name: backend for name, backend in backends.items() if name in runs}
    runs.clear()  # Each holds a copy of the weights.
    profiles = {}
    for name, backend in working.items():
        print(f"\nTime by operator on {name}, interpreted, waiting for each node:")
        placed = _place(backend, feeds)
        profiles[name] = profile(arguments.model, backend, placed, arguments.rounds)
        _print_costs(profiles[name].costs)
    if arguments.trace:
        with replacing(arguments.trace) as scratch:
            scratch.write_text(chrome_trace(profiles), encoding="utf-8")
        print(f"\nOpen {arguments.trace} in Perfetto or chrome://tracing to see each node.")
    return 0


def _installed() -> list[str]:
    names = [name for name in available_backends() if name != "strict"]
    return [*names, _ONNXRUNTIME] if find_spec(_ONNXRUNTIME) else names


def _backends(names: Sequence[str], device: str | None, strict: bool) -> dict[str, Backend]:
    """The backends by label. Unless `strict`, those without the device are passed over."""
    backends = {}
    for name in (name for name in names if name != _ONNXRUNTIME):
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
        yield _onnxruntime(arguments.device)
    for name, backend in backends.items():
        yield name, partial(_start_session, backend, False)
        if arguments.compile and backend.compiler is not None:
            yield f"{name} compiled", partial(_start_session, backend, True)


def _start_session(backend: Backend, compiled: bool, model: Path, feeds: Feeds) -> Run:
    session = Session(model, backend, compile=True) if compiled else Session(model, backend)
    placed = _place(backend, feeds)
    return lambda: backend.wait(session.run(None, placed))


def _place(backend: Backend, feeds: Feeds) -> dict[str, Value]:
    """The feeds as a user of the library would have them."""
    placed = {}
    for name, feed in feeds.items():
        type_ = transfer.type_of(feed)
        placed[name] = transfer.publish(backend, transfer.admit(backend, feed, type_), type_)
    return placed


def _onnxruntime(device: str | None) -> tuple[str, Callable[[Path, Feeds], Run]]:
    if find_spec(_ONNXRUNTIME) is None:
        raise InvalidArgumentError("onnxruntime is not installed. Install it, or leave it out.")
    import onnxruntime

    kind, _, index = (device or "cpu").partition(":")
    cuda = "CUDAExecutionProvider"
    on_gpu = kind in ("cuda", "gpu") and cuda in onnxruntime.get_available_providers()
    provider = (cuda, {"device_id": index or "0"}) if on_gpu else "CPUExecutionProvider"
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4

    def start(model: Path, feeds: Feeds) -> Run:
        try:
            session = onnxruntime.InferenceSession(model, options, providers=[provider])
        except Exception as error:  # Its exceptions share no base class.
            raise DispatchError(f"onnxruntime refuses the model: {error}") from error

        def run() -> object:
            try:
                return session.run(None, feeds)
            except Exception as error:
                raise DispatchError(f"onnxruntime fails on these inputs: {error}") from error

        return run

    return _ONNXRUNTIME + ("" if device is None else f":{device if on_gpu else 'cpu'}"), start


def _print_times(seconds: Mapping[str, float], first: Mapping[str, float]) -> None:
    baseline = next(iter(seconds))
    print_table(
        ["engine", "run (ms)", f"over {baseline}", "first result (ms)"],
        (
            [name, f"{run * 1e3:.3f}", f"{run / seconds[baseline]:.2f}", f"{first[name] * 1e3:.0f}"]
            for name, run in seconds.items()
        ),
    )


def _print_costs(costs: Sequence[Cost]) -> None:
    total = sum(cost.seconds for cost in costs)
    rows = [
        [name, "" if name == RUN_LOOP else calls, f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}"]
        for name, calls, seconds in costs
    ]
    print_table(
        ["operator", "calls", "ms", "share"], [*rows, ["all", "", f"{total * 1e3:.3f}", ""]]
    )
