"""Recipes for operators that work element by element, or along axes."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS, HostArray
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.research.generation.draw import Draw, has_nan, is_finite, recipe, vary_attributes

_ON_INTEGERS = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_COMPARING = ("Relu", "ThresholdedRelu", "Celu", "HardSigmoid", "Shrink")
_PIECEWISE = (*_COMPARING, "LeakyRelu", "Elu", "Selu", "Softplus")


@recipe("Abs Neg Ceil Floor Round Sign Not BitwiseNot IsInf IsNaN", exact=True)
@recipe("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Sin Sinh Tan Tanh Erf")
@recipe("Exp Expm1 Log Log1p Reciprocal Sqrt Sigmoid")
def unary(d: Draw) -> None:
    x = d.tensor(0, d.shape(), special=True)
    vary_attributes(d, x.ndim)
    if d.op_type in ("Abs", "Neg") and x.dtype.kind == "i":
        x[x == d.type(0).min] += d.chance(0.7)
        d.mark("integer overflow", np.any(x == d.type(0).min))
    d.mark("the sign of NaN", d.op_type == "Sign" and has_nan(x))
    d.mark("rounding to an integer type", d.op_type == "Erf" and d.type(0).is_integer())


@recipe("Relu LeakyRelu ThresholdedRelu Elu Selu Celu Gelu HardSigmoid HardSwish Mish Shrink")
@recipe("Softplus Softsign Swish SwiGLU GeGLU")
@recipe("Gelu QuickGelu", domain=MICROSOFT)
def activation(d: Draw) -> None:
    shape = d.shape()
    # An infinite second factor would show whether a tiny gate has underflowed.
    arrays = [d.tensor(i, shape, special=not i) for i in range(len(d.signature.inputs))]
    vary_attributes(d, len(shape))
    d.maybe(approximate=d.pick("none", "tanh"))
    if d.focus.values != "plain" and (threshold := d.get("lambd") or d.get("alpha")):
        d.plant(arrays[0], [np.float32(threshold), -np.float32(threshold)], 0.1)
    d.mark("NaN in a comparison", d.op_type in _COMPARING and has_nan(*arrays))
    is_infinite = any(np.isinf(x.astype(float)).any() for x in arrays)
    d.mark("infinity times zero", d.op_type not in _PIECEWISE and is_infinite)
    d.mark("rounding to an integer type", d.op_type == "Shrink" and d.type(0).is_integer())


@recipe("BiasGelu FastGelu", domain=MICROSOFT)
def biased_activation(d: Draw) -> None:
    x = d.tensor(0, d.shape(1))
    d.tensors(B=x.shape[-1:], bias=x.shape[-1:])


@recipe("PRelu")
def prelu(d: Draw) -> None:
    is_float = not d.type(0).is_integer()
    x = d.tensor("X", d.shape(), special=is_float)
    shape = d.broadcastable(x.shape) if d.version >= 7 else d.pick(x.shape, ())
    d.tensor("slope", shape, special=is_float)


@recipe("Clip", exact=True)
def clip(d: Draw) -> None:
    x = d.tensor(0, d.shape(), special=True)
    bounds = d.values(d.type(0), [2], special=d.type(0).is_integer()).tolist()
    # Only the text of opset 13 says what happens if `min` is above `max`.
    low, high = bounds if d.version >= 13 and d.chance(0.2) else sorted(bounds)
    d.maybe(min=low, max=high)
    d.cover(crossed=low > high)
    is_open = d.get("min") is None or d.get("max") is None or d.version < 11
    d.mark("NaN in a comparison", has_nan(x))
    is_far = d.type(0) in FLOATS and np.any(abs(x) > np.finfo(np.float32).max)
    d.mark("infinity in Clip without both bounds", is_open and is_far)


def operands(d: Draw, *bounds: float, special: bool = True) -> tuple[HostArray, HostArray]:
    """Give two inputs, and return them as they broadcast."""
    shape = d.shape()
    if not d.has("broadcast"):
        first, second = d.broadcastable(shape), d.broadcastable(shape)
        if d.focus.values == "extreme":  # A few values cannot cover a range.
            first, second = shape, shape if d.is_exact and np.prod(second) < 16 else second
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
    d.cover(broadcast=(a.shape[-1:] < b.shape[-1:], a.size < b.size, a.size > b.size))
    a, b = np.broadcast_arrays(a, b.reshape(aligned))
    return a, b


@recipe("And Or Xor BitwiseAnd BitwiseOr BitwiseXor StringConcat", exact=True)
@recipe("Equal Greater GreaterOrEqual Less LessOrEqual", exact=True)
@recipe("Add Sub Mul")
def binary(d: Draw) -> None:
    a, b = operands(d)
    if d.is_exact and d.type(0).is_integer():  # Neighbours, which floats cannot tell apart.
        for mine, other in zip(d.inputs.values(), (b, a), strict=True):
            if mine.shape == other.shape:
                np.copyto(mine, other ^ 1, where=d.rng.uniform(size=mine.shape) < 0.2)
    if d.op_type in _ON_INTEGERS and d.type(0).is_integer():
        type_, second = d.type(0), d.inputs[1]
        exact = _ON_INTEGERS[d.op_type](a.astype(object), b.astype(object))
        if d.chance(0.2):
            d.mark_overflow(type_, exact)
        else:  # The neutral element takes the place of each operand that would overflow.
            overflows = np.asarray((exact < type_.min) | (exact > type_.max), bool)
            second[np.isin(second, b[overflows])] = d.op_type == "Mul"


@recipe("Div Mod")
def division(d: Draw) -> None:
    type_ = d.type(0)
    a, b = operands(d)
    if type_.is_integer():
        d.flags("fmod")
        keeps_zeros = d.chance(0.15)
        if not keeps_zeros:
            d.inputs[1][d.inputs[1] == 0] = 3
        if type_.min and d.chance(0.8):
            d.inputs[1][d.inputs[1] == -1] = -3
        d.mark("integer division by zero", keeps_zeros and np.any(b == 0))
        d.mark("integer overflow", type_.min and np.any((a == type_.min) & (b == -1)))
    elif d.version >= 28:
        d.flags("fmod")
    else:
        d.set(fmod=1)


@recipe("Pow")
def power(d: Draw) -> None:
    base = d.type(0)
    if d.chance(0.3):
        d.prefer()
    exponent = d.type(1)
    if base.is_integer():
        x, y = operands(d, -3, 3, special=False)
        if d.chance(0.8):  # 3 ** 19 has 31 bits and 3 ** 39 has 62, more than their floats hold.
            most = 19 if base.bitwidth == 32 else 39
            d.inputs[1][...] = d.rng.randint(0, most + 1, d.inputs[1].shape)
        d.mark("a negative power of an integer", np.any(y < 0))
        d.mark("rounding to an integer type", np.any(y.astype(float) % 1))
    else:
        x, y = operands(d, special=not exponent.is_integer())
        if d.inputs[1].size == 1 and not exponent.is_integer():  # These have paths of their own.
            d.inputs[1][...] = d.pick(2, 3, 0.5, -1, 0)
        d.mark("the root of minus infinity", np.any((x == -np.inf) & (y == 0.5)))


@recipe("BitShift", exact=True)
def bit_shift(d: Draw) -> None:
    _, amounts = operands(d)
    width, is_open = d.type(0).bitwidth, d.version >= 28 or d.chance(0.2)
    d.inputs[1][...] = d.values(d.type(0), d.inputs[1].shape, -is_open, width - 1 + 2 * is_open)
    d.set(direction=d.pick("LEFT", "RIGHT"))
    d.mark("a shift past the width", d.version < 28 and np.any(amounts >= width))


@recipe("Max Min", exact=True)
@recipe("Sum Mean")
def variadic(d: Draw) -> None:
    shape, is_extreme = d.shape(), d.op_type in ("Max", "Min")
    for index in range(d.pick(1, 2, 2, 3, 5)):
        x = d.tensor(index, d.broadcastable(shape) if d.version >= 8 else shape, special=True)
        d.mark("NaN in a maximum or minimum", is_extreme and has_nan(x))


@recipe("Where", exact=True)
def where(d: Draw) -> None:
    shape = d.shape()
    for index in range(3):
        d.tensor(index, d.broadcastable(shape), special=True)


@recipe("Dropout")
def dropout(d: Draw) -> None:
    d.tensor(0, d.shape(), special=True)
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
    if is_certain and d.op_type == "Multinomial":
        d.prefer(DataType.FLOAT, DataType.INT32)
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
    bounds = {"ReduceLogSum": (0.5, 3), "ReduceSumSquare": (-3, 3)}.get(d.op_type, ())
    x = d.tensor(0, shape, *bounds, special=is_extreme or not type_.is_integer())
    if is_extreme and type_ in FLOATS and d.focus.values != "plain" and d.chance(0.3):
        x[...] = -np.inf if "Max" in d.op_type else np.inf  # No finite start serves for these.
        d.cover(infinite="throughout")
    if d.op_type == "ReduceProd":
        _keep_products_in_range(d, x)
    d.maybe(axes=d.axes(x.ndim) or None)
    d.flags("keepdims noop_with_empty_axes")
    d.slack = 4
    d.mark("NaN in a maximum or minimum", is_extreme and has_nan(x))
    d.mark("rounding to an integer type", type_.is_integer() and d.op_type in _ROUNDING)
    d.mark("the mean of nothing", d.op_type == "ReduceMean" and not x.size)
    d.mark("NaN or infinity in a sum of exponentials", "Exp" in d.op_type and not is_finite(x))
    d.mark("NaN or infinity in a product", "Prod" in d.op_type and x.size > 9 and not is_finite(x))
    _cover_axes(d, x, d.get("axes"))


def _keep_products_in_range(d: Draw, x: HostArray) -> None:
    """Bring all but a few factors near ±1."""
    is_integer = d.type(0).is_integer()
    near = np.where(x < 0, -1, 1) * (1 if is_integer else d.rng.uniform(0.9, 1.1, x.shape))
    is_kept = d.rng.permutation(x.size).reshape(x.shape) < 2
    np.copyto(x, near, "unsafe", where=~is_kept & (abs(x) <= 9))


def _cover_axes(d: Draw, x: HostArray, axes: Any) -> None:
    """Kernels have a path for the innermost axis, and another for the rest."""
    axes = np.ravel(range(x.ndim) if axes is None else axes).astype(int)
    is_long = any(x.shape[axis] > 4 for axis in axes)
    d.cover(innermost=x.ndim - 1 in axes % max(x.ndim, 1), long=is_long, several=len(axes) > 1)
    d.cover(negative=any(axes < 0))


@recipe("ArgMax ArgMin", exact=True)
def arg_extreme(d: Draw) -> None:
    shape = d.shape(1)
    d.maybe(axis=d.axis(len(shape)))
    d.flags("keepdims select_last_index")
    shape[d.get("axis")] = shape[d.get("axis")] or 3
    x = d.tensor(0, shape)
    d.mark("NaN in a maximum or minimum", has_nan(x))
    _cover_axes(d, x, d.get("axis"))


@recipe("TopK", exact=True)
def top_k(d: Draw) -> None:
    shape = d.shape(1)
    d.maybe(axis=d.axis(len(shape)))
    d.flags("largest")
    size = shape[d.get("axis")] = shape[d.get("axis")] or 3
    k = d.pick(1, size, d.integer(1, size), d.integer(1, size))
    d.cover(k=(k == 1, k == size))
    d.set(k=k, K=[k], sorted=int(d.chance(0.9)))
    d.mark("NaN in a maximum or minimum", has_nan(d.tensor(0, shape, special=True)))
    _cover_axes(d, d.inputs[0], d.get("axis"))
    d.mark("the order of unsorted results", d.get("sorted") == 0)


@recipe("CumSum CumProd LogCumSumExp")
def cumulative(d: Draw) -> None:
    x = d.tensor(0, d.shape(1), special=d.op_type == "CumSum" and d.type(0) in FLOATS)
    if d.op_type == "CumProd":
        _keep_products_in_range(d, x)
    d.set(axis=d.axis(x.ndim))
    d.flags("exclusive reverse")
    d.slack = 4
    _cover_axes(d, x, d.get("axis"))


@recipe("Softmax LogSoftmax Hardmax LpNormalization")
def along_an_axis(d: Draw) -> None:
    x = d.tensor(0, d.shape(1), special=d.op_type != "LpNormalization")
    if x.ndim == 1 or d.chance(0.7):
        d.set(axis=d.axis(x.ndim))
    d.maybe(p=d.integer(1, 2))
    # Minus infinity masks an element, which the formula decides unless it masks a whole row.
    is_open = has_nan(x) or np.any(x == np.inf) or np.all(x == -np.inf, d.get("axis")).any()
    d.mark("NaN or infinity in a normalised row", is_open and x.size)
    _cover_axes(d, x, d.get("axis"))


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
    pool = d.values(d.type(0), [d.pick(3, 12)])
    x = d.inputs[0] = pool[d.rng.randint(len(pool), size=shape)]
    d.maybe(axis=d.axis(x.ndim))
    d.flags("sorted")
    d.some_outputs()
    d.mark("whether NaN equals NaN", has_nan(x))
    d.mark("the order of complex numbers", x.dtype.kind == "c" and d.get("sorted"))
    d.mark("whether empty slices are equal", not x.size and d.get("axis") is not None)
