"""torch's fused LSTM and GRU, for layers with the usual activations and whole sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import (
    is_at_least,
)
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.recurrent import Activation, State, gru, lstm
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch._private import is_forward_mode, is_wrapped
from onnx_aa_backends.torch.precision import cudnn_would_round

_LEAST_STEPS = 4
"""Shorter sequences do not pay for reordering the weights."""


@override(lstm)
def torch_lstm(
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
) -> Array:
    is_plain = mask is None and activations is None and peepholes is None and not input_forget
    if not is_plain or not _is_supported(ctx, x, w, r, b, *state):
        return NotImplemented
    weights = _reorder(w, r, b, gates=(0, 2, 3, 1))
    y, h, c = torch.lstm(x, list(map(_layer_state, state)), weights, **_one_layer())
    return y, [h[0], c[0]]


@override(gru)
def torch_gru(
    ctx: Context,
    x: Array,
    w: Array,
    r: Array,
    b: Array,
    state: State,
    *,
    mask: Array | None = None,
    activations: Sequence[Activation] | None = None,
    linear_before_reset: bool = False,
) -> Array:
    is_plain = mask is None and activations is None and linear_before_reset
    if not is_plain or not _is_supported(ctx, x, w, r, b, *state):
        return NotImplemented
    y, h = torch.gru(x, _layer_state(state[0]), _reorder(w, r, b, gates=(1, 0, 2)), **_one_layer())
    return y, [h[0]]


def _is_supported(ctx: Context, x: Array, *others: Array) -> bool:
    if (
        not is_at_least(x.shape[0], _LEAST_STEPS)
        or not (x.is_cpu or x.is_cuda)
        or cudnn_would_round(x, "rnn")
    ):
        return False
    # The fused layers have no rules for `vmap` or for forward derivatives.
    is_unfit = (0 in t.shape or is_wrapped(t) or ctx.is_traced(t) for t in (x, *others))
    return not (is_forward_mode() or any(is_unfit))


def _layer_state(part: Array) -> Array:
    return part[None].contiguous()  # Exporters expand it from zeros, which cuDNN refuses.


def _reorder(w: Array, r: Array, b: Array, gates: Sequence[int]) -> list[Array]:
    """The weights and biases with their gates in torch's order, in one buffer as cuDNN wants."""
    parts = [w, r, *b.chunk(2)]
    buffer = torch.cat([part.reshape(len(gates), -1)[gate] for part in parts for gate in gates])
    pieces = torch.split(buffer, [part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def _one_layer() -> dict[str, Any]:
    return {
        "has_biases": True,
        "num_layers": 1,
        "dropout": 0.0,
        "train": torch.is_grad_enabled(),  # cuDNN keeps what gradients need only in training.
        "bidirectional": False,
        "batch_first": False,
    }
