"""Recognises spelt-out RMS and layer normalisation."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnx_aa.passes.rewrites.draft import Draft, Node, Value, fuse, fused
from onnx_aa.passes.rewrites.matching import (
    either_way,
    is_weight,
    rank_of_scalars,
    scalar,
    with_scalar,
)

_NORMS = (fused("LayerNorm"), fused("RMSNorm"))


def rms_norm(node: Node) -> None:
    """x / sqrt(mean(x²) + epsilon)."""
    for x, variance, parts in _divisions_by_root(node):
        add = variance.made_by("Add")
        shifted = with_scalar(add) if add else None
        mean = shifted[0].made_by("ReduceMean") if shifted else None
        if add is None or shifted is None or mean is None:
            continue
        square, axes = mean.inputs[0].made_by("Mul", "Pow"), _axes(mean)
        if axes and square is not None and _squares(square, x):
            parts += [add, mean, square]
            attributes = {
                "axes": axes,
                "epsilon": shifted[1],
                "rank": rank_of_scalars([node, *parts]),
            }
            fuse(node, parts, "RMSNorm", [x, None, None], attributes, mean)
            return


def layer_norm(node: Node) -> None:
    """The RMS normalisation of x - mean(x)."""
    subtract = node.inputs[0].made_by("Sub")
    mean = subtract and subtract.inputs[1].made_by("ReduceMean")
    if subtract is None or mean is None or mean.inputs[0] is not subtract.inputs[0]:
        return
    if _axes(mean) == node.attribute("axes"):
        fuse(node, [subtract, mean], "LayerNorm", [mean.inputs[0], None, None], node.changed, mean)


def scale_and_bias(node: Node) -> None:
    """A normalisation times a weight, or a layer normalisation plus one."""
    for y, weight in either_way(node):
        norm = y.made_by(*_NORMS)
        if norm is None or not is_weight(weight):
            continue
        x, scale, bias = norm.inputs
        op_type = "LayerNorm" if norm.op == fused("LayerNorm") else "RMSNorm"
        if node.op == "Mul" and scale is None and bias is None:
            fuse(node, [norm], op_type, [x, weight, None], norm.changed, norm)
        elif node.op == "Add" and bias is None:
            fuse(node, [norm], op_type, [x, scale, weight], norm.changed, norm)
        return


def unfused_sources(draft: Draft) -> Iterator[ir.Node]:
    """The user's nodes on float16, except those of normalisations that surely run as one."""
    pending = [n for n in draft.all_nodes() if n.outputs[0].type == ir.DataType.FLOAT16]
    while pending:
        node = pending.pop()
        if not node.parts:
            yield node.source
        # Axes that count from the front may turn out not to be the last ones.
        elif node.op not in _NORMS or max(node.attribute("axes")) >= 0:
            pending += node.parts


def _divisions_by_root(node: Node) -> list[tuple[Value, Value, list[Node]]]:
    """Each way to read a node as x / sqrt(y): x, y and the nodes in between."""
    if node.op == "Div":
        root = node.inputs[1].made_by("Sqrt")
        return [] if root is None else [(node.inputs[0], root.inputs[0], [root])]
    found = []
    for x, factor in either_way(node):
        inverse = factor.made_by("Reciprocal", "Div", "Pow")
        if inverse is None:
            continue
        if inverse.op == "Pow":
            if scalar(inverse.inputs[1]) == -0.5:
                found.append((x, inverse.inputs[0], [inverse]))
            continue
        root = inverse.inputs[-1].made_by("Sqrt")
        if root is not None and (inverse.op == "Reciprocal" or scalar(inverse.inputs[0]) == 1):
            found.append((x, root.inputs[0], [inverse, root]))
    return found


def _squares(node: Node, x: Value) -> bool:
    base, other = node.inputs
    return base is x and (other is x if node.op == "Mul" else scalar(other) == 2)


def _axes(mean: Node) -> tuple[int, ...] | None:
    """A mean's constant axes, if it keeps them and they may be the last ones."""
    given = mean.input(1)
    if given is None:
        axes = mean.attribute("axes") or ()
    else:
        axes = (
            given.tensor.numpy().tolist() if given.tensor and len(given.tensor.shape) == 1 else ()
        )
    if not mean.attribute("keepdims") or not axes or min(axes) < -len(axes):
        return None
    return tuple(sorted(axes))
