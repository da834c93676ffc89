"""Rewrites a graph into one that gives the same results sooner, on any backend.

`simplifier` makes a draft of what is needed, and on the way folds constants and drops no-ops and
repeated nodes, while `widening` turns float16 into float32. Sweeps over the draft then fuse
patterns, and `emit` makes it a graph again.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS
from onnx_aa.dispatch import registry
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.passes.rewrites import (
    activations,
    attention,
    layers,
    normalization,
    packed_weights,
    quantized,
    weights,
)
from onnx_aa.passes.rewrites.draft import Draft, Node, fused
from onnx_aa.passes.rewrites.emit import to_graph
from onnx_aa.passes.rewrites.folding import Folder
from onnx_aa.passes.rewrites.simplifier import Simplifier
from onnx_aa.passes.rewrites.widening import roots_of_squares
from onnx_aa.passes.survey import Survey

__all__ = ["Folder", "rewrite"]

Rule = tuple[Sequence[str], Callable[[Node], None]]
"""A rewrite, and the operators at which its pattern ends."""


def rewrite(
    survey: Survey,
    graph: ir.Graph,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    folder: Folder,
) -> ir.Graph:
    """A new graph between the values, which `survey` has just bound node for node."""

    def simplified(widened: Container[ir.Node] | None) -> Draft:
        draft = Simplifier(survey, folder, widened).copy(graph, inputs, outputs)
        draft.prune()
        for rules in _sweeps(folder):
            for node in draft.all_nodes():
                for ops, rule in rules:
                    if node.op in ops and node.outputs[0].type in FLOATS:
                        rule(node)
            draft.prune()
        return draft

    has_halves = DataType.FLOAT16 in survey.types.values()
    if not has_halves or registry.is_replaced("", "Cast", survey.kernels):
        return to_graph(simplified(()))
    if survey.backend.on_cpu:
        return to_graph(simplified(None))
    # Here float16 is faster, but a normalisation that runs node by node overflows in its squares.
    draft = simplified(())
    unsafe = roots_of_squares(graph).intersection(normalization.unfused_sources(draft))
    return to_graph(simplified(unsafe) if unsafe else draft)


def _sweeps(folder: Folder) -> list[list[Rule]]:
    """Larger patterns come first, or smaller ones would take their nodes."""
    quantized_layers: list[Rule] = [
        (quantized.LAYERS, partial(quantized.integer_layer, folder)),
        (["MatMul"], partial(packed_weights.block_linear, folder)),
    ]
    weights_and_formulas: list[Rule] = [
        (quantized.DEQUANTIZE, partial(quantized.fold_weight, folder)),
        (["BatchNormalization"], partial(weights.batch_norm_into_conv, folder)),
        (["Add", "Mul"], partial(weights.channel_constant_into_conv, folder)),
        (["Gemm"], partial(weights.transpose_gemm_weight, folder)),
        (["Mul", "Div"], activations.gelu),
        (["Mul"], activations.silu),
        (["Mul", "Div"], normalization.rms_norm),
        ([fused("RMSNorm")], normalization.layer_norm),
        (["Add", "Mul"], normalization.scale_and_bias),
        (["MatMul"], attention.attention),
    ]
    layers_and_powers: list[Rule] = [
        (["MatMul"], layers.linear_from_matmul),
        (["Gemm"], layers.linear_from_gemm),
        ([f"{MICROSOFT}.MatMulNBits"], partial(packed_weights.unpack_matmul_nbits, folder)),
        ([f"{MICROSOFT}.MatMulBnb4"], partial(packed_weights.unpack_matmul_bnb4, folder)),
        ([f"{MICROSOFT}.DynamicQuantizeLSTM"], partial(packed_weights.unpack_lstm, folder)),
        (["Mul"], quantized.scaled_integer_layer),
        (["Add"], quantized.absorb_bias),
        (["Add"], layers.absorb_sum),
        (layers.ACTIVATIONS, layers.absorb_activation),
        (["Pow"], activations.whole_power),
    ]
    return [
        quantized_layers,
        weights_and_formulas,
        layers_and_powers,
        [(["Conv", layers.CONV], layers.absorb_padding)],
    ]
