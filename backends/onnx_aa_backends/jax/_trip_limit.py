"""Reports, from compiled code, that a loop was stopped at the limit on its trips."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from onnx_aa.primitives.control_flow import too_many_trips
from onnx_aa.value_types import Array

# Raising takes a callback into Python, which `jax.export` refuses. Only a primitive's lowering
# knows whether it is for export.
_check: Any = Primitive("check_trip_limit")


def unless_stopped(state: Any, is_stopped: Array, limit: int) -> Any:
    """The state of a loop that ended. Otherwise raise; exported code gives NaN for floats."""
    is_stopped = _check.bind(is_stopped, limit=limit)

    def spoil(x: Array) -> Array:
        is_float = jnp.issubdtype(x.dtype, jnp.inexact)
        return jnp.where(is_stopped, jnp.full_like(x, jnp.nan if is_float else 0), x)

    return jax.tree.map(spoil, state)


def _raise_if_any(is_stopped: Array, *, limit: int) -> Array:
    if is_stopped.any():
        raise too_many_trips(limit)
    return is_stopped


def _lower(ctx: Any, operand: Any, *, limit: int) -> Any:
    if ctx.module_context.lowering_parameters.for_export:
        return [operand]

    def check(is_stopped: Array) -> Array:
        call = partial(jax.pure_callback, partial(_raise_if_any, limit=limit), is_stopped)
        return lax.cond(is_stopped.any(), call, lambda x: x, is_stopped)

    return mlir.lower_fun(check, multiple_results=False)(ctx, operand)


_check.def_impl(_raise_if_any)
_check.def_abstract_eval(lambda is_stopped, limit: is_stopped)
batching.defvectorized(_check)  # type: ignore[no-untyped-call]
mlir.register_lowering(_check, _lower, cacheable=False)
