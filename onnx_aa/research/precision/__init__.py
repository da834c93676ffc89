"""`aa.find_precision`: which nodes must stay in float32 for a half model to meet a tolerance.

The search tries its plans by `rounding` in the float32 model. The one that it settles on is written
by `mixing`, and checked by running that very model.
"""

from __future__ import annotations

import math
import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import version_converter
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.api.training.save import refuse_data_file
from onnx_aa.core.errors import Error, InvalidArgumentError, LimitError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.output import replacing, table_lines
from onnx_aa.core.value_types import HALVES, NUMPY_DTYPES, Value
from onnx_aa.load import ModelSource
from onnx_aa.load.nodes import node_name
from onnx_aa.passes.float_ranges import float_type
from onnx_aa.research.comparison import as_declared, title_of
from onnx_aa.research.comparison.distance import relative_error
from onnx_aa.research.comparison.engines import Feeds, named_feeds
from onnx_aa.research.comparison.excerpt import whole_proto
from onnx_aa.research.comparison.judge import error_between
from onnx_aa.research.comparison.shrinking import minimise
from onnx_aa.research.precision.mixing import Mixer, OwnErrors, Rounded
from onnx_aa.research.report import BaseReport, NodeResult, OutputResult, Result
from onnx_aa.research.watch import Progress, program_of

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

    def _blocks(self) -> list[list[str]]:
        results = ((node, node.results[self.engines[1]]) for node in self.nodes)
        rows = [[n.node, n.op_type, f"{r.error:.1e}"] for n, r in results if r.verdict == "kept"]
        table = table_lines(["kept node", "operator", "own error"], rows[:_ROWS]) if rows else []
        more = [f"and {len(rows) - _ROWS:,} more"] * (len(rows) > _ROWS)
        return [[self._headline()], [*table, *more], *self._findings()]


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
    feeds = as_declared(session, named_feeds(feeds))
    with closing(Progress(progress, "Searching")) as show, np.errstate(all="ignore"):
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
        newer = version_converter.convert_version(whole_proto(loaded), _BFLOAT16_OPSET)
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
        self._weights: dict[ir.Value, Value] = {}
        self._errors: dict[frozenset[ir.Node], float] = {}
        self.is_minimal = True
        show("the error of each node")
        first = OwnErrors(session, self._mixer, self._weights)
        self._exact = first.run(feeds)
        self.own_errors = first.errors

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
            run = Rounded(self._session, self._mixer, self._weights, key | self._mixer.out_of_range)
            try:
                self._errors[key] = error_between(run.run(self._feeds), self._exact)
            except Error:  # Rounding has taken an index or a size out of range.
                self._errors[key] = math.inf
        return self._errors[key]
