"""Products and attention at full precision.

By default, JAX rounds float32 operands to TF32 on a GPU and to bfloat16 on a TPU.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from onnx_aa.core.context import Context
from onnx_aa.core.run import current_run
from onnx_aa.core.symbols import is_at_least, is_symbol
from onnx_aa.core.value_types import Array, DType
from onnx_aa.primitives.attention import attention
from onnx_aa.primitives.einsum import einsum
from onnx_aa.primitives.matmul import can_multiply, linear, matmul
from onnx_aa.tuned.tensors import as_sublists
from onnx_aa_backends._overrides import override
from onnx_aa_backends.jax.tracing import by_platform

_FEW_ROWS = 64
"""With AVX2, 8 to 56 rows take 60 to 76% of the time that way. From 64 on, it gains nothing."""


def accumulator(x: Array) -> DType:
    return jnp.promote_types(x.dtype, jnp.float32)


@jax.jit
def _product(a: Array, b: Array, bias: Array | None) -> Array:
    y = jnp.matmul(a, b, precision=precision(), preferred_element_type=accumulator(a))
    return (y if bias is None else y + bias).astype(a.dtype)


@override(linear)
def jax_linear(ctx: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    if not (jnp.issubdtype(x.dtype, jnp.floating) and can_multiply(x, weight)):
        return NotImplemented
    if not _is_faster_transposed(ctx, x, weight):
        return _product(x, weight, bias)
    keep: Any = jax.lax.optimization_barrier  # XLA would swap the operands back.
    columns = keep(jnp.moveaxis(x, -1, 0))
    y = jnp.moveaxis(keep(jnp.tensordot(weight.T, columns, 1, precision=precision())), 0, -1)
    return y if bias is None else y + bias


def _is_faster_transposed(ctx: Context, x: Array, weight: Array) -> bool:
    """On a CPU, XLA repacks the right operand on every run, which a few rows do not repay.

    So the rows take its place, and the weight is transposed in advance.
    """
    if not (ctx.on_cpu and current_run().is_compiling) or ctx.is_traced(weight):
        return False
    rows = prod(x.shape[:-1])
    return bool(
        not is_symbol(rows)
        and 1 < rows <= _FEW_ROWS
        and x.dtype == jnp.float32
        and weight.ndim == 2
        and min(weight.shape) >= 2 * rows
    )


@override(matmul)
def jax_matmul(ctx: Context, a: Array, b: Array, *, bound: int | None = None) -> Array:
    return jax_linear(ctx, a, b)


@override(einsum)
def jax_einsum(ctx: Context, equation: str, *operands: Array) -> Array:
    is_wide_float = operands[0].dtype in (jnp.float32, jnp.float64)
    arguments = as_sublists(ctx, equation, operands) if is_wide_float else None
    return NotImplemented if arguments is None else jnp.einsum(*arguments, precision=precision())


def precision() -> jax.lax.Precision | None:
    """The highest, unless the user has set a default. `jit` traces anew when that changes."""
    is_chosen = jax.config.jax_default_matmul_precision is not None  # type: ignore[attr-defined]
    return None if is_chosen else jax.lax.Precision.HIGHEST


def full_precision(dtype: DType = jnp.float32) -> AbstractContextManager[Any]:
    """The same as a scope for this thread, or for widened halves the fastest that holds them."""
    level = {"float16": "tensorfloat32", "bfloat16": "bfloat16"}.get(
        jnp.dtype(dtype).name, "highest"
    )
    return nullcontext() if precision() is None else jax.default_matmul_precision(level)


_MOST_SCORES_AT_ONCE = 2**20
"""Past its cache, a CPU is twice as fast with the scores of one head at a time."""


@partial(jax.jit, static_argnames=("scale", "is_causal"))
def _attention(
    q: Array, k: Array, v: Array, mask: Array | None, scale: float, is_causal: bool
) -> Array:
    """`jax.nn.dot_product_attention` keeps to float32, and averages where all is masked."""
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
    is_fully_masked = jnp.all(bias == -jnp.inf, axis=-1, keepdims=True)
    y = product(jax.nn.softmax(scores + jnp.where(is_fully_masked, 0, bias)), v)
    return jnp.where(is_fully_masked, 0, y).astype(q.dtype)


@partial(jax.jit, static_argnames=("scale", "is_causal"))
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
    with full_precision(q.dtype):
        if not (ctx.on_cpu and is_at_least(prod(scores), _MOST_SCORES_AT_ONCE + 1)):
            return _attention(q, k, v, mask, scale, is_causal)
        forms = _attention_by_head, _attention
        return by_platform(ctx, *forms, q, k, v, mask, scale=scale, is_causal=is_causal)
