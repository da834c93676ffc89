"""Finds the work for which 32-bit types cannot stand in for 64-bit ones.

Most models only look up, move and compare their int64 values, which int32 does just as well.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import DataType

from onnx_aa.core.value_types import Type, element_type
from onnx_aa.dispatch.binder import Bound
from onnx_aa.dispatch.parameters import Role
from onnx_aa.runtime.plan import NOTHING, Kind, Step

_LONG = {DataType.INT64: DataType.INT32, DataType.UINT64: DataType.UINT32}
_DOUBLES = frozenset({DataType.DOUBLE, DataType.COMPLEX128})
_THROUGH_FLOATS = frozenset(
    {"Gemm", "Pow", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "Resize", "Shrink", "Upsample"}
)
"""They compute integers in the widest float, and float32 does not hold every int32."""
_GROWING = _THROUGH_FLOATS | {
    *("Abs", "Neg", "Add", "Sub", "Mul", "Div", "PRelu", "BitShift", "BitwiseNot", "BitCast"),
    *("CumSum", "CumProd", "MatMul", "Einsum", "Linear", "WholePower", "Col2Im"),
    *("ReduceSum", "ReduceProd", "ReduceMean", "ReduceL1", "ReduceSumSquare"),
}
"""Their results may be larger than any of their inputs."""


def find_wide_outputs(
    steps: Sequence[Step], constants: Collection[int], outputs: Sequence[int]
) -> frozenset[int] | None:
    """None if a plan can do without 64 bits. Otherwise, its integer outputs that may need them."""
    needs_64_bits = False
    large: set[int] = set()
    exact = {NOTHING, *constants}  # The host computes these, and uploads none that is too large.
    for step in steps:
        if step.kind is Kind.CONVERT and exact >= set(step.inputs):
            exact.update(step.outputs)
        if (bound := step.bound) is None:
            large.update(() if large.isdisjoint(step.inputs) else step.outputs)
            continue
        operator = bound.call.operator
        if step.kind is Kind.SHAPE and (operator.reads_shape_only or exact >= set(step.inputs)):
            exact.update(step.outputs)
            continue
        needs = call_needs_64_bits(bound, step.bodies.values())
        needs_64_bits |= needs
        assert step.node is not None
        sources = list(zip(step.inputs, step.node.inputs, bound.roles, strict=False))
        # A remainder is smaller than its divisor.
        inherits = any(
            slot in large or (role is Role.DEVICE and _is_large_constant(value))
            for slot, value, role in sources[operator.op_type == "Mod" :]
        )
        if step.bodies:
            inherits |= needs or not large.isdisjoint(step.inputs)
        if inherits or _may_be_wide(bound):
            types = (element_type(bound.output_type(i)) for i in range(len(step.outputs)))
            large.update(slot for slot, t in zip(step.outputs, types, strict=True) if t in _LONG)
    if not needs_64_bits:
        return None
    return frozenset(index for index, slot in enumerate(outputs) if slot in large)


def _is_large_constant(value: ir.Value | None) -> bool:
    tensor = None if value is None else value.const_value
    if tensor is None or tensor.dtype not in _LONG:
        return False
    array, narrow = tensor.numpy(), _LONG[tensor.dtype]
    return bool(((array < narrow.min) | (array > narrow.max)).any())


def call_needs_64_bits(bound: Bound, bodies: Iterable[Any]) -> bool:
    """Its bodies are plans, or say as those do what they need."""
    call = bound.call
    if call.bodies:
        return any(body.wide_outputs is not None for body in bodies)
    outputs = set(map(element_type, bound.output_types))
    inputs = (element_type(type_) for type_ in call.input_types if type_ is not None)
    if not _DOUBLES.isdisjoint([*inputs, *outputs]):
        return True
    is_rounded = call.operator.op_type in _THROUGH_FLOATS and not outputs.isdisjoint(_LONG.values())
    return is_rounded or _may_be_wide(bound)


def _may_be_wide(bound: Bound) -> bool:
    """Whether a call may turn values that fit 32 bits into a 64-bit integer that does not."""
    call, operator = bound.call, bound.call.operator
    targets = _LONG.keys() & map(element_type, bound.output_types)
    if not targets or call.bodies:
        return False
    if operator.op_type in ("Cast", "CastLike"):
        return not _always_fits(call.input_types[0], targets.pop())
    is_reducing = call.attributes.get("reduction", "none") not in ("none", "max", "min")
    return operator.op_type in _GROWING or is_reducing or not operator.is_built_in


def _always_fits(source: Type | None, target: DataType) -> bool:
    if source in (target, DataType.BOOL):
        return True
    if not isinstance(source, DataType) or not source.is_integer():
        return False
    return bool(_LONG[target].min <= source.min and source.max <= _LONG[target].max)
