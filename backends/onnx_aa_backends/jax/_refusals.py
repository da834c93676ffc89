"""Raises an error from traced code, when that code runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.value_types import Array


class _Refusal(NamedTuple):
    kind: type[Error]
    message: str
    in_export: Literal["pass", "refuse"]


# Raising takes a callback into Python, which `jax.export` forbids. Only a primitive's lowering
# knows whether it is for export.
_check: Any = Primitive("refuse")
_is_exported: Any = Primitive("is_exported")

_counts: ContextVar[Array | bool] = ContextVar("counts", default=True)


def refuse_later(
    values: Any, is_faulty: Array, error: Error, in_export: Literal["pass", "refuse"] = "pass"
) -> Any:
    """The values, which now depend on the check, so that it is not dropped as dead code.

    Exported code cannot raise: it either leaves the check out, or is refused as a whole.
    """
    refusal = _Refusal(type(error), str(error), in_export)
    has_failed = _check.bind(is_faulty & _counts.get(), refusal=refusal)
    return jax.tree.map(lambda x: jnp.where(has_failed, jnp.zeros((), x.dtype), x), values)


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
            return lax.cond(is_faulty.any(), call, lambda x: x, is_faulty)
        if refusal.in_export == "refuse":
            raise InvalidArgumentError(f"exported code cannot report it if {refusal.message}")
        return jnp.zeros_like(is_faulty)

    return mlir.lower_fun(check, multiple_results=False)(ctx, operand)


def _lower_is_exported(ctx: Any) -> Any:
    return mlir.lower_fun(lambda: jnp.bool(_for_export(ctx)), multiple_results=False)(ctx)


_check.def_impl(_raise_if_any)
_check.def_abstract_eval(lambda is_faulty, refusal: is_faulty)
batching.defvectorized(_check)  # type: ignore[no-untyped-call]
mlir.register_lowering(_check, _lower_check, cacheable=False)

_is_exported.def_impl(lambda: jnp.bool(False))
_is_exported.def_abstract_eval(lambda: jax.core.ShapedArray((), jnp.bool))
mlir.register_lowering(_is_exported, _lower_is_exported, cacheable=False)
