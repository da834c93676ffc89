"""An ONNX interpreter that runs in your own array library."""

from importlib.metadata import version as _version

from onnx_aa import ops, testing
from onnx_aa.api.dask import map_batches
from onnx_aa.api.eager import EagerContext, dispatch
from onnx_aa.api.eager.call import opset, use
from onnx_aa.api.onnxruntime import install_as_onnxruntime
from onnx_aa.api.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    enable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from onnx_aa.api.onnxruntime.session import InferenceSession, ModelMetadata, NodeArg
from onnx_aa.api.onnxruntime.values import IOBinding, OrtValue
from onnx_aa.api.reference import ReferenceEvaluator, onnxscript_evaluator
from onnx_aa.api.session import Session
from onnx_aa.api.source import to_source
from onnx_aa.api.training.function import to_function, to_torch
from onnx_aa.api.training.save import save
from onnx_aa.core.backend import Backend, Library
from onnx_aa.core.context import Context
from onnx_aa.core.errors import (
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
from onnx_aa.core.libraries import available_backends, get_backend
from onnx_aa.core.limits import Limits
from onnx_aa.core.transfer import to_numpy
from onnx_aa.core.value_types import Array
from onnx_aa.dispatch.registry import register_kernel
from onnx_aa.research.comparison import compare
from onnx_aa.research.comparison.shrinking import shrink
from onnx_aa.research.diff import diff
from onnx_aa.research.equivalence import equivalent
from onnx_aa.research.precision import find_precision
from onnx_aa.research.trace import trace

__version__ = _version("onnx-aa")

__all__ = [
    "Array",
    "Backend",
    "Context",
    "DeviceInitError",
    "DispatchError",
    "EagerContext",
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "FallbackWarning",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgumentError",
    "InvalidModelError",
    "InvalidOutputCountError",
    "Library",
    "LimitError",
    "Limits",
    "ModelMetadata",
    "NoKernelError",
    "NodeArg",
    "OrtValue",
    "ReferenceEvaluator",
    "RunOptions",
    "Session",
    "SessionOptions",
    "available_backends",
    "compare",
    "diff",
    "disable_telemetry_events",
    "dispatch",
    "enable_telemetry_events",
    "equivalent",
    "find_precision",
    "get_all_providers",
    "get_available_providers",
    "get_backend",
    "get_device",
    "install_as_onnxruntime",
    "map_batches",
    "onnxscript_evaluator",
    "ops",
    "opset",
    "preload_dlls",
    "register_kernel",
    "save",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
    "shrink",
    "testing",
    "to_function",
    "to_numpy",
    "to_source",
    "to_torch",
    "trace",
    "use",
]
