"""Gives each draw of a run its own numbers, and keeps a trace from freezing them.

A node with a `seed` attribute draws by that seed, the number of the run, and how often it has drawn
in this run. No generator is kept, so neither threads nor the order of the nodes can disturb it.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.overrides import Function, guard
from onnx_aa.core.run import Draws, current_run
from onnx_aa.core.seeds import Numbers
from onnx_aa.core.symbols import as_numbers
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.primitives.random import draw, generator, sample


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
