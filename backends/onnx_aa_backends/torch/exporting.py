"""What only `torch.export` needs. Above all, it follows sizes from data with unbacked symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import get_innermost_proxy_mode
from torch.overrides import TorchFunctionMode

from onnx_aa.core.context import Context
from onnx_aa.core.overrides import PRIMITIVES
from onnx_aa.core.value_types import Array
from onnx_aa.primitives.indexing import nonzero
from onnx_aa.tuned.networks import suppress_in_a_loop
from onnx_aa_backends._overrides import override
from onnx_aa_backends.torch import _private

_USUAL = 2**10
"""Stands for a size that depends on data, where a comparison needs an example."""


def is_exporting() -> bool:
    """`torch.compile` is left to break its graph at such a size, and to interpret the model."""
    return _private.is_faking() and torch.__version__ >= "2.9" and torch.compiler.is_exporting()


def read_symbols(x: Array) -> list[Any] | None:
    if not is_exporting() or not all(type(size) is int for size in x.shape):
        return None
    return [item.item() for item in x.long().flatten()]


def around_run(plan: object, run: Callable[[], Any]) -> Any:
    """An export gets an answer to each comparison of unbacked symbols, where torch would raise."""
    if not is_exporting():
        return run()
    with _private.deciding_unbacked(_decide), _ReadingConstantsOnce():
        return run()


class _ReadingConstantsOnce(TorchFunctionMode):
    """Inductor's freezing deletes a constant that is read twice, once one reader is folded."""

    def __init__(self) -> None:
        super().__init__()
        self._views: dict[int, tuple[Array, Array]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if get_innermost_proxy_mode() is not None and func.__name__ != "__get__":
            args, kwargs = _private.tree_map_only(torch.Tensor, self._view, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _view(self, x: Array) -> Array:
        if _private.is_fake(x) or x.is_meta:
            return x
        if id(x) not in self._views:
            with _private.without_dispatch_modes():
                own = x.detach()  # Another run in the same program reads another constant.
            self._views[id(x)] = x, torch.ops.aten.alias(own)
        return self._views[id(x)][1]


def _decide(condition: Any, ranges: Any) -> tuple[bool, bool]:
    """Whether a condition is taken to hold, and whether the program must check that.

    As torch does for other symbols, it is taken on trust that a size is not 0 or 1, since the
    general way serves those too. Any other two sizes are compared because they must agree.
    """
    symbols = condition.free_symbols
    usual = {s: min(max(_USUAL, ranges[s].lower), ranges[s].upper) for s in symbols}
    holds, relation = bool(condition.subs(usual)), getattr(condition, "rel_op", None)
    if relation not in ("==", "!="):
        return holds, True
    if any(side in (0, 1) for side in condition.args):
        return holds, holds == (relation == "==")
    return relation == "==", True


@override(nonzero)
def torch_nonzero(ctx: Context, mask: Array) -> Array:
    return torch.nonzero(mask).T if is_exporting() and mask.ndim else NotImplemented


@override(PRIMITIVES["suppress"])
def torch_suppress(
    ctx: Context, boxes: Array, scores: Array, limit: Any, *thresholds: Any
) -> Array:
    if not is_exporting():
        return NotImplemented
    trips = (
        np.int64(limit) if isinstance(limit, int) else scores.new_full((), limit, dtype=torch.long)
    )
    return suppress_in_a_loop(ctx, boxes.detach(), scores.detach(), trips, *thresholds)
