"""The toolbox of a recipe, which draws the arguments of one node.

A recipe serves every version of its operators. It gives arguments by the schema's names, and each
becomes an input or an attribute, as the version has it. One that the version lacks is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
import onnx
from onnx_ir import AttributeType, DataType

from onnx_aa.api.stored import type_proto
from onnx_aa.core.value_types import (
    FLOATS,
    HALVES,
    NUMPY_DTYPES,
    HostArray,
    SequenceOf,
    Value,
    element_type,
)
from onnx_aa.dispatch.operator import Operator, qualified_name
from onnx_aa.dispatch.signature import Attribute, Formal
from onnx_aa.research.generation.schedule import Focus

T = TypeVar("T")
Key: TypeAlias = int | str
"""An input, by position or by name."""
Recipe: TypeAlias = Callable[["Draw"], None]

RECIPES: dict[str, Recipe] = {}
EXACT: set[str] = set()
"""The operators that round nothing, so that their cases have no tolerance."""

_WORDS = ("", "a", "b", "cat", "Dog", "two words", "é", "日本")
_SPECIAL_FLOATS = (0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, 1e-3, 9, -9)
_NO_FOCUS = Focus()


def recipe(names: str, *, domain: str = "", exact: bool = False) -> Callable[[Recipe], Recipe]:
    """Register a recipe for the operators that `names` lists, with spaces between."""

    def register(function: Recipe) -> Recipe:
        qualified = [qualified_name(domain, name) for name in names.split()]
        RECIPES.update(dict.fromkeys(qualified, function))
        EXACT.update(qualified if exact else ())
        return function

    return register


def types_of(formal: Formal) -> set[DataType]:
    return set(map(element_type, formal.allowed or [DataType.FLOAT]))


def limits(type_: DataType) -> tuple[float, float, float]:
    """A float type's step at 1, its smallest normal number and its largest."""
    info = ml_dtypes.finfo(NUMPY_DTYPES[type_])  # type: ignore[no-untyped-call]
    return float(info.eps), float(info.tiny), float(info.max)


class Draw:
    def __init__(
        self,
        operator: Operator,
        rng: np.random.RandomState,
        dtypes: Collection[DataType],
        focus: Focus = _NO_FOCUS,
    ) -> None:
        self.operator, self.rng, self._dtypes, self.focus = operator, rng, dtypes, focus
        self.is_exact = qualified_name(operator.domain, operator.op_type) in EXACT
        self.op_type, self.signature = operator.op_type, operator.signature
        self.version = operator.schema.since_version if operator.schema else operator.opset
        self.inputs: dict[int, Value] = {}
        self.declared: dict[int, onnx.TypeProto] = {}
        """The types of the inputs that are not plain tensors."""
        self.captured: dict[str, HostArray] = {}
        """Further inputs of the graph, which a subgraph reads."""
        self.attributes: dict[str, Any] = {}
        self.outputs = max(1, sum(not formal.optional for formal in self.signature.outputs))
        self.skipped = 0
        """So many of the first outputs are not asked for."""
        self.constants = set(focus.constants)
        self.traits: dict[str, object] = {}
        """What else sets this case apart. The cases are chosen to show each value of a trait."""
        self.choice: str | None = None
        self.precision = DataType.DOUBLE
        """The operator may compute in this type, however fine its inputs are."""
        self.slack = 1.0
        """Multiplies the absolute tolerance, where terms far above 1 may cancel."""
        self.ulps: int | None = None
        """The relative tolerance of a hard case, in steps of float32 or float64."""
        self._bound: dict[str, DataType] = {}
        self._sizes = self.sample(focus.sizes, len(focus.sizes))
        self._positions = {formal.name: i for i, formal in enumerate(self.signature.inputs)}

    # Plain random choices.

    def chance(self, probability: float = 0.5) -> bool:
        return bool(self.rng.random_sample() < probability)

    def integer(self, low: int, high: int) -> int:
        """Both bounds are included, here and below."""
        return int(self.rng.randint(low, high + 1))

    def integers(self, count: int, low: int, high: int) -> list[int]:
        return [self.integer(low, high) for _ in range(count)]

    def floats(self, count: int, low: float = -1, high: float = 1) -> list[float]:
        return [float(x) for x in self.rng.uniform(low, high, count).astype(np.float32)]

    def pick(self, *options: T) -> T:
        return options[self.integer(0, len(options) - 1)]

    def sample(self, options: Sequence[T], count: int) -> list[T]:
        return [options[i] for i in self.rng.permutation(len(options))[:count]]

    # Shapes and axes.

    def size(self, low: int = 0, high: int = 4) -> int:
        """One of the focus's sizes while they last, and else a small one, which is not 0."""
        if self._sizes and self._sizes[-1] >= low:
            return self._sizes.pop()
        return self.integer(max(low, 1), high)

    def sizes(self, count: int, low: int = 1, high: int = 3) -> list[int]:
        return self.sample([self.size(low, high) for _ in range(count)], count)

    def shape(self, min_rank: int = 0, max_rank: int = 4, *, empty: bool = True) -> list[int]:
        """Two of its axes take a `size`: mostly the last two, which fast kernels tile."""
        rank = self.integer(max(min_rank, min(len(self._sizes), 2, max_rank)), max_rank)
        inner = self.sizes(min(rank, 2), int(not empty), 4)
        shape = self.integers(rank - len(inner), 1, 3) + inner
        return shape if self.chance(0.7) else self.sample(shape, rank)

    def broadcastable(self, shape: Sequence[int]) -> list[int]:
        """A shape that broadcasts to `shape`."""
        kept = shape[self.integer(0, len(shape)) :] if self.chance(0.3) else shape
        return [1 if self.chance(0.2) else size for size in kept]

    def either_end(self, index: int, size: int) -> int:
        """The index, or the same counted from the end, as the texts allow from opset 11."""
        return index - size if self.version >= 11 and self.chance(0.4) else index

    def axis(self, rank: int) -> int:
        return self.either_end(self.integer(0, rank - 1), rank)

    def axes(self, rank: int) -> list[int]:
        chosen = self.sample(range(rank), self.integer(min(1, rank), rank))
        return [self.either_end(axis, rank) for axis in chosen]

    # Types and values.

    def type(self, key: Key, among: Collection[DataType] | None = None) -> DataType:
        """The element type of an input. The first question about its type variable settles it."""
        return self._bind(self.signature.input(self.position(key)), among)

    def output_type(self, among: Collection[DataType] | None = None) -> DataType:
        return self._bind(self.signature.outputs[0], among)

    def values(
        self,
        type_: DataType,
        shape: Sequence[int],
        low: float | None = None,
        high: float | None = None,
        *,
        special: bool | None = None,
    ) -> HostArray:
        """Values between the bounds, or else small ones, as the focus has them.

        With `special`, extreme ones cover the whole type. That is the default where there are no
        bounds and the operator rounds nothing.
        """
        rng, dtype = self.rng, NUMPY_DTYPES[type_]
        if type_ == DataType.STRING:
            return np.asarray(rng.choice(_WORDS, shape)).astype(object)
        if type_ == DataType.BOOL:
            return np.asarray(rng.random_sample(shape) < 0.5)
        is_extreme, is_free = self.focus.values == "extreme", low is None
        special = self.is_exact and is_free if special is None else special
        if type_.is_integer():
            low = max(-5 if low is None else int(low), int(type_.min))
            high = min(5 if high is None else int(high), int(type_.max))
            x = np.asarray(rng.randint(low, high + 1, shape)).astype(dtype)
            if is_extreme and special:
                self.plant(x, self.whole_range(type_), 0.7)
            elif is_extreme and not is_free:
                self.plant(x, [low, high])
            elif is_extreme and x.size and type_.bitwidth >= 32 and not self.inputs:
                # One term that a float of this width would round, and that leaves sums in range.
                x.flat[rng.randint(x.size)] = 2 ** (24 if type_.bitwidth == 32 else 53) + 1
            return x
        low, high = -2 if low is None else low, 2 if high is None else high
        wide = np.asarray(rng.uniform(low, high, shape))
        if self.focus.values == "ties":
            wide = np.clip(np.round(wide * 2) / 2, low, high)
        if dtype.kind == "c":
            wide = wide + 1j * rng.uniform(low, high, shape)
        x = np.asarray(np.abs(wide) + 0.25 if type_ == DataType.FLOAT8E8M0 else wide).astype(dtype)
        if is_extreme and special:
            self.plant(x, _SPECIAL_FLOATS)
            if self.is_exact and type_ in FLOATS:
                eps, tiny, most = limits(type_)
                self.plant(x, [1, 1 + eps, tiny, -tiny, most, -most], 0.2)
            # One is enough to spoil a sum, so they are sometimes rare.
            self.plant(x, self.focus.non_finite or [0], self.pick(0.03, 0.3))
        return x

    def whole_range(self, type_: DataType) -> list[int]:
        """Integers of every length, the limits, and neighbours that narrower types confuse."""
        low, high = int(type_.min), int(type_.max)
        edges = [2**bits + step for bits in (7, 8, 15, 24, 31, 32, 53, 63) for step in (0, 1)]
        spread = self.rng.randint(low, high + 1, 16, np.int64 if low else np.uint64).tolist()
        spread[8:] = [n >> self.integer(0, type_.bitwidth) for n in spread[8:]]
        return [low, high, high - 1, low + 1, *(n for n in edges if n < high), *spread]

    def plant(self, x: HostArray, values: Any, share: float = 0.4) -> None:
        """Write the values over a share of `x`: each in turn, so that all occur if they fit."""
        places = self.rng.permutation(x.size)[: int(x.size * share + self.rng.random_sample())]
        pool = np.array(values, object if isinstance(values[0], int) else None).astype(x.dtype)
        x.flat[places] = np.resize(pool, len(places))

    # The node's arguments.

    def has(self, name: str) -> bool:
        return name in self._positions or self._attribute(name) is not None

    def position(self, key: Key) -> int:
        return key if isinstance(key, int) else self._positions[key]

    def get(self, name: str) -> Any:
        """What was given for an argument, or else its default, or None."""
        if name in self._positions:
            return self.inputs.get(self._positions[name])
        declared = self._attribute(name)
        return self.attributes.get(name, declared and declared.default)

    def tensor(self, key: Key, shape: Sequence[int], *bounds: float, **more: Any) -> HostArray:
        """Give an input the `values` of its type."""
        x = self.inputs[self.position(key)] = self.values(self.type(key), shape, *bounds, **more)
        return x

    def tensors(self, *bounds: float, **shapes: Sequence[int]) -> None:
        """Give values to each required input, and to an optional one half of the time."""
        for name, shape in shapes.items():
            if self.has(name) and not self._is_left_out(name):
                self.tensor(name, shape, *bounds)

    def set(self, **arguments: Any) -> None:
        for name, value in arguments.items():
            if value is not None and name in self._positions:
                dtype = NUMPY_DTYPES[self.type(name)]
                self.inputs[self._positions[name]] = np.asarray(value).astype(dtype)
            elif value is not None and self.has(name):
                self.attributes[name] = value

    def maybe(self, **arguments: Any) -> None:
        """Set each required argument, and an optional one more often than not."""
        for name, value in arguments.items():
            if self.has(name) and not self._is_left_out(name):
                self.set(**{name: value})

    def flags(self, names: str) -> None:
        self.maybe(**{name: self.integer(0, 1) for name in names.split()})

    def some_outputs(self) -> None:
        self.outputs = self.integer(self.outputs, len(self.signature.outputs))

    def cover(self, **traits: object) -> None:
        self.traits.update(traits)

    def mark(self, reason: str, when: object = True) -> None:
        """Say that the specification leaves this case's answer open."""
        if when and self.choice is None:
            self.choice = reason

    def mark_overflow(self, type_: DataType, exact: Any) -> None:
        if type_.is_integer():
            self.mark("integer overflow", np.any((exact < type_.min) | (exact > type_.max)))

    def prefer(self, *types: DataType) -> None:
        """Put other types in the place of the focus's, for the inputs that have none yet."""
        self.focus = replace(self.focus, types=types)

    def _attribute(self, name: str) -> Attribute | None:
        """Without a schema, the kernel's lowercased parameters stand for the attributes."""
        declared = self.signature.attributes
        return declared.get(name if self.operator.schema or name in declared else name.lower())

    def _is_left_out(self, name: str) -> bool:
        if name in self._positions:
            is_optional = self.signature.inputs[self._positions[name]].optional
        else:
            is_optional = not (self._attribute(name) or Attribute()).required
        return is_optional and self.chance(0.4)

    def _bind(self, formal: Formal, among: Collection[DataType] | None) -> DataType:
        variable = formal.variable or formal.name
        if variable not in self._bound:
            allowed = types_of(formal)
            fitting = allowed.intersection(among or ()) or allowed
            options = fitting.intersection(self._dtypes) or fitting
            first = next((type_ for type_ in self.focus.types if type_ in options), None)
            if (
                self.focus.is_large and not self.is_exact
            ):  # Hard cases have the long sums of halves.
                options = options - HALVES or options
            # Every runtime has float32, so it gets the largest share.
            is_usual = DataType.FLOAT in options and self.chance(0.4)
            usual = DataType.FLOAT if is_usual else self.pick(*sorted(options))
            self._bound[variable] = first or usual
        return self._bound[variable]


def has_nan(*arrays: HostArray) -> bool:
    return any(np.any(x != x) for x in arrays)


def is_finite(*arrays: HostArray) -> bool:
    return all(np.isfinite(x.astype(np.float64)).all() for x in arrays)


def generic(d: Draw) -> None:
    """Inputs of one shape, often square so that products fit, or of shapes that broadcast."""
    shape = [d.integer(1, 4)] * d.integer(1, 4) if d.chance(0.3) else d.shape()
    is_declared = d.operator.schema or d.operator.kernel.signature
    for position, formal in enumerate(d.signature.inputs):
        parameter = d.operator.input_parameter(position)
        if not is_declared and parameter and not (parameter.required or parameter.variadic):
            continue
        if is_declared and formal.optional and d.chance(0.4):
            continue
        count = d.integer(max(1, formal.min_count), formal.min_count + 2) if formal.variadic else 1
        for index in range(position, position + count):
            if formal.allowed and all(isinstance(t, SequenceOf) for t in formal.allowed):
                sequence(d, index, [shape] * d.integer(1, 3))
            else:
                d.tensor(index, d.broadcastable(shape) if index and d.chance(0.3) else shape)
    vary_attributes(d, len(shape))
    d.some_outputs()
    d.set(seed=d.integer(0, 99))
    d.mark("random draws", d.operator.kernel.random)


def vary_attributes(d: Draw, rank: int) -> None:
    for name, attribute in d.signature.attributes.items():
        kind, default = attribute.type, attribute.default
        if kind == AttributeType.FLOAT:
            d.maybe(**{name: (default or 1) * d.pick(0.5, 0.75, 2.0)})
        elif kind == AttributeType.INT and name == "axis" and rank:
            d.maybe(axis=d.axis(rank))
        elif kind == AttributeType.INTS and name == "axes" and rank:
            d.maybe(axes=d.axes(rank))
        elif kind == AttributeType.INT and name != "axis":
            d.maybe(**{name: d.integer(0, 1) if default in (0, 1) else d.integer(1, 3)})


def sequence(d: Draw, position: int, shapes: list[list[int]]) -> None:
    type_ = d.type(position)
    d.inputs[position] = [d.values(type_, shape) for shape in shapes]
    d.declared[position] = type_proto(SequenceOf(type_))


def draw_scales(d: Draw, name: str, shape: list[int], smallest: int = -3) -> None:
    """Powers of two, by which every precision multiplies and divides exactly."""
    exponents = d.rng.randint(smallest, smallest + 3, shape)
    d.set(**{name: 2.0 ** (exponents - smallest * d.type(name).is_integer())})
