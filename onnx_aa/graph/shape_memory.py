"""Evaluates shape arithmetic once for each signature, and skips it on later runs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from threading import Lock

import numpy as np

from onnx_aa.backend import Backend
from onnx_aa.graph.plan import Plan, Stage, run_steps, with_frees
from onnx_aa.graph.stretches import Stretch, is_long_sequence, split
from onnx_aa.value_types import HostArray, Value, read_only

_MAX_SIGNATURES = 32
_MAX_BYTES = 2**16
"""What one signature, or one remembered value, may take. More than that is no shape."""


def remembering_shapes(plan: Plan) -> Sequence[Stage]:
    return [
        _Remembering(stretch, plan.backend)
        if stretch.shape_steps
        else partial(run_steps, stretch.steps, plan.backend)
        for stretch in split(plan)
    ]


class _Remembering:
    def __init__(self, stretch: Stretch, backend: Backend) -> None:
        self._stretch = stretch
        self._backend = backend
        rest = [step for step in stretch.steps if step not in stretch.shape_steps]
        read = {slot for step in rest for slot in step.inputs}
        results = {slot for step in stretch.shape_steps for slot in step.outputs}
        self._remembered = tuple(results & {*read, *stretch.outputs})
        self._first_run = with_frees(stretch.steps, stretch.frees - results)
        self._later_runs = with_frees(rest, stretch.frees)
        self._read_for_shape_only = tuple(stretch.frees.intersection(stretch.by_shape) - read)
        self._memory: dict[Hashable, list[HostArray]] = {}
        self._lock = Lock()

    def __call__(self, slots: list[Value]) -> None:
        is_small = all(_is_small(slots[slot]) for slot in self._stretch.by_value)
        is_small = is_small and not any(is_long_sequence(slots[s]) for s in self._stretch.by_shape)
        signature = self._stretch.signature(slots) if is_small else None
        values = self._memory.get(signature)
        if values is None:
            run_steps(self._first_run, self._backend, slots)
            if is_small:
                self._remember(signature, [slots[slot] for slot in self._remembered])
            return
        for slot, value in zip(self._remembered, values, strict=True):
            slots[slot] = value
        for slot in self._read_for_shape_only:
            slots[slot] = None
        run_steps(self._later_runs, self._backend, slots)

    def _remember(self, signature: Hashable, values: list[Value]) -> None:
        if all(map(_is_small, values)):
            with self._lock:
                if len(self._memory) == _MAX_SIGNATURES:
                    del self._memory[next(iter(self._memory))]
                self._memory[signature] = [read_only(np.array(value)) for value in values]


def _is_small(value: Value) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.nbytes <= _MAX_BYTES
