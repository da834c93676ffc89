"""Branches and loops in lax. They run in Python wherever that knows more, or is quicker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx_aa.core.context import Context
from onnx_aa.core.errors import Error
from onnx_aa.core.symbols import is_at_least
from onnx_aa.core.value_types import Array, Symbolic
from onnx_aa.primitives.control_flow import Values, check_single, cond, loop, scan, stack_rows
from onnx_aa.tuned.control_flow import (
    LoopRun,
    repeatable,
    rows_of_unknown_length,
    too_many_trips,
    unequal_branches,
    unsteady_state,
)
from onnx_aa_backends._overrides import override
from onnx_aa_backends.jax.tracing import (
    StaticValue,
    describe,
    has_host_part,
    is_exported,
    is_staging,
    is_tracer,
    layout,
    only_if,
    refuse_later,
    trace_cached,
    unwrap_static,
    upload,
    wrap_static,
)

Results = tuple[Values, Sequence[Array] | None]

_abstract: Any = jax.ShapeDtypeStruct
_LONG = 100
"""Under `grad` or `vmap` alone, lax compiles on every call. That pays from this many steps on."""
_NEEDS_VALUES = (Error, TypeError)
"""What a body raises, itself or through JAX, when it needs values that only unrolling gives."""


@override(cond)
def jax_cond(
    ctx: Context, condition: Array, if_true: Callable[[], Values], if_false: Callable[[], Values]
) -> Any:
    if not ctx.is_traced(condition):
        return NotImplemented
    check_single(condition, "the condition")
    condition = jnp.reshape(ctx.to_device(condition), ())

    def take(run: Callable[[], Values], is_taken: Array) -> Any:
        with only_if(is_taken):
            return wrap_static(list(run()))

    pairs = ((if_true, condition), (if_false, ~condition))
    branches = [trace_cached(partial(take, *pair)) for pair in pairs]
    first, second = (branch.eval_shape() for branch in branches)
    # A host value that both branches give stays on the host.
    differs = [layout(a) != layout(b) for a, b in zip(first, second, strict=True)]

    def placed(branch: Callable[[], Values]) -> Callable[[], Values]:
        return lambda: [upload(ctx, y) if differs[i] else y for i, y in enumerate(branch())]

    branches = [trace_cached(placed(branch)) for branch in branches]
    for index, (a, b) in enumerate(zip(*(branch.eval_shape() for branch in branches), strict=True)):
        if layout(a) != layout(b):
            raise unequal_branches(index, describe(a), describe(b))
    return unwrap_static(lax.cond(condition, *branches))


@override(scan)
def jax_scan(
    ctx: Context, body: Callable[..., Values], state: Values, inputs: Sequence[Array]
) -> Any:
    length = inputs[0].shape[0]
    if (
        not length
        or not _is_worth_staging(length, [state, inputs])
        or has_host_part(wrap_static(list(inputs)))
    ):
        return NotImplemented
    body, first = repeatable(body), wrap_static(list(state))

    @trace_cached
    def step(old: Values, slices: Values) -> tuple[Values, Values]:
        return _split(ctx, wrap_static(list(body(*unwrap_static(old), *slices))), old)

    slices = [_abstract(x.shape[1:], x.dtype) for x in inputs]
    try:
        new, outputs = step.eval_shape(first, slices)
    except _NEEDS_VALUES:
        return NotImplemented
    if layout(new) != layout(first) or not _are_arrays(outputs):
        return NotImplemented
    _reserve(ctx, length, outputs)
    last, stacked = lax.scan(step, first, list(inputs))
    return unwrap_static(last), stacked


@override(loop)
def jax_loop(
    ctx: Context, body: Callable[..., Values], trips: Array | None, condition: Array, state: Values
) -> Results:
    run = LoopRun.of(ctx, body, trips, condition, state)
    trips = run.traced_trips
    while run.has_trips_left():
        if ctx.is_traced(run.condition):
            return _until_traced_end(run, trips), None
        if not run.goes_on():
            break
        if trips is not None:
            return _until_traced_end(run, trips), None
        # A first trip often settles the state: it broadcasts it, or moves it to the device.
        if len(run.rows) < 2 and (results := _roll(run)) is not None:
            return results
        run.take_trip()
    return run.state, stack_rows(ctx, run.rows)


class _Trip:
    """One trace of a loop's body, which stands for every trip that starts from such a state."""

    def __init__(self, run: LoopRun, state: Values) -> None:
        ctx, body = run.ctx, repeatable(run.body)
        is_true = np.ones(run.condition.shape, dtype=bool)  # Or the body would not run.

        @trace_cached
        def step(trip: Array, is_taken: Array, old: Values) -> tuple[Array, Values, Values]:
            with only_if(is_taken):
                going, *results = wrap_static(list(body(trip, is_true, *unwrap_static(old))))
            check_single(unwrap_static(going), "the condition")
            going = upload(ctx, going) if isinstance(unwrap_static(going), Symbolic) else going
            return going, *_split(ctx, results, old)

        self.step, self.state = step, state
        trip = _abstract((), ctx.index_dtype)
        going, self.new_state, self.outputs = step.eval_shape(trip, _abstract((), bool), state)
        self.always_goes_on = isinstance(going, StaticValue) and bool(going.value.item())
        self.changes = [layout(a) != layout(b) for a, b in zip(state, self.new_state, strict=True)]

    def advance(self, trip: Array, is_taken: Array, state: Values) -> tuple[Array, Values]:
        going, state, _ = self.step(trip, is_taken, state)
        return jnp.reshape(unwrap_static(going), ()), state


def _roll(run: LoopRun) -> Results | None:
    """The remaining trips as one `lax.scan`, or None if the next one must run in Python."""
    ctx, left = run.ctx, _trips_left(run)
    if not _is_worth_staging(left or 0, run.state):
        return None
    try:
        trip = _Trip(run, wrap_static(list(run.state)))
    except _NEEDS_VALUES:
        return None
    if any(trip.changes) or not _are_arrays(trip.outputs):
        return None
    if left is None:
        if trip.always_goes_on:
            raise too_many_trips(ctx.limits.max_loop_trips)
        return None
    if not trip.always_goes_on:
        # Python may yet know the condition, and with it the length of the scan outputs.
        may_mask = is_staging() and not trip.outputs
        return (_masked_scan(run, trip), None) if may_mask else None
    _reserve(ctx, len(run.rows) + left, trip.outputs)
    last, stacked = lax.scan(
        lambda old, i: trip.step(i, np.True_, old)[1:], trip.state, _numbers(run)
    )
    if run.rows:
        if layout(wrap_static(list(map(ctx.to_device, run.rows[0])))) != layout(trip.outputs):
            return None  # Stacking them in Python says what is wrong.
        stacked = [jnp.insert(y, 0, row, 0) for y, row in zip(stacked, run.rows[0], strict=True)]
    return unwrap_static(last), stacked


def _until_traced_end(run: LoopRun, traced_trips: Array | None) -> Values:
    """The last state of a loop whose condition or trip count is traced."""
    ctx = run.ctx
    check_single(run.condition, "the condition")
    run.condition = ctx.to_device(run.condition)
    trip = _Trip(run, wrap_static(list(run.state)))
    if trip.outputs:
        raise rows_of_unknown_length()
    while any(trip.changes):
        state = [upload(ctx, x) if trip.changes[i] else x for i, x in enumerate(trip.state)]
        if layout(state) == layout(trip.state):
            index = trip.changes.index(True)
            raise unsteady_state(index, describe(state[index]), describe(trip.new_state[index]))
        trip = _Trip(run, state)
    is_bounded = _trips_left(run) is not None
    return _masked_scan(run, trip) if is_bounded else _while_loop(run, trip, traced_trips)


def _masked_scan(run: LoopRun, trip: _Trip) -> Values:
    """Idle from the end to the trip count: unlike `lax.while_loop`, that has a gradient."""

    def step(carry: tuple[Array, Values], number: Array) -> tuple[Any, None]:
        going, state = carry
        return lax.cond(going, lambda: trip.advance(number, going, state), lambda: carry), None

    (_, last), _ = lax.scan(step, (jnp.reshape(run.condition, ()), trip.state), _numbers(run))
    return list(unwrap_static(last))


def _while_loop(run: LoopRun, trip: _Trip, traced_trips: Array | None) -> Values:
    ctx = run.ctx
    limit = int(min(ctx.limits.max_loop_trips, np.iinfo(ctx.index_dtype).max))

    def wants_more(number: Array, going: Array) -> Array:
        return going if traced_trips is None else going & (number < jnp.reshape(traced_trips, ()))

    number, going, last = lax.while_loop(
        # Exported code could not report that it was stopped, so it runs to its end.
        lambda carry: wants_more(*carry[:2]) & ((carry[0] < limit) | is_exported()),
        lambda carry: (carry[0] + 1, *trip.advance(carry[0], wants_more(*carry[:2]), carry[2])),
        (ctx.asarray(len(run.rows)), jnp.reshape(run.condition, ()), trip.state),
    )
    return list(unwrap_static(refuse_later(last, wants_more(number, going), too_many_trips(limit))))


def _trips_left(run: LoopRun) -> int | None:
    """None without a trip count, or with one so high that it only means "until the condition"."""
    limit = min(run.ctx.limits.max_loop_trips, np.iinfo(np.int32).max)
    return None if run.most is None or run.most > limit else run.most - len(run.rows)


def _numbers(run: LoopRun) -> Array:
    return jnp.arange(len(run.rows), run.most, dtype=run.ctx.index_dtype)


def _is_worth_staging(steps: int, values: Any) -> bool:
    is_transformed = any(map(is_tracer, jax.tree.leaves(values)))
    return (is_transformed and is_at_least(steps, _LONG)) or is_staging()


def _split(ctx: Context, results: Values, old: Values) -> tuple[Values, Values]:
    """A body's new state, on the device where the old one is, and its scan outputs."""
    pairs = zip(old, results, strict=False)
    state = [new if has_host_part(before) else upload(ctx, new) for before, new in pairs]
    return state, [upload(ctx, y) for y in results[len(old) :]]


def _reserve(ctx: Context, count: int, outputs: Values) -> None:
    for y in outputs:
        ctx.reserve((count, *y.shape), y.dtype)


def _are_arrays(outputs: Values) -> bool:
    return all(isinstance(y, jax.ShapeDtypeStruct) for y in outputs)
