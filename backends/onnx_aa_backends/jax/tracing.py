"""What traced code needs: checks that report when it runs, and host values that pass through it.

A callback raises a check's error, or `checkify` returns it. JAX does not promise that a callback's
exception arrives, so the run's results are poisoned as well.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, find_top_trace, get_opaque_trace_state
from jax.interpreters import batching, mlir

from onnx_aa.core import transfer
from onnx_aa.core.context import Context
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.run import current_run, running
from onnx_aa.core.sequences import SharedList
from onnx_aa.core.value_types import Array, Symbolic, Value
from onnx_aa_backends.jax._private import checkify, define_checkify


class _DeferredError(NamedTuple):
    kind: type[Error]
    message: str
    in_export: Literal["pass", "refuse"]


# Raising takes a callback into Python, which `jax.export` forbids. Only a primitive's lowering
# knows whether it is for export.
_check: Any = Primitive("deferred_check")
_is_exported: Any = Primitive("is_exported")

_trace_state: Any = get_opaque_trace_state


def refuse_later(
    values: Any, is_faulty: Array, error: Error, in_export: Literal["pass", "refuse"] = "pass"
) -> Any:
    """The values, which now depend on the check, so that it is not dropped as dead code.

    Exported code cannot raise: it either leaves the check out, or is refused as a whole.
    """
    deferred = _DeferredError(type(error), str(error), in_export)
    has_failed = _check.bind(is_faulty & current_run().is_taken, deferred=deferred)
    if (failures := current_run().failures) is None:
        return _poisoned(values, has_failed)
    failures.append((_trace_state(), has_failed))
    return jax.tree.map(lambda x: jnp.where(has_failed, jnp.zeros((), x.dtype), x), values)


def poisoning(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with all its traced results poisoned if any check within it fails."""

    def call(*arguments: Any) -> Any:
        failures: list[tuple[object, Array]] = []
        with running(failures=failures):
            results = function(*arguments)
        if (outer := current_run().failures) is not None:
            outer += failures
        flags = [flag for trace, flag in failures if trace == _trace_state()]
        return _poisoned(results, reduce(jnp.logical_or, flags)) if flags else results

    return call


def _poisoned(values: Any, has_failed: Array) -> Any:
    """The values, or if the flag is set NaN, False, or the integer that is farthest from zero."""

    def poison(x: Any) -> Any:
        if isinstance(x, SharedList):
            return list(map(poison, x))
        if not is_tracer(x):
            return x
        if jnp.issubdtype(x.dtype, jnp.integer):
            limits = jnp.iinfo(x.dtype)  # type: ignore[no-untyped-call]
            return jnp.where(has_failed, np.array(limits.min or limits.max, x.dtype), x)
        if x.dtype == bool:
            return x & ~has_failed
        # As a factor, NaN reaches the gradient too.
        return jnp.where(has_failed, x * jnp.where(has_failed, jnp.nan, 1).astype(x.dtype), x)

    return jax.tree.map(poison, values)


def only_if(condition: Array) -> running:
    """Under `vmap`, a branch or a trip also runs for the items that do not take it."""
    return running(is_taken=condition & current_run().is_taken)


def is_exported() -> Array:
    """A traced flag that is true in code from `jax.export`."""
    return _is_exported.bind()


def _raise_if_any(is_faulty: Array, *, deferred: _DeferredError) -> Array:
    if is_faulty.any():
        raise deferred.kind(deferred.message)
    return is_faulty


def _for_export(ctx: Any) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def _lower_check(ctx: Any, operand: Any, *, deferred: _DeferredError) -> Any:
    def check(is_faulty: Array) -> Array:
        if not _for_export(ctx):
            call = partial(jax.pure_callback, partial(_raise_if_any, deferred=deferred), is_faulty)
            return is_faulty | lax.cond(is_faulty.any(), call, lambda x: x, is_faulty)
        if deferred.in_export == "refuse":
            raise InvalidArgumentError(f"exported code cannot report it if {deferred.message}")
        return jnp.zeros_like(is_faulty)

    return mlir.lower_fun(check, multiple_results=False)(ctx, operand)


def _checkify(
    first: Any, error: Any, enabled: Any, is_faulty: Array, *, deferred: _DeferredError
) -> Any:
    if not enabled & (checkify.user_checks | checkify.index_checks):
        return error, _check.bind(is_faulty, deferred=deferred)
    message = deferred.message.replace("{", "{{").replace("}", "}}")
    failure = checkify.FailedCheckError(checkify.get_traceback(), message)
    return checkify.assert_func(*first, error, is_faulty.any(), failure), is_faulty


def _lower_is_exported(ctx: Any) -> Any:
    return mlir.lower_fun(lambda: jnp.bool(_for_export(ctx)), multiple_results=False)(ctx)


_check.def_impl(_raise_if_any)
_check.def_abstract_eval(lambda is_faulty, deferred: is_faulty)
batching.defvectorized(_check)  # type: ignore[no-untyped-call]
define_checkify(_check, _checkify)
mlir.register_lowering(_check, _lower_check, cacheable=False)

_is_exported.def_impl(lambda: jnp.bool(False))
_is_exported.def_abstract_eval(lambda: jax.core.ShapedArray((), jnp.bool))
mlir.register_lowering(_is_exported, _lower_is_exported, cacheable=False)


_current_trace: Any = find_top_trace
with jax.core.eval_context():
    _EAGER = _current_trace(())


@jax.tree_util.register_static
@dataclass(frozen=True)
class StaticValue:
    """A host value that passes through JAX as it is. Two are equal if their contents are."""

    key: object
    value: Value = field(compare=False)


def is_tracer(x: object) -> bool:
    return isinstance(x, jax.core.Tracer)


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, and not run one by one."""
    is_eager = _current_trace(()) is _EAGER
    return not is_eager and is_tracer(lax.iota(np.int32, 1))


def wrap_static(values: Any) -> Any:
    """Keep JAX from tracing the host values in nested lists."""

    def wrap(x: Value) -> Value:
        if isinstance(x, SharedList):
            return wrap_static(list(x))
        if not transfer.is_on_host(x):
            return x
        if isinstance(x, Symbolic):
            return StaticValue(id(x) if x.array is not None else repr(x), x)
        if isinstance(x, dict):
            return StaticValue(repr(x), x)
        content = tuple(x.flat) if x.dtype == object else x.tobytes()
        return StaticValue((x.dtype, x.shape, content), x)

    return jax.tree.map(wrap, values, is_leaf=lambda x: isinstance(x, dict))


def unwrap_static(values: Any) -> Any:
    """Undo `wrap_static`."""
    return jax.tree.map(
        lambda x: x.value if isinstance(x, StaticValue) else x,
        values,
        is_leaf=lambda x: isinstance(x, StaticValue),
    )


def has_host_part(wrapped: Value) -> bool:
    leaves = jax.tree.leaves(wrapped, is_leaf=lambda x: isinstance(x, StaticValue))
    return any(isinstance(leaf, StaticValue) for leaf in leaves)


def upload(ctx: Context, wrapped: Value) -> Value:
    """Bring a wrapped value to the device, as far as the device has its type."""
    return wrap_static(ctx.to_device(unwrap_static(wrapped))) if has_host_part(wrapped) else wrapped


def layout(wrapped: Value) -> object:
    """What lax needs to be the same in both branches, or before and after a trip."""
    leaves, structure = jax.tree.flatten(wrapped)
    return structure, [(x.shape, x.dtype) for x in leaves]


def describe(wrapped: Value) -> str:
    value = unwrap_static(wrapped)
    if isinstance(value, list):
        return f"a sequence of ({', '.join(map(describe, value))})"
    if isinstance(value, Symbolic):
        return "a symbolic size"
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else repr(value)


def trace_cached(function: Callable[..., Any]) -> Any:
    """The function with an `eval_shape`, whose trace a later call uses again."""
    return jax.jit(poisoning(function), inline=True)


def by_platform(
    ctx: Context,
    on_cpu: Callable[..., Any],
    elsewhere: Callable[..., Any],
    *arrays: Any,
    **fixed: Any,
) -> Any:
    """Call one of two jitted functions. In the user's trace, the target of its lowering decides."""
    if any(x is not None and ctx.is_in_users_trace(x) for x in arrays):
        return _lowered_by_platform(on_cpu, elsewhere, tuple(fixed.items()), *arrays)
    return (on_cpu if ctx.on_cpu else elsewhere)(*arrays, **fixed)


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _lowered_by_platform(on_cpu: Any, elsewhere: Any, fixed: Any, *arrays: Any) -> Any:
    cpu, default = (partial(function, **dict(fixed)) for function in (on_cpu, elsewhere))
    return lax.platform_dependent(*arrays, cpu=cpu, default=default)
