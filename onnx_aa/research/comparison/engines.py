"""The things that can run a model, behind one interface."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa import load
from onnx_aa.api.session import Session
from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import DeviceInitError, InvalidArgumentError
from onnx_aa.core.libraries import get_backend, host, libraries
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import HALVES, NUMPY_DTYPES, Value
from onnx_aa.load import ModelSource
from onnx_aa.passes.float_ranges import MAY_OVERFLOW, float_type
from onnx_aa.research.comparison.excerpt import Excerpt, whole_proto
from onnx_aa.research.watch import program_of
from onnx_aa.runtime.program import Options

Feeds: TypeAlias = Mapping[str, Value]
Run: TypeAlias = Callable[[Feeds], Any]
Replay: TypeAlias = Callable[[Mapping[ir.Value, Value]], list[Value]]
"""Runs an excerpt on the contents of its inputs."""

_PREPARED = 512
"""How many one-node models an engine keeps ready."""


def named_feeds(feeds: Feeds | None) -> Feeds:
    if not isinstance(feeds, Mapping | None):
        raise InvalidArgumentError(f"the feeds are a {type(feeds).__name__}. Give a dict by name.")
    return feeds or {}


@dataclass(frozen=True)
class Subject:
    """The model as the user gave it."""

    source: load.ModelSource
    feeds: Feeds
    output_names: Sequence[str]
    limits: Limits

    def proto(self) -> onnx.ModelProto:
        """A copy of its own for the caller, with any external data in it."""
        if isinstance(self.source, onnx.ModelProto):
            return deepcopy(self.source)
        return whole_proto(load.read(self.source, self.limits))


class Engine(ABC):
    name: str
    float_dtype: DataType | None = None
    """The type that it gives all floats."""
    narrowed: Mapping[DataType, DataType] = {}

    @abstractmethod
    def run_whole(self, subject: Subject) -> Any:
        """Run the model as the engine's users do, with any optimiser that it has."""

    @abstractmethod
    def prepare(self, excerpt: Excerpt, is_shape_arithmetic: bool = False) -> Replay: ...

    def run_other(self, subject: Subject) -> Any:
        """Run, in the same way, a model other than the one that is being compared."""
        return self.run_whole(subject)

    def run_part(self, excerpt: Excerpt, subject: Subject) -> Any:
        """Run the model up to one of its values, optimiser included."""
        part = excerpt.faithful()
        names = [output.name for output in part.model.graph.output]
        return self.run_whole(
            Subject(part.model, part.feeds(excerpt.inputs), names, subject.limits)
        )

    def tidy(self, results: Any, names: Sequence[str], like: Sequence[Value]) -> list[Value]:
        """An engine's answer as a list of NumPy values. `like` has the types that are due."""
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
        return list(map(self._widen, transfer.to_numpy(list(results)), like))

    def _widen(self, value: Value, like: Value) -> Value:
        if isinstance(value, list) and isinstance(like, list) and like:
            return [self._widen(item, like[0]) for item in value]
        for wide, narrow in self.narrowed.items():
            dtypes = getattr(like, "dtype", None), getattr(value, "dtype", None)
            if dtypes == (NUMPY_DTYPES[wide], NUMPY_DTYPES[narrow]):
                return np.asarray(value, like.dtype)
        return value


class _KnownEngine(Engine):
    """One that needs no shapes and takes weights as feeds, so like nodes share their setup."""

    def __init__(self) -> None:
        self._cached = lru_cache(_PREPARED)(self._start)

    @abstractmethod
    def _start(self, model: bytes, is_shape_arithmetic: bool) -> Run: ...

    def prepare(self, excerpt: Excerpt, is_shape_arithmetic: bool = False) -> Replay:
        part = excerpt.generic
        run = self._cached(part.serialized, is_shape_arithmetic)
        names = [output.name for output in part.model.graph.output]
        like = list(excerpt.outputs.values())
        return lambda contents: self.tidy(run(part.feeds(contents)), names, like)


class _Own(_KnownEngine):
    def __init__(self, backend: Backend, options: Options, session: Session | None) -> None:
        super().__init__()
        self._backend, self._options, self._session = backend, options, session
        self._as_written: Session | None = None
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

    def _start(self, model: bytes, is_shape_arithmetic: bool) -> Run:
        options = replace(self._options, optimize=False, compile=False, fallback="allow")
        if is_shape_arithmetic:  # A session does this on the host, in the model's own types.
            options = replace(options, float_dtype=None)
        backend = host() if is_shape_arithmetic else self._backend
        return partial(_experiment(model, backend, options).run, None)

    def run_whole(self, subject: Subject) -> Any:
        if self.float_dtype in HALVES:  # Rewrites would hide what the type loses.
            options = replace(self._options, optimize=False, compile=False)
            self._as_written = self._as_written or _experiment(
                subject.source, self._backend, options
            )
            return self._as_written.run(subject.output_names, subject.feeds)
        session = self._session or Session(subject.source, self._backend, limits=subject.limits)
        return session.run(subject.output_names, subject.feeds)

    def run_other(self, subject: Subject) -> Any:
        session = _experiment(subject.source, self._backend, self._options)
        return _Own(self._backend, self._options, session).run_whole(subject)

    def run_part(self, excerpt: Excerpt, subject: Subject) -> Any:
        return self.run_whole(replace(subject, output_names=[str(v.name) for v in excerpt.outputs]))


def _experiment(model: ModelSource, backend: Backend, options: Options) -> Session:
    """A session that rounds any feed to its `float_dtype`, even one that overflows."""
    session = Session(model, backend, **vars(options))
    for value in program_of(session).model.graph.inputs:
        value.meta[MAY_OVERFLOW] = True
    return session


class _OnnxRuntime(_KnownEngine):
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

    def _start(self, model: bytes, is_shape_arithmetic: bool) -> Run:
        return self._session(model, is_whole=False)

    def run_whole(self, subject: Subject) -> Any:
        source = subject.source
        is_path = isinstance(source, str | os.PathLike)
        model = os.fsdecode(source) if is_path else subject.proto().SerializeToString()  # type: ignore[arg-type]
        return self._session(model, is_whole=True)(subject.feeds)


class _Reference(_KnownEngine):
    name = "reference"

    def _start(self, model: bytes | onnx.ModelProto, is_shape_arithmetic: bool = False) -> Run:
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(model)
        return lambda feeds: evaluator.run(None, deepcopy(dict(feeds)))

    def run_whole(self, subject: Subject) -> Any:
        return self._start(subject.proto())(subject.feeds)


class _Users(Engine):
    """It gets copies of everything, which it is free to change."""

    def __init__(self, name: str, prepare: Callable[[onnx.ModelProto], Run]) -> None:
        self.name, self._prepare = name, prepare

    def prepare(self, excerpt: Excerpt, is_shape_arithmetic: bool = False) -> Replay:
        part = excerpt.faithful()
        names = [output.name for output in part.model.graph.output]
        run, like = self._prepare(part.model), list(excerpt.outputs.values())
        return lambda contents: self.tidy(run(deepcopy(part.feeds(contents))), names, like)

    def run_whole(self, subject: Subject) -> Any:
        return self._prepare(subject.proto())(deepcopy(subject.feeds))


def _prepare_backend(module: Any, model: onnx.ModelProto) -> Run:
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
        return _Users(name, partial(_prepare_backend, given))
    if callable(given):
        return _Users(name, lambda model: partial(given, model))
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


OUTSIDE: dict[str, Callable[[], Engine]] = {"onnxruntime": _OnnxRuntime, "reference": _Reference}
