"""Shape arithmetic as Python's expressions.

A size is a number, the text of an expression, or a tuple of those. In a tuple, an expression that
begins with a star stands for a part of a shape whose rank is unknown.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from onnx_ir import DataType

from onnx_aa.api.source.text import tuple_of
from onnx_aa.dispatch.binder import Bound
from onnx_aa.runtime.size_arithmetic import RULES, Size, broadcasting, element_rule

_SIGNS = {
    "Add": "+",
    "Sub": "-",
    "Mul": "*",
    "ReduceSum": "+",
    "ReduceProd": "*",
    "Xor": "!=",
    "Equal": "==",
    "Less": "<",
    "LessOrEqual": "<=",
    "Greater": ">",
    "GreaterOrEqual": ">=",
    "And": "and",
    "Or": "or",
}
_FORMS = {
    **{name: f"({{}}) {sign} ({{}})" for name, sign in _SIGNS.items()},
    "Neg": "-({})",
    "Abs": "abs({})",
    "Not": "not ({})",
    "Where": "({1}) if ({0}) else ({2})",
    "Min": "min({}, {})",
    "Max": "max({}, {})",
}
_LARGE = 2**30
"""Arithmetic on such a number may have to wrap, which is left to the operator's definition."""


def written(size: Size) -> str:
    if not isinstance(size, tuple):
        return str(size)
    return size[0][1:] if len(size) == 1 and is_open(size) else tuple_of(map(str, size))


def is_open(size: Size) -> bool:
    """Whether it is a tuple of unknown length."""
    return isinstance(size, tuple) and any(str(item).startswith("*") for item in size)


def length_of(size: Size) -> Size:
    return (
        re.sub(r"^len\((\w+)\.shape\)$", r"\1.ndim", f"len({written(size)})")
        if is_open(size)
        else len(size)
    )


def shape_of(array: str, rank: int | None, start: int = 0, end: int | None = None) -> Size:
    if rank is not None:
        return tuple(f"{array}.shape[{axis}]" for axis in range(rank)[start:end])
    return _part(f"{array}.shape", start, end) if start or end is not None else (f"*{array}.shape",)


def index_of(starts: Size, ends: Size, axes: Size = (), steps: Size = ()) -> str | None:
    """A Slice as Python's index, if it goes forward along known axes."""
    if not all(isinstance(x, tuple) and not is_open(x) for x in (starts, ends, axes, steps)):
        return None
    axes, steps = axes or range(len(starts)), steps or (1,) * len(starts)
    is_known = all(isinstance(x, int) for x in (*axes, *steps)) and len(set(axes)) == len(axes)
    if not (is_known and 0 < len(starts) == len(ends) == len(axes) == len(steps)):
        return None
    if not all(0 < step < _LARGE for step in steps) or min(axes) < 0 <= max(axes):
        return None
    spans = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        bounds = [str(start or ""), "" if isinstance(end, int) and end >= 2**31 - 1 else str(end)]
        space = "" if all(re.fullmatch(r"-?\w*", x) for x in bounds) else " "
        spans[axis] = f"{space}:{space}".join(bounds + [str(step)] * (step > 1)).strip()
    reach = range(min(axes), 0) if min(axes) < 0 else range(max(axes) + 1)
    return ", ".join(["..."] * (min(axes) < 0) + [spans.get(axis, ":") for axis in reach])


def computed(bound: Bound, inputs: Sequence[Size]) -> Size:
    """The result of a node that has a rule, or None if the rule does not cover these inputs."""
    name, attributes = bound.call.operator.op_type, bound.call.attributes
    try:
        if name != "Concat" and any(map(is_open, inputs)):
            return _of_open(name, *inputs)
        if name in ("ReduceSum", "ReduceProd"):
            total = reduce(partial(_element, bound), inputs[0])
            ones = RULES[name]((1,), *inputs[1:], **attributes)
            return (total,) if isinstance(ones, tuple) else total
        if name in RULES:
            return RULES[name](*inputs, **attributes)
        return broadcasting(partial(_element, bound), may_grow=False)(*inputs)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _of_open(name: str, data: Size, *rest: Size) -> Size:
    if any(isinstance(x, str) for size in rest for x in (size if type(size) is tuple else [size])):
        return None
    match name, rest:
        case "Gather", (int(index),):
            return f"{written(data)}[{index}]"
        case "Gather", (tuple(indices),):
            return tuple(f"{written(data)}[{index}]" for index in indices)
        case "Slice", ((start,), (end,), *more) if more[1:] in ([], [None], [(1,)]):
            return _part(written(data), start, end if end < _LARGE else None)
    return None


def _part(shape: str, start: int, end: int | None) -> Size:
    if (end or 0) == start + 1 and end != 0:
        return (f"{shape}[{start}]",)
    return (f"*{shape}[{start or ''}:{'' if end is None else end}]",)


def _element(bound: Bound, *items: Any) -> Any:
    name, numbers = bound.call.operator.op_type, [x for x in items if not isinstance(x, str)]
    if any(abs(x) > _LARGE for x in numbers):
        raise OverflowError
    if len(numbers) == len(items) and not name.startswith("Reduce"):
        return element_rule(bound)(*items)
    if name == "Where" and not isinstance(items[0], str):
        return items[1] if items[0] else items[2]
    if (name, numbers) in (("Mul", [1]), ("ReduceProd", [1]), ("Add", [0])) and len(items) == 2:
        return next(x for x in items if isinstance(x, str))
    is_natural = not re.search(r"(?<!\[)-|λ\d+\b(?!\.)", " ".join(map(str, items)))
    if (
        name == "Equal"
        and numbers
        and numbers[0] < 0
        and re.fullmatch(r"\w+\.shape\S*", str(items[0]))
    ):
        return False
    if name == "Cast":
        flags = (bound.call.input_types[0] == DataType.BOOL, bound.output_type(0) == DataType.BOOL)
        form = {(False, True): "({}) != 0", (True, False): "int({})"}.get(flags, "{}")
    elif name in ("Div", "Mod") and (is_natural or items[1] in numbers) and items[1] != 0:
        if name == "Mod" and bound.call.attributes.get("fmod") and not is_natural:
            raise ValueError
        form = (
            "({}) % ({})" if name == "Mod" else "({}) // ({})" if is_natural else "int(({}) / ({}))"
        )
    else:
        form = _FORMS[name]
    if form.count("{") != len(items):
        raise ValueError
    return re.sub(r"^not (\S+) == (\S+)$", r"\1 != \2", ast.unparse(ast.parse(form.format(*items))))
