"""Recognises spelt-out attention: softmax(scale * q @ k + mask) @ v."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_ir import DataType

from onnx_aa.passes.rewrites.draft import Node, Value, fuse
from onnx_aa.passes.rewrites.matching import Product, either_way, rank_of_scalars, scalar

_HIDING = -1e9
"""A score of this or less leaves its key no weight beside any score that a model gives."""


def attention(node: Node) -> None:
    """Starts from the MatMul with the values."""
    weights, v = node.inputs
    weights, guard = _without_nan_guard(weights)
    softmax = weights.made_by("Softmax")
    if softmax is None or softmax.attribute("axis") < -1:
        return
    for scores, mask, bias, masking in _maskings(softmax.inputs[0]):
        after = Product.of(scores, scalars_only=True)
        scores, divisor, dividing = _without_divisor(after.factors[0])
        if (matmul := scores.made_by("MatMul")) is None:
            continue
        q, k = (Product.of(operand, scalars_only=True) for operand in matmul.inputs)
        scaling = [*after.nodes, *q.nodes, *k.nodes]
        attributes = {
            "scale": after.coefficient * q.coefficient * k.coefficient,
            "axis": softmax.attribute("axis"),
            "rank": rank_of_scalars([*scaling, *masking, *guard]),
            "true_hides": any(n.op == "Where" and n.inputs[1].tensor is not None for n in masking),
            "clears_nan": bool(guard),
        }
        parts = [*scaling, matmul, *dividing, *masking, softmax, *guard]
        inputs = [q.factors[0], k.factors[0], v, mask, bias, divisor]
        if fuse(node, parts, "Attention", inputs, attributes, softmax):
            return


def _without_nan_guard(weights: Value) -> tuple[Value, list[Node]]:
    """Looks through Where(IsNaN(weights), 0, weights)."""
    if (where := weights.made_by("Where")) is not None:
        condition, fill, kept = where.inputs
        is_nan = condition.made_by("IsNaN")
        if is_nan is not None and is_nan.inputs[0] is kept and scalar(fill) == 0:
            return kept, [where, is_nan]
    return weights, []


def _maskings(masked: Value) -> Iterator[tuple[Value, Value | None, Value | None, list[Node]]]:
    """Each way to read Softmax's input: scores, a mask, a bias, and the nodes that join them."""
    if (add := masked.made_by("Add")) is not None:
        for biased, mask in either_way(add):
            yield biased, mask, None, [add]
            if (inner := biased.made_by("Add")) is not None:
                yield from (
                    (scores, mask, bias, [add, inner]) for scores, bias in either_way(inner)
                )
    elif (where := masked.made_by("Where")) is not None:
        condition, first, second = where.inputs
        pairs = [(first, second), (second, first)]
        yield from ((scores, condition, None, [where]) for scores, fill in pairs if _hides(fill))
    else:
        yield masked, None, None, []


def _hides(fill: Value) -> bool:
    number = scalar(fill)
    assert isinstance(fill.declared_type, DataType)
    return number is not None and number <= max(_HIDING, float(fill.declared_type.min))


def _without_divisor(scores: Value) -> tuple[Value, Value | None, list[Node]]:
    """Looks through a division by a computed value, as by the root of a size from Shape."""
    divide = scores.made_by("Div")
    return (scores, None, []) if divide is None else (divide.inputs[0], divide.inputs[1], [divide])
