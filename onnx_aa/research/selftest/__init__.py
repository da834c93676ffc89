"""`onnx-aa selftest`: checks and times a backend on its device, within a budget of time.

The checks run in another process. That is replaced after a failure, since a device-side assert
spoils every later call, and a crash ends it.
"""

from __future__ import annotations

import multiprocessing
import platform
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from importlib.metadata import distributions
from importlib.util import find_spec
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any

from onnx_aa.core.errors import InvalidArgumentError, NoKernelError
from onnx_aa.core.libraries import get_backend
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.operator import qualified_name
from onnx_aa.research.comparison.judge import describe_error
from onnx_aa.research.selftest import checks
from onnx_aa.research.selftest.checks import Outcome
from onnx_aa.research.selftest.models import MODELS
from onnx_aa.research.watch import searching

SECONDS = 450
_SHARES = {"operators": 0.4, "graphs": 0.5, "models": 1.0}
"""By when each part ends, as a share of the time. What one leaves is the next one's."""
_GRAPHS, _PATIENCE = 100, 60
_PACKAGES = "onnx onnx-aa onnx-ir numpy torch jax jaxlib cupy array-api-compat triton"

Task = tuple[Callable[..., Outcome], *tuple[Any, ...]]


def versions() -> dict[str, str]:
    installed = {str(d.name).lower().replace("_", "-"): d.version for d in distributions()}
    names = [n for n in installed if n in _PACKAGES.split() or n.startswith("onnxruntime")]
    system = {"python": platform.python_version(), "platform": platform.platform()}
    return system | {name: installed[name] for name in sorted(names)}


def _serve(connection: Connection, engine: str) -> None:
    warnings.simplefilter("ignore")
    while True:
        check, *arguments = connection.recv()
        try:
            connection.send(check(get_backend(engine), *arguments))
        except Exception as error:
            connection.send({"problem": describe_error(error)})


class _Worker:
    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._process: Any = None

    def ask(self, task: Task, seconds: float) -> Outcome | None:
        """None if the time ran out."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._connection, theirs = context.Pipe()
            # It is no daemon, as those may start no processes, and Inductor does.
            self._process = context.Process(target=_serve, args=(theirs, self._engine))
            self._process.start()
            theirs.close()
        outcome: Outcome | None
        try:
            self._connection.send(task)
            outcome = self._connection.recv() if self._connection.poll(seconds) else None
        except (EOFError, ConnectionError):
            self._process.join()
            outcome = {"problem": f"the process ended with status {self._process.exitcode}"}
        if outcome is None or outcome.get("problem"):
            self.close()
        return outcome

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


def _operators() -> list[str]:
    """Those that can run with what is installed. No one-node model has a Gradient."""
    names, left_out = [], {"Gradient", *(() if find_spec("PIL") else ["ImageDecoder"])}
    for domain, opset in registry.KNOWN_OPSETS.items():
        for op in sorted({*registry.operator_names(domain)} - left_out):
            with suppress(NoKernelError):
                registry.resolve(op, domain, opset)
                names.append(qualified_name(domain, op))
    return names


def _tasks(part: str, only: Collection[str], compiles: bool) -> Iterator[tuple[str, Task]]:
    """Each operator and model has its first check before any has its second."""

    def chosen(names: Collection[str]) -> list[str]:
        return [name for name in names if not only or name in only or part in only]

    if part == "operators":
        for index in range(checks.CASES):
            yield from ((op, (checks.operator, op, index)) for op in chosen(_operators()))
    elif part == "graphs":
        for name in chosen([f"graph {index}" for index in range(_GRAPHS)]):
            yield name, (checks.generated_graph, int(name.split()[1]))
    else:
        quick = ["interpreted", "float16", *["onnxruntime"] * bool(find_spec("onnxruntime"))]
        for forms in (quick, ["compiled"] * compiles):
            yield from ((m, (checks.model, m, form)) for m in chosen(MODELS) for form in forms)


def selftest(engine: str, seconds: float = SECONDS, only: Collection[str] = ()) -> dict[str, Any]:
    """Return the report for one engine, as JSON takes it."""
    for name in set(only) - {*_SHARES, *_operators(), *MODELS}:
        raise InvalidArgumentError(
            f'"{name}" is no operator, and none of: {", ".join([*_SHARES, *MODELS])}.'
        )
    began, worker = monotonic(), _Worker(engine)
    try:
        report = worker.ask((checks.describe,), max(seconds, _PATIENCE)) or {"problem": "it hangs"}
        if report.get("problem"):
            return {"failure": report["problem"]}
        report |= {"problems": [], "out_of_time": dict.fromkeys(_SHARES, 0)}
        with searching(f"Testing {engine}", True) as show:
            for part, share in _SHARES.items():
                report[part], failed = [], set()
                for name, task in _tasks(part, only, report["compiles"]):
                    if name in failed and part == "operators":
                        continue
                    show(
                        f"{name}; {len(report['problems'])} problems in {monotonic() - began:.0f} s"
                    )
                    left = began + share * seconds - monotonic()
                    patience = left if part == "models" else min(left, _PATIENCE)
                    outcome = worker.ask(task, patience) if left > 0 else None
                    if outcome is None and patience < left:
                        outcome = {"problem": f"it gave no answer in {_PATIENCE} seconds"}
                    if outcome is None:
                        report["out_of_time"][part] += 1
                    elif outcome.get("problem") and task[-1] != "onnxruntime":
                        failed.add(name)
                        where = outcome.get("case") or " ".join(map(str, task[1:]))
                        report["problems"].append(f"{part}, {where}: {outcome['problem']}")
                    if outcome:
                        report[part].append({"name": name} | outcome)
    finally:
        worker.close()
    return report | {"seconds": round(monotonic() - began)}
