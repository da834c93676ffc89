"""Operators between tensors and maps, which are Python dicts and so live on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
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
from onnx_aa.kernels._choices import check_choice
from onnx_aa.kernels._kernel import ML, kernel
from onnx_aa.kernels._shape_checks import check_shape
from onnx_aa.kernels.ml._attributes import Attributes, label_type, one_list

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
    ctx.reserve((max_map,), ctx.dtype(type_))
    row = np.full(max_map, "0.f" if type_ == DataType.STRING else 0, dtype=values.dtype)
    row[keys] = values
    return row[None, :]


@kernel("DictVectorizer", domain=ML, output_types=_item_type, host_only=_ON_HOST)
def dict_vectorizer(
    ctx: Context,
    x: Value,
    int64_vocabulary: tuple[int, ...] = (),
    string_vocabulary: tuple[str, ...] = (),
) -> HostArray:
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


@kernel("ZipMap", domain=ML, output_types=_zipped_type, host_only=_ON_HOST)
def zip_map(ctx: Context, x: Array, **label_lists: Any) -> list[dict[int | str, float]]:
    labels = ctx.once("labels", lambda: one_list(label_lists, "classlabels").tolist())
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
