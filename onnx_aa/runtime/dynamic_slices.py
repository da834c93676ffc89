"""A Slice of a fixed width at a start that is traced, as in `lax.dynamic_slice`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.value_types import Array, Symbolic, Value
from onnx_aa.dispatch.binder import Bound
from onnx_aa.kernels._checks import normalize_axes
from onnx_aa.passes.survey import Survey

Terms: TypeAlias = dict[tuple[ir.Value, int] | None, int]
"""A sum of elements of values, each with its factor. The key None has the constant term."""
_DEEPEST = 8
_KEEPING = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def widths_of(node: ir.Node, survey: Survey, known: Container[ir.Value]) -> list[Terms] | None:
    """For a Slice at a computed start: each end less its start, if shapes alone decide that."""
    if node.op_identifier() != ("", "Slice", "") or len(node.inputs) < 3:
        return None
    starts, ends, axes, steps = (*node.inputs[1:], None, None)[:4]
    rest = [survey.constant(value) for value in (axes, steps) if value is not None]
    if not (starts and ends and all(rest)) or starts in known or ends in known:
        return None
    if steps is not None and (np.asarray(rest[-1]) != 1).any():
        return None

    def length(value: ir.Value) -> int:
        """A guess. The widths are checked when the program runs."""
        tensor, maker = survey.constant(value), value.producer()
        if tensor is not None or maker is None or maker.op_type not in ("Concat", "Add", "Cast"):
            size = value.shape[0] if value.shape and len(value.shape) == 1 else 1
            return tensor.size if tensor else size if isinstance(size, int) else 1
        sizes = [length(x) for x in maker.inputs if x and x.producer() is not maker]
        return sum(sizes) if maker.op_type == "Concat" else max(sizes)

    def add(total: Any, value: Any, index: int, factor: int, depth: int) -> None:
        tensor, maker = survey.constant(value), value.producer()
        op = maker.op_type if maker in survey.calls and depth and value not in known else None
        if tensor is not None and tensor.size:
            total[None] += factor * int(tensor.numpy().flat[min(index, tensor.size - 1)])
        elif op in _KEEPING and getattr(survey.type_of(maker.inputs[0]), "name", "").startswith(
            "INT"
        ):
            add(total, maker.inputs[0], index, factor, depth - 1)
        elif op in ("Add", "Sub"):
            for x, sign in zip(maker.inputs, (1, 1 if op == "Add" else -1), strict=True):
                add(total, x, index, factor * sign, depth - 1)
        elif op == "Mul" and (scale := survey.constant(maker.inputs[1])) and scale.size == 1:
            add(total, maker.inputs[0], index, factor * scale.numpy().item(), depth - 1)
        elif op == "Concat":
            for x in maker.inputs:
                if 0 <= index < length(x):
                    add(total, x, index, factor, depth - 1)
                index -= length(x)
        else:
            total[value, index] += factor

    widths = []
    for index in range(rest[0].size if rest and rest[0] else max(length(starts), length(ends))):
        total: Any = Counter()
        add(total, ends, index, 1, _DEEPEST)
        add(total, starts, index, -1, _DEEPEST)
        widths.append({term: factor for term, factor in total.items() if factor})
    return widths if all(value in known for value in values_in(widths)) else None


def values_in(widths: Sequence[Terms]) -> list[ir.Value]:
    return list(dict.fromkeys(term[0] for width in widths for term in width if term))


def with_widths(ctx: Context, bound: Bound, widths: Sequence[Terms]) -> Callable[..., Any]:
    """The Slice, which takes `values_in(widths)` after its own inputs."""
    count, values = len(bound.roles), values_in(widths)
    axes = tuple(map(int, bound.call.constants.get(3, range(len(widths)))))

    def run(*inputs: Value) -> Sequence[Value]:
        if not any(type(x) is Symbolic and x.items is None for x in inputs[1:3]):
            return bound.run(*inputs[:count])
        given = {
            v: np.ravel(getattr(x, "items", x)).tolist()
            for v, x in zip(values, inputs[count:], strict=True)
        }
        x, starts, ends = map(ctx.to_device, inputs[:3])
        for index, axis in enumerate(normalize_axes(axes, x.ndim)):
            terms = widths[index].items()
            width = sum(n * (given[t[0]][t[1] % len(given[t[0]])] if t else 1) for t, n in terms)
            x = _window(ctx, x, axis, starts[index], ends[index], width)
        return (x,)

    return run


def _window(ctx: Context, x: Array, axis: int, start: Array, end: Array, width: int) -> Array:
    size = ctx.to_device(Symbolic.of([x.shape[axis]], (), DataType.INT64))
    first, stop = (ctx.xp.where(i < 0, i + size, i) for i in (start, end))
    first, stop = ctx.xp.where(first < 0, 0, first), ctx.xp.where(stop > size, size, stop)
    problem = f"a Slice was traced for a width of {width}, but goes past an end of its axis."
    fits = stop - first == width
    # What `jax.export` makes cannot raise, but it reads NaN past the end.
    first = ctx.xp.where(fits, ctx.primitives.check(first, fits, problem), size)
    positions = ctx.xp.arange(width, dtype=ctx.index_dtype, device=ctx.device)
    return ctx.primitives.take(x, positions + first, axis=axis)
