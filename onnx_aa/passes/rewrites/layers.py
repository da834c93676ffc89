"""Joins linear layers and convolutions with the sums and the activation that follow them."""

from __future__ import annotations

from operator import add

from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.passes.rewrites.draft import Node, Value, fuse, fused, renamed
from onnx_aa.passes.rewrites.matching import either_way, is_weight, scalar

LINEAR, CONV = fused("Linear"), fused("Conv")
ACTIVATIONS = ("Relu", "Clip", "Gelu", f"{MICROSOFT}.Gelu", "Swish", fused("Activation"))

_CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_GELUS = {"none": "gelu", None: "gelu", "tanh": "gelu_tanh"}


def linear_from_matmul(node: Node) -> None:
    x, weight = node.inputs
    if is_weight(weight) and (weight.tensor is None or len(weight.tensor.shape) == 2):
        fuse(node, [], "Linear", [x, weight, None, None], {})


def linear_from_gemm(node: Node) -> None:
    if node.attribute("alpha") == node.attribute("beta") == 1 and not node.attribute("transA"):
        attributes = {"transposed": node.attribute("transB"), "matrix_only": True}
        fuse(node, [], "Linear", [*node.inputs[:2], node.input(2), None], attributes)


def absorb_sum(node: Node) -> None:
    """A layer plus a bias, or plus a residual."""
    for y, addend in either_way(node):
        if (layer := _open_layer(y)) is None:
            continue
        op_type, (x, weight, bias, residual), attributes = _as_fused(layer)
        if residual is not None or (op_type == "Conv" and addend.tensor is not None):
            continue
        is_bias = op_type == "Linear" and bias is None and is_weight(addend)
        inputs = [x, weight, addend, None] if is_bias else [x, weight, bias, addend]
        if fuse(node, [layer], op_type, inputs, attributes, layer):
            return


def absorb_activation(node: Node) -> None:
    """A layer and its activation, with at most a Reshape between them."""
    activation, y = _activation_of(node), node.inputs[0]
    reshape = y.made_by("Reshape") if y.uses == 1 and node.op != "Clip" else None
    layer = _open_layer(y if reshape is None else reshape.inputs[0])
    if activation is None or layer is None or layer.graph is not node.graph:
        return
    if reshape is not None:
        if node.attribute("rank") or layer.outputs[0].uses != 1:
            return
        _swap(reshape, node)
        node = reshape
    op_type, inputs, attributes = _as_fused(layer)
    attributes = {**attributes, "activation": activation, "rank": node.attribute("rank")}
    fuse(node, [layer], op_type, inputs, attributes, layer)


def absorb_padding(node: Node) -> None:
    """A constant border of zeros, and the convolution that reads it, as Keras's models have."""
    pad = node.inputs[0].made_by("Pad")
    amounts = pad and _zero_border(pad)
    if pad is None or not amounts or node.attribute("auto_pad") not in (None, "NOTSET"):
        return
    op_type, inputs, attributes = _as_fused(node)
    own = node.attribute("pads") or (0,) * len(amounts)
    if len(own) == len(amounts) and min(own) >= 0:
        attributes["pads"] = tuple(map(add, own, amounts))
        fuse(node, [pad], op_type, [pad.inputs[0], *inputs[1:]], attributes)


def _zero_border(pad: Node) -> list[int] | None:
    """What a Pad adds, in the form of Conv's `pads`, if that is zeros along the spatial axes."""
    given, fill = pad.input(1), pad.input(2)
    if given is None:  # Before opset 11.
        amounts, is_zero = pad.attribute("pads"), not pad.attribute("value")
    else:
        is_list = given.tensor is not None and len(given.tensor.shape) == 1
        amounts = given.tensor.numpy().tolist() if is_list else None  # type: ignore[union-attr]
        is_zero = fill is None or (scalar(fill) == 0 and len(fill.tensor.shape) < 2)  # type: ignore[union-attr]
    if not (amounts and is_zero and pad.attribute("mode") == "constant") or pad.input(3):
        return None
    rank, is_odd = divmod(len(amounts), 2)
    if is_odd or min(amounts) < 0 or any(amounts[:2]) or any(amounts[rank : rank + 2]):
        return None
    return [*amounts[2:rank], *amounts[rank + 2 :]]


def conv_attributes(conv: Node) -> dict[str, object]:
    return {name: conv.attribute(name) for name in _CONV_ATTRIBUTES}


def _open_layer(y: Value) -> Node | None:
    """The layer that makes a value, if it has no activation yet."""
    layer = y.made_by("Conv", CONV, LINEAR)
    return None if layer is None or layer.attribute("activation") else layer


def _as_fused(layer: Node) -> tuple[str, list[Value | None], dict[str, object]]:
    """The operator, inputs and attributes of the fused node that equals a layer."""
    inputs = [layer.input(index) for index in range(4)]
    if layer.op == "Conv":
        return "Conv", inputs, conv_attributes(layer)
    return "Conv" if layer.op == CONV else "Linear", inputs, dict(layer.changed)


def _activation_of(node: Node) -> str | None:
    if node.op == "Relu":
        return "relu"
    if node.op == "Clip":
        bounds = [node.attribute("min"), node.attribute("max")]  # Before opset 11.
        if len(node.inputs) == 3 and all(node.inputs):
            bounds = [
                scalar(v) if v.tensor and len(v.tensor.shape) < 2 else None for v in node.inputs[1:]
            ]
        return "relu6" if bounds == [0, 6] else None
    if node.op == "Swish":
        return "silu" if node.attribute("alpha") == 1 else None
    return node.attribute("activation") or _GELUS.get(node.attribute("approximate"))


def _swap(reshape: Node, activation: Node) -> None:
    """Let the first node activate and the second reshape. The values keep their places."""
    (y, *shape), reshaped = reshape.inputs, reshape.outputs[0]
    for name in ("source", "call", "op", "changed"):
        first, second = getattr(reshape, name), getattr(activation, name)
        setattr(reshape, name, second)
        setattr(activation, name, first)
    reshape.inputs, activation.inputs = [y], [reshaped, *shape]
    # A spelt-out activation's parts still read and make the values of its old place.
    reshape.parts = renamed(activation.parts, {reshaped: y, activation.outputs[0]: reshaped})
    activation.parts = ()
