"""Shape arithmetic on Python's numbers, and on the symbols of a trace with dynamic shapes.

On numbers it costs a twentieth of what it does on arrays. A size of rank 0 is an int or a bool, and
a short one of rank 1 a tuple of those. Each rule covers the usual use of its operator. For any
other it raises, whereupon the operator's kernel gives the result, or the error.

A value that holds symbols takes the same rules for its elements, and a flag that depends on a
symbol is a symbol whose value is 0 or 1. Float arithmetic is put off until its result is an integer
again. What has no rule runs on the device, and its result can be data or a condition, but no shape.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from math import prod
from typing import Any, TypeAlias

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.backend import Backend
from onnx_aa.core.symbols import (
    is_at_least,
    is_symbol,
    is_zero,
    larger,
    simplified,
    smaller,
    through_floats,
)
from onnx_aa.core.value_types import (
    FLOATS,
    HOST_ARRAYS,
    NUMPY_DTYPES,
    Array,
    FloatOfSize,
    HostArray,
    Symbolic,
    Value,
    element_type,
)
from onnx_aa.dispatch.binder import Bound, Call
from onnx_aa.passes.float_uses import MOVES
from onnx_aa.passes.sizes import SMALL

Size: TypeAlias = Any
Rule: TypeAlias = Callable[..., Size]

_INTEGERS = (DataType.INT64, DataType.INT32)
_TYPES = frozenset({*_INTEGERS, DataType.BOOL})
_CLASSES = frozenset({int, bool, tuple, type(None)})
_LARGEST = 2**31 - 1
"""Beyond it a result may have to wrap, which is the kernel's business."""
_GROWING = {"Abs", "Add", "Cast", "Div", "Mul", "Neg", "Pow", "Sub"}
_ROUNDING = {"Ceil", "Floor", "Round"}
_ON_FLOATS = _GROWING | _ROUNDING | {"CastLike", "Max", "Min", "Mod", "Reciprocal", "Sqrt"}
_MOVING = MOVES - {"Cast", "CastLike", "GatherND", "Pad", "Trilu", "Where"}
"""Their first input, or each of Concat's, has all the elements of their results."""


class _NoRuleError(ValueError):
    """The operator's kernel must do it."""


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
    op, given = call.operator, call.attributes
    types = [*bound.output_types, *([] if op.reads_shape_only else call.input_types)]
    if not op.is_built_in or op.domain or not _TYPES.issuperset(filter(None, types)):
        return False
    # Before opset 7, broadcasting had rules of its own.
    return op.op_type in RULES or (op.op_type in _ELEMENTWISE and "broadcast" not in given)


def by_rule(bound: Bound, kernel: Callable[..., Sequence[Value]]) -> Callable[..., Sequence[Size]]:
    """A call on numbers and tuples. `kernel` does the same on arrays, and on symbols."""
    call, name = bound.call, bound.call.operator.op_type
    if name in RULES:
        rule: Rule = partial(RULES[name], **call.attributes)
    else:
        rule = broadcasting(element_rule(bound), name in _GROWING)
    if call.operator.reads_shape_only:
        # The others are symbols, or the tensors that `torch.jit.trace` makes of sizes.
        numbers = frozenset({int, float}).issuperset
        return lambda x: (rule(x) if numbers(map(type, x.shape)) else to_size(kernel(x)[0]),)

    def run(*inputs: Size) -> Sequence[Size]:
        if _CLASSES.issuperset(map(type, inputs)):
            try:
                return (rule(*inputs),)
            except (ArithmeticError, LookupError, TypeError, ValueError):
                pass
        return (to_size(kernel(*to_arrays(call, inputs))[0]),)

    return run


def broadcasting(function: Rule, may_grow: bool) -> Rule:
    def rule(*inputs: Size) -> Size:
        lengths = {len(x) for x in inputs if type(x) is tuple}
        if not lengths:
            y = function(*inputs)
            _expect(not may_grow or abs(y) <= _LARGEST)
            return y
        (length,) = lengths - {1} or {1}
        columns = [
            (x,) * length if type(x) is not tuple else x if len(x) == length else x * length
            for x in inputs
        ]
        y = tuple(map(function, *columns))
        _expect(not may_grow or max(map(abs, y)) <= _LARGEST)
        return y

    return rule


def on_symbols(
    on_host: Bound, on_device: Bound, backend: Backend, inputs: Sequence[Value]
) -> Sequence[Value]:
    """Run a call whose inputs are all on the host, and of which some hold symbols."""
    op = on_host.call.operator

    fill = on_host.call.attributes.get("value") if op.op_type == "ConstantOfShape" else None

    def run_on_device() -> Sequence[Value]:
        x, xp = inputs[0], backend.xp
        if (
            op.op_type == "NonZero" and x.is_all_set and x.ndim == 1
        ):  # torch's way to write a range.
            dtype = backend.dtype(DataType.INT64)
            return [xp.arange(x.shape[0], dtype=dtype, device=backend.device)[None, :]]
        return on_device.run(*on_device.place(backend, inputs, shape=True))

    try:
        _expect(op.is_built_in and not op.domain)
        results = _items(on_host, inputs)
    except _NoRuleError:
        return [
            Symbolic(element_type(on_host.output_type(i)), None, y, op.op_type, bool(np.all(fill)))
            if hasattr(y, "shape") and not isinstance(y, HOST_ARRAYS)
            else y
            for i, y in enumerate(run_on_device())
        ]
    type_ = element_type(on_host.output_type(0))
    has_floats = any(isinstance(item, FloatOfSize) for y in results for item in y.flat)
    arrays = run_on_device() if has_floats else [None] * len(results)
    return [
        Symbolic(type_, y, array)
        if any(map(_is_symbolic, y.flat))
        else y.astype(NUMPY_DTYPES[type_])
        for y, array in zip(results, arrays, strict=True)
    ]


def _expect(has_rule: object) -> None:
    if not has_rule:
        raise _NoRuleError


def _is_symbolic(item: object) -> bool:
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
        item = simplified(reduce(_REDUCTIONS[name], _objects(data)))
        return [np.fromiter([item], object).reshape(y.shape)]
    _expect(name in _ELEMENTWISE or name in _ON_FLOATS)
    # CastLike reads only the type of its second input.
    operands = np.broadcast_arrays(*map(_objects, inputs[: 1 if name == "CastLike" else None]))
    y = np.empty(operands[0].shape, object)
    for index in np.ndindex(y.shape):
        y[index] = simplified(_element(bound, [x[index] for x in operands]))
    return [y]


def _moved(bound: Bound, data: Sequence[HostArray], rest: Sequence[Value]) -> list[HostArray]:
    """The results of an operator that only moves elements: its kernel moves their positions."""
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

    if not any(map(_is_symbolic, items)):
        return compute(*items).item()
    if name == "Where" and not _is_symbolic(items[0]):
        return _where(*items)
    if result not in FLOATS and not any(isinstance(x, FloatOfSize | float) for x in items):
        rule, integers = element_rule(bound), map(_to_integer, items)
        return _compare(rule, *integers) if name in _COMPARISONS else rule(*integers)

    floats = [
        x if isinstance(x, FloatOfSize) else FloatOfSize(x) for x in filter(_is_symbolic, items)
    ]
    size = floats[0].size
    _expect(name in _ON_FLOATS and result != DataType.BOOL)
    _expect(all(is_at_least(x.size, size) and is_at_least(size, x.size) for x in floats))

    def of_sizes(sizes: HostArray) -> HostArray:
        columns = (x.compute(sizes) for x in floats)
        return compute(*(next(columns) if _is_symbolic(x) else x for x in items))

    return FloatOfSize(size, of_sizes) if result in FLOATS else through_floats(size, of_sizes)


def element_rule(bound: Bound) -> Rule:
    """What an elementwise operator makes of its elements. Symbols compare through `_compare`."""
    name = bound.call.operator.op_type
    if name in ("Cast", "CastLike"):
        return _to_flag if bound.output_type(0) == DataType.BOOL else _to_integer
    if name not in _ELEMENTWISE or bound.call.attributes.get("fmod"):
        return lambda *inputs: _expect(False)
    return _ELEMENTWISE[name]


def _to_integer(a: int) -> int:
    return int(a) if type(a) is bool else a


def _to_flag(a: int) -> int:
    return _compare(operator.ne, a, 0) if is_symbol(a) else bool(a)


def _compare(holds: Rule, a: int, b: int) -> int:
    """A comparison of symbols: its result for equal ones, changed where it differs for others."""
    sides = [(b - a, holds(0, 1)), (a - b, holds(1, 0))]
    changes = sum(smaller(larger(excess, 0), 1) for excess, y in sides if y != holds(0, 0))
    return 1 - changes if holds(0, 0) else changes


def _where(condition: int, x: int, y: int) -> int:
    if type(condition) is bool or not is_symbol(condition):
        return x if condition else y
    return larger(y + condition * (x - y), smaller(x, y))  # The bound tells the library the sign.


def _quotient(a: int, b: int) -> int:
    """a / b, rounded toward zero."""
    if type(a) is type(b) is int:
        return a // b if (a < 0) == (b < 0) else -(-a // b)
    _expect(is_at_least(b, 0 if is_symbol(b) else 1))
    return larger(a, 0) // b - larger(-a, 0) // b


def _remainder(a: int, b: int) -> int:
    _expect(not is_zero(b))
    return a % b


def _power(a: int, b: int) -> int:
    _expect(not is_symbol(b) and 0 <= b <= 4)
    return prod([a] * b)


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


def _reduce(function: Rule, data: Size, axes: Size = None, keepdims: int = 1) -> Size:
    _expect(axes in (None, (0,), (-1,)) and abs(y := reduce(function, data)) <= _LARGEST)
    return (y,) if keepdims else y


_REDUCTIONS: dict[str, Rule] = {
    "ReduceProd": operator.mul,
    "ReduceSum": operator.add,
    "ReduceMax": larger,
    "ReduceMin": smaller,
}
RULES: dict[str, Rule] = {
    "Shape": lambda data, start=0, end=None: tuple(data.shape)[start:end],
    "Size": lambda data: prod(data.shape),
    "Gather": _gather,
    "Slice": _slice,
    "Concat": _concat,
    "Unsqueeze": _unsqueeze,
    "Squeeze": _squeeze,
    "Reshape": _reshape,
    "ConstantOfShape": _constant_of_shape,
    "Identity": lambda data: data,
    **{name: partial(_reduce, function) for name, function in _REDUCTIONS.items()},
}
_COMPARISONS: dict[str, Rule] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Xor": operator.ne,
}
_ELEMENTWISE: dict[str, Rule] = {
    "Cast": _to_integer,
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
    **_COMPARISONS,
    "Not": lambda flag: not flag if type(flag) is bool else 1 - flag,
    "And": smaller,
    "Or": larger,
    "Where": _where,
}
