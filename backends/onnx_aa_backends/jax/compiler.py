"""`compile=True` through `jax.jit`, for fixed sizes or for a bucket of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from threading import Lock
from typing import Any, TypeAlias

import jax
import jaxlib.version
import numpy as np
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.extend.core import Jaxpr, Var

from onnx_aa.core.backend import Changes, Code, Compiler, FlexibleCode
from onnx_aa.core.value_types import Array
from onnx_aa_backends.jax._padded import Padded, resized, size_at
from onnx_aa_backends.jax.tracing import is_staging, is_tracer

_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}
"""Otherwise a Cast to a half and back may round nothing."""
_LEAN = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
"""Otherwise a CPU unpacks all quantised weights before the first layer runs."""
_LARGE = 2**16
_TREES = frozenset({"TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"})
"""XLA fuses a chain of look-ups by repeating the earlier ones for each use, without bound."""
_LISTENING = Lock()
"""JAX would skip a listener if another were removed while it calls them."""


@dataclass(frozen=True)
class _Executable:
    compiled: Any
    is_fresh: bool = False
    """It did not come from a cache. One that did loses its machine code if serialised again."""

    @classmethod
    def of(cls, function: Callable[..., Any], weights: Any, *rest: Any) -> _Executable:
        options = _OPTIONS | (_LEAN if any(map(_is_quantized, jax.tree.leaves(weights))) else {})
        lowered, events = jax.jit(function).lower(weights, *rest), set()

        def note(event: str, **details: Any) -> None:
            events.add(event)

        with _LISTENING:
            jax.monitoring.register_event_listener(note)
            try:
                compiled = lowered.compile(options)
            finally:
                jax.monitoring.unregister_event_listener(note)
        return cls(compiled, "/jax/compilation_cache/cache_hits" not in events)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_fresh:
            raise TypeError("code from a cache cannot be stored again")
        (device,) = self.compiled.runtime_executable().local_devices()  # Sharded code is not kept.
        return _load, (*serialize(self.compiled), device.platform, device.id)


def _load(code: bytes, inputs: Any, outputs: Any, platform: str, number: int) -> _Executable:
    devices = [device for device in jax.devices(platform) if device.id == number]
    return _Executable(deserialize_and_load(code, inputs, outputs, platform, devices))


@dataclass(frozen=True)
class _Code:
    """Its weights are picked from the constants of a trace, and what `fold` makes of them."""

    executable: _Executable
    constants: Sequence[Array]
    fold: _Executable | None
    picks: Sequence[int | None]

    @cached_property
    def _weights(self) -> Any:
        known = _known(self.constants, self.fold)
        weights = [None if index is None else known[index] for index in self.picks]
        # Beside a sharded feed, each device gets its copy of the weights once.
        return jax.device_put(weights, self.executable.compiled.input_shardings[0][0])

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return self.executable.compiled(self._weights, list(arrays))  # type: ignore[no-any-return]


def _known(constants: Sequence[Array], fold: _Executable | None) -> list[Array]:
    return [*constants, *(fold.compiled(constants) if fold else ())]


def _compile(function: Callable[..., Sequence[Array]], arguments: Sequence[Array]) -> Code:
    # A new function each time, because JAX remembers traces by the function's identity.
    traced = jax.make_jaxpr(lambda *arrays: function(*arrays))(*arguments)
    # JAX's own wrapper of a NumPy constant does not survive pickling.
    given = [x if isinstance(x, jax.Array) else jax.device_put(x) for x in traced.consts]
    jaxpr, fold, needed = _fold_weights(traced.jaxpr, given)
    known = _known(given, fold)
    # XLA simplifies around the scalars that it sees, but would copy each weight into the program.
    scalars = [known[index] if np.size(known[index]) == 1 else None for index in needed]
    picks = [index if x is None else None for index, x in zip(needed, scalars, strict=True)]

    def run(weights: Sequence[Array | None], arrays: Sequence[Array]) -> Sequence[Array]:
        constants = [w if x is None else x for x, w in zip(scalars, weights, strict=True)]
        return jax.core.eval_jaxpr(jaxpr, constants, *arrays)

    weights = [None if index is None else known[index] for index in picks]
    return _Code(_Executable.of(run, weights, list(arguments)), given, fold, picks)


def _fold_weights(
    jaxpr: Any, values: Sequence[Array]
) -> tuple[Jaxpr, _Executable | None, list[int]]:
    """Take out what depends on weights alone, such as giving filters the layout that XLA wants.

    Returns the rest, code for that part, and the places in `_known` of what the rest reads.
    """
    early, late, constant = [], [], set(jaxpr.constvars)
    for equation in jaxpr.eqns:
        inputs = _variables(equation.invars)
        must_stay = equation.effects or equation.primitive.name == "optimization_barrier"
        is_quantized = any(_is_quantized(x.aval) for x in inputs)
        is_constant = not (must_stay or is_quantized) and constant.issuperset(inputs)
        # What grows, as a broadcast does, costs less to fuse than to read from memory.
        if is_constant and _size(equation.outvars) <= _size(equation.invars):
            early.append(equation)
            constant.update(equation.outvars)
        else:
            late.append(equation)

    read = dict.fromkeys(_variables([*(x for e in late for x in e.invars), *jaxpr.outvars]))
    needed, given = [x for x in read if x in constant], set(jaxpr.constvars)
    folded = [x for x in needed if x not in given]
    first = jaxpr.replace(invars=[], outvars=folded, eqns=early)
    fold = _Executable.of(partial(jax.core.eval_jaxpr, first), values) if folded else None
    places = {x: index for index, x in enumerate([*jaxpr.constvars, *folded])}
    return jaxpr.replace(constvars=needed, eqns=late), fold, [places[x] for x in needed]


def _is_quantized(x: Array) -> bool:
    return bool(x.dtype.itemsize == 1 and x.size >= _LARGE)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _size(atoms: Sequence[Any]) -> int:
    return sum(atom.aval.size for atom in atoms)


def _accepts(arrays: Sequence[Array]) -> bool:
    return not (any(map(is_tracer, arrays)) or is_staging())


def _describe(x: Array) -> Hashable:
    return x.aval, x.sharding, x.committed


def _settings() -> object:
    devices = [(d.id, d.device_kind, d.client.platform_version) for d in jax.devices()]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return (
        jax.__version__,
        jaxlib.version.__version__,
        devices,
        flags,
        sorted(jax.config.values.items()),
    )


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
    example = {name: arguments[index].shape[axis] for name, (index, axis) in places.items()}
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
    code = _compile(on_padded, _padded(example, arguments, padded_shapes))
    bucket = _Bucket(
        code,
        places,
        buckets,
        _texts(shapes),
        padded_shapes,
        _texts(y.shape for y in traced.out_avals),
        {str(size): most for size, most in bounds.items()},
        _placement(arguments),
    )
    return FlexibleCode(bucket.run, bucket.fits)


@dataclass(frozen=True)
class _Bucket:
    """Its symbolic sizes are text, which another process can read."""

    code: Code
    places: dict[str, tuple[int, int]]
    ranges: dict[str, range]
    shapes: Sequence[Sequence[str]]
    padded_shapes: tuple[Shape, ...]
    result_shapes: Sequence[Sequence[str]]
    bounds: dict[str, int]
    placement: str

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        sizes = self._sizes(arrays)
        results = self.code(_padded(sizes, arrays, self.padded_shapes))
        return _with_shapes(results, _shapes_at(self.result_shapes, sizes))

    def fits(self, arrays: Sequence[Array]) -> bool:
        sizes = self._sizes(arrays)
        return (
            all(size in self.ranges[name] for name, size in sizes.items())
            and tuple(x.shape for x in arrays) == _shapes_at(self.shapes, sizes)
            and all(0 <= size_at(_parsed(n), sizes) <= most for n, most in self.bounds.items())
            and _placement(arrays) == self.placement
        )

    def _sizes(self, arrays: Sequence[Array]) -> dict[str, int]:
        return {name: arrays[index].shape[axis] for name, (index, axis) in self.places.items()}


def _padded(sizes: dict[str, int], arrays: Sequence[Array], shapes: Any) -> list[Array]:
    return [jax.device_put(np.array([*sizes.values()], np.int32)), *_with_shapes(arrays, shapes)]


def _texts(shapes: Iterable[Any]) -> list[list[str]]:
    return [list(map(str, shape)) for shape in shapes]


@lru_cache(maxsize=4096)
def _parsed(size: str) -> Any:
    return jax.export.symbolic_shape(size)[0]


def _symbolic_shapes(
    arguments: Sequence[Array], changes: Changes
) -> tuple[dict[str, tuple[int, int]], list[Any]]:
    """Where each symbol is read, and the arguments' shapes.

    JAX cannot find out that two symbols are equal. So axes of one size share a symbol, as do those
    that have changed alike, such as a cache and its mask.
    """
    places: dict[str, tuple[int, int]] = {}
    known: dict[str, tuple[int, int]] = {}
    texts = _texts(x.shape for x in arguments)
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
    return tuple(tuple(size_at(_parsed(size), sizes) for size in shape) for shape in shapes)


def _placement(arrays: Sequence[Array]) -> str:
    return repr([(x.sharding, x.committed) for x in arrays])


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
    leaves=_TREES,
    settings=_settings,
)
