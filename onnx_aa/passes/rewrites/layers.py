"""Fuses linear layers and convolutions with what follows them, or folds it into their weights."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import add

import numpy as np

from onnx_aa.core.value_types import HostArray
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.passes.rewrites.folding import Arrays, Folder
from onnx_aa.passes.rewrites.graph import Node, Value, are_constants, fused

LINEAR, CONV = fused("Linear"), fused("Conv")
ACTIVATIONS = ("Relu", "Clip", "Gelu", f"{MICROSOFT}.Gelu", "Swish", fused("Activation"))

_CONV_ATTRIBUTES = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
_GELUS = {"none": "gelu", None: "gelu", "tanh": "gelu_tanh"}


def linear_from_matmul(node: Node) -> None:
    x, weight = node.inputs
    if weight.is_weight and ((shape := weight.constant_shape) is None or len(shape) == 2):
        node.fuse([], "Linear", [x, weight, None, None], {})


def is_plain_gemm(node: Node) -> bool:
    """Whether a Gemm neither scales nor transposes its input."""
    return node.attribute("alpha") == node.attribute("beta") == 1 and not node.attribute("transA")


def linear_from_gemm(node: Node) -> None:
    if is_plain_gemm(node):
        attributes = {"transposed": node.attribute("transB"), "matrix_only": True}
        node.fuse([], "Linear", [*node.inputs[:2], node.input(2), None], attributes)


def absorb_sum(node: Node) -> None:
    """A layer plus a bias, or plus a residual."""
    for y, addend in node.either_way():
        if (layer := _open_layer(y)) is None:
            continue
        op_type, (x, weight, bias, residual), attributes = _as_fused(layer)
        if residual is not None or (op_type == "Conv" and addend.const_value is not None):
            continue
        is_bias = op_type == "Linear" and bias is None and addend.is_weight
        inputs = [x, weight, addend, None] if is_bias else [x, weight, bias, addend]
        if node.fuse([layer], op_type, inputs, attributes, layer):
            return


def absorb_activation(node: Node) -> None:
    """A layer and its activation, with at most a Reshape between them."""
    activation, y = _activation_of(node), node.inputs[0]
    reshape = y.made_by("Reshape") if y.use_count == 1 and node.op != "Clip" else None
    layer = _open_layer(y if reshape is None else reshape.inputs[0])
    if activation is None or layer is None or layer.graph is not node.graph:
        return
    if reshape is not None:
        if node.attribute("rank") or layer.outputs[0].use_count != 1:
            return
        _swap(reshape, node)
        node = reshape
    op_type, inputs, attributes = _as_fused(layer)
    attributes = {**attributes, "activation": activation, "rank": node.attribute("rank")}
    node.fuse([layer], op_type, inputs, attributes, layer)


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
        node.fuse([pad], op_type, [pad.inputs[0], *inputs[1:]], attributes)


def _zero_border(pad: Node) -> list[int] | None:
    """What a Pad adds, in the form of Conv's `pads`, if that is zeros along the spatial axes."""
    given, fill = pad.input(1), pad.input(2)
    if given is None:  # Before opset 11.
        amounts, is_zero = pad.attribute("pads"), not pad.attribute("value")
    else:
        amounts = given.constant_list
        is_zero = fill is None or _plain_scalar(fill) == 0
    if not (amounts and is_zero and pad.attribute("mode") == "constant") or pad.input(3):
        return None
    rank, is_odd = divmod(len(amounts), 2)
    if is_odd or min(amounts) < 0 or any(amounts[:2]) or any(amounts[rank : rank + 2]):
        return None
    return [*amounts[2:rank], *amounts[rank + 2 :]]


def _plain_scalar(value: Value) -> float | None:
    """The number in a constant that has only one, and a rank that Pad and Clip take."""
    return value.scalar if value.constant_shape in ((), (1,)) else None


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
    return layer.op_type, inputs, dict(layer.operation.changed)


def _activation_of(node: Node) -> str | None:
    if node.op == "Relu":
        return "relu"
    if node.op == "Clip":
        bounds = [node.attribute("min"), node.attribute("max")]  # Before opset 11.
        if len(node.inputs) == 3 and all(node.inputs):
            bounds = list(map(_plain_scalar, node.inputs[1:]))
        return "relu6" if bounds == [0, 6] else None
    if node.op == "Swish":
        return "silu" if node.attribute("alpha") == 1 else None
    return node.attribute("activation") or _GELUS.get(node.attribute("approximate"))


def _swap(reshape: Node, activation: Node) -> None:
    """Let the first node activate and the second reshape. The values keep their places."""
    (y, *shape), first, second = reshape.inputs, reshape.operation, activation.operation
    reshape.become(second)
    reshape.read([y])
    activation.become(first)
    activation.read([reshape.outputs[0], *shape])


def batch_norm_into_conv(folder: Folder, node: Node) -> None:
    conv, parameters = _constant_conv(node.inputs[0], node), node.inputs[1:]
    is_training = node.attribute("training_mode") or node.attribute("is_test") == 0
    if conv is None or is_training or len(node.outputs) > 1:
        return
    if are_constants(parameters):
        w, epsilon = conv.inputs[1], node.attribute("epsilon")
        inputs, compute = [w, conv.input(2), *parameters], partial(_normalized, epsilon)
        _become_conv(node, conv, folder.constants((node.op, epsilon), inputs, compute, [w, w]))


def channel_constant_into_conv(folder: Folder, node: Node) -> None:
    """A convolution times, or plus, a constant for each channel."""
    for y, constant in node.either_way():
        conv = _constant_conv(y, node)
        if conv is not None and constant.const_value is not None:
            w, compute = conv.inputs[1], partial(_per_channel, node.op)
            constants = folder.constants(node.op, [w, conv.input(2), constant], compute, [w, w])
            _become_conv(node, conv, constants)
            return


def transpose_gemm_weight(folder: Folder, node: Node) -> None:
    """Give Gemm a constant B as a transposed view, so that no run has to transpose it."""
    x, weight, *bias = node.inputs
    is_matrix = len(weight.constant_shape or ()) == 2
    if node.attribute("transB") and is_matrix and (constants := transposed(folder, weight)):
        node.read([x, *constants, *bias])
        node.change(transB=0)


def transposed(folder: Folder, weight: Value) -> list[Value] | None:
    return folder.constants("transposed", [weight], lambda w: [w.T], [weight])


def _constant_conv(y: Value, user: Node) -> Node | None:
    conv = y.made_by("Conv")
    if conv is None or y.use_count != 1 or conv.graph is not user.graph:
        return None
    return conv if are_constants(conv.inputs[1:]) else None


def _become_conv(node: Node, conv: Node, constants: Sequence[Value] | None) -> None:
    if constants is not None:
        node.read([conv.inputs[0], *constants])
        node.become(conv.operation)


def _normalized(epsilon: float, w: HostArray, b: HostArray | None, *tables: HostArray) -> Arrays:
    """The weight and bias of a convolution that includes a batch normalisation."""
    if any(table.shape != w.shape[:1] for table in tables):
        return None
    scale, shift, mean, variance = (table.astype(np.float64) for table in tables)
    factor = scale / np.sqrt(variance + epsilon)
    return _affine(w, b, factor, shift - mean * factor)


def _per_channel(op: str, w: HostArray, b: HostArray | None, constant: HostArray) -> Arrays:
    """The same for Mul or Add by a constant, if that varies along no axis but the channels."""
    batch, channels, *sizes = (1,) * (w.ndim - constant.ndim) + constant.shape
    if constant.ndim > w.ndim or {batch, *sizes} != {1} or channels not in (1, w.shape[0]):
        return None
    flat = constant.ravel()
    return _affine(w, b, flat, None) if op == "Mul" else _affine(w, b, None, flat)


def _affine(
    w: HostArray, b: HostArray | None, factor: HostArray | None, shift: HostArray | None
) -> Arrays:
    """The weight and bias that give `conv(x, w, b) * factor + shift`, if they are finite."""
    if b is not None and b.shape != w.shape[:1]:
        return None
    bias = np.zeros(w.shape[:1]) if b is None else b.astype(np.float64)
    if factor is not None:
        factor = factor.astype(np.float64)
        w = (w.astype(np.float64) * factor.reshape(-1, *(1,) * (w.ndim - 1))).astype(w.dtype)
        bias = bias * factor
    bias = (bias if shift is None else bias + shift.astype(np.float64)).astype(w.dtype)
    return [w, bias] if np.isfinite(w).all() and np.isfinite(bias).all() else None
