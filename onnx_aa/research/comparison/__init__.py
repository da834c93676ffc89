"""`aa.compare`: runs one model on several engines, and finds where they part.

`replay` has the `engines` run each node, as an `excerpt`, and then they run the whole model here.
The `judge` tells rounding from divergence, by `distance` and by noise on the inputs. `shrinking`
cuts a fault down to the nodes that show it.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_aa.api.session import Session
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.dispatch.registry import Kernels
from onnx_aa.kernels._kernel import KERNELS
from onnx_aa.load import ModelSource, load, nodes
from onnx_aa.research.comparison.distance import relative_error
from onnx_aa.research.comparison.engines import Answer, Engine, Task, make_engines, output_names
from onnx_aa.research.comparison.excerpt import Excerpt
from onnx_aa.research.comparison.judge import (
    Judge,
    describe_difference,
    describe_error,
    divergence,
    failure,
)
from onnx_aa.research.comparison.replay import Replayer
from onnx_aa.research.comparison.shrinking import Fails, shrink
from onnx_aa.research.report import Case, Divergence, FarApart, OutputResult, Report, Result
from onnx_aa.research.watch import Feeds, host_feeds, program_of, searching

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
    listed = engines.values() if isinstance(engines, Mapping) else engines
    sessions = [e for e in listed if isinstance(e, Session)] if hasattr(listed, "__len__") else []
    limits = limits or next((program_of(session).limits for session in sessions), Limits())
    started = make_engines(engines, limits)
    options: dict[str, Any] = {"kernels": _new_operators(sessions), "limits": limits}
    session = Session(model, host(), optimize=False, **options)
    for given in sessions:
        _require_same_graph(given, model, program_of(session).model)
    feeds = host_feeds(program_of(session).model.graph, feeds)

    with searching("Comparing", progress) as show:
        replayer, outputs = Replayer(session, started, options, show), []
        try:
            replayer.run(feeds)
        except Error as error:
            if replayer.running is None:
                raise
            replayer.record_failure(replayer.excerpt([replayer.running], {}), "onnx_aa", error)
        else:
            whole = _WholeRuns(replayer, model, feeds)
            whole.compare(started)
            outputs = whole.outputs
    return Report(
        model=title_of(model, session),
        engines=[engine.name for engine in started],
        nodes=list(replayer.results.values()),
        outputs=outputs,
        divergences=list(replayer.divergences.values()),
        failures=list(replayer.failures.values()),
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


_TRIALS_IN_SEARCH = 4


class _WholeRuns:
    """The engines' runs of the whole model, in which their graph optimisers take part.

    What they find is added to the replayer's divergences and failures.
    """

    def __init__(self, replayer: Replayer, model: ModelSource, feeds: Feeds) -> None:
        self._replayer, self._options, program = replayer, replayer.options, replayer.program
        self._values, names = program.outputs, [str(value.name) for value in program.outputs]
        like = list(map(replayer.shared, program.outputs))
        self._task = Task(model, feeds, names, like, program.limits)
        self._judge = Judge(program.model, feeds, self._options)
        self.outputs = [OutputResult(name, {}, {}) for name in names]

    def compare(self, engines: Sequence[Engine]) -> None:
        baseline: Answer | None = None
        for engine in engines:
            self._replayer.progress(f"the whole model on {engine.name}")
            try:
                answer = engine.run(self._task)
            except Exception as error:
                self._fail(engine, error)
                continue
            truths = self._judge.truth or ()
            for output, y, truth in zip(self.outputs, answer.outputs, truths, strict=False):
                output.float64_errors[engine.name] = relative_error(y, truth)
            if baseline is None:
                baseline = answer
            else:
                self._compare(answer, baseline)
        for output in self.outputs:
            if any(result.verdict == "random" for result in output.results.values()):
                output.float64_errors.clear()

    def _fail(self, engine: Engine, error: Exception) -> None:
        for output in self.outputs:
            output.results[engine.name] = Result("failed", detail=describe_error(error))
        if engine.name not in self._replayer.failures:
            found = failure("whole-model failure", self._excerpt(self._values), engine.name, error)
            case = partial(self._shrunk, found, partial(self._raises, engine, type(error)), None)
            self._replayer.failures[engine.name] = replace(found, _case=case)

    def _compare(self, one: Answer, other: Answer) -> None:
        name = one.engine.name
        is_known = name in self._replayer.divergences
        verdicts = self._judge.verdicts(one, other, investigate=not is_known)
        for index, (output, verdict) in enumerate(zip(self.outputs, verdicts, strict=True)):
            error = relative_error(one.outputs[index], other.outputs[index])
            result = Result(verdict, None if verdict == "random" else error)
            if verdict == "diverged":
                detail = describe_difference(output.name, index, one, other)
                result = Result("inherited" if is_known else verdict, error, detail=detail)
            output.results[name] = result
        if "diverged" in verdicts and not is_known:
            self._replayer.divergences[name] = self._locate(verdicts.index("diverged"), one, other)

    def _locate(self, index: int, one: Answer, other: Answer) -> Divergence:
        """Bisect for the earliest value that is wrong when the model is cut off after it."""
        value, truth = self._values[index], self._judge.truth
        sides = [Answer(side.engine, [side.outputs[index]]) for side in (one, other)]
        excerpt = self._excerpt([value])
        found = divergence("whole model", excerpt, sides[0], sides[1], 0, truth and [truth[index]])
        suspects, cleared = list(excerpt.nodes[:-1]), set[ir.Node]()
        while suspects:
            self._replayer.progress(f"{len(suspects):,} nodes may hold {one.engine.name}'s fault")
            node = suspects[len(suspects) // 2]
            read = [v for v in node.outputs if v.name and (v.uses() or v.is_graph_output())]
            excerpt = self._excerpt(read)
            if (earlier := self._probe(excerpt, one.engine, other.engine)) is not None:
                found, suspects = earlier, list(excerpt.nodes[:-1])
            else:
                cleared.update(excerpt.nodes, [node])
            suspects = [suspect for suspect in suspects if suspect not in cleared]
        engines = one.engine, other.engine
        nearer = next((e for e in engines if e.name == found.nearer and not e.float_dtype), None)
        fails = partial(self._diverge, engines)
        return replace(found, _case=partial(self._shrunk, found, fails, nearer))

    def _shrunk(self, found: Divergence, fails: Fails, nearer: Engine | None) -> Case:
        model, feeds, _ = case = found._case()
        with np.errstate(all="ignore"):
            if not fails(model, dict(feeds)):  # It takes a session's own weights to show it.
                return case
            model, feeds = shrink(model, feeds, fails, limits=self._task.limits)
            task = self._task_for(model, feeds)
            outputs = nearer.for_other_models().run(task).outputs if nearer else task.like
        return model, feeds, outputs

    def _task_for(self, model: onnx.ModelProto, feeds: Feeds) -> Task:
        like = Session(model, host(), optimize=False, **self._options).run(None, feeds)
        return Task(model, feeds, output_names(model), like, self._task.limits)

    def _diverge(self, engines: Sequence[Engine], model: onnx.ModelProto, feeds: Feeds) -> bool:
        with suppress(Exception):
            task = self._task_for(model, feeds)
            one, other = (engine.for_other_models().run(task) for engine in engines)
            judge = Judge(model, feeds, self._options, trials=_TRIALS_IN_SEARCH)
            return "diverged" in judge.verdicts(one, other)
        return False

    def _raises(
        self, engine: Engine, kind: type[Exception], model: onnx.ModelProto, feeds: Feeds
    ) -> bool:
        task = self._task_for(model, feeds)  # A model that we refuse too shows nothing.
        try:
            engine.for_other_models().run(task)
        except Exception as error:
            return type(error) is kind
        return False

    def _probe(self, excerpt: Excerpt, *engines: Engine) -> Divergence | None:
        with suppress(Exception):  # An engine that cannot run this part tells nothing about it.
            one, other = (engine.run_part(excerpt, self._task) for engine in engines)
            part = excerpt.generic
            feeds = part.feeds(excerpt.inputs)
            judge = Judge(part.model, feeds, self._options, trials=_TRIALS_IN_SEARCH)
            if "diverged" in (verdicts := judge.verdicts(one, other)):
                index = verdicts.index("diverged")
                return divergence("whole model", excerpt, one, other, index, judge.truth)
        return None

    def _excerpt(self, outputs: Sequence[ir.Value]) -> Excerpt:
        """The nodes that some values need."""
        lowering = self._replayer.lowering
        live, needed = set(outputs), []
        for node in reversed(self._replayer.program.model.graph):
            if any(v in live and lowering.constant(v) is None for v in node.outputs):
                needed.append(node)
                live.update(nodes.reads(node))
        names = [str(value.name) for value in outputs]
        results = self._replayer.session.run(names, self._task.feeds)
        return self._replayer.excerpt(needed[::-1], dict(zip(outputs, results, strict=True)))
