"""Runs one phase under the compiler's trace, for one signature."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from threading import RLock

import numpy as np

from onnx_aa import transfer
from onnx_aa.backend import Backend
from onnx_aa.errors import DispatchError, Error, TracedValueError
from onnx_aa.graph.compiling.phases import Phase, has_bodies
from onnx_aa.graph.plan import Step, run_steps
from onnx_aa.primitives.random import Draw, deferred_draws
from onnx_aa.value_types import NUMPY_DTYPES, Array, Value, read_only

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
    """A phase for one signature."""

    backend: Backend
    function: Callable[[Sequence[Array]], Sequence[Array]]
    draws: Sequence[Draw]
    outputs: Sequence[Value]
    """What the signature decides about the outputs: host values, and where the arrays go."""

    def __call__(self, arrays: Sequence[Array]) -> list[Value]:
        results = iter(self.function([*arrays, *_sample(self.backend, self.draws)]))
        return [_replace_arrays(value, results) for value in self.outputs]


def compile_phase(phase: Phase, backend: Backend, slots: Sequence[Value]) -> Compiled:
    """The slots hold the phase's inputs: its `by_value` on the host, `tensors` on the device."""
    assert backend.compiler is not None
    recording = Recording(phase, backend, slots)
    arrays = list(device_arrays([slots[slot] for slot in phase.tensors]))
    try:
        with _COMPILING:
            try:
                function = backend.compiler.compile(recording.run, arrays)
            except _NewDrawsError:
                arrays += _sample(backend, recording.draws)
                function = backend.compiler.compile(recording.run, arrays)
    except (Error, UntraceableError):
        raise
    except Exception as error:
        raise DispatchError(
            f"{backend} failed to compile the nodes from {phase.steps[0].where} on: "
            f"{str(error).strip().rstrip('.') or type(error).__name__}. Set up its compiler, or "
            "leave out `compile=True`."
        ) from error
    finally:
        recording.close()
    return Compiled(backend, function, recording.draws, recording.outputs)


class Recording:
    def __init__(self, phase: Phase, backend: Backend, slots: Sequence[Value]) -> None:
        self.draws: list[Draw] = []
        self.outputs: list[Value] = []
        self._phase = phase
        self._backend = backend
        self._slots = list(slots)
        self._arguments: Iterator[Array] = iter(())
        self._body_runs: Counter[object] = Counter()
        self._step: Step | None = None

    def close(self) -> None:
        """The library may hold on to `run`, which must then keep no feed alive."""
        self._slots, self._arguments = [], iter(())
        self._body_runs.clear()

    def run(self, *arguments: Array) -> list[Array]:
        phase, slots, known_draws = self._phase, self._slots.copy(), len(self.draws)
        self._arguments = iter(arguments)
        for slot in phase.tensors:
            slots[slot] = _replace_arrays(slots[slot], self._arguments)
        scope, draw_scope = current_recording.set(self), deferred_draws.set(self._draw)
        try:
            for step in phase.steps:
                self._run_step(step, slots)
        finally:
            current_recording.reset(scope)
            deferred_draws.reset(draw_scope)
        if len(self.draws) > known_draws:
            raise _NewDrawsError
        outputs = [slots[slot] for slot in phase.outputs]
        self.outputs = list(map(_without_arrays, outputs))
        return list(device_arrays(outputs))

    def enter_body(self, body: object) -> None:
        """Note that a subgraph is run once more within this trace."""
        self._body_runs[body] += 1
        if self._body_runs[body] > _MAX_UNROLLED:
            raise TracedValueError("the loop has too many trips to unroll.")

    def _run_step(self, step: Step, slots: list[Value]) -> None:
        self._step = step
        try:
            run_steps([step], self._backend, slots)
        except Error as error:
            # A trace may fail where a run would not: in a branch that is never taken, or in a
            # user's kernel. If the error is real, the interpreter raises it again.
            is_own = step.bound is None or step.bound.call.operator.is_built_in
            if isinstance(error, TracedValueError) or has_bodies(step) or not is_own:
                raise UntraceableError(step) from None
            raise

    def _draw(self, request: Draw) -> Array:
        assert self._step is not None
        if has_bodies(self._step):
            raise TracedValueError("a body that is traced once would repeat its random numbers.")
        argument = next(self._arguments, None)
        if argument is not None:
            return argument
        self.draws.append(request)
        backend = self._backend
        dtype = backend.dtype(request.type)
        return backend.xp.zeros(request.shape, dtype=dtype, device=backend.device)


current_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def device_arrays(values: Sequence[Value]) -> Iterator[Array]:
    for value in values:
        if isinstance(value, list):
            yield from device_arrays(value)
        elif not transfer.is_on_host(value):
            yield value


def _sample(backend: Backend, draws: Sequence[Draw]) -> list[Array]:
    dtypes = (NUMPY_DTYPES[backend.storage[draw.type]] for draw in draws)
    return [backend.upload(d.sample().astype(t)) for d, t in zip(draws, dtypes, strict=True)]


def _without_arrays(value: Value) -> Value:
    if isinstance(value, list):
        return list(map(_without_arrays, value))
    if isinstance(value, transfer.HOST_ARRAYS):
        return read_only(np.array(value))  # It may be a view of a feed.
    return value if transfer.is_on_host(value) else _ARRAY


def _replace_arrays(value: Value, arrays: Iterator[Array]) -> Value:
    if isinstance(value, list):
        return [_replace_arrays(item, arrays) for item in value]
    return value if transfer.is_on_host(value) else next(arrays)
