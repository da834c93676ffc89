"""Random numbers. NumPy draws them, so that a seed gives the same ones on every backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.value_types import NUMPY_DTYPES, Array, HostArray

Distribution: TypeAlias = Literal["uniform", "normal"]
Generator: TypeAlias = np.random.Generator | np.random.RandomState


@primitive
def draw(
    ctx: Context,
    distribution: Distribution,
    parameters: tuple[float, float],
    shape: Sequence[int],
    type_: DataType,
    *,
    seed: float | None,
) -> Array:
    """Independent numbers: uniform in [low, high), or normal by (mean, standard deviation)."""
    numbers = sample(generator(seed), distribution, parameters, shape, type_)
    return ctx.asarray(numbers, ctx.dtype(type_))


def generator(seed: float | None, position: Sequence[int] = ()) -> Generator:
    """A generator for a seed, or of fresh entropy. Each `position` has numbers of its own."""
    if seed is None:
        return np.random.default_rng()
    # RandomState's stream never changes, and ONNX's Dropout cases were made with it.
    if isinstance(seed, float):
        seed = float(np.float32(seed))  # As a model stores it.
    is_word = 0 <= seed < 2**32 and seed == int(seed)
    key = [int(seed)] if is_word else list(repr(seed).encode())
    if any(position):
        return np.random.RandomState([*key, *position])
    return np.random.RandomState(key[0] if is_word else key)


def sample(
    source: Generator,
    distribution: Distribution,
    parameters: tuple[float, float],
    shape: Sequence[int],
    type_: DataType,
) -> HostArray:
    """Numbers from a generator, on the host."""
    (first, second), dtype = parameters, NUMPY_DTYPES[type_]
    if distribution == "normal":
        return np.asarray(first + second * source.standard_normal(tuple(shape))).astype(dtype)
    exact = np.asarray(first + (second - first) * source.random(tuple(shape)))
    # Rounding toward the lower bound never reaches the upper one, which is excluded.
    rounded = exact.astype(dtype)
    is_past = rounded > exact if second >= first else rounded < exact
    return np.where(is_past, np.nextafter(rounded, np.asarray(first, dtype)), rounded)
