"""`aa.Session`: a model that is ready to run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnx_aa.api import stored
from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import InvalidArgumentError, InvalidValueError
from onnx_aa.core.libraries import (
    Provider,
    backend_of,
    first_that_starts,
    get_backend,
    has_modes,
    host,
    library_of,
)
from onnx_aa.core.limits import Limits
from onnx_aa.core.run import Draws, running
from onnx_aa.core.value_types import Value
from onnx_aa.dispatch.fallback import Fallback
from onnx_aa.dispatch.operator import did_you_mean
from onnx_aa.dispatch.registry import Kernels
from onnx_aa.load import ModelSource, naming_file, record_versions
from onnx_aa.passes.float_ranges import float_type
from onnx_aa.runtime.compiling import require_compiler
from onnx_aa.runtime.feeds import ValueInfo
from onnx_aa.runtime.lower import Placement, placements
from onnx_aa.runtime.program import Options, Program

_MAX_DESCRIBED = 8


class Session:
    """Runs a model in an array library. Threads may share a session.

    Runs are independent, except that each takes the next numbers of a random node's `seed`.

    Args:
        model: A path, bytes, a ModelProto, an onnx_ir model, or a GraphProto (at the newest opset).
        backend: A backend or its name. None follows the feeds of each run.
        device: The device of `backend`, as its library names it.
        providers: In place of `backend`: those to try in order, by our names or onnxruntime's.
            NumPy comes last.
        weights: Arrays by name, which add to or replace the initializers.
        optimize: False runs the graph node for node.
        native: False uses the portable primitives only.
        compile: True hands the graph to the compiler of torch or JAX.
        float_dtype: Retype the model's floats to "float16", "bfloat16", "float32" or "float64".
            Feeds of any of these are then converted.
        fallback: What to do about a node that only NumPy can run: "warn", "allow" or "error".
        kernels: Your own kernels for this session, by `Op` or `domain.Op`.
        limits: Bounds on what the model may ask for.
    """

    def __init__(
        self,
        model: ModelSource,
        backend: str | Backend | None = None,
        device: Any = None,
        providers: Sequence[Provider] | None = None,
        weights: Mapping[str, Any] | None = None,
        optimize: bool = True,
        native: bool = True,
        compile: bool = False,
        float_dtype: Any = None,
        fallback: Fallback = "warn",
        kernels: Kernels | None = None,
        limits: Limits | None = None,
    ) -> None:
        if providers is not None:
            if backend is not None or device is not None:
                raise InvalidArgumentError(
                    f"providers={providers!r} stands in place of `backend` and `device`. Give one "
                    'or the other; a provider may carry its device, as in "torch:cuda".'
                )
            backend = first_that_starts([providers] if isinstance(providers, str) else providers)
        if backend is None and device is not None:
            raise InvalidArgumentError(
                f'device={device!r} needs a library. Give `backend` too, such as backend="torch".'
            )
        self._choice = None if backend is None else (backend, device)
        self._backend = host() if self._choice is None else get_backend(*self._choice)
        self._follows_mode = backend is not None and has_modes(backend)
        if compile and self._choice is not None:
            require_compiler(self._backend)
        options = Options(
            optimize=optimize,
            native=native,
            compile=compile,
            float_dtype=float_dtype,
            fallback=fallback,
            kernels=kernels,
            limits=limits,
        )
        self._program = program = Program(model, weights, options)
        self._inputs = program.feedable
        self._required = {value.name for value in program.inputs}
        self._output_names = [value.name or "" for value in program.outputs]
        self._run_numbers = count()
        with naming_file(model):
            survey = program.survey(self._backend)
        program.report_fallbacks(survey)

    @property
    def backend(self) -> Backend:
        """The chosen backend or, if the session follows its feeds, that of the latest run."""
        return self._backend

    def get_inputs(self) -> list[ValueInfo]:
        """The inputs that must be fed."""
        return [ValueInfo.of(value) for value in self._program.inputs]

    def get_outputs(self) -> list[ValueInfo]:
        return [ValueInfo.of(value) for value in self._program.outputs]

    def placement(self) -> list[Placement]:
        """Where each node runs on `backend`, and why."""
        return placements(self._program.survey(self._backend))

    def __call__(
        self, feeds: Mapping[str, Value] | None = None, **named: Value
    ) -> dict[str, Value]:
        """Run the model, and return its outputs by name. Feeds go in a dict or as keywords."""
        if named and isinstance(feeds := {} if feeds is None else feeds, Mapping):
            for name in named.keys() & feeds.keys():
                raise InvalidArgumentError(
                    f'input "{name}" is given both in the dict and as a keyword. Give it once.'
                )
            feeds = {**feeds, **named}
        return dict(zip(self._output_names, self.run(None, feeds), strict=True))

    def __repr__(self) -> str:
        signature = describe_values(self.get_inputs(), self.get_outputs())
        return f"<Session {signature} on {self._backend if self._choice else 'any backend'}>"

    def __copy__(self) -> Self:
        """The model never changes, so a copy shares it. Seeded nodes start their series again."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _run_numbers=count())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        model, options = self._program.before_retyping, dict(vars(self._program.options))
        record_versions(model.graph)
        if options["float_dtype"] is not None:
            options["float_dtype"] = float_type(options["float_dtype"]).numpy().name
        return {**stored.to_plain(model, options), "backend": chosen_backend(self)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        model, options = stored.from_plain(state)
        Session.__init__(self, model, state["backend"], **options)

    def run(
        self, output_names: Sequence[str] | None = None, feeds: Mapping[str, Value] | None = None
    ) -> list[Value]:
        """Compute the named values, which need not be outputs. None stands for the outputs."""
        feeds = {} if feeds is None else feeds
        is_usual = type(feeds) is dict and self._required <= feeds.keys() <= self._inputs.keys()
        if not (is_usual and (output_names is None or type(output_names) is list)):
            if isinstance(output_names, str | Mapping) or not isinstance(feeds, Mapping):
                raise InvalidArgumentError(
                    "`run` takes a list of output names (or None), then a dict of feeds by name, "
                    'as in `run(None, {"x": x})`.'
                )
            check_feed_names(self._program.model.graph, feeds)
        if self._choice is None:
            self._backend = backend = backend_of_feeds(feeds.values())
        elif self._follows_mode:
            self._backend = backend = get_backend(*self._choice)
        else:
            backend = self._backend
        program, names = self._program, output_names or self._output_names
        if not program.may_draw:
            return program.run(backend, feeds, names)
        with running(draws=Draws(self._run_numbers)):
            return program.run(backend, feeds, names)


def check_feed_names(graph: ir.Graph, feeds: Mapping[str, Value]) -> None:
    """Raise unless each feed is for an input, and each input without an initializer has one."""
    if not isinstance(feeds, Mapping):
        raise InvalidArgumentError(f"the feeds are a {type(feeds).__name__}. Give a dict by name.")
    inputs = {str(value.name): value for value in graph.inputs}
    required = [name for name, value in inputs.items() if not value.is_initializer()]
    expected = ", ".join(required) or "none"
    for name in feeds.keys() - inputs.keys():
        raise InvalidArgumentError(
            f'the model has no input "{name}".{did_you_mean(str(name), list(inputs))} '
            f"Its inputs are: {expected}."
        )
    for name in required:
        if name not in feeds:
            raise InvalidValueError(
                f'the input "{name}" has no feed. Give one feed for each of: {expected}.'
            )


def with_declared_types(session: Session) -> Session:
    """For those who hand results on as NumPy arrays: have the session narrow none of them."""
    session._backend = session.backend.wide
    session._choice = session._backend, None
    return session


def chosen_backend(session: Session) -> str | None:
    """Its name, for a pickle. None if the session follows its feeds."""
    return session._choice and stored.backend_name(get_backend(*session._choice))


def describe_values(inputs: Sequence[ValueInfo], outputs: Sequence[ValueInfo]) -> str:
    """As in `(x: float[N, 2]) -> (y: float[N])`."""

    def describe(value: ValueInfo) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in value.shape or ())
        type_ = re.sub(r"tensor\((\w+)\)", r"\1", value.type or "?")
        return f"{value.name}: {type_}{'' if value.shape is None else f'[{sizes}]'}"

    def listed(values: Sequence[ValueInfo]) -> str:
        rest = len(values) - _MAX_DESCRIBED
        return ", ".join([*map(describe, values[:_MAX_DESCRIBED]), *[f"{rest} more"] * (rest > 0)])

    return f"({listed(inputs)}) -> ({listed(outputs)})"


def backend_of_feeds(feeds: Iterable[Value]) -> Backend:
    """The backend of the first feed that is not NumPy's."""
    for feed in feeds:
        if type(feed) is not np.ndarray and (library_of(feed) or transfer.is_sequence(feed)):
            backend = backend_of(feed) if library_of(feed) else backend_of_feeds(feed)
            if not backend.is_host:
                return backend
    return host()
