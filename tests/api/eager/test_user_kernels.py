"""Users' own kernels, operators and draft schemas."""

from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from onnx.defs import OpSchema

import onnx_aa as aa
from onnx_aa import ops
from tests.support import assert_matches, parse

X = np.float32([-1, 2])
RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"
CUSTOM = """
<ir_version: 10, opset_import: ["" : 21, "my" : 1]>
g (float[2] x) => (float[2] y) {
    t = my.Times<factor = 3.0>(x)
    y = Add(t, x)
}
"""


def negate(ctx, x):
    return -x


def times(ctx, x, factor: float = 1.0):
    return x * factor


@contextmanager
def schema(op_type, domain, since, function=None):
    formal = OpSchema.FormalParameter
    draft = OpSchema(
        op_type,
        domain,
        since,
        inputs=[formal("X", "T")],
        outputs=[formal("Y", "T")],
        type_constraints=[("T", ["tensor(float)"], "")],
        attributes=[OpSchema.Attribute("factor", onnx.helper.make_attribute("factor", 2.0))],
    )
    onnx.defs.register_schema(draft)
    try:
        yield
    finally:
        onnx.defs.deregister_schema(op_type, since, domain)


def test_registered_kernel_replaces_cached_ones_until_it_is_undone(library):
    x, session = library.array(X), library.session(RELU)

    def results():
        return [ops.Relu(x), session({"x": x})["y"]]

    assert_matches(results(), [np.maximum(X, 0)] * 2)
    registration = aa.register_kernel("Relu", negate)
    try:
        assert_matches(results(), [-X] * 2)
    finally:
        registration.undo()
    assert_matches(results(), [np.maximum(X, 0)] * 2)


def test_operator_of_a_users_domain(library):
    with aa.register_kernel("Times", times, domain="my"):
        assert_matches(library.run("Times", X, factor=2, domain="my"), X * 2)
        assert_matches(library.run_model(CUSTOM, {"x": X}), [X * 4])
    with pytest.raises(aa.NoKernelError, match=r"my\.Times"):
        library.run("Times", X, domain="my")


@pytest.mark.parametrize("key", ["Times", "my.Times"])
def test_session_kernels_serve_that_session_alone(library, key):
    assert_matches(library.run_model(CUSTOM, {"x": X}, kernels={key: times}), [X * 4])
    with pytest.raises(aa.NoKernelError, match='node "t"'):
        library.session(CUSTOM)


def test_session_kernel_replaces_a_built_in_one(library):
    assert_matches(library.run_model(RELU, {"x": X}, kernels={"Relu": negate}), [-X])
    assert_matches(library.run_model(RELU, {"x": X}), [np.maximum(X, 0)])


def test_draft_operator_runs_with_its_schemas_defaults_and_types(library):
    with schema("Draft", "", 29), aa.register_kernel("Draft", times, since=29):
        assert_matches(library.run("Draft", X), X * 2)
        with pytest.raises(aa.InvalidArgumentError, match=r"tensor\(int32\)"):
            library.run("Draft", X.astype(np.int32))


def test_changed_schema_does_not_inherit_the_old_kernel(library):
    model = parse("g (float[2] x) => (float[2] y) { y = Softsign(x) }", opset=28)
    with schema("Softsign", "", 28), aa.register_kernel("Other", negate):
        with pytest.raises(aa.NoKernelError, match="as its schema stands at opset 28"):
            library.session(model)
        assert_matches(library.run("Softsign", X, opset=27), X / (1 + abs(X)))
        with aa.register_kernel("Softsign", times, since=28):
            assert_matches(library.run_model(model, {"x": X}), [X * 2])


def test_newer_opset_runs_once_its_schema_and_kernel_are_registered(library):
    model = parse("g (float[2] x) => (float[2] y) { t = Draft(x)\n y = Neg(t) }", opset=30)
    with pytest.raises(aa.NoKernelError, match="opset 30"):
        library.session(model)
    with schema("Draft", "", 30), aa.register_kernel("Draft", times, since=30):
        assert_matches(library.run_model(model, {"x": X}), [X * -2])


@pytest.mark.parametrize(
    ("op_type", "attributes", "expected"),
    [
        ("Softsign", {}, X / (1 + abs(X))),  # Its schema has a fixed body.
        ("Celu", {"alpha": 2.0}, np.where(X > 0, X, 2 * np.expm1(X / 2))),
        ("LogSoftmax", {}, X - np.log(np.exp(X).sum())),  # Its body depends on the call.
    ],
)
def test_operator_without_a_kernel_runs_its_function_body(
    library, monkeypatch, op_type, attributes, expected
):
    from onnx_aa.kernels._kernel import KERNELS
    from tests.oracles import one_node_model

    # Registering and undoing clears what was resolved before and meanwhile.
    with aa.register_kernel("Other", negate), monkeypatch.context() as patch:
        patch.delitem(KERNELS, ("", op_type))
        assert_matches(library.run(op_type, X, opset=22, **attributes), expected)
        model, feeds = one_node_model(op_type, X, opset=22, **attributes)
        assert_matches(library.run_model(model, feeds), [expected])


def test_kernel_may_name_dtypes_as_its_namespace_does(library):
    def ones(ctx, x):
        return ctx.asarray([1, 1], ctx.xp.int32)

    with aa.register_kernel("Ones", ones, domain="my"):
        assert_matches(library.run("Ones", X, domain="my"), np.int32([1, 1]))
