"""The gradients of the node cases as models to train, against finite differences on NumPy.

Each case's inputs become its weights, so `to_function` decides what has a gradient, and the
rewrites meet the expanded cases as they would an exported model.
"""

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from tests.backends.transforms.calls import jitter, leaves
from tests.backends.transforms.libraries import at_once, grad
from tests.node_cases import data_sets, node_cases, operator_of

STEP, FLOAT32_STEP = 1e-6, 1e-3
MOST_ELEMENTS = 50_000
WITH_INFINITIES = [
    "test_attention_4d_softcap_neginf_mask",
    "test_mod_float_edge_cases_fmod_0_float32",
]


def is_float(x):
    return isinstance(x, np.ndarray) and "float" in x.dtype.name and x.itemsize > 1


def is_trainable(case):
    feeds, expected = next(data_sets(case))
    is_small = all(x.size <= MOST_ELEMENTS for x in leaves([*feeds.values(), *expected]))
    has_weight = any(is_float(x) and x.ndim and x.size for x in feeds.values())
    return is_small and has_weight and any(map(is_float, leaves(expected)))


def trainable_cases():
    """Without --full, torch takes a plain and an expanded case of each operator."""
    names = [name for name, case in sorted(node_cases().items()) if is_trainable(case)]
    sample = sorted({(operator_of(n), "_expanded" in n): n for n in reversed(names)}.values())
    # tests/backends/transforms differentiates each operator on JAX.
    marks = dict.fromkeys(sample, pytest.mark.full_on_jax) | dict.fromkeys(sample[::12], ())
    marks |= dict.fromkeys(WITH_INFINITIES, ())
    return [pytest.param(name, marks=marks.get(name, pytest.mark.full)) for name in names]


class Training:
    """A random weighted sum of a case's finite float outputs, as a function of its weights."""

    def __init__(self, name):
        self.model = onnx.ModelProto()
        self.model.CopyFrom(node_cases()[name].model)
        self._feeds = {}
        for key, x in next(data_sets(node_cases()[name]))[0].items():
            if isinstance(x, np.ndarray):
                self.model.graph.initializer.append(onnx.numpy_helper.from_array(x, key))
            else:
                self._feeds[key] = x
        self.random = np.random.default_rng(0)
        self._on_numpy, params = aa.to_function(self.model, "numpy", float_dtype="float64")
        # Most operators pass a NaN on to the gradient, as docs/transforms.md says.
        numbers = {key: np.where(np.isnan(x), 1, x) for key, x in params.items()}
        self.point = {key: jitter(x, self.random) for key, x in numbers.items()}
        self._factors = {
            index: np.asarray(self.random.uniform(0.5, 1.5, y.shape) * np.isfinite(y))
            for index, y in enumerate(self._outputs(self._on_numpy, self.point))
            if is_float(y)
        }

    def _outputs(self, function, point):
        return leaves(function(point, seed=0, **self._feeds))

    def terms(self, function, point, xp=np):
        outputs = self._outputs(function, point)
        return [
            xp.where(xp.asarray(factor != 0), outputs[index], 0) * xp.asarray(factor)
            for index, factor in self._factors.items()
        ]

    def slopes(self, key, direction, step):
        """Of each term, as one weight moves in this direction."""
        ahead, behind = (
            self.terms(self._on_numpy, {**self.point, key: self.point[key] + way * direction})
            for way in (step, -step)
        )
        changes = [np.ravel(a - b) for a, b in zip(ahead, behind, strict=True)]
        return np.concatenate(changes) / (2 * step)


def size_of(slopes):
    return np.linalg.norm(slopes) + 0.01


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize("name", trainable_cases())
def test_gradient_matches_finite_differences(backend, name):
    if name == "test_pow_types_float32_uint64" and backend.name == "torch":
        pytest.skip("torch has no uint64, and a node that falls back has no gradient")
    training = Training(name)
    if not training.point:
        pytest.skip("its floats decide a shape or are a mask, so they are no parameters")
    options = {"float_dtype": "float64", "native": backend.native, "fallback": "allow"}
    function, _ = aa.to_function(training.model, backend.backend, **options)

    def loss(point):
        return sum(y.sum() for y in training.terms(function, point, backend.backend.xp))

    point = {key: backend.array(x) for key, x in training.point.items()}
    differentiate = grad(backend, loss)
    if operator_of(name) != "Unique":  # The size of its result depends on values.
        differentiate = at_once(backend, differentiate)
    gradients = aa.to_numpy(differentiate(point))
    for key, gradient in gradients.items():
        direction = training.random.uniform(-1, 1, gradient.shape)
        slope = np.sum(gradient * direction)
        slopes, tolerance = training.slopes(key, direction, STEP), 1e-5
        if abs(slope - slopes.sum()) > tolerance * size_of(slopes):
            # Some operators have no float64 form, and their rounding blurs so small a step.
            coarse = training.slopes(key, direction, FLOAT32_STEP)
            if np.linalg.norm(slopes - coarse) > 1e-4 * size_of(slopes):
                slopes, tolerance = coarse, 2e-3
        assert slope == pytest.approx(slopes.sum(), abs=tolerance * size_of(slopes)), key
