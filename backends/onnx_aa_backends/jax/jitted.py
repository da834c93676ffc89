"""Portable forms under `jax.jit`, where each is one program and a layer's loop one `lax.scan`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.quantization import block_linear
from onnx_aa.primitives.recurrent import gru, lstm, rnn
from onnx_aa.tuned.networks import overlaps
from onnx_aa.tuned.quantized import block_linear_in_slices
from onnx_aa_backends._overrides import override

_ARRAY_OPTIONS = ("mask", "peepholes")


def _compiled(layer: Callable[..., Any]) -> Callable[..., Any]:
    def run(ctx: Context, *arrays: Array, **options: Any) -> Any:
        named = {name: options.pop(name) for name in _ARRAY_OPTIONS if name in options}
        # The context owns the function, so its compiled code goes when the node does.
        key = (layer, *options.items())
        return ctx.once(key, lambda: jax.jit(partial(layer, ctx, **options)))(*arrays, **named)

    return run


for _layer in (rnn, gru, lstm):
    override(_layer)(_compiled(_layer))


@override(block_linear)
def jax_block_linear(ctx: Context, *arrays: Array, bits: int, may_round: bool) -> Array:
    portable = partial(block_linear_in_slices, ctx, bits=bits, may_round=may_round)
    return ctx.once((block_linear, bits), lambda: jax.jit(portable))(*arrays)


@override(overlaps)
def jax_overlaps(
    ctx: Context, table: Array, numbers: Array, threshold: float, *, first: int
) -> Array:
    compiled = ctx.once(overlaps, lambda: jax.jit(partial(overlaps, ctx), static_argnames="first"))
    return compiled(table, numbers, threshold, first=first)
