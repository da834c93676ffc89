"""One entry of the eager cache: from Python arguments to a bound kernel, and back."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import InvalidArgumentError, NarrowingError
from onnx_aa.core.libraries import backend_of, get_backend, host, library_of
from onnx_aa.core.limits import Limits
from onnx_aa.core.run import current_run
from onnx_aa.core.sequences import plain
from onnx_aa.core.value_types import FLOATS, HALVES, UNKNOWN, SequenceOf, Type, Value, element_type
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.binder import Call
from onnx_aa.dispatch.fallback import Fallbacks, explain
from onnx_aa.dispatch.operator import Operator, expand_function_body
from onnx_aa.dispatch.parameters import Role
from onnx_aa.dispatch.registry import canonical_domain
from onnx_aa.passes.survey import Subgraph
from onnx_aa.runtime.execution import Invocation, execute, restore_narrowed
from onnx_aa.runtime.lower import Lowering


class Defaults(NamedTuple):
    """What `aa.opset` and `aa.use` have set for the eager calls of one thread or task."""

    opsets: tuple[tuple[str, int], ...] = ()
    backend: Backend | None = None


_DEFAULTS = ContextVar("eager defaults", default=Defaults())  # noqa: B039 - It is immutable.
eager_defaults = _DEFAULTS.get


@contextmanager
def _with_defaults(**changes: Any) -> Iterator[None]:
    token = _DEFAULTS.set(eager_defaults()._replace(**changes))
    try:
        yield
    finally:
        _DEFAULTS.reset(token)


def check_opset(version: int) -> None:
    if not isinstance(version, int) or isinstance(version, bool) or version < 1:
        raise InvalidArgumentError(f"{version!r} is no opset. Give a whole number from 1 up.")


@contextmanager
def opset(version: int, domain: str = "") -> Iterator[None]:
    """Give the eager calls of a domain this opset, unless they name their own."""
    check_opset(version)
    opsets = {**dict(eager_defaults().opsets), canonical_domain(domain): version}
    with _with_defaults(opsets=tuple(opsets.items())):
        yield


@contextmanager
def use(backend: str | Backend, device: Any = None) -> Iterator[Backend]:
    """Choose the backend for eager calls that have no array to follow."""
    chosen = get_backend(backend, device)
    with _with_defaults(backend=chosen):
        yield chosen


@dataclass(frozen=True)
class Options:
    native: bool
    fallbacks: Fallbacks
    limits: Limits


def describe_value(value: Value) -> Hashable:
    """All that binding depends on in an input: library, device, dtype and shape."""
    library = library_of(value)
    if library is not None:
        mode = library.mode and library.mode()
        return library, library.device_of(value), mode, value.dtype, value.shape
    if value is None or is_python_body(value):
        return value is None
    if transfer.is_sequence(value):
        return tuple(map(describe_value, value))
    if isinstance(value, Mapping):
        return transfer.type_of(value)
    array = transfer.from_python(value)
    return array.dtype.kind, array.shape


def is_python_body(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


class PythonBody:
    """A Python callable in the place of a subgraph."""

    input_shapes = output_shapes = fallback_reasons = ()
    declared_inputs: Mapping[str, Type] = MappingProxyType({})
    wide_outputs = None

    def __init__(self, function: Callable[..., Value], backend: Backend) -> None:
        self._function = function
        self._backend = backend

    def infer(self, input_types: Sequence[Type]) -> None:
        return None

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        backend = self._backend
        arrays = [plain(transfer.to_device(backend, x, transfer.type_of(x))) for x in inputs]
        results = self._function(*arrays)
        # What is only handed on, such as a condition, stays known on the host under a trace.
        given = {id(array): x for array, x in zip(arrays, inputs, strict=True)}
        return [
            transfer.from_python(y) if isinstance(y, int | float) else given.get(id(y), y)
            for y in (results if isinstance(results, tuple) else (results,))
        ]


class GraphBody(Subgraph):
    """A graph in the place of a subgraph. It captures nothing."""

    wide_outputs: frozenset[int] | None = None
    fallback_reasons: Sequence[str] = ()

    def __init__(
        self, graph: ir.Graph, opsets: Mapping[str, int], backend: Backend, options: Options
    ) -> None:
        newest = {domain: registry.newest_opset(domain) for domain in registry.KNOWN_OPSETS}
        self._lowering = Lowering(
            backend, {**newest, **opsets}, options.limits, fallbacks=options.fallbacks
        )
        super().__init__(self._lowering, graph)

    def infer(self, input_types: Sequence[Type]) -> Sequence[Type]:
        types = super().infer(input_types)
        assert self.part is not None
        # No Loop node says that its first output is a condition.
        conditions = [value for value in self.graph.outputs[:1] if value.dtype == DataType.BOOL]
        self._plan = self._lowering.plan(self.part, conditions)
        self.wide_outputs = self._plan.wide_outputs
        self.fallback_reasons = self._lowering.fallback_reasons()
        return types

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        return self._plan.run(inputs)


class EagerCall:
    """A call bound to one description of its arguments."""

    def __init__(
        self,
        operator: Operator,
        inputs: Sequence[Value],
        keywords: Mapping[str, Any],
        outputs: int | None,
        options: Options,
    ) -> None:
        self._operator, self._outputs, self._options = operator, outputs, options
        self._backend = host()
        self._invocations: dict[Backend, Invocation] = {}
        try:
            self._named = _named_inputs(operator, len(inputs), keywords)
            values = self._arrange(inputs, keywords)
            backend = _follow(operator, values)
            self._backend = backend if options.native else backend.portable
            self._types = types = _input_types(operator, values, backend)
            self._mixed = None
            if backend.mixes_floats() and (widest := _widest_floats(operator, types)) != types:
                self._mixed, self._types = types, widest
            try:
                self._first = self._prepare(keywords, self._backend)
            except NarrowingError:
                self._first = self._prepare(keywords, self._backend.wide)
        except Exception as error:
            raise explain(error, str(operator), self._backend, None, ()) from error.__cause__
        bound = self._first.bound
        bodies = bound.call.bodies.values()
        self._calls_python = any(isinstance(body, PythonBody) for body in bodies)
        self._is_direct = not bodies and self._needs_no_conversion(values)
        reasons = [bound.fallback, *(r for body in bodies for r in body.fallback_reasons)]
        options.fallbacks.report([f"{operator}: {reason}" for reason in reasons if reason])

    @np.errstate(all="ignore")
    def run(self, inputs: Sequence[Value], keywords: Mapping[str, Any]) -> Any:
        backend, first = self._backend, self._first
        if self._named or len(inputs) != len(self._types):
            inputs = self._arrange(inputs, keywords)
        try:
            is_direct = self._is_direct and (backend.on_cpu or current_run().latest is None)
            results = self._run_directly(inputs) if is_direct else None
            results = results or self._convert_and_run(inputs, keywords)
        except Exception as error:
            explained = explain(error, str(self._operator), backend, first.bound.call, inputs)
            raise explained from explained.__cause__
        return results[0] if len(results) == 1 else tuple(results)

    def _run_directly(self, inputs: Sequence[Value]) -> list[Value] | None:
        """Run a call whose arguments and results need no conversion. None if it needs 64 bits."""
        first, release = self._first, self._backend.release
        try:
            results = self._backend.around_run(None, partial(first.bound.run, *inputs))
        except NarrowingError:
            return None
        except Exception as error:
            results = first.rescue(error, inputs)
        return [y if y is None else release(y, ()) for y in results]

    def _convert_and_run(self, inputs: Sequence[Value], keywords: Mapping[str, Any]) -> list[Value]:
        backend = self._backend
        if self._mixed and not backend.mixes_floats():
            self._operator.signature.bind_types(self._mixed)  # Outside `autocast`, it refuses.
        values = [
            transfer.from_python(value, type_)
            if isinstance(type_, DataType) and library_of(value) is None
            else value
            for value, type_ in zip(inputs, self._types, strict=True)
        ]
        bodies = [
            PythonBody(keywords[name], backend) if isinstance(body, PythonBody) else None
            for name, body in self._first.bound.call.bodies.items()
        ]
        # Python callables get the user's own arrays.
        types = [None] * len(values) if self._calls_python else self._types
        prepare = partial(self._prepare, keywords)
        return execute(backend, prepare, [*values, *bodies], [*types, *[None] * len(bodies)])

    def _prepare(self, keywords: Mapping[str, Any], backend: Backend) -> Invocation:
        if backend not in self._invocations:
            operator, options = self._operator, self._options
            attributes = {
                name: value
                for name, value in keywords.items()
                if name not in self._named and value is not None
            }
            bodies = self._bodies(backend, attributes)
            call = Call(operator, self._types, attributes, self._outputs, bodies=bodies)
            self._invocations[backend] = Invocation(
                call, backend, str(operator), options.limits, options.fallbacks
            )
        return self._invocations[backend]

    def _arrange(self, inputs: Sequence[Value], keywords: Mapping[str, Any]) -> list[Value]:
        values = list(inputs)
        for name, index in self._named.items():
            values += [None] * (index - len(values))
            is_variadic = self._operator.signature.inputs[index].variadic
            values[index : index + 1] = keywords[name] if is_variadic else [keywords[name]]
        while values and values[-1] is None:
            values.pop()
        return values

    def _bodies(self, backend: Backend, attributes: dict[str, Any]) -> dict[str, Any]:
        operator, types, outputs = self._operator, self._types, self._outputs
        lower = partial(GraphBody, backend=backend, options=self._options)
        opsets = {**dict(eager_defaults().opsets), operator.domain: operator.opset}
        if operator.from_function_body:
            count = outputs or operator.signature.default_output_count or 1
            graph = expand_function_body(operator, types, attributes, count)
            return {"body": lower(graph, graph.opset_imports)}
        bodies: dict[str, Any] = {}
        for name, value in list(attributes.items()):
            if isinstance(value, onnx.GraphProto):
                value = ir.serde.deserialize_graph(value)
            if isinstance(value, ir.Graph):
                bodies[name] = lower(value, opsets)
            elif is_python_body(value):
                bodies[name] = PythonBody(value, backend)
            elif (parameter := operator.attribute_parameter(name)) and parameter.wants_body:
                raise InvalidArgumentError(
                    f'"{name}" is {value!r:.80}. Give a Python callable or a graph.'
                )
        for name in bodies:
            del attributes[name]
        return bodies

    def _needs_no_conversion(self, values: Sequence[Value]) -> bool:
        """Whether the arguments and results are plain arrays of the backend as they stand."""
        backend, bound = self._backend, self._first.bound

        def is_plain(value: Value, type_: Type | None, role: Role) -> bool:
            return value is None or (
                isinstance(type_, DataType)
                and type_ in backend.dtypes
                and type_ != DataType.STRING
                and library_of(value) is not None
                and transfer.is_on_host(value) == backend.is_host
                and value.dtype == backend.dtypes[type_]
                and (role is Role.DEVICE or backend.is_host)
            )

        return (
            bound.backend is backend
            and self._first.wide_outputs is None
            and all(type_ in backend.dtypes for type_ in bound.output_types)
            and all(map(is_plain, values, bound.call.input_types, bound.roles))
        )


def _widest_floats(operator: Operator, types: Sequence[Type | None]) -> list[Type | None]:
    """Give the floats that must have one type, or a type that their schema takes, a wider one."""
    formals = [operator.signature.input(index) for index in range(len(types))]
    widest = list(types)
    for index, formal in enumerate(formals):
        peers = {t for f, t in zip(formals, types, strict=True) if f.variable == formal.variable}
        is_mixed = formal.variable and len(peers & FLOATS) > 1
        is_refused = formal.allowed and types[index] not in formal.allowed
        if types[index] in HALVES and (is_mixed or is_refused):
            widest[index] = DataType.DOUBLE if DataType.DOUBLE in peers else DataType.FLOAT
    return widest


def _named_inputs(operator: Operator, given: int, keywords: Mapping[str, Any]) -> dict[str, int]:
    """The position of each input that is given by name."""
    signature = operator.signature
    named = {}
    for index, formal in enumerate(signature.inputs):
        if formal.name in keywords and formal.name not in signature.attributes:
            if index < given:
                raise InvalidArgumentError(
                    f'input "{formal.name}" is given both by position and by name. Give it once.'
                )
            named[formal.name] = index
    return named


def _follow(operator: Operator, values: Sequence[Value]) -> Backend:
    """The backend of the arguments. Host parameters, and types it lacks, may be NumPy arrays."""
    arrays = [
        (operator.role(index) in (Role.HOST, Role.CONDITION), backend_of(item), item)
        for index, value in enumerate(values)
        for item in (value if transfer.is_sequence(value) else [value])
        if library_of(item) is not None
    ]
    data = [backend for is_parameter, backend, _ in arrays if not is_parameter]
    elsewhere = [backend for _, backend, _ in arrays if not backend.is_host]
    if not elsewhere:
        return host() if data else eager_defaults().backend or host()
    chosen = next((backend for backend in data if not backend.is_host), elsewhere[0])
    for is_parameter, backend, item in arrays:
        if backend.is_host:
            type_ = transfer.type_of(item)
            is_needed_here = type_ in chosen.dtypes or type_ in chosen.narrowed
            fits = is_parameter or isinstance(item, np.generic) or not is_needed_here
        else:
            same_device = backend.device == chosen.device or None in (backend.device, chosen.device)
            fits = backend.xp is chosen.xp and (same_device or is_parameter)
        if not fits:
            raise InvalidArgumentError(
                f"its inputs are on both {chosen} and {backend}. An eager call moves nothing: "
                "convert them to one library and device first."
            )
    return chosen


def _input_types(
    operator: Operator, values: Sequence[Value], backend: Backend
) -> list[Type | None]:
    """Arrays bring their type. Python values take that of their type variable, or a default."""
    signature = operator.signature
    signature.check_input_count([value is not None for value in values])
    formals = [signature.input(index) for index in range(len(values))]
    types: list[Type | None] = [
        transfer.type_of(value)
        if library_of(value) or transfer.is_sequence(value) or isinstance(value, Mapping)
        else None
        for value in values
    ]
    types = restore_narrowed(operator, types, backend)
    variables = {f.variable: t for f, t in zip(formals, types, strict=True) if f.variable and t}

    loose = [i for i, value in enumerate(values) if value is not None and types[i] is None]
    natural = {i: transfer.python_type(transfer.from_python(values[i])) for i in loose}
    for index in sorted(loose, key=lambda i: not natural[i].is_floating_point()):
        formal = formals[index]
        allowed = formal.allowed or {natural[index]}
        if all(isinstance(option, SequenceOf) for option in allowed) and not len(values[index]):
            types[index] = SequenceOf(UNKNOWN)
            continue
        preferred = (natural[index], DataType.FLOAT, DataType.INT64, DataType.INT32)
        type_ = next((t for t in preferred if t in allowed), natural[index])
        if formal.variable:
            type_ = element_type(variables.setdefault(formal.variable, type_))
        types[index] = type_
    return types
