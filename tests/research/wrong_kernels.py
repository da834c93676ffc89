"""Mistakes that the author of a runtime might make, by operator and then by name.

Each is right for most inputs. Halves arrive as float32, as they do in most runtimes.
"""

import inspect
import math
from functools import partial, wraps

import numpy as np
from onnx_ir import DataType

from onnx_aa.kernels._kernel import KERNELS


def built_in(op):
    versions = KERNELS["", op]
    return versions[max(versions)].function


def changing(op, **changes):
    """The right kernel, given other arguments: each change is a value or a function of the old."""
    right = built_in(op)

    @wraps(right)
    def kernel(*args, **kwargs):
        call = inspect.signature(right).bind(*args, **kwargs)
        for arguments in (call.arguments, call.arguments.get("window", {})):
            for name in changes.keys() & arguments.keys():
                old, new = arguments[name], changes[name]
                if old is not None:
                    arguments[name] = new(old) if callable(new) else new
        return right(*call.args, **call.kwargs)

    return kernel


def reducing(op, function):
    def kernel(ctx, data, keepdims: bool, axes: tuple[int, ...] = (), noop_with_empty_axes=False):
        if data.dtype.kind != "f" or not data.size or not data.ndim or not axes:
            return built_in(op)(ctx, data, keepdims, axes, noop_with_empty_axes)
        return np.asarray(function(data, axis=axes, keepdims=keepdims))

    return kernel


def running_sum(x, axis, keepdims):
    for one in axis:
        x = np.take(np.cumsum(x, one), [-1], one)
    return x if keepdims else x.squeeze(axis)


def shifted_by_the_whole(ctx, input, axis):
    weights = np.exp(input - input.max(initial=-np.inf))
    return weights / weights.sum(axis, keepdims=True)


def shifted_by_zero_at_least(ctx, input, axis):
    weights = np.exp(input - input.max(axis, keepdims=True, initial=0))
    return weights / weights.sum(axis, keepdims=True)


def unshifted(ctx, input, axis):
    return np.exp(input) / np.exp(input).sum(axis, keepdims=True)


def one_pass(x, axes, epsilon):
    mean = x.mean(axes, keepdims=True)
    return (x - mean) / np.sqrt((x * x).mean(axes, keepdims=True) - mean * mean + epsilon)


def epsilon_outside(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + epsilon)


def unbiased(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, ddof=1, keepdims=True) + epsilon)


def layer_norm(standardize):
    def kernel(ctx, x, scale, b, axis, epsilon, stash_type: DataType):
        right = built_in("LayerNormalization")(ctx, x, scale, b, axis, epsilon, stash_type)
        if not x.size:
            return right
        y = standardize(x, tuple(range(axis % x.ndim, x.ndim)), epsilon) * scale
        y = y if b is None else y + b
        return (y, *right[1:]) if isinstance(right, tuple) else y

    return kernel


def instance_norm(standardize):
    def kernel(ctx, input, scale, b, epsilon):
        spread = (-1, *[1] * (input.ndim - 2))
        y = standardize(input, tuple(range(2, input.ndim)), epsilon)
        return y * scale.reshape(spread) + b.reshape(spread)

    return kernel


def in_halves(x):
    """The ten bits that TF32 keeps."""
    return x.astype(np.float16).astype(x.dtype) if x.dtype == np.float32 else x


def limited(function):
    """A formula that takes care of infinities, and of nothing else."""
    return lambda ctx, x: np.where(np.isinf(x), np.sign(x), function(x))


def rough_erf(x):
    """With an absolute error of 2.5e-5, from Abramowitz and Stegun's 7.1.25."""
    t = 1 / (1 + 0.47047 * np.abs(x))
    return np.sign(x) * (1 - t * (0.3480242 + t * (-0.0958798 + t * 0.7478556)) * np.exp(-x * x))


def swap_ends(pads):
    half = len(pads) // 2
    return (*pads[half:], *pads[:half])


def shift_by_one(pads):
    """One cell of padding moves from the start of the first axis to its end."""
    moved = list(pads)
    if moved and moved[0]:
        moved[0] -= 1
        moved[len(pads) // 2] += 1
    return tuple(moved)


def upper(auto_pad):
    return auto_pad.replace("LOWER", "UPPER")


def count(x, axis):
    return math.prod(x.shape[one] for one in axis)


NUMERICAL = {
    "Softmax": {
        "no maximum": unshifted,
        "one maximum for all rows": shifted_by_the_whole,
        "a maximum that starts at 0": shifted_by_zero_at_least,
    },
    "LogSoftmax": {
        "log of softmax": lambda ctx, x, axis: np.log(ctx.primitives.softmax(x, axis=axis)),
    },
    "Softplus": {
        "overflows": lambda ctx, x: np.log1p(np.exp(x)),
        "no log1p": lambda ctx, x: np.maximum(x, 0) + np.log(1 + np.exp(-np.abs(x))),
    },
    "Sigmoid": {
        "overflows": lambda ctx, x: np.where(x == np.inf, 1, np.exp(x) / (1 + np.exp(x))),
        "through tanh": lambda ctx, x: 0.5 + 0.5 * np.tanh(x / 2),
        "clamped": lambda ctx, x: 1 / (1 + np.exp(-np.clip(x, -18, 18))),
    },
    "Tanh": {
        "overflows": limited(lambda x: np.expm1(2 * x) / (np.exp(2 * x) + 1)),
        "through sigmoid": lambda ctx, x: 2 / (1 + np.exp(-2 * x)) - 1,
    },
    "Elu": {"no expm1": lambda ctx, x, alpha: np.where(x < 0, alpha * (np.exp(x) - 1), x)},
    "Mish": {"no log1p": lambda ctx, x: x * np.tanh(np.log(1 + np.exp(x)))},
    "Sinh": {"cancels": lambda ctx, x: (np.exp(x) - np.exp(-x)) / 2},
    "Cosh": {"overflows early": lambda ctx, x: (np.exp(x) + np.exp(-x)) / 2},
    "Asinh": {"textbook": lambda ctx, x: np.sign(x) * np.log(np.abs(x) + np.sqrt(x * x + 1))},
    "Acosh": {"textbook": lambda ctx, x: np.log(x + np.sqrt(x * x - 1))},
    "Atanh": {"textbook": lambda ctx, x: np.log((1 + x) / (1 - x)) / 2},
    "Acos": {"through asin": lambda ctx, x: math.pi / 2 - np.arcsin(x)},
    "Sin": {"rough period": lambda ctx, x: np.sin(np.fmod(x, 2 * math.pi))},
    "Exp": {"clamped": lambda ctx, x: np.exp(np.where(np.isinf(x), x, np.clip(x, -80, 80)))},
    "Log": {"with an epsilon": lambda ctx, x: np.log(np.where(x > 0, x + 1e-12, x))},
    "Erf": {"rough": lambda ctx, x: rough_erf(x)},
    "Round": {"adds a half": lambda ctx, x: np.floor(x + 0.5)},
    "Floor": {
        "through int32": lambda ctx, x: np.where(np.isfinite(x), np.floor(x).astype(np.int32), x),
    },
    "Mod": {
        "through the quotient": lambda ctx, a, b, fmod: (
            np.where(np.isinf(b), built_in("Mod")(ctx, a, b, fmod), a - np.trunc(a / b) * b)
            if a.dtype.kind == "f" and fmod
            else built_in("Mod")(ctx, a, b, fmod)
        ),
    },
    "ReduceSum": {"one running sum": reducing("ReduceSum", running_sum)},
    "ReduceMean": {
        "overflows": reducing(
            "ReduceMean", lambda x, **along: np.sum(x, **along) / count(x, along["axis"])
        ),
    },
    "ReduceL2": {
        "overflows": reducing("ReduceL2", lambda x, **along: np.sqrt(np.sum(x * x, **along)))
    },
    "ReduceLogSumExp": {
        "no maximum": reducing("ReduceLogSumExp", lambda x, **along: np.log(np.exp(x).sum(**along)))
    },
    "ReduceMax": {"starts at -1e9": reducing("ReduceMax", partial(np.max, initial=-1e9))},
    "LayerNormalization": {
        "one pass": layer_norm(one_pass),
        "epsilon outside the root": layer_norm(epsilon_outside),
        "unbiased": layer_norm(unbiased),
    },
    "InstanceNormalization": {
        "one pass": instance_norm(one_pass),
        "epsilon outside the root": instance_norm(epsilon_outside),
    },
    "MatMul": {"TF32": changing("MatMul", a=in_halves, b=in_halves)},
    "Conv": {"TF32": changing("Conv", x=in_halves, w=in_halves)},
}
STRUCTURAL = {
    "Conv": {
        "pads swapped": changing("Conv", pads=swap_ends),
        "padding off by one": changing("Conv", pads=shift_by_one),
        "SAME_LOWER as SAME_UPPER": changing("Conv", auto_pad=upper),
        "no bias": changing("Conv", b=None),
    },
    "ConvTranspose": {"padding off by one": changing("ConvTranspose", pads=shift_by_one)},
    "MaxPool": {
        "padding off by one": changing("MaxPool", pads=shift_by_one),
        "no ceil_mode": changing("MaxPool", ceil_mode=False),
    },
    "AveragePool": {
        "counts the padding": changing("AveragePool", count_include_pad=True),
        "pads swapped": changing("AveragePool", pads=swap_ends),
    },
    "Pad": {
        "pads swapped": changing("Pad", pads=swap_ends),
        "reflects as edge": changing("Pad", mode=lambda mode: mode.replace("reflect", "edge")),
    },
    "Gemm": {"no alpha": changing("Gemm", alpha=1.0), "no beta": changing("Gemm", beta=1.0)},
    "Gelu": {"always tanh": changing("Gelu", approximate="tanh")},
    "LeakyRelu": {"no alpha": changing("LeakyRelu", alpha=0.01)},
    "HardSigmoid": {"torch's slope": changing("HardSigmoid", alpha=1 / 6)},
    "Softmax": {"no axis": changing("Softmax", axis=-1)},
    "ArgMax": {"always the first": changing("ArgMax", select_last_index=False)},
    "TopK": {"always the largest": changing("TopK", largest=True)},
    "CumSum": {
        "never exclusive": changing("CumSum", exclusive=False),
        "never reversed": changing("CumSum", reverse=False),
    },
    "BatchNormalization": {"no epsilon": changing("BatchNormalization", epsilon=1e-5)},
    "LayerNormalization": {"no epsilon": changing("LayerNormalization", epsilon=1e-5)},
    "LpNormalization": {"no p": changing("LpNormalization", p=2)},
    "DepthToSpace": {"no mode": changing("DepthToSpace", mode="DCR")},
    "Trilu": {"always upper": changing("Trilu", upper=True)},
    "GridSample": {"no align_corners": changing("GridSample", align_corners=False)},
    "ScatterElements": {"no reduction": changing("ScatterElements", reduction="none")},
    "LRN": {"no bias": changing("LRN", bias=1.0)},
}
