"""Operators that look values up: CategoryMapper, LabelEncoder and OneHotEncoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context, primitive
from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.value_types import NUMPY_DTYPES, Array, DType, HostArray, Type
from onnx_aa.kernels._kernel import ML, kernel
from onnx_aa.kernels.ml._common import Attributes, check_length, list_type, one_list

Finder = Callable[[Array], Array]


def finder(ctx: Context, keys: HostArray, dtype: DType) -> Finder:
    """A function that gives each element's position among the keys, or else their number.

    The last of equal keys counts, and NaN finds NaN.
    """
    if keys.dtype == object:
        return _string_finder(keys)
    xp, absent = ctx.xp, len(keys)
    with np.errstate(over="ignore"):
        held = keys.astype(NUMPY_DTYPES[ctx.type_of(ctx.asarray([], dtype))])
    # No input can equal an integer that its dtype cannot hold.
    usable = ~np.isnan(held) if held.dtype.kind == "f" else held == keys
    candidates = np.flatnonzero(usable)[::-1]
    distinct, first = np.unique(held[candidates], return_index=True)
    ordered = ctx.asarray(distinct, dtype)
    # Whatever sorts past the last key meets a spare entry.
    padded = ctx.asarray(np.append(distinct, held.dtype.type(0)), dtype)
    positions = ctx.asarray(np.append(candidates[first], absent))
    nans = np.flatnonzero(np.isnan(held))

    def find(x: Array) -> Array:
        flat = xp.reshape(x, (-1,))
        slots = xp.astype(xp.searchsorted(ordered, flat), ctx.index_dtype, copy=False)
        is_key = ctx.primitives.take(padded, slots, axis=0) == flat
        found = xp.where(is_key, ctx.primitives.take(positions, slots, axis=0), absent)
        if nans.size:
            found = xp.where(xp.isnan(flat), int(nans[-1]), found)
        return xp.reshape(found, x.shape)

    return find


def _string_finder(keys: HostArray) -> Finder:
    positions = {key: position for position, key in enumerate(keys)}

    def find(x: HostArray) -> HostArray:
        found = [positions.get(text, len(keys)) for text in x.flat]
        return np.array(found, dtype=np.int64).reshape(x.shape)

    return find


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
    """The integer at a string's position among the categories, or the reverse, or the default."""
    defaults = default_int64, default_string
    return ctx.primitives.category_mapping(x.dtype, cats_int64s, cats_strings, *defaults)(x)


@kernel("LabelEncoder", domain=ML, since=1, output_types=_opposite_type)
def label_encoder_1(
    ctx: Context,
    x: Array,
    default_int64: int,
    default_string: str,
    classes_strings: tuple[str, ...] = (),
) -> Array:
    """A string's position among the classes, or the string at a position, or the default."""
    defaults = default_int64, default_string
    return ctx.primitives.category_mapping(x.dtype, None, classes_strings, *defaults)(x)


@kernel("LabelEncoder", domain=ML, since=2, output_types=_values_type, exact_types=True)
def label_encoder_2(ctx: Context, x: Array, **attributes: Any) -> Array:
    """As at opset 4, but the first of equal keys counts."""
    return ctx.primitives.label_mapping(x.dtype, first_counts=True, **attributes)(x)


@kernel("LabelEncoder", domain=ML, since=4, output_types=_values_type, exact_types=True)
def label_encoder_4(ctx: Context, x: Array, **attributes: Any) -> Array:
    """The value of the key that equals x, or else the default. The last of equal keys counts."""
    return ctx.primitives.label_mapping(x.dtype, first_counts=False, **attributes)(x)


@kernel("OneHotEncoder", domain=ML, exact_types=True)
def one_hot_encoder(ctx: Context, x: Array, zeros: bool, **category_lists: Any) -> Array:
    """On a new last axis, 1 at the position of x among the categories, and 0 elsewhere.

    A float is truncated first. A value of no category is refused, or all zeros with `zeros` = 1.
    """
    xp, (find, count) = ctx.xp, ctx.primitives.category_finder(x.dtype, **category_lists)
    found = find(xp.trunc(x) if ctx.input_types[0].is_floating_point() else x)

    def describe(position: int | None) -> str:
        value = position is not None and ctx.to_host(x)[ctx.to_host(found) == count].tolist()
        return (
            f"{repr(value[0]) if value else 'a value':.80} is none of its {count} categories. "
            "Add it, or set zeros=1 to encode unknown values as zeros."
        )

    found = found if zeros else ctx.primitives.check_range(found, 0, count - 1, describe)
    columns = xp.arange(count, dtype=found.dtype, device=ctx.device)
    is_hot = xp.broadcast_to(found[..., None], (*x.shape, count)) == columns
    return xp.astype(is_hot, ctx.dtype(DataType.FLOAT))


@primitive
def category_finder(ctx: Context, dtype: DType, **category_lists: Any) -> tuple[Finder, int]:
    """What finds a value among the categories, and their number."""
    categories = one_list(category_lists, "cats")
    if (categories.dtype == object) != (ctx.input_types[0] == DataType.STRING):
        raise InvalidArgumentError(
            f'"X" is of type {ctx.input_types[0].name.lower()}, and its categories are not. '
            'Give "cats_strings" for strings, and "cats_int64s" for numbers.'
        )
    return finder(ctx, categories, dtype), len(categories)


@primitive
def category_mapping(
    ctx: Context,
    dtype: DType,
    integers: Sequence[int] | None,
    strings: Sequence[str],
    default_int64: int,
    default_string: str,
) -> Encoder:
    """The function from strings to integers, or back. None stands for the strings' positions."""
    integers = range(len(strings)) if integers is None else integers
    check_length("cats_int64s", integers, len(strings), why="one for each string")
    numbers, texts = np.array(integers, np.int64), np.array(strings, object)
    if ctx.input_types[0] == DataType.STRING:
        return _encoder(ctx, finder(ctx, texts, dtype), numbers, default_int64)
    return _encoder(ctx, finder(ctx, numbers, dtype), texts, default_string)


@primitive
def label_mapping(ctx: Context, dtype: DType, first_counts: bool, **attributes: Any) -> Encoder:
    """The function from a LabelEncoder's keys to its values."""
    keys, values = one_list(attributes, "keys"), one_list(attributes, "values")
    check_length("values_*", values, len(keys), why="one for each key")
    if list_type(keys) != ctx.input_types[0]:
        raise InvalidArgumentError(
            f'"X" is of type {ctx.input_types[0].name.lower()}, but the keys are of type '
            f"{list_type(keys).name.lower()}. Cast it to that."
        )
    given = attributes.get("default_tensor")
    if given is not None and (given.size != 1 or given.dtype != values.dtype):
        raise InvalidArgumentError(
            f'"default_tensor" holds {given.size} values of type '
            f"{list_type(given).name.lower()}. Give it one {list_type(values).name.lower()}."
        )
    name = {"O": "default_string", "f": "default_float"}.get(values.dtype.kind, "default_int64")
    default, step = attributes[name] if given is None else given.item(), -1 if first_counts else 1
    return _encoder(ctx, finder(ctx, keys[::step], dtype), values[::step], default)


def _encoder(ctx: Context, find: Finder, values: HostArray, default: Any) -> Encoder:
    results = ctx.to_device(np.append(values, np.array([default], dtype=values.dtype)))

    def encode(x: Array) -> Array:
        flat = ctx.primitives.take(results, ctx.xp.reshape(find(x), (-1,)), axis=0)
        return ctx.xp.reshape(flat, x.shape)

    return encode
