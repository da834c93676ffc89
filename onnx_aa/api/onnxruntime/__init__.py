"""onnxruntime's names, so that a program or a package that was written for it runs unchanged.

`install_as_onnxruntime` makes the modules that its clients import.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.api.onnxruntime import options, session, values
from onnx_aa.core import errors
from onnx_aa.core.libraries import get_backend
from onnx_aa.core.value_types import NUMPY_DTYPES, type_name

VERSION = "1.32.0"
"""The release whose interface and operators onnx_aa follows."""

_NAMES = """
    ExecutionMode ExecutionOrder GraphOptimizationLevel IOBinding InferenceSession ModelMetadata
    NodeArg OrtValue RunOptions SessionOptions disable_telemetry_events enable_telemetry_events
    get_all_providers get_available_providers get_device preload_dlls set_default_logger_severity
    set_default_logger_verbosity set_seed
"""
_EXCEPTIONS = {
    **dict.fromkeys(["Fail", "RuntimeException"], errors.Error),
    **dict.fromkeys(
        ["NoSuchFile", "NoModel", "InvalidProtobuf", "InvalidGraph"], errors.InvalidModelError
    ),
    "InvalidArgument": errors.InvalidArgumentError,
    "NotImplemented": errors.NoKernelError,
    "EngineError": errors.DispatchError,
    "EPFail": errors.DeviceInitError,
}
_TYPES = {type_name(type_): type_ for type_ in NUMPY_DTYPES}


def install_as_onnxruntime() -> None:
    """Make `import onnxruntime` give onnx_aa, in this process and from now on.

    Call it before you import the package that uses onnxruntime, which need not be installed.
    """
    defined = vars(options) | vars(values) | vars(session)
    public = {name: defined[name] for name in _NAMES.split()}
    contents: dict[str, dict[str, Any]] = {
        "": {**public, "__version__": VERSION, "get_version_string": lambda: VERSION},
        ".capi": {},
        ".capi.onnxruntime_pybind11_state": public | _EXCEPTIONS,
        ".capi._pybind_state": public | _EXCEPTIONS,
        ".capi.onnxruntime_inference_collection": public,
        ".transformers": {},
        ".transformers.io_binding_helper": {"TypeHelper": TypeHelper},
    }
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    for suffix, members in contents.items():
        name = f"onnxruntime{suffix}"
        sys.modules[name] = module = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(members)
        if suffix:
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, module)
    if not any(isinstance(finder, _Metadata) for finder in sys.meta_path):
        sys.meta_path.append(_Metadata())


class _Metadata(Distribution, MetaPathFinder):
    """Some clients ask `importlib.metadata` whether onnxruntime is installed."""

    def find_spec(self, *arguments: Any, **keywords: Any) -> None:
        return None

    def find_distributions(self, context: DistributionFinder.Context) -> Iterator[Distribution]:
        if context.name == "onnxruntime":
            yield self

    def read_text(self, filename: str) -> str | None:
        return f"Name: onnxruntime\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(path)


class TypeHelper:
    """Converts among the names of element types: onnxruntime's, ONNX's, NumPy's and torch's."""

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in _TYPES:
            raise errors.InvalidValueError(
                f'{ort_type!r} is no type of tensor. Give one such as "tensor(float)".'
            )
        return int(_TYPES[ort_type])

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        return NUMPY_DTYPES[DataType(TypeHelper.ort_type_to_onnx_type(ort_type))].type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        return getattr(get_backend("torch").xp, np.dtype(numpy_type).name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        return NUMPY_DTYPES[get_backend("torch").element_types[torch_type]].type

    @staticmethod
    def get_input_type(ort_session: session.InferenceSession, name: str) -> str | None:
        return {arg.name: arg.type for arg in ort_session.get_inputs()}[name]

    @staticmethod
    def get_output_type(ort_session: session.InferenceSession, name: str) -> str | None:
        return {arg.name: arg.type for arg in ort_session.get_outputs()}[name]

    @staticmethod
    def get_io_numpy_type_map(ort_session: session.InferenceSession) -> dict[str, Any]:
        args = [*ort_session.get_inputs(), *ort_session.get_outputs()]
        return {arg.name: TypeHelper.ort_type_to_numpy_type(str(arg.type)) for arg in args}
