"""Runs of a float32 model that round as a mixed one would, at a fraction of its cost."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from onnx_aa.api.session import Session
from onnx_aa.core.libraries import host
from onnx_aa.core.value_types import Value
from onnx_aa.passes.floats.formats import convert_floats
from onnx_aa.research.comparison.findings import error_between
from onnx_aa.research.precision.mixing import Mixer
from onnx_aa.research.watch import Watcher
from onnx_aa.runtime.plan import Step


class Rounded(Watcher):
    """Each node that is not kept rounds its inputs and its outputs."""

    def __init__(
        self,
        session: Session,
        mixer: Mixer,
        weights: dict[ir.Value, Value],
        keep: Collection[ir.Node] = (),
    ) -> None:
        super().__init__(session, host())
        self._mixer, self._weights, self._keep = mixer, weights, keep
        self._rounded: set[ir.Value] = set()

    def compute(self, step: Step, *inputs: Value) -> Sequence[Value]:
        node = step.node
        if node is None or node in self._keep or node not in self._mixer.narrowings:
            return step.run(*inputs)
        read, made = self._mixer.narrowings[node]
        given = (self._input(node.inputs[i], x) if i in read else x for i, x in enumerate(inputs))
        self._rounded.update(node.outputs[index] for index in made)
        return [self._round(y) if i in made else y for i, y in enumerate(step.run(*given))]

    def _input(self, value: ir.Value | None, x: Value) -> Value:
        if value is None or value in self._rounded:
            return x
        if value not in self._weights and (weight := self._mixer.weight(value)) is not None:
            self._weights[value] = weight.astype(np.float32)
        return self._weights[value] if value in self._weights else self._round(x)

    def _round(self, x: Value) -> Value:
        return convert_floats(x, self._mixer.target).astype(np.float32)


class OwnErrors(Rounded):
    """Each node tries the half type on exact inputs, and then hands on its exact results."""

    def __init__(self, session: Session, mixer: Mixer, weights: dict[ir.Value, Value]) -> None:
        super().__init__(session, mixer, weights)
        self.errors: dict[ir.Node, float] = {}

    def compute(self, step: Step, *inputs: Value) -> Sequence[Value]:
        exact = step.run(*inputs)
        if step.node is not None and step.node in self._mixer.narrowings:
            self.errors[step.node] = error_between(super().compute(step, *inputs), exact)
            self._rounded.clear()
        return exact
