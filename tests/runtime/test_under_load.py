"""Threads, errors and interruptions leave sessions right, and runs leave arrays alone."""

import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from threading import Barrier

import numpy as np
import pytest

import onnx_aa as aa
from tests.load.models import W, X, Y, affine
from tests.support import Runner, assert_matches


@pytest.fixture
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("frequent_switches")
def test_eight_threads_share_a_session_and_an_eager_context(library):
    session, context, start = library.session(affine()), aa.EagerContext(), Barrier(8)

    def work(thread):
        opset = (11, 13)[thread % 2]
        start.wait(timeout=60)
        with Runner(library.name, library.device) as own, aa.opset(opset):
            for trip in range(20):
                rows = 1 + (thread + trip) % 3
                x = np.full((rows, 2), 100 * thread + trip, np.float32)
                name, expected = [("y", (x + W) * W), ("sum", x + W)][trip % 2]
                assert_matches(session.run([name], {"x": own.array(x)}), [expected])
                share = 1 / (2 * rows) if opset == 11 else 1 / rows
                y = context.dispatch("Softmax", own.array(x), axis=0)
                assert_matches(y, np.full_like(x, share))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_the_run_after_an_error_is_right(library):
    session = library.session("g (float[2] x, int64[1] i) => (y) { n = Neg(x) y = Gather(n, i) }")
    for _ in range(2):
        with pytest.raises(aa.InvalidArgumentError):
            session({"x": W, "i": [2]})
        assert_matches(session({"x": W, "i": [1]})["y"], -W[1:])


def interrupt_at(call, run):
    """Raise KeyboardInterrupt as the given call of one of our functions begins."""
    calls = count()

    def trace(frame, event, argument):
        is_ours = frame.f_globals.get("__name__", "").startswith("onnx_aa.")
        # An interruption is lost in a generator that is being closed.
        if is_ours and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == call:
            raise KeyboardInterrupt

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def test_the_run_after_ctrl_c_is_right(library):
    """The first run lowers the graph and uploads the weights, so it has the most to break."""
    for call in count(step=7):
        session = library.session(affine())
        was_interrupted = interrupt_at(call, partial(session, {"x": X}))
        assert_matches(session({"x": X})["y"], Y)
        if not was_interrupted:
            break
    assert call > 20


ALIASES = """g (float[2] x) => (x, same, view, w, weight_view, folded, y, again)
    <float[2] w = {1, 2}, int64[1] flat = {-1}> {
    same = Identity(x)  view = Reshape(x, flat)  weight_view = Reshape(w, flat)
    folded = Add(w, w)  s = Add(x, w)  y = Relu(s)  again = Identity(y)
}"""


@pytest.mark.only("numpy", "torch", "strict")  # JAX's arrays cannot be changed.
@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("is_native_feed", [True, False])
def test_changing_an_output_changes_nothing_else(backend, optimize, is_native_feed):
    session = backend.session(ALIASES, optimize=optimize)
    feed = backend.array(W.copy()) if is_native_feed else W.copy()
    w = W / 10
    for _ in range(3):
        outputs = session.run(None, {"x": feed})
        for output, expected in zip(outputs, [W, W, W, w, w, 2 * w, W + w, W + w], strict=True):
            assert_matches(output, expected)
            output[...] = -1
        assert_matches(feed, W)


@pytest.mark.parametrize(
    "node", ["Relu(x)", "Add(x, x)", "Softmax(x)", "ScatterND(x, i, u)", "CumSum(x, zero)"]
)
def test_no_run_changes_a_feed(backend, node):
    session = backend.session(f"""g (float[2, 2] x) => (y)
        <int64[1, 1] i = {{0}}, float[1, 2] u = {{7, 7}}, int64 zero = {{0}}> {{ y = {node} }}""")
    for feed in (-X, backend.array(-X)):
        session({"x": feed})
        assert_matches(feed, -X)


def test_changing_a_feed_or_a_given_weight_afterwards_changes_nothing(library):
    feed, weight = W.copy(), W.copy()
    session = library.session("g (float[2] x) => (x, w) {}", weights={"w": weight})
    outputs = session.run(None, {"x": feed})
    feed[:] = weight[:] = 0
    assert_matches(outputs, [W, W])
    assert_matches(session.run(["w"], {"x": feed}), [W])
