"""`aa.trace`: every value of one run, by name."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import array_api_compat
import numpy as np
import onnx_ir as ir

from onnx_aa.api.session import Session, backend_of_feeds, check_feed_names
from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.libraries import backend_of, library_of
from onnx_aa.core.value_types import NUMPY_DTYPES, UNKNOWN, Array, Type, Value, element_type
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.load import ModelSource
from onnx_aa.load.nodes import node_name
from onnx_aa.research.watch import Watcher, program_of
from onnx_aa.runtime.plan import Step

Trips = tuple[int, ...]


@dataclass(frozen=True)
class Info:
    """One value of a trace."""

    name: str
    """Its key in the trace."""
    node: str | None
    """The node that made it. None for a graph's input or initializer."""
    op_type: str | None
    shape: tuple[int, ...] | None
    """None for a sequence, a map or an empty optional."""
    dtype: np.dtype[Any] | None
    """Its ONNX element type, whichever dtype the library carries that in."""
    device: str
    subgraph: str
    """The way to its graph, as in "loop/body/". Empty for the main graph."""
    trip: Trips
    """The trip of each enclosing Loop or Scan, outermost first."""


class _Entry(NamedTuple):
    """What a value held in one trip."""

    value: ir.Value
    type: Type
    path: str
    trip: Trips
    content: Value


class _Recorder(Watcher):
    def __init__(self, session: Session, dead_nodes: bool, keep_trips: int) -> None:
        super().__init__(session, backend=session.backend, dead_nodes=dead_nodes)
        self.entries = defaultdict[ir.Value, deque[_Entry]](lambda: deque(maxlen=keep_trips))
        self.first: dict[str, _Entry] = {}
        self._seen: set[ir.Graph] = set()

    def entered(self, graph: ir.Graph, inputs: Sequence[ir.Value]) -> None:
        for value in inputs:
            self._inspect(self._record(value))
        if graph not in self._seen:
            self._seen.add(graph)
            made = (value for node in graph for value in node.outputs)
            for value in [*graph.initializers.values(), *made]:
                if self.lowering.constant(value) is not None:
                    self._record(value)

    def computed(self, step: Step, node: ir.Node, outputs: Sequence[ir.Value]) -> None:
        for value in outputs:
            self._inspect(self._record(value))

    def _record(self, value: ir.Value) -> _Entry:
        entry = _Entry(value, self.lowering.type_of(value), self.path, self.trips, self.read(value))
        self.entries[value].append(entry)
        return entry

    def _inspect(self, entry: _Entry) -> None:
        for x in () if "nan" in self.first else _floats(entry.content):
            xp = backend_of(x).xp
            if not bool(xp.all(xp.isfinite(x))):
                self.first.setdefault("nonfinite", entry)
                if bool(xp.any(xp.isnan(x))):
                    self.first.setdefault("nan", entry)


def _floats(content: Value) -> Iterator[Array]:
    if isinstance(content, list):
        for item in content:
            yield from _floats(item)
    elif isinstance(content, dict):
        yield from _floats(np.asarray(list(content.values())))
    elif content is not None:
        type_ = element_type(transfer.type_of(content))
        if type_.is_floating_point() or type_.name.startswith("COMPLEX"):
            yield content


class Trace(Mapping[str, Value]):
    """The values of one run by name, in the order in which they came about."""

    def __init__(self, recorder: _Recorder) -> None:
        self._backend, self._first = recorder.session.backend, recorder.first
        self._keys = _keys([entries[-1] for entries in recorder.entries.values()])
        self._entries = {key: recorder.entries[value] for value, key in self._keys.items()}

    def __repr__(self) -> str:
        return f"<Trace of {len(self):,} values on {self._backend}>"

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Value:
        return self._publish(self._find(name)[-1])

    def info(self, name: str) -> Info:
        """The node, shape, dtype and device of a value."""
        return self._describe(self._find(name)[-1])

    def trips(self, name: str) -> dict[Trips, Value]:
        """A value in each of the trips that were kept, by the trip of each enclosing loop."""
        return {entry.trip: self._publish(entry) for entry in self._find(name)}

    @property
    def first_nonfinite(self) -> Info | None:
        """The first feed or node output with a NaN or an infinity in it, in any trip."""
        return self._describe(self._first["nonfinite"]) if self._first else None

    @property
    def first_nan(self) -> Info | None:
        """The same for NaN alone, since many models mask with infinities on purpose."""
        return self._describe(self._first["nan"]) if "nan" in self._first else None

    def _find(self, name: str) -> Sequence[_Entry]:
        if name not in self._entries:
            paths = [key for value, key in self._keys.items() if value.name == name]
            hint = f" Several subgraphs have one: {', '.join(paths)}." if paths else ""
            hint = hint or did_you_mean(str(name), list(self._entries))
            raise KeyError(f'the run has no value "{name}".{hint}')
        return self._entries[name]

    def _publish(self, entry: _Entry) -> Value:
        published = transfer.publish(self._backend.wide, entry.content, entry.type)
        return transfer.narrow_result(self._backend, published, "a value")

    def _describe(self, entry: _Entry) -> Info:
        node, content = entry.value.producer(), self._publish(entry)
        is_tensor = library_of(content) is not None
        element = element_type(entry.type) or element_type(transfer.type_of(content))
        sample = content[0] if isinstance(content, list) and content else content
        device = None if transfer.is_on_host(sample) else array_api_compat.device(sample)
        return Info(
            name=self._keys[entry.value],
            node=None if node is None else node_name(node),
            op_type=None if node is None else node.op_type,
            shape=tuple(content.shape) if is_tensor else None,
            dtype=None if element == UNKNOWN else NUMPY_DTYPES[element],
            device=str(device or "cpu"),
            subgraph=entry.path,
            trip=entry.trip,
        )


def _keys(entries: Sequence[_Entry]) -> dict[ir.Value, str]:
    """Return each value's key: its name, or its path where a subgraph's value shares that name."""
    counts = Counter(entry.value.name for entry in entries)
    keys = {}
    for entry in entries:
        key = str(entry.value.name)
        if entry.path and counts[key] > 1:
            key = entry.path + key
            while key in counts:  # Nodes may share a name too.
                key += "'"
            counts[key] = 1
        keys[entry.value] = key
    return keys


def trace(
    model: ModelSource,
    feeds: Mapping[str, Value] | None = None,
    backend: str | Backend | None = None,
    *,
    keep_trips: int = 8,
    **options: Any,
) -> Trace:
    """Run a model node for node, and return every value by name, those in subgraphs too.

    Args:
        backend: As for `Session`. None follows the feeds.
        keep_trips: How many of its latest trips to keep of a value inside a Loop or Scan.
        options: Further options of `Session`, such as `device`, `kernels` or `float_dtype`.

    Raises:
        Error: If it is a node that failed, the error's `trace` has the values before that node.
    """
    if not isinstance(keep_trips, int) or keep_trips < 1:
        raise InvalidArgumentError(f"keep_trips is {keep_trips!r}. Give a number of at least 1.")
    feeds = {} if feeds is None else feeds
    if (
        backend is None
        and isinstance(feeds, Mapping)
        and not {"device", "providers"} & options.keys()
    ):
        backend = backend_of_feeds(feeds.values())
    session = Session(model, backend, **{**options, "optimize": False})
    check_feed_names(program_of(session).model.graph, feeds)
    # Many values are views of a feed, which the caller may change later.
    own = deepcopy(transfer.to_numpy(feeds))
    try:
        recorder = _Recorder(session, True, keep_trips)
        recorder.run(own)
    except Error:  # A node that no output needs must not stop a model that runs without it.
        recorder = _Recorder(session, False, keep_trips)
        try:
            recorder.run(own)
        except Error as error:
            if recorder.running is not None:
                vars(error)["trace"] = Trace(recorder)
                error.add_note("The values before this node are in the error's `trace`.")
            raise
    return Trace(recorder)
