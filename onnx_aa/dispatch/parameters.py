"""Reads a kernel's annotations: in which form, and where, it wants each argument."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache, partial
from types import NoneType, UnionType
from typing import Any, Union, Unpack, get_args, get_origin, get_type_hints

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.errors import InvalidArgumentError
from onnx_aa.core.symbols import is_symbol, through_floats
from onnx_aa.core.value_types import HOST_ARRAYS, Array, FloatOfSize, HostArray, Symbolic
from onnx_aa.dispatch.signature import to_data_type
from onnx_aa.kernels._kernel import Anywhere, Body, Condition, Shaped


class Role(Enum):
    """Where a kernel needs an input."""

    DEVICE = auto()
    HOST = auto()
    SHAPE = auto()
    CONDITION = auto()
    ANYWHERE = auto()
    UNUSED = auto()


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Any
    """The annotation without its `| None`."""
    role: Role
    default: Any
    variadic: bool = False

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    @property
    def wants_array(self) -> bool:
        return bool(self.kind == Array)

    @property
    def wants_body(self) -> bool:
        return self.kind is Body

    @cached_property
    def takes_size(self) -> bool:
        """Whether `from_host` takes a size as Python's numbers in place of its array."""
        return self.role is Role.HOST and self._class not in (np.ndarray, Sequence, list)

    @cached_property
    def _class(self) -> Any:
        return get_origin(self.kind) or self.kind

    @cached_property
    def _item_class(self) -> Any:
        return get_args(self.kind)[0]

    def from_host(self, value: Any) -> Any:
        """Turn an attribute or a host array into the Python value that the annotation asks for."""
        if value is None or self.role is not Role.HOST:
            return value
        kind = self._class
        if type(value) is Symbolic:
            return self._from_symbolic(value)
        if kind is np.ndarray:
            return np.asarray(value)
        if kind is DataType:
            return to_data_type(value)
        if type(value) is tuple and kind is not tuple and self.takes_size:
            value = value[0] if len(value) == 1 else np.asarray(value)
        if isinstance(value, HOST_ARRAYS):
            if (value.ndim > 1) if kind is tuple else (value.size != 1):
                wanted = "a list of values (rank 1)" if kind is tuple else "a single value"
                raise InvalidArgumentError(
                    f'"{self.name}" must be {wanted}, but has shape {list(value.shape)}. '
                    "Reshape it."
                )
            value = value.ravel().tolist() if kind is tuple else value.item()
        if kind is tuple:
            items = value if isinstance(value, (list, tuple)) else [value]
            return tuple(map(self._item_class, items))
        return kind(value) if kind in _SCALARS else value

    def _from_symbolic(self, value: Symbolic) -> Any:
        """Symbols stand in for integers only. A mask is left to its kernel."""
        if self._class is np.ndarray and value.type == DataType.BOOL:
            return value
        kind = self._item_class if self._class is tuple else self.kind
        if value.items is None or kind not in (int, int | float):
            value.refuse()
        # The numbers pass through the usual checks, and the symbols take their places again.
        items = [_whole(x, value) if isinstance(x, FloatOfSize) else x for x in value.items.flat]
        numbers = self.from_host(np.reshape([1 if is_symbol(x) else x for x in items], value.shape))
        if self._class is not tuple:
            return items[0]
        return tuple(x if is_symbol(x) else n for x, n in zip(items, numbers, strict=True))


def _whole(x: FloatOfSize, value: Symbolic) -> int:
    def compute(sizes: HostArray) -> HostArray:
        found = x.compute(sizes)
        return value.refuse() if (found % 1).any() else found

    return through_floats(x.size, compute)


@dataclass(frozen=True)
class Parameters:
    """A kernel's parameters after the context, and a way to call it with keywords alone."""

    by_name: dict[str, Parameter]
    by_keyword: Callable[[Callable[..., Any]], Callable[..., Any]]
    """Makes a function of these parameters take them all by keyword."""
    takes_any_attribute: bool
    positional: tuple[str, ...]
    """The leading parameters that such a function takes by position too."""


_SCALARS = (int, float, bool, str)
_MARKED = ((Shaped, Role.SHAPE), (Condition, Role.CONDITION), (Anywhere, Role.ANYWHERE))


@lru_cache(maxsize=2048)
def parameters_of(function: Callable[..., Any]) -> Parameters:
    declared = list(inspect.signature(function).parameters.values())[1:]
    hints = get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
    by_name = {}
    for parameter in declared:
        if parameter.kind is not parameter.VAR_KEYWORD:
            kind = _without_none(hints.get(parameter.name))
            variadic = parameter.kind is parameter.VAR_POSITIONAL
            default = () if variadic else parameter.default
            by_name[parameter.name] = Parameter(
                parameter.name, kind, _role(kind), default, variadic
            )
    is_open = len(by_name) < len(declared)
    if is_open and get_origin(rest := hints.get(declared[-1].name)) is Unpack:
        is_open, (shared,) = False, get_args(rest)
        for name, kind in get_type_hints(shared).items():
            default = inspect.Parameter.empty if name in shared.__required_keys__ else None
            by_name[name] = Parameter(name, kind, _role(kind), default)
    is_named = not any(p.kind in (p.POSITIONAL_ONLY, p.VAR_POSITIONAL) for p in declared)
    by_keyword = (lambda function: function) if is_named else partial(_by_keyword, declared)
    positional = (p.name for p in declared if is_named and p.kind < p.KEYWORD_ONLY)
    return Parameters(by_name, by_keyword, is_open, tuple(positional))


def _without_none(annotation: Any) -> Any:
    if get_origin(annotation) not in (Union, UnionType):
        return annotation
    rest = [option for option in get_args(annotation) if option is not NoneType]
    return rest[0] if len(rest) == 1 else int | float if set(rest) == {int, float} else annotation


def _role(kind: Any) -> Role:
    if get_origin(kind) in (Sequence, list):
        kind = get_args(kind)[0]
    for marker, role in _MARKED:
        if kind == marker:
            return role
    if get_origin(kind) is tuple:
        return Role.HOST if get_args(kind)[0] in _SCALARS else Role.DEVICE
    is_host = (get_origin(kind) or kind) in (*_SCALARS, DataType, np.ndarray)
    return Role.HOST if is_host or kind == int | float else Role.DEVICE


def _by_keyword(
    declared: Sequence[inspect.Parameter], function: Callable[..., Any]
) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        positional = []
        for parameter in declared:
            if parameter.kind is parameter.VAR_POSITIONAL:
                positional.extend(arguments.pop(parameter.name, ()))
            elif parameter.kind < parameter.VAR_POSITIONAL:
                positional.append(arguments.pop(parameter.name, parameter.default))
        return function(*positional, **arguments)

    return call
