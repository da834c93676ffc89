"""What the models share: rows of features in, transformed scores and labels out."""

from __future__ import annotations

from collections.abc import Callable
from math import pi

from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import (
    is_symbol,
    larger,
)
from onnx_aa.core.value_types import Array, DType, HostArray
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels.ml._attributes import Attributes, one_list

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order in which TreeEnsemble numbers them."""

_BLOCK = 2**22
"""How many elements an intermediate array of one block of rows may have."""


def as_rows(ctx: Context, x: Array) -> Array:
    """Features as a matrix, in which a vector is one row."""
    if x.ndim not in (1, 2):
        raise InvalidArgumentError(
            f'"X" has the shape {list(x.shape)}. Give it the shape [rows, features] or [features].'
        )
    return x if x.ndim == 2 else ctx.xp.expand_dims(x, axis=0)


def as_float(ctx: Context, x: Array) -> Array:
    """Integers as float32, and floats as they are."""
    is_float = ctx.type_of(x).is_floating_point()
    return x if is_float else ctx.xp.astype(x, ctx.dtype(DataType.FLOAT))


def in_blocks(ctx: Context, score: Callable[[Array], Array], rows: Array, width: int) -> Array:
    """`score(rows)` in bounded memory, where each row takes `width` intermediate elements."""
    count, step = rows.shape[0], larger(_BLOCK // larger(width, 1), 1)
    if is_symbol(count) or count <= step:
        return score(rows)
    starts = range(0, count, step)
    return ctx.xp.concat([score(rows[i : min(i + step, count), :]) for i in starts], axis=0)


def table(ctx: Context, name: str, build: Callable[[], HostArray], dtype: DType) -> Array:
    """An array that is made from attributes, and kept on the device."""
    return ctx.once((name, dtype), lambda: ctx.asarray(build(), dtype))


def class_labels(ctx: Context, attributes: Attributes) -> Array:
    def upload() -> Array:
        labels = one_list(attributes, "classlabels")
        if not labels.size:
            raise InvalidArgumentError(
                "its list of class labels is empty. Give one for each class."
            )
        return ctx.to_device(labels)

    return ctx.once("labels", upload)


def pick(ctx: Context, labels: Array, classes: Array) -> Array:
    """The labels of classes that are given by number or, where there are two, by a bool."""
    return ctx.primitives.take(labels, ctx.xp.astype(classes, ctx.index_dtype, copy=False), axis=0)


def transform(ctx: Context, scores: Array, post_transform: str) -> Array:
    check_choice("post_transform", post_transform, TRANSFORMS)
    xp = ctx.xp
    match post_transform:
        case "SOFTMAX":
            return ctx.primitives.softmax(scores, axis=1)
        case "SOFTMAX_ZERO":
            without_zeros = xp.where(xp.abs(scores) <= 1e-7, -xp.inf, scores)
            return ctx.primitives.softmax(without_zeros, axis=1)
        case "LOGISTIC":
            return ctx.primitives.sigmoid(scores)
        case "PROBIT":
            return _probit(ctx, scores)
    return scores


def two_classes(ctx: Context, score: Array, post_transform: str, *, is_margin: bool) -> Array:
    """Both columns of a binary classifier that scores only its second class, as in onnxruntime.

    The first class gets the opposite of a margin, or the complement of a probability.
    """
    is_margin = post_transform == "LOGISTIC" or (is_margin and post_transform != "PROBIT")
    scores = ctx.xp.concat([-score if is_margin else 1 - score, score], axis=1)
    if post_transform in ("SOFTMAX", "SOFTMAX_ZERO"):
        return scores
    return transform(ctx, scores, post_transform)


def _probit(ctx: Context, p: Array) -> Array:
    """Winitzki's approximation, as in onnxruntime, arranged to stay smooth around one half."""
    xp, a = ctx.xp, 0.147
    u = 2 * p - 1
    is_centre, is_end = u == 0, xp.abs(u) == 1
    square = xp.where(is_centre | is_end, 0.5, u * u)
    ratio = xp.where(is_centre, 1.0, -xp.log1p(-square) / square)
    log = ratio * u * u
    middle = -0.5 * log + 2 / (pi * a)  # On DirectML, a float less a tensor takes float64.
    y = u * xp.sqrt(2 * ratio / a / (middle + xp.sqrt(middle * middle + log / a)))
    return xp.where(is_end, xp.copysign(xp.full_like(u, xp.inf), u), y)
