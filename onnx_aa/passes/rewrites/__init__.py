"""Rewrites a graph into one that gives the same results sooner, on any backend.

`simplifier` copies what is needed, and on the way folds constants and drops no-ops and repeated
nodes, while `upcast` turns float16 into float32. Sweeps over the copy then fuse patterns.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.value_types import FLOATS
from onnx_aa.dispatch import registry
from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.passes.rewrites import formulas, layers, quantized
from onnx_aa.passes.rewrites.folding import Folder
from onnx_aa.passes.rewrites.graph import Node, all_nodes, remove_dead_nodes
from onnx_aa.passes.rewrites.simplifier import Simplifier
from onnx_aa.passes.rewrites.upcast import roots_of_squares
from onnx_aa.passes.survey import Survey

__all__ = ["NORMALIZATIONS", "Folder", "rewrite", "sweep"]

Rule = tuple[Sequence[str], Callable[[Node], None]]
"""A rewrite, and the operators at which its pattern ends."""
NORMALIZATIONS: list[Rule] = [
    (["Mul", "Div"], formulas.rms_norm),
    ([formulas.RMS_NORM], formulas.layer_norm),
    (["Add", "Mul"], formulas.scale_and_bias),
]


def rewrite(
    survey: Survey,
    graph: ir.Graph,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    folder: Folder,
) -> ir.Graph:
    """A new graph between the values, which `survey` has just bound node for node."""

    def simplified(upcast: Container[ir.Node] | None) -> ir.Graph:
        copy = Simplifier(survey, folder, upcast).run(graph, inputs, outputs)
        for rules in _sweeps(folder):
            sweep(copy, rules)
        return copy

    has_halves = DataType.FLOAT16 in survey.types.values()
    if not has_halves or registry.is_replaced("", "Cast", survey.kernels):
        return simplified(())
    if survey.backend.on_cpu:
        return simplified(None)
    # Here float16 is faster, but a normalisation that runs node by node overflows in its squares.
    copy = simplified(())
    unsafe = roots_of_squares(graph).intersection(formulas.unfused_sources(copy))
    return simplified(unsafe) if unsafe else copy


def sweep(graph: ir.Graph, rules: Sequence[Rule]) -> None:
    """Offer each node that makes floats to the rules for its operator."""
    offered = {op for ops, _ in rules for op in ops}
    for node in all_nodes(graph):
        for ops, rule in rules if node.op in offered else ():
            if node.op in ops and node.outputs[0].dtype in FLOATS:
                rule(node)
    remove_dead_nodes(graph)


def _sweeps(folder: Folder) -> list[list[Rule]]:
    """Larger patterns come first, or smaller ones would take their nodes."""
    quantized_layers: list[Rule] = [
        (quantized.LAYERS, partial(quantized.integer_layer, folder)),
        (["MatMul"], partial(quantized.block_linear, folder)),
    ]
    weights_and_formulas: list[Rule] = [
        (quantized.DEQUANTIZE, partial(quantized.fold_weight, folder)),
        (["BatchNormalization"], partial(layers.batch_norm_into_conv, folder)),
        (["Add", "Mul"], partial(layers.channel_constant_into_conv, folder)),
        (["Gemm"], partial(layers.transpose_gemm_weight, folder)),
        (["Mul", "Div"], formulas.gelu),
        (["Mul"], formulas.silu),
        *NORMALIZATIONS,
        (["MatMul"], formulas.attention),
    ]
    layers_and_powers: list[Rule] = [
        (["MatMul"], layers.linear_from_matmul),
        (["Gemm"], layers.linear_from_gemm),
        ([f"{MICROSOFT}.MatMulNBits"], partial(quantized.unpack_matmul_nbits, folder)),
        ([f"{MICROSOFT}.MatMulBnb4"], partial(quantized.unpack_matmul_bnb4, folder)),
        ([f"{MICROSOFT}.DynamicQuantizeLSTM"], partial(quantized.unpack_lstm, folder)),
        (["Mul"], quantized.scaled_integer_layer),
        (["Add"], quantized.absorb_bias),
        (["Add"], layers.absorb_sum),
        (layers.ACTIVATIONS, layers.absorb_activation),
        (["Pow"], formulas.whole_power),
    ]
    padding: list[Rule] = [(["Conv", layers.CONV], layers.absorb_padding)]
    return [quantized_layers, weights_and_formulas, layers_and_powers, padding]
