"""Products and the usual LSTM, in the forms that BLAS is fastest at."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.fused import fused_linear
from onnx_aa.primitives.matmul import can_multiply, linear, matmul
from onnx_aa.primitives.recurrent import State, is_usual, lstm
from onnx_aa_backends._overrides import override
from onnx_aa_backends._prepacking import is_constant, prepacked

_PAGE = 4096
_BEYOND_CACHES = 2**22
"""In bytes, as is the page."""


@override(matmul)
def numpy_matmul(ctx: Context, a: Array, b: Array, *, bound: int | None = None) -> Array:
    if a.dtype.char not in "fd" or not can_multiply(a, b):
        return NotImplemented
    if a.ndim < 3 or b.ndim != 2:
        return np.matmul(a, b)
    *batch, depth = a.shape  # NumPy would make one call for each item.
    return (a.reshape(prod(batch), depth) @ b).reshape(*batch, b.shape[1])


@override(linear)
def numpy_linear(ctx: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    if x.dtype.char not in "fd":
        return NotImplemented
    y = ctx.primitives.matmul(x, weight)
    if bias is not None:
        y += bias  # The product is a new array.
    return y


@override(fused_linear)
def numpy_fused_linear(
    ctx: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None = None,
    *,
    activation: str | None,
) -> Array:
    if x.dtype.char not in "fd":
        return NotImplemented
    if x.size == len(weight) and _streams_badly(weight) and is_constant(weight):
        order = "F" if weight.flags.c_contiguous else "C"
        weight = prepacked(weight, "other order", partial(weight.copy, order))
    y = ctx.primitives.linear(x, weight, bias)
    if residual is not None:
        y += residual
    return ctx.primitives.activate(y, activation)


def _streams_badly(weight: Array) -> bool:
    """One row times a weight waits for memory, which is half as fast in runs under a page long."""
    run = max(weight.strides)
    return bool(
        run < _PAGE <= weight.itemsize * max(weight.shape) // 2 and weight.nbytes > _BEYOND_CACHES
    )


@override(lstm)
def numpy_lstm(
    ctx: Context, x: Array, w: Array, r: Array, b: Array, state: State, **options: Any
) -> Any:
    if x.dtype.char not in "fd" or not is_usual(options):
        return NotImplemented
    (steps, batch, inputs), size = x.shape, r.shape[1]
    projected = x.reshape(steps * batch, inputs) @ w.T
    projected += b[: 4 * size] + b[4 * size :]
    # BLAS multiplies several rows faster by a matrix that lies by rows, which many steps repay.
    recurrence = np.ascontiguousarray(r.T) if batch > 1 and steps > 8 else r.T
    hidden = np.empty((steps, batch, size), x.dtype)
    h, c = state[0], state[1].copy()
    gates = np.empty((batch, 4 * size), x.dtype)
    sigmoids = gates[:, : 3 * size]
    admitted, shown, kept, cell = (gates[:, k * size : (k + 1) * size] for k in range(4))
    for new, own in zip(hidden, projected.reshape(steps, batch, 4 * size), strict=True):
        np.matmul(h, recurrence, out=gates)
        gates += own
        np.exp(np.negative(sigmoids, out=sigmoids), out=sigmoids)
        sigmoids += 1  # Each gate is the reciprocal of this.
        np.tanh(cell, out=cell)
        cell /= admitted
        c /= kept
        c += cell
        h = np.divide(np.tanh(c, out=new), shown, out=new)
    return hidden, [h, c]
