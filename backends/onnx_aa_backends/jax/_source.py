"""The primitives of `to_source(library="jax")`. Most are the overrides themselves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax.numpy as jnp
from jax import lax

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.control_flow import Values
from onnx_aa.primitives.windows import Windows, lowest
from onnx_aa_backends._overrides import overrides_in
from onnx_aa_backends.jax.matmul import _product
from onnx_aa_backends.jax.tracing import by_platform
from onnx_aa_backends.jax.windows import _hashable, _pool, _pool_keeping_nan


def jax_linear(ctx: Context, x: Array, weight: Array, bias: Array | None = None) -> Array:
    return _product(x, weight, bias) if jnp.issubdtype(x.dtype, jnp.floating) else NotImplemented


def jax_matmul(ctx: Context, a: Array, b: Array, *, bound: int | None = None) -> Array:
    return _product(a, b, None) if jnp.issubdtype(a.dtype, jnp.floating) else NotImplemented


def jax_max_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    if max(windows.dilations) > 1:  # JAX has no gradient for dilated windows.
        return NotImplemented
    pooling = {"identity": lowest(ctx, x), "combine": lax.max, "windows": _hashable(windows)}
    return by_platform(ctx, _pool_keeping_nan, _pool, x, **pooling)


def jax_sum_pool(ctx: Context, x: Array, *, windows: Windows) -> Array:
    return _pool(x, 0, lax.add, _hashable(windows))


def jax_cond(ctx: Context, condition: Array, *branches: Callable[[], Values]) -> Any:
    if not ctx.is_traced(condition):
        return NotImplemented
    return lax.cond(condition.reshape(()), *branches)


def jax_scan(ctx: Context, body: Callable[..., Values], state: Values, xs: Sequence[Array]) -> Any:
    def step(old: Values, slices: Values) -> tuple[Values, Values]:
        results = list(body(*old, *slices))
        return results[: len(old)], results[len(old) :]

    with suppress(TypeError):  # The state changes its shape, or the body needs values.
        return lax.scan(step, list(state), list(xs))
    return NotImplemented


def jax_loop(
    ctx: Context, body: Callable[..., Values], trips: Array | None, condition: Array, state: Values
) -> Any:
    """For a loop without scan outputs whose end is traced, and has no known bound."""
    most: Any = 2**31 - 1
    if trips is not None:
        most = trips.reshape(()) if ctx.is_traced(trips) else min(trips.item(), most)
    if (isinstance(most, int) and most <= 2**12) or not ctx.is_traced(jnp.zeros(())):
        return NotImplemented

    def step(carry: list[Array]) -> list[Array]:
        going, *new = body(*carry)
        return [carry[0] + 1, going.reshape(()), *new]

    with suppress(TypeError):
        first = [ctx.asarray(0), condition.reshape(()), *state]
        return lax.while_loop(lambda carry: carry[1] & (carry[0] < most), step, first)[2:], None
    return NotImplemented


_AS_THEY_ARE = (
    *("relu", "sigmoid", "erf", "gelu", "softmax", "layer_norm", "rms_norm", "attention"),
    *("conv", "fused_conv", "conv_transpose", "take", "pad", "scatter"),
)
FORMS = {name: overrides_in("onnx_aa_backends.jax")[name] for name in _AS_THEY_ARE} | {
    form.__name__.removeprefix("jax_"): form
    for form in (jax_linear, jax_matmul, jax_max_pool, jax_sum_pool, jax_cond, jax_scan, jax_loop)
}
