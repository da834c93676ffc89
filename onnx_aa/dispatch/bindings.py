"""Binds equal calls once. A large graph has few distinct ones, so it loads and runs faster."""

from __future__ import annotations

from collections.abc import Hashable

from onnx_aa.core.backend import Backend
from onnx_aa.core.limits import Limits
from onnx_aa.dispatch.attributes import freeze, is_long
from onnx_aa.dispatch.binder import Bound, Call, bind


class Bindings:
    def __init__(self) -> None:
        self._bound: dict[Hashable, Bound] = {}

    def bind(self, call: Call, backend: Backend, limits: Limits) -> Bound:
        if not _is_shareable(call):
            return bind(call, backend, limits)
        key = (
            (call.operator, backend, limits, call.num_outputs, call.omitted_outputs),
            tuple(call.input_types),
            freeze(call.attributes),
            freeze(call.constants),
        )
        if key not in self._bound:
            self._bound[key] = bind(call, backend, limits)
        return self._bound[key]


def _is_shareable(call: Call) -> bool:
    """A user's kernel may keep state in its context, and a random one does."""
    if call.bodies or not call.operator.is_built_in or call.operator.kernel.random:
        return False
    return not any(map(is_long, [*call.attributes.values(), *call.constants.values()]))
