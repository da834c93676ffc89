"""The nodes that call a layer. Pickled modules hold them, so their meaning never changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod

from onnx_aa.core.context import Context
from onnx_aa.core.errors import Error, InvalidModelError
from onnx_aa.core.run import current_run, running
from onnx_aa.core.value_types import Array
from onnx_aa.dispatch.registry import register_kernel

DOMAIN = "onnx_aa.layers"


class _LayerError(Error):
    """Carries an exception of the user's own layer or hook out of the run, as its cause."""


@contextmanager
def calling_layers(
    call: Callable[[Context, str, Array], Array], wants_gradients: bool
) -> Iterator[None]:
    """A scope in which `call(ctx, path, x)` runs the layers. What it raises arrives as it is."""
    try:
        # A repeated run would call the hooks, and update the statistics, a second time.
        with running(call_layer=call, layers_need_gradients=wants_gradients, may_assume=False):
            yield
    except _LayerError as error:
        cause = error.__cause__
        assert cause is not None
        cause.add_note(str(error))
        raise cause from cause.__cause__


def _layer(ctx: Context, x: Array, *, path: str) -> Array:
    if (call := current_run().call_layer) is None:
        raise InvalidModelError("only the module of `aa.to_torch` has this layer. Call that.")
    try:
        return call(ctx, path, x)
    except Exception as error:
        raise _LayerError(f'the layer "{path}" raised this.') from error


def _embedding(ctx: Context, x: Array, like: Array, *, path: str, count: int) -> Array:
    """`like` has the type of the result, which retyping changes as it does any constant's."""
    return _layer(ctx, ctx.xp.where(x < 0, x + count, x), path=path)


def _flattened(ctx: Context, x: Array, *, path: str) -> Array:
    """A layer that takes one axis after the channels, for a tensor of unknown rank."""
    rows = ctx.xp.reshape(x, (*x.shape[:2], prod(x.shape[2:])))
    return ctx.xp.reshape(_layer(ctx, rows, path=path), x.shape)


def _padded(ctx: Context, x: Array, *, path: str, pads: tuple[int, ...]) -> Array:
    """A convolution whose padding differs on the two sides."""
    sides = zip(pads[: x.ndim - 2], pads[x.ndim - 2 :], strict=True)
    return _layer(ctx, ctx.primitives.pad(x, [(0, 0), (0, 0), *sides]), path=path)


def _same_padded(
    ctx: Context,
    x: Array,
    *,
    path: str,
    strides: tuple[int, ...],
    spans: tuple[int, ...],
    upper: bool,
) -> Array:
    """A convolution with `auto_pad`. `spans` are the sizes of its dilated kernel."""
    axes = zip(x.shape[2:], strides, spans, strict=True)
    totals = [max(span - 1 - (size - 1) % stride, 0) for size, stride, span in axes]
    before = [total // 2 if upper else total - total // 2 for total in totals]
    after = [total - first for total, first in zip(totals, before, strict=True)]
    return _padded(ctx, x, path=path, pads=(*before, *after))


def _cropped(ctx: Context, x: Array, *, path: str, ends: tuple[int, ...]) -> Array:
    """A transposed convolution that loses more at the end of an axis than at its start."""
    y = _layer(ctx, x, path=path)
    return y[(..., *(slice(None, -end or None) for end in ends))]


# A layer may do anything, so no compiler or rewrite may take it for a pure function.
_register = partial(
    register_kernel, domain=DOMAIN, signature="X: T -> Y: T", halves=True, random=True
)
_register("Layer", _layer)
_register("Embedding", _embedding, signature="X: any, like: T -> Y: T")
_register("Flattened", _flattened)
_register("Padded", _padded)
_register("SamePadded", _same_padded)
_register("Cropped", _cropped)
