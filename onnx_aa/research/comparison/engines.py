"""The things that can run a model, behind one interface."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa import load
from onnx_aa.api.session import Session
from onnx_aa.api.stored import to_proto
from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import DeviceInitError, InvalidArgumentError
from onnx_aa.core.libraries import get_backend, host, libraries
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import HALVES, NUMPY_DTYPES, Value
from onnx_aa.load import ModelSource
from onnx_aa.passes.float_ranges import MAY_OVERFLOW, float_type
from onnx_aa.research.comparison.excerpt import Excerpt
from onnx_aa.research.watch import Feeds, program_of
from onnx_aa.runtime.program import Options

Run: TypeAlias = Callable[[Feeds], Any]
Replay: TypeAlias = Callable[[Mapping[ir.Value, Value]], "Answer"]
"""Runs an excerpt on the contents of its inputs."""

_PREPARED = 512
"""How many one-node models an engine keeps ready."""


def own_proto(source: ModelSource, limits: Limits) -> onnx.ModelProto:
    """Return a copy of a model, with any external data in it."""
    if isinstance(source, onnx.ModelProto):
        return deepcopy(source)
    return to_proto(load.read(source, limits))


class Task(NamedTuple):
    """A model to run whole."""

    source: ModelSource
    feeds: Feeds
    names: Sequence[str]
    """Of the outputs."""
    like: Sequence[Value]
    """The outputs of a run as written, which have the types that are due."""
    limits: Limits


class Answer(NamedTuple):
    """What one engine gave."""

    engine: Engine
    outputs: Sequence[Value]


class Engine(ABC):
    name: str
    float_dtype: DataType | None = None
    """The type that it gives all floats."""
    narrowed: Mapping[DataType, DataType] = {}
    takes_generic_models = True
    """It needs no shapes and takes weights as feeds, so like nodes share their setup."""

    def __init__(self) -> None:
        self._cached = lru_cache(_PREPARED if self.takes_generic_models else 0)(self._load_node)

    @abstractmethod
    def _load_node(self, model: bytes, is_shape_arithmetic: bool) -> Run: ...

    @abstractmethod
    def _load_whole(self, task: Task) -> Run: ...

    def for_other_models(self) -> Engine:
        """Return the same engine, without a session of the model that is being compared."""
        return self

    def run(self, task: Task) -> Answer:
        """Run a model as the engine's users do, with any optimiser that it has."""
        return self._answer(self._load_whole(task)(task.feeds), task.names, task.like)

    def run_part(self, excerpt: Excerpt, task: Task) -> Answer:
        """Run the task's model up to some of its values, optimiser included."""
        model, feeds, like = excerpt.case()
        return self.run(Task(model, feeds, output_names(model), like, task.limits))

    def prepare(self, excerpt: Excerpt, is_shape_arithmetic: bool) -> Replay:
        part = excerpt.generic if self.takes_generic_models else excerpt.concrete()
        run = self._cached(part.serialized, is_shape_arithmetic)
        names, like = output_names(part.model), list(excerpt.outputs.values())
        return lambda contents: self._answer(run(part.feeds(contents)), names, like)

    def _answer(self, results: Any, names: Sequence[str], like: Sequence[Value]) -> Answer:
        """Return what an engine gave as a list of NumPy values, in the types of `like`."""
        if isinstance(results, Mapping) and all(name in results for name in names):
            results = [results[name] for name in names]
        elif hasattr(results, "shape"):
            results = [results]
        if not isinstance(results, list | tuple) or len(results) != len(names):
            got = len(results) if isinstance(results, list | tuple) else type(results).__name__
            raise InvalidArgumentError(
                f"the model that it was given has {len(names)} outputs, but it returned {got}. An "
                "engine must run the model that it is given, and return a list or a dict."
            )
        return Answer(self, list(map(self._undo_narrowing, transfer.to_numpy(list(results)), like)))

    def _undo_narrowing(self, value: Value, like: Value) -> Value:
        if isinstance(value, list) and isinstance(like, list) and like:
            return [self._undo_narrowing(item, like[0]) for item in value]
        for wide, narrow in self.narrowed.items():
            dtypes = getattr(like, "dtype", None), getattr(value, "dtype", None)
            if dtypes == (NUMPY_DTYPES[wide], NUMPY_DTYPES[narrow]):
                return np.asarray(value, like.dtype)
        return value


def output_names(model: onnx.ModelProto) -> list[str]:
    return [output.name for output in model.graph.output]


class _Own(Engine):
    def __init__(self, backend: Backend, options: Options, session: Session | None) -> None:
        super().__init__()
        self._backend, self._options, self._session = backend, options, session
        self.narrowed = backend.narrowed
        if options.float_dtype is not None:
            self.float_dtype = float_type(options.float_dtype)
        notes = [
            *([] if self.float_dtype is None else [NUMPY_DTYPES[self.float_dtype].name]),
            *(f"own {name}" for name in options.kernels or ()),
            *([] if options.native else ["portable"]),
            *(["compiled"] if options.compile else []),
        ]
        name = backend.name if backend.on_cpu else str(backend)
        self.name = f"{name} ({', '.join(notes)})" if notes else name
        if self.float_dtype in HALVES:  # Rewrites would hide what the type loses.
            self._options = replace(options, optimize=False, compile=False)
            if session is not None:
                model = program_of(session).before_retyping  # It has the session's own weights.
                self._session = _rounding_session(model, backend, self._options)

    def _load_node(self, model: bytes, is_shape_arithmetic: bool) -> Run:
        options = replace(self._options, optimize=False, compile=False, fallback="allow")
        if is_shape_arithmetic:  # A session does this on the host, in the model's own types.
            options = replace(options, float_dtype=None)
        backend = host() if is_shape_arithmetic else self._backend
        return partial(_rounding_session(model, backend, options).run, None)

    def _load_whole(self, task: Task) -> Run:
        session = self._session or _rounding_session(task.source, self._backend, self._options)
        return partial(session.run, task.names)

    def for_other_models(self) -> Engine:
        return _Own(self._backend, self._options, None)

    def run_part(self, excerpt: Excerpt, task: Task) -> Answer:
        names = [str(value.name) for value in excerpt.outputs]
        return self.run(task._replace(names=names, like=list(excerpt.outputs.values())))


def _rounding_session(model: ModelSource, backend: Backend, options: Options) -> Session:
    """A session that rounds any feed to its `float_dtype`, even one that overflows."""
    session = Session(model, backend, **vars(options))
    for value in program_of(session).model.graph.inputs:
        value.meta[MAY_OVERFLOW] = True
    return session


class _OnnxRuntime(Engine):
    name = "onnxruntime"

    def __init__(self) -> None:
        super().__init__()
        try:
            import onnxruntime
        except ImportError as error:
            raise DeviceInitError(
                f"the engine onnxruntime cannot start: {error}. Install the package onnxruntime."
            ) from error
        self._module = onnxruntime

    def _session(self, model: bytes | str, is_whole: bool) -> Run:
        options = self._module.SessionOptions()
        options.log_severity_level = 4  # What goes wrong is raised, and is in the report.
        if not is_whole:
            options.graph_optimization_level = self._module.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.intra_op_num_threads = 1
            options.enable_cpu_mem_arena = False  # Each session would keep its largest tensors.
        session = self._module.InferenceSession(model, options, ["CPUExecutionProvider"])
        return lambda feeds: session.run(None, dict(feeds))

    def _load_node(self, model: bytes, is_shape_arithmetic: bool) -> Run:
        return self._session(model, is_whole=False)

    def _load_whole(self, task: Task) -> Run:
        if isinstance(task.source, str | os.PathLike):
            return self._session(os.fsdecode(task.source), is_whole=True)
        return self._session(own_proto(task.source, task.limits).SerializeToString(), is_whole=True)


class _OnCopies(Engine):
    """An engine that gets copies of everything, which it is free to change."""

    def __init__(self, name: str, load: Callable[[onnx.ModelProto], Run], is_generic: bool) -> None:
        self.name, self._load, self.takes_generic_models = name, load, is_generic
        super().__init__()

    def _load_node(self, model: bytes, is_shape_arithmetic: bool) -> Run:
        run = self._load(onnx.load_from_string(model))
        return lambda feeds: run(deepcopy(feeds))

    def _load_whole(self, task: Task) -> Run:
        run = self._load(own_proto(task.source, task.limits))
        return lambda feeds: run(deepcopy(feeds))


def _load_reference(model: onnx.ModelProto) -> Run:
    from onnx.reference import ReferenceEvaluator

    return partial(ReferenceEvaluator(model).run, None)


def _load_backend(module: Any, model: onnx.ModelProto) -> Run:
    order = [info.name for info in model.graph.input]
    prepared = module.prepare(model, "CPU")
    return lambda feeds: prepared.run([feeds[name] for name in order if name in feeds])


def make_engine(given: Any, limits: Limits) -> Engine:
    if isinstance(given, Session):
        return _Own(given.backend, program_of(given).options, given)
    if isinstance(given, str) and given in OUTSIDE:
        return OUTSIDE[given]()
    if isinstance(given, str) and given.partition(":")[0] not in libraries():
        known = ", ".join([*sorted(libraries()), *OUTSIDE])
        raise InvalidArgumentError(f"there is no engine named {given!r}. Choose from {known}.")
    if isinstance(given, str | Backend):
        return _Own(get_backend(given), Options(limits=limits), None)
    name = getattr(given, "__name__", type(given).__name__)
    if hasattr(given, "prepare"):
        return _OnCopies(name, partial(_load_backend, given), is_generic=False)
    if callable(given):
        return _OnCopies(name, lambda model: partial(given, model), is_generic=False)
    raise InvalidArgumentError(
        f"{given!r:.80} is no engine. Give a name, a Session, an `onnx.backend` module, or a "
        "function `(model, feeds) -> outputs`."
    )


def make_engines(given: Sequence[Any] | Mapping[str, Any], limits: Limits) -> list[Engine]:
    """The engines, each with a name of its own."""
    if isinstance(given, str) or not isinstance(given, Sequence | Mapping) or len(given) < 2:
        raise InvalidArgumentError(
            f'the engines are {given!r:.80}. Give a list of at least two, such as ["numpy", '
            '"onnxruntime"].'
        )
    labelled = given.items() if isinstance(given, Mapping) else ((None, item) for item in given)
    engines: dict[str, Engine] = {}
    for position, (label, item) in enumerate(labelled, 1):
        engine = make_engine(item, limits)
        engine.name = str(label or engine.name)
        while engine.name in engines:
            engine.name += f" #{position}"
        engines[engine.name] = engine
    return list(engines.values())


OUTSIDE: dict[str, Callable[[], Engine]] = {
    "onnxruntime": _OnnxRuntime,
    "reference": partial(_OnCopies, "reference", _load_reference, is_generic=True),
}
