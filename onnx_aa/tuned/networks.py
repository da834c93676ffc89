"""Faster forms of recurrent layers, and of the operators on images and boxes."""

from __future__ import annotations

from typing import Any

from onnx_aa.core.context import Context
from onnx_aa.core.overrides import tuned
from onnx_aa.core.value_types import Array
from onnx_aa.kernels.nn.recurrent import gate_activations
from onnx_aa.primitives import recurrent
from onnx_aa.tuned.tables import keep

# The same functions on every run let a backend keep what it compiles from them.
keep(gate_activations)


def _without_a_full_mask(name: str) -> Any:
    """A library's own layer takes no mask, and exporters give lengths that hide no step."""

    def unmasked(ctx: Context, *arrays: Array, mask: Array | None = None, **options: Any) -> Any:
        if mask is None or not ctx.may_read(mask) or not ctx.to_host(mask).all():
            return NotImplemented
        return getattr(ctx.primitives, name)(*arrays, **options)

    return unmasked


for _layer in (recurrent.rnn, recurrent.gru, recurrent.lstm):
    tuned(_layer)(_without_a_full_mask(_layer.__name__))
