"""Recognises spelt-out formulas: activations, normalisations and attention."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import permutations, product
from math import isclose, isfinite, sqrt

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.value_types import HALVES
from onnx_aa.passes.rewrites.graph import MAX_CHAIN, Node, Value, all_nodes, are_constants, fused
from onnx_aa.primitives.activations import GELU_CUBIC, GELU_SCALE

Polynomial = dict[int, float]
"""Coefficients by power."""

_GELUS: dict[str, tuple[str, Polynomial]] = {
    "Erf": ("gelu", {1: sqrt(0.5)}),
    "Tanh": ("gelu_tanh", {1: GELU_SCALE, 3: GELU_SCALE * GELU_CUBIC}),
}
_MAX_DEPTH = 6
_HIDING = -1e9
"""A score of this or less leaves its key no weight beside any score that a model gives."""
LAYER_NORM, RMS_NORM = fused("LayerNorm"), fused("RMSNorm")


def gelu(node: Node) -> None:
    """0.5 * x * (1 + erf(x / √2)), or the same with tanh(√(2/π) * (x + 0.044715 * x³))."""
    whole = _Product.at(node)
    if len(whole.factors) != 2 or not _is_about(whole.coefficient, 0.5, node.outputs[0]):
        return
    for x, share in permutations(whole.factors):
        if (shifted := _shifted(share, *_GELUS)) is None or shifted[2] != 1:
            continue
        add, curve, _ = shifted
        activation, wanted = _GELUS[curve.op]
        parts = [*whole.nodes, add, curve]
        found = _polynomial(curve.inputs[0], x, parts, _MAX_DEPTH)
        if found is None or found.keys() != wanted.keys():
            continue
        if all(_is_about(found[power], wanted[power], x) for power in wanted):
            attributes = {"activation": activation, "rank": _rank_of_scalars(parts)}
            node.fuse(parts, "Activation", [x], attributes, curve)
            return


def silu(node: Node) -> None:
    """x * sigmoid(x)."""
    for x, share in node.either_way():
        sigmoid = share.made_by("Sigmoid")
        if sigmoid is not None and sigmoid.inputs[0] is x:
            node.fuse([sigmoid], "Activation", [x], {"activation": "silu", "rank": 0}, sigmoid)
            return


def whole_power(node: Node) -> None:
    """Pow with a small constant exponent, which libraries would compute through logarithms."""
    exponent = node.inputs[1].scalar
    if exponent is not None and exponent in (2, 3, 4):
        attributes = {"exponent": int(exponent), "rank": _rank_of_scalars([node])}
        node.fuse([], "WholePower", node.inputs[:1], attributes)


def _polynomial(value: Value, x: Value, parts: list[Node], depth: int) -> Polynomial | None:
    """A value as a polynomial in `x`, if it is one. The nodes that make it join `parts`."""
    if value is x:
        return {1: 1.0}
    if (number := value.scalar) is not None:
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
    number = node.inputs[1].scalar
    if node.op == "Div":
        return _multiply(left, {0: 1 / number}) if number else None
    square = _multiply(left, left)
    return square if number == 2 else _multiply(square, left) if number == 3 else None


def _multiply(left: Polynomial, right: Polynomial) -> Polynomial:
    terms: Polynomial = {}
    for (i, a), (j, b) in product(left.items(), right.items()):
        terms[i + j] = terms.get(i + j, 0) + a * b
    return terms


def rms_norm(node: Node) -> None:
    """x / sqrt(mean(x²) + epsilon)."""
    for x, variance, parts in _divisions_by_root(node):
        if (shifted := _shifted(variance, "ReduceMean")) is None:
            continue
        add, mean, epsilon = shifted
        square, axes = mean.inputs[0].made_by("Mul", "Pow"), _axes(mean)
        if not axes or square is None or square.inputs[0] is not x:
            continue
        if square.inputs[1] is x if square.op == "Mul" else square.inputs[1].scalar == 2:
            parts += [add, mean, square]
            rank = _rank_of_scalars([node, *parts])
            attributes = {"axes": axes, "epsilon": epsilon, "rank": rank}
            node.fuse(parts, "RMSNorm", [x, None, None], attributes, mean)
            return


def layer_norm(node: Node) -> None:
    """The RMS normalisation of x - mean(x)."""
    subtract = node.inputs[0].made_by("Sub")
    mean = subtract and subtract.inputs[1].made_by("ReduceMean")
    if subtract is None or mean is None or mean.inputs[0] is not subtract.inputs[0]:
        return
    if _axes(mean) == node.attribute("axes"):
        inputs = [mean.inputs[0], None, None]
        node.fuse([subtract, mean], "LayerNorm", inputs, node.operation.changed, mean)


def scale_and_bias(node: Node) -> None:
    """A normalisation times a weight, or a layer normalisation plus one."""
    for y, weight in node.either_way():
        norm = y.made_by(LAYER_NORM, RMS_NORM)
        if norm is None or not weight.is_weight:
            continue
        x, scale, bias = norm.inputs
        attributes = norm.operation.changed
        if node.op == "Mul" and scale is None and bias is None:
            node.fuse([norm], norm.op_type, [x, weight, None], attributes, norm)
        elif node.op == "Add" and bias is None:
            node.fuse([norm], norm.op_type, [x, scale, weight], attributes, norm)
        return


def unfused_sources(graph: ir.Graph) -> Iterator[ir.Node]:
    """The user's nodes on float16, except those of normalisations that surely run as one."""
    pending = [n.operation for n in all_nodes(graph) if n.outputs[0].dtype == DataType.FLOAT16]
    while pending:
        operation = pending.pop()
        if not operation.parts:
            yield operation.source
        # Axes that count from the front may turn out not to be the last ones.
        elif operation.op not in (LAYER_NORM, RMS_NORM) or max(operation.attribute("axes")) >= 0:
            pending += (part.operation for part in operation.parts)


def _divisions_by_root(node: Node) -> list[tuple[Value, Value, list[Node]]]:
    """Each way to read a node as x / sqrt(y): x, y and the nodes in between."""
    if node.op == "Div":
        root = node.inputs[1].made_by("Sqrt")
        return [] if root is None else [(node.inputs[0], root.inputs[0], [root])]
    found = []
    for x, factor in node.either_way():
        inverse = factor.made_by("Reciprocal", "Div", "Pow")
        if inverse is None:
            continue
        if inverse.op == "Pow":
            if inverse.inputs[1].scalar == -0.5:
                found.append((x, inverse.inputs[0], [inverse]))
            continue
        root = inverse.inputs[-1].made_by("Sqrt")
        if root is not None and (inverse.op == "Reciprocal" or inverse.inputs[0].scalar == 1):
            found.append((x, root.inputs[0], [inverse, root]))
    return found


def _axes(mean: Node) -> tuple[int, ...] | None:
    """A mean's constant axes, if it keeps them and they may be the last ones."""
    given = mean.input(1)
    axes = mean.attribute("axes") if given is None else given.constant_list
    if not mean.attribute("keepdims") or not axes or min(axes) < -len(axes):
        return None
    return tuple(sorted(axes))


def attention(node: Node) -> None:
    """softmax(scale * q @ k + mask) @ v. The pattern ends at the MatMul with the values."""
    weights, v = node.inputs
    weights, guard = _without_nan_guard(weights)
    rounding = weights.made_by("Cast")  # Halves often take their softmax in float32.
    softmax = (rounding.inputs[0] if rounding else weights).made_by("Softmax")
    if softmax is None or softmax.attribute("axis") < -1:
        return
    masked, casts = softmax.inputs[0], []
    if rounding is not None:
        upcast = masked.made_by("Cast") if masked.dtype == DataType.FLOAT else None
        if upcast is None or upcast.inputs[0].dtype != v.dtype or v.dtype not in HALVES:
            return
        masked, casts = upcast.inputs[0], [upcast, rounding]
    for scores, mask, bias, masking in _maskings(masked):
        after = _Product.of(scores, scalars_only=True)
        scores, divisor, dividing = _without_divisor(after.factors[0])
        if (matmul := scores.made_by("MatMul")) is None:
            continue
        q, k = (_Product.of(operand, scalars_only=True) for operand in matmul.inputs)
        scaling = [*after.nodes, *q.nodes, *k.nodes]
        attributes = {
            "scale": after.coefficient * q.coefficient * k.coefficient,
            "axis": softmax.attribute("axis"),
            "rank": _rank_of_scalars([*scaling, *masking, *guard]),
            "true_hides": any(n.op == "Where" and are_constants(n.inputs[1:2]) for n in masking),
            "clears_nan": bool(guard),
        }
        parts = [*scaling, matmul, *dividing, *masking, softmax, *casts, *guard]
        inputs = [q.factors[0], k.factors[0], v, mask, bias, divisor]
        if node.fuse(parts, "Attention", inputs, attributes, softmax):
            return


def _without_nan_guard(weights: Value) -> tuple[Value, list[Node]]:
    """Looks through Where(IsNaN(weights), 0, weights)."""
    if (where := weights.made_by("Where")) is not None:
        condition, fill, kept = where.inputs
        is_nan = condition.made_by("IsNaN")
        if is_nan is not None and is_nan.inputs[0] is kept and fill.scalar == 0:
            return kept, [where, is_nan]
    return weights, []


def _maskings(masked: Value) -> Iterator[tuple[Value, Value | None, Value | None, list[Node]]]:
    """Each way to read Softmax's input: scores, a mask, a bias, and the nodes that join them."""
    if (add := masked.made_by("Add")) is not None:
        for biased, mask in add.either_way():
            yield biased, mask, None, [add]
            if (inner := biased.made_by("Add")) is not None:
                for scores, bias in inner.either_way():
                    yield scores, mask, bias, [add, inner]
    elif (where := masked.made_by("Where")) is not None:
        condition, first, second = where.inputs
        pairs = [(first, second), (second, first)]
        yield from ((scores, condition, None, [where]) for scores, fill in pairs if _hides(fill))
    else:
        yield masked, None, None, []


def _hides(fill: Value) -> bool:
    number = fill.scalar
    assert fill.declared_type is not None
    return number is not None and number <= max(_HIDING, float(fill.declared_type.min))


def _without_divisor(scores: Value) -> tuple[Value, Value | None, list[Node]]:
    """Looks through a division by a computed value, as by the root of a size from Shape."""
    divide = scores.made_by("Div")
    return (scores, None, []) if divide is None else (divide.inputs[0], divide.inputs[1], [divide])


def _is_about(number: float, wanted: float, like: Value) -> bool:
    """Whether a number is the wanted one, but for a few roundings in the value's type."""
    assert like.declared_type is not None
    return isclose(number, wanted, rel_tol=2 * float(like.declared_type.eps))


def _rank_of_scalars(nodes: Iterable[Node]) -> int:
    """The rank to which the constant scalars of elementwise nodes would raise a smaller operand."""
    values = (v for node in nodes if node.op != "ReduceMean" for v in node.inputs if v is not None)
    tensors = (value.const_value for value in values if value.const_value is not None)
    return max((len(tensor.shape) for tensor in tensors if tensor.size == 1), default=0)


@dataclass
class _Product:
    """A value as a number times other values, however the multiplications are grouped."""

    coefficient: float = 1.0
    factors: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)

    @classmethod
    def of(cls, value: Value, *, scalars_only: bool = False) -> _Product:
        """Take apart a value that only one node uses. `scalars_only` leaves a single factor."""
        product = cls()
        product._take(value, MAX_CHAIN, scalars_only)
        return product

    @classmethod
    def at(cls, node: Node) -> _Product:
        """Take apart what a node makes, whoever uses it."""
        product = cls()
        product._open(node, MAX_CHAIN, scalars_only=False)
        return product

    def _take(self, value: Value, depth: int, scalars_only: bool) -> None:
        node = value.made_by("Mul", "Div") if depth and value.use_count == 1 else None
        if node is None or not self._open(node, depth, scalars_only):
            self.factors.append(value)

    def _open(self, node: Node, depth: int, scalars_only: bool) -> bool:
        if (scaled := _scaled(node)) is not None:
            operands: Sequence[Value] = [scaled[0]]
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
    for operand, constant in node.either_way() if node.op == "Mul" else [node.inputs]:
        if number := constant.scalar:
            factor = number if node.op == "Mul" else 1 / number
            return (operand, factor) if factor and isfinite(factor) else None
    return None


def _shifted(value: Value, *ops: str) -> tuple[Node, Node, float] | None:
    """The Add, the other node and the number, if a value is one of `ops` plus a constant."""
    if (add := value.made_by("Add")) is not None:
        for operand, constant in add.either_way():
            if (node := operand.made_by(*ops)) and (number := constant.scalar) is not None:
                return add, node, number
    return None
