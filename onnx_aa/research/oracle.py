"""The oracle: the definitions, which compute each node in float64 and round it once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

import numpy as np
from onnx_ir import DataType

from onnx_aa.api.session import Session
from onnx_aa.core.backend import Backend
from onnx_aa.core.errors import Error
from onnx_aa.core.libraries import host
from onnx_aa.core.limits import Limits
from onnx_aa.core.value_types import HALVES, NUMPY_DTYPES, Value, element_type
from onnx_aa.dispatch.binder import Bound, bind
from onnx_aa.dispatch.parameters import Role
from onnx_aa.load import ModelSource
from onnx_aa.research.watch import Watcher
from onnx_aa.runtime.plan import Kind, Step

_NARROW = {*HALVES, DataType.FLOAT}


def oracle(model: ModelSource, feeds: Mapping[str, Value]) -> list[Value]:
    """A model's outputs. Every value has the type that the model gives it."""
    return Watcher(Session(model, _backend(), optimize=False), _in_float64, _backend()).run(feeds)


@cache
def _backend() -> Backend:
    """float64 has no wider type, so its sums and norms are rescued where they leave its range."""
    return replace(host().definitions, keeps_range=True)


def _in_float64(step: Step, inputs: Sequence[Value]) -> Sequence[Value]:
    bound = step.bound
    if bound is None or step.kind is Kind.SHAPE or not (narrow := _narrow_inputs(bound)):
        return step.run(*inputs)
    types = [DataType.DOUBLE if i in narrow else t for i, t in enumerate(bound.call.input_types)]
    run = step.run  # Where a schema has no float64, its kernel takes such arrays all the same.
    with suppress(Error):
        run = bind(replace(bound.call, input_types=types), bound.backend, Limits()).run
    narrow = {i for i in narrow if inputs[i] is not None}  # An optional may be empty.
    results = run(*(x.astype(np.float64) if i in narrow else x for i, x in enumerate(inputs)))
    return [
        y if y is None else y.astype(NUMPY_DTYPES[element_type(bound.output_type(index))])
        for index, y in enumerate(results)
    ]


def _narrow_inputs(bound: Bound) -> set[int]:
    """Return the positions of the inputs to cast to float64."""
    operator = bound.call.operator
    gives_tensors = all(isinstance(type_, DataType) for type_ in bound.output_types)
    if not (operator.is_built_in and gives_tensors):
        return set()
    if bound.call.bodies or operator.kernel.random or operator.kernel.exact_types:
        return set()
    inputs = enumerate(zip(bound.roles, bound.call.input_types, strict=True))
    return {i for i, (role, type_) in inputs if role is Role.DEVICE and type_ in _NARROW}
