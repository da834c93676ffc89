"""Finds the floats that a narrower type cannot hold, and all that is computed from them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import AttributeType, DataType

from onnx_aa.core.value_types import element_type, tensor_to_numpy
from onnx_aa.load import nodes, structure
from onnx_aa.load.nodes import all_nodes
from onnx_aa.passes.floats.formats import Fit, fit_of, is_narrower
from onnx_aa.passes.floats.uses import MOVES, Use
from onnx_aa.passes.sizes import FloatSizes

FITS = "fits"
"""In the `meta` of an input whose values are known: whether the new type holds them.

In the `metadata_props` of a node that has weights of its own, the same as text."""

_BOUNDING = {"Softmax", "Hardmax", "Sigmoid", "HardSigmoid", "Tanh", "Softsign", "Erf", "Sign"}
_BOUNDING |= {"Sin", "Cos", "Atan", "Log"}
_NORMS = {f"{kind}Normalization" for kind in ("Layer", "RMS", "Instance", "Group", "Lp")}
_INTEGER_SUMS = ("MatMulInteger", "ConvInteger")
_SAFE = ("epsilon", "mask_filter_value")
"""Attributes that kernels apply in float32, and that take no result out of range."""
_AS_FACTOR = Use({("Mul", 0)})


class FloatRanges:
    def __init__(self, graph: ir.Graph, sizes: FloatSizes, target: DataType) -> None:
        self._sizes, self._target = sizes, target
        self.fits: dict[ir.Value, Fit] = {}
        """For each constant, and each result of ConstantOfShape."""
        self.values: set[ir.Value] = set()
        """The floats that may lie outside the new type's range."""
        self.nodes: set[ir.Node] = set()
        """The nodes that read or make those."""
        every = list(all_nodes(graph))
        for scope, _ in structure.graphs(graph):
            for value in [*scope.inputs, *scope.initializers.values()]:
                self._judge(value, value.const_value)
        for node in every:
            for value in node.outputs[:1]:
                self._judge(value, value.const_value or _fill(node))
            if self._makes_misfits(node):
                self.nodes.add(node)
                self.values.update(filter(self._narrows, node.outputs))
        is_double = any(self._type(value) == DataType.DOUBLE for value in self.values)
        self.type = DataType.DOUBLE if is_double else DataType.FLOAT
        """The type that they keep."""
        self._spread(every)

    def _type(self, value: ir.Value) -> DataType:
        return element_type(self._sizes.type_of(value))

    def _narrows(self, value: ir.Value) -> bool:
        return self._sizes.is_float(value) and is_narrower(self._target, self._type(value))

    def _judge(self, value: ir.Value, tensor: ir.TensorProtocol | None) -> None:
        if not self._narrows(value):
            return
        if tensor is not None:
            self.fits[value] = fit_of(tensor_to_numpy(tensor), self._target, Use.of(value))
        if self.fits.get(value) is Fit.NONE or value.meta.get(FITS) is False:
            self.values.add(value)
            self.nodes.update(filter(None, [value.producer()]))

    def _makes_misfits(self, node: ir.Node) -> bool:
        """Whether a node's attributes, or the integers that it converts, are past the range."""
        if node.op_type == "Constant" or not any(map(self._narrows, node.outputs)):
            return False
        if node.metadata_props.get(FITS) == "False":
            return True
        if node.op_type == "DynamicQuantizeLinear":  # Products of its scale are very small.
            return self._target == DataType.FLOAT16
        if node.op_type in ("Cast", "CastLike") and node.inputs and node.inputs[0]:
            return self._has_large_integers(node.inputs[0])
        numbers = [
            np.array(attribute.value, np.float32)
            for name, attribute in node.attributes.items()
            if attribute.type in (AttributeType.FLOAT, AttributeType.FLOATS) and name not in _SAFE
        ]
        return any(fit_of(x, self._target, _AS_FACTOR) is Fit.NONE for x in numbers)

    def _has_large_integers(self, value: ir.Value) -> bool:
        if not self._type(value).is_integer() or self._target != DataType.FLOAT16:
            return False
        pending, seen = [value], {value}
        while pending:
            value = pending.pop()
            if (tensor := value.const_value) is not None and self._type(value).is_integer():
                array = tensor_to_numpy(tensor)
                if array.size and max(int(array.max()), -int(array.min())) > float(
                    self._target.max
                ):
                    return True
            elif (node := value.producer()) is not None:
                if node.op_type in _INTEGER_SUMS:
                    return True
                count = 2 if node.op_type in ("Add", "Sub", "Mul") else node.op_type in MOVES
                pending += (new := set(filter(None, node.inputs[:count])) - seen)
                seen |= new
        return False

    def _spread(self, every: Sequence[ir.Node]) -> None:
        values, before = self.values, 0
        while before != len(values):  # What a Loop carries goes round.
            before = len(values)
            for node in every:
                bodies = nodes.subgraphs(node).values()
                read = [*node.inputs, *(value for body in bodies for value in body.outputs)]
                if values.isdisjoint(read):
                    continue
                self.nodes.add(node)
                is_bounded = node.op_type in _NORMS and values.isdisjoint(node.inputs[1:])
                if not is_bounded and node.op_type not in _BOUNDING:
                    made = [*node.outputs, *(value for body in bodies for value in body.inputs)]
                    values.update(filter(self._sizes.is_float, made))
        # A large divisor suggests a large dividend, so what is converted for these is not rounded.
        for node in every:
            readers = (reader for value in node.outputs for reader in value.consumers())
            if node.op_type == "Cast" and not self.nodes.isdisjoint(readers):
                self.nodes.add(node)
                values.update(filter(self._narrows, node.outputs))


def _fill(node: ir.Node) -> ir.TensorProtocol | None:
    fill = node.attributes.get("value") if node.op_type == "ConstantOfShape" else None
    return fill.as_tensor() if fill and fill.type == AttributeType.TENSOR else None
