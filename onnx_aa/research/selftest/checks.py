"""The self-test's checks. Each runs in a worker process, with the options of a user's defaults."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice
from time import perf_counter
from typing import Any

from onnx_aa.core.backend import Backend
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import Value
from onnx_aa.research.comparison.distance import largest_error
from onnx_aa.research.generation.cases import Case, cases
from onnx_aa.research.generation.graphs import graph
from onnx_aa.research.gradient_check import gradient_errors
from onnx_aa.research.operator_check import default_run
from onnx_aa.research.oracle import oracle
from onnx_aa.research.profile import interleave, onnxruntime_on, start_session
from onnx_aa.research.selftest.models import MODELS, Built

Outcome = dict[str, Any]
"""Has "problem" if the result is wrong."""

CASES = 20
_HALF_BOUND = 0.02


def describe(backend: Backend) -> Outcome:
    return {"device": backend.device_name(), "compiles": backend.compiler is not None}


@cache
def _cases(op: str) -> tuple[list[Case], Iterator[Case]]:
    return [], cases(op, count=CASES, choices=True)


def operator(backend: Backend, op: str, index: int) -> Outcome:
    made, rest = _cases(op)
    made += islice(rest, max(0, index + 1 - len(made)))
    return _case(backend, made[index]) if index < len(made) else {}


def generated_graph(backend: Backend, index: int) -> Outcome:
    return _case(backend, graph(0, index))


def _case(backend: Backend, case: Case) -> Outcome:
    problem, errors = default_run(case, backend), None
    if not (problem or case.hard or case.choice) and backend.gradient:
        errors = gradient_errors(case, backend)
        problem = errors[0] if errors else None
    return {"case": case.name, "problem": problem, "has_gradient": errors is not None}


@lru_cache(1)
def _built(name: str) -> tuple[Built, list[Value]]:
    built = MODELS[name][0]()
    return built, oracle(*built)


def model(backend: Backend, name: str, form: str) -> Outcome:
    """Check and time one form of a model, with the feeds already on the device."""
    (proto, feeds), expected = _built(name)
    began, bound = perf_counter(), MODELS[name][1]
    if form == "onnxruntime":
        label, start = onnxruntime_on("cpu" if backend.on_cpu else "gpu")
        run = start(proto.SerializeToString(), feeds)
    else:
        half = form if form == "float16" else None
        label, bound = form, max(bound, _HALF_BOUND) if half else bound
        run = start_session(backend, proto, feeds, compile=form == "compiled", float_dtype=half)
    results, first = to_numpy(run()), perf_counter() - began
    seconds = interleave({form: run}, rounds=3)[form]
    error = max(largest_error(ys, expected) for ys in (results, to_numpy(run())))
    is_wrong = form != "onnxruntime" and not error <= bound
    problem = f"the relative error is {error:.1e}, past {bound:g}" if is_wrong else None
    return {"form": label, "error": error, "first": first, "seconds": seconds, "problem": problem}
