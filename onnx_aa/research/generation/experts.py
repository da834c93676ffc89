"""Recipes for mixtures of experts."""

from __future__ import annotations

from math import ceil

import numpy as np
from onnx_ir import DataType

from onnx_aa.kernels._kernel import MICROSOFT
from onnx_aa.research.generation.conversion import draw_scales
from onnx_aa.research.generation.draw import Draw, recipe


@recipe("MoE QMoE", domain=MICROSOFT)
def mixture_of_experts(d: Draw) -> None:
    tokens, count = d.shape(1, 2, empty=False), d.integer(1, 4)
    hidden, inner = d.pick((16, 32), (32, 16), (32, 32))
    routes = [int(np.prod(tokens)), count]
    d.tensors(-1, 1, input=[*tokens, hidden], router_probs=routes)
    d.set(k=d.integer(1, count), activation_type=d.pick("swiglu", d.pick("relu", "gelu", "silu")))
    d.flags("normalize_routing_weights")
    is_gated = d.get("activation_type") == "swiglu"
    if is_gated:
        d.set(swiglu_fusion=1)
        d.maybe(activation_alpha=1.75, activation_beta=1.0, swiglu_limit=0.5)
    if d.op_type == "QMoE":
        d.maybe(expert_weight_bits=d.pick(4, 8), block_size=16)
        d.tensors(0.25, 1, router_weights=routes)
    for name, shape in {"fc1": (inner * (1 + is_gated), hidden), "fc2": (hidden, inner)}.items():
        d.tensors(-1, 1, **{f"{name}_experts_bias": [count, shape[0]]})
        if d.op_type == "MoE":
            d.tensor(f"{name}_experts_weights", [count, *shape], -0.5, 0.5)
        else:
            _packed_weights(d, name, count, *shape)
    d.precision, d.slack = DataType.FLOAT, 8
    is_rounded = d.get("expert_weight_bits") == 8 and d.get("block_size")
    d.mark("whether activations are rounded to bytes", is_rounded)


def _packed_weights(d: Draw, name: str, count: int, outputs: int, inputs: int) -> None:
    bits, block = d.get("expert_weight_bits") or 4, d.get("block_size")
    grid = [count, outputs, inputs // block] if block else [count, outputs]
    d.tensor(f"{name}_experts_weights", [count, outputs, inputs * bits // 8], 0, 255)
    d.type(f"{name}_scales", [d.type(0)])
    draw_scales(d, f"{name}_scales", grid, -bits - 3)
    d.tensors(0, 255, **{f"{name}_zero_points": [*grid[:-1], ceil(grid[-1] * bits / 8)]})
