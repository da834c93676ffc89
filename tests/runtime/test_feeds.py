"""Feeds in any ordinary form run, and bad ones are refused by cause."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.load.models import W, X, Y, affine
from tests.support import assert_matches

FORMS = {
    "lists": X.tolist(),
    "tuples of integers": ((1, 2), (3, 4)),
    "a list of rows": list(X),
    "read-only": np.frombuffer(X.tobytes(), np.float32).reshape(2, 2),
    "reversed": X[::-1, ::-1].copy()[::-1, ::-1],
    "column-major": np.asfortranarray(X),
    "big-endian": X.astype(">f4"),
    "unaligned": np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(2, 2),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_a_feed_in_another_form_gives_the_same_result(library, form):
    assert_matches(library.session(affine()).run(None, {"x": FORMS[form]}), [Y])


@pytest.mark.parametrize("feed", [X[:0], []])
def test_an_empty_batch(library, feed):
    assert_matches(library.session(affine()).run(None, {"x": feed}), [Y[:0]])


def test_a_weight_that_is_listed_as_an_input_may_be_fed(library):
    session = library.session("g (float[2] w) => (y) <float[2] w = {1, 2}> { y = Add(w, w) }")
    assert_matches(session.run(None, {"w": W}), [2 * W])
    assert_matches(session.run(None, {}), [W / 5])


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({}, 'the input "x" has no feed'),
        ({"x": X, "xx": X}, 'no input "xx"'),
        ({"x": W}, "rank 1, not 2"),
        ({"x": np.zeros((2, 3), np.float32)}, "size 3, not 2, on axis 1"),
        ({"x": X.astype(np.float64)}, r"tensor\(double\).*Convert it to float32"),
        ({"x": X.astype("datetime64[s]")}, "none of the ONNX element types"),
        ({"x": None}, "not optional"),
        ({"x": [[1, 2], [3]]}, "cannot be read as a tensor"),
        ({"x": [["a", "b"]]}, "not of type float"),
        ({"x": [[1j, 2]]}, "not of type float"),
        ({"x": {"a": 1}}, "it is a dict"),
        ([X], "a dict of feeds by name"),
    ],
)
def test_a_bad_feed(library, feeds, cause):
    session = library.session(affine())
    with pytest.raises(aa.InvalidArgumentError, match=cause):
        session.run(None, feeds)
    assert_matches(session.run(None, {"x": X}), [Y])


@pytest.mark.parametrize(
    ("declared", "feed", "cause"),
    [
        ("int64[1]", [1.5], "does not fit"),
        ("uint8[1]", [256], "does not fit"),
        ("string[1]", np.array([b"\xff"]), "not UTF-8"),
        ("seq(float[2])", W, "Give a list of arrays"),
        ("seq(float[2])", [W, None], "list with None"),
        ("seq(float[2])", [W, W.astype(np.int32)], "int32"),
        ("map(int64, float)", {"a": 1.0}, "not of type int64"),
    ],
)
def test_a_feed_that_does_not_fit_its_type(library, declared, feed, cause):
    session = library.session(f"g ({declared} x) => (x) {{}}")
    with pytest.raises(aa.InvalidArgumentError, match=f'feed "x": .*{cause}'):
        session.run(None, {"x": feed})


@pytest.mark.parametrize("shape", [[3], [-1, 3], [-1, -1], [-2, -2], [0, 0, 0]])
def test_an_impossible_reshape(backend, shape):
    model = "g (float[2, 2] x, int64[R] shape) => (y) { [flat] y = Reshape(x, shape) }"
    with pytest.raises(aa.InvalidArgumentError, match=r'Reshape .*node "flat"'):
        backend.run_model(model, {"x": X, "shape": np.array(shape)})


@pytest.mark.parametrize("index", [2, -3])
@pytest.mark.parametrize(
    "node",
    [
        "Gather(x, i)",
        "GatherElements(x, i)",
        "GatherND(x, i)",
        "ScatterElements(x, i, x)",
        "ScatterND(x, i, w)",
    ],
)
def test_an_index_out_of_range(backend, node, index):
    model = f"g (float[2, 2] x, int64[2, 2] i, float[2] w) => (y) {{ y = {node} }}"
    with pytest.raises(aa.InvalidArgumentError, match=f"{index}.* out of range"):
        backend.run_model(model, {"x": X, "i": np.array([[0, 0], [index, 1]]), "w": W})


@pytest.mark.only("jax")
def test_index_checks_can_be_turned_off(library):
    model = "g (float[2, 2] x, int64[2, 2] i) => (y) { y = Gather(x, i) }"
    feeds = {"x": X, "i": np.array([[0, 0], [2, 1]])}
    (y,) = library.run_model(model, feeds, limits=aa.Limits(check_indices=False))
    assert_matches(y[0], X[[0, 0]])
