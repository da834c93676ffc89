"""Selection without sorting the whole axis."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import (
    is_at_least,
    is_symbol,
)
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.indexing import top_k
from onnx_aa_backends._overrides import override


@override(top_k)
def jax_top_k(ctx: Context, x: Array, k: int, *, largest: bool) -> Array:
    if is_symbol(x.shape[-1]) and not is_at_least(x.shape[-1], k):
        return NotImplemented
    return _largest(x, k) if largest and x.dtype == jnp.float32 and x.size else NotImplemented


@partial(jax.jit, static_argnums=1)
def _largest(x: Array, k: int) -> Array:
    # XLA puts the lower index first, but tells zeros, and NaNs, apart by their signs.
    plain = jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))
    return jax.lax.top_k(plain, k)[1]
