"""Every operator as a function: `ops.Conv(x, w, strides=[2, 2])`, `ops.ml.Scaler(x, ...)`."""

from typing import Any

from onnx_aa.api.eager import Namespace as _Namespace

_default = _Namespace("")
ml = _Namespace("ai.onnx.ml")
microsoft = _Namespace("com.microsoft")
preview = _Namespace("ai.onnx.preview")
training = _Namespace("ai.onnx.preview.training")


def __getattr__(op_type: str) -> Any:
    return globals().setdefault(op_type, getattr(_default, op_type))


def __dir__() -> list[str]:
    return [*dir(_default), "microsoft", "ml", "preview", "training"]
