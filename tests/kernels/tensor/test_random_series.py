"""A node with a `seed` attribute draws anew on each trip of a loop, and in each run."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnx_aa as aa
from tests.backends.transforms.libraries import record
from tests.support import assert_matches, parse

ROWS = np.full((3, 1, 64), 0.5, np.float32)
NODES = [
    "RandomNormal<shape = [64], seed = 3.0>()",
    "RandomUniformLike<seed = 0.25>(row)",
    "Bernoulli<seed = 3.0>(row)",
    "Multinomial<sample_size = 64, seed = 3.0>(row)",
    "Dropout<seed = 3>(row, half, yes)",
]
TWINS = """g () => (a, b) {
    a = RandomUniform<shape = [4], seed = 3.0>()
    b = RandomUniform<shape = [4], seed = 3.0>()
}"""


def scanning(node):
    return parse(f"""g (float[3,1,64] x) => (y) <float half = {{0.5}}, bool yes = {{1}}> {{
        y = Scan<num_scan_inputs = 1, body = b (float[1,64] row) => (drawn) {{ drawn = {node} }}>(x)
    }}""")


def distinct(arrays):
    return len({array.tobytes() for array in arrays})


@pytest.mark.full_on_jax
@pytest.mark.parametrize("node", NODES)
def test_trips_and_runs_differ_and_a_new_session_repeats_them(library, node):
    series, on_numpy = (
        np.concatenate([aa.to_numpy(session({"x": ROWS})["y"]) for _ in range(2)])
        for session in (library.session(scanning(node)), aa.Session(scanning(node)))
    )
    assert distinct(series) == 6
    assert_matches(series, on_numpy, rtol=0, atol=0)


def test_a_series_depends_on_no_other_node_and_goes_on_when_the_outputs_change():
    whole, parts = aa.Session(parse(TWINS)), aa.Session(parse(TWINS))
    runs = [whole.run() for _ in range(2)]
    assert_matches(*zip(*runs, strict=True))
    assert_matches([*parts.run(["a"]), *parts.run(["b"])], [a for a, _ in runs])


def test_threads_share_out_the_series():
    shared, alone = aa.Session(parse(TWINS)), aa.Session(parse(TWINS))
    with ThreadPoolExecutor(4) as pool:
        drawn = list(pool.map(lambda _: shared.run()[0].tolist(), range(40)))
    assert sorted(drawn) == sorted(alone.run()[0].tolist() for _ in range(40))


def test_functions_and_eager_calls_give_the_first_run_every_time(library):
    model, x = scanning(NODES[1]), library.array(ROWS)
    (first,) = aa.Session(model).run(None, {"x": ROWS})
    fn, _ = aa.to_function(model, library.backend)

    def body(row):
        return aa.ops.RandomUniformLike(row, seed=0.25)

    for _ in range(2):
        assert_matches(fn({}, x)[0], first)
        assert_matches(library.call("Scan", x, body=body, num_scan_inputs=1), first)


@pytest.mark.only("torch", "jax")
def test_a_trace_keeps_the_trips_apart(library):
    model, x = scanning(NODES[1]), library.array(ROWS)
    fn, _ = aa.to_function(model, library.backend)
    traced = record(library, lambda x: fn({}, x)[0], [x])
    assert_matches(traced(x), aa.Session(model)({"x": ROWS})["y"])


@pytest.mark.only("torch", "jax")
def test_a_trace_may_not_freeze_the_fresh_numbers_of_a_session(library):
    session, x = library.session(scanning("RandomNormalLike(row)")), library.array(ROWS)
    with pytest.raises(aa.InvalidArgumentError, match=r"would freeze.*to_function"):
        record(library, lambda x: session({"x": x})["y"], [x])(x)


@pytest.mark.only("torch")
def test_a_device_without_values_freezes_nothing(library):
    session = aa.Session(scanning("RandomNormalLike(row)"), "torch", "meta")
    assert session({"x": ROWS})["y"].shape == ROWS.shape


def test_compare_finds_no_fault_in_a_session_that_has_run_before():
    model = scanning(NODES[1])
    used = aa.Session(model)
    used({"x": ROWS})
    assert aa.compare(model, {"x": ROWS}, ["numpy", used]).first_divergence is None
