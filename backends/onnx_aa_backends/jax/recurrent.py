"""The portable recurrent layers under `jax.jit`, where their loop is one `lax.scan`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.recurrent import gru, lstm, rnn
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
