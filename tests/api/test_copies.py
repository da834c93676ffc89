"""Sessions and functions as Python objects: printed, called with keywords, copied and pickled."""

import copy
import pickle

import numpy as np
import pytest
from onnx import numpy_helper

import onnx_aa as aa
from tests.api.training.models import LINEAR, SCATTERED, B, W, X
from tests.support import assert_matches, parse

DUPLICATES = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
ON_NAMED_DEVICES = pytest.mark.only("numpy", "torch", "jax")


def test_reprs_show_what_goes_in_and_comes_out():
    signature = "(x: float[N, 2]) -> (y: float[N, 2])"
    assert repr(aa.Session(LINEAR)) == f"<Session {signature} on any backend>"
    assert repr(aa.Session(LINEAR, "numpy")).startswith(f"<Session {signature} on numpy")
    assert repr(aa.to_function(LINEAR)[0]) == f"<function of 2 parameters and {signature}>"


def test_feeds_may_be_keywords():
    session = aa.Session(parse("g (float a, float b) => (y) { y = Sub(a, b) }"))
    assert session(a=3.0, b=1.0) == session({"a": 3.0}, b=1.0) == {"y": 2}
    with pytest.raises(aa.InvalidArgumentError, match='"a" is given both'):
        session({"a": 3.0}, a=3.0, b=1.0)
    with pytest.raises(aa.InvalidArgumentError, match='no input "c"'):
        session(a=3.0, c=1.0)


@ON_NAMED_DEVICES
@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_a_sessions_copy_keeps_its_backend_weights_and_options(library, duplicate):
    twin = duplicate(library.session(LINEAR, weights={"w": 2 * W}, float_dtype="float16"))
    assert twin.backend is library.backend
    assert_matches(twin(x=X)["y"], np.float16(X @ (2 * W) + B))


@ON_NAMED_DEVICES
@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_a_functions_copy_gives_the_same_results(library, duplicate):
    fn, params = aa.to_function(SCATTERED, library.backend)
    assert_matches(duplicate(fn)(params, B, True), aa.to_numpy(fn(params, B, True)))


@pytest.mark.parametrize("duplicate", DUPLICATES)
def test_a_copy_starts_a_seeded_series_again(duplicate):
    session = aa.Session(parse("g () => (y) { y = RandomNormal<shape = [3], seed = 1.0>() }"))
    first = session()["y"]
    assert_matches(duplicate(session)()["y"], first)


def test_a_backend_that_no_name_finds_is_not_pickled():
    with pytest.raises(aa.InvalidArgumentError, match="cannot be pickled"):
        pickle.dumps(aa.Session(LINEAR, aa.get_backend("numpy").portable))


def test_a_pickle_keeps_a_large_weight_that_no_node_reads():
    model, weight = parse("g (float x) => (y) { y = Neg(x) }"), np.arange(2**19, dtype=np.int32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    session = pickle.loads(pickle.dumps(aa.Session(model)))
    assert_matches(session.run(["y", "w"], {"x": 1.0}), [np.float32(-1), weight])


@pytest.mark.parametrize(("declared", "size"), [("N", 3), ("8192", 8192)])
def test_a_pickle_keeps_the_shape_of_an_input_with_a_default(declared, size):
    model, weight = parse(f"g (float[{declared}] w) => (y) {{ y = Neg(w) }}"), np.ones(8192, "f")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    session = pickle.loads(pickle.dumps(aa.Session(model)))
    assert_matches(session()["y"], -weight)
    assert_matches(session(w=2 * weight[:size])["y"], -2 * weight[:size])
