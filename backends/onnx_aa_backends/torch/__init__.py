"""torch, from 2.4 on, on any of its devices."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, Literal

import numpy as np
import torch
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import get_backend
from onnx_aa.core.run import current_run
from onnx_aa.core.symbols import is_zero
from onnx_aa.core.value_types import NUMPY_DTYPES, SMALL_FLOATS, HostArray, writable
from onnx_aa_backends._overrides import overrides_in
from onnx_aa_backends._prepacking import note_constant
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import FakeTensor, base_or_self
from onnx_aa_backends.torch.compiler import compiler_for
from onnx_aa_backends.torch.cuda import with_cuda_forms
from onnx_aa_backends.torch.exporting import around_run, read_symbols
from onnx_aa_backends.torch.gradients import (
    detach,
    differentiate_as,
    guard_gradient,
    may_differentiate,
    needs_gradient,
    straight_through,
)
from onnx_aa_backends.torch.layers import make_module
from onnx_aa_backends.torch.modes import is_recording, unmixed
from onnx_aa_backends.torch.namespace import xp

_CONSTANT = "_onnx_aa_constant"
"""Marks the memory of a tensor that later runs read again."""

_GAP = re.compile(
    r"(?i:not implemented for)|Unsupported \w+ padding mode"
    r"|\bMPS\b.*(?i:support|implemented)|(?i:support|implemented).*\bMPS\b"
)
"""How torch says that a device lacks something. MPS has a wording for each operation."""

_DTYPES = {
    type_: getattr(torch, dtype.name)
    for type_, dtype in NUMPY_DTYPES.items()
    if hasattr(torch, dtype.name) and type_ != DataType.STRING and type_.bitwidth >= 8
}
_HELD = {DataType.UINT16, DataType.UINT32, DataType.UINT64, *SMALL_FLOATS}
"""torch has tensors of these, but little arithmetic."""
_AS_BITS = {
    NUMPY_DTYPES[t]: dtype
    for t, dtype in _DTYPES.items()
    if t in {DataType.BFLOAT16, *SMALL_FLOATS}
}
"""The ml_dtypes types, which go to and from NumPy as integers."""
_FROM_BITS = {dtype: numpy_dtype for numpy_dtype, dtype in _AS_BITS.items()}


def start(device: Any) -> Backend:
    if str(device).startswith("privateuseone") and _is_directml_loaded():
        return get_backend("directml", device)
    # Allocating proves that the device is there, and gives "cuda" its index.
    with _untraced():
        device = torch.empty(0, device="cpu" if device is None else device).device
    return describe_device(device)


def describe_device(device: torch.device) -> Backend:
    lacking = {DataType.DOUBLE, DataType.COMPLEX128} if device.type == "mps" else set()
    is_cuda, overrides = device.type == "cuda", overrides_in(__name__)
    return Backend(
        name="torch",
        xp=xp,
        device=device,
        dtypes={t: dtype for t, dtype in _DTYPES.items() if t not in _HELD | lacking},
        holds={t: dtype for t, dtype in _DTYPES.items() if t in _HELD},
        upload=partial(_upload, device),
        upload_constant=lambda array: _constant(array, device),
        download=_download,
        overrides=with_cuda_forms(overrides) if is_cuda else overrides,
        on_cpu=device.type == "cpu",
        device_name=lambda: torch.cuda.get_device_name(device) if is_cuda else str(device),
        around_run=around_run,
        is_traced=is_traced,
        read_symbols=read_symbols,
        guard_gradient=partial(guard_gradient, is_traced),
        detach=detach,
        differentiate_as=differentiate_as,
        straight_through=straight_through,
        may_differentiate=may_differentiate,
        untraced=_untraced,
        release=_release,
        memory_of=_owner,
        refuse_later=_refuse_later,
        is_argument_error=_is_argument_error,
        is_unsupported=_is_unsupported,
        is_signal=_is_signal,
        needs_gradient=needs_gradient,
        wait=lambda results: _synchronize(device),
        mixes_floats=_private.is_autocast_enabled,
        unmixed=unmixed,
        gradient=lambda function, xs: torch.func.grad(lambda xs: function(*xs))(tuple(xs)),
        make_module=make_module,
        source_forms=lambda: import_module(f"{__name__}._source").FORMS,
        compiler=compiler_for(device),
    )


def _is_directml_loaded() -> bool:
    """Other plugins have the same device type, but only one of them can register its module."""
    module = getattr(sys.modules.get("torch_directml"), "PrivateUse1Module", None)
    return module is not None and getattr(torch, "privateuseone", None) is module


def is_traced(x: torch.Tensor) -> bool:
    while _private.is_grad_tracking(x):  # `torch.func.grad` hides no values.
        x = _private.unwrap_once(x)
    return _private.is_batched(x) or isinstance(x, FakeTensor) or x.is_meta or is_recording()


def _from_numpy(array: HostArray) -> torch.Tensor:
    if array.dtype in _AS_BITS:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_AS_BITS[array.dtype])
    # NumPy has two uint64 types that compare equal, and torch refuses the one called ulonglong.
    return torch.from_numpy(array.view(array.dtype.str))


def _upload(device: torch.device, array: HostArray) -> torch.Tensor:
    if (known := current_run().uploads) is None:
        # Else torch waits for all queued work. CUDA has read pageable memory when the call returns.
        return _from_numpy(np.array(array)).to(device, non_blocking=device.type == "cuda")
    if (key := (array.dtype, array.shape, array.tobytes())) not in known:
        with _untraced():
            known[key] = _from_numpy(np.array(array)).to(device)
    return known[key]  # type: ignore[no-any-return]


def _constant(array: HostArray, device: torch.device) -> torch.Tensor:
    # A transposed view of another weight stays a view.
    order: Literal["C", "F"] = "F" if array.ndim == 2 and array.flags.fnc else "C"
    # Sharing is safe: no kernel writes to an input, and `_release` copies what users get.
    tensor = _from_numpy(writable(np.require(array, requirements=[order, "A"]))).to(device)
    note_constant(base_or_self(tensor))
    setattr(_owner(tensor), _CONSTANT, True)
    return tensor


def _download(x: torch.Tensor) -> HostArray:
    with _private.without_transforms():
        while _private.is_grad_tracking(x):
            x = _private.unwrap_once(x)
        if x.dtype in _FROM_BITS:
            bits = x.detach().view(torch.int16 if x.element_size() == 2 else torch.int8)
            return bits.numpy(force=True).view(_FROM_BITS[x.dtype])
        return x.numpy(force=True)


@contextmanager
def _untraced() -> Iterator[None]:
    with (
        _private.without_dispatch_modes(),
        _private.without_transforms(),
        _private.without_jit_trace(),
        torch.inference_mode(False),
    ):
        yield


def _unwrapped(x: torch.Tensor) -> torch.Tensor:
    """The tensor behind those of `vmap` and `torch.func.grad`."""
    while _private.is_wrapped(x):
        x = _private.unwrap_once(x)
    return x


def _owner(x: torch.Tensor) -> Any:
    """What all views of a tensor have in common. Not every view knows its base."""
    x = _unwrapped(x) if _private.is_wrapped(x) else x
    if _private.has_storage(x):
        return x.untyped_storage()
    return base_or_self(x)


def _release(x: torch.Tensor, borrowed: Sequence[Any]) -> torch.Tensor:
    is_shared = borrowed or hasattr(_owner(x), _CONSTANT) or any(map(is_zero, x.stride()))
    return x.clone(memory_format=torch.contiguous_format) if is_shared else x


def _refuse_later(x: torch.Tensor, is_faulty: torch.Tensor, error: Error) -> torch.Tensor:
    is_faulty = _unwrapped(is_faulty)
    with _private.without_transforms():
        if is_traced(is_faulty):
            _private.assert_tensor(~(is_faulty.any() if is_faulty.ndim else is_faulty), str(error))
        elif is_faulty.any():  # `vmap` only hides its values.
            raise error
    return x


def _synchronize(device: torch.device) -> None:
    if device.type in ("cuda", "xpu"):
        getattr(torch, device.type).synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def _is_unsupported(error: Exception) -> bool:
    is_gap = isinstance(error, RuntimeError | TypeError) and bool(_GAP.search(str(error)))
    return is_gap or isinstance(error, NotImplementedError)


def _is_signal(error: Exception) -> bool:
    """Those of checkpoints and of Dynamo, and any other of torch's that is of no standard kind."""
    class_ = type(error)
    if class_.__module__ in ("torch.utils.checkpoint", "torch._dynamo.exc"):
        return True
    return class_.__module__.startswith("torch.") and class_.__bases__ == (Exception,)


def _is_argument_error(error: Exception) -> bool:
    # torch raises RuntimeError for nearly everything, so the device's faults are picked out.
    faults = ("out of memory", "can't allocate", "CUDA", "cuDNN", "CUBLAS")
    if _is_unsupported(error) or any(fault in str(error) for fault in faults):
        return False
    return isinstance(error, RuntimeError | ValueError | IndexError | TypeError)
