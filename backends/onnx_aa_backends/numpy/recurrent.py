"""The usual LSTM, in a few calls for each step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.recurrent import Activation, State, lstm
from onnx_aa_backends._overrides import override


@override(lstm)
def numpy_lstm(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array,
    state: State,
    *,
    mask: Array | None = None,
    activations: Sequence[Activation] | None = None,
    peepholes: Array | None = None,
    input_forget: bool = False,
) -> Any:
    if mask is not None or peepholes is not None or activations or input_forget:
        return NotImplemented
    if x.dtype.char not in "fd":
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
