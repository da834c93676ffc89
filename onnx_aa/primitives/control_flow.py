"""Branches and loops. The portable versions run in Python, and read conditions on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnx_aa.context import Context, primitive
from onnx_aa.errors import InvalidArgumentError, LimitError
from onnx_aa.value_types import Array, Value

Values = Sequence[Value]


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
    rows: list[Values] = []
    while (most is None or len(rows) < most) and _scalar(ctx, condition, "the condition"):
        if len(rows) == ctx.limits.max_loop_trips:
            raise LimitError(
                f"the loop has not ended after {len(rows):,} trips, which is the limit. If it "
                "needs more, pass `limits=aa.Limits(max_loop_trips=...)`."
            )
        condition, *results = body(np.asarray(len(rows), dtype=np.int64), condition, *state)
        state, outputs = results[: len(state)], tuple(results[len(state) :])
        rows.append(outputs)
    return state, _stack(ctx, rows)


@primitive
def scan(
    ctx: Context, body: Callable[..., Values], state: Values, inputs: Sequence[Array]
) -> tuple[Values, Sequence[Array] | None]:
    """Repeat `*state, *outputs = body(*state, *slices)` along the first axis of the inputs.

    Returns the last state, and each output stacked along a new first axis (None without a step).
    """
    rows: list[Values] = []
    for step in range(inputs[0].shape[0]):
        results = body(*state, *(x[step, ...] for x in inputs))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state, _stack(ctx, rows)


def _scalar(ctx: Context, x: Array, what: str) -> int:
    value = ctx.to_host(x)
    if value.size != 1:
        raise InvalidArgumentError(
            f"{what} must be a single value, but has shape {list(value.shape)}. Reduce it to one."
        )
    return int(value.item())


def _stack(ctx: Context, rows: Sequence[Values]) -> Sequence[Array] | None:
    if not rows:
        return None
    stacked = []
    for index, column in enumerate(zip(*rows, strict=True)):
        if len(shapes := {tuple(x.shape) for x in column}) > 1:
            raise InvalidArgumentError(
                f"scan output {index} changes its shape between iterations ({sorted(shapes)}), so "
                "it cannot be stacked. Collect such values in a sequence."
            )
        arrays = [ctx.to_device(x) for x in column]
        stacked.append(ctx.namespace_of(arrays[0]).stack(arrays))
    return stacked
