"""What a schema alone can tell: the recipe of an operator that has none of its own."""

from __future__ import annotations

from onnx import helper
from onnx_ir import AttributeType

from onnx_aa.core.value_types import SequenceOf
from onnx_aa.research.generation.draw import Draw


def generic(d: Draw) -> None:
    """Inputs of one shape, often square so that products fit, or of shapes that broadcast."""
    shape = [d.integer(1, 4)] * d.integer(1, 4) if d.chance(0.3) else d.shape()
    is_declared = d.operator.schema or d.operator.kernel.signature
    for position, formal in enumerate(d.signature.inputs):
        parameter = d.operator.input_parameter(position)
        if not is_declared and parameter and not (parameter.required or parameter.variadic):
            continue
        if is_declared and formal.optional and d.chance(0.4):
            continue
        count = d.integer(max(1, formal.min_count), formal.min_count + 2) if formal.variadic else 1
        for index in range(position, position + count):
            if formal.allowed and all(isinstance(t, SequenceOf) for t in formal.allowed):
                sequence(d, index, [shape] * d.integer(1, 3))
            else:
                d.tensor(index, d.broadcastable(shape) if index and d.chance(0.3) else shape)
    vary_attributes(d, len(shape))
    d.some_outputs()
    d.set(seed=d.integer(0, 99))
    d.mark("random draws", d.operator.kernel.random)


def vary_attributes(d: Draw, rank: int) -> None:
    for name, attribute in d.signature.attributes.items():
        kind, default = attribute.type, attribute.default
        if kind == AttributeType.FLOAT:
            d.maybe(**{name: (default or 1) * d.pick(0.5, 0.75, 2.0)})
        elif kind == AttributeType.INT and name == "axis" and rank:
            d.maybe(axis=d.axis(rank))
        elif kind == AttributeType.INTS and name == "axes" and rank:
            d.maybe(axes=d.axes(rank))
        elif kind == AttributeType.INT and name != "axis":
            d.maybe(**{name: d.integer(0, 1) if default in (0, 1) else d.integer(1, 3)})


def sequence(d: Draw, position: int, shapes: list[list[int]]) -> None:
    type_ = d.type(position)
    d.inputs[position] = [d.values(type_, shape) for shape in shapes]
    d.declared[position] = helper.make_sequence_type_proto(
        helper.make_tensor_type_proto(type_, None)
    )
