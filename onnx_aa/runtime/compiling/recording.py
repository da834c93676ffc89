"""Runs a phase under the compiler's trace, and keeps its code for one signature or for many."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from threading import Lock, RLock
from typing import TypeAlias

import numpy as np
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend, FlexibleCode
from onnx_aa.core.errors import DispatchError, Error, TracedValueError
from onnx_aa.core.memory import LruCache
from onnx_aa.core.run import current_run, running
from onnx_aa.core.sequences import LISTS, tensors_in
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
from onnx_aa.runtime.compiling.phases import (
    History,
    Outline,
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
_ARRAY = object()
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
    function: Callable[[Sequence[Array]], Sequence[Array]]
    draws: Sequence[Draw]
    outputs: Sequence[Value]
    """What the signature decides about the outputs: host values, and where the arrays go."""
    variation: Variation | None
    fits: Callable[[Sequence[Array]], bool]

    def __call__(self, arrays: Sequence[Array]) -> list[Value] | None:
        """The outputs, or None if an index or a float was out of range."""
        rewind = current_run().checkpoint()
        results = iter(self.function([*arrays, *_sample(self.backend, self.draws)]))
        outputs = [self._filled(value, results) for value in self.outputs]
        if not any(map(self.backend.download, results)):
            return outputs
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
) -> Compiled:
    """The slots hold the phase's inputs: its `by_value` on the host, `tensors` on the device."""
    compiler, recording = backend.compiler, Recording(phase, backend, slots, variation)
    arrays = device_arrays(slots[slot] for slot in phase.tensors)
    arrays += variation.dummies(backend, variation.example) if variation else []
    count = len(arrays)

    def compile_() -> FlexibleCode:
        assert compiler is not None
        if variation is None or compiler.compile_flexibly is None:
            return FlexibleCode(compiler.compile(recording.run, arrays), lambda arrays: False)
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
    draws = arrays[count:]

    def fits(given: Sequence[Array]) -> bool:
        return code.fits([*given, *draws])

    return Compiled(backend, code.run, recording.draws, recording.outputs, variation, fits)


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
        self._phase = phase
        self._backend = backend
        self._slots = list(slots)
        self._arguments: Iterator[Array] = iter(())
        self._body_runs: Counter[int] = Counter()

    def close(self) -> None:
        """The library may hold on to `run`, which must then keep no feed alive."""
        self._slots, self._arguments = [], iter(())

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


Found: TypeAlias = tuple[Compiled, Sequence[Array]]
"""Code, and the dummies that it takes after the phase's arrays."""

MAX_SIGNATURES = 8
"""How many versions for a single signature are kept. Of the others, twice as many are."""
_BEFORE_PADDING = 2
"""So many signatures get code of their own, where code for many sizes would be slower."""
_SETTLED = 16
"""And so does one that comes this often in a row."""


class Versions:
    def __init__(
        self, phase: Phase, backend: Backend, warn: Callable[[str], None], may_assume: bool = True
    ) -> None:
        assert backend.compiler is not None
        self._may_assume = may_assume
        self._phase, self._backend, self._warn = phase, backend, warn
        self._compiler = backend.compiler
        self._exact = LruCache[Compiled](MAX_SIGNATURES)
        self._flexible: list[Compiled] = []
        """The most recently used comes first."""
        self._histories = LruCache[History](MAX_SIGNATURES)
        self._refused: set[Hashable] = set()
        """The variations that have failed to compile."""
        self._latest: Hashable = None
        self._repeats = 0
        self._lock, self._compiling = Lock(), Lock()

    def find(self, signature: Hashable, inputs: Sequence[Value], may_compile: bool) -> Found | None:
        with self._lock:
            self._repeats = self._repeats + 1 if signature == self._latest else 1
            self._latest = signature
            if (compiled := self._exact.find(signature)) is not None:
                return compiled, ()
            outline = Outline.of(self._phase, inputs)
            is_new = outline.family not in self._histories
            is_passing = is_new and len(self._histories) == MAX_SIGNATURES
            history = self._histories.find(outline.family) or History(outline)
            self._histories.put(outline.family, history)
            history.note(outline)
            variation = history.variation(outline)
        is_early = len(self._exact) < _BEFORE_PADDING
        is_exact = self._compiler.pads and may_compile and (is_early or self._repeats >= _SETTLED)
        found = None if is_exact else self._fitting(outline, inputs)
        if found is not None or not may_compile:
            return found
        if is_passing:
            self._warn(
                f"compile=True interprets the nodes from {self._phase.steps[0].where} on, because "
                "a value that their code would be specific to, and that is no size, keeps "
                "changing. Each such value is compiled for when it comes again."
            )
            return None
        with self._compiling, running(may_assume=self._may_assume):
            if (compiled := self._exact.get(signature)) is not None:  # Another thread was first.
                return compiled, ()
            if variation is not None and not is_exact:
                found = self._fitting(outline, inputs) or self._for_many(
                    signature, inputs, variation
                )
            return found or self._for_one(signature, inputs)

    def _fitting(self, outline: Outline, inputs: Sequence[Value]) -> Found | None:
        arrays = device_arrays(inputs[slot] for slot in self._phase.tensors)
        for compiled in self._flexible:
            if compiled.variation is not None and compiled.variation.covers(outline):
                dummies = compiled.variation.dummies(self._backend, outline)
                if compiled.fits([*arrays, *dummies]):
                    self._put_first(compiled)
                    return compiled, dummies
        return None

    def _put_first(self, compiled: Compiled) -> None:
        with self._lock:
            others = [other for other in self._flexible if other is not compiled]
            self._flexible = [compiled, *others][: 2 * MAX_SIGNATURES]

    def _for_one(self, signature: Hashable, inputs: Sequence[Value]) -> Found:
        return self._exact.put(signature, compile_phase(self._phase, self._backend, inputs)), ()

    def _for_many(
        self, signature: Hashable, inputs: Sequence[Value], variation: Variation
    ) -> Found | None:
        # A failure at one size, such as a position past a table's end, says nothing about others.
        sizes = [n.bit_length() for shape in variation.example.shapes for n in shape]
        key = (variation.symbolic, *map(tuple, variation.changes), *sizes)
        if self._compiler.compile_flexibly is None or key in self._refused:
            return None
        try:
            compiled = compile_phase(self._phase, self._backend, inputs, variation)
        except Error as error:
            found = self._for_one(signature, inputs)  # This raises if the feeds are at fault.
            self._refused.add(key)
            self._warn(
                "compile=True compiles for each new size, which is slow. Pad the inputs to a few "
                f"fixed sizes. Code for many sizes could not be made: {error}"
            )
            return found
        self._put_first(compiled)
        return compiled, variation.dummies(self._backend, variation.example)
