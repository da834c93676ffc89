"""Recognises spelt-out GELU and SiLU, and small whole powers."""

from __future__ import annotations

from itertools import permutations, product
from math import sqrt

from onnx_aa.passes.rewrites.draft import Node, Value, fuse
from onnx_aa.passes.rewrites.matching import (
    Product,
    either_way,
    is_about,
    rank_of_scalars,
    scalar,
    with_scalar,
)
from onnx_aa.primitives.activations import GELU_CUBIC, GELU_SCALE

Polynomial = dict[int, float]
"""Coefficients by power."""

_GELUS: dict[str, tuple[str, Polynomial]] = {
    "Erf": ("gelu", {1: sqrt(0.5)}),
    "Tanh": ("gelu_tanh", {1: GELU_SCALE, 3: GELU_SCALE * GELU_CUBIC}),
}
_MAX_DEPTH = 6


def gelu(node: Node) -> None:
    """0.5 * x * (1 + erf(x / √2)), or the same with tanh(√(2/π) * (x + 0.044715 * x³))."""
    whole = Product.at(node)
    if len(whole.factors) != 2 or not is_about(whole.coefficient, 0.5, node.outputs[0]):
        return
    for x, share in permutations(whole.factors):
        add = share.made_by("Add")
        shifted = with_scalar(add) if add else None
        curve = shifted[0].made_by(*_GELUS) if shifted and shifted[1] == 1 else None
        if add is None or curve is None:
            continue
        activation, wanted = _GELUS[curve.op]
        parts = [*whole.nodes, add, curve]
        found = _polynomial(curve.inputs[0], x, parts, _MAX_DEPTH)
        if found is None or found.keys() != wanted.keys():
            continue
        if all(is_about(found[power], wanted[power], x) for power in wanted):
            attributes = {"activation": activation, "rank": rank_of_scalars(parts)}
            fuse(node, parts, "Activation", [x], attributes, curve)
            return


def silu(node: Node) -> None:
    """x * sigmoid(x)."""
    for x, share in either_way(node):
        sigmoid = share.made_by("Sigmoid")
        if sigmoid is not None and sigmoid.inputs[0] is x:
            fuse(node, [sigmoid], "Activation", [x], {"activation": "silu", "rank": 0}, sigmoid)
            return


def whole_power(node: Node) -> None:
    """Pow with a small constant exponent, which libraries would compute through logarithms."""
    exponent = scalar(node.inputs[1])
    if exponent is not None and exponent in (2, 3, 4):
        attributes = {"exponent": int(exponent), "rank": rank_of_scalars([node])}
        fuse(node, [], "WholePower", node.inputs[:1], attributes)


def _polynomial(value: Value, x: Value, parts: list[Node], depth: int) -> Polynomial | None:
    """A value as a polynomial in `x`, if it is one. The nodes that make it join `parts`."""
    if value is x:
        return {1: 1.0}
    if (number := scalar(value)) is not None:
        return {0: number}
    node = value.made_by("Add", "Mul", "Div", "Pow") if depth else None
    if node is None:
        return None
    parts.append(node)
    left, right = (_polynomial(operand, x, parts, depth - 1) for operand in node.inputs)
    if left is None or right is None:
        return None
    if node.op == "Add":
        return {power: left.get(power, 0) + right.get(power, 0) for power in {*left, *right}}
    if node.op == "Mul":
        return _multiply(left, right)
    number = scalar(node.inputs[1])
    if node.op == "Div":
        return _multiply(left, {0: 1 / number}) if number else None
    square = _multiply(left, left)
    return square if number == 2 else _multiply(square, left) if number == 3 else None


def _multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    terms: Polynomial = {}
    for (i, a), (j, b) in product(left.items(), right.items()):
        terms[i + j] = terms.get(i + j, 0) + a * b
    return terms
