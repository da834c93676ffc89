"""Builds small graphs from ONNX text, and compares their rewritten and plain runs."""

import numpy as np
import onnx
import onnx.numpy_helper

import onnx_aa as aa
from onnx_aa.core import transfer
from tests.support import assert_matches, parse

TOLERANCES = {"float16": 3e-2, "float32": 2e-5, "float64": 1e-11}


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def build(nodes, feeds, weights=None, outputs=("y",), opset=21):
    """A model that declares no shape, nor any type but its inputs'."""
    model = parse(f"graph () => () {{ {nodes} }}", opset)
    for name, feed in feeds.items():
        type_ = onnx.helper.np_dtype_to_tensor_dtype(feed.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, type_, None))
    for name, weight in (weights or {}).items():
        weight = np.float32(weight) if isinstance(weight, float) else weight
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weight), name))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return model


def plan_of(session, feeds, outputs=("y",)):
    types = {name: transfer.type_of(feed) for name, feed in feeds.items()}
    return session._program.plan(session.backend, types, outputs)


def names_of(nodes):
    """Operators by name, with a star before each fused one."""
    return [("*" if node.domain == "onnx_aa" else "") + node.op_type for node in nodes]


def operators(session, feeds, outputs=("y",)):
    return names_of(step.node for step in plan_of(session, feeds, outputs).steps if step.bound)


def check(runner, nodes, feeds, weights=None, outputs=("y",), opset=21, **options):
    """Assert that rewriting changes no result and no refusal. Returns the operators that run."""
    model = build(nodes, feeds, weights, outputs, opset)
    session = runner.session(model, **options)
    arrays = {name: runner.array(feed) for name, feed in feeds.items()}
    try:
        expected = runner.run_model(model, feeds, optimize=False, **options)
    except aa.InvalidArgumentError as refusal:
        expected = str(refusal)
    try:
        actual = session.run(None, arrays)
    except aa.InvalidArgumentError as refusal:
        assert str(refusal) == expected
    else:
        assert not isinstance(expected, str), expected
        tolerance = TOLERANCES.get(expected[0].dtype.name, 0)
        assert_matches(actual, expected, rtol=tolerance, atol=tolerance)
    return operators(session, feeds, outputs)
