"""Reads from a kernel's code which functions and primitives it may call."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from onnx_aa.core.overrides import PRIMITIVES

_FOLLOWED = ("onnx_aa.kernels.", "onnx_aa.primitives.")


def reachable(function: Callable[..., Any]) -> list[FunctionType]:
    """The function itself, then the kernels' and primitives' code that it leads to."""
    found = list(_functions_in(function))
    for caller in found:  # The list grows as it is walked.
        for callee in (f for value in _mentioned(caller) for f in _functions_in(value)):
            if callee not in found and callee.__module__.startswith(_FOLLOWED):
                found.append(callee)
    return found


def primitives_of(function: Callable[..., Any]) -> list[str]:
    """The primitives that it may ask the backend for, through other primitives too."""
    return sorted({name for caller in reachable(function) for name in _primitive_names(caller)})


def _mentioned(function: FunctionType) -> Iterator[object]:
    names = [name for code in _codes(function.__code__) for name in code.co_names]
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    for value in map(function.__globals__.get, names):
        yield value
        if isinstance(value, ModuleType) and value.__name__.startswith(_FOLLOWED):
            yield from map(vars(value).get, names)
    yield from (PRIMITIVES[name] for name in _primitive_names(function))


@cache
def _primitive_names(function: FunctionType) -> list[str]:
    """Each `name` in an expression such as `ctx.primitives.name`."""
    codes = (code for code in _codes(function.__code__) if "primitives" in code.co_names)
    steps = (step for code in codes for step in dis.get_instructions(code))
    words = (step.argval for step in steps if step.opcode in dis.hasname)
    return [name for owner, name in pairwise(words) if owner == "primitives" and name in PRIMITIVES]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _functions_in(value: object) -> Iterator[FunctionType]:
    """The Python functions that a value is, wraps or holds."""
    if isinstance(value, partial):
        held = [value.func, *value.args]
    elif isinstance(value, dict):
        held = list(value.values())
    elif isinstance(value, type):
        held = list(filter(inspect.isfunction, vars(value).values()))
    else:
        held = []
        if callable(value) and isinstance(inner := inspect.unwrap(value), FunctionType):
            yield inner
    for item in held:
        yield from _functions_in(item)
