"""Portable forms under `jax.jit`, where each is one program and a layer's loop one `lax.scan`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from onnx_aa.core.context import Context
from onnx_aa.primitives.quantization import block_linear
from onnx_aa.primitives.recurrent import gru, lstm, rnn
from onnx_aa.tuned.networks import overlaps
from onnx_aa.tuned.quantized import block_linear_in_slices
from onnx_aa_backends._overrides import override

_ARRAY_KEYWORDS = ("mask", "peepholes")


def jitted(form: Callable[..., Any]) -> Callable[..., Any]:
    """The form as one program. Its keywords are static, but for those that hold arrays."""

    def run(ctx: Context, *arrays: Any, **keywords: Any) -> Any:
        static = tuple(name for name in keywords if name not in _ARRAY_KEYWORDS)
        # The context owns the function, so its compiled code goes when the node does.
        compiled = ctx.once(
            (form, static), lambda: jax.jit(partial(form, ctx), static_argnames=static)
        )
        return compiled(*arrays, **keywords)

    return run


override(block_linear)(jitted(block_linear_in_slices))
for _primitive in (rnn, gru, lstm, overlaps):
    override(_primitive)(jitted(_primitive))
