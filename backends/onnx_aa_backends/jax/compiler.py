"""`compile=True` through `jax.jit`, for fixed sizes or for a bucket of them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import Jaxpr, Var

from onnx_aa.core.backend import Changes, Code, Compiler, FlexibleCode
from onnx_aa.core.value_types import Array
from onnx_aa_backends.jax._padded import Padded, resized, size_at
from onnx_aa_backends.jax.tracing import is_staging, is_tracer

_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
"""Otherwise a Cast to a half and back may round nothing."""


def _compile(function: Callable[..., Sequence[Array]], arguments: Sequence[Array]) -> Code:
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
    return not (any(map(is_tracer, arrays)) or is_staging())


def _describe(x: Array) -> Hashable:
    return x.aval, x.sharding, x.committed


Shape: TypeAlias = tuple[int, ...]


def bucket_of(size: int) -> range:
    """The sizes that share a program: 2 to 4, 5 to 16, and from there up to each power of two."""
    if size <= 16:
        return range(2, 5) if size <= 4 else range(5, 17)
    last = 1 << (size - 1).bit_length()
    return range(last // 2 + 1, last + 1)


def _compile_for_bucket(
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[Array],
    changes: Changes,
) -> FlexibleCode:
    """One program for a range of sizes. It takes padded arrays, and their true sizes as numbers."""
    if any(len(x.sharding.device_set) > 1 for x in arguments):
        raise NotImplementedError("a sharded array is not padded")
    places, shapes = _symbolic_shapes(arguments, changes)

    def sizes_in(given: Sequence[Shape]) -> dict[str, int]:
        return {name: given[index][axis] for name, (index, axis) in places.items()}

    example = sizes_in([x.shape for x in arguments])
    buckets = {name: bucket_of(size) for name, size in example.items()}
    largest = {name: bucket[-1] for name, bucket in buckets.items()}
    abstract = map(jax.ShapeDtypeStruct, shapes, [x.dtype for x in arguments])
    traced = jax.make_jaxpr(lambda *arrays: function(*arrays))(*abstract)
    bounds: dict[Any, int] = {}

    def bound(size: Any) -> int:
        if size not in bounds:
            bounds[size] = max(size_at(size, largest), size_at(size, example))
        return bounds[size]

    def on_padded(sizes: Array, *arrays: Array) -> Sequence[Array]:
        padded = Padded(bound, dict(zip(places, sizes, strict=True)))
        return padded.run(traced.jaxpr, traced.consts, arrays)

    padded_shapes = tuple(tuple(map(bound, shape)) for shape in shapes)
    result_shapes, placement = [y.shape for y in traced.out_avals], _placement(arguments)

    def pad(arrays: Sequence[Array]) -> list[Array]:
        sizes = np.array(list(sizes_in([x.shape for x in arrays]).values()), np.int32)
        return [jax.device_put(sizes), *_with_shapes(arrays, padded_shapes)]

    code = _compile(on_padded, pad(arguments))

    def run(arrays: Sequence[Array]) -> Sequence[Array]:
        sizes = sizes_in([x.shape for x in arrays])
        return _with_shapes(code(pad(arrays)), _shapes_at(result_shapes, sizes))

    @lru_cache(maxsize=1024)
    def holds_for(*given: Shape) -> bool:
        sizes = sizes_in(given)
        return (
            all(size in buckets[name] for name, size in sizes.items())
            and given == _shapes_at(shapes, sizes)
            and all(0 <= size_at(size, sizes) <= most for size, most in bounds.items())
        )

    return FlexibleCode(
        run, lambda given: holds_for(*(x.shape for x in given)) and _placement(given) == placement
    )


def _symbolic_shapes(
    arguments: Sequence[Array], changes: Changes
) -> tuple[dict[str, tuple[int, int]], list[Any]]:
    """Where each symbol is read, and the arguments' shapes.

    JAX cannot find out that two symbols are equal. So axes of one size share a symbol, as do those
    that have changed alike, such as a cache and its mask.
    """
    places: dict[str, tuple[int, int]] = {}
    known: dict[str, tuple[int, int]] = {}
    texts = [list(map(str, x.shape)) for x in arguments]
    axes = [(x.shape[axis], i, axis) for i, x in enumerate(arguments) for axis in changes[i]]
    for size, index, axis in sorted(axes):
        change = changes[index][axis]
        name = next((n for n, (s, c) in known.items() if c == change and (c or s == size)), None)
        if name is None:
            name = f"n{len(places)}"
            places[name], known[name] = (index, axis), (size, change)
        texts[index][axis] = f"{name} + {size - known[name][0]}"
    buckets = {name: bucket_of(size) for name, (size, _) in known.items()}
    limits = [text for n, b in buckets.items() for text in (f"{n} >= {b[0]}", f"{n} <= {b[-1]}")]
    scope = jax.export.SymbolicScope(limits)
    return places, [jax.export.symbolic_shape(",".join(text), scope=scope) for text in texts]


def _shapes_at(shapes: Sequence[Any], sizes: dict[str, int]) -> tuple[Shape, ...]:
    return tuple(tuple(size_at(size, sizes) for size in shape) for shape in shapes)


def _placement(arrays: Sequence[Array]) -> list[object]:
    return [(x.sharding, x.committed) for x in arrays]


def _with_shapes(arrays: Sequence[Array], shapes: tuple[Shape, ...]) -> list[Array]:
    """Cut arrays, or pad them with zeros. XLA compiles even that for each size, unlike a copy."""
    if any(device.platform != "cpu" for x in arrays for device in x.devices()):
        return list(_all_resized(list(arrays), shapes))
    results = list(arrays)
    for index, (x, shape) in enumerate(zip(arrays, shapes, strict=True)):
        if x.shape != shape:
            y, common = np.zeros(shape, x.dtype), tuple(map(slice, map(min, x.shape, shape)))
            y[common] = np.asarray(x.block_until_ready())[common]
            results[index] = jax.device_put(y, x.sharding if x.committed else None)
    return results


@partial(jax.jit, static_argnums=1)
def _all_resized(arrays: Sequence[Array], shapes: tuple[Shape, ...]) -> list[Array]:
    return list(map(resized, arrays, shapes))


COMPILER = Compiler(
    compile=_compile,
    accepts=_accepts,
    describe=_describe,
    has_control_flow=True,
    compile_flexibly=_compile_for_bucket,
    pads=True,
)
