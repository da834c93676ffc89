"""What a graph does with a float constant: whether it is a mask, an epsilon or a factor."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import TypeAlias

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.value_types import tensor_to_numpy

Read: TypeAlias = tuple[str, int]
"""An operator, and the position of one of its inputs."""

READ_BITS = ("BitCast", "Pack", "Unpack", "MurmurHash3", "LabelEncoder", "QLinearConcat")
"""They read their floats in the declared type and no other: as bits, keys or fixed scales."""
MOVES = frozenset(
    {
        *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
        *("Slice", "Split", "Concat", "Pad", "Trilu", "Where", "Cast", "CastLike"),
        *("Gather", "GatherElements", "GatherND", "MemcpyFromHost", "MemcpyToHost"),
    }
)
"""The operators that copy elements, and compute none."""

_RETURN = ir.Node("", "Return", [])
"""Stands for whatever reads the result of a subgraph."""
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_FACTORS = {"Mul", "Div", "Pow", "Sqrt", "Log", "Reciprocal", "Sign", *_COMPARISONS}
_FACTORS |= {"QuantizeLinear", "DequantizeLinear"}
_DIVISORS = {("Div", 1), ("Reciprocal", 0)}
_SUMS = ("Add", "Sub", "Sum")
_LAYERS = {"MatMul", "Gemm", "Conv", "ConvTranspose"}
_BIASED = {"Conv", "ConvTranspose", "Gemm"}
_BIASED |= {f"{kind}Normalization" for kind in ("Layer", "Batch", "Instance", "Group")}
_ATTENTION_MASKS = {
    ("", "Softmax", 0),
    ("", "Attention", 3),
    ("com.microsoft", "Attention", 5),
    ("com.microsoft", "MultiHeadAttention", 5),
    ("com.microsoft", "DecoderMaskedMultiHeadAttention", 4),
    ("com.microsoft", "GroupQueryAttention", 10),
}


@dataclass(frozen=True)
class Use:
    """How a value is read. It is followed only when asked, which few constants need."""

    value: ir.Value | None = None
    reads: Collection[Read] = ()
    """For a value that is in no graph: all that is known of its readers."""
    is_feed: bool = False
    """Some elements of a feed are near zero in the ordinary course."""

    def _reads(self) -> Collection[Read]:
        return [*self.reads, *((node.op_type, index) for node, index in self._readers())]

    def _readers(self) -> list[tuple[ir.Node, int]]:
        return [] if self.value is None else list(final_reads(self.value, _moves))

    def is_factor(self) -> bool:
        """Whether each element counts by itself, however small it is beside the others."""
        return self.is_divisor() if self.is_feed else any(r[0] in _FACTORS for r in self._reads())

    def is_divisor(self) -> bool:
        return not _DIVISORS.isdisjoint(self._reads())

    def is_gain(self) -> bool:
        """Whether it only multiplies, and each product is then summed with others."""
        readers = [node for node, _ in self._readers()]
        later = (read for node in readers for read in Use(node.outputs[0])._reads())
        is_product = self.value is not None and all(node.op_type == "Mul" for node in readers)
        return is_product and all(_adds(read) or read[0] in _LAYERS for read in later)

    def is_addend(self) -> bool:
        return bool(reads := self._reads()) and all(map(_adds, reads))

    def is_epsilon(self) -> bool:
        """Whether a small number only keeps a divisor, or its square, away from zero."""
        if self.value is None:
            return self.is_addend()
        return bool(readers := self._readers()) and all(starmap(_keeps_from_zero, readers))

    def is_mask(self, is_lowest: bool) -> bool:
        """Whether a very negative value only hides scores. `is_lowest`: no float is lower."""
        if self.value is None:
            return False
        reads = final_reads(self.value, _hands_on_mask)
        ends = {(n.domain, n.op_type, i) for n, i in reads if _cast_target(n) != DataType.BOOL}
        # Masked scores may also be a model's result. Any other number could be data there.
        return (bool(ends) or is_lowest) and ends <= _ATTENTION_MASKS


def _adds(read: Read) -> bool:
    op_type, index = read
    is_statistic = op_type == "BatchNormalization" and index > 2
    return op_type in _SUMS or (op_type in _BIASED and index == 2) or is_statistic


def _hands_on_mask(node: ir.Node, index: int) -> bool:
    """Whether a node moves or chooses a mask, multiplies it by 0 or 1, or adds it to scores."""
    if node.op_type == "Mul":
        return _is_zero_or_one(node.inputs[1 - index])
    is_added = node.op_type in _SUMS and (node.op_type, index) != ("Sub", 1)
    is_chosen = node.op_type in ("Min", "Max", "ScatterND", "ScatterElements")
    is_chosen &= node.attributes.get_string("reduction", "none") == "none"
    return is_added or is_chosen or _moves(node, index)


def _keeps_from_zero(node: ir.Node, index: int) -> bool:
    """Whether a node adds this input to a divisor or its square, or bounds that with it."""
    if node.op_type not in ("Add", "Max") and (node.op_type, index) != ("Clip", 1):
        return False
    ends = list(final_reads(node.outputs[0], lambda n, i: n.op_type == "Sqrt" or _moves(n, i)))
    return bool(ends) and all(starmap(_divides, ends))


def _divides(node: ir.Node, index: int) -> bool:
    if (node.op_type, index) == ("Pow", 0):
        return (_number(node.inputs[1]) or 0) < 0
    return (node.op_type, index) in _DIVISORS


def final_reads(
    value: ir.Value, hands_on: Callable[[ir.Node, int], bool]
) -> Iterator[tuple[ir.Node, int]]:
    """The reads of a value's elements, past the nodes that hand them on."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        # Only a model's main graph imports opsets.
        if current.is_graph_output() and not getattr(current.graph, "opset_imports", None):
            yield _RETURN, 0
        for node, index in current.uses():
            if node.op_type in ("Shape", "Size") or (node.op_type, index) == ("CastLike", 1):
                continue
            if node.domain or not hands_on(node, index):
                yield node, index
                continue
            pending += [output for output in node.outputs if output not in seen]
            seen.update(node.outputs)


def _moves(node: ir.Node, index: int) -> bool:
    target = _cast_target(node)
    return node.op_type in MOVES and (target is None or target.is_floating_point())


def _cast_target(node: ir.Node) -> DataType | None:
    to = node.attributes.get("to") if node.op_type == "Cast" else None
    return DataType(to.value) if to is not None and to.value in list(DataType) else None


def _origin(value: ir.Value | None) -> ir.Value | None:
    """A value before it was rearranged, or converted from anything but truth values."""
    while value is not None and (node := value.producer()) is not None:
        is_rearranged = node.op_type in MOVES - {"Concat", "Pad", "Where"} and node.inputs
        if not is_rearranged or _cast_target(node) == DataType.BOOL:
            break
        value = node.inputs[0]
    return value


def _is_zero_or_one(value: ir.Value | None) -> bool:
    """Whether a value is a truth value, or `1 - feed`, as exporters invert an attention mask."""
    if (value := _origin(value)) is None:
        return False
    if (node := value.producer()) is None:
        return value.dtype == DataType.BOOL
    if node.op_type == "Sub" and _number(node.inputs[0]) == 1:
        kept = _origin(node.inputs[1])
        return kept is not None and (kept.is_graph_input() or _is_zero_or_one(kept))
    return node.op_type in (*_COMPARISONS, "Not", "And", "Or", "Xor", "Cast")


def _number(value: ir.Value | None) -> float | None:
    source = _origin(value)
    tensor = None if source is None else source.const_value
    if tensor is None or tensor.size != 1 or tensor.dtype == DataType.STRING:
        return None
    return float(tensor_to_numpy(tensor).item().real)
