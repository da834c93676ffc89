"""Scripts in onnxscript's eager mode, beside its own evaluator, and the recipe for folding."""

import re

import numpy as np
import onnx_ir as ir
import pytest

import onnx_aa as aa
from tests.backends.transforms.libraries import grad
from tests.kernels.floats import normal
from tests.oracles import run_onnxruntime
from tests.support import ROOT, assert_matches, parse

pytestmark = pytest.mark.libraries
X = normal(3, 4)


@pytest.fixture
def scripts():
    from tests.api import scripts

    return scripts


@pytest.fixture
def ours():
    from onnxscript.evaluator import default_as

    return default_as(aa.onnxscript_evaluator())


@pytest.mark.parametrize("name", ["layer", "indexing", "branches", "sequences", "running_sum"])
@pytest.mark.only("numpy", "torch", "jax")
def test_a_script_runs_in_the_library_of_its_arguments(library, scripts, ours, name):
    script = getattr(scripts, name)
    expected = script(X)
    with ours:
        y = script(library.array(X))
    assert type(y) is type(library.array(X))
    assert_matches(y, expected, atol=1e-5)


@pytest.mark.only("torch", "jax")
def test_gradients_pass(library, scripts, ours):
    with ours:
        slope = grad(library, lambda x: scripts.scaled(x, gain=3.0).sum())(library.array(X))
    assert_matches(slope, np.float32(X > 0) * 3)


@pytest.mark.only("jax")
def test_a_script_can_be_traced(library, scripts, ours):
    import jax

    expected = scripts.layer(X)
    with ours:
        assert_matches(jax.jit(lambda x: scripts.layer(x))(X), expected, atol=1e-5)


def test_the_manuals_recipe_folds_constants():
    page = (ROOT / "docs" / "reference-evaluator.md").read_text(encoding="utf-8")
    (recipe,) = re.findall(r"^def fold_constants.*?(?=^\S)", page, re.MULTILINE | re.DOTALL)
    exec(recipe, names := {"aa": aa, "ir": ir})
    original = parse("""g (float[3,4] x, float[1] bias) => (float[3,4] y, float[1] noise,
        float[1] c) <float[1] bias = {1}, float[2] pair = {2, 3}> {
      a, b = Split <num_outputs = 2> (pair)
      c = Mul(a, b)
      d = Add(c, bias)
      noise = RandomUniformLike(c)
      y = Mul(x, d)
    }""")
    model = ir.from_proto(original)
    names["fold_constants"](model)
    assert [node.op_type for node in model.graph] == ["Constant", "Add", "RandomUniformLike", "Mul"]
    feeds = {"x": X, "bias": np.float32([4])}
    assert_matches(
        run_onnxruntime(ir.to_proto(model), feeds, ["y", "c"]), [X * 10, np.float32([6])]
    )
