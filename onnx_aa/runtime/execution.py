"""Runs a plan, or a single call, on the user's values and hands back the results.

Sessions, functions, eager calls and nodes that are bound late all come through `execute`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, cycle
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import InvalidArgumentError, NarrowingError
from onnx_aa.core.libraries import backend_of
from onnx_aa.core.limits import Limits
from onnx_aa.core.run import Bounds, all_hold, current_run, running
from onnx_aa.core.symbols import has_symbols
from onnx_aa.core.value_types import UNKNOWN, Type, Value, element_type
from onnx_aa.dispatch.binder import Call, bind
from onnx_aa.dispatch.fallback import Fallbacks, Rescue, check_gradients, cuts_gradients, explain
from onnx_aa.dispatch.operator import Operator
from onnx_aa.runtime.widths import call_needs_64_bits


class Work(Protocol):
    """A plan, or a single call."""

    @property
    def backend(self) -> Backend: ...

    @property
    def wide_outputs(self) -> frozenset[int] | None:
        """None if 32 bits can stand in for 64 throughout. Else the results that may need more."""

    @property
    def output_types(self) -> Sequence[Type]:
        """The last one stands for any further results."""

    def run(self, inputs: Sequence[Value]) -> Sequence[Value]: ...


class Names(NamedTuple):
    """What errors call the values of a model."""

    feeds: Sequence[str]
    outputs: Sequence[str]


def execute(
    backend: Backend,
    prepare: Callable[[Backend], Work],
    values: Sequence[Value],
    types: Sequence[Type | None],
    names: Names | None = None,
) -> list[Value]:
    """Admit the values, do the work that `prepare` gives for a backend, and publish its results.

    A value without a type is handed on as it is. The results of a model, which has `names`, share
    no memory with its feeds or each other.

    This is the one place where work is repeated, with the same random numbers, because running it
    has shown that it needs another way.
    """
    run, widening = current_run(), backend.widening
    rewind = run.checkpoint() if run.draws or run.stream else None
    attempt = _attempt
    if widening is not None and not backend.narrowed and not widening.is_in_force():
        attempt = partial(_with_64_bits, None)
    # An accelerator is waited for once for all of a run's checks. An outer run reads its own.
    defers = not backend.on_cpu and run.flags is None and run.recording is None
    changes: dict[str, Any] = {"flags": []} if defers else {}
    while True:
        try:
            if not changes and run.latest is None:
                return attempt(backend, prepare, values, types, names)
            # A user's kernel may change an array between its own calls, so those share nothing.
            with running(**changes, latest={} if defers else None):
                results = attempt(backend, prepare, values, types, names)
            if not _is_any_set(backend, changes.pop("flags", ())):
                return results
            # Without flags, the node that is at fault raises, or takes more care of its range.
        except InvalidArgumentError as error:
            if isinstance(error, NarrowingError) and widening and attempt is _attempt:
                attempt = partial(_with_64_bits, None)
            elif "assumes_fit" not in changes and _are_traced(values):
                changes["assumes_fit"] = True
            elif not _is_any_set(backend, changes.pop("flags", ())):  # They may be its cause.
                raise
            changes.get("flags", []).clear()
        if rewind is not None:
            rewind()


@np.errstate(all="ignore")
def _attempt(
    backend: Backend,
    prepare: Callable[[Backend], Work],
    values: Sequence[Value],
    types: Sequence[Type | None],
    names: Names | None,
) -> list[Value]:
    work = prepare(backend)
    if backend.narrowed and backend.widening and work.wide_outputs is not None:
        return _with_64_bits(work.wide_outputs, backend, prepare, values, types, names)
    backend, admitted, published = work.backend, list[Value](), list[Value]()
    try:
        for value, type_ in zip(values, types, strict=True):
            admitted.append(value if type_ is None else transfer.admit(backend, value, type_))
    except Exception as error:
        if names is None:
            raise
        where = f'feed "{names.feeds[len(admitted)]}"'
        raise explain(error, where, backend, None, ()) from error.__cause__

    with backend.current:
        results = backend.around_run(work if names else None, partial(work.run, admitted))

    in_use = None if names is None else transfer.memory_in_use(backend, admitted)
    result_types = chain(work.output_types, cycle(work.output_types[-1:]))
    try:
        for result, type_ in zip(results, result_types, strict=False):
            published.append(transfer.publish(backend, result, type_, in_use))
    except Exception as error:
        if names is None:
            raise
        explained = explain(error, f'output "{names.outputs[len(published)]}"', backend, None, ())
        raise explained from explained.__cause__
    return published


def _with_64_bits(
    wide_outputs: frozenset[int] | None,
    backend: Backend,
    prepare: Callable[[Backend], Work],
    values: Sequence[Value],
    types: Sequence[Type | None],
    names: Names | None,
) -> list[Value]:
    """Do the work in the types that the library narrows. None says that any result may be wide."""

    def run(inputs: Sequence[Value]) -> list[Value]:
        results = _attempt(backend.wide, prepare, inputs, types, names)
        for index, result in enumerate(results):
            what = f'the output "{names.outputs[index]}"' if names else "a result"
            may_be_wide = wide_outputs is None or index in wide_outputs
            results[index] = transfer.narrow_result(backend, result, what, may_be_wide)
        return results

    assert backend.widening is not None
    return backend.widening.run(run, values)


def _is_any_set(backend: Backend, flags: Sequence[Bounds]) -> bool:
    if not flags:
        return False
    with backend.current:
        return not backend.download(all_hold(backend.xp, flags))


def _are_traced(values: Sequence[Value]) -> bool:
    arrays = [x for x in transfer.device_arrays(values) if hasattr(x, "shape")]
    if current_run().recording is not None:  # A session interprets what its compiler cannot take.
        return any(has_symbols(x.shape) for x in arrays)
    return any(backend_of(x).is_unreadable(x) for x in arrays)


class Invocation:
    """Does for one call what a plan's steps do: move its inputs, run it, and fall back."""

    def __init__(
        self, call: Call, backend: Backend, where: str, limits: Limits, fallbacks: Fallbacks
    ) -> None:
        self.backend = backend
        self.bound = bound = bind(call, backend, limits)
        self.rescue = Rescue(bound, backend, where, limits, fallbacks)
        self.output_types = bound.output_types
        self.wide_outputs: frozenset[int] | None = None
        if backend.narrowed and call_needs_64_bits(bound, call.bodies.values()):
            self.wide_outputs = frozenset(range(len(bound.output_types)))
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
        return execute(backend, partial(bind_to, types), inputs, types)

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
