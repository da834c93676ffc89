"""Inputs for the tests of elementwise operators and reductions."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from onnx_ir import DataType

INF, NAN = np.inf, np.nan
HALVES = [np.float16, ml_dtypes.bfloat16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SOME_INTEGERS = [
    dtype
    if dtype in (np.int8, np.uint32, np.int64)
    else pytest.param(dtype, marks=pytest.mark.full)
    for dtype in INTEGERS
]
"""The narrowest, one that torch widens, and the widest. `--full` adds the others."""

seeds = st.integers(0, 2**16)
shapes = st.sampled_from([(2, 3), (), (0, 3), (2, 1, 3)])
floats = st.sampled_from([np.float32, np.float64])


def f32(values):
    return np.array(values, dtype=np.float32)


def sample(seed, shape, dtype):
    """Values between -6 and 6 in a transposed view; whole numbers for an integer dtype."""
    values = np.random.default_rng(seed).uniform(-6, 6, shape[::-1])
    if np.dtype(dtype).kind in "iu":
        values = values.astype(np.int64)
    return np.asarray(values).astype(dtype).T


def wrapped(numbers, dtype):
    """Python's unbounded integers, modulo the size of a dtype."""
    low_bits = np.array(numbers, dtype=object) % 2**64
    return low_bits.astype(np.uint64).astype(dtype)


def require(runner, dtype):
    if DataType.from_numpy(np.dtype(dtype)) not in runner.backend.storage:
        pytest.skip(f"{runner.name} has no {np.dtype(dtype).name}")


def gradient(runner, op_type, x, *others, weights=1.0, **attributes):
    """The gradient in `x` of the weighted sum of an operator's result, on torch or JAX."""
    if runner.name == "torch":
        from torch.func import grad
    else:
        from jax import grad
    others = [runner.array(other) for other in others]
    weights = runner.array(np.asarray(weights, dtype=x.dtype))

    def total(x):
        return (runner.call(op_type, x, *others, **attributes) * weights).sum()

    return grad(total)(runner.array(x))
