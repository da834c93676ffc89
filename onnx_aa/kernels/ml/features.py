"""Operators that select, join, fill and rescale features, and turn maps to tensors and back."""

from __future__ import annotations

from collections.abc import Sequence
from math import isnan, prod
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.transfer import from_python
from onnx_aa.core.value_types import (
    NUMPY_DTYPES,
    Array,
    HostArray,
    MapOf,
    SequenceOf,
    Type,
    Value,
    element_type,
)
from onnx_aa.kernels._checks import check_choice, check_shape
from onnx_aa.kernels._indices import checked_indices
from onnx_aa.kernels._kernel import ML, kernel
from onnx_aa.kernels.ml._common import Attributes, as_float, check_length, floats, label_type


@kernel("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(ctx: Context, x: Array, y: Array) -> Array:
    """X[..., Y]: the features with these numbers."""
    xp = ctx.xp
    if not x.ndim:
        raise InvalidArgumentError('"X" is a scalar, which has no features. Give it an axis.')
    indices = checked_indices(ctx, xp.reshape(y, (-1,)), x.shape[-1], negative=False)
    # onnxruntime gives a vector's features as one row, and exported models expect that.
    return ctx.primitives.take(x if x.ndim > 1 else x[None, :], indices, axis=max(x.ndim - 1, 1))


@kernel("Binarizer", domain=ML, exact_types=True)
def binarizer(ctx: Context, x: Array, threshold: float) -> Array:
    """1 where x > threshold, and 0 elsewhere."""
    wide = x if ctx.input_types[0].is_floating_point() else ctx.xp.astype(x, ctx.widest_float)
    return ctx.xp.astype(wide > float(floats(threshold)), x.dtype)


@kernel("FeatureVectorizer", domain=ML)
def feature_vectorizer(
    ctx: Context, x: Sequence[Array], inputdimensions: tuple[int, ...] | None = None
) -> Array:
    """The inputs' rows side by side, as floats, each with its number of `inputdimensions`."""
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
    columns = []
    for part, (count, size), width in zip(x, shapes, widths, strict=True):
        # As in onnxruntime, an input is cut to its declared size, or filled up with zeros.
        columns.append(xp.astype(xp.reshape(part, (count, size))[:, : min(size, width)], dtype))
        if size < width:
            columns.append(xp.zeros((count, width - size), dtype=dtype, device=ctx.device))
    return xp.concat(columns, axis=1)


@kernel("Imputer", domain=ML, exact_types=True)
def imputer(
    ctx: Context,
    x: Array,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: tuple[float, ...] = (),
    imputed_value_int64s: tuple[int, ...] = (),
) -> Array:
    """The imputed value of its feature where x is the replaced value, which may be NaN."""
    xp, type_ = ctx.xp, ctx.type_of(x)
    if type_.is_floating_point():
        _check_per_feature("imputed_value_floats", imputed_value_floats, x)
        fill = ctx.primitives.float_table(imputed_value_floats, x.dtype)
        replaced = float(floats(replaced_value_float))
        return xp.where(xp.isnan(x) if isnan(replaced) else x == replaced, fill, x)
    _check_per_feature("imputed_value_int64s", imputed_value_int64s, x)
    fill = ctx.primitives.integer_table(imputed_value_int64s, type_)
    if not type_.min <= replaced_value_int64 <= type_.max:
        return x
    return xp.where(x == replaced_value_int64, fill, x)


@kernel("Normalizer", domain=ML)
def normalizer(ctx: Context, x: Array, norm: str) -> Array:
    """x / norm(x) for each row, by the largest magnitude, the L1 norm or the L2 norm."""
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    check_shape("X", x, ["rows", "features"], ["features"])
    xp, x = ctx.xp, as_float(ctx, x)
    if not x.shape[-1]:  # An empty row has no maximum.
        return x
    if norm != "MAX":
        return ctx.primitives.unit_norm(x, x.ndim - 1, 1 if norm == "L1" else 2)[0]
    # Of magnitudes, as in scikit-learn. onnxruntime keeps their signs.
    peak = xp.max(xp.abs(x), axis=-1, keepdims=True)
    return xp.divide(x, xp.where(peak == 0, 1.0, peak))


@kernel("Scaler", domain=ML)
def scaler(
    ctx: Context, x: Array, offset: tuple[float, ...] = (0.0,), scale: tuple[float, ...] = (1.0,)
) -> Array:
    """(x - offset) * scale, with one of each for every feature, or one for all."""
    _check_per_feature("offset", offset, x)
    _check_per_feature("scale", scale, x)
    x = as_float(ctx, x)
    shifted = x - ctx.primitives.float_table(offset, x.dtype)
    return shifted * ctx.primitives.float_table(scale, x.dtype)


def _check_per_feature(name: str, values: Sequence[float], x: Array) -> None:
    why = 'one for each feature on the last axis of "X", or one for all'
    check_length(name, values, *x.shape[-1:], 1, why=why)


@primitive
def integer_table(ctx: Context, values: Sequence[int], type_: DataType) -> Array:
    """A list of integers as an array of a type that must hold them. A single one is a scalar."""
    return ctx.asarray(from_python(values, type_).squeeze(), ctx.dtype(type_))


_CASTS = {"TO_FLOAT": DataType.FLOAT, "TO_STRING": DataType.STRING, "TO_INT64": DataType.INT64}
_ON_HOST = "it works on a map"


def _cast_type(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    check_choice("cast_to", attributes["cast_to"], _CASTS)
    return _CASTS[attributes["cast_to"]]


def _item_type(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    return element_type(input_types[0]) or DataType.FLOAT  # An empty dict shows no type.


def _zipped_type(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    return SequenceOf(MapOf(element_type(label_type(attributes, input_types)), DataType.FLOAT))


@kernel("CastMap", domain=ML, output_types=_cast_type, host_only=_ON_HOST)
def cast_map(ctx: Context, x: Value, cast_to: str, map_form: str, max_map: int) -> HostArray:
    """A map's values as one row: ordered by their keys (DENSE), or at their keys (SPARSE)."""
    check_choice("map_form", map_form, ("DENSE", "SPARSE"))
    _check_keys(x, int)
    keys, type_ = sorted(x), _CASTS[cast_to]
    values = _cast([x[key] for key in keys], type_)
    if map_form == "DENSE":
        return values[None, :]
    if max_map < 1 or (keys and not 0 <= keys[0] <= keys[-1] < max_map):
        raise InvalidArgumentError(
            f'"max_map" is {max_map}, and the keys are {keys!r:.80}. Give a positive "max_map", '
            "and keys from 0 to one less than that."
        )
    row: HostArray = ctx.xp.full(
        max_map, "0.f" if type_ == DataType.STRING else 0, dtype=values.dtype
    )
    row[keys] = values
    return row[None, :]


@kernel("DictVectorizer", domain=ML, output_types=_item_type, host_only=_ON_HOST)
def dict_vectorizer(
    ctx: Context,
    x: Value,
    int64_vocabulary: tuple[int, ...] = (),
    string_vocabulary: tuple[str, ...] = (),
) -> HostArray:
    """One row with a map's value for each word of the vocabulary, or zero where it has none."""
    if bool(int64_vocabulary) == bool(string_vocabulary):
        raise InvalidArgumentError(
            'it needs exactly one of "int64_vocabulary" and "string_vocabulary". Give one.'
        )
    _check_keys(x, str if string_vocabulary else int)
    type_ = ctx.output_types[0]
    zero = "" if type_ == DataType.STRING else 0
    # As in onnxruntime and scikit-learn, the result is one row, and unknown keys are left out.
    values = [x.get(key, zero) for key in string_vocabulary or int64_vocabulary]
    return _cast(values, type_)[None, :]


@kernel("ZipMap", domain=ML, output_types=_zipped_type, exact_types=True, host_only=_ON_HOST)
def zip_map(ctx: Context, x: Array, **label_lists: Any) -> list[dict[int | str, float]]:
    """For each row, a map from the class labels to its values."""
    labels = ctx.primitives.class_labels(**label_lists).tolist()
    check_shape("X", x, ["rows", len(labels)], [len(labels)])
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]


def _check_keys(x: Value, kind: type) -> None:
    if not isinstance(x, dict):
        raise InvalidArgumentError(f'"X" is a {type(x).__name__}, not a map. Give a dict.')
    for key in x:
        if not isinstance(key, str if kind is str else int | np.integer):
            raise InvalidArgumentError(
                f'"X" has the key {key!r:.80}. Give keys of type {kind.__name__}.'
            )


def _cast(values: Sequence[Any], type_: DataType) -> HostArray:
    def convert(value: Any) -> Any:
        try:
            if type_ == DataType.STRING:
                return value if isinstance(value, str) else f"{np.float32(value):f}"
            return np.int64(int(value)) if type_ == DataType.INT64 else float(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgumentError(
                f"cannot read the value {value!r:.80} as {type_.name.lower()}. Give a number "
                "that this type holds."
            ) from error

    return np.array([convert(value) for value in values], dtype=NUMPY_DTYPES[type_])
