"""DirectML, through torch-directml: torch on a device with few types and operations."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial
from typing import Any

from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import DeviceInitError
from onnx_aa.core.namespaces import with_nan_extremes

_TYPES = (
    DataType.BOOL,
    DataType.UINT8,
    DataType.INT8,
    DataType.INT16,
    DataType.INT32,
    DataType.INT64,
    DataType.FLOAT16,
    DataType.FLOAT,
)
"""Fixed, because a bfloat16 or complex tensor aborts the process. float64 depends on the GPU."""

_FROM_TORCH = (
    "clip",
    "erf",
    "gelu",
    "layer_norm",
    "linear",
    "matmul",
    "pad",
    "power",
    "relu",
    "sigmoid",
    "softmax",
)
"""The overrides of torch that stay within what DirectML has."""
_BY_RANK = {"conv": (4,), "conv_transpose": (4,), "resize": (4,), "max_pool": (3, 4)}
"""Those that do so for an input of these ranks."""

_GAPS = (
    "DirectML kernel is not implemented",
    "supported for DirectML",
    "operator for DirectML",
    "DirectML scatter doesn't allow",
    "torch-dml currently doesn't support",
    "does not support Double",
    "must be 4 or lower",
    "must be 4-dimensional",
)
"""Parts of the messages with which torch-directml refuses a valid operation."""


def start(device: Any) -> Backend:
    """`device` is an adapter's index or a part of its name, a torch device, or None."""
    try:
        import torch_directml
    except Exception as error:  # It loads drivers and asks for an adapter while it is imported.
        raise DeviceInitError(
            f"DirectML is not available: {error}. It needs Windows or WSL, a DirectX 12 GPU, and "
            "onnx-aa's `directml` extra."
        ) from error
    if not torch_directml.is_available():
        raise DeviceInitError(
            "DirectML finds no adapter. Install the driver of a DirectX 12 GPU, or choose another "
            "backend."
        )
    count = torch_directml.device_count()
    names = [torch_directml.device_name(index).rstrip("\0") for index in range(count)]
    index = torch_directml.default_device() if device is None else _adapter(str(device), names)
    return _backend(torch_directml.device(index))


def _adapter(device: str, names: list[str]) -> int:
    number = "0" if device == "privateuseone" else device.removeprefix("privateuseone:")
    if number.isdecimal() and int(number) < len(names):
        return int(number)
    # A short number is an index out of range. A long one may be a model, as in "4090".
    is_name = not number.lstrip("-").isdecimal() or len(number) > 2
    for index, name in enumerate(names):
        if is_name and device.casefold() in name.casefold():
            return index
    listed = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
    raise DeviceInitError(
        f"DirectML has no adapter {device!r}. Give the index, or a part of the name, of one of: "
        f"{listed}."
    )


@cache
def _backend(device: Any) -> Backend:
    """One object for each adapter, whether it is asked for by name or found from a tensor."""
    from onnx_aa_backends.directml import _missing
    from onnx_aa_backends.torch import describe_device

    _missing.register()
    base = describe_device(device)

    def is_unsupported(error: Exception) -> bool:
        return base.is_unsupported(error) or any(gap in str(error) for gap in _GAPS)

    def is_argument_error(error: Exception) -> bool:
        is_memory = "not enough GPU video memory" in str(error)
        return not is_memory and not is_unsupported(error) and base.is_argument_error(error)

    def for_rank(name: str, ctx: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        is_accepted = x.ndim in _BY_RANK[name]
        return base.overrides[name](ctx, x, *args, **kwargs) if is_accepted else NotImplemented

    own = {name: partial(for_rank, name) for name in _BY_RANK}
    return replace(
        base,
        name="directml",
        xp=with_nan_extremes(base.xp),
        dtypes={type_: base.dtypes[type_] for type_ in _TYPES},
        holds={},
        lacks=frozenset({"Det", "Inverse"}),
        overrides={name: base.overrides[name] for name in _FROM_TORCH} | own,
        is_unsupported=is_unsupported,
        is_argument_error=is_argument_error,
        # It has no call that waits, but a read does.
        wait=lambda results: base.download(base.xp.zeros(1, device=device)),
        compiler=None,
    )
