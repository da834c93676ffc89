"""Division that XLA leaves as it is."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.quantization import exact_divide
from onnx_aa_backends._overrides import override


@override(exact_divide)
def jax_exact_divide(ctx: Context, x: Array, divisor: Array) -> Array:
    # XLA multiplies by the reciprocal of a divisor that it knows to be constant or broadcast.
    return x / jax.lax.optimization_barrier(jnp.broadcast_to(divisor, x.shape))  # type: ignore[no-untyped-call]
