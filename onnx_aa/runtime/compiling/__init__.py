"""`compile=True`: hands the static parts of a plan to the library's compiler.

`phases` orders the steps and says what their code is specific to. `recording` runs one phase under
the compiler's trace. `versions` keeps what has been compiled, and `cache` does so on disk. The
stages here run it, and `shortcuts` reaches it with less work where it is the whole model.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from threading import Lock

import numpy as np

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import FallbackWarning, InvalidArgumentError
from onnx_aa.core.run import current_run, running
from onnx_aa.core.sequences import LISTS
from onnx_aa.core.transfer import device_arrays
from onnx_aa.core.value_types import HOST_ARRAYS, Array, Value
from onnx_aa.runtime.compiling.cache import CodeCache
from onnx_aa.runtime.compiling.phases import (
    Phase,
    content_of,
    has_bodies,
    is_long_sequence,
    is_recurrent,
    phases,
    shape_of,
)
from onnx_aa.runtime.compiling.recording import UntraceableError, failure
from onnx_aa.runtime.compiling.shortcuts import Route, Shortcuts
from onnx_aa.runtime.compiling.versions import Versions
from onnx_aa.runtime.plan import Kind, Plan, Stage, step_by_step

_LEAST_STEPS = 4
"""Fewer kernels than this gain too little from compiling."""
_MOST_STRETCHES, _LEAST_SHARE = 4, 0.05
"""Each stretch takes seconds to compile. Of more, only those with this share of the weights are."""
_MAX_REPEATS = 4
"""Code whose work the interpreter repeats this often in a row is compiled with its rescues."""
_ON_HOST = frozenset({np.ndarray, int, bool, tuple})


def require_compiler(backend: Backend) -> None:
    if backend.compiler is None:
        raise InvalidArgumentError(
            f"compile=True needs a library with a compiler, and {backend.name} has no compiler. "
            'Pass backend="torch" (2.6 or later) or backend="jax", or leave out `compile`.'
        )


class Compilation:
    """The schedules of one compiled session."""

    def __init__(self) -> None:
        self.shortcuts = Shortcuts()
        self._warned = Lock()
        self._names: dict[int, object] = {}
        """By the `id` of each subgraph's plan: what tells it from all others in any process."""

    def main_graph(self, name: object, plan: Plan) -> Sequence[Stage]:
        """A model that is static throughout is compiled however small it is.

        The name stands for all that the plan is made from. Without one, its code is not stored.
        """
        self._names |= {id(body): name and (name, i) for i, body in enumerate(_with_bodies(plan))}
        found = phases(plan)
        is_whole = sum(_kernels(phase) > 0 for phase in found) == 1
        name = self._names.pop(id(plan))
        stages = self.stages(name, plan, found, 1 if is_whole else _LEAST_STEPS)
        if stages and isinstance(last := stages[-1], _CompiledStage):
            last.route = Route.of(plan, found[-1], found[:-1])
        return stages

    def subgraph(self, plan: Plan) -> Sequence[Stage]:
        stages = self.stages(self._names.pop(id(plan), None), plan, phases(plan))
        return [partial(_run_body, plan, stages)]

    def warn_once(self, message: str) -> None:
        if self._warned.acquire(blocking=False):
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def stages(
        self, name: object, plan: Plan, found: Sequence[Phase], least: int = _LEAST_STEPS
    ) -> Sequence[Stage]:
        parts = [replace(plan, steps=phase.steps) for phase in found]
        chosen = [
            i for i, phase in enumerate(found) if phase.is_traced and _kernels(phase) >= least
        ]
        if len(chosen) > _MOST_STRETCHES:
            sizes = {i: sum(prod(x.shape) for x in _weights(parts[i])) for i in chosen}
            chosen = [i for i in chosen if sizes[i] >= _LEAST_SHARE * sum(sizes.values())]
        stages: list[Stage] = []
        for i, (phase, part) in enumerate(zip(found, parts, strict=True)):
            stages += (
                [_CompiledStage(self, name, part, phase)] if i in chosen else step_by_step(part)
            )
        return stages


def _with_bodies(plan: Plan) -> list[Plan]:
    bodies = (body for step in plan.steps for body in step.bodies.values())
    return [plan, *(inner for body in bodies for inner in _with_bodies(body))]


def _weights(plan: Plan) -> list[Value]:
    """The constants that its steps read, in their order."""
    steps = ((part, step) for part in _with_bodies(plan) for step in part.steps)
    read = (part.initial_slots[slot] for part, step in steps for slot in step.inputs)
    return [x for x in read if hasattr(x, "shape")]


def _kernels(phase: Phase) -> int:
    """A node with subgraphs counts as enough by itself."""
    steps = [step for step in phase.steps if step.kind is Kind.DEVICE]
    return sum(_LEAST_STEPS if has_bodies(step) else 1 for step in steps)


def _run_body(plan: Plan, stages: Sequence[Stage], slots: list[Value]) -> None:
    if (recording := current_run().recording) is None:
        _run_stages(stages, slots)
    else:
        recording.run_body(plan, slots)


def _run_stages(stages: Sequence[Stage], slots: list[Value]) -> None:
    for stage in stages:
        stage(slots)


class _CompiledStage:
    def __init__(self, compilation: Compilation, name: object, plan: Plan, phase: Phase) -> None:
        assert plan.backend.compiler is not None
        self._compilation = compilation
        self._compiler = plan.backend.compiler
        self._plan = plan
        self._phase = phase
        self._interpreted = step_by_step(plan)
        steps = [(s.where, s.inputs, s.outputs) for part in _with_bodies(plan) for s in part.steps]
        self._name = name
        own = name and (name, steps, phase.by_value, phase.by_shape, phase.tensors, phase.outputs)
        cache = CodeCache(plan.backend, own, partial(_weights, plan))
        self._new_versions = partial(Versions, phase, plan.backend, cache, compilation.warn_once)
        self._versions = self._new_versions()
        self._on_device = (*phase.tensors, *phase.by_shape)
        self._arrays: set[type] = set()
        """The classes of the library's arrays. Where its inputs are such, nothing has to move."""
        self._repeats = 0
        self.route: Route | None = None
        self._parts: Sequence[Stage] | None = None
        """What stands in for it once one of its steps has failed to trace."""

    def __call__(self, slots: list[Value]) -> None:
        phase, compiler, inputs = self._phase, self._compiler, slots
        arrays = [slots[slot] for slot in phase.tensors]
        is_placed = self._arrays.issuperset([type(slots[slot]) for slot in self._on_device])
        if is_placed and _ON_HOST.issuperset([type(slots[slot]) for slot in phase.by_value]):
            described = list(map(compiler.describe, arrays)) if compiler.accepts(arrays) else None
        else:
            inputs, arrays, described = self._placed(slots)
        if described is None or current_run().defer_draw is not None:  # The caller traces this.
            return _run_stages(self._interpreted, slots)
        signature = (
            *[content_of(inputs[slot]) for slot in phase.by_value],
            *[shape_of(inputs[slot]) for slot in phase.by_shape],
            *described,
        )
        try:
            found = self._versions.find(signature, inputs, may_compile=self._parts is None)
        except UntraceableError as error:
            found = None
            # Where one recurrent layer is too long to unroll, so are the others, as a rule.
            alone = set(filter(is_recurrent, phase.steps)) if is_recurrent(error.step) else set()
            others = phases(self._plan, {error.step, *alone}, phase.by_value)
            self._parts = self._compilation.stages(self._name, self._plan, others)
        if found is None:
            return _run_stages(self._parts or self._interpreted, slots)
        compiled, dummies = found
        try:
            results = compiled([*arrays, *dummies])
        except Exception as error:
            # Where the model is at fault, as with a loop past its limit, this names the node.
            _run_stages(self._interpreted, slots)
            raise failure(phase, self._plan.backend, "run the code compiled for", error) from error
        if results is None:  # The interpreter names the index, or rescues the range.
            with running(flags=None):
                _run_stages(self._interpreted, slots)
            self._repeats += 1
            if self._repeats == _MAX_REPEATS:
                self._versions = self._new_versions(may_assume=False)
            return None
        self._repeats = 0
        if self.route is not None:
            find = partial(self._versions.known, signature)
            self._compilation.shortcuts.latest = self.route, find, results
        for slot, value in zip(phase.outputs, results, strict=True):
            slots[slot] = value
        for slot in phase.frees:
            slots[slot] = None
        return None

    def _placed(self, slots: list[Value]) -> tuple[list[Value], list[Array], list[Hashable] | None]:
        """The slots as a trace needs them, the code's arguments, and if it may run, their kinds."""
        backend, phase, inputs = self._plan.backend, self._phase, list(slots)
        is_hidden = any(map(backend.is_traced, device_arrays([slots[s] for s in phase.by_value])))
        if is_hidden or any(is_long_sequence(slots[slot]) for slot in phase.inputs):
            return slots, [], None
        for slot, type_ in phase.by_value.items():
            inputs[slot] = transfer.to_host(backend, slots[slot], type_)
        for slot in phase.tensors:
            inputs[slot] = _upload(backend, slots[slot])
        arrays = device_arrays(tensors := [inputs[slot] for slot in phase.tensors])
        if not self._compiler.accepts(arrays):
            return slots, [], None
        self._arrays.update(map(type, arrays))
        return inputs, arrays, list(map(self._describe, tensors))

    def _describe(self, value: Value) -> Hashable:
        if isinstance(value, LISTS):
            return list, *map(self._describe, value)
        # What the device cannot hold, such as strings, is baked into the trace.
        return content_of(value) if transfer.is_on_host(value) else self._compiler.describe(value)


def _upload(backend: Backend, value: Value) -> Value:
    if isinstance(value, LISTS):
        return [_upload(backend, item) for item in value]
    if not isinstance(value, HOST_ARRAYS):
        return value
    return transfer.to_device(backend, value, transfer.type_of(value))
