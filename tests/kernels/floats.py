"""Seeded inputs, and a comparison with onnxruntime, for operators that sum floats."""

import numpy as np

from tests.oracles import runtime
from tests.support import assert_matches


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape)).astype(dtype)


def int32(*values):
    return np.array(values, dtype=np.int32)


def assert_agrees(backend, op_type, *inputs, opset, **keywords):
    expected = runtime(op_type, *inputs, opset=opset, **keywords)
    assert_matches(backend.run(op_type, *inputs, opset=opset, **keywords), expected, atol=1e-5)


def assert_microsoft_agrees(backend, op_type, *inputs, **keywords):
    assert_agrees(backend, op_type, *inputs, opset=1, domain="com.microsoft", **keywords)
