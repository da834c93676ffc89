"""Checks what the user feeds against what the model declares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core import transfer
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error, InvalidArgumentError
from onnx_aa.core.libraries import library_of
from onnx_aa.core.value_types import (
    FLOATS,
    NUMPY_DTYPES,
    UNKNOWN,
    DType,
    HostArray,
    MapOf,
    SequenceOf,
    Type,
    Value,
    declared_type,
    element_type,
    type_name,
)
from onnx_aa.passes.float_ranges import convert_feed


@dataclass(frozen=True)
class ValueInfo:
    """An input or output as the model declares it, with the fields of onnxruntime's `NodeArg`."""

    name: str
    type: str | None
    shape: list[int | str | None] | None

    @classmethod
    def of(cls, value: ir.Value) -> ValueInfo:
        type_ = declared_type(value)
        text = None if type_ == UNKNOWN else spelling(type_)
        if isinstance(value.type, ir.OptionalType):
            text = f"optional({text})"
        dims = value.shape
        shape = None if dims is None else list(map(_dimension, dims))
        return cls(value.name or "", text, shape)


def spelling(type_: Type) -> str:
    """As onnxruntime writes a type."""
    if isinstance(type_, SequenceOf):
        return f"seq({spelling(type_.element)})"
    if isinstance(type_, MapOf):
        return f"map({type_.key.name.lower()},{spelling(type_.value)})"
    return type_name(type_)


def _dimension(size: int | ir.SymbolicDim) -> int | str | None:
    """Some exporters write an unknown size as -1."""
    if isinstance(size, int):
        return size if size >= 0 else None
    return size.value or None


class ModelInput:
    """An input of a model. Most feeds are like the last, and only their sizes need a look."""

    def __init__(self, declared: ir.Value) -> None:
        self.declared = declared
        self._type = declared_type(declared)
        self._usual: tuple[Any, DType] = None, None
        """The class and dtype of an array that was just as declared."""
        dims = declared.shape
        self._rank = None if dims is None else len(dims)
        fixed = {i: n for i, n in enumerate(dims or ()) if isinstance(n, int) and n >= 0}
        self._pick = itemgetter(*fixed or [slice(0)])
        """Takes the sizes that the model fixes from a shape."""
        self._sizes = self._pick(fixed) if fixed else ()

    def check(self, backend: Backend, feed: Value) -> tuple[Type, Value]:
        """As `check_feed`."""
        class_, dtype = self._usual
        is_usual = type(feed) is class_ and feed.dtype is dtype and self._rank in (None, feed.ndim)
        if is_usual and self._pick(feed.shape) == self._sizes:
            return self._type, feed
        type_, checked = check_feed(backend, self.declared, feed)
        is_as_given = checked is feed
        if is_as_given and library_of(feed) and transfer.type_of(feed) == self._type:
            self._usual = type(feed), feed.dtype
        return type_, checked


def check_feed(backend: Backend, declared: ir.Value, feed: Value) -> tuple[Type, Value]:
    """A feed's ONNX type, and the feed with any Python values as arrays."""
    try:
        return _check(backend, declared_type(declared), feed, declared)
    except Error as error:
        error.locate(f'feed "{declared.name}"')
        raise


def _check(backend: Backend, type_: Type, feed: Value, declared: ir.Value) -> tuple[Type, Value]:
    if feed is None:
        if type_ != UNKNOWN and not isinstance(declared.type, ir.OptionalType):
            raise InvalidArgumentError(
                f"it is None, but is not optional. Give a {type_name(type_)}."
            )
        return type_, None
    if isinstance(type_, MapOf) or isinstance(feed, Mapping):
        if not isinstance(feed, Mapping) or not (isinstance(type_, MapOf) or type_ == UNKNOWN):
            raise _mismatch(type_, type(feed).__name__)
        if isinstance(type_, MapOf):  # These refuse keys and values of another type.
            transfer.from_python(list(feed), type_.key)
            transfer.from_python(list(feed.values()), element_type(type_))
        return type_ or transfer.type_of(feed), feed
    if type_ == UNKNOWN and transfer.is_sequence(feed):
        type_ = transfer.type_of(feed)
    if isinstance(type_, SequenceOf):
        if not isinstance(feed, list | tuple):
            raise _mismatch(type_, type(feed).__name__)
        if any(item is None for item in feed):
            raise _mismatch(type_, "list with None in it")
        anything = ir.Value(name=declared.name)
        anything.meta.update(declared.meta)
        return type_, [_check(backend, type_.element, item, anything)[1] for item in feed]

    assert isinstance(type_, DataType)
    if library_of(feed) is None:
        is_rounded = declared.meta.get("takes_any_float") and type_ in FLOATS
        feed = _from_python(feed, DataType.DOUBLE if is_rounded else type_, declared.shape)
    actual = transfer.type_of(feed)
    if type_ not in (actual, UNKNOWN) and backend.narrowed.get(type_) != actual:
        converts = declared.meta.get("takes_any_float") or backend.mixes_floats()
        if not (converts and {type_, actual} <= FLOATS):
            raise _mismatch(type_, type_name(actual))
        if declared.meta.get("takes_any_float"):
            feed = convert_feed(declared, feed, type_)
    if declared.shape is not None:
        with backend.untraced():  # Later calls skip this check, and must record the same graph.
            _check_shape(declared.shape, feed.shape)
    return type_ or actual, np.asarray(feed) if isinstance(feed, np.generic) else feed


def _from_python(feed: Value, type_: DataType, shape: ir.Shape | None) -> HostArray:
    """An empty list is an empty batch, whose other sizes are those that the model declares."""
    array = transfer.from_python(feed, type_)
    if shape is not None and array.shape == (0,):
        return array.reshape(0, *(max(d, 0) if isinstance(d, int) else 0 for d in shape[1:]))
    return array


def _check_shape(declared: ir.Shape, actual: tuple[int, ...]) -> None:
    if not len(declared) and tuple(actual) == (1,):  # onnxruntime takes it, and leaves it so.
        return
    if len(declared) != len(actual):
        problem = f"rank {len(actual)}, not {len(declared)}"
    else:
        for axis, (expected, size) in enumerate(zip(declared, actual, strict=True)):
            if isinstance(expected, int) and expected >= 0 and expected != size:
                problem = f"size {size}, not {expected}, on axis {axis}"
                break
        else:
            return
    raise InvalidArgumentError(
        f"its shape {list(actual)} has {problem}: the model declares {declared}. Reshape the feed."
    )


def _mismatch(type_: Type, actual: str) -> Error:
    advice = {SequenceOf: "Give a list of arrays", MapOf: "Give a dict"}.get(
        type(type_), f"Convert it to {NUMPY_DTYPES.get(element_type(type_), 'an array')}"
    )
    return InvalidArgumentError(
        f"it is a {actual}, but the model declares {type_name(type_)}. {advice}."
    )
