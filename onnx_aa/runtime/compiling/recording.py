"""Runs a phase under the compiler's trace, which gives its code for one signature or for many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from threading import RLock

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend, FlexibleCode, Recipe
from onnx_aa.core.context import Context
from onnx_aa.core.errors import DispatchError, Error, TracedValueError
from onnx_aa.core.overrides import Function, guard
from onnx_aa.core.run import current_run, running
from onnx_aa.core.sequences import LISTS, tensors_in
from onnx_aa.core.symbols import is_at_least
from onnx_aa.core.transfer import device_arrays
from onnx_aa.core.value_types import (
    HOST_ARRAYS,
    NUMPY_DTYPES,
    UNKNOWN,
    Array,
    Symbolic,
    Value,
    read_only,
)
from onnx_aa.dispatch.guards import Draw
from onnx_aa.primitives.control_flow import scan
from onnx_aa.runtime.compiling.phases import (
    Phase,
    Variation,
    draws_by_itself,
    has_bodies,
    is_users,
)
from onnx_aa.runtime.plan import Plan, Step, run_steps

_MAX_UNROLLED = 8
"""A loop with more trips than this, which the library cannot express, is left out of a trace."""
_COMPILING = RLock()
"""Compilers keep global state, so only one thread at a time uses them."""
_ARRAY = ...
"""Marks the place of a compiled function's result."""


class UntraceableError(Exception):
    """A step has turned out to need the interpreter."""

    def __init__(self, step: Step) -> None:
        self.step = step


class _NewDrawsError(Exception):
    """The trace must be repeated, with the random numbers that it asked for as arguments."""


@dataclass(frozen=True)
class Compiled:
    """A phase for one signature or, with a `variation`, for many sizes."""

    backend: Backend
    code: FlexibleCode
    draws: Sequence[Draw]
    outputs: Sequence[Value]
    """What the signature decides about the outputs: host values, and where the arrays go."""
    variation: Variation | None
    drawn: Sequence[Array] = ()
    """Examples of the random numbers that it takes."""

    def fits(self, arrays: Sequence[Array]) -> bool:
        return self.code.fits([*arrays, *self.drawn])

    def __call__(self, arrays: Sequence[Array]) -> list[Value] | None:
        """The outputs, or None if an index or a float was out of range."""
        rewind = current_run().checkpoint() if self.draws else None
        if rewind:
            arrays = [*arrays, *_sample(self.backend, self.draws)]
        results = iter(self.code.run(arrays))
        outputs = [next(results) if y is _ARRAY else self._filled(y, results) for y in self.outputs]
        if not any(results):
            return outputs
        if rewind:
            rewind()
        return None

    def _filled(self, value: Value, results: Iterator[Array]) -> Value:
        if isinstance(value, LISTS):
            return [self._filled(item, results) for item in value]
        if isinstance(value, DataType):
            return transfer.to_host(self.backend, next(results), value)
        return next(results) if value is _ARRAY else value


def compile_phase(
    phase: Phase, backend: Backend, slots: Sequence[Value], variation: Variation | None = None
) -> tuple[Compiled, dict[int, Recipe]]:
    """The slots hold the phase's inputs: its `by_value` on the host, `tensors` on the device."""
    compiler, recording = backend.compiler, Recording(phase, backend, slots, variation)
    arrays = device_arrays(slots[slot] for slot in phase.tensors)
    arrays += variation.dummies(backend, variation.example) if variation else []
    count, recipes = len(arrays), recording.recipes

    def compile_() -> FlexibleCode:
        assert compiler is not None
        if variation is None or compiler.compile_flexibly is None:
            return FlexibleCode(compiler.compile(recording.run, arrays), _fits_no_other)
        changes = [*variation.changes, *[dict[int, int]()] * (len(arrays) - count)]
        return compiler.compile_flexibly(recording.run, arrays, changes)

    try:
        with _COMPILING:
            try:
                code = compile_()
            except _NewDrawsError:
                with running(stream=None, draws=None):  # Examples use up no seed's draws.
                    arrays += _sample(backend, recording.draws)
                code = compile_()
    except (Error, UntraceableError):
        raise
    except Exception as error:
        raise failure(phase, backend, "compile", error) from error
    finally:
        recording.close()
    compiled = Compiled(
        backend, code, recording.draws, recording.outputs, variation, arrays[count:]
    )
    return compiled, recipes


def _fits_no_other(arrays: Sequence[Array]) -> bool:
    return False


def failure(phase: Phase, backend: Backend, action: str, error: Exception) -> DispatchError:
    message = str(error).strip().rstrip(".") or type(error).__name__
    return DispatchError(
        f"{backend} failed to {action} the nodes from {phase.steps[0].where} on: {message}. "
        "Leave out `compile=True` to run without a compiler."
    )


class Recording:
    def __init__(
        self, phase: Phase, backend: Backend, slots: Sequence[Value], variation: Variation | None
    ) -> None:
        self._variation = variation
        self.draws: list[Draw] = []
        self.outputs: list[Value] = []
        self.recipes: dict[int, Recipe] = {}
        """A backend adds the constants that it makes from weights, by their `id`."""
        self.unrolls = not backend.compiles_control_flow
        self._phase = phase
        self._backend = backend
        self._slots = list(slots)
        self._arguments: Iterator[Array] = iter(())
        self._body_runs: Counter[int] = Counter()

    def close(self) -> None:
        """The library may hold on to `run`, which must then keep no feed alive."""
        self._slots, self._arguments, self.recipes = [], iter(()), {}

    def run(self, *arguments: Array) -> list[Array]:
        """The arrays among the phase's outputs, then a flag if anything is to be checked."""
        phase, slots, known_draws = self._phase, self._slots.copy(), len(self.draws)
        self._arguments = iter(arguments)
        self._body_runs.clear()
        for slot in phase.tensors:
            slots[slot] = _replace_arrays(slots[slot], self._arguments)
        if self._variation is not None:
            self._variation.put_symbols(phase, slots, self._arguments)
        faults: list[Array] = []
        with running(recording=self, defer_draw=self._draw, flags=faults):
            for step in phase.steps:
                self._try_step(step, slots)
        if len(self.draws) > known_draws:
            raise _NewDrawsError
        outputs = [slots[slot] for slot in phase.outputs]
        self.outputs = list(map(_without_arrays, outputs))
        flags = [reduce(or_, faults)] if faults else []
        leaving = filter(_is_traced, tensors_in(outputs))
        return [*(transfer.to_device(self._backend, y, UNKNOWN) for y in leaving), *flags]

    def run_body(self, body: Plan, slots: list[Value]) -> None:
        """Run a subgraph as a part of this trace."""
        self._body_runs[id(body)] += 1
        if self._body_runs[id(body)] > _MAX_UNROLLED:
            raise TracedValueError("the loop has too many trips to unroll.")
        for step in body.steps:
            self._run_step(step, slots)

    def _try_step(self, step: Step, slots: list[Value]) -> None:
        try:
            self._run_step(step, slots)
        except Error as error:
            # A trace may fail where a run would not: in a branch that is never taken, or in a
            # user's kernel. If the error is real, the interpreter raises it again.
            if isinstance(error, TracedValueError) or has_bodies(step) or is_users(step):
                raise UntraceableError(step) from None
            raise

    def _run_step(self, step: Step, slots: list[Value]) -> None:
        if draws_by_itself(step):
            raise TracedValueError("a trace would freeze its random numbers.")
        if not self._may_trace_apart(step, slots):
            return run_steps([step], self._backend, slots)
        # No array can leave a trace of its own, and one draw would serve for every trip.
        with running(flags=None, defer_draw=_refuse_draw):
            return run_steps([step], self._backend, slots)

    def _may_trace_apart(self, step: Step, slots: Sequence[Value]) -> bool:
        """Whether the library's own control flow may trace the step's subgraphs."""
        if not has_bodies(step) or not self._backend.compiles_control_flow:
            return False
        assert step.node is not None
        return step.node.op_type != "If" or _is_traced(slots[step.inputs[0]])

    def _draw(self, request: Draw) -> Array:
        argument = next(self._arguments, None)
        if argument is not None:
            return argument
        self.draws.append(request)
        backend, numbers = self._backend, request.numbers
        dtype = backend.dtype(numbers.type)
        return backend.xp.zeros(numbers.shape, dtype=dtype, device=backend.device)


@guard(scan)
def _scan(ctx: Context, run: Function, body: Function, state: Value, inputs: Value) -> Value:
    """Where a trace would unroll it, as for a recurrent layer on torch, it must be short."""
    recording = current_run().recording
    if recording and recording.unrolls and not is_at_least(_MAX_UNROLLED, inputs[0].shape[0]):
        raise TracedValueError("it has too many steps to unroll.")
    return run(body, state, inputs)


def _is_traced(value: Value) -> bool:
    return type(value) is Symbolic or not transfer.is_on_host(value)


def _refuse_draw(request: Draw) -> Array:
    raise TracedValueError("a body that is traced once would repeat its random numbers.")


def _sample(backend: Backend, draws: Sequence[Draw]) -> list[Array]:
    dtypes = (NUMPY_DTYPES[backend.storage[draw.numbers.type]] for draw in draws)
    return [backend.upload(d.sample().astype(t)) for d, t in zip(draws, dtypes, strict=True)]


def _without_arrays(value: Value) -> Value:
    if isinstance(value, LISTS):
        return list(map(_without_arrays, value))
    if isinstance(value, Symbolic):
        return value.type  # It leaves as an array, which the host then reads.
    if isinstance(value, HOST_ARRAYS):
        return read_only(np.array(value))  # It may be a view of a feed.
    return value if transfer.is_on_host(value) else _ARRAY


def _replace_arrays(value: Value, arrays: Iterator[Array]) -> Value:
    if isinstance(value, LISTS):
        return [_replace_arrays(item, arrays) for item in value]
    return value if transfer.is_on_host(value) else next(arrays)
