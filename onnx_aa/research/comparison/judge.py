"""Decides whether two engines' results differ by more than rounding and chance explain.

A difference within a fixed tolerance is rounding. Past that, the model is run again with noise of
the size of rounding, and a difference is rounding if that noise moves the element about as far.
So cancellation and near-ties get the room that they need, and no other element does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import NUMPY_DTYPES, DType, HostArray, Value
from onnx_aa.load import ModelSource
from onnx_aa.load.nodes import all_nodes, node_name
from onnx_aa.research.comparison import distance
from onnx_aa.research.comparison.distance import (
    FLOAT_DTYPES,
    form,
    largest_difference,
    relative_error,
    tensors,
)
from onnx_aa.research.comparison.engines import Engine, Feeds
from onnx_aa.research.comparison.excerpt import Excerpt
from onnx_aa.research.comparison.perturbation import PRECISIONS, Perturbed, Rigged, small_and_large
from onnx_aa.research.report import VERDICTS, Case, Divergence, DivergenceKind, Verdict
from onnx_aa.research.watch import program_of

TRIALS = 16
_OUTLIER = 1000
"""A tensor's scale is at most this many times its small values. Anything larger is a mask."""


@dataclass(frozen=True)
class Side:
    """What one engine gave."""

    engine: Engine
    outputs: Sequence[Value]


@dataclass
class _Doubt:
    """The elements of one tensor that differ by more than the fixed tolerance."""

    positions: HostArray
    excess: HostArray
    margin: float
    noise: HostArray = field(init=False)

    def __post_init__(self) -> None:
        self.noise = np.zeros_like(self.excess)

    def weigh(self, trial: HostArray, centre: HostArray) -> None:
        gaps = distance.gaps(trial.reshape(-1)[self.positions], centre.reshape(-1)[self.positions])
        self.noise = np.maximum(self.noise, np.nan_to_num(gaps, posinf=0))

    def count_beyond(self, factor: float = 1) -> int:
        return int(np.count_nonzero(self.excess > factor * self.margin * self.noise))

    @property
    def is_hopeless(self) -> bool:
        """More trials would not raise the noise of so many elements tenfold."""
        return self.margin > 1 and self.count_beyond(10) >= max(16, self.positions.size // 2)


class Judge:
    """For one model and its feeds. Its own runs use the portable kernels on NumPy."""

    def __init__(
        self,
        model: ModelSource,
        feeds: Feeds,
        options: Mapping[str, Any],
        *,
        is_one_node: bool = False,
        trials: int = TRIALS,
    ) -> None:
        self._model, self._feeds, self._options = model, feeds, options
        self._is_one_node, self._most_trials = is_one_node, trials
        self._sessions: dict[DType | None, Session] = {}

    @cached_property
    def truth(self) -> list[Value] | None:
        """The outputs in float64, if the model can run in it."""
        with suppress(Error):
            return self._session(np.dtype(np.float64)).run(None, self._feeds)
        return None

    def verdicts(self, one: Side, other: Side, investigate: bool = True) -> list[Verdict]:
        """One for each output. Without `investigate`, only the fixed tolerance applies."""
        engines = one.engine, other.engine
        any_float = any(engine.float_dtype is not None for engine in engines)
        lowered = self._lowered_dtype(engines, [*one.outputs, *other.outputs])
        verdicts: list[Verdict] = []
        doubts: dict[int, dict[int, _Doubt] | None] = {}
        for index, (a, b) in enumerate(zip(one.outputs, other.outputs, strict=True)):
            verdict: Verdict = "diverged"
            if form(a, any_float) == form(b, any_float):
                verdict, found = _against_tolerance(a, b, lowered)
                if found:
                    doubts[index] = found
            elif form(a, any_float, shapes=False) == form(b, any_float, shapes=False):
                doubts[index] = None  # Rounding or chance may have decided a size.
            verdicts.append(verdict)
        for index in [index for index in doubts if index in self._random_outputs]:
            if doubts.pop(index) is not None or not self._is_one_node:
                verdicts[index] = "random"
        if doubts and investigate:
            for index in self._explained(doubts, other.outputs, lowered):
                verdicts[index] = "rounding"
        return verdicts

    def _lowered_dtype(self, engines: Sequence[Engine], outputs: Sequence[Value]) -> DType | None:
        """The type that one of the engines computes in, if it is coarser than the model's."""
        types = [e.float_dtype for e in engines if e.float_dtype not in (None, DataType.DOUBLE)]
        types += [DataType.FLOAT for engine in engines if DataType.DOUBLE in engine.narrowed]
        if not types:
            return None
        coarsest = max((NUMPY_DTYPES[t] for t in types if t), key=lambda d: PRECISIONS[d].eps)
        has_doubles = any(x.dtype == np.float64 for x in tensors([*self._feeds.values(), *outputs]))
        return coarsest if coarsest != np.float32 or has_doubles else None

    def _session(self, dtype: DType | None) -> Session:
        if dtype not in self._sessions:
            name = None if dtype is None else dtype.name
            self._sessions[dtype] = Session(
                self._model, host(), optimize=False, native=False, float_dtype=name, **self._options
            )
        return self._sessions[dtype]

    @cached_property
    def _random_outputs(self) -> set[int]:
        """Those that change with the random draws. Noise that is scaled by zero changes none."""
        session = self._session(None)
        zeros = Rigged(session, 0)
        operators = map(zeros.lowering.operator_of, all_nodes(program_of(session).model.graph))
        if not any(operator and operator.kernel.random for operator in operators):
            return set()
        try:
            runs = [zeros.run(self._feeds), Rigged(session, 1).run(self._feeds)]
        except Error:
            return set(range(len(session.get_outputs())))
        columns = enumerate(zip(session.run(None, self._feeds), *runs, strict=True))
        return {i for i, (y, *rest) in columns if any(distance.relative_error(y, x) for x in rest)}

    def _runs(self, dtype: DType | None) -> Iterator[Sequence[Value]]:
        """The float64 run, a plain one, and then perturbed ones."""
        if self.truth is not None:
            yield self.truth
        with suppress(Error):
            yield self._session(dtype).run(None, self._feeds)
        for trial in range(self._most_trials):
            with suppress(Error):  # Noise may take an index or a size out of range.
                yield Perturbed(self._session(dtype), trial).run(self._feeds)

    def _explained(
        self,
        doubts: dict[int, dict[int, _Doubt] | None],
        like: Sequence[Value],
        dtype: DType | None,
    ) -> Iterator[int]:
        centres: dict[int, Value] = {}
        for count, run in enumerate(self._runs(dtype)):
            for index, found in list(doubts.items()):
                trial = run[index]
                if found is not None and not _same_shapes(trial, like[index]):
                    continue
                centre = centres.setdefault(index, trial)
                if _weigh(found, trial, centre) if found else not _same_shapes(trial, centre):
                    del doubts[index]
                    yield index
            every = (doubt for found in doubts.values() for doubt in (found or {}).values())
            if not doubts or (
                self._is_one_node and count >= 3 and any(d.is_hopeless for d in every)
            ):
                return


def _same_shapes(a: Value, b: Value) -> bool:
    return form(a, any_float=True) == form(b, any_float=True)


def _weigh(doubts: Mapping[int, _Doubt], trial: Value, centre: Value) -> bool:
    """Add a trial's noise, and say whether there is now enough to explain every element."""
    trials, centres = tensors(trial), tensors(centre)
    for index, doubt in doubts.items():
        doubt.weigh(trials[index], centres[index])
    return not any(doubt.count_beyond() for doubt in doubts.values())


def _against_tolerance(
    a: Value, b: Value, lowered: DType | None
) -> tuple[Verdict, dict[int, _Doubt]]:
    doubts, is_same = {}, True
    for index, (x, y) in enumerate(zip(tensors(a), tensors(b), strict=True)):
        if np.array_equal(x, y):
            continue
        relative, floor, margin = _tolerance(x, y, lowered)
        positions, excesses = [], []
        for start, gaps, sizes in distance.pieces(x, y):
            is_same = is_same and not gaps.any()
            excess = gaps - (relative * sizes + floor)
            beyond = np.flatnonzero(excess > 0)
            positions.append(start + beyond)
            excesses.append(excess[beyond])
        if any(map(len, positions)):
            doubts[index] = _Doubt(np.concatenate(positions), np.concatenate(excesses), margin)
    return "diverged" if doubts else "same" if is_same else "rounding", doubts


def _tolerance(x: HostArray, y: HostArray, lowered: DType | None) -> tuple[float, float, float]:
    """The relative and the absolute tolerance, and the margin on noise. Only floats have any."""
    if y.dtype not in FLOAT_DTYPES:
        return 0, 0, 1
    dtypes = [x.dtype, y.dtype, y.dtype if lowered is None else lowered]
    precision = max((PRECISIONS[dtype] for dtype in dtypes), key=lambda p: p.eps)
    small, large = small_and_large(y)
    floor = precision.relative * small + precision.eps * min(large, _OUTLIER * small)
    return precision.relative, floor + precision.smallest, precision.margin


_LONGEST_MESSAGE = 600


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS.index, default="same")


def error_between(a: Sequence[Value], b: Sequence[Value]) -> float:
    """The largest relative error among a node's outputs."""
    return max(map(relative_error, a, b), default=0.0)


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_LONGEST_MESSAGE]


def describe_difference(name: str | None, index: int, one: Side, other: Side) -> str:
    at, a, b = largest_difference(one.outputs[index], other.outputs[index])
    return f'"{name}"{at} is {a:.200} on {one.engine.name} and {b:.200} on {other.engine.name}'


def _case(excerpt: Excerpt, outputs: Sequence[Value]) -> Case:
    part = excerpt.faithful()
    return part.model, part.feeds(excerpt.inputs), outputs


def divergence(
    kind: DivergenceKind,
    excerpt: Excerpt,
    one: Side,
    other: Side,
    index: int,
    truth: Sequence[Value] | None,
) -> Divergence:
    """The record for the last node of an excerpt, where two sides differ in one output."""
    node, sides = excerpt.nodes[-1], (other, one)
    errors = {s.engine.name: relative_error(s.outputs[index], truth[index]) for s in sides if truth}
    is_decided = len(set(errors.values())) > 1
    nearer = min(sides, key=lambda side: errors[side.engine.name]) if is_decided else None
    # A side with another float type does not give the types that the saved model declares.
    is_fit = nearer is not None and nearer.engine.float_dtype is None
    expected = nearer.outputs if nearer and is_fit else list(excerpt.outputs.values())
    return Divergence(
        kind=kind,
        node=node_name(node),
        op_type=node.op_type,
        engine=one.engine.name,
        baseline=other.engine.name,
        error=relative_error(one.outputs[index], other.outputs[index]),
        detail=describe_difference(list(excerpt.outputs)[index].name, index, one, other),
        float64_errors=errors,
        nearer=nearer.engine.name if nearer else None,
        _case=partial(_case, excerpt, expected),
    )


def failure(kind: DivergenceKind, excerpt: Excerpt, engine: str, message: str) -> Divergence:
    """The record for an engine that raised on an excerpt."""
    node = excerpt.nodes[-1] if excerpt.nodes else None
    return Divergence(
        kind=kind,
        node=node_name(node) if node else "",
        op_type=node.op_type if node else "",
        engine=engine,
        detail=message,
        _case=partial(_case, excerpt, list(excerpt.outputs.values())),
    )
