"""An ONNX interpreter that runs in your own array library."""

from onnx_aa import ops
from onnx_aa.backend import Backend, Library
from onnx_aa.context import Context
from onnx_aa.dispatcher.eager import EagerContext, dispatch
from onnx_aa.dispatcher.registry import register_kernel
from onnx_aa.dispatcher.scopes import opset, use
from onnx_aa.errors import (
    DeviceInitError,
    DispatchError,
    Error,
    FallbackWarning,
    InvalidArgumentError,
    InvalidModelError,
    InvalidOutputCountError,
    LimitError,
    NoKernelError,
)
from onnx_aa.graph.session import Session
from onnx_aa.libraries import available_backends, get_backend
from onnx_aa.limits import Limits
from onnx_aa.transfer import to_numpy
from onnx_aa.value_types import Array

__all__ = [
    "Array",
    "Backend",
    "Context",
    "DeviceInitError",
    "DispatchError",
    "EagerContext",
    "Error",
    "FallbackWarning",
    "InvalidArgumentError",
    "InvalidModelError",
    "InvalidOutputCountError",
    "Library",
    "LimitError",
    "Limits",
    "NoKernelError",
    "Session",
    "available_backends",
    "dispatch",
    "get_backend",
    "ops",
    "opset",
    "register_kernel",
    "to_numpy",
    "use",
]
