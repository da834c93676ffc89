"""Indexing, selection and views of bits, as single XLA operations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.symbols import is_at_least, is_symbol
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.bits import bitcast
from onnx_aa.primitives.indexing import pad, scatter, take, top_k
from onnx_aa_backends._overrides import override


@override(take)
def jax_take(ctx: Context, x: Array, indices: Array, *, axis: int) -> Array:
    return jnp.take(x, indices, axis=axis)


@override(pad)
def jax_pad(
    ctx: Context,
    x: Array,
    pads: Sequence[tuple[int, int]],
    *,
    mode: str = "constant",
    value: Array | float = 0,
) -> Array:
    if not any(map(any, pads)):
        return x
    if mode != "constant":
        return NotImplemented
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), [(*pair, 0) for pair in pads])


@override(scatter)
def jax_scatter(
    ctx: Context, x: Array, indices: Array, updates: Array, *, reduction: str = "none"
) -> Array:
    if reduction == "mul":  # JAX cannot differentiate a product over duplicate indices.
        return NotImplemented
    return _scatter(x, indices, updates, reduction) if indices.shape[0] else x


@partial(jax.jit, static_argnums=3)
def _scatter(x: Array, indices: Array, updates: Array, reduction: str) -> Array:
    if reduction != "none":
        return getattr(x.at[indices], reduction)(updates)
    # XLA leaves open which duplicate wins, so all but the last are sent past the end.
    positions = jnp.arange(indices.shape[0])
    last = jnp.zeros(x.shape[0], positions.dtype).at[indices].max(positions)
    targets = jnp.where(last[indices] == positions, indices, x.shape[0])
    return x.at[targets].set(updates, mode="drop")


@override(bitcast)
def jax_bitcast(ctx: Context, x: Array, *, to: DataType) -> Array:
    if DataType.COMPLEX64 in (to, ctx.type_of(x)):
        return x.reshape(-1).view(ctx.dtype(to)).reshape(x.shape)
    return jax.lax.bitcast_convert_type(x, ctx.dtype(to))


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
