"""Recipes for sequences, optionals and control flow."""

from __future__ import annotations

import onnx
from onnx import helper
from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS
from onnx_aa.research.generation.draw import Draw, recipe
from onnx_aa.research.generation.generic import sequence


@recipe("SequenceAt SequenceErase SequenceInsert SequenceLength", exact=True)
def at_a_position(d: Draw) -> None:
    inserts = d.op_type == "SequenceInsert"
    count = d.integer(0 if inserts or not d.has("position") else 1, 3)
    sequence(d, 0, [d.shape(0, 2) for _ in range(count)])
    d.maybe(position=d.integer(-count, count - 1 + inserts) if d.has("position") else None)
    if inserts:
        d.inputs[1] = d.values(d.type(0), d.shape(0, 2))


@recipe("SequenceConstruct SequenceEmpty", exact=True)
def construct(d: Draw) -> None:
    d.maybe(dtype=d.output_type())
    for index in range(d.integer(1, 3) if d.signature.inputs else 0):
        d.tensor(index, d.shape(0, 2))


@recipe("ConcatFromSequence", exact=True)
def concat_from_sequence(d: Draw) -> None:
    shape = d.shape(1, 3)
    d.flags("new_axis")
    d.set(axis=d.axis(len(shape) + d.get("new_axis")))
    sequence(d, 0, [shape] * d.integer(1, 3))


@recipe("SplitToSequence", exact=True)
def split_to_sequence(d: Draw) -> None:
    shape, sizes = d.shape(1, 3), d.shape(1, 3, empty=False)
    d.maybe(axis=d.axis(len(shape)), split=d.pick(sizes, sizes[0]), keepdims=d.integer(0, 1))
    shape[d.get("axis")] = sum(sizes)
    d.tensor(0, shape)


@recipe("Identity Optional OptionalGetElement OptionalHasElement", exact=True)
def wrappers(d: Draw) -> None:
    assert d.operator.schema is not None
    type_ = d.type(0)
    tensor = f"tensor({type_.name.lower()})"
    forms = [tensor, f"seq({tensor})", f"optional({tensor})", f"optional(seq({tensor}))"]
    form = d.pick(*(form for form in forms if form in d.operator.schema.inputs[0].types))
    if "seq" in form:
        sequence(d, 0, [d.shape(0, 2) for _ in range(d.integer(1, 3))])
    else:
        d.declared[0] = helper.make_tensor_type_proto(type_, d.tensor(0, d.shape()).shape)
    if "optional" in form:
        d.declared[0] = helper.make_optional_type_proto(d.declared[0])
        if d.op_type != "OptionalGetElement" and d.chance(0.3):
            d.inputs[0] = None


def _step(type_: DataType, first: str, second: str, result: str) -> onnx.NodeProto:
    """A node in which order matters, or one that any type can pass through."""
    if type_ in FLOATS - {DataType.BFLOAT16}:
        return helper.make_node("Sub", [first, second], [result])
    return _copy(second, result)


def _copy(source: str, result: str) -> onnx.NodeProto:
    return helper.make_node("Identity", [source], [result])


def _declare(type_: DataType, shape: list[int] | None, names: str) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, type_, shape) for name in names.split()]


@recipe("If")
def if_(d: Draw) -> None:
    type_, shape = d.output_type(), d.shape(0, 2)
    d.tensor("cond", d.pick([], [1]))
    d.captured = {name: d.values(type_, shape) for name in "ab"}
    for branch, first, second in (("then_branch", "a", "b"), ("else_branch", "b", "a")):
        nodes = [_step(type_, first, second, branch)]
        d.set(**{branch: helper.make_graph(nodes, branch, [], _declare(type_, shape, branch))})


@recipe("Loop")
def loop(d: Draw) -> None:
    shape, trips = d.shape(0, 2), d.size()
    type_ = d.type(2)
    d.tensor(2, shape)
    d.captured = {"a": d.values(type_, shape)}
    d.set(M=trips, cond=d.chance(0.9))
    d.outputs = 2
    nodes = [_copy("going", "again"), _step(type_, "a", "state", "next"), _copy("next", "item")]
    inputs = [*_declare(DataType.INT64, [], "trip"), *_declare(DataType.BOOL, [], "going")]
    inputs += _declare(type_, shape, "state")
    outputs = [*_declare(DataType.BOOL, [], "again"), *_declare(type_, shape, "next item")]
    d.set(body=helper.make_graph(nodes, "body", inputs, outputs))
    d.mark("scan outputs after zero trips", not trips or not d.get("cond"))


@recipe("Scan")
def scan(d: Draw) -> None:
    first = int(d.version == 8)
    type_, shape, batch = d.type(first), d.shape(0, 2, empty=False), [2] * first
    axis = 0 if first else d.integer(0, len(shape))
    d.tensor(first, batch + shape)
    d.tensor(first + 1, [*batch, *shape[:axis], d.integer(1, 4), *shape[axis:]])
    nodes = [_step(type_, "state", "item", "next"), _copy("next", "result")]
    inputs, outputs = _declare(type_, shape, "state item"), _declare(type_, shape, "next result")
    d.set(body=helper.make_graph(nodes, "body", inputs, outputs), num_scan_inputs=1)
    d.set(scan_input_axes=[d.either_end(axis, len(shape) + 1)])
    d.maybe(scan_output_axes=[d.axis(len(shape) + 1)], directions=[1])
    d.maybe(scan_input_directions=[1], scan_output_directions=[1])
    d.outputs = 2


@recipe("SequenceMap")
def sequence_map(d: Draw) -> None:
    type_, shape = d.type(0), d.shape(0, 2)
    sequence(d, 0, [shape] * d.integer(1, 3))
    d.inputs[1] = d.values(type_, shape)
    nodes = [_step(type_, "other", "item", "result")]
    inputs, outputs = _declare(type_, shape, "item other"), _declare(type_, shape, "result")
    d.set(body=helper.make_graph(nodes, "body", inputs, outputs))
