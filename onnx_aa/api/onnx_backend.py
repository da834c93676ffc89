"""A session behind the interface of `onnx.backend.base`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper
from onnx.backend import base

from onnx_aa.api.session import Session
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.libraries import get_backend
from onnx_aa.core.transfer import to_numpy
from onnx_aa.dispatch.registry import canonical_domain, newest_opset

_RUNNER_KEYWORDS = ("rtol", "atol")
"""ONNX's runner hands a test's tolerances on to `prepare`."""


class PreparedModel(base.BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session
        self._inputs = [info.name for info in session.get_inputs()]
        self._results = base.namedtupledict("Outputs", [o.name for o in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a list or dict of inputs, or the only one. Results go by position or name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(self._inputs):
                raise InvalidArgumentError(
                    f"got {len(values)} inputs, but the model has {len(self._inputs)}. Give one "
                    f"for each of: {', '.join(self._inputs)}."
                )
            inputs = dict(zip(self._inputs, values, strict=True))
        return self._results(*to_numpy(self.session.run(None, inputs)))


class OnnxBackend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        options = {name: value for name, value in kwargs.items() if name not in _RUNNER_KEYWORDS}
        options["backend"] = _backend_for(device, options.get("backend"))
        return PreparedModel(Session(model, **options))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Always true: a model that cannot run must fail, with its reason, and not be skipped."""
        return True

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, at `opset_version=` or else the newest opset of its domain."""
        given = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) == len(given):
            inputs = dict(zip(given, inputs, strict=True))  # A node may read one value twice.
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(given)],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        domain = canonical_domain(node.domain)
        opset = kwargs.pop("opset_version", None) or newest_opset(domain)
        imports = [helper.make_opsetid(*i) for i in {"": newest_opset(""), domain: opset}.items()]
        model = helper.make_model(graph, opset_imports=imports)
        return cls.run_model(model, inputs, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            _backend_for(device, None)
        except Error:
            return False
        return True


def _backend_for(device: str, backend: str | Backend | None) -> Backend:
    if device.upper() == "CPU":
        return get_backend(backend or "numpy")
    return get_backend(backend or "torch", device.lower())
