"""Traces the bodies of control flow, whose values may be on the host or on the device."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import find_top_trace

from onnx_aa.core import transfer
from onnx_aa.core.context import Context
from onnx_aa.core.sequences import SharedList
from onnx_aa.core.value_types import Symbolic, Value
from onnx_aa_backends.jax._refusals import spoiling

_current_trace: Any = find_top_trace
with jax.core.eval_context():
    _EAGER = _current_trace(())


@jax.tree_util.register_static
@dataclass(frozen=True)
class OnHost:
    """A host value that passes through JAX as it is. Two are equal if their contents are."""

    key: object
    value: Value = field(compare=False)


def is_staging() -> bool:
    """Whether operations are being recorded, as under `jit`, and not run one by one."""
    is_eager = _current_trace(()) is _EAGER
    return not is_eager and isinstance(lax.iota(np.int32, 1), jax.core.Tracer)


def hide(values: Any) -> Any:
    """Keep JAX from tracing the host values in nested lists."""

    def wrap(x: Value) -> Value:
        if isinstance(x, SharedList):
            return hide(list(x))
        if not transfer.is_on_host(x):
            return x
        if isinstance(x, Symbolic):
            return OnHost(id(x) if x.array is not None else repr(x), x)
        if isinstance(x, dict):
            return OnHost(repr(x), x)
        content = tuple(x.flat) if x.dtype == object else x.tobytes()
        return OnHost((x.dtype, x.shape, content), x)

    return jax.tree.map(wrap, values, is_leaf=lambda x: isinstance(x, dict))


def reveal(values: Any) -> Any:
    """Undo `hide`."""
    return jax.tree.map(
        lambda x: x.value if isinstance(x, OnHost) else x,
        values,
        is_leaf=lambda x: isinstance(x, OnHost),
    )


def has_host_part(hidden: Value) -> bool:
    leaves = jax.tree.leaves(hidden, is_leaf=lambda x: isinstance(x, OnHost))
    return any(isinstance(leaf, OnHost) for leaf in leaves)


def upload(ctx: Context, hidden: Value) -> Value:
    """Bring a hidden value to the device, as far as the device has its type."""
    return hide(ctx.to_device(reveal(hidden))) if has_host_part(hidden) else hidden


def layout(hidden: Value) -> object:
    """What lax needs to be the same in both branches, or before and after a trip."""
    leaves, structure = jax.tree.flatten(hidden)
    return structure, [(x.shape, x.dtype) for x in leaves]


def describe(hidden: Value) -> str:
    value = reveal(hidden)
    if isinstance(value, list):
        return f"a sequence of ({', '.join(map(describe, value))})"
    if isinstance(value, Symbolic):
        return "a symbolic size"
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else repr(value)


def traced_once(function: Callable[..., Any]) -> Any:
    """The function with an `eval_shape`, whose trace a later call uses again."""
    return jax.jit(spoiling(function), inline=True)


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
