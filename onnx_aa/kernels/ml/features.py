"""Operators that select, join, fill and rescale numeric features."""

from __future__ import annotations

from collections.abc import Sequence
from math import isnan, prod

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.transfer import from_python
from onnx_aa.core.value_types import Array, HostArray
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import ML, kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.ml._attributes import check_length, floats
from onnx_aa.kernels.ml._scores import as_float, table


@kernel("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(ctx: Context, x: Array, y: Array) -> Array:
    xp = ctx.xp
    if not x.ndim:
        raise InvalidArgumentError('"X" is a scalar, which has no features. Give it an axis.')
    indices = checked_indices(ctx, xp.reshape(y, (-1,)), x.shape[-1], negative=False)
    # onnxruntime gives a vector's features as one row, and exported models expect that.
    return ctx.primitives.take(x if x.ndim > 1 else x[None, :], indices, axis=max(x.ndim - 1, 1))


@kernel("Binarizer", domain=ML)
def binarizer(ctx: Context, x: Array, threshold: float) -> Array:
    wide = x if ctx.input_types[0].is_floating_point() else ctx.xp.astype(x, ctx.widest_float)
    return ctx.xp.astype(wide > float(floats(threshold)), x.dtype)


@kernel("FeatureVectorizer", domain=ML)
def feature_vectorizer(
    ctx: Context, x: Sequence[Array], inputdimensions: tuple[int, ...] | None = None
) -> Array:
    xp, dtype = ctx.xp, ctx.dtype(DataType.FLOAT)
    shapes = [(p.shape[0], prod(p.shape[1:])) if p.ndim > 1 else (1, prod(p.shape)) for p in x]
    counts, sizes = zip(*shapes, strict=True)
    widths = sizes if inputdimensions is None else inputdimensions
    check_length("inputdimensions", widths, len(x), why="one for each input")
    if min(widths) < 0:
        raise InvalidArgumentError(f'"inputdimensions" is {list(widths)}. Give no negative size.')
    if len(set(counts)) > 1:
        raise InvalidArgumentError(
            f"its inputs have {list(counts)} rows. Give all the same number."
        )
    ctx.reserve((counts[0], sum(widths)), dtype)
    columns = []
    for part, (count, size), width in zip(x, shapes, widths, strict=True):
        # As in onnxruntime, an input is cut to its declared size, or filled up with zeros.
        columns.append(xp.astype(xp.reshape(part, (count, size))[:, : min(size, width)], dtype))
        if size < width:
            columns.append(xp.zeros((count, width - size), dtype=dtype, device=ctx.device))
    return xp.concat(columns, axis=1)


@kernel("Imputer", domain=ML)
def imputer(
    ctx: Context,
    x: Array,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: tuple[float, ...] = (),
    imputed_value_int64s: tuple[int, ...] = (),
) -> Array:
    xp, type_ = ctx.xp, ctx.type_of(x)
    if type_.is_floating_point():
        _check_per_feature("imputed_value_floats", imputed_value_floats, x)
        fill = table(ctx, "fill", lambda: _per_feature(imputed_value_floats), x.dtype)
        replaced = float(floats(replaced_value_float))
        return xp.where(xp.isnan(x) if isnan(replaced) else x == replaced, fill, x)
    _check_per_feature("imputed_value_int64s", imputed_value_int64s, x)
    fill = table(ctx, "fill", lambda: from_python(imputed_value_int64s, type_).squeeze(), x.dtype)
    if not type_.min <= replaced_value_int64 <= type_.max:
        return x
    return xp.where(x == replaced_value_int64, fill, x)


@kernel("Normalizer", domain=ML)
def normalizer(ctx: Context, x: Array, norm: str) -> Array:
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    check_shape("X", x, ["rows", "features"], ["features"])
    xp, x = ctx.xp, as_float(ctx, x)
    if not x.shape[-1]:  # An empty row has no maximum.
        return x
    if norm != "MAX":
        return ctx.primitives.unit_norm(x, x.ndim - 1, 1 if norm == "L1" else 2)[0]
    # Of magnitudes, as in scikit-learn. onnxruntime keeps their signs.
    peak = ctx.primitives.extreme(xp.abs(x), largest=True, axis=-1, keepdims=True)
    return xp.divide(x, xp.where(peak == 0, 1.0, peak))


@kernel("Scaler", domain=ML)
def scaler(
    ctx: Context, x: Array, offset: tuple[float, ...] = (0.0,), scale: tuple[float, ...] = (1.0,)
) -> Array:
    _check_per_feature("offset", offset, x)
    _check_per_feature("scale", scale, x)
    x = as_float(ctx, x)
    shifted = x - table(ctx, "offset", lambda: _per_feature(offset), x.dtype)
    return shifted * table(ctx, "scale", lambda: _per_feature(scale), x.dtype)


def _check_per_feature(name: str, values: Sequence[float], x: Array) -> None:
    why = 'one for each feature on the last axis of "X", or one for all'
    check_length(name, values, *x.shape[-1:], 1, why=why)


def _per_feature(values: Sequence[float]) -> HostArray:
    return np.squeeze(floats(values))  # A single value must not give a scalar input an axis.
