"""Rewrites that compute a new weight from constant ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from onnx_aa.core.value_types import HostArray
from onnx_aa.passes.rewrites.draft import Node, Value
from onnx_aa.passes.rewrites.folding import Folder
from onnx_aa.passes.rewrites.matching import either_way

Arrays = Sequence[HostArray] | None


def batch_norm_into_conv(folder: Folder, node: Node) -> None:
    conv, parameters = _constant_conv(node.inputs[0], node), node.inputs[1:]
    is_training = node.attribute("training_mode") or node.attribute("is_test") == 0
    if conv is None or is_training or len(node.outputs) > 1:
        return
    if all(value.tensor is not None for value in parameters):
        epsilon = node.attribute("epsilon")
        inputs = [conv.inputs[1], conv.input(2), *parameters]
        like = [conv.inputs[1], conv.inputs[1]]
        constants = folder.constants(
            (node.op, epsilon), inputs, partial(_normalized, epsilon), like
        )
        _become_conv(node, conv, constants)


def channel_constant_into_conv(folder: Folder, node: Node) -> None:
    """A convolution times, or plus, a constant for each channel."""
    for y, constant in either_way(node):
        conv = _constant_conv(y, node)
        if conv is not None and constant.tensor is not None:
            w, compute = conv.inputs[1], _scaled if node.op == "Mul" else _shifted
            constants = folder.constants(compute, [w, conv.input(2), constant], compute, [w, w])
            _become_conv(node, conv, constants)
            return


def transpose_gemm_weight(folder: Folder, node: Node) -> None:
    """Give Gemm a constant B as a transposed view, so that no run has to transpose it."""
    weight = node.inputs[1]
    if not node.attribute("transB") or weight.tensor is None or len(weight.tensor.shape) != 2:
        return
    if constants := folder.constants("transposed", [weight], lambda b: [b.T], [weight]):
        node.read([node.inputs[0], *constants, *node.inputs[2:]])
        node.changed = {"transB": 0}


def _constant_conv(y: Value, user: Node) -> Node | None:
    conv = y.made_by("Conv")
    if conv is None or y.uses != 1 or conv.graph is not user.graph:
        return None
    return conv if all(v is None or v.tensor is not None for v in conv.inputs[1:]) else None


def _become_conv(node: Node, conv: Node, constants: Sequence[Value] | None) -> None:
    if constants is not None:
        node.read([conv.inputs[0], *constants])
        node.source, node.call, node.op = conv.source, conv.call, conv.op


def _normalized(epsilon: float, w: HostArray, b: HostArray | None, *tables: HostArray) -> Arrays:
    if any(table.shape != w.shape[:1] for table in tables):
        return None
    scale, shift, mean, variance = (table.astype(np.float64) for table in tables)
    factor = scale / np.sqrt(variance + epsilon)
    return _affine(w, b, factor, shift - mean * factor)


def _scaled(w: HostArray, b: HostArray | None, factor: HostArray) -> Arrays:
    return _affine(w, b, factor.ravel(), None) if _is_per_channel(factor, w) else None


def _shifted(w: HostArray, b: HostArray | None, shift: HostArray) -> Arrays:
    return _affine(w, b, None, shift.ravel()) if _is_per_channel(shift, w) else None


def _is_per_channel(constant: HostArray, w: HostArray) -> bool:
    """Whether a constant varies along no axis of the convolution's result but its channels."""
    if constant.ndim > w.ndim:
        return False
    batch, channels, *sizes = (1,) * (w.ndim - constant.ndim) + constant.shape
    return {batch, *sizes} == {1} and channels in (1, w.shape[0])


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
