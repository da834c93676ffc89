"""torch's fused LSTM and GRU, and what keeps cuDNN from rounding them and convolutions to TF32.

That is its default, and no setting is changed here. torch's own setting for matrix products, which
is off by default, is how a user asks for TF32.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_innermost_proxy_mode

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import is_at_least
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.recurrent import State, gru, is_usual, lstm
from onnx_aa.primitives.windows import Windows
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import is_forward_mode, is_wrapped
from onnx_aa_backends.torch.conv_shapes import CONV_TRANSPOSES, CONVS

_cudnn: Any = torch.backends.cudnn


def cudnn_would_round(x: Array, kind: str) -> bool:
    """Whether a "conv" or an "rnn" on this tensor would use TF32, though nobody asked for it."""
    if not x.is_cuda or x.dtype is not torch.float32 or not _cudnn.enabled:
        return False
    return _allows_tf32(getattr(_cudnn, kind, _cudnn)) and not _allows_tf32(
        torch.backends.cuda.matmul
    )


def convolution(
    x: Array, w: Array, bias: Array | None, windows: Windows, group: int, *, transposed: bool
) -> Array:
    """torch's own, for even padding. If cuDNN would round, TF32 is off for this call alone."""
    _, strides, dilations, pads = windows
    layer = (x, w, bias, strides, [before for before, _ in pads])
    if cudnn_would_round(x, "conv"):
        deterministic = _cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
        settings = {"benchmark": _cudnn.benchmark, "deterministic": deterministic}
        placement = (dilations, transposed, [0] * len(pads), group)
        return _private.convolution(
            *layer, *placement, **settings, cudnn_enabled=True, allow_tf32=False
        )
    if transposed:
        return CONV_TRANSPOSES[x.ndim](*layer, 0, group, dilations)
    return CONVS[x.ndim](*layer, dilations, group)


def replay_would_round(x: Array, *others: Array | None) -> bool:
    """Whether a gradient, `vmap` or a compiler will redo a convolution in TF32, by the setting."""
    if not cudnn_would_round(x, "conv"):
        return False
    if get_innermost_proxy_mode() is not None or _private.innermost_transform() is not None:
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, *others))


def _allows_tf32(settings: Any) -> bool:
    # Since torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set.
    precision = getattr(settings, "fp32_precision", None)
    return bool(settings.allow_tf32 if precision is None else precision == "tf32")


_LEAST_STEPS = 4
"""Shorter sequences do not pay for reordering the weights."""


@override(lstm)
def torch_lstm(
    ctx: Context, x: Array, w: Array, r: Array, b: Array, state: State, **options: Any
) -> Array:
    if not is_usual(options) or not _is_supported(ctx, x, w, r, b, *state):
        return NotImplemented
    weights = _reorder(w, r, b, gates=(0, 2, 3, 1))
    y, h, c = torch.lstm(x, list(map(_layer_state, state)), weights, **_one_layer())
    return y, [h[0], c[0]]


@override(gru)
def torch_gru(
    ctx: Context, x: Array, w: Array, r: Array, b: Array, state: State, **options: Any
) -> Array:
    is_torchs = options.pop("linear_before_reset", False) and is_usual(options)
    if not is_torchs or not _is_supported(ctx, x, w, r, b, *state):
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
