"""Branches and loops. They run in Python, and read conditions on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError, TracedValueError
from onnx_aa.core.symbols import as_numbers
from onnx_aa.core.value_types import Array, Value

Values = Sequence[Value]


@primitive
def cond(
    ctx: Context, condition: Array, if_true: Callable[[], Values], if_false: Callable[[], Values]
) -> Values:
    """Run one of two branches."""
    return if_true() if read_scalar(ctx, condition, "the condition") else if_false()


@primitive
def loop(
    ctx: Context, body: Callable[..., Values], trips: Array | None, condition: Array, state: Values
) -> tuple[Values, Sequence[Array] | None]:
    """Repeat `condition, *state, *outputs = body(trip, condition, *state)`.

    Returns the last state, and each output stacked along a new first axis (None without a trip).
    """
    most = None if trips is None else read_scalar(ctx, trips, "the trip count")
    rows: list[Values] = []
    while (most is None or len(rows) < most) and read_scalar(ctx, condition, "the condition"):
        condition, *results = body(np.asarray(len(rows), dtype=np.int64), condition, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state, stack_rows(ctx, rows)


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
    return state, stack_rows(ctx, rows)


def check_single(x: Array, what: str) -> None:
    if prod(x.shape) != 1:
        raise InvalidArgumentError(
            f"{what} must be a single value, but has shape {list(x.shape)}. Reduce it to one."
        )


def read_scalar(ctx: Context, x: Array, what: str) -> int:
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
    stacked = []
    for index, column in enumerate(zip(*rows, strict=True)):
        if any(x.shape != column[0].shape for x in column):
            shapes = dict.fromkeys(str(tuple(x.shape)) for x in column)
            raise InvalidArgumentError(
                f"scan output {index} changes its shape between iterations ({', '.join(shapes)}), "
                "so it cannot be stacked. Collect such values in a sequence."
            )
        arrays = [ctx.to_device(x) for x in column]
        stacked.append(ctx.namespace_of(arrays[0]).stack(arrays))
    return stacked
