"""What the libraries' own branches and loops share, which run within a trace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import LimitError, TracedValueError
from onnx_aa.core.run import running
from onnx_aa.core.value_types import Array, Value
from onnx_aa.primitives.control_flow import Values, check_single, read_scalar

_ADVICE = "Give what decides it as a NumPy array or an initializer, or run without tracing."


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
            most = None if trips is None else read_scalar(ctx, trips, "the trip count")
            return cls(ctx, body, most, *rest)
        check_single(trips, "the trip count")
        run = cls(ctx, body, None, *rest)
        run.traced_trips = ctx.to_device(trips)
        return run

    def has_trips_left(self) -> bool:
        return self.most is None or len(self.rows) < self.most

    def goes_on(self) -> bool:
        return self.has_trips_left() and bool(
            read_scalar(self.ctx, self.condition, "the condition")
        )

    def take_trip(self) -> None:
        trip, count = len(self.rows), len(self.state)
        results = self.body(np.asarray(trip, dtype=np.int64), self.condition, *self.state)
        self.condition, self.state = results[0], results[1 : 1 + count]
        self.rows.append(results[1 + count :])


def repeatable(body: Callable[..., Any]) -> Callable[..., Any]:
    """The body, refusing random numbers: one trace stands for all its iterations."""

    def draw(request: object) -> Array:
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


def too_many_trips(limit: int) -> LimitError:
    return LimitError(
        f"the loop has not ended after {limit:,} trips, which is the limit. If it needs more, "
        "pass `limits=aa.Limits(max_loop_trips=...)`."
    )
