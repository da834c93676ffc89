"""What the patterns ask about values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from math import isclose, isfinite

from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS
from onnx_aa.passes.rewrites.draft import Node, Value

_MAX_DEPTH = 4
"""How far a search follows a chain of like nodes. It keeps the rewrites linear in time."""


def scalar(value: Value) -> float | None:
    """The number in a constant that has only one."""
    tensor = value.tensor
    if (
        tensor is None
        or tensor.size != 1
        or not (value.type in FLOATS or tensor.dtype.is_integer())
    ):
        return None
    return float(tensor.numpy().item())


def is_about(number: float, wanted: float, like: Value) -> bool:
    """Whether a number is the wanted one, but for a few roundings in the value's type."""
    assert isinstance(like.declared_type, DataType)
    return isclose(number, wanted, rel_tol=2 * float(like.declared_type.eps))


def either_way(node: Node) -> Iterator[tuple[Value, Value]]:
    """The operands of Add or Mul, in both orders."""
    first, second = node.inputs
    yield first, second
    yield second, first


def with_scalar(node: Node) -> tuple[Value, float] | None:
    """The other operand and the number, if Add or Mul has a constant scalar."""
    numbers = ((value, scalar(other)) for value, other in either_way(node))
    return next(((value, number) for value, number in numbers if number is not None), None)


def is_weight(value: Value) -> bool:
    """Whether a value is a constant or a feed, perhaps transposed or converted."""
    for _ in range(_MAX_DEPTH):
        if (node := value.made_by("Transpose", "Cast", "DequantizeLinear")) is None:
            break
        value = node.inputs[0]
    return value.producer is None


def rank_of_scalars(nodes: Iterable[Node]) -> int:
    """The rank to which the constant scalars of elementwise nodes would raise a smaller operand."""
    values = (v for node in nodes if node.op != "ReduceMean" for v in node.inputs if v is not None)
    tensors = (value.tensor for value in values if value.tensor is not None)
    return max((len(tensor.shape) for tensor in tensors if tensor.size == 1), default=0)


@dataclass
class Product:
    """A value as a number times other values, however the multiplications are grouped."""

    coefficient: float = 1.0
    factors: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)

    @classmethod
    def of(cls, value: Value, *, scalars_only: bool = False) -> Product:
        """Take apart a value that only one node uses. `scalars_only` leaves a single factor."""
        product = cls()
        product._take(value, _MAX_DEPTH, scalars_only)
        return product

    @classmethod
    def at(cls, node: Node) -> Product:
        """Take apart what a node makes, whoever uses it."""
        product = cls()
        product._open(node, _MAX_DEPTH, scalars_only=False)
        return product

    def _take(self, value: Value, depth: int, scalars_only: bool) -> None:
        node = value.made_by("Mul", "Div") if depth and value.uses == 1 else None
        if node is None or not self._open(node, depth, scalars_only):
            self.factors.append(value)

    def _open(self, node: Node, depth: int, scalars_only: bool) -> bool:
        if (scaled := _scaled(node)) is not None:
            operands = [scaled[0]]
            self.coefficient *= scaled[1]
        elif node.op == "Mul" and not scalars_only:
            operands = node.inputs
        else:
            return False
        self.nodes.append(node)
        for operand in operands:
            self._take(operand, depth - 1, scalars_only)
        return True


def _scaled(node: Node) -> tuple[Value, float] | None:
    """The operand and the factor, if a node multiplies or divides by a finite constant."""
    if node.op == "Mul":
        found = with_scalar(node)
    else:
        divisor = scalar(node.inputs[1])
        found = (node.inputs[0], 1 / divisor) if divisor else None
    return found if found is not None and found[1] and isfinite(found[1]) else None
