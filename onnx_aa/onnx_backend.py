"""The `onnx.backend.base.Backend` interface, through which ONNX's own test runner drives us.

Keywords of `prepare` are options of `Session`. `backend=` chooses the library: by default NumPy
for the device "CPU" and torch for "CUDA".
"""

from onnx_aa.api.onnx_backend import OnnxBackend as _OnnxBackend

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

is_compatible = _OnnxBackend.is_compatible
prepare = _OnnxBackend.prepare
run_model = _OnnxBackend.run_model
run_node = _OnnxBackend.run_node
supports_device = _OnnxBackend.supports_device
