"""`aa.shrink`: the smallest model and feeds that still fail."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import TypeAlias, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa import load
from onnx_aa.api.session import Session
from onnx_aa.core import transfer
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import (
    UNKNOWN,
    HostArray,
    Type,
    Value,
    declared_type,
    element_type,
    tensor_to_numpy,
)
from onnx_aa.load import nodes
from onnx_aa.research.comparison.engines import own_proto
from onnx_aa.research.comparison.excerpt import Excerpt, outer_values
from onnx_aa.research.watch import Feeds, host_feeds, searching

T = TypeVar("T")


def minimise(items: Sequence[T], holds: Callable[[list[T]], bool]) -> list[T]:
    """Leave out ever shorter stretches, the last first, until no one item can go."""
    kept, length = list(items), len(items)
    while kept:
        length = (min(length, len(kept)) + 1) // 2
        before = len(kept)
        for start in reversed(range(0, before, length)):
            if holds(fewer := kept[:start] + kept[start + length :]):
                kept = fewer
        if length == 1 and len(kept) == before:
            break
    return kept


@dataclass
class Submodels:
    """Makes models of some nodes, from the contents of their values, even if we cannot run them."""

    source: ir.Model
    limits: Limits
    contents: dict[ir.Value, Value]
    constants: set[ir.Value]
    """The weights, and what is computed from weights alone."""
    failed: set[ir.Node] = field(default_factory=set)
    """The nodes that we could not run. Their results are random, or missing."""

    def type_of(self, value: ir.Value) -> Type:
        declared = declared_type(value)
        is_known = element_type(declared) != UNKNOWN
        return declared if is_known else transfer.type_of(self.contents[value])

    def constant(self, value: ir.Value) -> object | None:
        return self.contents[value] if value in self.constants else None

    def run(self, part: Sequence[ir.Node]) -> None:
        """Compute what some nodes give, each by itself, so that none can stop the others."""
        start = lru_cache(partial(Session, backend=host(), optimize=False, limits=self.limits))
        for node in part:
            made = [value for value in node.outputs if value.name]
            for value in made:
                self.contents.pop(value, None)
            if (inputs := self.inputs_of([node])) is None:
                self.failed.add(node)
                continue
            excerpt = Excerpt(self.source, self, [node], inputs, {})
            try:
                alone = excerpt.generic
                results = start(alone.serialized).run(None, alone.feeds(inputs))
            except Error:
                self.failed.add(node)
                self.contents.update(_random_outputs(excerpt, made, self.limits))
                continue
            self.contents.update(zip(made, results, strict=True))
            if self.constants.issuperset(inputs):
                tensors = (v for v in made if isinstance(self.contents[v], np.ndarray))
                self.constants.update(tensors)

    def inputs_of(self, part: Sequence[ir.Node]) -> dict[ir.Value, Value] | None:
        """What some nodes read from outside. None if part of that is not to be had."""
        read = outer_values(part)
        is_whole = all(value in self.contents for value in read)
        return {value: self.contents[value] for value in read} if is_whole else None

    def as_model(self, part: Sequence[ir.Node]) -> tuple[onnx.ModelProto, dict[str, Value]] | None:
        """Some nodes as a model, with its feeds. It returns whatever none of them reads."""
        if not part or (inputs := self.inputs_of(part)) is None:
            return None
        read = {value for node in part for value in nodes.reads(node)}
        ends = [value for node in part for value in _ends(node, read)]
        known = {v: self.contents[v] for v in ends if v.producer() not in self.failed}
        runnable = Excerpt(self.source, self, part, inputs, known).concrete()
        graph = runnable.model.graph
        declared = {info.name: info for info in graph.output if known}
        outputs = [declared.get(str(value.name)) or _without_sizes(value) for value in ends]
        del graph.output[:]
        graph.output.extend(outputs)
        return runnable.model, runnable.feeds(inputs)


def _ends(node: ir.Node, read: Collection[ir.Value]) -> list[ir.Value]:
    named = [value for value in node.outputs if value.name]
    wanted = [value for value in named if value.uses() or value.is_graph_output()] or named
    return [value for value in wanted if value not in read or value.is_graph_output()]


def _without_sizes(value: ir.Value) -> onnx.ValueInfoProto:
    info = ir.serde.serialize_value(value)
    for dimension in info.type.tensor_type.shape.dim:
        dimension.Clear()
    return info


def _random_outputs(
    excerpt: Excerpt, made: Sequence[ir.Value], limits: Limits
) -> Mapping[ir.Value, Value]:
    """Seeded tensors, as ONNX infers them, or else as declared, or else like the first input."""
    inferred: dict[str | None, ir.Value] = {}
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        outputs = onnx.shape_inference.infer_shapes(excerpt.concrete().model).graph.output
        inferred = {i.name: ir.serde.deserialize_value_info_proto(i, None) for i in outputs}
    like = next((x for x in excerpt.inputs.values() if isinstance(x, np.ndarray)), np.float32(0))
    contents = {}
    for value in made:
        hints = [inferred.get(value.name, value), value]
        types = (declared_type(hint) for hint in hints)
        type_ = next((t for t in types if t != UNKNOWN), transfer.type_of(np.asarray(like)))
        sizes = next((hint.shape for hint in hints if hint.shape is not None), like.shape)
        shape = [
            size if isinstance(size, int) and size >= 0 else dict(enumerate(like.shape)).get(i, 1)
            for i, size in enumerate(sizes)
        ]
        fits = np.prod(shape, dtype=float) * 8 <= limits.max_tensor_bytes
        if isinstance(type_, DataType) and type_ != DataType.STRING and fits:
            draws = np.random.default_rng(0).standard_normal(shape)
            numbers = draws if type_.is_floating_point() else draws > 0
            contents[value] = np.asarray(numbers).astype(type_.numpy())
    return contents


Fails: TypeAlias = Callable[[onnx.ModelProto, dict[str, Value]], object]
_Tensors: TypeAlias = Mapping[ir.Value, HostArray]
_LONGEST_SHAPE = 8


def shrink(
    model: load.ModelSource,
    feeds: Feeds | None,
    fails: Fails,
    *,
    limits: Limits | None = None,
    progress: bool = True,
) -> tuple[onnx.ModelProto, dict[str, Value]]:
    """Take away nodes, and then shorten axes, for as long as a model still fails.

    Args:
        fails: Says whether a ModelProto and its feeds show the fault. It gets copies of them. If
            it raises on a smaller model, that one does not count as failing.
        progress: Whether a long run shows on stderr how far it has come.
    """
    if not callable(fails):
        raise InvalidArgumentError(
            f"`fails` is {fails!r:.80}. Give a function `(model, feeds) -> bool`."
        )
    limits = limits or Limits()
    source = load.read(model, limits)
    named = host_feeds(source.graph, feeds)
    fed = {value: named[str(value.name)] for value in source.graph.inputs if value.name in named}
    if not fails(own_proto(model, limits), deepcopy(named)):
        raise InvalidArgumentError(
            "the model does not fail as it is, so there is nothing to shrink. The check must be "
            "true of the model and the feeds that are given."
        )
    weights = {
        value: tensor_to_numpy(value.const_value)
        for value in source.graph.initializers.values()
        if value.const_value is not None and value not in fed
    }
    submodels = Submodels(source, limits, weights | fed, set(weights))
    with searching("Shrinking", progress) as show:
        search = _Search(submodels, fails, show)
        search.run()
    return search.best or (own_proto(model, limits), named)


class _Search:
    def __init__(self, submodels: Submodels, fails: Fails, show: Callable[[str], None]) -> None:
        self._submodels, self._fails, self._show = submodels, fails, show
        self._part = list(submodels.source.graph)
        self._trials = 0
        self.best: tuple[onnx.ModelProto, dict[str, Value]] | None = None

    def run(self) -> None:
        self._show(f"running {len(self._part):,} nodes")
        self._submodels.run(self._part)
        self._drop_nodes()
        while any(map(self._takes, _smaller(self._tensors()))):
            self._drop_nodes()

    def _drop_nodes(self) -> None:
        minimise(self._part, lambda part: self._still_fails(self._submodels, part))

    def _tensors(self) -> _Tensors:
        inputs = self._submodels.inputs_of(self._part) or {}
        return {value: x for value, x in inputs.items() if isinstance(x, np.ndarray)}

    def _takes(self, changes: _Tensors) -> bool:
        """Try other inputs. Those that a node refuses would be another fault."""
        old = self._submodels
        new = replace(old, contents={**old.contents, **changes}, failed=set())
        new.run(self._part)
        return new.failed <= old.failed and self._still_fails(new, self._part)

    def _still_fails(self, submodels: Submodels, part: Sequence[ir.Node]) -> bool:
        self._trials += 1
        self._show(f"{len(self._part):,} nodes left, trial {self._trials:,}")
        if (candidate := submodels.as_model(part)) is not None:
            with suppress(Exception):
                if self._fails(*deepcopy(candidate)):
                    self._submodels, self._part, self.best = submodels, list(part), candidate
                    return True
        return False


def _smaller(tensors: _Tensors) -> Iterator[_Tensors]:
    """Ways to shorten the axes of one length, the longest first: all together, then each alone."""
    shapes = {
        value: x
        for value, x in tensors.items()
        if x.dtype == np.int64 and x.ndim == 1 and x.size <= _LONGEST_SHAPE
    }
    for length in sorted({n for x in tensors.values() for n in x.shape if n > 1}, reverse=True):
        axes = [(v, i) for v, x in tensors.items() for i, n in enumerate(x.shape) if n == length]
        of_data = [(value, axis) for value, axis in axes if value not in shapes]
        groups = dict.fromkeys(map(tuple, [of_data, axes, *([axis] for axis in axes)]))
        half = (length + 1) // 2
        stretches = dict.fromkeys([(0, 1), (0, half), (length - half, length)])
        if length <= _LONGEST_SHAPE:
            stretches |= dict.fromkeys([(0, length - 1), (1, length)])
        for group in filter(None, groups):
            for start, stop in stretches:
                cut: dict[ir.Value, HostArray] = {}
                for value, axis in group:
                    cut[value] = cut.get(value, tensors[value]).take(range(start, stop), axis)
                yield cut
                # A Reshape or an Expand has the length written out.
                stating = {v: x for v, x in shapes.items() if length in x and v not in cut}
                if stating:
                    yield cut | {
                        v: np.where(x == length, stop - start, x) for v, x in stating.items()
                    }
