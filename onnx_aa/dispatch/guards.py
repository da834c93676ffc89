"""What definitions leave to the run: when a check reads its values, which numbers a draw gets,
and what a trace needs in place of values.

A node with a `seed` attribute draws by that seed, the number of the run, and how often it has drawn
in this run. No generator is kept, so neither threads nor the order of the nodes can disturb it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError, TracedValueError
from onnx_aa.core.overrides import Function, guard
from onnx_aa.core.run import Bounds, Draws, current_run
from onnx_aa.core.seeds import Numbers
from onnx_aa.core.symbols import (
    as_numbers,
    expect_at_least,
    has_symbols,
    is_at_least,
    is_symbol,
    smaller,
)
from onnx_aa.core.value_types import Array, HostArray, Value
from onnx_aa.kernels._checks import check_shape
from onnx_aa.kernels.tensor.random import dropout
from onnx_aa.kernels.tensor.slicing import Span, strided_slice
from onnx_aa.kernels.vision.detection import suppress
from onnx_aa.primitives.checks import check, check_range
from onnx_aa.primitives.indexing import nonzero
from onnx_aa.primitives.random import draw, generator, sample


@guard(check)
def _check(ctx: Context, run: Function, x: Array, is_valid: Array, problem: str) -> Array:
    if ctx.may_check(is_valid):
        return run(x, is_valid, problem)
    return ctx.unless_faulty(x, lambda: ~is_valid, problem)


@guard(check_range)
def _check_range(
    ctx: Context,
    run: Function,
    x: Array,
    first: int,
    last: int,
    describe: Callable[[int | None], str],
) -> Array:
    if 0 in x.shape:
        return x
    if ctx.may_check(x):
        return run(x, first, last, describe)
    state = current_run()
    waits = state.flags is not None and state.recording is None and not ctx.is_traced(x)
    if waits and ctx.limits.check_indices is not False and -(2**31) <= first <= last < 2**31:
        within = ctx.xp.clip(x, first, last) if x.dtype == ctx.index_dtype else None
        if within is not None and not ctx.is_traced(within):  # JAX traces work on constants too.
            ctx.defer_check(Bounds(within == x))
            return within
    return ctx.unless_faulty(x, lambda: (x < first) | (x > last), describe(None))


class Draw(NamedTuple):
    """A node's draw. No tensor decides it, so it can be made outside a compiled function."""

    numbers: Numbers
    seed: float | None
    node: Hashable

    def sample(self) -> HostArray:
        if self.seed is None and (stream := current_run().stream) is not None:
            return np.asarray(stream.sample(self.numbers))
        position = () if self.seed is None else _advance(self.node)
        return sample(generator(self.seed, position), *self.numbers)


def _advance(node: Hashable) -> tuple[int, int]:
    """The number of this run, and of the node's draws before this one."""
    run = current_run()
    draws = run.draws or Draws()
    # A pure function has a stream, and is the same on every call.
    if draws.run_numbers is not None and run.stream is None:
        draws.run_number, draws.run_numbers = next(draws.run_numbers), None
    count = draws.counts.get(node, 0)
    draws.counts[node] = count + 1
    return draws.run_number, count


@guard(draw)
def _draw(ctx: Context, run: Function, *arguments: Any, seed: float | None) -> Array:
    numbers = Numbers(*arguments)
    dtype = ctx.dtype(numbers.type)
    ctx.reserve(numbers.shape, dtype)
    stream, defer = current_run().stream, current_run().defer_draw
    if defer is None and seed is None and stream is not None and stream.is_traced:
        return stream.sample(numbers)
    shape = as_numbers(numbers.shape, "to draw on the host, as it does without a traced `seed=`")
    request = Draw(numbers._replace(shape=shape), seed, node=ctx)  # No two nodes share a context.
    if defer is not None:
        return defer(request)
    if seed is None and stream is None:
        drawn = run(*request.numbers, seed=None)
    else:
        drawn = ctx.asarray(request.sample(), dtype)
    is_fresh = seed is None and (stream is None or not stream.has_seed)
    if is_fresh and ctx.is_traced(drawn) and _holds_values(ctx):
        raise InvalidArgumentError(
            "it draws random numbers, which this trace would freeze, so that every call got the "
            "same ones. Trace the function from `aa.to_function`, with `seed=` as an argument."
        )
    return drawn


def _holds_values(ctx: Context) -> bool:
    """Whether arrays have values outside a trace, unlike on a device that only follows shapes."""
    return ctx.once("holds values", lambda: not ctx.is_traced(ctx.asarray(0)))


@guard(nonzero, suppress)
def _sized_by_values(ctx: Context, run: Function, *arguments: Any) -> Array:
    try:
        return run(*arguments)
    except TracedValueError as error:
        raise TracedValueError(
            "the size of its result depends on values, and its input has none while tracing. "
            "`torch.export` follows the sizes of NonZero, Compress and NonMaxSuppression. "
            "Elsewhere, choose `outputs=` before this node and run the rest outside the trace, or "
            "use `Session(compile=True)`."
        ) from error


_FAR = 2**31 - 2
"""A bound from here on means "to the end" of a symbolic axis."""


@guard(dropout)
def _dropout(
    ctx: Context,
    run: Function,
    data: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    seed: int | None = None,
) -> Value:
    """A traced mode always trains, with a ratio of 0 where it is off."""
    if training_mode is None or not ctx.is_traced(training_mode):
        return run(data, ratio, training_mode, seed)
    check_shape("training_mode", training_mode, (), (1,))
    ratio = ctx.xp.where(training_mode, ctx.asarray(0.5) if ratio is None else ratio, 0.0)
    return run(data, ratio, np.asarray(True), seed)


@guard(strided_slice)
def _strided_slice(ctx: Context, run: Function, x: Array, spans: Sequence[Span]) -> Array:
    numeric = []
    for span in spans:
        if has_symbols((*span, x.shape[span[0]])):
            x = _symbolic_slice(ctx, x, *span)
        else:
            numeric.append(span)
    return run(x, numeric) if numeric else x


def _symbolic_slice(ctx: Context, x: Array, axis: int, start: int, end: int, step: int) -> Array:
    """The library clamps the bounds, by Python's rules."""
    (step,), size = as_numbers([step], "for a step"), x.shape[axis]
    is_of_table = step == 1 and is_symbol(end) and not is_symbol(size)
    if (
        current_run().assumes_fit
        and is_of_table
        and is_at_least(start, 0)
        and is_at_least(end, start)
    ):
        expect_at_least(size, end, f"a Slice goes past the end of an axis of size {size}.")
        positions = ctx.xp.arange(end - start, dtype=ctx.index_dtype, device=ctx.device)
        return ctx.primitives.take(x, positions + start, axis=axis)
    if step < 0:
        x, start, end, step = ctx.xp.flip(x, axis=axis), -start - 1, -end - 1, -step
        start = start if is_at_least(-1, start) else smaller(start, size - 1)
    if is_at_least(start, _FAR) or is_at_least(-_FAR, end):
        start = end = 0
    first = None if is_at_least(-_FAR, start) else start
    stop = None if is_at_least(end, _FAR) else end
    return x[(*(slice(None),) * axis, slice(first, stop, min(step, _FAR)), ...)]
