"""Whether torch is doing more than computing: recording, transforming or differentiating."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.fx.experimental.proxy_tensor import get_innermost_proxy_mode

from onnx_aa.core.run import current_run
from onnx_aa_backends.torch import _private
from onnx_aa_backends.torch._private import is_faking, is_forward_mode, is_jit_tracing

MODULES: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""Every module of `to_torch` by its `id`, which is how a graph that Dynamo records names it."""


def is_recording() -> bool:
    """Whether operations go into a graph, or are being tried out for one."""
    return is_faking() or is_jit_tracing() or get_innermost_proxy_mode() is not None


def is_plain_inference(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether only the values of a result matter, so that an opaque function may compute them."""
    is_transformed = (
        torch.compiler.is_compiling()
        or is_jit_tracing()
        or _private.count_dispatch_modes() > 0
        or _private.innermost_transform() is not None
        or _private.is_autocast_enabled()
        or torch.is_autocast_enabled("cpu")
        or is_forward_mode()
    )
    if is_transformed:
        return False
    for x in tensors:  # A generator would cost as much as a small operation.
        if x is not None and (x.is_meta or (x.requires_grad and torch.is_grad_enabled())):
            return False
    return True


def is_recorded_on_cpu(x: torch.Tensor) -> bool:
    """Whether a tensor stands in for one of a graph that Inductor may hand to oneDNN."""
    return is_faking() and x.is_cpu


def is_compiled() -> bool:
    """Whether operations go straight into the graph of a session with `compile=True`."""
    return current_run().is_compiling and is_faking() and _private.innermost_transform() is None


def is_for_inductor() -> bool:
    """Whether a session or `torch.compile` records, so that the graph runs on this processor."""
    if not is_faking():
        return False
    is_dynamos = torch.__version__ >= "2.9" and torch.compiler.is_compiling()
    return is_compiled() or (is_dynamos and not torch.compiler.is_exporting())


def is_inference(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether oneDNN's operators may be called: now, or from a session's compiled code."""
    return is_plain_inference(tensors) or is_compiled()


def stored(x: torch.Tensor) -> torch.Tensor:
    """The same values, which Inductor keeps in memory and in order, as all that `as_strided` reads.

    It would spell out an elementwise step for each use, so that a chain takes minutes to compile.
    """
    if not is_faking() or _private.innermost_transform() is not None:
        return x
    if is_compiled():
        dense = x.contiguous()
        return dense.as_strided(dense.shape, dense.stride())
    # An exported program may be fed other strides, and a backward pass may repeat this on a tensor
    # that Inductor gave other strides. One axis lies in one way only.
    flat = x.clone(memory_format=torch.contiguous_format).flatten()
    return flat.as_strided(flat.shape, (1,)).view(x.shape)


def unmixed(run: Callable[..., Any]) -> Callable[..., Any]:
    """The function with `torch.autocast` off, for a kernel whose results it would spoil."""

    def run_unmixed(*inputs: Any) -> Any:
        if not _private.is_autocast_enabled():
            return run(*inputs)
        with _private.without_autocast():
            return run(*inputs)

    return run_unmixed
