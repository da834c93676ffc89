"""Keeps NaN out of gradients. See `Context.guard_gradient`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from onnx_aa.value_types import Array


def guard_gradient(
    function: Callable[..., Array], arrays: Sequence[Array], is_steep: Callable[..., Array] | None
) -> Array:
    # Under `jit` nothing says whether a gradient will be taken. A custom rule is free until it is.
    traced = [index for index, x in enumerate(arrays) if isinstance(x, jax.core.Tracer)]
    if not traced:
        return function(*arrays)
    known = [None if index in traced else x for index, x in enumerate(arrays)]

    @jax.custom_jvp
    def guarded(given: dict[int, Array]) -> Array:
        return function(*_merge(known, given))

    def derivative(primals: Any, tangents: Any) -> Any:
        inputs = _merge(known, primals[0])
        passes = jnp.isfinite(function(*inputs))
        if is_steep is not None:
            passes &= ~is_steep(*inputs)

        def gated(varied: dict[int, Array]) -> Array:
            gates = {i: jnp.where(passes, x, jax.lax.stop_gradient(x)) for i, x in varied.items()}
            return function(*_merge(inputs, gates))

        moves = {i: t for i, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
        return jax.jvp(gated, [{index: inputs[index] for index in moves}], [moves])

    guarded.defjvp(derivative, symbolic_zeros=True)
    return guarded({index: arrays[index] for index in traced})


def _merge(arrays: Sequence[Array], replacements: dict[int, Array]) -> list[Array]:
    return [replacements.get(index, x) for index, x in enumerate(arrays)]
