"""Turns what went wrong in a call into one of our errors, which names the call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import DispatchError, Error, FallbackWarning, InvalidArgumentError
from onnx_aa.core.symbols import (
    has_symbols,
)
from onnx_aa.core.value_types import Value, element_type
from onnx_aa.dispatch.binder import Call

Fallback = Literal["warn", "allow", "error"]

_SYMBOLIC = (
    "Some of these sizes are symbolic, and the library may be unable to tell that they fit: give "
    "it their bounds or factors, or fixed sizes."
)


class ExplainedError(Error):
    """Carries an error that names its node already out through a fused node."""

    def __init__(self, error: Error) -> None:
        super().__init__(*error.args)
        self.error, self.__cause__ = error, error.__cause__


def explain(
    error: Exception, where: str, backend: Backend, call: Call | None, inputs: Sequence[Value]
) -> Error:
    """The error to raise for an exception from a kernel or from its array library."""
    if isinstance(error, ExplainedError):
        return error.error
    error = translate(error, backend, call, inputs)
    shapes = (getattr(x, "shape", ()) for x in inputs)
    if type(error) is InvalidArgumentError and any(map(has_symbols, shapes)):
        error.args = (f"{error} {_SYMBOLIC}",)
    error.locate(where)
    return error


def translate(
    error: Exception, backend: Backend, call: Call | None, inputs: Sequence[Value]
) -> Error:
    """The same, without the node's name."""
    # A FallbackWarning is raised where the user has turned warnings into errors.
    if isinstance(error, FallbackWarning) or backend.is_signal(error):
        raise error
    if not isinstance(error, Error):
        cause, given = error, "" if call is None else f" ({_describe_inputs(call, inputs)})"
        message = str(cause).strip().rstrip(".") or type(cause).__name__
        if backend.is_argument_error(cause):
            error = InvalidArgumentError(
                f"its inputs{given} and attributes do not fit together. {backend.name} says: "
                f"{message}. Check their shapes against the operator's definition."
            )
        else:
            error = DispatchError(
                f"{backend} failed on its inputs{given}: {message}. Try another backend or device."
            )
        error.__cause__ = cause
    return error


def _is_size(value: Value) -> bool:
    return all(isinstance(item, int) for item in (value if type(value) is tuple else [value]))


def _describe_inputs(call: Call, inputs: Sequence[Value]) -> str:
    parts = []
    for index, (type_, value) in enumerate(zip(call.input_types, inputs, strict=False)):
        if type_ is not None:
            name = call.operator.signature.input(index).name
            if index in call.constants:
                parts.append(f"{name} = {call.constants[index].tolist()!r:.80}")
            else:
                value = np.array(value) if _is_size(value) else value
                shape = list(value.shape) if hasattr(value, "shape") else ""
                parts.append(f"{name}: {element_type(type_).name.lower()}{shape}")
    return ", ".join(parts)
