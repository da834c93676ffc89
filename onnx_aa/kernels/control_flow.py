"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnx_aa.core.context import Context
from onnx_aa.core.errors import InvalidArgumentError, InvalidModelError
from onnx_aa.core.symbols import as_numbers
from onnx_aa.core.value_types import (
    UNKNOWN,
    Array,
    HostArray,
    Symbolic,
    Type,
    Value,
    element_type,
    type_name,
)
from onnx_aa.kernels._checks import move_axis, normalize_axis
from onnx_aa.kernels._kernel import Anywhere, Body, Condition, kernel

Types = Type | Sequence[Type]


def _agree(first: Sequence[Type], second: Sequence[Type], what: str) -> list[Type]:
    """Two lists of types that must be the same, as far as they are known."""
    is_same = len(first) == len(second) and all(
        a == b or UNKNOWN in (element_type(a), element_type(b))
        for a, b in zip(first, second, strict=True)
    )
    if not is_same:
        a, b = (", ".join(map(type_name, types)) for types in (first, second))
        raise InvalidModelError(f"{what} must have the same types, but have ({a}) and ({b}).")
    return [b if element_type(a) == UNKNOWN else a for a, b in zip(first, second, strict=True)]


def _if_types(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Types:
    then, otherwise = (attributes[name].infer([]) for name in ("then_branch", "else_branch"))
    if then is None or otherwise is None:
        return UNKNOWN
    return _agree(then, otherwise, "the outputs of both branches")


@kernel("If", output_types=_if_types, halves=True, data_dependent=True)
def if_(ctx: Context, cond: Condition, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    """The outputs of `then_branch` if the condition is true, and else those of `else_branch`."""
    return tuple(ctx.primitives.cond(cond, then_branch, else_branch))


def _carry(state: Sequence[Type], results: Sequence[Type] | None) -> Types:
    if results is None:
        return UNKNOWN
    carried = _agree(state, results[: len(state)], "the state before and after the body")
    return [*carried, *results[len(state) :]]


def _loop_types(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Types:
    state = input_types[2:]
    results = attributes["body"].infer([DataType.INT64, DataType.BOOL, *state])
    return _carry(state, results and results[1:])


@kernel("Loop", output_types=_loop_types, halves=True, data_dependent=True)
def loop(
    ctx: Context,
    m: Condition | None,
    cond: Condition | None,
    v_initial: Sequence[Anywhere],
    body: Body,
) -> tuple[Value, ...]:
    """Run the body while the condition holds, at most `m` times.

        for i in range(m):
            if not cond: break
            cond, *state, *row = body(i, cond, *state)

    The outputs are the last state, and then each value of the rows, stacked along a new first axis.
    Without `m` there is no bound. Without `cond` it starts as true, and as in onnxruntime the
    body's condition still ends the loop.
    """
    condition = np.asarray(True) if cond is None else cond
    state, outputs = ctx.primitives.loop(_as_declared(ctx, body), m, condition, v_initial)
    if outputs is None:
        outputs = _no_rows(ctx, body.output_shapes[1:], len(state))
    return *state, *outputs


def _as_declared(ctx: Context, body: Body) -> Callable[..., Sequence[Value]]:
    """The body, which may declare its trip number and condition with the shape [1]."""
    if all(shape is None or not shape for shape in body.input_shapes[:2]):
        return body

    def reshaped(x: Array, shape: Sequence[int | None] | None) -> Array:
        if shape is not None and isinstance(x, Symbolic):
            x = ctx.to_device(x)
        return x if shape is None else ctx.namespace_of(x).reshape(x, (1,) * len(shape))

    return lambda *inputs: body(*map(reshaped, inputs[:2], body.input_shapes), *inputs[2:])


def _no_rows(
    ctx: Context, shapes: Sequence[Sequence[int | None] | None], skip: int
) -> list[HostArray]:
    """The scan outputs of a body that never ran. A size that it does not declare is zero."""
    outputs = []
    for index in range(skip, max(len(shapes), ctx.num_outputs)):
        shape = shapes[index] if index < len(shapes) else None
        type_ = ctx.output_types[min(index, len(ctx.output_types) - 1)] or DataType.FLOAT
        outputs.append(ctx.empty_on_host((0, *(size or 0 for size in shape or ())), type_))
    return outputs


def _scan_types(attributes: Mapping[str, Any], input_types: Sequence[Type]) -> Types:
    scanned = attributes["num_scan_inputs"]
    if not 1 <= scanned <= len(input_types):
        raise InvalidArgumentError(
            f"num_scan_inputs is {scanned}, but there are {len(input_types)} inputs. It must be "
            "at least 1, and at most that."
        )
    return _carry(input_types[:-scanned], attributes["body"].infer(input_types))


@kernel("Scan", since=9, output_types=_scan_types, halves=True)
def scan(
    ctx: Context,
    initial_state_and_scan_inputs: Sequence[Array],
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: tuple[int, ...] = (),
    scan_input_directions: tuple[int, ...] = (),
    scan_output_axes: tuple[int, ...] = (),
    scan_output_directions: tuple[int, ...] = (),
) -> tuple[Array, ...]:
    """Run the body along the last `num_scan_inputs` inputs. The others are its first state.

        for slices in zip(*scan_inputs):
            *state, *row = body(*state, *slices)

    The outputs are the last state, and then each value of the rows, stacked. Each scanned input and
    stacked output has its own axis, 0 by default, and runs backward if its direction is 1.
    """
    state = initial_state_and_scan_inputs[:-num_scan_inputs]
    inputs = []
    for index, x in enumerate(initial_state_and_scan_inputs[-num_scan_inputs:]):
        xp = ctx.namespace_of(x)
        x = move_axis(xp, x, normalize_axis(_entry(scan_input_axes, index), x.ndim), 0)
        inputs.append(xp.flip(x, axis=0) if _entry(scan_input_directions, index) else x)
    lengths = [x.shape[0] for x in inputs]
    if any(length != lengths[0] for length in lengths):
        raise InvalidArgumentError(
            f"the scan inputs have the lengths {lengths}. Give them all the same one."
        )

    state, stacked = ctx.primitives.scan(body, state, inputs)
    if stacked is None:
        stacked = _no_rows(ctx, body.output_shapes, len(state))
    outputs = []
    for index, y in enumerate(stacked):
        xp = ctx.namespace_of(y)
        y = xp.flip(y, axis=0) if _entry(scan_output_directions, index) else y
        outputs.append(move_axis(xp, y, 0, normalize_axis(_entry(scan_output_axes, index), y.ndim)))
    return *state, *outputs


def _entry(values: Sequence[int], index: int) -> int:
    if values and index >= len(values):
        raise InvalidArgumentError(
            f"the axes or directions {list(values)} are too few. Give one for each scanned value."
        )
    return values[index] if values else 0


@kernel("Scan", since=8, output_types=lambda a, types: _scan_types(a, types[1:]), halves=True)
def scan_8(
    ctx: Context,
    sequence_lens: tuple[int, ...] | None,
    initial_state_and_scan_inputs: Sequence[Array],
    body: Body,
    num_scan_inputs: int,
    directions: tuple[int, ...] = (),
) -> tuple[Array, ...]:
    """Scan each item of a batch along axis 1, for its first sequence_lens[b] steps.

    At opset 8, every input and output has a batch axis first. Stacked outputs are padded with
    zeros.
    """
    values = initial_state_and_scan_inputs
    num_states = len(values) - num_scan_inputs
    batch, longest = as_numbers(values[-1].shape[:2], "to scan each item on its own")
    lengths = (longest,) * batch if sequence_lens is None else sequence_lens
    if len(lengths) != batch or not all(0 <= length <= longest for length in lengths):
        raise InvalidArgumentError(
            f"sequence_lens is {list(lengths)}. Give {batch} lengths from 0 to {longest}."
        )
    items = []
    for item, length in enumerate(lengths):
        own = [x[item, ...] for x in values[:num_states]]
        own += [x[item, :length, ...] for x in values[num_states:]]
        results = list(map(ctx.to_device, scan(ctx, own, body, num_scan_inputs, (), directions)))
        for index, y in enumerate(results[num_states:], num_states):
            xp = ctx.namespace_of(y)  # A type that the library lacks stays on the host.
            device = ctx.device if xp is ctx.xp else None
            rest = xp.zeros((longest - length, *y.shape[1:]), dtype=y.dtype, device=device)
            results[index] = xp.concat([y, rest])
        items.append(results)
    return tuple(ctx.namespace_of(column[0]).stack(column) for column in zip(*items, strict=True))
