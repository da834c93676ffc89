"""Takes feeds like earlier ones straight to their compiled code, where that is all of a model.

Checking and moving feeds and results takes longer than a small model's code does. All that it
decides follows from the feeds' classes, dtypes, shapes and devices, so one lookup stands for it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from operator import attrgetter, is_
from typing import NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.memory import LruCache
from onnx_aa.core.run import current_run
from onnx_aa.core.value_types import INTEGERS, Array, Type, Value
from onnx_aa.runtime.compiling.phases import Phase, draws_by_itself, is_users
from onnx_aa.runtime.compiling.versions import MOST_SERVED, Found
from onnx_aa.runtime.plan import Kind, Plan

_describe = attrgetter("__class__", "dtype", "shape", "device")


class Route(NamedTuple):
    """How a plan's inputs and outputs lead to and from its one compiled phase, by position."""

    arguments: Sequence[int]
    deciding: Sequence[int]
    """The inputs whose values the signature may depend on."""
    results: Sequence[int]

    @classmethod
    def of(cls, plan: Plan, phase: Phase, before: Sequence[Phase]) -> Route | None:
        """None if anything but that phase works on tensors."""
        sources = {slot: place for place, slot in enumerate(plan.inputs)}
        read = set(phase.by_value)
        for step in (step for earlier in before for step in earlier.steps):
            if step.kind is Kind.UPLOAD and step.inputs[0] in sources:
                sources[step.outputs[0]] = sources[step.inputs[0]]
            elif (
                step.kind in (Kind.DEVICE, Kind.FALLBACK) or is_users(step) or draws_by_itself(step)
            ):
                return None
            else:
                read.update(step.inputs)
        if not (sources.keys() >= set(phase.tensors) and set(phase.outputs) >= set(plan.outputs)):
            return None
        return cls(
            [sources[slot] for slot in phase.tensors],
            sorted({sources[slot] for slot in read & sources.keys()}),
            [phase.outputs.index(slot) for slot in plan.outputs],
        )


class _Shortcut(NamedTuple):
    find: Callable[[], Found | None]
    on_device: Sequence[str]
    arguments: Sequence[str]
    values: Mapping[str, object]
    """What the deciding feeds must hold, as Python's numbers."""
    results: Sequence[int]


class Shortcuts:
    def __init__(self) -> None:
        self.known = LruCache[_Shortcut](MOST_SERVED)
        self.latest: tuple[Route, Callable[[], Found | None], Sequence[Value]] | None = None
        """Left by a phase that has a route: how to find its code again, and what that gave."""

    def run(
        self, backend: Backend, feeds: Mapping[str, Value], names: Sequence[str]
    ) -> list[Value] | None:
        """None if the run must go the long way, which also names what is wrong."""
        run, compiler = current_run(), backend.compiler
        if not self.known or compiler is None or run.defer_draw or run.observers:
            return None
        with suppress(Exception):
            find, on_device, arguments, values, places = self.known[_key(backend, feeds, names)]
            if not compiler.accepts([feeds[name] for name in on_device]):
                return None
            for name, value in values.items():
                if feeds[name].tolist() != value:
                    return None
            if (found := find()) is None:
                return None
            arrays = [feeds[x] if x in on_device else backend.upload(feeds[x]) for x in arguments]
            if (results := found[0]([*arrays, *found[1]])) is not None:
                return [results[place] for place in places]
            self.known.clear()
        return None

    def learn(
        self,
        backend: Backend,
        feeds: Mapping[str, Value],
        types: Mapping[str, Type],
        names: Sequence[str],
        published: Sequence[Value],
    ) -> None:
        """After a run that went the long way, if that changed no feed and no result."""
        latest, self.latest = self.latest, None
        if latest is None or backend.widening is not None or not backend.on_cpu:
            return
        (route, find, results), inputs = latest, list(types)
        deciding = [inputs[place] for place in route.deciding]
        if (
            all(map(is_, published, [results[place] for place in route.results]))
            and len(transfer.device_arrays(published)) == len(published)
            and all(_is_taken_as_it_is(backend, feeds[name], types[name]) for name in inputs)
            and all(types[name] in (*INTEGERS, DataType.BOOL) for name in deciding)
        ):
            on_device = [name for name in inputs if type(feeds[name]) is not np.ndarray]
            arguments = [inputs[place] for place in route.arguments]
            values = {name: feeds[name].tolist() for name in deciding}
            shortcut = _Shortcut(find, on_device, arguments, values, route.results)
            self.known.put(_key(backend, feeds, names), shortcut)


def _key(backend: Backend, feeds: Mapping[str, Array], names: Sequence[str]) -> Hashable:
    return backend, *names, *feeds, *map(_describe, feeds.values())


def _is_taken_as_it_is(backend: Backend, feed: Value, type_: Type) -> bool:
    is_plain = type_ in backend.dtypes and hasattr(feed, "device")
    return is_plain and transfer.admit(backend, feed, type_) is feed
