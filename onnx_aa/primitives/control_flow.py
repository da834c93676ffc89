"""Branches and loops. The portable versions run in Python, and read conditions on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from onnx_aa.core import transfer
from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError, LimitError, TracedValueError
from onnx_aa.core.limits import check_tensor_size
from onnx_aa.core.run import running
from onnx_aa.core.symbols import (
    as_numbers,
)
from onnx_aa.core.value_types import Array, Value, element_type
from onnx_aa.primitives.indexing import join
from onnx_aa.primitives.random import Draw

Values = Sequence[Value]

_ADVICE = "Give what decides it as a NumPy array or an initializer, or run without tracing."


@primitive
def cond(
    ctx: Context, condition: Array, if_true: Callable[[], Values], if_false: Callable[[], Values]
) -> Values:
    """Run one of two branches."""
    return if_true() if _scalar(ctx, condition, "the condition") else if_false()


@primitive
def loop(
    ctx: Context, body: Callable[..., Values], trips: Array | None, condition: Array, state: Values
) -> tuple[Values, Sequence[Array] | None]:
    """Repeat `condition, *state, *outputs = body(trip, condition, *state)`.

    Returns the last state, and each output stacked along a new first axis (None without a trip).
    """
    most = None if trips is None else _scalar(ctx, trips, "the trip count")
    run = LoopRun(ctx, body, most, condition, state)
    while run.goes_on():
        run.take_trip()
    return run.state, stack_rows(ctx, run.rows)


@primitive
def scan(
    ctx: Context, body: Callable[..., Values], state: Values, inputs: Sequence[Array]
) -> tuple[Values, Sequence[Array] | None]:
    """Repeat `*state, *outputs = body(*state, *slices)` along the first axis of the inputs.

    Returns the last state, and each output stacked along a new first axis (None without a step).
    """
    rows: list[Values] = []
    (length,) = as_numbers(inputs[0].shape[:1], "of steps")
    for step in range(length):
        results = body(*state, *(x[step, ...] for x in inputs))
        state = results[: len(state)]
        rows.append(results[len(state) :])
        if not step:
            reserve_rows(ctx, length, rows[0])
    return state, stack_rows(ctx, rows)


@dataclass
class LoopRun:
    """A loop between two trips. An override may take over from any trip on."""

    ctx: Context
    body: Callable[..., Values]
    most: int | None
    condition: Array
    state: Values
    rows: list[Values] = field(default_factory=list)
    """The scan outputs of each trip so far."""
    traced_trips: Array | None = None
    """In place of `most`, for a library that can loop within a trace."""

    @classmethod
    def of(
        cls, ctx: Context, body: Callable[..., Values], trips: Array | None, *rest: Any
    ) -> LoopRun:
        """For an override, from the arguments of `loop`."""
        if trips is None or not ctx.is_traced(trips):
            most = None if trips is None else _scalar(ctx, trips, "the trip count")
            return cls(ctx, body, most, *rest)
        check_single(trips, "the trip count")
        run = cls(ctx, body, None, *rest)
        run.traced_trips = ctx.to_device(trips)
        return run

    def has_trips_left(self) -> bool:
        return self.most is None or len(self.rows) < self.most

    def goes_on(self) -> bool:
        return self.has_trips_left() and bool(_scalar(self.ctx, self.condition, "the condition"))

    def take_trip(self) -> None:
        trip, count = len(self.rows), len(self.state)
        if trip >= self.ctx.limits.max_loop_trips:
            raise too_many_trips(trip)
        results = self.body(np.asarray(trip, dtype=np.int64), self.condition, *self.state)
        self.condition, self.state = results[0], results[1 : 1 + count]
        self.rows.append(results[1 + count :])
        if trip & (trip + 1) == 0:  # Each time that their number has doubled.
            reserve_rows(self.ctx, trip + 1, self.rows[-1])


def repeatable(body: Callable[..., Any]) -> Callable[..., Any]:
    """The body, refusing random numbers: one trace stands for all its iterations."""

    def draw(request: Draw) -> Array:
        raise TracedValueError(
            "it draws new random numbers in a loop or branch whose course is not known while "
            "tracing. Draw them before it, or run without tracing."
        )

    def guarded(*inputs: Value) -> Any:
        with running(defer_draw=draw):
            return body(*inputs)

    return guarded


def unequal_branches(index: int, first: str, second: str) -> TracedValueError:
    return TracedValueError(
        f"output {index} is {first} in one branch and {second} in the other, and the condition "
        f"has no value while tracing. {_ADVICE}"
    )


def unsteady_state(index: int, old: str, new: str) -> TracedValueError:
    return TracedValueError(
        f"carried value {index} changes from {old} to {new}, and the number of trips is not known "
        f"while tracing. {_ADVICE}"
    )


def rows_of_unknown_length() -> TracedValueError:
    return TracedValueError(
        "the length of its scan outputs is the number of trips, which is not known while "
        f"tracing. {_ADVICE}"
    )


def reserve_rows(ctx: Context, count: int, row: Values) -> None:
    """Hold the scan outputs of so many trips to the size limit."""
    for x in row:
        check_tensor_size(ctx.limits, (count, *x.shape), element_type(transfer.type_of(x)))


def too_many_trips(limit: int) -> LimitError:
    return LimitError(
        f"the loop has not ended after {limit:,} trips, which is the limit. If it needs more, "
        "pass `limits=aa.Limits(max_loop_trips=...)`."
    )


def check_single(x: Array, what: str) -> None:
    if prod(x.shape) != 1:
        raise InvalidArgumentError(
            f"{what} must be a single value, but has shape {list(x.shape)}. Reduce it to one."
        )


def _scalar(ctx: Context, x: Array, what: str) -> int:
    check_single(x, what)
    try:
        return int(ctx.to_host(x).item())
    except TracedValueError:
        raise TracedValueError(
            f"{what} decides what runs, but has no value while tracing. Give it as a NumPy array "
            "or an initializer, run without tracing, or use `native=True` and a trace that can "
            "branch: `jax.jit`, `torch.compile` or `torch.export`."
        ) from None


def stack_rows(ctx: Context, rows: Sequence[Values]) -> Sequence[Array] | None:
    """Each scan output, from its values in all iterations."""
    if not rows:
        return None
    reserve_rows(ctx, len(rows), rows[0])
    stacked = []
    for index, column in enumerate(zip(*rows, strict=True)):
        if any(x.shape != column[0].shape for x in column):
            shapes = dict.fromkeys(str(tuple(x.shape)) for x in column)
            raise InvalidArgumentError(
                f"scan output {index} changes its shape between iterations ({', '.join(shapes)}), "
                "so it cannot be stacked. Collect such values in a sequence."
            )
        arrays = [ctx.to_device(x) for x in column]
        stacked.append(join(ctx.namespace_of(arrays[0]), arrays, 0, is_new=True))
    return stacked
