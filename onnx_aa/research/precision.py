"""`aa.find_precision`: which nodes must stay in float32 for a half model to meet a tolerance.

The search tries its plans by rounding in the float32 model. The one that it settles on is written
as a mixed model, and checked by running that very model.
"""

from __future__ import annotations

import math
import os
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.api.stored import to_proto
from onnx_aa.api.training.save import refuse_data_file
from onnx_aa.core.errors import Error, InvalidArgumentError, LimitError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.output import replacing, table_lines
from onnx_aa.core.value_types import HALVES, NUMPY_DTYPES, HostArray, Value, tensor_to_numpy
from onnx_aa.load import ModelSource, nodes
from onnx_aa.load.copying import copy_model
from onnx_aa.load.nodes import node_name
from onnx_aa.passes.float_ranges import Fit, FloatRanges, convert_floats, float_type
from onnx_aa.passes.float_uses import READ_BITS
from onnx_aa.passes.retype import Retyper
from onnx_aa.passes.sizes import FloatSizes
from onnx_aa.passes.survey import survey_types
from onnx_aa.research.comparison import title_of
from onnx_aa.research.comparison.distance import largest_error, relative_error
from onnx_aa.research.comparison.shrinking import minimise
from onnx_aa.research.report import BaseReport, NodeResult, OutputResult, Result
from onnx_aa.research.watch import Feeds, Watcher, host_feeds, program_of, searching
from onnx_aa.runtime.plan import Step
from onnx_aa.runtime.program import Program

MAX_TRIALS = 160
_ROWS = 20
_BFLOAT16_OPSET = 22
"""The first in which convolutions and pools take bfloat16 too."""


@dataclass(frozen=True, repr=False)
class PrecisionPlan(BaseReport):
    """What `aa.find_precision` found."""

    keep: list[str]
    """The nodes that stay in float32, though they could take the half type."""
    error: float
    """Of the mixed model's worst output, relative and in the L2 norm."""
    is_minimal: bool
    """False if the trials ran out before each kept node was shown to be needed."""
    _mixed: onnx.ModelProto = field(repr=False, compare=False)
    _source: Path | None = field(repr=False, compare=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the mixed model as one ONNX file. Its inputs and outputs keep their types."""
        if self._source is not None and self._source.exists():
            refuse_data_file(Path(path), self._source)
        with replacing(path) as scratch:
            scratch.write_bytes(self._mixed.SerializeToString())
        return Path(path)

    def _headline(self) -> str:
        return (
            f"With {len(self.keep):,} of {len(self.nodes):,} nodes in float32 and the rest in "
            f"{self.engines[1]}, the outputs are within {self.error:.1e}."
        )

    def _findings(self) -> list[list[str]]:
        return [] if self.is_minimal else [["The trials ran out. With more, fewer nodes may do."]]

    def _table(self) -> list[str]:
        results = ((node, node.results[self.engines[1]]) for node in self.nodes)
        rows = [[n.node, n.op_type, f"{r.error:.1e}"] for n, r in results if r.verdict == "kept"]
        table = table_lines(["kept node", "operator", "own error"], rows[:_ROWS]) if rows else []
        more = [f"and {len(rows) - _ROWS:,} more"] * (len(rows) > _ROWS)
        return [*table, *more]


def find_precision(
    model: ModelSource,
    feeds: Feeds | None,
    dtype: Any = "float16",
    *,
    rtol: float = 1e-2,
    max_trials: int = MAX_TRIALS,
    limits: Limits | None = None,
    progress: bool = True,
) -> PrecisionPlan:
    """Find the fewest nodes that must stay in float32, if the rest work in a half type.

    Args:
        dtype: "float16" or "bfloat16".
        rtol: How far each output may be from the float32 model's, relative and in the L2 norm.
        max_trials: After this many runs, no further node is taken out of a plan that works.
        progress: Whether a long run shows on stderr how far it has come.
    """
    if (target := float_type(dtype)) not in HALVES:
        raise InvalidArgumentError(f"dtype={dtype!r} is no half type. Give float16 or bfloat16.")
    if not isinstance(rtol, int | float | np.floating) or not 0 <= rtol < math.inf:
        raise InvalidArgumentError(f"rtol is {rtol!r}. Give a number of at least 0, such as 1e-2.")
    session = _session(model, target, limits)
    feeds = host_feeds(program_of(session).model.graph, feeds)
    with searching("Searching", progress) as show:
        search = _Search(session, feeds, target, show)
        keep, mixed, errors = search.run(float(rtol), max_trials)
    name = NUMPY_DTYPES[target].name
    return PrecisionPlan(
        model=title_of(model, session),
        engines=["float32", name],
        nodes=[
            NodeResult(node_name(node), node.op_type, "", {name: _result(error, node in keep)})
            for node, error in search.own_errors.items()
        ],
        outputs=[
            OutputResult(info.name, {name: _result(error, False)}, {})
            for info, error in zip(session.get_outputs(), errors, strict=True)
        ],
        keep=[node_name(node) for node in search.own_errors if node in keep],
        error=max(errors, default=0.0),
        is_minimal=search.is_minimal,
        _mixed=mixed,
        _source=Path(os.fsdecode(model)) if isinstance(model, str | os.PathLike) else None,
    )


def _result(error: float, is_kept: bool) -> Result:
    return Result("kept" if is_kept else "rounding" if error else "same", error)


def _session(model: ModelSource, target: DataType, limits: Limits | None) -> Session:
    session = Session(model, host(), optimize=False, limits=limits)
    loaded = program_of(session).model
    weights = (value.const_value for value in loaded.graph.initializers.values())
    if sum(weight.nbytes for weight in weights if weight) > onnx.checker.MAXIMUM_PROTOBUF:
        raise LimitError("the mixed model is written as one file, which holds at most 2 GiB.")
    if target == DataType.FLOAT16 or loaded.opset_imports.get("", 99) >= _BFLOAT16_OPSET:
        return session
    try:
        newer = version_converter.convert_version(to_proto(loaded), _BFLOAT16_OPSET)
    except Exception as error:
        raise InvalidArgumentError(
            f"bfloat16 needs opset {_BFLOAT16_OPSET}, to which ONNX cannot convert the model: "
            f"{error}. Export it at that opset."
        ) from error
    newer.ir_version = max(newer.ir_version, 10)
    return Session(newer, host(), optimize=False, limits=limits)


class _Search:
    def __init__(
        self, session: Session, feeds: Feeds, target: DataType, show: Callable[[str], None]
    ) -> None:
        self._session, self._feeds, self._show = session, feeds, show
        self._mixer = Mixer(program_of(session), target)
        self._errors: dict[frozenset[ir.Node], float] = {}
        self.is_minimal = True
        show("the error of each node")
        self.own_errors: dict[ir.Node, float] = {}
        self._exact = Watcher(session, self._measure).run(feeds)

    def _measure(self, step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
        """Try a node in the half type on exact inputs, and return its exact results."""
        exact = step.run(*inputs)
        if step.node is not None and step.node in self._mixer.narrowings:
            rounded = self._mixer.simulate((), set(), step, inputs)
            self.own_errors[step.node] = largest_error(rounded, exact)
        return exact

    def run(self, rtol: float, trials: int) -> tuple[set[ir.Node], onnx.ModelProto, list[float]]:
        """The kept nodes, the mixed model, and the error of each of its outputs."""
        free = [node for node in self.own_errors if node not in self._mixer.out_of_range]
        free.sort(key=lambda node: -self.own_errors[node])
        # The real model may round a little otherwise. The aim is then raised, at last to all nodes.
        for aim in (rtol, rtol * 0.9, rtol / 2, None):
            chosen = free if aim is None else self._fewest(free, aim, trials)
            keep = self._mixer.out_of_range.union(chosen)
            self._show(f"checking a model with {len(keep):,} nodes in float32")
            mixed, limits = self._mixer.mixed(keep), program_of(self._session).limits
            outputs = Session(mixed, host(), optimize=False, limits=limits).run(None, self._feeds)
            errors = list(map(relative_error, outputs, self._exact))
            if max(errors, default=0) <= rtol:
                return keep, mixed, errors
            self.is_minimal = False
        raise InvalidArgumentError(
            f"two runs in float32 differ by {max(errors):.1e}, which is more than rtol={rtol}. "
            "Raise it, or give the model's random nodes a seed."
        )

    def _fewest(self, worst_first: Sequence[ir.Node], rtol: float, trials: int) -> list[ir.Node]:
        def still_meets(keep: Sequence[ir.Node]) -> bool:
            if frozenset(keep) not in self._errors and len(self._errors) >= trials:
                self.is_minimal = False
                return False
            return self._error(keep) <= rtol

        if self._error([]) <= rtol:
            return []
        counts = range(len(worst_first))
        enough = bisect_left(counts, True, key=lambda n: self._error(worst_first[:n]) <= rtol)
        return minimise(worst_first[:enough], still_meets)

    def _error(self, chosen: Sequence[ir.Node]) -> float:
        if (key := frozenset(chosen)) not in self._errors:
            self._show(f"trial {len(self._errors) + 1}, with {len(key):,} nodes in float32")
            keep = key | self._mixer.out_of_range
            run = Watcher(self._session, partial(self._mixer.simulate, keep, set()))
            try:
                self._errors[key] = largest_error(run.run(self._feeds), self._exact)
            except Error:  # Rounding has taken an index or a size out of range.
                self._errors[key] = math.inf
        return self._errors[key]


_INDIFFERENT = ("Shape", "Size", "Cast")
"""They compute nothing in their input's type, and read it in whichever it was made."""


class Narrowing(NamedTuple):
    """The positions of a node's inputs and outputs that take the half type together."""

    inputs: Collection[int]
    outputs: Collection[int]


class Mixer:
    def __init__(self, program: Program, target: DataType) -> None:
        self._model, self.target = program.model, target
        graph, opsets = self._model.graph, self._model.opset_imports
        for node in graph.all_nodes():
            if nodes.opset_of(node, opsets) != opsets.get(node.domain):
                raise InvalidArgumentError(
                    f"{nodes.describe(node, opsets)} is in a function with another opset than the "
                    "model's, which one graph cannot hold. Convert the model to a single opset."
                )
        self._sizes = FloatSizes(graph, survey_types(self._model, program.kernels, program.limits))
        self._fits = FloatRanges(graph, self._sizes, target).fits
        self.narrowings = {node: found for node in graph if (found := self._narrowing(node))}
        """The nodes that can work in the half type."""
        self.out_of_range = {
            node
            for node, narrowing in self.narrowings.items()
            for index in narrowing.inputs
            if (value := node.inputs[index]) and self._fits.get(value) is Fit.NONE
        }
        """Those of them that read a constant which it cannot hold."""
        self._rounded_weights: dict[ir.Value, Value] = {}

    def simulate(
        self, keep: Collection[ir.Node], rounded: set[ir.Value], step: Step, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        """Run a step in float32, rounding its inputs and outputs unless its node is kept.

        `rounded` gathers the values of this run that have been rounded.
        """
        node = step.node
        if node is None or node in keep or node not in self.narrowings:
            return step.run(*inputs)
        read, made = self.narrowings[node]
        given = list(inputs)
        for index in read:
            if (value := node.inputs[index]) is not None and value not in rounded:
                given[index] = self._round_input(value, inputs[index])
        rounded.update(node.outputs[index] for index in made)
        return [self._round(y) if i in made else y for i, y in enumerate(step.run(*given))]

    def _round_input(self, value: ir.Value, x: Value) -> Value:
        if value not in self._rounded_weights and (weight := self.weight(value)) is not None:
            self._rounded_weights[value] = weight.astype(np.float32)
        return self._rounded_weights[value] if value in self._rounded_weights else self._round(x)

    def _round(self, x: Value) -> Value:
        return convert_floats(x, self.target).astype(np.float32)

    def _narrowing(self, node: ir.Node) -> Narrowing | None:
        if node.op_type in (*_INDIFFERENT, *READ_BITS) or nodes.subgraphs(node):
            return None
        if node in self._sizes.nodes:  # Other feeds may have sizes that a half cannot count.
            return None
        opset = self._model.opset_imports.get(node.domain, 1)
        if node.domain or not onnx.defs.has(node.op_type, opset):
            return None
        schema = onnx.defs.get_schema(node.op_type, opset)
        inputs, outputs = (
            {
                index: formal.type_str
                for index, value in enumerate(values)
                if value is not None and value.name and self._sizes.type_of(value) == DataType.FLOAT
                if f"tensor({self.target.name.lower()})"
                in (formal := formals[min(index, len(formals) - 1)]).types
            }
            for values, formals in [(node.inputs, schema.inputs), (node.outputs, schema.outputs)]
        )
        # A type that no output shares saves nothing, or is tied to a sequence or an attribute.
        shared = set(inputs.values()) & set(outputs.values())
        read, made = ([i for i, t in side.items() if t in shared] for side in (inputs, outputs))
        return Narrowing(read, made) if made else None

    def weight(self, value: ir.Value) -> HostArray | None:
        """A constant in the half type. None if the value is computed, or may be fed."""
        if value.const_value is None or (value.is_graph_input() and self._model.ir_version > 3):
            return None
        fit = self._fits.get(value, Fit.ROUNDED)
        return convert_floats(tensor_to_numpy(value.const_value), self.target, fit)

    def mixed(self, keep: Collection[ir.Node]) -> onnx.ModelProto:
        """The model in which all nodes that can work in the half type do, except these."""
        model, made_half = copy_model(self._model), set[ir.Value | None]()
        retyper = Retyper(model.graph)
        pairs = zip(nodes.all_nodes(self._model.graph), nodes.all_nodes(model.graph), strict=True)
        for source, node in list(pairs):
            inputs, outputs = (source not in keep and self.narrowings.get(source)) or ((), ())
            for index in inputs:
                self._convert_weight(retyper, source.inputs[index], node.inputs[index])
            if node.op_type not in _INDIFFERENT:
                halves = (index for index, value in enumerate(node.inputs) if value in made_half)
                types = dict.fromkeys(halves, DataType.FLOAT) | dict.fromkeys(inputs, self.target)
                retyper.read_as(node, types)
            for index in outputs:
                node.outputs[index].dtype = self.target
                made_half.add(node.outputs[index])
        for value in dict.fromkeys(model.graph.outputs):
            if value in made_half:
                retyper.expose_as(value, DataType.FLOAT)
        _remove_unread(model.graph, [value for value, _ in retyper.converted])
        proto = to_proto(model)
        del proto.graph.value_info[:]
        proto.ir_version = max(proto.ir_version, 4)  # Before it, a weight had to be an input.
        return proto

    def _convert_weight(self, retyper: Retyper, source: Any, value: Any) -> None:
        """If `source` is a constant, give `value`, its copy, an initializer in the half type."""
        key = (value, self.target)
        if key not in retyper.converted and (weight := self.weight(source)) is not None:
            name = retyper.name_for(value, self.target)
            retyper.converted[key] = ir.val(name, const_value=ir.Tensor(weight, self.target))
            retyper.root.register_initializer(retyper.converted[key])


def _remove_unread(graph: ir.Graph, values: Sequence[ir.Value]) -> None:
    """Remove the constants among these values that are now read only in the half type."""
    unread = [value for value in values if not value.uses() and not value.is_graph_output()]
    graph.remove(filter(None, (value.producer() for value in unread)))
    for value in filter(ir.Value.is_initializer, unread):
        del graph.initializers[str(value.name)]
        if value.is_graph_input():
            graph.inputs.remove(value)
