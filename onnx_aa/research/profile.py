"""Times functions in turn, so that noise slows them alike, and a run by operator and by node."""

from __future__ import annotations

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from onnx_aa.api.onnxruntime.values import moved_to
from onnx_aa.api.session import Session
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import DispatchError, InvalidArgumentError
from onnx_aa.core.value_types import HostArray, Value
from onnx_aa.load import ModelSource
from onnx_aa.runtime.plan import Span, Timeline
from onnx_aa.runtime.program import Options, Program


class Cost(NamedTuple):
    """What one operator takes in one run. Time inside a subgraph belongs to the nodes there."""

    operator: str
    calls: int
    seconds: float


class Profile(NamedTuple):
    costs: list[Cost]
    """The median over the runs, dearest first."""
    spans: list[Span]
    """Those of the last run."""


def profile(model: ModelSource, backend: Backend, feeds: Mapping[str, Value], runs: int) -> Profile:
    """Time some warm runs of the optimised model."""
    program = Program(model, None, Options(fallback="allow"))
    names = [value.name or "" for value in program.outputs]

    samples = []
    for _ in range(1 + runs):
        timeline = Timeline(backend)
        with timeline.recording():
            backend.wait(program.run(backend, feeds, names))
        samples.append(_own_seconds(timeline.spans))
    costs = [
        Cost(name, calls, median(sample[name] for sample in samples[1:]))
        for name, calls in Counter(span.operator for span in timeline.spans).items()
    ]
    return Profile(sorted(costs, key=lambda cost: -cost.seconds), timeline.spans)


def chrome_trace(profiles: Mapping[str, Profile]) -> str:
    """JSON for Perfetto or chrome://tracing, with a process for each profile."""
    events: list[dict[str, Any]] = []
    for process, (label, (_, spans)) in enumerate(profiles.items(), 1):
        place, origin = {"pid": process, "tid": 1}, min(span.start for span in spans)
        events.append({"ph": "M", "name": "process_name", "args": {"name": label}, **place})
        for span in sorted(spans, key=lambda span: span.start):
            times = {"ts": 1e6 * (span.start - origin), "dur": 1e6 * span.seconds}
            details = {"node": span.step.where if span.step else "", "input shapes": span.shapes}
            events.append({"ph": "X", "name": span.operator, "args": details, **times, **place})
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _own_seconds(spans: Sequence[Span]) -> dict[str, float]:
    """The time of each operator, less that of the spans within its own."""
    seconds: dict[str, float] = defaultdict(float)
    outermost: list[Span] = []
    for span in spans:
        seconds[span.operator] += span.seconds
        while outermost and outermost[-1].start >= span.start:
            seconds[span.operator] -= outermost.pop().seconds
        outermost.append(span)
    return seconds


ONNXRUNTIME = "onnxruntime"
Feeds = Mapping[str, HostArray]
Run = Callable[[], list[Value]]


def start_session(backend: Backend, model: ModelSource, feeds: Feeds, **options: Any) -> Run:
    """Return a function that runs the model on feeds that are already on the device."""
    session = Session(model, backend, **options)
    placed = {name: moved_to(backend, feed) for name, feed in feeds.items()}

    def run() -> list[Value]:
        backend.wait(results := session.run(None, placed))
        return results

    return run


def onnxruntime_on(device: str | None) -> tuple[str, Callable[[Path | bytes, Feeds], Run]]:
    """A label, and the like of `start_session`. Without its GPU build, it runs on the CPU."""
    if find_spec(ONNXRUNTIME) is None:
        raise InvalidArgumentError("onnxruntime is not installed. Install it, or leave it out.")
    import onnxruntime

    kind, _, index = (device or "cpu").partition(":")
    cuda = "CUDAExecutionProvider"
    on_gpu = kind in ("cuda", "gpu") and cuda in onnxruntime.get_available_providers()
    provider = (cuda, {"device_id": index or "0"}) if on_gpu else "CPUExecutionProvider"
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4

    def start(model: Path | bytes, feeds: Feeds) -> Run:
        try:
            session = onnxruntime.InferenceSession(model, options, providers=[provider])
        except Exception as error:  # Its exceptions share no base class.
            raise DispatchError(f"onnxruntime refuses the model: {error}") from error

        def run() -> Any:
            try:
                return session.run(None, feeds)
            except Exception as error:
                raise DispatchError(f"onnxruntime fails on these inputs: {error}") from error

        return run

    return ONNXRUNTIME + ("" if device is None else f":{device if on_gpu else 'cpu'}"), start


ROUNDS = 7
_BURST_SECONDS = 0.25
_PAUSE_SECONDS = 0.15
"""Idle worker threads spin for a while, and would take cores from the next library."""


def interleave(functions: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Seconds for each call: the median over the rounds of the best in a short burst of calls."""
    for function in functions.values():
        function()
        function()
    times: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(_PAUSE_SECONDS)
            times[name].append(_burst(function))
    return {name: median(samples) for name, samples in times.items()}


def _burst(function: Callable[[], object]) -> float:
    samples: list[float] = []
    end = time.perf_counter() + _BURST_SECONDS
    while (start := time.perf_counter()) < end or not samples:
        function()
        samples.append(time.perf_counter() - start)
    return min(samples)
