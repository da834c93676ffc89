"""Where each node of a model runs, and why."""

from __future__ import annotations

from dataclasses import dataclass

from onnx_aa.core.libraries import host
from onnx_aa.load.nodes import node_name
from onnx_aa.runtime.lower import Lowering
from onnx_aa.runtime.plan import Kind


@dataclass(frozen=True)
class Placement:
    node: str
    op_type: str
    backend: str
    """The library and device that compute it, such as "torch:cuda:0" or "numpy"."""
    reason: str
    is_fallback: bool
    """It runs in NumPy because the chosen backend cannot run it."""


def placements(lowering: Lowering) -> list[Placement]:
    """One for each node that the outputs need, those of subgraphs included."""
    backend, found = lowering.backend, []
    seen_running = lowering.fallbacks.found(backend)
    for step in lowering.steps:
        assert step.node is not None
        fallback = step.fallback or seen_running.get(step.where)
        if fallback:
            where, reason = host(), fallback
        elif step.kind is Kind.SHAPE and not backend.is_host:
            where, reason = host(), "shape arithmetic stays on the host"
        else:
            where, reason = backend, "the chosen backend runs it"
        name, op_type = node_name(step.node), step.node.op_type
        found.append(Placement(name, op_type, str(where), reason, bool(fallback)))
    return found
