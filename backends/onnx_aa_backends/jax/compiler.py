"""`compile=True` through `jax.jit`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Var

from onnx_aa.core.backend import Compiler
from onnx_aa.core.value_types import Array
from onnx_aa_backends.jax._buckets import compile_for_bucket
from onnx_aa_backends.jax._staging import is_staging

_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
"""Otherwise a Cast to a half and back may round nothing."""


def _compile(
    function: Callable[..., Sequence[Array]], arguments: Sequence[Array]
) -> Callable[[Sequence[Array]], Sequence[Array]]:
    # A new function each time, because JAX remembers traces by the function's identity.
    traced = jax.make_jaxpr(lambda *arrays: function(*arrays))(*arguments)
    jaxpr, values = _fold_weights(traced.jaxpr, traced.consts)
    # XLA simplifies around the scalars that it sees, but would copy each weight into the program.
    scalars = [x if np.size(x) == 1 else None for x in values]
    weights = [None if np.size(x) == 1 else x for x in values]

    def run(weights: Sequence[Array | None], arrays: Sequence[Array]) -> Sequence[Array]:
        constants = [w if x is None else x for x, w in zip(scalars, weights, strict=True)]
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays)

    executable = jax.jit(run).lower(weights, list(arguments)).compile(_OPTIONS)
    # Beside a sharded feed, each device gets its copy of the weights once.
    placed = jax.device_put(weights, executable.input_shardings[0][0])
    return lambda arrays: executable(placed, list(arrays))


def _fold_weights(jaxpr: Any, values: Sequence[Array]) -> tuple[Jaxpr, list[Array]]:
    """Do now what depends on weights alone, such as giving filters the layout that XLA wants."""
    known = dict(zip(jaxpr.constvars, values, strict=True))
    early, late, made = [], [], set()
    for equation in jaxpr.eqns:
        inputs = _variables(equation.invars)
        must_stay = equation.effects or equation.primitive.name == "optimization_barrier"
        is_constant = not must_stay and all(x in known or x in made for x in inputs)
        # What grows, as a broadcast does, costs less to fuse than to read from memory.
        if is_constant and _size(equation.outvars) <= _size(equation.invars):
            early.append(equation)
            made.update(equation.outvars)
        else:
            late.append(equation)

    read = dict.fromkeys(_variables([*(x for e in late for x in e.invars), *jaxpr.outvars]))
    folded = [x for x in read if x in made]
    if folded:
        first = jaxpr.replace(invars=[], outvars=folded, eqns=early)
        fold = jax.jit(partial(jax.core.eval_jaxpr, first)).lower(values).compile(_OPTIONS)
        known.update(zip(folded, fold(values), strict=True))
    needed = [x for x in read if x in known]
    return jaxpr.replace(constvars=needed, eqns=late), [known[x] for x in needed]


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _size(atoms: Sequence[Any]) -> int:
    return sum(atom.aval.size for atom in atoms)


def _accepts(arrays: Sequence[Array]) -> bool:
    return not (any(isinstance(x, jax.core.Tracer) for x in arrays) or is_staging())


def _describe(x: Array) -> Hashable:
    return x.aval, x.sharding, x.committed


COMPILER = Compiler(
    compile=_compile,
    accepts=_accepts,
    describe=_describe,
    has_control_flow=True,
    compile_flexibly=partial(compile_for_bucket, _compile),
    pads=True,
)
