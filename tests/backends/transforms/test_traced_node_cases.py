"""The node cases under `jax.jit` and `make_fx`."""

from collections import Counter
from functools import cache

import numpy as np
import pytest

import onnx_aa as aa
from onnx_aa.core.value_types import declared_type, element_type
from onnx_aa.passes.sizes import Sizes
from onnx_aa.passes.survey import Survey
from onnx_aa.runtime.program import Options, Program
from tests.backends.transforms.calls import each
from tests.backends.transforms.libraries import record
from tests.node_cases import assert_case_matches, data_sets, node_cases, why_unmatchable

NAMES = sorted(node_cases())
EVERY = 10
"""Without --full, one case in so many runs."""
COUNTS = {
    "torch": {None: 1917, "element type": 262, "data-dependent": 22, "unmatchable": 27},
    "jax": {None: 1982, "element type": 199, "data-dependent": 22, "unmatchable": 25},
}
"""Of the cases that run (None), and of those that are left out."""


@cache
def survey(name, backend):
    return Program(node_cases()[name].model, None, Options(fallback="allow")).survey(backend)


def why_left_out(name, backend):
    if why_unmatchable(name, backend.name):
        return "unmatchable"
    lowering, graph = survey(name, backend), node_cases()[name].model.graph
    ends = {value.name for value in [*graph.input, *graph.output]}
    types = {element_type(t) for value, t in lowering.types.items() if value.name in ends}
    bounds = [step.bound for step in lowering.steps if step.bound]
    if not types <= backend.dtypes.keys() or any(bound.fallback for bound in bounds):
        return "element type"
    if any(bound.call.is_data_dependent and not bound.call.bodies for bound in bounds):
        return "data-dependent"
    return None


def decoy(x):
    """Other values to record on. Zero is a valid index or length wherever there is one."""
    if x.dtype == bool:
        return np.asarray(~x)
    if x.dtype.kind in "iu":
        return np.zeros_like(x)
    return np.asarray(np.flip(x) / 2 + (1 if x.ndim else 0.3), x.dtype)  # A ratio stays below 1.


def traced_outputs(runner, name, feeds):
    program = Program(node_cases()[name].model, None, Options(fallback="allow"))
    bound = Survey(runner.backend, program.model.opset_imports, program.limits)
    types = {value: declared_type(value) for value in program.inputs}
    sizes = Sizes(bound, bound.bind(program.model.graph, types, program.outputs))
    wanted = {value.name for value in sizes.values}
    constants = {key: x for key, x in feeds.items() if key in wanted or x is None}
    tensors = {key: x for key, x in feeds.items() if key not in constants}
    weights = {key: x for key, x in constants.items() if isinstance(x, np.ndarray)}
    others = {key: x for key, x in constants.items() if key not in weights}
    session = runner.session(node_cases()[name].model, weights=weights)

    def function(*arrays):
        return session.run(None, {**others, **dict(zip(tensors, arrays, strict=True))})

    decoys = [runner.array(each(decoy, x)) for x in tensors.values()]
    return record(runner, function, decoys)(*map(runner.array, tensors.values()))


def check(runner, name):
    if reason := why_left_out(name, runner.backend):
        pytest.skip(f"left out by rule: {reason}")
    case = node_cases()[name]
    for feeds, expected in data_sets(case):
        assert_case_matches(case, traced_outputs(runner, name, feeds), expected)


@pytest.mark.only("torch")
@pytest.mark.parametrize("name", NAMES[::EVERY])
def test_sample_case_is_recorded(backend, name):
    check(backend, name)


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", NAMES[::EVERY])
def test_sample_case_traces(library, name):
    check(library, name)


@pytest.mark.full
@pytest.mark.only("jax")
@pytest.mark.parametrize("name", NAMES[::EVERY])
def test_sample_case_traces_with_portable_primitives(library, name):
    library.native = False
    check(library, name)


@pytest.mark.full
@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("name", sorted({*NAMES} - {*NAMES[::EVERY]}))
def test_case_traces(library, name):
    check(library, name)


@pytest.mark.only("torch", "jax")
def test_how_many_cases_are_left_out(library):
    counts = Counter(why_left_out(name, library.backend) for name in NAMES)
    assert counts == COUNTS[library.name]


@pytest.mark.only("torch", "jax")
def test_data_dependent_cases_are_refused_under_a_trace(library):
    for name in NAMES:
        if why_left_out(name, library.backend) == "data-dependent":
            feeds, _ = next(data_sets(node_cases()[name]))
            with pytest.raises(aa.InvalidArgumentError, match=r"node .* while tracing"):
                traced_outputs(library, name, feeds)
