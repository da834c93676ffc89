"""`aa.diff`: two models side by side, such as a float one and its quantised form.

Both run once, and their values are paired. The second then runs again with each paired value
replaced by the first's, which leaves each layer only its own error.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from onnx_aa.api.session import Session
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.output import table_lines
from onnx_aa.core.value_types import FLOATS, HostArray, Value, declared_type, element_type
from onnx_aa.load import ModelSource
from onnx_aa.research.comparison import title_of
from onnx_aa.research.comparison.distance import has_same_shapes, is_float, relative_error
from onnx_aa.research.report import BaseReport, NodeResult, OutputResult, Result
from onnx_aa.research.watch import Feeds, Watcher, host_feeds, program_of, searching
from onnx_aa.runtime.plan import Step

_ROWS = 15
_ONE_INPUT = "This one input does not tell the outputs apart. `equivalent` tries many."


@dataclass(frozen=True)
class Layer:
    """A value of the first model, and how the second differs there, relative and in the L2 norm."""

    name: str
    op_type: str
    counterpart: str
    """The value's name in the second model."""
    own_error: float
    """With the first model's values as the layer's inputs."""
    drift: float
    """With each model on its own earlier results."""


@dataclass(frozen=True, repr=False)
class Diff(BaseReport):
    """What `aa.diff` found."""

    ranking: Sequence[Layer]
    """The worst own error first."""
    unmatched: Sequence[str]
    """The first model's float values with no counterpart. Their loss counts for the next layer."""

    def _headline(self) -> str:
        apart = max((r.error or 0 for o in self.outputs for r in o.results.values()), default=0)
        outputs = f"The outputs differ by {apart:.1e}." if apart else _ONE_INPUT
        worst = next((layer for layer in self.ranking if layer.own_error), None)
        return outputs + (
            f' "{worst.name}" loses the most, {worst.own_error:.1e}.' if worst else ""
        )

    def _findings(self) -> list[list[str]]:
        return [[f"{len(self.ranking):,} values are matched, and {len(self.unmatched):,} are not."]]

    def _table(self) -> list[str]:
        rows = [
            [layer.name, layer.op_type, f"{layer.own_error:.1e}", f"{layer.drift:.1e}"]
            for layer in self.ranking[:_ROWS]
        ]
        return table_lines(["value", "operator", "own error", "drift"], rows)


class _Recording(Watcher):
    """One run on NumPy, as written."""

    def __init__(self, session: Session, feeds: Feeds, show: Callable[[str], None]) -> None:
        super().__init__(session)
        self._show = show
        self.values: dict[ir.Value, Value] = {}
        """What each node of the main graph gave, in the order of the run."""
        self.outputs = dict(zip(self.program.outputs, self.run(feeds), strict=True))

    def computed(self, step: Step, node: ir.Node, outputs: Sequence[ir.Value]) -> None:
        if not self.path:
            self._show(f"value {len(self.values) + 1:,} of a run of {self.total:,} nodes")
            self.values.update({value: self.shared(value) for value in outputs})


def _own_errors(session: Session, feeds: Feeds, right: Values) -> dict[ir.Value, float]:
    """Return the errors of some values, in a run that replaces each by the right one."""
    errors = {}

    def corrected(step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        results = list(step.run(*inputs))
        for index, value in enumerate(step.node.outputs[: len(results)] if step.node else ()):
            y, expected = results[index], right.get(value)
            is_tensor = isinstance(y, np.ndarray | np.generic) and isinstance(expected, np.ndarray)
            if is_tensor and has_same_shapes(y, expected):
                errors[value] = relative_error(y, expected)
                results[index] = np.asarray(expected, y.dtype)
        return results

    Watcher(session, corrected).run(feeds)
    return errors


def diff(
    model_a: ModelSource,
    model_b: ModelSource,
    feeds: Feeds | None = None,
    *,
    limits: Limits | None = None,
    progress: bool = True,
) -> Diff:
    """Rank the layers of `model_b` by how far each takes it from `model_a`.

    Args:
        feeds: Those of `model_a`. `model_b` gets them by name or else by position, in its types.
        progress: Whether a long run shows on stderr how far it has come.
    """
    a, b = (Session(model, host(), optimize=False, limits=limits) for model in (model_a, model_b))
    first, second = program_of(a), program_of(b)
    inputs = pair_by_name("inputs", first.inputs, second.inputs)
    outputs = pair_by_name("outputs", first.outputs, second.outputs)
    feeds = host_feeds(first.model.graph, feeds)
    with searching("Comparing", progress) as show:
        run_a = _Recording(a, feeds, show)
        feeds_b = {name: feed for name, feed in feeds.items() if name in second.feedable}
        feeds_b |= {str(to.name): cast_feed(to, feeds[str(v.name)]) for v, to in inputs.items()}
        run_b = _Recording(b, feeds_b, show)
        show("matching values")
        made = {v: to for v, to in outputs.items() if v in run_a.values and to in run_b.values}
        pairs = match(run_a.values, run_b.values, inputs | made)
        show("each layer on identical inputs")
        own_errors = _own_errors(b, feeds_b, {to: run_a.values[v] for v, to in pairs.items()})

        layers = []
        for value, other in pairs.items():
            drift = relative_error(run_b.values[other], run_a.values[value])
            op_type = node.op_type if (node := value.producer()) else ""
            own = own_errors.get(other, drift)
            layers.append(Layer(str(value.name), op_type, str(other.name), own, drift))
        ys, others = run_a.outputs, run_b.outputs
        errors = {str(v.name): relative_error(others[to], ys[v]) for v, to in outputs.items()}

    floats = (v for v in run_a.values if element_type(run_a.lowering.type_of(v)) in FLOATS)
    return Diff(
        model=f"{title_of(model_a, a)} (A) and {title_of(model_b, b)} (B)",
        engines=["A", "B"],
        nodes=[NodeResult(x.name, x.op_type, "", _result(x.own_error, x.drift)) for x in layers],
        outputs=[OutputResult(name, _result(error, None), {}) for name, error in errors.items()],
        ranking=sorted(layers, key=lambda layer: -layer.own_error),
        unmatched=[str(value.name) for value in floats if value not in pairs],
    )


def _result(error: float, drift: float | None) -> dict[str, Result]:
    return {"B": Result("differs" if error else "inherited" if drift else "same", error, drift)}


def pair_by_name(kind: str, ours: Sequence[ir.Value], theirs: Sequence[ir.Value]) -> Pairs:
    """Pair inputs or outputs by name, and those that are left over by position."""
    named = {value.name: value for value in theirs}
    pairs = {value: named[value.name] for value in ours if value.name in named}
    rest = [value for value in ours if value not in pairs]
    others = [value for value in theirs if value not in pairs.values()]
    if len(rest) == len(others):
        return pairs | dict(zip(rest, others, strict=True))
    if others if kind == "inputs" else not pairs:
        a, b = (", ".join(str(v.name) for v in values) or "none" for values in (ours, theirs))
        raise InvalidArgumentError(
            f"the models' {kind} do not correspond: the first has {a}, and the second {b}. Give "
            "them the same names."
        )
    return pairs


def cast_feed(declared: ir.Value, feed: Value) -> Value:
    type_ = declared_type(declared)
    if isinstance(feed, np.ndarray) and isinstance(type_, ir.DataType) and type_:
        converted = feed.astype(type_.numpy(), copy=False) if feed.dtype != object else feed
        if type_ in FLOATS or np.array_equal(converted, feed):
            return converted
    return feed


Values: TypeAlias = Mapping[ir.Value, Value]
Pairs: TypeAlias = dict[ir.Value, ir.Value]

_NEAR = 0.3
"""Two tensors that differ by less are no coincidence."""
_FEWEST, _SAMPLE = 8, 512


def match(a: Values, b: Values, known: Pairs) -> Pairs:
    """Add to the `known` pairs, which are inputs and outputs. The surest evidence goes first."""
    matcher = _Matcher(a, b, known)
    matcher.by_name(only_near=True)  # Exporters that count give one name to different values.
    matcher.by_content()
    matcher.by_name(only_near=False)
    matcher.by_structure()
    return {value: matcher.pairs[value] for value in a if value in matcher.pairs}


class _Matcher:
    def __init__(self, a: Values, b: Values, known: Pairs) -> None:
        self._a, self._b = a, b
        self.pairs = dict(known)
        self._taken = set(known.values())

    def by_name(self, only_near: bool) -> None:
        named = {value.name: value for value in self._b}
        for value in self._unmatched():
            if value.name in named:
                other = self._after_quantising(value, named[value.name])
                if self._fits(value, other) and (not only_near or self._gap(value, other) < _NEAR):
                    self._pair(value, other)

    def by_content(self) -> None:
        """Pair tensors that are each other's nearest, which sees through fusions and renaming."""
        groups: dict[tuple[int, ...], tuple[list[ir.Value], list[ir.Value]]]
        groups = defaultdict(lambda: ([], []))
        for value in self._unmatched():
            groups[self._a[value].shape][0].append(value)
        for other, x in self._b.items():
            if is_float(x) and other not in self._taken:
                groups[x.shape][1].append(other)
        for shape, (ours, theirs) in groups.items():
            if not (ours and theirs) or np.prod(shape) < _FEWEST:
                continue
            samples = np.stack([_sample(self._b[other]) for other in theirs])
            gaps = np.stack([np.linalg.norm(samples - _sample(self._a[v]), axis=1) for v in ours])
            for row, (value, column) in enumerate(zip(ours, gaps.argmin(axis=1), strict=True)):
                other = self._after_quantising(value, theirs[column])
                is_mutual = gaps[:, column].argmin() == row and np.ptp(samples[column]) > 0
                if is_mutual and self._fits(value, other) and self._gap(value, other) < _NEAR:
                    self._pair(value, other)

    def by_structure(self) -> None:
        """Pair the results of one operator on paired inputs, however far apart they are."""
        for value in self._unmatched():
            twins = (self._after_quantising(value, twin) for twin in self._same_operator(value))
            if others := [other for other in twins if self._fits(value, other)]:
                gaps = [self._gap(value, other) for other in others]
                self._pair(value, others[gaps.index(min(gaps))])

    def _same_operator(self, value: ir.Value) -> Iterator[ir.Value]:
        node = value.producer()
        assert node is not None
        read = [self.pairs[v] for v in node.inputs if v is not None and v in self.pairs]
        for twin in read[0].consumers() if read else ():
            if twin.op_type == node.op_type and set(read) <= set(twin.inputs):
                yield from twin.outputs[value.index() or 0 :][:1]

    def _after_quantising(self, value: ir.Value, other: ir.Value) -> ir.Value:
        """A quantiser is part of the layer before it, and may do the work of its Relu."""
        if any(reader.op_type == "QuantizeLinear" for reader in value.consumers()):
            return other
        result = other
        for op_type in ("QuantizeLinear", "DequantizeLinear"):
            if {reader.op_type for reader in result.consumers()} != {op_type}:
                return other
            result = result.consumers()[0].outputs[0]
        return result

    def _unmatched(self) -> list[ir.Value]:
        return [value for value, x in self._a.items() if is_float(x) and value not in self.pairs]

    def _fits(self, value: ir.Value, other: ir.Value) -> bool:
        is_free = other in self._b and other not in self._taken
        return is_free and has_same_shapes(self._a[value], self._b[other])

    def _gap(self, value: ir.Value, other: ir.Value) -> float:
        return relative_error(self._b[other], self._a[value])

    def _pair(self, value: ir.Value, other: ir.Value) -> None:
        self.pairs[value] = other
        self._taken.add(other)


def _sample(x: HostArray) -> HostArray:
    sample: HostArray = x.flat[:: x.size // _SAMPLE | 1].astype(np.float64)
    return np.nan_to_num(sample, posinf=0, neginf=0)
