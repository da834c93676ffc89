"""Ten times the work takes about ten times the calls, however it comes."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx_aa.core.sequences import SharedList
from tests.support import assert_matches

X = np.ones(2, np.float32)
COLLECT = """g (int64 n, float[2] x) => (y) {
    empty = SequenceEmpty <dtype = 1> ()
    y = Loop <body = b (int64 i, bool go, old) => (go, new) {
        size = Shape(x)  item = Reshape(x, size)  new = SequenceInsert(old, item) }> (n, "", empty)
}"""
READ = """g (seq(float[2]) items, float[2] x) => (y) {
    n = SequenceLength(items)
    y = Loop <body = b (int64 i, bool go, old) => (go, new) {
        size = Shape(old)  item = SequenceAt(items, i)  same = Reshape(item, size)
        new = Add(old, same) }> (n, "", x)
}"""
DRAIN = """g (seq(float[2]) items) => (y) <int64 first = {0}> {
    n = SequenceLength(items)
    y = Loop <body = b (int64 i, bool go, old) => (go, new) {
        new = SequenceErase(old, first) }> (n, "", items)
}"""


def many_outputs(n):
    names = ", ".join(f"y{i}" for i in range(n))
    return f"g (float[N] x) => ({names}) {{ {names} = Split <num_outputs = {n}> (x) }}"


JOBS = {
    "a loop that appends": lambda n: (COLLECT, {"n": np.array(n), "x": X}),
    "a loop that reads": lambda n: (READ, {"items": [X.copy() for _ in range(n)], "x": X}),
    "a loop that erases": lambda n: (DRAIN, {"items": [X.copy() for _ in range(n)]}),
    "a sequence in and out": lambda n: (
        "g (seq(float[2]) items) => (y) { y = Identity(items) }",
        {"items": [X.copy() for _ in range(n)]},
    ),
    "many outputs": lambda n: (many_outputs(n), {"x": np.ones(n, np.float32)}),
}


def calls_of(function):
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize("job", JOBS)
def test_calls_grow_with_the_job(library, job):
    def cost(n):
        model, feeds = JOBS[job](n)
        session = library.session(model)
        feeds = {name: library.array(feed) for name, feed in feeds.items()}
        session(feeds)
        return calls_of(lambda: session(feeds))

    assert cost(1000) < 11 * cost(100)


def test_two_sequences_made_from_one_stay_apart(library):
    model = """g (float[2] x) => (first, a, b) {
        first = SequenceConstruct(x)  n = Neg(x)
        a = SequenceInsert(first, x)  b = SequenceInsert(first, n) }"""
    assert_matches(library.run_model(model, {"x": X}), [[X], [X, X], [X, -X]])


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(-1, 2), st.booleans()), min_size=40))
def test_shared_lists_behave_as_copies_would(edits):
    versions = [(SharedList.of([]), [])]
    for item, (choice, place, inserts) in enumerate(edits):
        shared, copy = versions[-1 - choice % min(len(versions), 3)]
        if inserts or not copy:
            place %= len(copy) + 1
            versions.append((shared.inserted(place, item), [*copy[:place], item, *copy[place:]]))
        else:
            place %= len(copy)
            versions.append((shared.erased(place), [*copy[:place], *copy[place + 1 :]]))
    assert [list(shared) for shared, _ in versions] == [copy for _, copy in versions]


@pytest.mark.parametrize("new_axis", [0, 1])
def test_long_sequence_is_joined_in_order(library, new_axis):
    items = list(np.arange(600, dtype=np.float32).reshape(300, 2, 1))
    y = library.run("ConcatFromSequence", items, axis=1, new_axis=new_axis)
    assert_matches(y, (np.stack if new_axis else np.concatenate)(items, axis=1))
