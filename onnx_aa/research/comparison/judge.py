"""Decides whether two engines' results differ by more than rounding and chance explain.

A difference within a fixed tolerance is rounding. Past that, the model is run again with noise of
the size of rounding, and a difference is rounding if that noise moves the element about as far.
So cancellation and near-ties get the room that they need, and no other element does.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import ml_dtypes
import numpy as np
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import NUMPY_DTYPES, DType, HostArray, Value
from onnx_aa.dispatch.parameters import Role
from onnx_aa.load import ModelSource
from onnx_aa.load.nodes import all_nodes, node_name
from onnx_aa.research.comparison import distance
from onnx_aa.research.comparison.distance import (
    FLOAT_DTYPES,
    form,
    is_float,
    relative_error,
    sizes,
    tensors,
)
from onnx_aa.research.comparison.engines import Answer, Engine
from onnx_aa.research.comparison.excerpt import Excerpt
from onnx_aa.research.report import Divergence, DivergenceKind, Verdict
from onnx_aa.research.watch import Feeds, Watcher, program_of
from onnx_aa.runtime.plan import Kind, Step

_EXACT = frozenset(
    """
    Abs ArgMax ArgMin Binarizer BitCast Cast CastLike Ceil CenterCropPad Clip Compress Concat
    DepthToSpace Dropout Equal Expand Flatten Floor Gather GatherElements GatherND GlobalMaxPool
    Greater GreaterOrEqual Hardmax Identity Imputer IsInf IsNaN LabelEncoder Less LessOrEqual Max
    MaxPool MaxUnpool Min Mod Neg NonMaxSuppression NonZero OneHot OneHotEncoder Pad ReduceMax
    ReduceMin Relu Reshape ReverseSequence Round Shrink Sign Slice SpaceToDepth Split Squeeze
    ThresholdedRelu Tile TopK Transpose TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor
    Trilu Unique Unsqueeze Where
    """.split()  # noqa: SIM905
)
"""They move or compare their inputs without rounding them, so a tie has one right answer."""
_OF_UNIT_SCALE = frozenset(
    """
    BiasGelu Celu Cos Elu Erf FastGelu GRU Gelu LSTM LinearClassifier LogSoftmax Mish QuickGelu RNN
    SVMClassifier Selu Sigmoid Sin Softplus SoftmaxCrossEntropyLoss Swish Tanh TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor
    """.split()  # noqa: SIM905
)
"""Their usual formulas pass through values near 1, so that a tiny result has few correct digits."""
_LONGEST_SUM_ERROR = 4e-3
_SAMPLE = 4096


@dataclass(frozen=True)
class Precision:
    """What counts as rounding in one float type."""

    eps: float
    smallest: float
    """The absolute difference that never counts. Many engines flush subnormal numbers."""
    relative: float
    """The relative difference that never counts."""
    noise: float
    """The relative noise that a perturbed run puts on inputs."""
    near_one: float
    """The absolute noise that it puts on the results of formulas that pass through 1."""
    margin: float
    """By what factor a difference may exceed the effect of that noise."""

    @classmethod
    def of(cls, dtype: DType) -> Precision:
        info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
        eps = float(info.eps)
        if info.bits == 16:  # Halves are summed in float32, and 1% is only a few steps of theirs.
            flushed = max(4 * float(info.smallest_subnormal), 2e-37)
            return cls(eps, flushed, relative=2 * eps, noise=eps, near_one=eps / 4, margin=2)
        # Attributes are float32 even where the tensors are float64.
        relative = 1e-4 if info.bits == 32 else 1e-6
        return cls(eps, 16 * float(info.tiny), relative, noise=4 * eps, near_one=4 * eps, margin=16)


PRECISIONS = {dtype: Precision.of(dtype) for dtype in FLOAT_DTYPES}


def small_and_large(x: HostArray) -> tuple[float, float]:
    """The lowest decile and the largest of a sample of the nonzero magnitudes in a tensor."""
    # An odd step does not fall in with the rows, whose lengths are mostly even.
    sample = sizes(x.flat[:: x.size // _SAMPLE | 1])
    sample = np.sort(sample[sample > 0])
    return (float(sample[sample.size // 10]), float(sample[-1])) if sample.size else (0.0, 0.0)


def _holds_counts(x: HostArray) -> bool:
    """No engine rounds sums of small whole numbers, and models rely on that for their lengths."""
    limit = 1 / PRECISIONS[x.dtype].eps / 16
    parts = (x.flat[:_SAMPLE], x)  # The first mostly settles it.
    return all(((part == np.rint(part)) & (np.abs(part) <= limit)).all() for part in parts)


class Perturbation:
    """Adds noise of the size of rounding at each node. Odd trials mirror the one before."""

    def __init__(self, trial: int) -> None:
        self._generator = np.random.default_rng(trial // 2)
        self._sign = (-1) ** trial

    def compute(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        bound = step.bound
        if bound is None or step.kind is Kind.SHAPE:
            return step.run(*inputs)
        operator = bound.call.operator
        if operator.has_bodies and not operator.from_function_body:
            return step.run(*inputs)
        floats = list(filter(is_float, inputs))
        is_exact = operator.op_type in _EXACT or all(map(self._is_exact, floats))
        results = step.run(*inputs) if is_exact else self._run_perturbed(step, bound.roles, inputs)
        terms = 0 if is_exact else max((x.size for x in floats), default=0)
        return [
            self._add_inner_noise(y, operator.op_type, terms) if is_float(y) and y.size else y
            for y in results
        ]

    def _is_exact(self, x: HostArray) -> bool:
        return _holds_counts(x)

    def _run_perturbed(
        self, step: Step, roles: Sequence[Role], inputs: Sequence[Value]
    ) -> Sequence[Value]:
        perturbed = [
            self._perturb(x) if is_float(x) and role is not Role.HOST else x
            for x, role in zip(inputs, roles, strict=False)
        ]
        results = step.run(*perturbed, *inputs[len(perturbed) :])
        if not any(is_float(y) and np.isnan(y).any() for y in results):
            return results
        # Noise may leave an operator's domain, as with the 2 in (-3) ** 2, or the 1 in acos(1).
        # The NaN would spread, and the trial would tell nothing about any later value.
        return [
            np.where(np.isnan(y), plain, y) if is_float(y) and y.shape == plain.shape else y
            for y, plain in zip(results, step.run(*inputs), strict=True)
        ]

    def _noise(self, x: HostArray, scale: HostArray | float) -> HostArray:
        unit = self._generator.random(x.shape, np.float32) * 2 - 1
        noisy = np.asarray(x + unit * (self._sign * scale), x.dtype)
        return noisy if np.isfinite(noisy).all() else np.where(np.isfinite(noisy), noisy, x)

    def _perturb(self, x: HostArray) -> HostArray:
        wide = x if x.itemsize > 2 else x.astype(np.float32)
        return self._noise(x, wide * PRECISIONS[x.dtype].noise)

    def _add_inner_noise(self, y: HostArray, op_type: str, input_size: int) -> HostArray:
        """Add the errors that arise inside a node, which no noise on its inputs would show."""
        precision = PRECISIONS[y.dtype]
        if op_type in _OF_UNIT_SCALE:
            y = self._noise(y, precision.near_one)
        # Adding one term after another loses accuracy in proportion to their number.
        terms = input_size if op_type == "CumSum" else input_size // y.size
        loss = min(terms * min(precision.eps, 2**-23) / 4, _LONGEST_SUM_ERROR) / precision.margin
        if loss > precision.noise:
            y = self._noise(y, loss * np.maximum(np.abs(y), small_and_large(y)[0]))
        return y


class RoundingNoise(Perturbation):
    """Noise of the relative size `eps`, whatever type the run is in.

    It spares numbers of at most `exact_bits` significant bits, such as 0.5 or 6.
    """

    def __init__(self, trial: int, eps: float, exact_bits: int = 0) -> None:
        super().__init__(trial)
        self._eps, self._exact_bits = eps, exact_bits

    def _is_exact(self, x: HostArray) -> bool:
        return False

    def _perturb(self, x: HostArray) -> HostArray:
        digits = np.frexp(x)[0] * 2.0**self._exact_bits
        return self._noise(x, np.where(digits == np.rint(digits), 0, x * self._eps))

    def _add_inner_noise(self, y: HostArray, op_type: str, input_size: int) -> HostArray:
        return self._noise(y, self._eps) if op_type in _OF_UNIT_SCALE else y


def with_fixed_draw(draw: int, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
    """Return a step's results, with one given number for every random draw."""
    results = step.run(*inputs)
    if step.bound is None or not step.bound.call.operator.kernel.random:
        return results
    if step.bound.call.operator.op_type == "Dropout" and results[0] is inputs[0]:
        return results  # It is not training.
    return [None if y is None else np.full_like(y, draw) for y in results]


TRIALS = 16
_OUTLIER = 1000
"""A tensor's scale is at most this many times its small values. Anything larger is a mask."""


@dataclass
class _Mismatch:
    """The elements of one tensor that differ by more than the fixed tolerance."""

    positions: HostArray
    excess: HostArray
    margin: float
    noise: HostArray = field(init=False)

    def __post_init__(self) -> None:
        self.noise = np.zeros_like(self.excess)

    def add_noise(self, trial: HostArray, centre: HostArray) -> None:
        gaps = distance.gaps(trial.reshape(-1)[self.positions], centre.reshape(-1)[self.positions])
        self.noise = np.maximum(self.noise, np.nan_to_num(gaps, posinf=0))

    def count_beyond(self, factor: float = 1) -> int:
        return int(np.count_nonzero(self.excess > factor * self.margin * self.noise))

    @property
    def is_far_beyond(self) -> bool:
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

    def verdicts(self, one: Answer, other: Answer, investigate: bool = True) -> list[Verdict]:
        """One for each output. Without `investigate`, only the fixed tolerance applies."""
        engines = one.engine, other.engine
        any_float = any(engine.float_dtype is not None for engine in engines)
        lowered = self._lowered_dtype(engines, [*one.outputs, *other.outputs])
        verdicts: list[Verdict] = []
        mismatches: dict[int, dict[int, _Mismatch] | None] = {}
        for index, (a, b) in enumerate(zip(one.outputs, other.outputs, strict=True)):
            verdict: Verdict = "diverged"
            if form(a, any_float) == form(b, any_float):
                verdict, found = _against_tolerance(a, b, lowered)
                if found:
                    mismatches[index] = found
            elif form(a, any_float, shapes=False) == form(b, any_float, shapes=False):
                mismatches[index] = None  # Rounding or chance may have decided a size.
            verdicts.append(verdict)
        for index in [index for index in mismatches if index in self._random_outputs]:
            if mismatches.pop(index) is not None or not self._is_one_node:
                verdicts[index] = "random"
        if mismatches and investigate:
            for index in self._explained(mismatches, other.outputs, lowered):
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
        zeros, ones = (Watcher(session, partial(with_fixed_draw, draw)) for draw in (0, 1))
        operators = map(zeros.lowering.operator_of, all_nodes(program_of(session).model.graph))
        if not any(operator and operator.kernel.random for operator in operators):
            return set()
        try:
            runs = [zeros.run(self._feeds), ones.run(self._feeds)]
        except Error:
            return set(range(len(session.get_outputs())))
        columns = enumerate(zip(session.run(None, self._feeds), *runs, strict=True))
        return {i for i, (y, *rest) in columns if any(relative_error(y, x) for x in rest)}

    def _runs(self, dtype: DType | None) -> Iterator[Sequence[Value]]:
        """The float64 run, a plain one, and then perturbed ones."""
        if self.truth is not None:
            yield self.truth
        with suppress(Error):
            yield self._session(dtype).run(None, self._feeds)
        for trial in range(self._most_trials):
            with suppress(Error):  # Noise may take an index or a size out of range.
                yield Watcher(self._session(dtype), Perturbation(trial).compute).run(self._feeds)

    def _explained(
        self,
        mismatches: dict[int, dict[int, _Mismatch] | None],
        like: Sequence[Value],
        dtype: DType | None,
    ) -> Iterator[int]:
        centres: dict[int, Value] = {}
        for count, run in enumerate(self._runs(dtype)):
            for index, found in list(mismatches.items()):
                trial = run[index]
                if found is not None and not distance.has_same_shapes(trial, like[index]):
                    continue
                centre = centres.setdefault(index, trial)
                is_resized = not distance.has_same_shapes(trial, centre)
                if _is_explained(found, trial, centre) if found else is_resized:
                    del mismatches[index]
                    yield index
            every = (
                mismatch for found in mismatches.values() for mismatch in (found or {}).values()
            )
            if not mismatches or (
                self._is_one_node and count >= 3 and any(d.is_far_beyond for d in every)
            ):
                return


def _is_explained(mismatches: Mapping[int, _Mismatch], trial: Value, centre: Value) -> bool:
    """Add a trial's noise, and return whether it now explains every element."""
    trials, centres = tensors(trial), tensors(centre)
    for index, mismatch in mismatches.items():
        mismatch.add_noise(trials[index], centres[index])
    return not any(mismatch.count_beyond() for mismatch in mismatches.values())


def _against_tolerance(
    a: Value, b: Value, lowered: DType | None
) -> tuple[Verdict, dict[int, _Mismatch]]:
    mismatches, is_same = {}, True
    for index, (x, y) in enumerate(zip(tensors(a), tensors(b), strict=True)):
        if np.array_equal(x, y):
            continue
        relative, floor, margin = _tolerance(x, y, lowered)
        positions, excesses = [], []
        for start, gaps, magnitudes in distance.pieces(x, y):
            is_same = is_same and not gaps.any()
            excess = gaps - (relative * magnitudes + floor)
            beyond = np.flatnonzero(excess > 0)
            positions.append(start + beyond)
            excesses.append(excess[beyond])
        if any(map(len, positions)):
            mismatches[index] = _Mismatch(
                np.concatenate(positions), np.concatenate(excesses), margin
            )
    return "diverged" if mismatches else "same" if is_same else "rounding", mismatches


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


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:_LONGEST_MESSAGE]


def describe_difference(name: str | None, index: int, one: Answer, other: Answer) -> str:
    at, a, b = distance.largest_difference(one.outputs[index], other.outputs[index])
    return f'"{name}"{at} is {a:.200} on {one.engine.name} and {b:.200} on {other.engine.name}'


def divergence(
    kind: DivergenceKind,
    excerpt: Excerpt,
    one: Answer,
    other: Answer,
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
    expected = nearer.outputs if nearer and is_fit else None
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
        _case=partial(excerpt.case, expected),
    )


def failure(kind: DivergenceKind, excerpt: Excerpt, engine: str, error: Exception) -> Divergence:
    """The record for an engine that raised on an excerpt."""
    node = excerpt.nodes[-1] if excerpt.nodes else None
    return Divergence(
        kind=kind,
        node=node_name(node) if node else "",
        op_type=node.op_type if node else "",
        engine=engine,
        detail=describe_error(error),
        _case=excerpt.case,
    )
