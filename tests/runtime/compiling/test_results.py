"""Compiled code draws, rounds and refuses as the interpreter does."""

from unittest.mock import Mock

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa.runtime.compiling import versions
from tests.node_cases import check_case, node_cases, why_unmatchable
from tests.runtime.compiling.models import CHAIN, floats
from tests.support import assert_matches, parse, require_compiler

pytestmark = pytest.mark.only("torch", "jax")


@pytest.mark.only("numpy", "strict")
def test_a_library_without_a_compiler_says_so(library):
    with pytest.raises(aa.InvalidArgumentError, match=f"{library.name} has no compiler"):
        library.session(CHAIN, compile=True)
    session = aa.Session(parse(CHAIN), compile=True)
    with pytest.raises(aa.InvalidArgumentError, match=f"{library.name} has no compiler"):
        session({"x": library.array(floats(2))})


def test_random_numbers_are_drawn_afresh_and_seeded_ones_follow_their_series(compiler):
    text = """g (float[64] x) => (float[64] fresh, float[64] seeded, float[64] dropped) <
        float ratio = {0.5}, bool yes = {1}, bool no = {0}
    > {
        kept = Dropout(x, ratio, no)
        noise = RandomNormalLike(kept)
        fresh = Add(kept, noise)
        uniform = RandomUniform<shape = [64], seed = 3.0>()
        seeded = Add(kept, uniform)
        bent = Tanh(seeded)
        dropped = Dropout<seed = 5>(bent, ratio, yes)
    }"""
    session, feeds = compiler.session(text), {"x": floats(64)}
    first, second = (aa.to_numpy(session.run(None, feeds)) for _ in range(2))
    assert (first[0] != second[0]).all()
    assert 0.5 < np.std(first[0] - feeds["x"]) < 1.5
    plain = aa.Session(parse(text))
    assert_matches([first[1:], second[1:]], [plain.run(None, feeds)[1:] for _ in range(2)])
    assert (compiler.count, compiler.calls) == (1, 2)


@pytest.mark.parametrize("seed", ["", "<seed = 3.0>"])
def test_each_trip_of_a_loop_draws_its_own_numbers(compiler, seed):
    text = """g (float[8] x) => (float[3, 8] rows) <int64 trips = {3}> {
        rows = Loop(trips, "") <
            body = b (int64 i, bool go) => (bool more, float[8] row) {
                more = Identity(go)
                noise = RandomNormalLike(x)
                row = Add(x, noise)
            }
        >
    }""".replace("RandomNormalLike", f"RandomNormalLike{seed}")
    draws, plain = (
        [aa.to_numpy(session({"x": floats(8)})["rows"]) for _ in range(2)]
        for session in (compiler.session(text), aa.Session(parse(text)))
    )
    assert len(np.unique(draws)) == 48
    assert np.allclose(draws, plain) == bool(seed)


INDEXING = """g (float[4, 64] x, int64[N] i, int64[N, 64] j, float[N, 64] u) => (
    float[N, 64] a, float[N, 64] b, float[4, 64] c, float[4, 64] d, float[4, 64] e
) <int64[1] axes = {1}> {
    rows = Gather(x, i)
    a = Neg(rows)
    b = GatherElements(x, j)
    c = ScatterElements(x, j, u)
    k = Unsqueeze(i, axes)
    d = ScatterND<reduction = "add">(x, k, u)
    e = ScatterND<reduction = "max">(x, k, u)
}"""


def indexing_feeds(last):
    # Enough elements for the compiler to share the work among threads.
    i = np.array([0, -1, 2] * 100 + [last])
    u = np.ones((len(i), 64), np.float32)
    return {"x": floats(4, 64).round(), "i": i, "j": np.repeat(i[:, None], 64, axis=1), "u": u}


def test_an_index_out_of_range_is_refused_on_a_cpu(compiler):
    session = compiler.session(INDEXING, limits=aa.Limits(check_indices=True))
    for index in (4, -5, 2**30):
        with pytest.raises(aa.InvalidArgumentError, match=f"Gather.*index {index} is out of range"):
            session(indexing_feeds(index))
    compiler.check(session, INDEXING, **indexing_feeds(3))
    assert (compiler.count, compiler.calls) == (1, 4)


def test_an_unchecked_index_out_of_range_spoils_only_its_own_row(compiler):
    session = compiler.session(INDEXING, limits=aa.Limits(check_indices=False))
    for index in (4, -5, 2**30, -(2**30)):
        feeds = indexing_feeds(index)
        results = aa.to_numpy(session(feeds))
        assert_matches(results["a"][:-1], -feeds["x"][feeds["i"][:-1]])
        last = results["b"][-1]
        assert np.isnan(last).all() or (last == feeds["x"]).all(axis=1).any()


def test_a_cast_to_a_half_and_back_rounds(compiler):
    text = """g (float[16] x) => (float[16] y, float[16] z) {
        half = Cast<to = 10>(x)
        y = Cast<to = 1>(half)
        brain = Cast<to = 16>(x)
        z = Cast<to = 1>(brain)
    }"""
    x = floats(16)
    expected = [x.astype(dtype).astype(np.float32) for dtype in ("float16", "bfloat16")]
    assert_matches(compiler.session(text).run(None, {"x": x}), expected, rtol=0, atol=0)


def test_shapes_that_do_not_fit_name_their_node(compiler):
    text = "g (float[M] a, float[N] b) => (float[N] y) { c = Neg(a) y = Add(c, b) }"
    with pytest.raises(aa.InvalidArgumentError, match=r'Add.*node "y"'):
        compiler.session(text)({"a": floats(2), "b": floats(3)})
    assert compiler.count == 0


@pytest.mark.full
def test_a_sample_of_the_node_cases(library):
    require_compiler(library)
    stride = 10 if library.name == "jax" else 100  # Inductor takes seconds for each.
    for name in sorted(node_cases())[::stride]:
        if not why_unmatchable(name, library.name):
            check_case(library, node_cases()[name], compile=True)


def test_quantizing_by_a_constant_scale_keeps_its_ties(compiler):
    text = """g (float[250] x) => (uint8[250] y) <float scale = {0.3}> {
        y = QuantizeLinear(x, scale)
    }"""
    x = (np.arange(250, dtype=np.float32) + 0.5) * np.float32(0.3)
    expected = np.rint(x / np.float32(0.3)).astype(np.uint8)
    assert (np.rint(x * (1 / np.float32(0.3))) != expected).any()
    assert_matches(compiler.session(text).run(None, {"x": x}), [expected])


@pytest.mark.x32
def test_an_inference_session_compiles_for_the_cpus_provider(library, monkeypatch, tmp_path):
    require_compiler(library)
    monkeypatch.setattr("onnx_aa.api.onnxruntime.session.find_spec", library.name.__eq__)
    monkeypatch.setattr(versions, "compile_phase", compiled := Mock(wraps=versions.compile_phase))
    options = aa.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    options.add_session_config_entry("onnx_aa.compile", "1")
    model, x = parse(CHAIN).SerializeToString(), floats(2)
    session = aa.InferenceSession(model, options, ["CPUExecutionProvider"])
    (y,) = session.run(None, {"x": x})
    assert (type(y), compiled.call_count) == (np.ndarray, 1)
    assert_matches(y, np.exp(-x * x) + x)
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(aa.Error, match="terminate"):
        session.run(None, {"x": x}, aa.RunOptions(terminate=True))
    with pytest.raises(aa.InvalidArgumentError, match="numpy has no compiler"):
        aa.InferenceSession(model, providers=["numpy"], compile=True)
