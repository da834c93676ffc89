"""How an eager call finds its opset, library and kernel, and what it refuses."""

import inspect
import math
import pydoc

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa import ops
from tests.support import assert_matches

X = np.array([[-1.5, 0.0, 2.0], [3.0, -4.0, 0.5]], dtype=np.float32)


def test_results_are_arrays_of_the_arguments_library_and_device(library):
    x = library.array(X)
    y = ops.Relu(ops.MatMul(ops.Add(x, x), library.array(X.T.copy())))
    assert type(y) is type(x)
    assert y.device == x.device
    assert_matches(y, np.maximum((X + X) @ X.T, 0))


def test_microsoft_gelu_uses_the_exact_erf(backend):
    expected = np.float32([[x / 2 * (1 + math.erf(x / math.sqrt(2))) for x in row] for row in X])
    assert_matches(backend.run("Gelu", X, domain="com.microsoft"), expected)
    assert_matches(ops.microsoft.Gelu(backend.array(X)), expected)


def test_unknown_operator_suggests_a_near_name(library):
    with pytest.raises(aa.NoKernelError, match='Did you mean "MatMul"') as caught:
        ops.Matmull(library.array(X), library.array(X))
    assert (caught.value.op_type, caught.value.domain) == ("Matmull", "")
    with pytest.raises(aa.NoKernelError, match='Did you mean "FastGelu"') as caught:
        ops.microsoft.FastGleu(library.array(X))
    assert (caught.value.op_type, caught.value.domain) == ("FastGleu", "com.microsoft")


def test_operator_of_another_domain_is_pointed_to():
    with pytest.raises(aa.NoKernelError, match=r'Did you mean "ai\.onnx\.ml\.Scaler"'):
        ops.Scaler(X)


def test_opset_is_the_calls_then_the_scopes_then_the_newest(library):
    x = library.array(np.zeros((2, 3, 4), dtype=np.float32))

    def share(**keywords):
        return round(1 / aa.to_numpy(ops.Softmax(x, axis=1, **keywords))[0, 0, 0])

    assert share() == 3
    with aa.opset(11):
        assert share() == 12
        assert share(opset=13) == 3
        with aa.opset(13):
            assert share() == 3
        with aa.opset(1, domain="ai.onnx.ml"):
            assert share() == 12
    with aa.opset(1, domain="com.microsoft"):
        assert share() == 3
    assert share() == 3


def test_opset_from_the_future_is_refused_by_name():
    with pytest.raises(aa.NoKernelError, match=r"opset 99.*newest known opset.* is 29"):
        ops.Relu(X, opset=99)


def test_operator_is_refused_before_its_first_opset():
    with pytest.raises(aa.NoKernelError, match="begins at opset 9"):
        ops.Erf(X, opset=8)


def test_use_chooses_the_library_only_where_no_array_does(library):
    assert type(ops.ConstantOfShape([2])) is np.ndarray
    with aa.use(library.name, device=library.device):
        assert type(ops.ConstantOfShape([2])) is type(library.array(X))
        assert type(ops.Relu(X)) is np.ndarray


@pytest.mark.only("torch", "jax", "strict")
def test_arrays_of_two_libraries_are_refused(library):
    with pytest.raises(aa.InvalidArgumentError, match=f"both {library.name}.* and numpy"):
        ops.Add(library.array(X), X)


def test_inputs_go_by_position_or_name_and_may_be_python_values(library):
    x = library.array(X)
    assert_matches(ops.Sub(B=x, A=1), 1 - X)
    assert_matches(ops.Clip(x, max=1), np.minimum(X, 1))
    assert_matches(ops.Reshape(x, shape=[-1]), X.ravel())
    with pytest.raises(aa.InvalidArgumentError, match="both by position and by name"):
        ops.Sub(x, x, A=x)


@pytest.mark.parametrize("opset", [1, 2, 11, 13, 18, None])
def test_split_takes_split_at_any_opset(library, opset):
    parts = library.run("Split", X, split=[1, 2], axis=1, opset=opset)
    assert_matches(parts, (X[:, :1], X[:, 1:]))


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize(("largest", "indices"), [(1, [1, 3, 4]), (0, [0, 2, 1])])
def test_topk_takes_a_scalar_k_and_lists_ties_by_index(backend, largest, ordered, indices):
    x = np.float32([1, 5, 1, 5, 5])
    for k in (3, np.array(3)):
        results = backend.run("TopK", x, k, largest=largest, sorted=ordered)
        assert_matches(results, (x[indices], np.int64(indices)))


def test_dropout_gives_one_output_by_default(library):
    assert_matches(library.run("Dropout", X), X)
    assert_matches(library.run("Dropout", X, outputs=2), (X, np.ones(X.shape, dtype=bool)))


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs"), [("Relu", [X], 0), ("Relu", [X], 2), ("TopK", [X, 1], 1)]
)
def test_wrong_number_of_outputs_is_refused(library, op_type, inputs, outputs):
    with pytest.raises(aa.InvalidOutputCountError, match=f"{op_type}.* asked for is {outputs}"):
        library.run(op_type, *inputs, outputs=outputs)


def test_constant_of_shape(library):
    def fill(shape, **keywords):
        return library.run("ConstantOfShape", np.array(shape, dtype=np.int64), **keywords)

    assert_matches(fill([2, 3]), np.zeros((2, 3), dtype=np.float32))
    assert_matches(fill([2], value=np.int32([7])), np.int32([7, 7]))
    assert_matches(fill([]), np.float32(0))
    assert_matches(fill([2, 0]), np.zeros((2, 0), dtype=np.float32))
    with pytest.raises(aa.InvalidArgumentError, match=r"\[2, -1\]"):
        fill([2, -1])
    with pytest.raises(aa.InvalidArgumentError, match=r"rank 1.*\[1, 2\]"):
        fill([[2, 3]])


def test_unsqueeze_takes_axes_as_attribute_or_input(library):
    expected = X.reshape(1, 2, 3, 1)
    assert_matches(library.run("Unsqueeze", X, axes=[-1, 0], opset=12), expected)
    assert_matches(library.run("Unsqueeze", X, np.int64([-1, 0]), opset=13), expected)


@pytest.mark.parametrize("opset", [12, 13])
@pytest.mark.parametrize(
    ("axes", "message"), [(None, '"axes" is missing'), ([0, -4], "twice"), ([3], "out of range")]
)
def test_unsqueeze_refuses_bad_axes(library, opset, axes, message):
    with pytest.raises(aa.InvalidArgumentError, match=rf"Unsqueeze \(opset {opset}\).*{message}"):
        library.run("Unsqueeze", X, axes=axes, opset=opset)


def test_not_takes_only_bool(library):
    assert_matches(library.run("Not", X > 0), X <= 0)
    with pytest.raises(aa.InvalidArgumentError, match=r"tensor\(float\).*Cast.*tensor\(bool\)"):
        library.run("Not", X)


def test_equal_broadcasts_and_compares_as_ieee(library):
    a, b = np.float32([[0.0], [np.nan]]), np.float32([-0.0, np.nan])
    assert_matches(library.run("Equal", a, b), np.array([[True, False], [False, False]]))
    with pytest.raises(aa.InvalidArgumentError, match=r"same type.*float.*int32"):
        library.run("Equal", a, np.int32([0]))


def test_transposed_and_strided_views(library):
    whole = np.arange(24, dtype=np.float32).reshape(4, 6) % 3
    for view in (lambda x: x.T, lambda x: x[::2, 1::2]):
        x, flags = view(library.array(whole)), view(library.array(whole > 0))
        assert_matches(ops.Unsqueeze(x, [1]), view(whole)[:, None])
        assert_matches(ops.Not(flags), view(whole) == 0)
        assert_matches(ops.Equal(x, 1), view(whole) == 1)


def test_library_error_names_the_operator_and_the_shapes(library):
    message = r"Add \(opset \d+\).*\[2, 3\].*\[3, 2\]"
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run("Add", X, X.T)


def test_unknown_attribute_suggests_a_near_name():
    with pytest.raises(aa.InvalidArgumentError, match=r'no attribute "axes".*Did you mean "axis"'):
        ops.Softmax(X, axes=0)


@pytest.mark.x32
@pytest.mark.only("jax")
def test_int32_stands_for_int64_with_x64_off(library):
    import jax.numpy as jnp

    x = library.array(X)
    assert_matches(ops.Reshape(x, jnp.array([3, 2])), X.reshape(3, 2))
    assert_matches(ops.Slice(x, [1], [2**63 - 1], [1]), X[:, 1:])
    assert_matches(ops.ArgMax(x, axis=1, keepdims=0), np.int32([2, 0]))


def test_an_operator_has_help_and_a_signature():
    text = pydoc.render_doc(ops.Softmax, renderer=pydoc.plaintext)
    assert "Softmax(input, *, axis=-1, opset=None, outputs=None, **others)" in text
    assert "exp(x) / sum(exp(x))" in text
    assert inspect.signature(ops.Conv).parameters["B"].default is None
    assert inspect.signature(ops.microsoft.QuickGelu).parameters["alpha"].default == 1.702
    for space in (ops, ops.ml, ops.microsoft, ops.preview, ops.training):
        for name in filter(lambda name: name[0].isupper(), dir(space)):
            assert "outputs" in inspect.signature(getattr(space, name)).parameters, name
