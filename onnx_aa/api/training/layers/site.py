"""A place in a graph where a layer is called."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnx_aa.api.training.layers.tensors import Tensor


@dataclass(eq=False)
class Site:
    kind: str
    """The name of the layer's class in `torch.nn`, whose names the next two use too."""
    arguments: dict[str, Any]
    tensors: dict[str, Tensor]
    node: ir.Node
    """The node whose name tells where the layer was."""
    x: ir.Value
    y: ir.Value
    call: str = "Layer"
    """The operator of `calls` that goes between `x` and `y`, with these attributes."""
    attributes: dict[str, Any] = field(default_factory=dict)
    bias_sum: tuple[ir.Node, int] | None = None
    """A later Add that the layer does itself, and the position of its other operand."""
    quantized_by: ir.Node | None = None
    """The DynamicQuantizeLinear whose results, dequantised, stand for `x`."""
    rests: bool = False
    """The layer has a training mode, but was exported for inference."""

    @classmethod
    def at(cls, node: ir.Node, kind: str, tensors: dict[str, Tensor], **arguments: Any) -> Site:
        """For a node that makes its first output of its first input."""
        assert node.inputs[0] is not None
        return cls(kind, arguments, tensors, node, node.inputs[0], node.outputs[0])


def is_per_channel(shape: tuple[int, ...], channels: int, rank: int) -> bool:
    """Whether a tensor broadcasts along axis 1 of one of this rank."""
    return (1,) * (rank - len(shape)) + shape == (1, channels, *(1,) * (rank - 2))
