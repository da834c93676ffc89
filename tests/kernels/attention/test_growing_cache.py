"""A long key-value cache grows in place, and no one can tell but by its speed."""

import pickle

import numpy as np
import pytest

import onnx_aa as aa
from tests.passes.rewrites.graphs import build, normal
from tests.support import assert_matches

pytestmark = pytest.mark.only("numpy", "torch")

HEADS, ROWS, SIZE = 2, 300, 64
NODES = {
    "standard": """y, keys, values = Attention<q_num_heads=2, kv_num_heads=2>
        (x, x, x, "", past_keys, past_values)""",
    "grouped": """y, keys, values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>
        (x, x, x, past_keys, past_values, last, total)""",
}


def feeds_for(keys, values, seed):
    lengths = {"last": np.int32([keys.shape[2]]), "total": np.array(keys.shape[2] + 1, np.int32)}
    x = normal(1, 1, HEADS * SIZE, seed=seed)
    return {"x": x, "past_keys": keys, "past_values": values, **lengths}


@pytest.fixture(params=NODES)
def step(library, request):
    """Takes a cache and gives the next, after checking both."""
    empty = normal(1, HEADS, 0, SIZE)
    outputs = ("y", "keys", "values")
    model = build(NODES[request.param], feeds_for(empty, empty, 0), outputs=outputs, opset=23)
    session, portable = library.session(model), library.session(model, native=False)

    def run(cache, seed=0):
        before = [copied(x) for x in cache]
        results = session.run(None, feeds_for(*cache, seed))
        expected = aa.to_numpy(portable.run(None, feeds_for(*before, seed)))
        assert_matches([copied(x) for x in results], expected, atol=1e-5)
        assert_matches([copied(x) for x in cache], before, rtol=0, atol=0)
        return results[1:]

    return run


def copied(x):
    return np.array(aa.to_numpy(x + 0))


def room(x):
    return x.strides if isinstance(x, np.ndarray) else x.stride()


def address(x):
    if isinstance(x, np.ndarray):
        return x.ctypes.data
    import torch

    return torch._C._data_address(x)


@pytest.fixture
def cache(library, step):
    return step([library.array(normal(1, HEADS, ROWS, SIZE, seed=seed)) for seed in (1, 2)])


def test_cache_moves_only_when_its_room_runs_out(library, step, cache):
    buffers = set()
    for seed in range(100):
        cache = step(cache, seed)
        buffers.add((address(cache[0]), room(cache[0])))
    # On torch two take turns, and the fixture holds on to a third.
    assert len(buffers) == (2 if library.name == "numpy" else 4)


def test_pickled_cache_holds_no_later_rows(step, cache):
    cache = step(step(cache, 1), 2)
    view = cache[0][:, :1]
    assert copied(view)[0, 0, -1].tobytes() in pickle.dumps(view)
    for seed in range(3, 7):
        cache = step(cache, seed)
        assert copied(cache[0])[0, 0, -1].tobytes() not in pickle.dumps(view)


def test_second_continuation_leaves_the_first_as_it_was(step, cache):
    first = step(cache, 1)
    before = [copied(x) for x in first]
    step(step(cache, 2), 3)
    assert_matches([copied(x) for x in first], before, rtol=0, atol=0)
    step(first, 4)


@pytest.mark.parametrize("rows", [slice(-5), slice(5, None), slice(1, -1)])
def test_part_of_a_cache_may_be_fed(step, cache, rows):
    before = [copied(x) for x in cache]
    step([x[:, :, rows] for x in cache], 1)
    assert_matches([copied(x) for x in cache], before, rtol=0, atol=0)


def test_writing_to_a_cache_reaches_no_other(library, step, cache):
    later = step(cache, 1)
    if library.name == "numpy":
        with pytest.raises(ValueError, match="read-only"):
            cache[0][...] = 0
        return
    before = copied(later[0])
    cache[0][...] = 0
    assert_matches(copied(later[0]), before, rtol=0, atol=0)
    later[1][:, :, 3] = 7
    step(later, 2)
