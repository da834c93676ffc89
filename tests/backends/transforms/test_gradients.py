"""Gradients through every operator, against finite differences that NumPy takes."""

import numpy as np
import onnx
import pytest
from onnx_ir import DataType

import onnx_aa as aa
from onnx_aa.core.value_types import element_type
from onnx_aa.dispatch import registry
from onnx_aa.kernels._kernel import KERNELS
from tests.backends.transforms.calls import ON_NUMPY, calls_by_operator, each, jitter, leaves
from tests.backends.transforms.libraries import at_once, grad

NO_GRADIENT = {
    "its inputs are host parameters, which decide the output": ["MelWeightMatrix", "Range"],
    "it draws random numbers, whose distribution alone depends on the input": [
        *("Bernoulli", "RandomNormalLike", "RandomUniformLike"),
    ],
    "it chooses tokens, and reads their scores on the host": ["BeamSearch", "WhisperBeamSearch"],
    "it reinterprets bits": ["BitCast"],
    "it works on Python dicts": ["CastMap", "DictVectorizer", "ZipMap"],
    "it rounds its input to 8 bits": ["DynamicQuantizeMatMul"],
    "it is a gradient itself, and has its own tests": ["Gradient"],
}
STEP_FUNCTIONS = {
    *("Binarizer", "Ceil", "EyeLike", "Floor", "Hardmax", "LabelEncoder", "OneHotEncoder"),
    *("Round", "Sign", "TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
}
"""Their gradient is zero, which is checked like any other."""
EXCUSED = {op_type for names in NO_GRADIENT.values() for op_type in names}


def allows(formal, type_):
    return formal.allowed is None or type_ in map(element_type, formal.allowed)


def takes_and_gives_floats(domain, op_type):
    signature = registry.resolve(op_type, domain, registry.newest_opset(domain)).signature
    sides = (signature.inputs, signature.outputs)
    return all(any(allows(formal, DataType.FLOAT) for formal in side) for side in sides)


def with_slope(calls):
    return [
        call for call in calls if call.floats and call.gives_floats and call.op_type not in EXCUSED
    ]


CALLS = {
    key: chosen
    for key, calls in calls_by_operator().items()
    if takes_and_gives_floats(*key) and (chosen := with_slope(calls))
}


def generic(call, random):
    """The call away from ties and kinks, in float64 unless the schema or a subgraph forbids it."""
    formals = [call.operator.signature.input(i) for i in call.floats]
    has_graph = any(isinstance(value, onnx.GraphProto) for value in call.keywords.values())
    if all(allows(formal, DataType.DOUBLE) for formal in formals) and not has_graph:
        call = call.with_inputs({i: each(np.float64, call.inputs[i]) for i in call.floats})
    moved = {i: each(lambda x: jitter(np.asarray(x), random), call.inputs[i]) for i in call.floats}
    return call.with_inputs(moved)


class Check:
    """A random weighted sum of a call's float outputs, and its slope along random directions."""

    def __init__(self, call):
        random = np.random.default_rng(0)
        self.call = call = generic(call, random)
        outputs = call.run(ON_NUMPY)
        self.weights = {
            index: random.uniform(0.5, 1.5, y.shape).astype(y.dtype) * np.isfinite(y)
            for index, y in enumerate(outputs)
            if y.dtype.kind == "f"
        }
        self.point = {index: call.inputs[index] for index in call.floats}
        self.directions = {
            index: each(lambda x: random.uniform(-1, 1, x.shape).astype(x.dtype), value)
            for index, value in self.point.items()
        }
        arrays = leaves([*self.point.values(), *self.weights.values()])
        is_double = all(x.dtype == np.float64 for x in arrays)
        self.step, self.tolerance = (1e-7, 1e-5) if is_double else (2e-3, 1e-2)

    def terms(self, runner, point):
        outputs, xp = self.call.with_inputs(point).run(runner), runner.backend.xp
        return [
            xp.where(runner.array(np.asarray(w != 0)), outputs[i], 0) * runner.array(np.asarray(w))
            for i, w in self.weights.items()
        ]

    def difference(self, index):
        """The slope along one input's direction, and the size of the terms that it sums."""
        value, direction = self.point[index], self.directions[index]

        def terms_at(step):
            moved = [
                np.asarray(x + step * d)
                for x, d in zip(*map(leaves, (value, direction)), strict=True)
            ]
            point = {index: moved if isinstance(value, list) else moved[0]}
            return np.concatenate([y.ravel() for y in self.terms(ON_NUMPY, point)], dtype=float)

        slopes = (terms_at(self.step) - terms_at(-self.step)) / (2 * self.step)
        return slopes.sum(), np.linalg.norm(slopes)

    def verify(self, runner):
        def loss(point):
            return sum(y.sum() for y in self.terms(runner, point))

        point = {index: runner.array(value) for index, value in self.point.items()}
        function = grad(runner, loss)
        function = at_once(runner, function) if self.call.is_traceable else function
        gradients = aa.to_numpy(function(point))
        for index, direction in self.directions.items():
            pairs = zip(leaves(gradients[index]), leaves(direction), strict=True)
            slope = sum(np.sum(gradient * d, dtype=float) for gradient, d in pairs)
            expected, size = self.difference(index)
            assert slope == pytest.approx(expected, abs=self.tolerance * (size + 0.01)), index


def chosen(start, stop, marks=()):
    calls = [call for calls in CALLS.values() for call in calls[start:stop]]
    return [pytest.param(call, id=call.name, marks=marks) for call in calls]


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("call", chosen(0, 1) + chosen(1, 3, pytest.mark.full_on_jax))
def test_gradient_matches_finite_differences(backend, call):
    Check(call).verify(backend)


@pytest.mark.only("torch")
@pytest.mark.parametrize("call", chosen(3, None, pytest.mark.full))
def test_gradient_of_each_further_call(backend, call):
    Check(call).verify(backend)


def test_no_operator_of_floats_is_left_out():
    operators = {key for key in KERNELS if key[0] in registry.KNOWN_OPSETS}
    missing = {key for key in operators - CALLS.keys() if takes_and_gives_floats(*key)}
    assert {op_type for _, op_type in missing} == EXCUSED


def test_only_step_functions_are_checked_where_they_are_flat():
    def is_flat(check):
        return not any(check.difference(index)[1] for index in check.point)

    assert {key[1] for key, calls in CALLS.items() if is_flat(Check(calls[0]))} == STEP_FUNCTIONS
