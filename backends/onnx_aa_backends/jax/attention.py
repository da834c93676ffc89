"""Attention as one compiled call.

`jax.nn.dot_product_attention` takes its softmax in float32, and averages where all is masked.
"""

from __future__ import annotations

from functools import partial
from math import prod

import jax
import jax.numpy as jnp

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import is_at_least
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.attention import attention
from onnx_aa_backends._overrides import override
from onnx_aa_backends.jax.matmul import accumulator
from onnx_aa_backends.jax.precision import precision

_MOST_SCORES_AT_ONCE = 2**20
"""Past its cache, a CPU is twice as fast with the scores of one head at a time."""


@partial(jax.jit, static_argnums=(4, 5))
def _attention(
    q: Array, k: Array, v: Array, mask: Array | None, scale: float, is_causal: bool
) -> Array:
    wide, (batch, groups, keys, _) = accumulator(q), k.shape

    def product(a: Array, b: Array) -> Array:
        stacked = a.reshape(batch, groups, -1, a.shape[-1])
        return jnp.matmul(stacked, b.astype(wide), precision=precision()).reshape(*q.shape[:3], -1)

    scores = product(q.astype(wide) * scale, k.mT)
    if mask is None and not is_causal:
        return product(jax.nn.softmax(scores), v).astype(q.dtype)
    bias = jnp.zeros(keys, wide)
    if mask is not None:
        bias = jnp.where(mask, bias, -jnp.inf) if mask.dtype == bool else bias + mask.astype(wide)
    if is_causal:
        bias = jnp.where(jnp.tri(q.shape[2], keys, dtype=bool), bias, -jnp.inf)
    is_blind = jnp.all(bias == -jnp.inf, axis=-1, keepdims=True)
    y = product(jax.nn.softmax(scores + jnp.where(is_blind, 0, bias)), v)
    return jnp.where(is_blind, 0, y).astype(q.dtype)


@partial(jax.jit, static_argnums=(4, 5))
def _attention_by_head(
    q: Array, k: Array, v: Array, mask: Array | None, scale: float, is_causal: bool
) -> Array:
    groups = k.shape[1]

    def part(x: Array | None, group: Array) -> Array:
        if x is None or x.ndim < 3 or x.shape[-3] == 1:
            return x
        heads = x.shape[-3] // groups
        return jax.lax.dynamic_slice_in_dim(x, group * heads, heads, axis=x.ndim - 3)

    def attend(group: Array) -> Array:
        return _attention(*(part(x, group) for x in (q, k, v, mask)), scale, is_causal)

    return jax.lax.map(attend, jnp.arange(groups)).swapaxes(0, 1).reshape(*q.shape[:3], -1)


@override(attention)
def jax_attention(
    ctx: Context,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    scale: float,
    is_causal: bool = False,
) -> Array:
    if q.size == 0 or v.size == 0:
        return NotImplemented
    scores = (*q.shape[:3], k.shape[2])
    ctx.reserve(scores, accumulator(q))
    whole, by_head = (
        partial(form, scale=scale, is_causal=is_causal) for form in (_attention, _attention_by_head)
    )
    if not (ctx.on_cpu and is_at_least(prod(scores), _MOST_SCORES_AT_ONCE + 1)):
        return whole(q, k, v, mask)
    if ctx.is_in_users_trace(q):
        return jax.lax.platform_dependent(q, k, v, mask, cpu=by_head, default=whole)
    return by_head(q, k, v, mask)
