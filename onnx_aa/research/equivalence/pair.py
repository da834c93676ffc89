"""Tells a difference of meaning between two models from one of rounding.

Both run in float64, which leaves their stored constants as the only rounding. A difference is one
of meaning if noise of the size of that rounding moves neither model's element nearly as far.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import product

import numpy as np
import onnx_ir as ir

from onnx_aa import load
from onnx_aa.api.session import Session
from onnx_aa.core.errors import Error, LimitError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import HALVES, HostArray, Value
from onnx_aa.load import nodes
from onnx_aa.research.comparison import distance
from onnx_aa.research.comparison.judge import PRECISIONS, RoundingNoise, small_and_large
from onnx_aa.research.diff import cast_feed, match, pair_by_name
from onnx_aa.research.watch import Feeds, Watcher, program_of
from onnx_aa.runtime.plan import Step

_NOISY_RUNS, _MARGIN = 12, 4
_EPS = PRECISIONS[np.dtype(np.float32)].eps
_HIGHEST = np.finfo(np.float32).max
_MOST_BYTES = 2**28
_LARGE = 30
"""Past this, a sound formula may overflow, as exp(x) / sum(exp(x)) does."""
_SEEDED = ("Random", "Bernoulli", "Multinomial")


class _Run(Watcher):
    """Keeps each value of the main graph."""

    def __init__(self, session: Session, feeds: Feeds, noise: RoundingNoise | None = None) -> None:
        super().__init__(session, noise.compute if noise else self._noticing_overflow)
        self.values: dict[ir.Value, Value] = {}
        self.overflowed = False
        self.values |= dict(zip(self.program.outputs, self.run(feeds), strict=True))

    def computed(self, step: Step, node: ir.Node, outputs: Sequence[ir.Value]) -> None:
        if not self.path:
            self.values.update({value: self.shared(value) for value in outputs})

    def _noticing_overflow(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        results = step.run(*inputs)
        self.overflowed |= _is_out_of_range(results) and not _is_out_of_range(inputs)
        return results


def _is_out_of_range(values: Sequence[Value]) -> bool:
    return any((np.abs(x) > _HIGHEST).any() for x in filter(distance.is_float, values))


def _draws(node: ir.Node) -> bool:
    return node.op_type.startswith(_SEEDED) or (node.op_type == "Dropout" and len(node.inputs) == 3)


class Side:
    def __init__(self, source: load.ModelSource, limits: Limits | None) -> None:
        self.model = model = load.read(source, limits or Limits())
        weights = (v.const_value.size for v in model.graph.initializers.values() if v.const_value)
        # An input that is made up may be a size or a trip count, and ask for any amount.
        limits = limits or Limits(
            max_tensor_bytes=max(_MOST_BYTES, 8 * max(weights, default=0)), max_loop_trips=10**4
        )
        for seed, node in enumerate(filter(_draws, nodes.all_nodes(model.graph))):
            kind = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
            node.attributes.setdefault("seed", kind("seed", seed))
        graphs = (graph for graph, _ in nodes.graphs(model.graph))
        types = {v.dtype for graph in graphs for v in nodes.named_values(graph).values()}
        self.eps = max((PRECISIONS[t.numpy()].eps for t in HALVES if t in types), default=_EPS)
        with load.naming_file(source):
            self.session = Session(
                model, host(), optimize=False, float_dtype="float64", limits=limits
            )
        self.program = program_of(self.session)

    def noisy(self, feeds: Feeds, trial: int) -> Mapping[ir.Value, Value]:
        # A number with half of the type's bits or fewer was written so, and not rounded.
        noise = RoundingNoise(trial, 2 * self.eps, exact_bits=round(-np.log2(self.eps) / 2))
        with suppress(Error):  # Noise may take an index or a size out of range.
            return _Run(self.session, feeds, noise).values
        return {}


class Pair:
    def __init__(self, a: Side, b: Side) -> None:
        self.a, self.b = a, b
        self._inputs = pair_by_name("inputs", a.program.inputs, b.program.inputs)
        named = {value.name: value for value in b.program.model.graph.inputs}
        self._inputs |= {v: named[v.name] for v in a.program.model.graph.inputs if v.name in named}
        self._outputs = pair_by_name("outputs", a.program.outputs, b.program.outputs)

    def feeds_of_b(self, feeds: Feeds) -> Feeds:
        pairs = ((feeds[str(v.name)], to) for v, to in self._inputs.items() if v.name in feeds)
        return {str(to.name): x if distance.is_float(x) else cast_feed(to, x) for x, to in pairs}

    def difference(self, feeds: Feeds) -> str | None:
        """How an output differs, if one does. It raises if the first model refuses the feeds."""
        ours = dict(zip(self.a.program.outputs, self.a.session.run(None, feeds), strict=True))
        if len(ours) != (count := len(self.b.program.outputs)):
            return f"the first has {len(ours)} outputs, and the second {count}"
        try:
            results = self.b.session.run(None, self.feeds_of_b(feeds))
        except LimitError:
            raise
        except Error as error:
            return f"the second refuses an input that the first takes. {error}".rstrip(".")
        theirs = dict(zip(self.b.program.outputs, results, strict=True))
        found = self._first_apart(self._outputs, ours, theirs, feeds)
        floats = filter(distance.is_float, feeds.values())
        if found and any((np.abs(x) > _LARGE).any() for x in floats):
            return None if any(run.overflowed for run in self._runs(feeds)) else found
        return found

    def first_difference(self, feeds: Feeds) -> str | None:
        with suppress(Error):
            ours, theirs = (run.values for run in self._runs(feeds))
            return self._first_apart(
                match(ours, theirs, self._inputs | self._outputs), ours, theirs, feeds
            )
        return None

    def _runs(self, feeds: Feeds) -> tuple[_Run, _Run]:
        return _Run(self.a.session, feeds), _Run(self.b.session, self.feeds_of_b(feeds))

    def _first_apart(
        self,
        pairs: Mapping[ir.Value, ir.Value],
        ours: Mapping[ir.Value, Value],
        theirs: Mapping[ir.Value, Value],
        feeds: Feeds,
    ) -> str | None:
        """Describe the first pair that noise on neither model brings together."""
        gaps = {v: gap for v, to in pairs.items() if (gap := _excess(ours[v], theirs[to])).any()}
        sides = [(self.a, feeds, ours), (self.b, self.feeds_of_b(feeds), theirs)]
        for trial, (side, given, exact) in product(range(_NOISY_RUNS), sides):
            if not gaps:
                break
            noisy = side.noisy(given, trial)
            for value, gap in gaps.items():
                if (own := value if side is self.a else pairs[value]) in noisy:
                    gaps[value] = _unexplained(gap, noisy[own], exact[own])
            gaps = {value: gap for value, gap in gaps.items() if gap.any()}
        return next(
            (_describe(v, ours[v], pairs[v], theirs[pairs[v]], gaps[v]) for v in gaps), None
        )


def _flat(value: Value) -> HostArray:
    return np.concatenate([x.reshape(-1) for x in distance.tensors(value)] or [np.zeros(0)])


def _excess(a: Value, b: Value) -> HostArray:
    """The gap at each element that one rounding cannot explain. A scalar for other shapes."""
    if not distance.has_same_shapes(a, b):
        return np.asarray(np.inf)
    x, y = _flat(a), _flat(b)
    gap = distance.gaps(x, y)
    if not distance.is_float(x):
        return gap
    return np.where(gap > 2 * _EPS * (distance.sizes(x) + small_and_large(x)[0]), gap, 0)


def _unexplained(gap: HostArray, noisy: Value, exact: Value) -> HostArray:
    if not distance.has_same_shapes(noisy, exact):  # Rounding decides a size.
        return np.zeros_like(gap)
    if not gap.ndim:
        return gap
    return np.where(gap > _MARGIN * distance.gaps(_flat(noisy), _flat(exact)), gap, 0)


def _describe(value: ir.Value, a: Value, other: ir.Value, b: Value, gap: HostArray) -> str:
    at, one, two = "", distance.form(a, any_float=True), distance.form(b, any_float=True)
    if gap.ndim:
        index = gap.argmax()
        one, two = (
            f"{x:.9g}" if distance.is_float(x) else repr(np.asarray(x).item())
            for x in (_flat(a)[index], _flat(b)[index])
        )
        if isinstance(a, np.ndarray) and a.size == gap.size and a.ndim:
            at = f" at {list(map(int, np.unravel_index(index, a.shape)))}"
    first, second = (
        f'"{v.name}"' + (f" ({node.op_type})" if (node := v.producer()) else "")
        for v in (value, other)
    )
    return f"{first}{at} is {one} in the first, and {second} is {two} in the second"
