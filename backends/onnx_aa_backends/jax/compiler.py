"""`compile=True` through `jax.jit`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np

from onnx_aa.backend import Compiler
from onnx_aa.value_types import Array


def _compile(
    function: Callable[..., Sequence[Array]], arguments: Sequence[Array]
) -> Callable[[Sequence[Array]], Sequence[Array]]:
    # A new function each time, because JAX remembers traces by the function's identity.
    traced = jax.make_jaxpr(lambda *arrays: function(*arrays))(*arguments)
    jaxpr = traced.jaxpr
    # XLA simplifies around the scalars that it sees, but would copy each weight into the program.
    scalars = [x if np.size(x) == 1 else None for x in traced.consts]
    weights = [None if np.size(x) == 1 else x for x in traced.consts]

    def run(weights: Sequence[Array | None], arrays: Sequence[Array]) -> Sequence[Array]:
        constants = [w if x is None else x for x, w in zip(scalars, weights, strict=True)]
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays)

    executable = jax.jit(run).lower(weights, list(arguments)).compile()
    # Beside a sharded feed, each device gets its copy of the weights once.
    placed = jax.device_put(weights, executable.input_shardings[0][0])
    return lambda arrays: executable(placed, list(arrays))


def _accepts(arrays: Sequence[Array]) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in arrays)


def _describe(x: Array) -> Hashable:
    return x.aval, x.sharding, x.committed


COMPILER = Compiler(compile=_compile, accepts=_accepts, describe=_describe)
