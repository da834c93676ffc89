"""Operators that look values up: CategoryMapper, LabelEncoder and OneHotEncoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import Array, HostArray, Type
from onnx_aa.kernels._kernel import ML, kernel
from onnx_aa.kernels._lookup import Finder, finder
from onnx_aa.kernels.ml._attributes import Attributes, check_length, list_type, one_list

Encoder = Callable[[Array], Array]


def _opposite_type(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    return DataType.INT64 if input_types[0] == DataType.STRING else DataType.STRING


def _values_type(attributes: Attributes, input_types: Sequence[Type]) -> Type:
    return list_type(one_list(attributes, "values"))


@kernel("CategoryMapper", domain=ML, output_types=_opposite_type)
def category_mapper(
    ctx: Context,
    x: Array,
    default_int64: int,
    default_string: str,
    cats_int64s: tuple[int, ...] = (),
    cats_strings: tuple[str, ...] = (),
) -> Array:
    def build() -> Encoder:
        check_length("cats_int64s", cats_int64s, len(cats_strings), why="one for each string")
        numbers, texts = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
        if ctx.input_types[0] == DataType.STRING:
            return _encoder(ctx, finder(ctx, texts, x.dtype), numbers, default_int64)
        return _encoder(ctx, finder(ctx, numbers, x.dtype), texts, default_string)

    return ctx.once("encoder", build)(x)


@kernel("LabelEncoder", domain=ML, since=1, output_types=_opposite_type)
def label_encoder_1(
    ctx: Context,
    x: Array,
    default_int64: int,
    default_string: str,
    classes_strings: tuple[str, ...] = (),
) -> Array:
    numbers = ctx.once("numbers", lambda: tuple(range(len(classes_strings))))
    return category_mapper(ctx, x, default_int64, default_string, numbers, classes_strings)


@kernel("LabelEncoder", domain=ML, since=2, output_types=_values_type)
def label_encoder_2(ctx: Context, x: Array, **attributes: Any) -> Array:
    def build() -> Encoder:
        keys, values, default = _read_mapping(ctx, attributes)
        # Before opset 4 the first of equal keys counts.
        return _encoder(ctx, finder(ctx, keys[::-1], x.dtype), values[::-1], default)

    return ctx.once("encoder", build)(x)


@kernel("LabelEncoder", domain=ML, since=4, output_types=_values_type)
def label_encoder_4(ctx: Context, x: Array, **attributes: Any) -> Array:
    def build() -> Encoder:
        keys, values, default = _read_mapping(ctx, attributes)
        return _encoder(ctx, finder(ctx, keys, x.dtype), values, default)

    return ctx.once("encoder", build)(x)


@kernel("OneHotEncoder", domain=ML)
def one_hot_encoder(ctx: Context, x: Array, zeros: bool, **category_lists: Any) -> Array:
    xp, dtype = ctx.xp, ctx.dtype(DataType.FLOAT)
    keys = xp.trunc(x) if ctx.input_types[0].is_floating_point() else x

    def build() -> tuple[Finder, int]:
        categories = one_list(category_lists, "cats")
        if (categories.dtype == object) != (ctx.input_types[0] == DataType.STRING):
            raise InvalidArgumentError(
                f'"X" is of type {ctx.input_types[0].name.lower()}, and its categories are not. '
                'Give "cats_strings" for strings, and "cats_int64s" for numbers.'
            )
        return finder(ctx, categories, x.dtype), len(categories)

    find, count = ctx.once("categories", build)
    ctx.reserve((*x.shape, count), dtype)
    found = find(keys)
    if not zeros and ctx.may_check(x) and (unknown := ctx.to_host(found) == count).any():
        raise InvalidArgumentError(
            f"{ctx.to_host(x)[unknown].tolist()[0]!r:.80} is none of its {count} categories. "
            "Add it, or set zeros=1 to encode unknown values as zeros."
        )
    if not zeros and not ctx.may_check(found):
        problem = f"a value is none of its {count} categories. Add it, or set zeros=1."
        found = ctx.unless_faulty(found, lambda: found == count, problem)
    columns = xp.arange(count, dtype=found.dtype, device=ctx.device)
    return xp.astype(found[..., None] == columns, dtype)


def _read_mapping(ctx: Context, attributes: Attributes) -> tuple[HostArray, HostArray, Any]:
    keys, values = one_list(attributes, "keys"), one_list(attributes, "values")
    check_length("values_*", values, len(keys), why="one for each key")
    if list_type(keys) != ctx.input_types[0]:
        raise InvalidArgumentError(
            f'"X" is of type {ctx.input_types[0].name.lower()}, but the keys are of type '
            f"{list_type(keys).name.lower()}. Cast it to that."
        )
    default = attributes.get("default_tensor")
    if default is None:
        name = {"O": "default_string", "f": "default_float"}.get(values.dtype.kind, "default_int64")
        return keys, values, attributes[name]
    if default.size != 1 or default.dtype != values.dtype:
        raise InvalidArgumentError(
            f'"default_tensor" holds {default.size} values of type '
            f"{list_type(default).name.lower()}. Give it one {list_type(values).name.lower()}."
        )
    return keys, values, default.item()


def _encoder(ctx: Context, find: Finder, values: HostArray, default: Any) -> Encoder:
    results = ctx.to_device(np.append(values, np.array([default], dtype=values.dtype)))

    def encode(x: Array) -> Array:
        flat = ctx.primitives.take(results, ctx.xp.reshape(find(x), (-1,)), axis=0)
        return ctx.xp.reshape(flat, x.shape)

    return encode
