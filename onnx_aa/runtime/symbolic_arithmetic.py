"""Shape arithmetic on values that hold symbols.

What only moves elements runs its own kernel on their numbers. Integer arithmetic has a rule for
each operator. Float arithmetic is put off until its result is an integer again. All else runs on
the device, and its result can be data or a condition, but no shape.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.symbols import is_at_least, is_symbol, larger, simplified, smaller, through_floats
from onnx_aa.core.value_types import (
    FLOATS,
    HOST_ARRAYS,
    NUMPY_DTYPES,
    FloatOfSize,
    HostArray,
    Symbolic,
    Value,
    element_type,
)
from onnx_aa.dispatch.binder import Bound

_INTEGERS = (DataType.INT64, DataType.INT32)
_MOVING = {
    *("Concat", "Expand", "Flatten", "Gather", "GatherElements", "Identity", "Reshape", "Slice"),
    *("MemcpyFromHost", "MemcpyToHost", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
}
_ON_FLOATS = {
    *("Abs", "Add", "Cast", "CastLike", "Ceil", "Div", "Floor", "Max", "Min", "Mod", "Mul"),
    *("Neg", "Pow", "Reciprocal", "Round", "Sqrt", "Sub"),
}


class _NoRuleError(Exception):
    """The device must do it."""


def evaluate(
    on_host: Bound, on_device: Bound, backend: Backend, inputs: Sequence[Value]
) -> Sequence[Value]:
    """Run a call whose inputs are all on the host, and not all plain arrays."""
    op = on_host.call.operator

    def run_on_device() -> Sequence[Value]:
        return on_device.run(*on_device.place(backend, inputs, shape=True))

    try:
        _expect(op.is_built_in and not op.domain)
        results = _items(on_host, inputs)
    except _NoRuleError:
        return [
            Symbolic(element_type(on_host.output_type(i)), None, y, op.op_type)
            if hasattr(y, "shape") and not isinstance(y, HOST_ARRAYS)
            else y
            for i, y in enumerate(run_on_device())
        ]
    type_ = element_type(on_host.output_type(0))
    has_floats = any(isinstance(item, FloatOfSize) for y in results for item in y.flat)
    arrays = run_on_device() if has_floats else [None] * len(results)
    return [
        Symbolic(type_, y, array) if any(map(_is_open, y.flat)) else y.astype(NUMPY_DTYPES[type_])
        for y, array in zip(results, arrays, strict=True)
    ]


def _expect(has_rule: object) -> None:
    if not has_rule:
        raise _NoRuleError


def _is_open(item: object) -> bool:
    return isinstance(item, FloatOfSize) or is_symbol(item)


def _objects(x: Value) -> HostArray:
    if isinstance(x, Symbolic):
        _expect(x.items is not None)
        return x.items  # type: ignore[return-value]
    _expect(isinstance(x, HOST_ARRAYS))
    return np.asarray(x).astype(object)


def _items(bound: Bound, inputs: Sequence[Value]) -> list[HostArray]:
    name = bound.call.operator.op_type
    _expect(bound.output_type(0) in (*_INTEGERS, *FLOATS, DataType.BOOL))
    if name in _MOVING:
        count = len(inputs) if name == "Concat" else 1
        _expect(not any(isinstance(x, Symbolic) for x in inputs[count:]))
        return _moved(bound, list(map(_objects, inputs[:count])), inputs[count:])
    if name in _REDUCTIONS:
        data, *rest = inputs
        _expect(isinstance(data, Symbolic) and data.type in _INTEGERS and data.ndim == 1)
        (y,) = bound.run(np.ones(data.shape, NUMPY_DTYPES[data.type]), *rest)
        _expect(y.size == 1)
        return [np.full(y.shape, _boxed(reduce(_REDUCTIONS[name], _objects(data))))]
    _expect(name in _RULES or name in _ON_FLOATS)
    # CastLike reads only the type of its second input.
    operands = np.broadcast_arrays(*map(_objects, inputs[: 1 if name == "CastLike" else None]))
    y = np.empty(operands[0].shape, object)
    for index in np.ndindex(y.shape):
        y[index] = simplified(_element(bound, [x[index] for x in operands]))
    return [y]


def _boxed(item: object) -> HostArray:
    box = np.empty((), object)
    box[()] = simplified(item)
    return box


def _moved(bound: Bound, data: Sequence[HostArray], rest: Sequence[Value]) -> list[HostArray]:
    table = np.concatenate([x.ravel() for x in data])
    starts = accumulate((x.size for x in data), initial=0)
    # A narrower type can number only one element, such as a condition.
    _expect(
        len(table) == 1 or bound.output_type(0) in (*_INTEGERS, DataType.FLOAT, DataType.DOUBLE)
    )
    dtype = NUMPY_DTYPES[element_type(bound.output_type(0))]
    numbers = [
        np.arange(start, start + x.size).astype(dtype).reshape(x.shape)
        for x, start in zip(data, starts, strict=False)
    ]
    moved = bound.run(*numbers, *rest)
    return [table[np.ravel(y).astype(np.int64)].reshape(y.shape) for y in moved]


def _element(bound: Bound, items: Sequence[Any]) -> Any:
    name, result = bound.call.operator.op_type, bound.output_type(0)

    def compute(*given: Any) -> HostArray:
        types = map(element_type, filter(None, bound.call.input_types))
        pairs = zip((*given, 0), types, strict=False)
        return np.asarray(bound.run(*(np.asarray(x, NUMPY_DTYPES[t]) for x, t in pairs))[0])

    if not any(map(_is_open, items)):
        return compute(*items).item()
    if name == "Where" and not _is_open(items[0]):
        return items[1] if items[0] else items[2]
    if result not in FLOATS and not any(isinstance(x, FloatOfSize | float) for x in items):
        _expect(name in _RULES and not bound.call.attributes.get("fmod"))
        if name in ("Cast", "CastLike") and result == DataType.BOOL:
            return _differs(items[0], 0)
        return _RULES[name](*(int(x) if isinstance(x, bool) else x for x in items))

    floats = [x if isinstance(x, FloatOfSize) else FloatOfSize(x) for x in filter(_is_open, items)]
    size = floats[0].size
    _expect(name in _ON_FLOATS and result != DataType.BOOL)
    _expect(all(is_at_least(x.size, size) and is_at_least(size, x.size) for x in floats))

    def of_sizes(sizes: HostArray) -> HostArray:
        columns = (x.compute(sizes) for x in floats)
        return compute(*(next(columns) if _is_open(x) else x for x in items))

    return FloatOfSize(size, of_sizes) if result in FLOATS else through_floats(size, of_sizes)


def _exceeds(a: int, b: int) -> int:
    """A flag that depends on a symbol is a symbol too, whose value is 0 or 1."""
    return smaller(larger(a - b, 0), 1)


def _differs(a: int, b: int) -> int:
    return _exceeds(a, b) + _exceeds(b, a)


def _quotient(a: int, b: int) -> int:
    """Toward zero."""
    _expect(is_at_least(b, 0 if is_symbol(b) else 1))
    return larger(a, 0) // b - larger(-a, 0) // b


def _remainder(a: int, b: int) -> int:
    _expect(is_symbol(b) or b)
    return a % b


def _choice(condition: int, x: int, y: int) -> int:
    """The bound tells the library the sign."""
    return larger(y + condition * (x - y), smaller(x, y))


def _power(a: int, b: int) -> int:
    _expect(not is_symbol(b) and 0 <= b <= 4)
    return reduce(operator.mul, [a] * b, 1)


_REDUCTIONS: dict[str, Callable[[int, int], int]] = {
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
    "ReduceMax": larger,
    "ReduceMin": smaller,
}
_RULES: dict[str, Callable[..., int]] = {
    "Cast": lambda a: a,
    "CastLike": lambda a: a,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": _remainder,
    "Pow": _power,
    "Neg": operator.neg,
    "Abs": lambda a: larger(a, -a),
    "Min": lambda *sizes: reduce(smaller, sizes),
    "Max": lambda *sizes: reduce(larger, sizes),
    "Equal": lambda a, b: 1 - _differs(a, b),
    "Less": lambda a, b: _exceeds(b, a),
    "LessOrEqual": lambda a, b: 1 - _exceeds(a, b),
    "Greater": _exceeds,
    "GreaterOrEqual": lambda a, b: 1 - _exceeds(b, a),
    "Not": lambda a: 1 - a,
    "And": smaller,
    "Or": larger,
    "Xor": _differs,
    "Where": _choice,
}
