"""A maximum or minimum and its search for NaN, compiled as one XLA computation."""

from __future__ import annotations

from functools import partial

import jax
import jax.numpy as jnp

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.reductions import Axis, extreme, restore_nan
from onnx_aa_backends._overrides import override


@override(extreme)
def jax_extreme(
    ctx: Context, x: Array, *, largest: bool, axis: Axis = None, keepdims: bool = False
) -> Array:
    is_float = ctx.type_of(x).is_floating_point()
    return _extreme(x, largest, axis, keepdims) if is_float else NotImplemented


@partial(jax.jit, static_argnums=(1, 2, 3))
def _extreme(x: Array, largest: bool, axis: Axis, keepdims: bool) -> Array:
    y = (jnp.max if largest else jnp.min)(x, axis, keepdims=keepdims)
    return restore_nan(jnp, x, y, axis, keepdims)
