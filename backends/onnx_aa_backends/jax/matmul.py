"""Products at full precision. By default, accelerators round float32 operands."""

from __future__ import annotations

from math import prod
from typing import Any

import jax
import jax.numpy as jnp

from onnx_aa.core.context import Context
from onnx_aa.core.run import current_run
from onnx_aa.core.symbols import is_symbol
from onnx_aa.core.value_types import Array, DType
from onnx_aa.primitives.einsum import einsum
from onnx_aa.primitives.matmul import can_multiply, linear, matmul
from onnx_aa.tuned.tensors import as_sublists
from onnx_aa_backends._overrides import override
from onnx_aa_backends.jax.precision import precision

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
