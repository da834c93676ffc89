"""Has each node compute in the types that it is told, and inserts the Casts that this takes.

Three passes decide the types: `float_dtype=`, the upcast of float16, and `find_precision`.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.load import nodes

ROUNDS_NOTHING = "rounds_nothing"
"""In the `meta` of a Cast that gives float16 only because the model was retyped."""


class Retyper:
    """Changes a graph in place. Nodes must come in order, and `dtype` be each value's type."""

    def __init__(self, root: ir.Graph) -> None:
        self.root = root
        self.converted: dict[tuple[ir.Value, DataType], ir.Value] = {}
        """Each value in the other types in which it is read."""

    def read_as(self, node: ir.Node, types: Mapping[int, DataType]) -> None:
        """Have a node read the inputs at these positions in these types."""
        for index, type_ in types.items():
            if (value := node.inputs[index]) is not None and value.dtype != type_:
                node.replace_input_with(index, self.as_type(value, type_, node))

    def as_type(self, value: ir.Value, type_: DataType, reader: ir.Node | None = None) -> ir.Value:
        """The value in this type. All its readers share one conversion."""
        if value.dtype != type_ and (value, type_) not in self.converted:
            self.converted[value, type_] = self.convert(value, type_, reader)
        return value if value.dtype == type_ else self.converted[value, type_]

    def expose_as(self, value: ir.Value, type_: DataType) -> None:
        """Give a value's name, and its place among the model's outputs, to a Cast of it."""
        assert value.dtype is not None
        name, cast = value.name, self.as_type(value, type_)
        value.name, cast.name, cast.shape = self.name_for(value, value.dtype), name, value.shape
        for index, output in enumerate(self.root.outputs if value.is_graph_output() else ()):
            if output is value:
                self.root.outputs[index] = cast

    def convert(self, value: ir.Value, type_: DataType, reader: ir.Node | None) -> ir.Value:
        """A new value of this type. A pass may override this, to convert constants in advance."""
        return self.insert(cast_node(value, type_, self.name_for(value, type_)), reader)

    def insert(self, cast: ir.Node, reader: ir.Node | None) -> ir.Value:
        """Put a Cast in the graph that has its input, so that no loop repeats it."""
        value = cast.inputs[0]
        assert value is not None
        home = self.root if value.graph is None else value.graph
        if reader is not None and reader.graph is home:
            reader.prepend(cast)
        elif (producer := value.producer()) is not None:
            producer.append(cast)
        elif len(home):
            home[0].prepend(cast)
        else:
            home.append(cast)
        return cast.outputs[0]

    def name_for(self, value: ir.Value, type_: DataType) -> str:
        """A name that no value or node has yet."""
        name = f"{value.name} as {type_.name.lower()}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    @cached_property
    def _names(self) -> set[str | None]:
        return {*nodes.value_names(self.root), *(node.name for node in self.root.all_nodes())}


def cast_node(value: ir.Value | None, type_: DataType, name: str) -> ir.Node:
    result, to = ir.Value(name=name, type=ir.TensorType(type_)), ir.AttrInt64("to", int(type_))
    # Cast knows bfloat16 from opset 13 on, whatever the model imports.
    cast = ir.Node("", "Cast", [value], [to], outputs=[result], version=13, name=name)
    cast.meta[ROUNDS_NOTHING] = True
    return cast
