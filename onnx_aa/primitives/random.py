"""Random numbers. NumPy draws them, so that a seed gives the same ones on every backend."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from onnx_ir import DataType

from onnx_aa.context import Context, primitive
from onnx_aa.value_types import NUMPY_DTYPES, Array, HostArray

if TYPE_CHECKING:
    from onnx_aa.primitives.seeds import Stream

current_stream: ContextVar[Stream | None] = ContextVar("stream", default=None)
"""Where draws without a seed of their own come from. None stands for fresh entropy."""


class Draw(NamedTuple):
    """All that decides a draw. No tensor does, so it can be made outside a compiled function."""

    distribution: Literal["uniform", "normal"]
    parameters: tuple[float, float]
    """The lower and upper bound, or the mean and standard deviation."""
    shape: tuple[int, ...]
    type: DataType
    seed: float | None

    def sample(self) -> HostArray:
        if self.seed is None and (stream := current_stream.get()) is not None:
            return np.asarray(stream.sample(self))
        source, dtype = _source(self.seed), NUMPY_DTYPES[self.type]
        first, second = self.parameters
        if self.distribution == "normal":
            return np.asarray(first + second * source.standard_normal(self.shape)).astype(dtype)
        exact = np.asarray(first + (second - first) * source.random(self.shape))
        # Rounding toward the lower bound never reaches the upper one, which is excluded.
        rounded = exact.astype(dtype)
        is_past = rounded > exact if second >= first else rounded < exact
        return np.where(is_past, np.nextafter(rounded, np.asarray(first, dtype)), rounded)


deferred_draws: ContextVar[Callable[[Draw], Array] | None] = ContextVar("deferred", default=None)
"""While a session compiles: turns a draw into an argument of the compiled function."""


@primitive
def draw(ctx: Context, request: Draw) -> Array:
    """The one source of randomness for all kernels."""
    dtype = ctx.dtype(request.type)
    ctx.reserve(request.shape, dtype)
    if (defer := deferred_draws.get()) is not None:
        return defer(request)
    if request.seed is not None or (stream := current_stream.get()) is None:
        return ctx.asarray(request.sample(), dtype)
    numbers = stream.sample(request)
    if not stream.is_traced:
        numbers = ctx.asarray(numbers, dtype)
    if ctx.is_traced(numbers):
        stream.refuse_freezing()
    return numbers


def _source(seed: float | None) -> np.random.Generator | np.random.RandomState:
    if seed is None:
        return np.random.default_rng()
    # RandomState's stream never changes, and ONNX's Dropout cases were made with it.
    if isinstance(seed, float):
        seed = float(np.float32(seed))  # As a model stores it.
    if 0 <= seed < 2**32 and seed == int(seed):
        return np.random.RandomState(int(seed))
    return np.random.RandomState(list(repr(seed).encode()))
