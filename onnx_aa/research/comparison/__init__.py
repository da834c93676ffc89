"""`aa.compare`: runs one model on several engines, and finds where they part.

`replay` has the `engines` run each node, as an `excerpt`, and `whole` the whole model. The `judge`
tells rounding from divergence, by `distance` and by `shaking` the inputs.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any

import numpy as np

from onnx_aa.api.session import Session, _follow
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.transfer import admit, publish, to_numpy
from onnx_aa.dispatch.registry import Kernels
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.load import ModelSource
from onnx_aa.research.comparison.engines import Feeds, Subject, make_engines
from onnx_aa.research.comparison.progress import Progress
from onnx_aa.research.comparison.replay import Replayer
from onnx_aa.research.comparison.whole import WholeRuns
from onnx_aa.research.report import Report
from onnx_aa.research.watch import program_of
from onnx_aa.runtime.feeds import check_feed


def compare(
    model: ModelSource,
    feeds: Feeds | None,
    engines: Sequence[Any] | Mapping[str, Any],
    *,
    limits: Limits | None = None,
    progress: bool = True,
) -> Report:
    """Run a model on several engines, node by node and whole, and compare each with the first.

    Args:
        engines: Backends or their names, "onnxruntime", "reference", Sessions, `onnx.backend`
            modules, or functions `(model, feeds) -> outputs`. A dict gives them names.
        limits: By default those of the first Session among the engines.
        progress: Whether a long run shows on stderr how far it has come.
    """
    if not isinstance(feeds, Mapping | None):
        raise InvalidArgumentError(f"the feeds are a {type(feeds).__name__}. Give a dict by name.")
    listed = engines.values() if isinstance(engines, Mapping) else engines
    sessions = [e for e in listed if isinstance(e, Session)] if hasattr(listed, "__len__") else []
    limits = limits or next((program_of(session).limits for session in sessions), Limits())
    started = make_engines(engines, limits)
    options: dict[str, Any] = {"kernels": _new_operators(sessions), "limits": limits}
    session = Session(model, host(), optimize=False, **options)
    names = [info.name for info in session.get_outputs()]
    subject = Subject(model, _as_declared(session, feeds or {}), names, limits)

    with closing(Progress(progress)) as show, np.errstate(all="ignore"):
        replayer = Replayer(session, started, options, show)
        replayer.run(subject.feeds)
        whole = WholeRuns(subject, session, replayer, options, show)
        whole.compare(started)
    is_path = isinstance(model, str | os.PathLike)
    return Report(
        model=os.fsdecode(model) if is_path else replayer.program.model.graph.name or "model",  # type: ignore[arg-type]
        engines=[engine.name for engine in started],
        nodes=list(replayer.results.values()),
        outputs=whole.outputs,
        divergences=[*replayer.divergences.values(), *whole.divergences],
        failures=[*replayer.failures.values(), *whole.failures],
    )


def _new_operators(sessions: Sequence[Session]) -> Kernels:
    """The sessions' kernels for operators that have no built-in one."""
    built_in = {op_type for _, op_type in KERNELS}
    return {
        name: kernel
        for session in reversed(sessions)
        for name, kernel in program_of(session).kernels.items()
        if name not in built_in and tuple(name.rpartition(".")[::2]) not in KERNELS
    }


def _as_declared(session: Session, feeds: Feeds) -> Feeds:
    """Copies of the feeds as NumPy arrays of the model's types, which every engine takes."""
    converted = dict(feeds)
    for value in program_of(session).model.graph.inputs:
        if (name := str(value.name)) in feeds:
            # Lists and narrowed integers pass on the backend that they come from.
            type_, feed = check_feed(_follow([feeds[name]]), value, feeds[name])
            feed = admit(host(), to_numpy(feed), type_)
            converted[name] = deepcopy(publish(host(), feed, type_))
    return converted
