"""A single call outside a plan: an eager one, or a node whose types only running tells."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import UNKNOWN, Type, Value, element_type
from onnx_aa.dispatch.binder import Call, bind
from onnx_aa.dispatch.fallback import Fallbacks, Rescue, check_gradients, cuts_gradients
from onnx_aa.dispatch.operator import Operator
from onnx_aa.runtime.border import cross
from onnx_aa.runtime.widths import call_needs_64_bits


class Invocation:
    """Does for one call what a plan's steps do: move its inputs, run it, and fall back."""

    def __init__(
        self, call: Call, backend: Backend, where: str, limits: Limits, fallbacks: Fallbacks
    ) -> None:
        self.backend = backend
        self.bound = bound = bind(call, backend, limits)
        self.rescue = Rescue(bound, backend, where, limits, fallbacks)
        self.output_type = bound.output_type
        self.outgrowing: frozenset[int] | None = None
        if backend.narrowed and call_needs_64_bits(bound, call.bodies.values()):
            self.outgrowing = frozenset(range(len(bound.output_types)))
        self._cuts_gradients = cuts_gradients(bound)

    def run(self, inputs: Sequence[Value]) -> Sequence[Value]:
        """Takes admitted values, which may be anywhere, and then one for each of its bodies."""
        backend, bound = self.backend, self.bound
        values, bodies = inputs[: len(bound.roles)], inputs[len(bound.roles) :]
        if self._cuts_gradients:
            check_gradients(backend, values, str(bound.fallback))
        own = zip(bodies, bound.call.bodies.values(), strict=True)
        try:
            return bound.run(*bound.place(backend, values), *(given or body for given, body in own))
        except Exception as error:
            return self.rescue(error, values)


def bind_late(
    call: Call, backend: Backend, where: str, limits: Limits, fallbacks: Fallbacks
) -> Callable[..., Any]:
    """Bind on first sight of the types. Values of unknown type travel in their public form."""

    @cache
    def bind_to(types: tuple[Type | None, ...], on: Backend) -> Invocation:
        invocation = Invocation(replace(call, input_types=types), on, where, limits, fallbacks)
        if reason := invocation.bound.fallback:
            fallbacks.permit(reason)
            fallbacks.note(on, where, reason)
        return invocation

    def run(*inputs: Value) -> Sequence[Value]:
        found = [
            transfer.type_of(x) if type_ is not None and element_type(type_) == UNKNOWN else type_
            for x, type_ in zip(inputs, call.input_types, strict=True)
        ]
        types = tuple(restore_narrowed(call.operator, found, backend))
        return cross(backend, partial(bind_to, types), inputs, types)

    return run


def restore_narrowed(
    operator: Operator, types: Sequence[Type | None], backend: Backend
) -> list[Type | None]:
    """Where 64-bit types are narrowed, let a 32-bit array stand for one that is called for."""
    wider: dict[Any, Type] = {small: wide for wide, small in backend.narrowed.items()}
    formals = [operator.signature.input(index) for index in range(len(types))]
    present = {(formal.variable, type_) for formal, type_ in zip(formals, types, strict=True)}
    restored = list(types)
    for index, (formal, type_) in enumerate(zip(formals, types, strict=True)):
        if formal.allowed and wider.get(type_) in formal.allowed:
            has_wide_sibling = formal.variable and (formal.variable, wider[type_]) in present
            if type_ not in formal.allowed or has_wide_sibling:
                restored[index] = wider[type_]
    return restored
