"""What the `ai.onnx.ml` operators share: lists of attributes in, scores and labels out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import pi
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, DType, HostArray, Type
from onnx_aa.kernels._checks import check_choice

Attributes: TypeAlias = Mapping[str, Any]

_DTYPES = {"strings": object, "ints": np.int64, "int64s": np.int64, "floats": np.float32}


def floats(values: Sequence[float] | float) -> HostArray:
    """A float attribute as a model stores it, even if an eager call gave more digits."""
    return np.asarray(values, dtype=np.float32)


def one_list(attributes: Attributes, stem: str) -> HostArray:
    """The one list that is given among `<stem>_strings`, `<stem>_tensor` and their like."""
    given = [name for name in attributes if name.startswith(f"{stem}_")]
    names = [name for name in given if len(np.atleast_1d(attributes[name]))] or given[:1]
    if len(names) != 1:
        raise InvalidArgumentError(
            f'it needs exactly one of the "{stem}_*" attributes, but has '
            f"{' and '.join(names) or 'none'}. Give one."
        )
    return np.ravel(np.asarray(attributes[names[0]], _DTYPES.get(names[0].rpartition("_")[2])))


def list_type(values: HostArray) -> DataType:
    return DataType.STRING if values.dtype == object else DataType.from_numpy(values.dtype)


def label_type(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    return list_type(one_list(attributes, "classlabels"))


def check_length(name: str, values: Sequence[Any] | HostArray, *lengths: int, why: str) -> None:
    if len(values) not in lengths:
        wanted = " or ".join(map(str, dict.fromkeys(lengths)))
        raise InvalidArgumentError(f'"{name}" has {len(values)} values. Give it {wanted}: {why}.')


TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order in which TreeEnsemble numbers them."""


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


@primitive
def float_table(ctx: Context, values: Sequence[float], dtype: DType, *shape: int) -> Array:
    """A list of floats as an array of this shape. Without a shape, a single one is a scalar."""
    table = floats(values)
    return ctx.asarray(table.reshape(shape) if shape else table.squeeze(), dtype)


@primitive
def class_labels(ctx: Context, **attributes: Any) -> Array:
    """The one list of class labels among the attributes."""
    labels = one_list(attributes, "classlabels")
    if not labels.size:
        raise InvalidArgumentError("its list of class labels is empty. Give one for each class.")
    return ctx.to_device(labels)


def pick(ctx: Context, labels: Array, classes: Array) -> Array:
    """The labels of classes that are given by number or, where there are two, by a bool."""
    return ctx.primitives.take(labels, ctx.xp.astype(classes, ctx.index_dtype, copy=False), axis=0)


def transform(ctx: Context, scores: Array, post_transform: str) -> Array:
    """Apply `post_transform` to each row of scores. SOFTMAX_ZERO leaves zeros out."""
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
