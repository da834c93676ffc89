"""Compares the engines' runs of the whole model, in which their graph optimisers take part."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnx_aa.api.session import Session
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import Value
from onnx_aa.load import nodes
from onnx_aa.research.comparison.distance import relative_error
from onnx_aa.research.comparison.engines import Engine, Feeds, Subject
from onnx_aa.research.comparison.excerpt import Excerpt
from onnx_aa.research.comparison.judge import (
    Judge,
    Side,
    describe_difference,
    describe_error,
    divergence,
    failure,
)
from onnx_aa.research.comparison.replay import Replayer
from onnx_aa.research.comparison.shrinking import Fails, shrink
from onnx_aa.research.report import Case, Divergence, OutputResult, Result

_TRIALS_IN_SEARCH = 4


class WholeRuns:
    def __init__(
        self,
        subject: Subject,
        session: Session,
        replayer: Replayer,
        options: Mapping[str, Any],
        progress: Callable[[str], None],
    ) -> None:
        self._subject, self._session, self._replayer = subject, session, replayer
        self._options, self._progress = options, progress
        self._model = replayer.program.model
        self._values = list(self._model.graph.outputs)
        self._judge = Judge(self._model, subject.feeds, options)
        self.outputs = [OutputResult(name, {}, {}) for name in subject.output_names]
        self.divergences: list[Divergence] = []
        self.failures: list[Divergence] = []

    def compare(self, engines: Sequence[Engine]) -> None:
        like = [self._replayer.shared(value) for value in self._values]
        baseline: Side | None = None
        for engine in engines:
            self._progress(f"the whole model on {engine.name}")
            try:
                results = engine.run_whole(self._subject)
                side = Side(engine, engine.tidy(results, self._subject.output_names, like))
            except Exception as error:
                self._fail(engine, error)
                continue
            truths = self._judge.truth or ()
            for output, y, truth in zip(self.outputs, side.outputs, truths, strict=False):
                output.float64_errors[engine.name] = relative_error(y, truth)
            if baseline is None:
                baseline = side
            else:
                self._weigh(side, baseline)
        for index, output in enumerate(self.outputs):
            if any(result.verdict == "random" for result in output.results.values()):
                self.outputs[index] = replace(output, float64_errors={})

    def _fail(self, engine: Engine, error: Exception) -> None:
        message = describe_error(error)
        for output in self.outputs:
            output.results[engine.name] = Result("failed", detail=message)
        if engine.name not in self._replayer.failures:
            excerpt = self._excerpt(self._values)
            found = failure("whole-model failure", excerpt, engine.name, message)
            fails = partial(self._raises, engine, type(error))
            self.failures.append(replace(found, _case=partial(self._shrunk, found, fails, None)))

    def _weigh(self, one: Side, other: Side) -> None:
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
            self.divergences.append(self._locate(verdicts.index("diverged"), one, other))

    def _locate(self, index: int, one: Side, other: Side) -> Divergence:
        """Bisect for the earliest value that is wrong when the model is cut off after it."""
        value, truth = self._values[index], self._judge.truth
        sides = [Side(side.engine, [side.outputs[index]]) for side in (one, other)]
        excerpt = self._excerpt([value])
        record = partial(divergence, "whole model")
        found = record(excerpt, sides[0], sides[1], 0, truth and [truth[index]])
        suspects, cleared = list(excerpt.nodes[:-1]), set[ir.Node]()
        while suspects:
            self._progress(f"searching {len(suspects):,} nodes for the fault of {one.engine.name}")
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
            model, feeds = shrink(model, feeds, fails, limits=self._subject.limits)
            return model, feeds, self._run_other(nearer, model, feeds)

    def _run_other(
        self, engine: Engine | None, model: onnx.ModelProto, feeds: Feeds
    ) -> list[Value]:
        """Without an engine, the model runs as written on NumPy."""
        like = Session(model, host(), optimize=False, **self._options).run(None, feeds)
        if engine is None:
            return like
        names = [output.name for output in model.graph.output]
        results = engine.run_other(Subject(model, feeds, names, self._subject.limits))
        return engine.tidy(results, names, like)

    def _diverge(self, engines: Sequence[Engine], model: onnx.ModelProto, feeds: Feeds) -> bool:
        with suppress(Exception):
            one, other = (Side(engine, self._run_other(engine, model, feeds)) for engine in engines)
            judge = Judge(model, feeds, self._options, trials=_TRIALS_IN_SEARCH)
            return "diverged" in judge.verdicts(one, other)
        return False

    def _raises(
        self, engine: Engine, kind: type[Exception], model: onnx.ModelProto, feeds: Feeds
    ) -> bool:
        self._run_other(None, model, feeds)  # A model that we refuse too shows nothing.
        try:
            self._run_other(engine, model, feeds)
        except Exception as error:
            return type(error) is kind
        return False

    def _probe(self, excerpt: Excerpt, *engines: Engine) -> Divergence | None:
        names, like = [str(v.name) for v in excerpt.outputs], list(excerpt.outputs.values())
        with suppress(Exception):  # An engine that cannot run this part tells nothing about it.
            one, other = (
                Side(engine, engine.tidy(engine.run_part(excerpt, self._subject), names, like))
                for engine in engines
            )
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
        for node in reversed(self._model.graph):
            if any(v in live and lowering.constant(v) is None for v in node.outputs):
                needed.append(node)
                live.update(nodes.reads(node))
        needed.reverse()
        made = {value for node in needed for value in node.outputs}
        read = [*(value for node in needed for value in nodes.reads(node)), *outputs]
        inputs = {value: self._replayer.shared(value) for value in read if value not in made}
        results = self._session.run([str(value.name) for value in outputs], self._subject.feeds)
        return Excerpt(
            self._model, lowering, needed, inputs, dict(zip(outputs, results, strict=True))
        )
