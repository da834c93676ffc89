"""`aa.compare`: runs one model on several engines, and finds where they part.

`replay` has the `engines` run each node, as an `excerpt`, and `whole` the whole model. The `judge`
tells rounding from divergence, by `distance` and by a `perturbation` of the inputs. `shrinking`
cuts a fault down to the nodes that show it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_aa.api.session import Session, _follow
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.transfer import admit, publish, to_numpy
from onnx_aa.dispatch.registry import Kernels
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.load import ModelSource, load, nodes
from onnx_aa.research.comparison.engines import Feeds, Subject, make_engines, named_feeds
from onnx_aa.research.comparison.replay import Replayer
from onnx_aa.research.comparison.whole import WholeRuns
from onnx_aa.research.report import FarApart, Report
from onnx_aa.research.watch import Progress, program_of
from onnx_aa.runtime.feeds import check_feed

_FAR = 0.01
"""Outputs that differ by more than this do not agree, even where rounding is the cause."""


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
    feeds = named_feeds(feeds)
    listed = engines.values() if isinstance(engines, Mapping) else engines
    sessions = [e for e in listed if isinstance(e, Session)] if hasattr(listed, "__len__") else []
    limits = limits or next((program_of(session).limits for session in sessions), Limits())
    started = make_engines(engines, limits)
    options: dict[str, Any] = {"kernels": _new_operators(sessions), "limits": limits}
    session = Session(model, host(), optimize=False, **options)
    for given in sessions:
        _require_same_graph(given, model, program_of(session).model)
    names = [info.name for info in session.get_outputs()]
    subject = Subject(model, as_declared(session, feeds), names, limits)

    with closing(Progress(progress)) as show, np.errstate(all="ignore"):
        replayer = Replayer(session, started, options, show)
        try:
            replayer.run(subject.feeds)
        except Error as error:
            if replayer.running is None:
                raise
            outputs, divergences, failures = [], [], [replayer.stopped_by(replayer.running, error)]
        else:
            whole = WholeRuns(subject, session, replayer, options, show)
            whole.compare(started)
            outputs, divergences, failures = whole.outputs, whole.divergences, whole.failures
    return Report(
        model=title_of(model, session),
        engines=[engine.name for engine in started],
        nodes=list(replayer.results.values()),
        outputs=outputs,
        divergences=[*replayer.divergences.values(), *divergences],
        failures=[*replayer.failures.values(), *failures],
        far_apart=[
            FarApart(output.name, engine, result.error, replayer.amplifiers.get(engine))
            for output in outputs
            for engine, result in output.results.items()
            if result.verdict == "rounding" and result.error and result.error > _FAR
        ],
    )


def title_of(model: ModelSource, session: Session) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fsdecode(model)
    return program_of(session).model.graph.name or "model"


def _outline(model: ir.Model) -> Iterator[tuple[str, object]]:
    """Each node's description and meaning. Tensors are weights, which a session may replace."""
    kinds = ir.AttributeType
    for node in nodes.all_nodes(model.graph):
        names = [value and value.name for value in (*node.inputs, *node.outputs)]
        attributes = {
            name: None if a.type in (kinds.GRAPH, kinds.TENSOR) else str(a.value)
            for name, a in node.attributes.items()
        }
        opset = nodes.opset_of(node, model.opset_imports)
        meaning = node.domain, node.op_type, opset, names, attributes
        yield nodes.describe(node, model.opset_imports), meaning


def _require_same_graph(session: Session, source: ModelSource, model: ir.Model) -> None:
    """It is the model's nodes that are replayed, so a session with others cannot be judged."""
    program = program_of(session)
    if program.kernels:  # They decide which functions are inlined.
        model = load(source, {}, program.kernels, program.limits)
    outlines = _outline(program.before_retyping), _outline(model)
    for (own, meaning), (due, expected) in zip_longest(*outlines, fillvalue=("no node", None)):
        if meaning != expected:
            raise InvalidArgumentError(
                f"a session among the engines has another graph: its {own} differs from the "
                f"model's {due}. Make the session from this model, or compare the two models with "
                "`aa.diff`."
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


def as_declared(session: Session, feeds: Feeds) -> Feeds:
    """Copies of the feeds as NumPy arrays of the model's types, which every engine takes."""
    converted = dict(feeds)
    for value in program_of(session).model.graph.inputs:
        if (name := str(value.name)) in feeds:
            # Lists and narrowed integers pass on the backend that they come from.
            type_, feed = check_feed(_follow([feeds[name]]), value, feeds[name])
            feed = admit(host(), to_numpy(feed), type_)
            converted[name] = deepcopy(publish(host(), feed, type_))
    return converted
