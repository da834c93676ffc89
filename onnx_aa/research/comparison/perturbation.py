"""Runs that stand in for another engine's rounding, and for its random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from onnx_aa.api.session import Session
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import DType, HostArray, Value
from onnx_aa.dispatch.parameters import Role
from onnx_aa.research.comparison.distance import FLOAT_DTYPES, sizes
from onnx_aa.research.watch import Watcher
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


def _is_float(x: Value) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype in FLOAT_DTYPES


def _holds_counts(x: HostArray) -> bool:
    """No engine rounds sums of small whole numbers, and models rely on that for their lengths."""
    limit = 1 / PRECISIONS[x.dtype].eps / 16
    parts = (x.flat[:_SAMPLE], x)  # The first mostly settles it.
    return all(((part == np.rint(part)) & (np.abs(part) <= limit)).all() for part in parts)


class Perturbed(Watcher):
    """Adds noise of the size of rounding at each node. Odd trials mirror the one before."""

    def __init__(self, session: Session, trial: int) -> None:
        super().__init__(session, host())
        self._generator = np.random.default_rng(trial // 2)
        self._sign = (-1) ** trial

    def compute(self, step: Step, *inputs: Value) -> Sequence[Value]:
        bound = step.bound
        if bound is None or step.kind is Kind.SHAPE:
            return step.run(*inputs)
        operator = bound.call.operator
        if operator.has_bodies and not operator.from_function_body:
            return step.run(*inputs)
        floats = list(filter(_is_float, inputs))
        is_exact = operator.op_type in _EXACT or all(map(_holds_counts, floats))
        results = step.run(*inputs) if is_exact else self._run_perturbed(step, bound.roles, inputs)
        terms = 0 if is_exact else max((x.size for x in floats), default=0)
        return [
            self._blur(y, operator.op_type, terms) if _is_float(y) and y.size else y
            for y in results
        ]

    def _run_perturbed(
        self, step: Step, roles: Sequence[Role], inputs: Sequence[Value]
    ) -> Sequence[Value]:
        perturbed = [
            self._perturb(x) if _is_float(x) and role is not Role.HOST else x
            for x, role in zip(inputs, roles, strict=False)
        ]
        results = step.run(*perturbed, *inputs[len(perturbed) :])
        if not any(_is_float(y) and np.isnan(y).any() for y in results):
            return results
        # Noise may leave an operator's domain, as with the 2 in (-3) ** 2, or the 1 in acos(1).
        # The NaN would spread, and the trial would tell nothing about any later value.
        return [
            np.where(np.isnan(y), plain, y) if _is_float(y) and y.shape == plain.shape else y
            for y, plain in zip(results, step.run(*inputs), strict=True)
        ]

    def _noise(self, x: HostArray, scale: HostArray | float) -> HostArray:
        unit = self._generator.random(x.shape, np.float32) * 2 - 1
        noisy = np.asarray(x + unit * (self._sign * scale), x.dtype)
        return noisy if np.isfinite(noisy).all() else np.where(np.isfinite(noisy), noisy, x)

    def _perturb(self, x: HostArray) -> HostArray:
        wide = x if x.itemsize > 2 else x.astype(np.float32)
        return self._noise(x, wide * PRECISIONS[x.dtype].noise)

    def _blur(self, y: HostArray, op_type: str, input_size: int) -> HostArray:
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


class Rigged(Watcher):
    """Every random draw comes out as one given number."""

    def __init__(self, session: Session, draw: int) -> None:
        super().__init__(session, host())
        self._draw = draw

    def compute(self, step: Step, *inputs: Value) -> Sequence[Value]:
        results = step.run(*inputs)
        if step.bound is None or not step.bound.call.operator.kernel.random:
            return results
        if step.bound.call.operator.op_type == "Dropout" and results[0] is inputs[0]:
            return results  # It is not training.
        return [None if y is None else np.full_like(y, self._draw) for y in results]
