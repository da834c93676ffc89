"""Recipes for operators that work element by element, or along axes."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from onnx_aa.core.value_types import HostArray
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.research.generation.draw import Draw, has_nan, is_finite, recipe, vary_attributes

_ON_INTEGERS = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}


@recipe("Abs Neg Ceil Floor Round Sign Not BitwiseNot IsInf IsNaN", exact=True)
@recipe("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh Erf")
@recipe("Exp Expm1 Log Log1p Reciprocal Sqrt Sigmoid")
def unary(d: Draw) -> None:
    x = d.tensor(0, d.shape(), special=True)
    vary_attributes(d, x.ndim)
    if d.op_type in ("Abs", "Neg"):
        d.mark_overflow(d.type(0), abs(x.astype(object)))
    d.mark("the sign of NaN", d.op_type == "Sign" and has_nan(x))
    d.mark("rounding to an integer type", d.op_type == "Erf" and d.type(0).is_integer())


@recipe("Relu LeakyRelu ThresholdedRelu Elu Selu Celu Gelu HardSigmoid HardSwish Mish Shrink")
@recipe("Softplus Softsign Swish SwiGLU GeGLU")
@recipe("Gelu QuickGelu", domain=MICROSOFT)
def activation(d: Draw) -> None:
    shape = d.shape()
    arrays = [d.tensor(index, shape, special=True) for index in range(len(d.signature.inputs))]
    vary_attributes(d, len(shape))
    d.maybe(approximate=d.pick("none", "tanh"))
    d.mark("NaN or infinity in an activation", not is_finite(*arrays))
    d.mark("rounding to an integer type", d.op_type == "Shrink" and d.type(0).is_integer())


@recipe("BiasGelu FastGelu", domain=MICROSOFT)
def biased_activation(d: Draw) -> None:
    x = d.tensor(0, d.shape(1))
    d.tensors(B=x.shape[-1:], bias=x.shape[-1:])


@recipe("PRelu")
def prelu(d: Draw) -> None:
    x = d.tensor("X", d.shape())
    d.tensor("slope", d.broadcastable(x.shape) if d.version >= 7 else d.pick(x.shape, ()))


@recipe("Clip", exact=True)
def clip(d: Draw) -> None:
    x = d.tensor(0, d.shape(), special=True)
    bounds = d.values(d.type(0), [2]).tolist()
    # Only the text of opset 13 says what happens if `min` is above `max`.
    low, high = bounds if d.version >= 13 and d.chance(0.2) else sorted(bounds)
    d.maybe(min=low, max=high)
    d.mark("NaN or infinity in Clip", not is_finite(x))


def operands(d: Draw, *bounds: float, special: bool = True) -> tuple[HostArray, HostArray]:
    """Give two inputs, and return them as they broadcast."""
    shape = d.shape()
    if not d.has("broadcast"):
        first, second = d.broadcastable(shape), d.broadcastable(shape)
        aligned = second
    elif d.chance():
        first = second = aligned = shape
    else:  # Before opset 7, the second shape is a run of the first that starts at `axis`.
        start = d.integer(0, len(shape))
        end = d.pick(len(shape), d.integer(start, len(shape)))
        first, second = shape, shape[start:end]
        aligned = second + [1] * (len(shape) - end)
        d.set(broadcast=1, axis=start if second and end < len(shape) else None)
    a = d.tensor(0, first, *bounds, special=special)
    b = d.tensor(1, second, *bounds, special=special)
    a, b = np.broadcast_arrays(a, b.reshape(aligned))
    return a, b


@recipe("And Or Xor BitwiseAnd BitwiseOr BitwiseXor StringConcat", exact=True)
@recipe("Equal Greater GreaterOrEqual Less LessOrEqual", exact=True)
@recipe("Add Sub Mul")
def binary(d: Draw) -> None:
    a, b = operands(d)
    if d.op_type in _ON_INTEGERS and d.type(0).is_integer():
        d.mark_overflow(d.type(0), _ON_INTEGERS[d.op_type](a.astype(object), b.astype(object)))


@recipe("Div Mod")
def division(d: Draw) -> None:
    type_ = d.type(0)
    a, b = operands(d)
    if type_.is_integer():
        d.flags("fmod")
        keeps_zeros = d.chance(0.15)
        if not keeps_zeros:
            d.inputs[1][d.inputs[1] == 0] = 3
        d.mark("integer division by zero", keeps_zeros and np.any(b == 0))
        d.mark("integer overflow", type_.min and np.any((a == type_.min) & (b == -1)))
    elif d.version >= 28:
        d.flags("fmod")
    else:
        d.set(fmod=1)


@recipe("Pow")
def power(d: Draw) -> None:
    base, exponent = d.type(0), d.type(1)
    if base.is_integer():
        x, y = operands(d, d.pick(0, 0, -3), 3, special=False)
        d.mark("a negative power of an integer", np.any(y < 0))
        d.mark("rounding to an integer type", np.any(y.astype(float) % 1))
    else:
        x, y = operands(d, special=not exponent.is_integer())
        d.mark("the root of minus infinity", np.any((x == -np.inf) & (y == 0.5)))


@recipe("BitShift", exact=True)
def bit_shift(d: Draw) -> None:
    _, amounts = operands(d, 0, 7)
    d.set(direction=d.pick("LEFT", "RIGHT"))
    d.mark("a shift past the width", d.version < 28 and np.any(amounts >= d.type(0).bitwidth))


@recipe("Max Min", exact=True)
@recipe("Sum Mean")
def variadic(d: Draw) -> None:
    shape, is_extreme = d.shape(), d.op_type in ("Max", "Min")
    for index in range(d.integer(1, 3)):
        x = d.tensor(index, d.broadcastable(shape) if d.version >= 8 else shape, special=True)
        d.mark("NaN in a maximum or minimum", is_extreme and has_nan(x))


@recipe("Where", exact=True)
def where(d: Draw) -> None:
    shape = d.shape()
    for index in range(3):
        d.tensor(index, d.broadcastable(shape), special=True)


@recipe("Dropout")
def dropout(d: Draw) -> None:
    d.tensor(0, d.shape())
    is_training = d.chance(0.3) and d.version not in (7, 10)
    d.some_outputs()
    d.set(is_test=int(not is_training))
    if is_training:
        ratio = d.pick(0.0, 0.5) if d.has("seed") else 0.0
        d.set(ratio=ratio, training_mode=True, seed=d.integer(0, 99))
        d.mark("random draws", ratio)
    else:
        d.maybe(ratio=0.25, training_mode=False)
    d.mark("the mask of Dropout before opset 12", d.outputs == 2 and d.version < 12)


@recipe("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")
def random(d: Draw) -> None:
    """Half of the distributions are so narrow that any generator lands within tolerance."""
    is_certain = d.chance()
    shape = d.shape(1, empty=False)
    spread, centre = 1e-9 if is_certain else 1.0, d.pick(-1.5, 0.0, 2.0)
    arguments: dict[str, Any] = {"mean": centre, "scale": spread, "shape": shape}
    if d.op_type == "Multinomial":
        logits = d.tensor(0, d.shape(2, 2, empty=False))
        logits[:, d.integer(0, logits.shape[1] - 1)] += 80 * is_certain
    elif d.op_type == "Bernoulli":
        d.set(input=d.rng.randint(0, 2, shape) if is_certain else d.rng.uniform(size=shape))
    elif d.signature.inputs:
        d.tensor(0, shape)
    d.set(**arguments, low=centre, high=centre + spread, seed=float(d.integer(0, 99)))
    d.set(dtype=d.output_type(), sample_size=d.integer(1, 3))
    d.mark("random draws", not is_certain)


@recipe("Affine Scale ScaledTanh ParametricSoftplus")
def scaling(d: Draw) -> None:
    d.tensor(0, d.shape())
    d.maybe(alpha=d.pick(0.5, -2.0), beta=d.pick(1.5, -0.25), scale=0.25)


@recipe("ImageScaler")
def image_scaler(d: Draw) -> None:
    x = d.tensor(0, d.shape(4, 4, empty=False))
    d.set(bias=d.floats(x.shape[1]))
    d.maybe(scale=0.25)


@recipe("Crop", exact=True)
def crop(d: Draw) -> None:
    d.tensor(0, [*d.shape(2, 2), *d.integers(2, 4, 6)], special=True)
    d.maybe(border=d.integers(4, 0, 2), scale=d.integers(2, 1, 2))


_ROUNDING = ("ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


@recipe("ReduceMax ReduceMin", exact=True)
@recipe("ReduceSum ReduceSumSquare ReduceProd ReduceMean ReduceL1 ReduceL2")
@recipe("ReduceLogSum ReduceLogSumExp")
def reduce(d: Draw) -> None:
    type_, shape = d.type(0), d.shape(0, 3)
    is_extreme = d.op_type in ("ReduceMax", "ReduceMin")
    bounds = {"ReduceLogSum": (0.5, 3), "ReduceProd": (-1.5, 1.5)}.get(d.op_type, ())
    x = d.tensor(0, shape, *bounds, special=is_extreme or not type_.is_integer())
    d.maybe(axes=d.axes(x.ndim) or None)
    d.flags("keepdims noop_with_empty_axes")
    d.slack = 4
    d.mark("NaN in a maximum or minimum", is_extreme and has_nan(x))
    d.mark("rounding to an integer type", type_.is_integer() and d.op_type in _ROUNDING)
    d.mark("the mean of nothing", d.op_type == "ReduceMean" and not x.size)
    d.mark("NaN or infinity in a sum of exponentials", "Exp" in d.op_type and not is_finite(x))


@recipe("ArgMax ArgMin", exact=True)
def arg_extreme(d: Draw) -> None:
    shape = d.shape(1)
    d.maybe(axis=d.axis(len(shape)))
    d.flags("keepdims select_last_index")
    shape[d.get("axis")] = d.integer(1, 5)
    d.mark("NaN in a maximum or minimum", has_nan(d.tensor(0, shape, special=True)))


@recipe("TopK", exact=True)
def top_k(d: Draw) -> None:
    shape = d.shape(1)
    d.maybe(axis=d.axis(len(shape)))
    d.flags("largest")
    size = shape[d.get("axis")] = d.integer(1, 6)
    k = d.integer(1, size)
    d.set(k=k, K=[k], sorted=int(d.chance(0.9)))
    d.mark("NaN in a maximum or minimum", has_nan(d.tensor(0, shape, special=True)))
    d.mark("the order of unsorted results", d.get("sorted") == 0)


@recipe("CumSum CumProd LogCumSumExp")
def cumulative(d: Draw) -> None:
    x = d.tensor(0, d.shape(1))
    d.set(axis=d.axis(x.ndim))
    d.flags("exclusive reverse")


@recipe("Softmax LogSoftmax Hardmax LpNormalization")
def along_an_axis(d: Draw) -> None:
    x = d.tensor(0, d.shape(1), special=d.op_type != "LpNormalization")
    if x.ndim == 1 or d.chance(0.7):
        d.set(axis=d.axis(x.ndim))
    d.maybe(p=d.integer(1, 2))
    d.mark("NaN or infinity in a normalised row", not is_finite(x))


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def loss(d: Draw) -> None:
    batch, classes, *rest = d.shape(2, 4, empty=False)
    d.tensor(0, [batch, classes, *rest])
    labels = d.tensor(1, [batch, *rest], 0, classes - 1)
    d.tensors(0.5, 2, weight=[classes], weights=[classes])
    d.maybe(reduction=d.pick("none", "sum", "mean"), ignore_index=d.pick(-100, 0, classes))
    if d.get("ignore_index") is not None:
        labels[d.rng.uniform(size=labels.shape) < 0.2] = d.get("ignore_index")
    d.some_outputs()
    d.slack = 4
    is_all_ignored = np.all(labels == d.get("ignore_index"))
    d.mark("the mean of nothing", d.get("reduction") == "mean" and is_all_ignored)


@recipe("Unique", exact=True)
def unique(d: Draw) -> None:
    shape = d.shape(1, 3)
    pool = d.values(d.type(0), [3], special=True)
    x = d.inputs[0] = pool[d.rng.randint(3, size=shape)]
    d.maybe(axis=d.axis(x.ndim))
    d.flags("sorted")
    d.some_outputs()
    d.mark("whether NaN equals NaN", has_nan(x))
    d.mark("the order of complex numbers", x.dtype.kind == "c" and d.get("sorted"))
    d.mark("whether empty slices are equal", not x.size and d.get("axis") is not None)
