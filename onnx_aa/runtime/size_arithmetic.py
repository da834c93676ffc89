"""Shape arithmetic on Python's numbers, which costs a twentieth of what it does on arrays.

A size of rank 0 is an int or a bool, and a short one of rank 1 a tuple of those. Each rule covers
the usual use of its operator on such values. For any other it raises, whereupon the operator's
kernel gives the result, or the error. What holds symbols goes on to `symbolic_arithmetic`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.symbols import (
    has_symbols,
)
from onnx_aa.core.value_types import HOST_ARRAYS, NUMPY_DTYPES, Array, Value
from onnx_aa.dispatch.binder import Bound, Call
from onnx_aa.passes.sizes import SMALL

Size: TypeAlias = Any
Rule: TypeAlias = Callable[..., Size]

_TYPES = frozenset({DataType.INT64, DataType.INT32, DataType.BOOL})
_CLASSES = frozenset({int, bool, tuple, type(None)})
_LARGEST = 2**31 - 1
"""Beyond it a result may have to wrap, which is the kernel's business."""


def to_size(x: Value) -> Size:
    """A value in the form that rules take, if it is on the host and short."""
    if not isinstance(x, HOST_ARRAYS) or x.ndim > 1 or x.size > SMALL:
        return x
    return tuple(x.tolist()) if x.ndim else x.item()


def to_array(type_: Any, x: Size) -> Value:
    return np.array(x, NUMPY_DTYPES[type_]) if type(x) in _CLASSES and x is not None else x


def to_arrays(call: Call, inputs: Sequence[Size]) -> list[Value]:
    return [to_array(type_, x) for type_, x in zip(call.input_types, inputs, strict=True)]


def has_rule(bound: Bound) -> bool:
    call = bound.call
    op = call.operator
    if not op.is_built_in or op.domain or op.op_type not in _RULES:
        return False
    types = [*bound.output_types, *([] if op.reads_shape_only else call.input_types)]
    return _TYPES.issuperset(filter(None, types))


def by_rule(bound: Bound, kernel: Callable[..., Sequence[Value]]) -> Callable[..., Sequence[Size]]:
    """A call on sizes. `kernel` does the same on arrays."""
    call = bound.call
    rule = partial(_RULES[call.operator.op_type], **call.attributes)
    if call.operator.reads_shape_only:
        return lambda x: (to_size(kernel(x)[0]) if has_symbols(x.shape) else rule(x),)

    def run(*inputs: Size) -> Sequence[Size]:
        if _CLASSES.issuperset(map(type, inputs)):
            try:
                return (rule(*inputs),)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                pass
        return (to_size(kernel(*to_arrays(call, inputs))[0]),)

    return run


def _expect(is_usual: object) -> None:
    if not is_usual:
        raise ValueError


def _elementwise(function: Rule) -> Rule:
    def rule(*inputs: Size) -> Size:
        lengths = {len(x) for x in inputs if type(x) is tuple}
        if not lengths:
            return function(*inputs)
        (length,) = lengths - {1} or {1}
        columns = [
            (x,) * length if type(x) is not tuple else x if len(x) == length else x * length
            for x in inputs
        ]
        return tuple(map(function, *columns))

    return rule


def _bounded(function: Rule) -> Rule:
    def rule(*inputs: int) -> int:
        result: int = function(*inputs)
        _expect(-_LARGEST <= result <= _LARGEST)
        return result

    return _elementwise(rule)


def _quotient(a: int, b: int) -> int:
    """Toward zero."""
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _mod(a: Size, b: Size, fmod: int = 0) -> Size:
    _expect(not fmod)
    return _remainder(a, b)


def _is_bool(to: int | str) -> bool:
    return to in (DataType.BOOL, "BOOL")


def _shape(data: Array, start: int = 0, end: int | None = None) -> Size:
    return tuple(data.shape)[start:end]


def _gather(data: Size, indices: Size, axis: int = 0) -> Size:
    _expect(axis in (0, -1) and type(data) is tuple)
    return tuple([data[index] for index in indices]) if type(indices) is tuple else data[indices]


def _slice(data: Size, starts: Size, ends: Size, axes: Size = None, steps: Size = None) -> Size:
    (start,), (end,), (axis,), (step,) = starts, ends, axes or (0,), steps or (1,)
    _expect(axis in (0, -1))
    return data[max(start, -len(data)) : end : step]


def _concat(*inputs: Size, axis: int) -> Size:
    _expect(axis in (0, -1))
    return sum(inputs, ())


def _unsqueeze(data: Size, axes: Size) -> Size:
    _expect(type(data) is not tuple and axes in ((0,), (-1,)))
    return (data,)


def _squeeze(data: Size, axes: Size = None) -> Size:
    _expect(axes in (None, (0,), (-1,)))
    (size,) = data
    return size


def _reshape(data: Size, shape: Size, allowzero: int = 0) -> Size:
    flat = data if type(data) is tuple else (data,)
    if shape == ():
        return _squeeze(flat)
    _expect(flat and shape in ((-1,), (len(flat),)))
    return flat


def _constant_of_shape(shape: Size, value: Array) -> Size:
    (length,) = shape
    _expect(0 <= length <= SMALL)
    return (value.item(),) * length


def _product(data: Size, axes: Size = None, keepdims: int = 1) -> Size:
    _expect(axes in (None, (0,), (-1,)) and abs(product := prod(data)) <= _LARGEST)
    return (product,) if keepdims else product


_to_integers, _to_flags, _remainder = _bounded(int), _elementwise(bool), _elementwise(operator.mod)

_RULES: dict[str, Rule] = {
    "Shape": _shape,
    "Size": lambda data: prod(data.shape),
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "Reshape": _reshape,
    "ConstantOfShape": _constant_of_shape,
    "ReduceProd": _product,
    "Identity": lambda data: data,
    "Cast": lambda data, to, **_: (_to_flags if _is_bool(to) else _to_integers)(data),
    "Add": _bounded(operator.add),
    "Sub": _bounded(operator.sub),
    "Mul": _bounded(operator.mul),
    "Div": _bounded(_quotient),
    "Mod": _mod,
    "Neg": _bounded(operator.neg),
    "Abs": _bounded(abs),
    "Min": _elementwise(lambda *sizes: reduce(min, sizes)),
    "Max": _elementwise(lambda *sizes: reduce(max, sizes)),
    "Equal": _elementwise(operator.eq),
    "Less": _elementwise(operator.lt),
    "LessOrEqual": _elementwise(operator.le),
    "Greater": _elementwise(operator.gt),
    "GreaterOrEqual": _elementwise(operator.ge),
    "Not": _elementwise(operator.not_),
    "And": _elementwise(operator.and_),
    "Or": _elementwise(operator.or_),
    "Where": _elementwise(lambda condition, x, y: x if condition else y),
}
