"""Recipes for operators that work along axes."""

from __future__ import annotations

import numpy as np

from onnx_aa.research.generation.draw import Draw, has_nan, is_finite, recipe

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
