"""Random arguments for each form in `onnx_aa.tuned`, at the sizes where it switches on."""

import numpy as np

from onnx_aa.primitives.windows import Windows
from tests.backends.calls import call
from tests.backends.sweeps import WIDE, sweep

# Rescues of range


def _rows(d, scale=1.0):
    x = d.floats(d.shape(500), d.pick(*WIDE), scale)
    return x, tuple(sorted(d.rng.permutation(x.ndim)[: d.integer(1, x.ndim)].tolist()))


@sweep("total", "mean", "product", "log_total", "norm")
def reduction(d):
    x, axes = _rows(d, 0.1)
    return call(
        1 + x if d.name in ("product", "log_total") else x,
        axes,
        *[d.pick(1, 2, 3)][: d.name == "norm"],
    )


@sweep("unit_norm")
def unit_norm(d):
    x, axes = _rows(d)
    return call(x, axes[0], d.pick(1, 2))


@sweep("standardize")
def standardize(d):
    return call(*_rows(d), 1e-2, center=d.chance(), offset=d.pick(0.0, 0.1))


@sweep("Sum", "Mean")
def elementwise_sum(d):
    return call(*(d.floats((d.pick(1, 5), 7), np.float32) for _ in range(d.integer(1, 4))))


@sweep("weighted_mean")
def weighted_mean(d):
    return call(_rows(d)[0], 30.0)


@sweep("average_pool", "norm_pool")
def pool(d):
    windows = Windows((3, 2), (d.integer(1, 2), 1), (1, 1), ((1, 1), (0, d.integer(0, 1))))
    last = d.pick(2, 3) if d.name == "norm_pool" else d.maybe(windows.pads)
    return call(d.floats((2, 3, 9, 8), d.pick(*WIDE)), windows, last)


@sweep("local_response")
def local_response(d):
    return call(d.floats((2, 7, 5), d.pick(*WIDE)), d.integer(1, 5), 0.1, 0.75, 1.0)


# Tensors, products and signals


# Windows, networks and images


# Attention, quantised weights, classical models and text
