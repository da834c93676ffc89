"""An evaluator for onnxscript's eager mode. Importing this needs onnxscript."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset18
from onnxscript.tensor import Tensor
from onnxscript.values import OnnxClosure, OnnxFunction, Op

from onnx_aa.api.eager import dispatch
from onnx_aa.api.reference.models import moved
from onnx_aa.api.session import backend_of_feeds
from onnx_aa.core import transfer
from onnx_aa.core.libraries import library_of
from onnx_aa.core.value_types import NUMPY_DTYPES, Array, element_type
from onnx_aa.dispatch import registry
from onnx_aa.dispatch.parameters import Role

_ON_HOST = (Role.HOST, Role.CONDITION)


class _AnyTensor(Tensor):
    """onnxscript's own holds only NumPy arrays."""

    def __init__(self, array: Array) -> None:
        super().__init__(None)
        self._array = array

    @property
    def value(self) -> Array:
        return self._array

    @property
    def dtype(self) -> np.dtype[Any]:
        return NUMPY_DTYPES[element_type(transfer.type_of(self._array))]

    def __getitem__(self, index: Any) -> Any:
        """Scalars go first, because onnxscript would drop their axes in NumPy."""
        result: Any = self
        rest = list(index if isinstance(index, tuple) else [index])
        for axis in reversed(range(len(rest))):
            if isinstance(rest[axis], int) or getattr(rest[axis], "is_scalar", False):
                result = opset18.Gather(result, rest.pop(axis), axis=axis)
        return Tensor.__getitem__(result, tuple(rest))  # type: ignore[no-untyped-call]


class Evaluator:
    """Follows the protocol `onnxscript.evaluator.Evaluator`."""

    def eval_op(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        domain, version = op.opset.domain, op.opset.version
        operator, inputs = registry.resolve(op.name, domain, version), _unwrap(list(args))
        backend = backend_of_feeds(inputs)
        for index, x in enumerate(inputs):  # Constants are NumPy's.
            inputs[index] = x if operator.role(index) in _ON_HOST else moved(backend, x)
        attributes = {
            name: _body(value) if isinstance(value, OnnxClosure) else _unwrap(value)
            for name, value in kwargs.items()
        }
        # As with onnxscript's own evaluators, an operator gives all of its outputs.
        formals = operator.signature.outputs
        count = None if formals[-1].variadic else len(formals)
        count = 1 if op.name == "BatchNormalization" and not kwargs.get("training_mode") else count
        results = dispatch(
            op.name, *inputs, domain=domain, opset=version, outputs=count, **attributes
        )
        return _wrap(results)

    def eval_function(
        self, function: OnnxFunction[Any, Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Arrays give arrays. Within a script, onnxscript's tensors give its tensors."""
        call = inspect.signature(function.function).bind(*args, **kwargs)
        formals = function.op_signature.params if function.op_signature else ()
        inputs = {x.name for x in formals if isinstance(x, ir.schemas.Parameter)}
        given = {name: x for name, x in call.arguments.items() if name in inputs}
        call.arguments.update({name: _wrap(x) for name, x in given.items()})
        results = function.function(*call.args, **call.kwargs)
        return _unwrap(results) if _has_array(list(given.values())) else results


def _body(closure: OnnxClosure) -> Any:
    return lambda *inputs: _unwrap(closure.function(*_wrap(inputs)))


def _has_array(x: Any) -> bool:
    return any(map(_has_array, x)) if isinstance(x, list | tuple) else bool(library_of(x))


def _wrap(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(map(_wrap, x))
    x = np.asarray(x) if isinstance(x, int | float | np.generic) else x
    return _AnyTensor(x) if library_of(x) else x


def _unwrap(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(map(_unwrap, x))
    return x.value if isinstance(x, Tensor) else x
