"""Sequences and optionals."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.movement import axes_of, counting, floats, ints, refused, tensors
from tests.support import assert_matches

A, B, C = floats(1), floats(2, 3), floats()


@pytest.mark.parametrize("position", [-2, -1, 0, 1])
def test_positions_count_as_in_a_list(library, position):
    inserted, erased = [A, B], [A, B]
    inserted.insert(position, C)
    taken = erased.pop(position)
    assert_matches(library.run("SequenceInsert", [A, B], C, position), inserted)
    assert_matches(library.run("SequenceErase", [A, B], position), erased)
    assert_matches(library.run("SequenceAt", [A, B], position), taken)


def test_a_sequence_may_start_empty(library):
    assert_matches(library.run("SequenceEmpty"), [])
    assert_matches(library.run("SequenceLength", []), np.int64(0))
    assert_matches(library.run("SequenceInsert", [], ints(1)), [ints(1)])


@pytest.mark.parametrize("type_", ["float", "float16", "uint16", "string"])
def test_a_sequence_is_unchanged_by_its_readers(library, type_):
    model = f"""g ({type_}[2] x) => (seq({type_}) one, {type_}[4] joined, int64 length) {{
        one = SequenceConstruct(x)
        two = SequenceInsert(one, x)
        none = SequenceErase(one)
        joined = ConcatFromSequence<axis = 0>(two)
        length = SequenceLength(none)
    }}"""
    x = counting(2, dtype={"float": np.float32, "string": object}.get(type_, type_))
    assert_matches(library.run_model(model, {"x": x}), [[x], np.tile(x, 2), np.int64(0)])


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("SequenceAt", [[A], 1], {}, "from -1 to 0"),
        ("SequenceInsert", [[A], A, -2], {}, "from -1 to 1"),
        ("SequenceInsert", [[A], ints(1)], {}, "cannot hold"),
        ("SequenceErase", [[]], {}, "Insert one first"),
        ("SplitToSequence", [B, 0], {}, "1 or more"),
        ("SplitToSequence", [B, [1]], {}, "with that sum"),
        ("ConcatFromSequence", [[]], {"axis": 0}, "empty sequence"),
        ("ConcatFromSequence", [[A, B]], {"axis": 0, "new_axis": 1}, "cannot stack"),
        ("SequenceMap", [[A], [A, B]], {"body": lambda a, b: a}, "lengths"),
        ("Optional", [], {}, "`type`"),
    ],
)
def test_refusals(library, op_type, inputs, attributes, message):
    with refused(message):
        library.run(op_type, *inputs, **attributes)


@given(x=tensors(min_rank=1, min_size=1), data=st.data())
def test_joining_undoes_splitting(library, x, data):
    axis = data.draw(axes_of(x))
    slices = library.call("SplitToSequence", x, axis=axis, keepdims=0)
    assert_matches(slices, list(np.moveaxis(x, axis, 0)))
    assert_matches(library.run("ConcatFromSequence", slices, axis=axis, new_axis=1), x)
    chunks = library.call("SplitToSequence", x, 2, axis=axis, keepdims=0)
    assert_matches(chunks, np.split(x, range(2, x.shape[axis], 2), axis))


def test_sequence_map_takes_a_python_function(library):
    sums, firsts = library.run("SequenceMap", [A, B], A, body=lambda x, y: (x + y, x))
    assert_matches(sums, [A + A, B + A])
    assert_matches(firsts, [A, B])


@pytest.mark.parametrize("items", [[], [A, B]])
def test_sequence_map_reads_the_enclosing_graph(library, items):
    model = """g (seq(float) items, float[1] x) => (seq(float) joined, seq(int64) shapes) {
        joined, shapes = SequenceMap(items) <body = b (float[N] item) => (float[M] y, int64[1] s) {
            y = Concat<axis = 0>(item, x)
            s = Shape(item)
        }>
    }"""
    expected = [[np.append(item, A) for item in items], [ints(item.size) for item in items]]
    assert_matches(library.run_model(model, {"items": items, "x": A}), expected)


def test_optionals_hold_a_tensor_a_sequence_or_nothing(library):
    for content in (A, [A, B]):
        optional = library.call("Optional", content)
        assert_matches(library.run("OptionalHasElement", optional), np.True_)
        assert_matches(library.run("OptionalGetElement", optional), content)
    assert library.run("Optional", type="tensor(float)") is None
    assert_matches(library.run("OptionalHasElement", None), np.False_)


def test_an_empty_optional_has_no_element_to_get(library):
    model = "g (optional(float[1]) x) => (float[1] y) { y = OptionalGetElement(x) }"
    with refused("the optional is empty"):
        library.run_model(model, {"x": None})
