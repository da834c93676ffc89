"""What follows a failed call: NumPy steps in, or one of our errors names the node."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import DispatchError, Error, FallbackWarning, InvalidArgumentError
from onnx_aa.core.limits import Limits
from onnx_aa.core.symbols import has_symbols
from onnx_aa.core.value_types import FLOATS, Value, element_type
from onnx_aa.dispatch.binder import Bound, Call, bind, host_for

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
    is_new = type(error) is InvalidArgumentError and not str(error).endswith(_SYMBOLIC)
    if is_new and any(map(has_symbols, shapes)):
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


_MAX_LISTED = 5


class Fallbacks:
    """The policy of one session or eager context, and what has fallen back under it."""

    def __init__(self, policy: Fallback = "allow") -> None:
        if policy not in get_args(Fallback):
            raise InvalidArgumentError(f"fallback={policy!r} is none of {get_args(Fallback)}.")
        self._policy = policy
        self._warned: set[str] = set()
        self._found: dict[tuple[str, str], str] = {}

    def report(self, reasons: Sequence[str]) -> None:
        """Warn once about, or refuse, calls that must run in NumPy."""
        if reasons and self._policy == "error":
            raise _forbidden(_listed(reasons))
        new = [reason for reason in reasons if reason not in self._warned]
        if new and self._policy == "warn":
            message = f"Running in NumPy on the CPU: {_listed(new)}."
            warnings.warn(message, FallbackWarning, stacklevel=4)
            self._warned.update(new)

    def permit(self, reason: str, cause: Exception | None = None) -> None:
        if self._policy == "error":
            raise _forbidden(reason) from cause

    def note(self, backend: Backend, where: str, reason: str) -> None:
        """Report a fallback that only running has shown. A node keeps its first reason."""
        self.report([f"{where}: {self._found.setdefault((str(backend), where), reason)}"])

    def found(self, backend: Backend) -> Mapping[str, str]:
        """The reasons of the fallbacks that running has shown, by node."""
        return {where: why for (on, where), why in self._found.copy().items() if on == str(backend)}


@dataclass
class Rescue:
    """What happens after a call's kernel has raised. A call that succeeds never comes here."""

    bound: Bound
    backend: Backend
    where: str
    limits: Limits
    fallbacks: Fallbacks

    def __call__(self, error: Exception, inputs: Sequence[Value]) -> Sequence[Value]:
        """The results from NumPy, on the device. Anything but a gap in the library is raised."""
        backend = self.backend
        if not self.applies(error):
            raise error
        reason = f"{backend} says: {_first_line(error)}"
        self.fallbacks.permit(reason, error)
        if any(
            backend.is_unreadable(x) or backend.needs_gradient(x)
            for x in transfer.device_arrays(inputs)
        ):
            raise cannot_leave(reason) from error
        try:
            results = self._run_on_host(inputs)
        except Exception as second:
            translated = translate(second, host_for(backend), self.bound.call, inputs)
            raise translated from translated.__cause__
        self.fallbacks.note(backend, self.where, reason)
        return results

    def applies(self, error: Exception) -> bool:
        # A user's kernel may be written for one library. The nodes of a body fall back one by one.
        call = self.bound.call
        is_portable = call.operator.is_built_in and not call.bodies
        return is_portable and not self.bound.backend.is_host and self.backend.is_unsupported(error)

    @cached_property
    def _on_host(self) -> Bound:
        return bind(self.bound.call, host_for(self.backend), self.limits)

    def _run_on_host(self, inputs: Sequence[Value]) -> list[Value]:
        backend, bound = self.backend, self._on_host
        values = [
            x if type_ is None else transfer.to_host(backend, x, type_)
            for x, type_ in zip(inputs, bound.call.input_types, strict=True)
        ]
        results = bound.run(*values)
        return [transfer.to_device(backend, y, bound.output_type(i)) for i, y in enumerate(results)]


def cuts_gradients(bound: Bound) -> bool:
    """Whether a call computes float tensors in NumPy, where no gradient can follow."""
    has_floats = any(type_ in FLOATS for type_ in bound.output_types)
    return has_floats and bound.fallback is not None


def check_gradients(backend: Backend, inputs: Sequence[Value], reason: str) -> None:
    if any(map(backend.needs_gradient, transfer.device_arrays(inputs))):
        raise cannot_leave(reason)


def cannot_leave(reason: str) -> DispatchError:
    return DispatchError(
        f"{reason}. It cannot run in NumPy instead, because its inputs are traced or need "
        "gradients. Choose another device, or run it without tracing and gradients."
    )


def _forbidden(reason: str) -> DispatchError:
    return DispatchError(
        f'{reason}. fallback="error" forbids running it in NumPy instead. Pass '
        'fallback="allow", or choose another backend.'
    )


def _first_line(error: Exception) -> str:
    # torch goes on to list every backend that has the operation.
    return str(error).strip().partition("\n")[0][:400].rstrip(".") or type(error).__name__


def _listed(reasons: Sequence[str]) -> str:
    rest = len(reasons) - _MAX_LISTED
    return "; ".join(reasons[:_MAX_LISTED]) + (f"; and {rest} more" if rest > 0 else "")
