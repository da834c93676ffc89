"""What the tests of the operators that move data share."""

import numpy as np
import pytest
from hypothesis import strategies as st

import onnx_aa as aa

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def ints(*values):
    return np.array(values, dtype=np.int64)


def floats(*values):
    return np.array(values, dtype=np.float32)


def counting(*shape, dtype=np.float32):
    """1, 2, 3, ... so that every misplaced element shows."""
    numbers = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    return numbers.astype(str).astype(object) if dtype is object else numbers.astype(dtype)


def shapes(min_rank=0, max_rank=3, min_size=0):
    sizes = st.sampled_from([size for size in (3, 2, 1, 0) if size >= min_size])
    return st.lists(sizes, min_size=min_rank, max_size=max_rank).map(tuple)


def tensors(**bounds):
    dtypes = st.sampled_from([np.float32, np.int64, np.uint8, np.float64])
    return st.builds(lambda shape, dtype: counting(*shape, dtype=dtype), shapes(**bounds), dtypes)


def axes_of(x):
    return st.integers(-x.ndim, x.ndim - 1)


def refused(message):
    return pytest.raises(aa.InvalidArgumentError, match=message)
