"""Checks a call against its operator once, and prepares a function that only has to run it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError, InvalidOutputCountError
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits, check_tensor_size
from onnx_aa.core.overrides import implementation
from onnx_aa.core.run import Draws, current_run, running
from onnx_aa.core.sequences import SharedList, plain
from onnx_aa.core.value_types import (
    HALVES,
    NUMPY_DTYPES,
    UNKNOWN,
    Array,
    HostArray,
    MapOf,
    SequenceOf,
    Type,
    Value,
    element_type,
    read_only,
    type_name,
)
from onnx_aa.dispatch.gradients import with_gradient_rule
from onnx_aa.dispatch.limits import bounded_broadcast, bounded_namespace, most_elements
from onnx_aa.dispatch.operator import Operator
from onnx_aa.dispatch.parameters import Parameter, Role
from onnx_aa.dispatch.signature import freeze, is_long

Convert = Callable[[Any], Any]
_PRODUCTS = {
    *("MatMul", "Gemm", "Einsum", "FusedMatMul", "Linear", "Conv", "ConvTranspose"),
    *("Attention", "MultiHeadAttention", "GroupQueryAttention"),
    *("TransposeMatMul", "NhwcConv", "SparseAttention", "DecoderMaskedMultiHeadAttention"),
}


@dataclass(frozen=True)
class Call:
    """Everything that is known about a call before its values are."""

    operator: Operator
    input_types: Sequence[Type | None]
    """None where an input is omitted."""
    attributes: Mapping[str, Any]
    num_outputs: int | None = None
    constants: Mapping[int, HostArray] = field(default_factory=dict)
    """The host parameters whose values are known already, by input position."""
    bodies: Mapping[str, Any] = field(default_factory=dict)
    """The subgraph attributes, as `BodyTypes`."""
    omitted_outputs: frozenset[int] = frozenset()
    """The positions that a node leaves without a name."""

    @property
    def is_data_dependent(self) -> bool:
        kernel = self.operator.kernel
        return kernel.data_dependent and not kernel.traceable_if(self.attributes)


@dataclass(frozen=True)
class Bound:
    """A call that is ready to run."""

    call: Call
    run: Callable[..., Sequence[Value]]
    """Takes the inputs, each where `roles` says, and then a `Body` for each of `call.bodies`."""
    roles: tuple[Role, ...]
    output_types: tuple[Type, ...]
    backend: Backend
    """Where it runs and leaves its results: the backend that was asked for, or the host."""
    fallback: str | None
    """Why the backend that was asked for cannot run it."""

    def output_type(self, index: int) -> Type:
        return self.output_types[min(index, len(self.output_types) - 1)]

    def place(self, backend: Backend, inputs: Sequence[Value], shape: bool = False) -> list[Value]:
        """Move inputs that may be anywhere to where `run` needs them."""
        placed = list(inputs)
        for index, (role, type_) in enumerate(zip(self.roles, self.call.input_types, strict=True)):
            if type_ is not None and role is Role.DEVICE:
                placed[index] = transfer.to_device(backend, inputs[index], type_, shape=shape)
            elif type_ is not None and role is Role.HOST:
                placed[index] = transfer.to_host(backend, inputs[index], type_)
        return placed


def bind(call: Call, backend: Backend, limits: Limits) -> Bound:
    operator = call.operator
    signature = operator.signature
    signature.check_input_count([type_ is not None for type_ in call.input_types])
    if call.num_outputs is not None:
        signature.check_output_count(call.num_outputs)
    count = signature.default_output_count if call.num_outputs is None else call.num_outputs
    graphs = {} if operator.from_function_body else call.bodies
    attributes = operator.check_attributes({**call.attributes, **graphs})
    output_types = infer_output_types(call, attributes, count)

    roles = tuple(
        Role.UNUSED if type_ is None or index in call.constants else operator.role(index)
        for index, type_ in enumerate(call.input_types)
    )
    fallback = _why_not_on(backend, call, roles, output_types)
    if fallback or operator.reads_shape_only:
        backend = host_for(backend)
        roles = tuple(Role.HOST if role is Role.DEVICE else role for role in roles)

    ctx = Context(backend, limits, call.input_types, output_types, count, call.omitted_outputs)
    if operator.is_built_in:
        ctx.xp = bounded_namespace(backend, limits)
    fixed = _attribute_arguments(call, attributes, backend)
    wiring = _wire_inputs(call, fixed, backend)
    finish = [_conformer(operator, backend, limits, type_) for type_ in output_types]
    function = implementation(ctx, backend, operator.kernel.function)
    wire = partial(_wired, operator, function, wiring=wiring, total=len(roles) + len(call.bodies))
    function = with_gradient_rule(wire, fixed, operator, roles, ctx, backend)
    if operator.kernel.broadcasts and output_types[0] in NUMPY_DTYPES:
        function = bounded_broadcast(function, limits, element_type(output_types[0]))
    if backend.unmixed is not None and not _may_mix_floats(call, output_types):
        function = backend.unmixed(function)
    if graphs:
        function = _counting_draws(function)
    run = _finished(function, finish, count)
    return Bound(call, run, roles, output_types, backend, fallback)


def _counting_draws(function: Callable[..., Value]) -> Callable[..., Value]:
    """A kernel with subgraphs, whose trips draw anew even where no session has begun a run."""

    def counted(*inputs: Value) -> Value:
        if current_run().draws is not None:
            return function(*inputs)
        with running(draws=Draws()):
            return function(*inputs)

    return counted


def _may_mix_floats(call: Call, output_types: Sequence[Type]) -> bool:
    """Under `autocast`, only a network's products round to halves: no integer product or DFT."""
    is_product = call.operator.op_type in _PRODUCTS and call.input_types[0] == DataType.FLOAT
    # A loop stacks its results, which `autocast` refuses to do in the other half type.
    runs_nodes = bool(call.bodies) and HALVES.isdisjoint(output_types)
    return is_product or runs_nodes or not call.operator.is_built_in


def host_for(backend: Backend) -> Backend:
    """The host, as portable as the backend that it serves."""
    if backend.is_host:
        return backend
    if not backend.is_tuned:
        return host().definitions
    return host() if backend.overrides else host().portable


def infer_output_types(call: Call, attributes: Mapping[str, Any], count: int) -> tuple[Type, ...]:
    operator = call.operator
    signature = operator.signature
    variables = signature.bind_types(call.input_types)
    if operator.from_function_body:
        return tuple(call.bodies["body"].infer(call.input_types))
    rule = operator.kernel.output_types
    ruled = UNKNOWN if rule is None else rule(attributes, call.input_types)
    if isinstance(ruled, Sequence):
        if len(ruled) < count:
            raise InvalidOutputCountError(
                f"{count} outputs are asked for, but it gives {len(ruled)}. Ask for that many."
            )
        return tuple(ruled[: count or None])

    types = []
    for index in range(count or len(signature.outputs)):
        formal = signature.output(index)
        only = next(iter(formal.allowed)) if formal.allowed and len(formal.allowed) == 1 else None
        type_ = variables.get(formal.variable) or only or ruled
        if formal.allowed and element_type(type_) != UNKNOWN and type_ not in formal.allowed:
            raise InvalidArgumentError(
                f'output "{formal.name}" would be a {type_name(type_)}, which this version of the '
                f"operator does not give. Choose from: "
                f"{', '.join(sorted(map(type_name, formal.allowed)))}."
            )
        types.append(type_)
    return tuple(types)


def _why_not_on(
    backend: Backend, call: Call, roles: Sequence[Role], output_types: Sequence[Type]
) -> str | None:
    operator = call.operator
    if backend.is_host or operator.reads_shape_only or call.bodies:
        return None
    if operator.kernel.host_only:
        return operator.kernel.host_only
    if operator.op_type in backend.lacks and operator.is_built_in:
        return f"{backend.name} has no function for {operator.op_type}"
    inputs = (t for t, role in zip(call.input_types, roles, strict=True) if role is Role.DEVICE)
    for type_ in filter(None, [*inputs, *output_types]):
        element = element_type(type_)
        if isinstance(getattr(type_, "element", type_), MapOf):
            return f"{backend.name} has no maps"
        if element != UNKNOWN and element not in backend.storage:
            return f"{backend} cannot compute in {element.name.lower()}"
    return None


def _attribute_arguments(
    call: Call, attributes: Mapping[str, Any], backend: Backend
) -> dict[str, Any]:
    operator = call.operator
    arguments = {}
    for name, value in attributes.items():
        parameter = operator.attribute_parameter(name)
        if name in call.bodies:
            continue
        if parameter is not None and parameter.wants_array:
            array = value if isinstance(value, np.ndarray) else transfer.from_python(value)
            type_ = transfer.type_of(array)
            array = read_only(transfer.admit(backend, array, type_))
            arguments[parameter.name] = transfer.to_device(backend, array, type_, constant=True)
        elif parameter is not None:
            arguments[parameter.name] = parameter.from_host(value)
        elif operator.parameters.takes_any_attribute:
            arguments[name] = value
        elif name in call.attributes and not _is_default(operator, name, value):
            raise InvalidArgumentError(
                f'its kernel has no parameter for the attribute "{name}". Add one to the function.'
            )
    return arguments


def _is_default(operator: Operator, name: str, value: Any) -> bool:
    return np.array_equal(operator.signature.attributes[name].default, value)


def _wire_inputs(
    call: Call, fixed: dict[str, Any], backend: Backend
) -> list[tuple[str, int | slice, Convert | None]]:
    """For each parameter that is filled on every run: its name, position and conversion."""
    operator = call.operator
    total = len(call.input_types)
    wiring: dict[str, tuple[str, int | slice, Convert | None]] = {}
    for index, type_ in enumerate(call.input_types):
        formal, parameter = operator.signature.input(index), operator.input_parameter(index)
        if parameter is None:
            if type_ is not None:
                raise InvalidArgumentError(
                    f'its kernel has no parameter for the input "{formal.name}". Add one to the '
                    "function."
                )
        elif formal.variadic or parameter.variadic:
            if parameter.name not in wiring:
                each = [_converter(call, parameter, t, backend) for t in call.input_types[index:]]
                wiring[parameter.name] = (parameter.name, slice(index, total), _convert_each(each))
        elif index in call.constants:
            fixed[parameter.name] = parameter.from_host(call.constants[index])
        elif type_ is not None:
            convert = _converter(call, parameter, type_, backend)
            wiring[parameter.name] = (parameter.name, index, convert)
    for index, name in enumerate(call.bodies, total):
        wiring[name] = (name, index, None)

    formals = dict(zip(operator.input_parameters, operator.signature.inputs, strict=True))
    for name, parameter in operator.parameters.by_name.items():
        if name in wiring:
            fixed.pop(name, None)
        elif parameter.required and name not in fixed:
            if parameter not in formals or name in operator.signature.attributes:
                raise InvalidArgumentError(f'"{name}" is missing, and has no default. Give it.')
            fixed[name] = [] if formals[parameter].variadic else None
    return list(wiring.values())


def _converter(
    call: Call, parameter: Parameter, type_: Type | None, backend: Backend
) -> Convert | None:
    if parameter.role is Role.HOST:
        return parameter.from_host
    if isinstance(type_, SequenceOf) and not call.operator.is_built_in:
        return plain
    if type_ in HALVES and parameter.role is Role.DEVICE and not call.operator.kernel.halves:
        astype, single = backend.xp.astype, backend.dtype(DataType.FLOAT)
        return lambda x: None if x is None else astype(x, single)
    return None


def _convert_each(converters: Sequence[Convert | None]) -> Convert:
    if not any(converters):
        return list
    return lambda values: [c(v) if c else v for c, v in zip(converters, values, strict=True)]


def _conformer(operator: Operator, backend: Backend, limits: Limits, type_: Type) -> Convert | None:
    """Holds a result to the size limit, and gives it the dtype that carries its type.

    Widened integers wrap as their type does.
    """
    if isinstance(type_, SequenceOf) and operator.is_built_in:
        return lambda y: None if y is None else SharedList.of(y)
    is_as_it_is = operator.has_bodies or (operator.reads_shape_only and operator.is_built_in)
    if is_as_it_is or not isinstance(type_, DataType) or type_ not in backend.storage:
        return None
    astype, dtype, most = backend.xp.astype, backend.dtype(type_), most_elements(limits, type_)

    def conform(y: Array) -> Array:
        if y is None:
            return y
        if type(size := prod(y.shape)) is int and size > most:
            check_tensor_size(limits, y.shape, type_)
        return y if y.dtype == dtype else astype(y, dtype)

    if not type_.is_integer() or backend.storage[type_].bitwidth <= type_.bitwidth:
        return conform
    low, mask = int(type_.min), 2**type_.bitwidth - 1
    return lambda y: None if y is None else ((conform(y) - low) & mask) + low


def _wired(
    operator: Operator,
    kernel: Callable[..., Value],
    fixed: dict[str, Any],
    wiring: Sequence[tuple[str, int | slice, Convert | None]],
    total: int,
) -> Callable[..., Value]:
    """The kernel as a function of a call's inputs, of which there are `total`."""
    parameters = operator.parameters
    function = partial(parameters.by_keyword(kernel), **fixed)
    in_order = [(name, index, None) for index, name in enumerate(parameters.positional)]
    if (used := len(wiring)) and list(wiring) == in_order[:used]:
        return function if used == total else lambda *inputs: function(*inputs[:used])

    def by_keyword(*inputs: Value) -> Value:
        arguments = {}
        for name, where, convert in wiring:
            arguments[name] = inputs[where] if convert is None else convert(inputs[where])
        return function(**arguments)

    return by_keyword


def _finished(
    function: Callable[..., Value], finish: Sequence[Convert | None], count: int
) -> Callable[..., Sequence[Value]]:
    """The function with `count` results, each in the dtype that carries its type."""
    first = finish[0] if finish else None

    def run(*inputs: Value) -> Sequence[Value]:
        results = function(*inputs)
        if not isinstance(results, tuple):
            if count <= 1:
                return (results if first is None else first(results),)
            results = (results,)
        if len(results) < count:
            raise InvalidOutputCountError(
                f"{count} outputs are asked for, but these arguments give {len(results)}. "
                "Ask for that many."
            )
        conformers = [*finish, *list(finish[-1:]) * len(results)]
        return [
            c(y) if c else y for c, y in zip(conformers, results[: count or None], strict=False)
        ]

    return run


class Bindings:
    def __init__(self) -> None:
        self._bound: dict[Hashable, Bound] = {}

    def bind(self, call: Call, backend: Backend, limits: Limits) -> Bound:
        if not _is_shareable(call):
            return bind(call, backend, limits)
        key = (
            (call.operator, backend, limits, call.num_outputs, call.omitted_outputs),
            tuple(call.input_types),
            freeze(call.attributes),
            freeze(call.constants),
        )
        if key not in self._bound:
            self._bound[key] = bind(call, backend, limits)
        return self._bound[key]


def _is_shareable(call: Call) -> bool:
    """A user's kernel may keep state in its context, and a random one does."""
    if call.bodies or not call.operator.is_built_in or call.operator.kernel.random:
        return False
    return not any(map(is_long, [*call.attributes.values(), *call.constants.values()]))
