"""Finds the node, if any, that makes a row's results depend on the rest of its batch.

The model runs on three rows and on two. Each node that reads rows is then tried by itself: on three
rows of noise, and on the second and first of them. It must give the same for those. So the finding
hangs neither on the user's data, nor on whether later nodes let a difference show.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import host
from onnx_aa.core.run import Draws, running
from onnx_aa.core.sequences import LISTS
from onnx_aa.core.transfer import admit
from onnx_aa.core.value_types import HostArray, Value
from onnx_aa.dispatch.parameters import Role
from onnx_aa.runtime.feeds import check_feed
from onnx_aa.runtime.plan import Plan, Step, run_steps
from onnx_aa.runtime.program import Program

_TRIAL_ROWS = (3, 2)
_PICKED = [1, 0]
"""The rows of the larger trial that make up the smaller."""
_PICKS_SIZES = ("Gather", "Slice", "Split")

Pair = Sequence[Value]
"""A value in both trials."""


@dataclass(frozen=True)
class _Rows:
    """Where the rows lie in a tensor: along an axis, in runs of `stride` elements each."""

    axis: int
    stride: int

    def numbers(self, x: HostArray) -> HostArray:
        """The row of each element, in the larger trial."""
        numbers = np.arange(x.shape[self.axis]) // self.stride % _TRIAL_ROWS[0]
        return np.broadcast_to(numbers.reshape(-1, *[1] * (x.ndim - self.axis - 1)), x.shape)

    def picked(self, x: HostArray) -> HostArray:
        positions = np.arange(x.shape[self.axis]).reshape(-1, _TRIAL_ROWS[0], self.stride)
        return x.take(positions[:, _PICKED].ravel(), self.axis)


def find_mixing(
    program: Program,
    row: Mapping[str, HostArray],
    whole: Mapping[str, Value],
    outputs: Sequence[str],
) -> str | None:
    """Which node mixes rows, and how. `row` holds one row of each batched feed."""
    trials = []
    for count in _TRIAL_ROWS:
        feeds = {**{name: x.repeat(count, axis=0) for name, x in row.items()}, **whole}
        trials.append({n: check_feed(host(), program.value(n), x) for n, x in feeds.items()})
    plan = program.plan(host(), {name: type_ for name, (type_, _) in trials[0].items()}, outputs)
    admitted = [[admit(host(), x, type_) for type_, x in trial.values()] for trial in trials]
    search = _Search(plan, admitted, len(row))
    with np.errstate(all="ignore"), running(draws=Draws()):
        return search.run()


class _Search:
    def __init__(self, plan: Plan, trials: Sequence[Sequence[Value]], batched: int) -> None:
        self._plan = plan
        self._slots = [plan.initial_slots.copy() for _ in trials]
        for slots, feeds in zip(self._slots, trials, strict=True):
            for slot, feed in zip(plan.inputs, feeds, strict=True):
                slots[slot] = feed
        self._data = set(plan.inputs[:batched])
        """What is computed from the values of rows."""
        self._rows = dict.fromkeys(self._data, _Rows(0, 1))
        """The tensors among those in which each row has its own part."""
        self._sequences: dict[int, Pair] = {}
        """The sequences among them, as made from noise."""
        self._by_batch: dict[int, str] = {}
        """What follows the batch's size or a row's place in it, with the node that began that."""
        self._generator = np.random.default_rng(0)

    def run(self) -> str | None:
        for step in self._plan.steps:
            inputs = {slot: self._pair(slot) for slot in step.inputs}
            for slots in self._slots:
                run_steps([step], self._plan.backend, slots)
            if not self._keeps_rows_apart(step, inputs):
                return f"{step.where} mixes rows"
        origins = (self._by_batch[slot] for slot in self._plan.outputs if slot in self._by_batch)
        return next((f"{origin} gives a value that varies by batch" for origin in origins), None)

    def _pair(self, slot: int) -> Pair:
        return [slots[slot] for slots in self._slots]

    def _keeps_rows_apart(self, step: Step, inputs: Mapping[int, Pair]) -> bool:
        read = [(i, slot) for i, slot in enumerate(step.inputs) if _reads_values(step, i)]
        reads_data = any(slot in self._data for _, slot in read)
        spreading = (slot for i, slot in read if not self._may_only_arrange(step, i))
        origin = next((self._by_batch[slot] for slot in spreading if slot in self._by_batch), None)
        results = self._on_noise(step, inputs) if reads_data else {}
        strides = [self._rows[slot].stride for _, slot in read if slot in self._rows]
        for slot in set(step.outputs).difference(step.frees):
            pair = results.get(slot) or self._pair(slot)
            layouts = list(_layouts(pair, strides))
            rows = next((r for r in layouts if _agree(r.picked(pair[0]), pair[1])), None)
            if layouts and _draws_afresh(step):
                rows = rows or layouts[0]
            elif not reads_data:
                if origin or not (rows or _agree(*pair)):
                    self._by_batch[slot] = origin or step.where
                continue
            self._data.add(slot)
            if isinstance(pair[0], LISTS):
                self._sequences[slot] = pair
            elif rows and not origin:
                self._rows[slot] = rows
            elif not (layouts and origin):
                return False
            if origin:
                self._by_batch[slot] = origin
        return True

    def _may_only_arrange(self, step: Step, index: int) -> bool:
        """Whether an input may follow the batch, as a shape does, though the results do not."""
        op_type = _op_type(step)
        if op_type in ("If", "Loop", "Scan"):
            return op_type != "If" or index > 0  # The trials may never see the other branch.
        if index == 1 and op_type.startswith(("Gather", "Scatter")):  # As in x[arange(n), i].
            return any(slot in self._rows for slot in step.inputs)
        if index == 0 and op_type in _PICKS_SIZES:
            return step.inputs[0] not in self._data
        return _role(step, index) is Role.HOST

    def _on_noise(self, step: Step, inputs: Mapping[int, Pair]) -> dict[int, Pair]:
        """A node's results with noise for its rows. Nothing if it refuses that."""
        for floats_only in (False, True):  # Noise may put an index out of range.
            trials: list[list[Value]] = [[None] * self._plan.size for _ in _TRIAL_ROWS]
            for slot, pair in inputs.items():
                if slot in self._rows and (_is_float(pair[0]) or not floats_only):
                    pair = self._noise(pair[0], self._rows[slot])
                trials[0][slot], trials[1][slot] = self._sequences.get(slot, pair)
            with suppress(Error):
                for slots in trials:
                    run_steps([step], self._plan.backend, slots)
                return {slot: [slots[slot] for slots in trials] for slot in step.outputs}
        return {}

    def _noise(self, like: HostArray, rows: _Rows) -> Pair:
        noise: HostArray
        if _is_float(like):
            noise = self._generator.random(list(like.shape), np.float32) + 0.25
        elif like.dtype == object:
            noise = rows.numbers(like).astype(str)
        else:
            noise = rows.numbers(like)
        noise = noise.astype(like.dtype)
        return noise, rows.picked(noise)


def _op_type(step: Step) -> str:
    return step.node.op_type if step.node else ""


def _reads_values(step: Step, index: int) -> bool:
    is_measured = (_op_type(step), index) in (("CastLike", 1), ("SequenceLength", 0))
    return not is_measured and _role(step, index) is not Role.SHAPE


def _role(step: Step, index: int) -> Role | None:
    roles = step.bound.roles if step.bound else ()
    return roles[index] if index < len(roles) else None


def _draws_afresh(step: Step) -> bool:
    """Unlike a seed's numbers, these are as good for one way of chunking as for another."""
    call = step.bound and step.bound.call
    return bool(call and call.operator.kernel.random and "seed" not in call.attributes)


def _layouts(pair: Pair, likely: Sequence[int]) -> Iterator[_Rows]:
    """The ways in which rows could lie along the one axis that grows with their number."""
    larger, smaller = pair
    if not isinstance(larger, np.ndarray) or larger.ndim != smaller.ndim:
        return
    axes = [axis for axis, size in enumerate(larger.shape) if size != smaller.shape[axis]]
    if len(axes) == 1:
        each, rest = divmod(larger.shape[axes[0]], _TRIAL_ROWS[0])
        if not rest and smaller.shape[axes[0]] == each * _TRIAL_ROWS[1]:
            strides = dict.fromkeys([*likely, *range(each, 0, -1)])
            yield from (_Rows(axes[0], stride) for stride in strides if each % stride == 0)


def _is_float(x: HostArray) -> bool:
    return "float" in x.dtype.name


def _agree(a: Value, b: Value) -> bool:
    """Whether two values are equal, up to the rounding of one node."""
    if isinstance(a, LISTS):
        return len(a) == len(b) and all(map(_agree, a, b))
    if not isinstance(a, np.ndarray | np.generic):
        return bool(a == b)
    if a.shape != b.shape or not _is_float(np.asarray(a)):
        return np.array_equal(a, b)
    tolerance = 1e-4 if a.itemsize > 2 else 2e-2
    a, b = (np.asarray(x, np.promote_types(x.dtype, np.float32)) for x in (a, b))
    scale = np.abs(a).max(initial=0, where=np.isfinite(a))
    return np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)
