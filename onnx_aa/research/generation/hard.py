"""Recipes for hard cases: large and tiny values, a large common offset, and long axes.

Each problem is well conditioned, or says by `slack` how large the terms are that cancel. So a
careful kernel stays within a few units in the last place (ULPs), and a naive one does not.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.value_types import HALVES, NUMPY_DTYPES, HostArray
from onnx_aa.research.generation.draw import Draw, Recipe, limits, vary_attributes
from onnx_aa.research.generation.windows import convolution_shapes

HARD_RECIPES: dict[str, Recipe] = {}
UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu HardSigmoid
    HardSwish LeakyRelu Log Log1p Mish Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus
    Softsign Sqrt Swish Tan Tanh
"""
REDUCTIONS = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare CumSum GlobalAveragePool GlobalLpPool
"""
NORMALIZATIONS = """
    BatchNormalization GroupNormalization InstanceNormalization LayerNormalization LogSoftmax
    LpNormalization MeanVarianceNormalization RMSNormalization Softmax
"""
_ROUNDED_EXPONENT = 128
"""ULPs where exp takes a rounded argument: half a step of 80 is 64 steps of the result."""


def _hard(names: str) -> Callable[[Recipe], Recipe]:
    def register(function: Recipe) -> Recipe:
        HARD_RECIPES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _give(d: Draw, x: HostArray, position: int = 0) -> None:
    d.inputs[position] = x.astype(NUMPY_DTYPES[d.type(position)])


def _signs(d: Draw, shape: Sequence[int]) -> HostArray:
    return np.asarray(d.rng.choice([-1.0, 1.0], shape))


def _magnitudes(d: Draw, low: float, high: float, shape: Sequence[int]) -> HostArray:
    """Each power of two between the bounds is as likely as another."""
    return np.asarray(np.exp(d.rng.uniform(np.log(low), np.log(high), shape)))


def _long(d: Draw) -> int:
    """More ones than a half can count, and no multiple of a vector's width."""
    return d.pick(4099, 12289)


def _offset(d: Draw) -> float:
    """A common offset, beside which values of about 1 keep some digits."""
    return d.pick(-1, 1) * (16.0 if d.type(0) in HALVES else 4096.0)


@_hard(UNARY)
def unary(d: Draw) -> None:
    eps, tiny, most = limits(d.type(0))
    row = [48]
    sizes = [
        _magnitudes(d, tiny * 16, 1, row),
        _magnitudes(d, eps, 1, row),
        d.rng.uniform(0, 8, row),
        d.rng.uniform(8, 120, row),
        _magnitudes(d, 100, most / 16, row),
        1 + _signs(d, row) * _magnitudes(d, eps, 0.5, row),
        np.log(most) + d.rng.uniform(-2, 2, row),  # Where exp overflows.
        np.resize([0.5 - eps / 4, 0.5, 1.5, 2.5, 1 / eps + 1, 0.5 / eps + 0.5], row),
    ]
    _give(d, np.stack(sizes) * _signs(d, [len(sizes), *row]))
    vary_attributes(d, 2)
    d.maybe(approximate=d.pick("none", "tanh"))
    if d.op_type in ("Swish", "Celu"):
        d.ulps = _ROUNDED_EXPONENT
    if d.op_type in ("Gelu", "HardSigmoid", "HardSwish"):  # Their definitions cancel below zero.
        d.slack, d.precision = 1, DataType.FLOAT


@_hard("Div Mod Pow")
def binary(d: Draw) -> None:
    _, tiny, most = limits(d.type(0))
    d.type(1, [d.type(0)])
    row = [64]
    if d.op_type == "Pow":
        bases = _magnitudes(d, tiny**0.25, most**0.25, row) * _signs(d, row)
        _give(d, bases)
        _give(d, np.where(bases < 0, d.rng.randint(-3, 4, row), d.rng.uniform(-3, 3, row)), 1)
        return
    for position in range(2):
        _give(d, _magnitudes(d, tiny**0.45, most**0.45, row) * _signs(d, row), position)
    d.set(fmod=1)


def _terms(d: Draw) -> HostArray:
    """Two rows of positive terms: nothing cancels, so their sum has all its digits."""
    _, tiny, most = limits(d.type(0))
    # Like terms all round the same way, so a long sum drifts. No oracle is finer than float64.
    if d.chance(0.4) and d.type(0) != DataType.DOUBLE:
        return np.asarray(np.full((2, _long(d)), 0.1) * d.rng.uniform(1, 2, (2, 1)))
    terms = d.rng.uniform(1, 2, (2, d.integer(5, 9)))
    if d.op_type in ("ReduceSumSquare", "CumSum"):
        return np.asarray(terms * [[most**0.5 / 16], [tiny**0.5 * 16]])
    is_sum = d.op_type in ("ReduceSum", "ReduceL1", "GlobalLpPool")
    return np.asarray(terms * [[most / (32 if is_sum else 4)], [tiny**0.75]])


def _along_rows(d: Draw, rows: HostArray) -> int:
    """Give the rows, or the same as columns, and return their axis."""
    axis = d.integer(0, 1)
    _give(d, np.ascontiguousarray(rows if axis else rows.T))
    return axis


@_hard("ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum CumSum")
@_hard("ReduceMax ReduceMin")
def total(d: Draw) -> None:
    sign = 1 if d.op_type == "ReduceLogSum" else d.pick(-1, 1)
    axis = _along_rows(d, _terms(d) * sign)
    d.set(axes=[axis], axis=axis)
    d.flags("keepdims exclusive reverse")
    d.ulps = 64


@_hard("GlobalAveragePool GlobalLpPool")
def global_pool(d: Draw) -> None:
    _give(d, _terms(d)[None, :, :, None])
    d.maybe(p=d.integer(1, 3))
    d.ulps = 64


@_hard("ReduceProd")
def product(d: Draw) -> None:
    _, _, most = limits(d.type(0))
    factors = _magnitudes(d, most**-0.1, most**0.1, [2, 8]) * _signs(d, [2, 8])
    d.set(axes=[_along_rows(d, factors)])


def _logits(d: Draw) -> HostArray:
    """Three rows: far above zero, far below it, and spread widely."""
    _, _, most = limits(d.type(0))
    far = d.pick(100.0, 1000.0, most / 4)
    rows = d.rng.uniform(-1, 1, (3, _long(d) if d.chance(0.2) else d.integer(3, 9)))
    d.ulps = _ROUNDED_EXPONENT
    return np.asarray(rows * [[2], [2], [d.pick(20, 100, 1000)]] + [[far], [-far], [0]])


@_hard("Softmax LogSoftmax ReduceLogSumExp")
def exponentials(d: Draw) -> None:
    if d.op_type != "ReduceLogSumExp" and d.version < 13:
        _give(d, _logits(d))
    else:
        axis = _along_rows(d, _logits(d))
        d.set(axis=axis, axes=[axis])
    d.slack = float(d.op_type != "Softmax")  # The logarithm is of a sum that holds a 1.


@_hard("SoftmaxCrossEntropyLoss")
def cross_entropy(d: Draw) -> None:
    logits = _logits(d)
    _give(d, logits)
    d.tensor(1, [3], 0, logits.shape[1] - 1)
    d.set(reduction="none")
    d.slack = 1


def _samples(d: Draw, shape: Sequence[int], *, may_shift: bool = True) -> None:
    """Give values whose deviation is small beside their mean, or beside epsilon, or is huge."""
    x = d.rng.uniform(0.5, 1.5, shape) * np.resize([1, -1], shape)
    kind = d.pick("offset" if may_shift else "huge", "huge", "tiny")
    d.slack, d.precision = 2, DataType.FLOAT
    if kind == "offset":
        offset = _offset(d)
        x += offset
        d.slack = max(2, abs(offset) / 4)  # The mean is rounded to a step of the offset.
    else:  # By default, the statistics of float64 may be computed in float32.
        most = min(limits(d.type(0))[2], limits(DataType.FLOAT)[2])
        x *= 4 * most**0.5 if kind == "huge" else 2e-3
    _give(d, x)


def _width(d: Draw) -> int:
    return d.pick(6, 34, 770)


@_hard("LayerNormalization RMSNormalization LpNormalization")
def row_normalization(d: Draw) -> None:
    width = _width(d)
    _samples(d, [3, width], may_shift=d.op_type == "LayerNormalization")
    if d.op_type == "LpNormalization":
        d.slack, d.precision = 0, DataType.DOUBLE
    else:
        d.type(1, [d.type(0)])
    d.tensors(-1, 1, Scale=[width], scale=[width], B=[width])
    d.maybe(epsilon=1e-3, p=d.integer(1, 2))


@_hard("InstanceNormalization GroupNormalization MeanVarianceNormalization BatchNormalization")
def channel_normalization(d: Draw) -> None:
    _samples(d, [2, 2, 1, _width(d)])
    d.tensors(-1, 1, scale=[2], B=[2], bias=[2], mean=[2], input_mean=[2])
    d.tensors(1e-4, 1e-3, var=[2], input_var=[2])
    d.set(num_groups=2, is_test=1, consumed_inputs=[0, 0, 0, 1, 1] if d.has("var") else None)
    if d.op_type != "BatchNormalization":
        return
    # Stored statistics leave the values as large as they were, and their type may not hold them.
    mean = d.inputs[3].astype(np.float64)[:, None, None]
    _give(d, mean + d.rng.uniform(-0.02, 0.02, d.inputs[0].shape))
    d.slack = 32  # Engines fold the mean, divided by a deviation of 0.01, into the bias.


@_hard("MatMul Gemm Conv")
def long_product(d: Draw) -> None:
    """Positive terms, so that a narrow accumulator or rounded factors show."""
    if d.op_type == "Conv":
        first, second = convolution_shapes(d)
        depth = d.pick(1, 19)
        first[:2], second[1] = (1, first[1] * depth), second[1] * depth
        d.tensors(0.5, 1, B=second[:1])
        if d.choice:  # Only a stride beyond the window leaves the answer open.
            d.choice, d.attributes["strides"] = None, [1] * (len(first) - 2)
    else:
        inner = d.pick(3, 515)
        d.flags("transA transB")
        d.maybe(alpha=3.0, beta=0.5)
        first = [inner, 2] if d.get("transA") else [2, inner]
        second = [3, inner] if d.get("transB") else [inner, 3]
        d.tensors(0.5, 1, C=[2, 3])
    for position, shape in enumerate([first, second]):
        _give(d, d.rng.uniform(0.5, 1, shape), position)
    d.ulps = 64
