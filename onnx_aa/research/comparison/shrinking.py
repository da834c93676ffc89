"""`aa.shrink`: the smallest model and feeds that still fail."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from copy import deepcopy
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from onnx_aa import load
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.transfer import admit, publish, to_numpy
from onnx_aa.core.value_types import HostArray, Value, tensor_to_numpy
from onnx_aa.research.comparison.engines import Feeds, Subject, named_feeds
from onnx_aa.research.comparison.minimising import minimise
from onnx_aa.research.comparison.progress import Progress
from onnx_aa.research.comparison.specimen import Specimen
from onnx_aa.runtime.feeds import check_feed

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
    fed = _fed(source.graph, named_feeds(feeds))
    named = {str(value.name): feed for value, feed in fed.items()}
    whole = Subject(model, named, [], limits)
    if not fails(whole.proto(), deepcopy(named)):
        raise InvalidArgumentError(
            "the model does not fail as it is, so there is nothing to shrink. The check must be "
            "true of the model and the feeds that are given."
        )
    weights = {
        value: tensor_to_numpy(value.const_value)
        for value in source.graph.initializers.values()
        if value.const_value is not None and value not in fed
    }
    specimen = Specimen(source, limits, weights | fed, set(weights))
    with closing(Progress(progress, "Shrinking")) as show, np.errstate(all="ignore"):
        search = _Search(specimen, fails, show)
        search.run()
    return search.best or (whole.proto(), named)


def _fed(graph: ir.Graph, feeds: Feeds) -> dict[ir.Value, Value]:
    inputs = {str(value.name): value for value in graph.inputs}
    required = [name for name, value in inputs.items() if not value.is_initializer()]
    if not set(required) <= feeds.keys() <= inputs.keys():
        raise InvalidArgumentError(
            f"the feeds are {', '.join(map(str, feeds)) or 'none'}, but the model's inputs are "
            f"{', '.join(required) or 'none'}. Give one feed for each."
        )
    fed = {}
    for name, given in feeds.items():
        type_, feed = check_feed(host(), inputs[name], to_numpy(given))
        fed[inputs[name]] = deepcopy(publish(host(), admit(host(), feed, type_), type_))
    return fed


class _Search:
    def __init__(self, specimen: Specimen, fails: Fails, show: Callable[[str], None]) -> None:
        self._specimen, self._fails, self._show = specimen, fails, show
        self._part = list(specimen.source.graph)
        self._trials = 0
        self.best: tuple[onnx.ModelProto, dict[str, Value]] | None = None

    def run(self) -> None:
        self._show(f"running {len(self._part):,} nodes")
        self._specimen.run(self._part)
        self._drop_nodes()
        while any(map(self._takes, _smaller(self._tensors()))):
            self._drop_nodes()

    def _drop_nodes(self) -> None:
        minimise(self._part, lambda part: self._still_fails(self._specimen, part))

    def _tensors(self) -> _Tensors:
        inputs = self._specimen.inputs_of(self._part) or {}
        return {value: x for value, x in inputs.items() if isinstance(x, np.ndarray)}

    def _takes(self, changes: _Tensors) -> bool:
        """Try other inputs. Those that a node refuses would be another fault."""
        old = self._specimen
        new = replace(old, contents={**old.contents, **changes}, stuck=set())
        new.run(self._part)
        return new.stuck <= old.stuck and self._still_fails(new, self._part)

    def _still_fails(self, specimen: Specimen, part: Sequence[ir.Node]) -> bool:
        self._trials += 1
        self._show(f"{len(self._part):,} nodes left, trial {self._trials:,}")
        if (candidate := specimen.as_model(part)) is not None:
            with suppress(Exception):
                if self._fails(*deepcopy(candidate)):
                    self._specimen, self._part, self.best = specimen, list(part), candidate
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
