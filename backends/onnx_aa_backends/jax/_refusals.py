"""Reports an error from traced code, when that code runs.

A callback raises it, or `checkify` returns it. JAX does not promise that a callback's exception
arrives, so the run's results are spoilt as well.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, get_opaque_trace_state
from jax.interpreters import batching, mlir

from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.sequences import SharedList
from onnx_aa.core.value_types import Array
from onnx_aa_backends.jax._private import checkify, define_checkify


class _Refusal(NamedTuple):
    kind: type[Error]
    message: str
    in_export: Literal["pass", "refuse"]


# Raising takes a callback into Python, which `jax.export` forbids. Only a primitive's lowering
# knows whether it is for export.
_check: Any = Primitive("refuse")
_is_exported: Any = Primitive("is_exported")

_trace_state: Any = get_opaque_trace_state
_counts: ContextVar[Array | bool] = ContextVar("counts", default=True)
_failures: ContextVar[list[tuple[object, Array]] | None] = ContextVar("failures", default=None)
"""The flags of the checks so far, each with the trace that it belongs to."""


def refuse_later(
    values: Any, is_faulty: Array, error: Error, in_export: Literal["pass", "refuse"] = "pass"
) -> Any:
    """The values, which now depend on the check, so that it is not dropped as dead code.

    Exported code cannot raise: it either leaves the check out, or is refused as a whole.
    """
    refusal = _Refusal(type(error), str(error), in_export)
    has_failed = _check.bind(is_faulty & _counts.get(), refusal=refusal)
    if (failures := _failures.get()) is None:
        return _spoilt(values, has_failed)
    failures.append((_trace_state(), has_failed))
    return jax.tree.map(lambda x: jnp.where(has_failed, jnp.zeros((), x.dtype), x), values)


def spoiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with all its traced results spoilt if any check within it fails."""

    def call(*arguments: Any) -> Any:
        failures: list[tuple[object, Array]] = []
        token = _failures.set(failures)
        try:
            results = function(*arguments)
        finally:
            _failures.reset(token)
        if (outer := _failures.get()) is not None:
            outer += failures
        flags = [flag for trace, flag in failures if trace == _trace_state()]
        return _spoilt(results, reduce(jnp.logical_or, flags)) if flags else results

    return call


def _spoilt(values: Any, has_failed: Array) -> Any:
    """The values, or if the flag is set NaN, False, or the integer that is farthest from zero."""

    def spoil(x: Any) -> Any:
        if isinstance(x, SharedList):
            return list(map(spoil, x))
        if not isinstance(x, jax.core.Tracer):
            return x
        if jnp.issubdtype(x.dtype, jnp.integer):
            limits = jnp.iinfo(x.dtype)  # type: ignore[no-untyped-call]
            return jnp.where(has_failed, np.array(limits.min or limits.max, x.dtype), x)
        if x.dtype == bool:
            return x & ~has_failed
        # As a factor, NaN reaches the gradient too.
        return jnp.where(has_failed, x * jnp.where(has_failed, jnp.nan, 1).astype(x.dtype), x)

    return jax.tree.map(spoil, values)


@contextmanager
def only_if(condition: Array) -> Iterator[None]:
    """Under `vmap`, a branch or a trip also runs for the items that do not take it."""
    token = _counts.set(condition & _counts.get())
    try:
        yield
    finally:
        _counts.reset(token)


def is_exported() -> Array:
    """A traced flag that is true in code from `jax.export`."""
    return _is_exported.bind()


def _raise_if_any(is_faulty: Array, *, refusal: _Refusal) -> Array:
    if is_faulty.any():
        raise refusal.kind(refusal.message)
    return is_faulty


def _for_export(ctx: Any) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def _lower_check(ctx: Any, operand: Any, *, refusal: _Refusal) -> Any:
    def check(is_faulty: Array) -> Array:
        if not _for_export(ctx):
            call = partial(jax.pure_callback, partial(_raise_if_any, refusal=refusal), is_faulty)
            return is_faulty | lax.cond(is_faulty.any(), call, lambda x: x, is_faulty)
        if refusal.in_export == "refuse":
            raise InvalidArgumentError(f"exported code cannot report it if {refusal.message}")
        return jnp.zeros_like(is_faulty)

    return mlir.lower_fun(check, multiple_results=False)(ctx, operand)


def _checkify(first: Any, error: Any, enabled: Any, is_faulty: Array, *, refusal: _Refusal) -> Any:
    if not enabled & (checkify.user_checks | checkify.index_checks):
        return error, _check.bind(is_faulty, refusal=refusal)
    message = refusal.message.replace("{", "{{").replace("}", "}}")
    failure = checkify.FailedCheckError(checkify.get_traceback(), message)
    return checkify.assert_func(*first, error, is_faulty.any(), failure), is_faulty


def _lower_is_exported(ctx: Any) -> Any:
    return mlir.lower_fun(lambda: jnp.bool(_for_export(ctx)), multiple_results=False)(ctx)


_check.def_impl(_raise_if_any)
_check.def_abstract_eval(lambda is_faulty, refusal: is_faulty)
batching.defvectorized(_check)  # type: ignore[no-untyped-call]
define_checkify(_check, _checkify)
mlir.register_lowering(_check, _lower_check, cacheable=False)

_is_exported.def_impl(lambda: jnp.bool(False))
_is_exported.def_abstract_eval(lambda: jax.core.ShapedArray((), jnp.bool))
mlir.register_lowering(_is_exported, _lower_is_exported, cacheable=False)
