"""Which node cases run on a device, and which of them need no values."""

from functools import cache

from onnx_aa.core.value_types import NUMPY_DTYPES
from onnx_aa.dispatch.parameters import Role
from onnx_aa.runtime.plan import Kind
from onnx_aa.runtime.program import Options, Program
from tests.node_cases import INVERSE_DFT_CASES, node_cases, why_unmatchable


@cache
def chosen_cases(every=1, operators=1):
    """Every so many of all cases, and the first case of every so many operators."""
    cases = [
        case
        for name, case in sorted(node_cases().items())
        if not why_unmatchable(name) and name not in INVERSE_DFT_CASES
    ]
    single = [case for case in reversed(cases) if len(case.model.graph.node) == 1]
    first = {case.model.graph.node[0].op_type: case.name for case in single}
    chosen = {*sorted(first.values())[::operators], *(case.name for case in cases[::every])}
    return [case for case in cases if case.name in chosen]


def steps_of(case, backend):
    return Program(case.model, None, Options(fallback="allow")).survey(backend).steps


def needs_values(case, backend):
    """Whether a shape or a branch depends on a computed tensor, or NumPy has to step in."""
    steps = steps_of(case, backend)
    on_device = {value for step in steps if step.kind is Kind.DEVICE for value in step.node.outputs}
    for step in steps:
        if step.kind is Kind.FALLBACK or step.bound.call.operator.kernel.data_dependent:
            return True
        for value, role in zip(step.node.inputs, step.bound.roles, strict=False):
            if role in (Role.HOST, Role.CONDITION) and value in on_device:
                return True
    return False


def is_native(backend, value):
    """Whether users get arrays of this one's type from the backend, and not from NumPy."""
    return any(NUMPY_DTYPES[type_] == value.dtype for type_ in backend.dtypes)
