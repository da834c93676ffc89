"""Dropout and BatchNormalization that were exported for training follow the caller's mode."""

import pickle

import numpy as np
import pytest

import onnx_aa as aa
from tests.api.training.models import DIGITS, IMAGES, X
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

MEAN, VAR = np.float32([1, 2]), np.float32([4, 9])
STORED = """<float[2] s = {1, 1}, float[2] b = {0, 0},
    float[2] "bn.mean" = {1, 2}, float[2] "bn.var" = {4, 9}>"""
READS = 's, b, "bn.mean", "bn.var"'
NORMALIZATIONS = {
    15: "y, m, v = BatchNormalization<training_mode = 1, momentum = 0.75, epsilon = 0.0>",
    9: "y, m, v, own_m, own_v = BatchNormalization<momentum = 0.75, epsilon = 0.0>",
    6: "y = BatchNormalization<momentum = 0.75, epsilon = 0.0>",
}
DROPOUT = parse("""g (float[N] x) => (y) <float ratio = {0.5}> {
    on = Constant<value = bool {1}>()
    y = Dropout(x, ratio, on)
}""")


def normalizing(opset=15):
    text = f"g (float[N,2] x) => (float[N,2] y) {STORED} {{ {NORMALIZATIONS[opset]}(x, {READS}) }}"
    return parse(text, opset)


def after(*batches):
    mean, var = MEAN, VAR
    for x in batches:
        mean, var = 0.75 * mean + 0.25 * x.mean(0), 0.75 * var + 0.25 * x.var(0)
    return {"bn.mean": mean, "bn.var": var}


def assert_statistics(found, expected):
    assert_matches([found[key] for key in expected], list(expected.values()))


@pytest.mark.parametrize("opset", NORMALIZATIONS)
def test_the_function_has_a_mode_and_returns_new_statistics(library, opset):
    fn, params = aa.to_function(normalizing(opset), library.backend)
    assert list(params) == ["s", "b"]
    outputs, first = fn(params, X, return_statistics=True)
    assert_matches(outputs, [(X - X.mean(0)) / X.std(0)])
    _, second = fn(params | first, 2 * X, training=True, return_statistics=True)
    assert_statistics(second, new := after(X, 2 * X))
    outputs, same = fn(params | second, X, training=False, return_statistics=True)
    assert_matches(outputs, [(X - new["bn.mean"]) / np.sqrt(new["bn.var"])])
    assert_statistics(same, new)
    assert_matches(fn(params, X, training=False), [(X - MEAN) / np.sqrt(VAR)])


@pytest.mark.only("jax")
def test_statistics_come_out_of_a_compiled_gradient(library):
    import jax

    fn, params = aa.to_function(normalizing(), "jax")

    def loss(params, statistics):
        (y,), statistics = fn(params | statistics, X, return_statistics=True)
        return y.sum(), statistics

    gradients, new = jax.jit(jax.grad(loss, has_aux=True))(params, fn.statistics)
    assert_matches(gradients["b"], np.float32([2, 2]))
    assert_statistics(new, after(X))


def test_a_layer_that_runs_twice_learns_twice_and_a_pickle_keeps_the_statistics():
    layer = NORMALIZATIONS[15].partition("=")[2]
    model = parse(f"""g (float[N,2] x, float[N,2] z) => (y, w, m) {STORED} {{
        y, m, v = {layer}(x, {READS})
        w = {layer}(z, {READS})
    }}""")
    fn, params = pickle.loads(pickle.dumps(aa.to_function(model)))
    assert_statistics(fn(params, X, 3 * X, return_statistics=True)[1], after(X, 3 * X))
    assert_matches(fn(params, X, X, training=False)[2], MEAN)


def test_a_statistic_that_is_also_a_bias_is_not_overwritten():
    node = NORMALIZATIONS[15] + '(x, s, "bn.mean", "bn.mean", "bn.var")'
    fn, params = aa.to_function(parse(f"g (float[N,2] x) => (y) {STORED} {{ {node} }}"))
    with pytest.raises(aa.InvalidArgumentError, match="merged it with another tensor"):
        fn(params, X, return_statistics=True)


def test_an_input_named_training_still_takes_its_keyword():
    text = "g (float[N] x, bool training) => (y) { y = Dropout(x, , training) }"
    fn, ones = aa.to_function(parse(text))[0], np.ones(64, np.float32)
    assert set(fn({}, ones, training=True, seed=0)[0]) == {0, 2}
    assert set(fn({}, ones, training=False)[0]) == {1}


@pytest.mark.only("torch")
def test_a_modules_dropout_follows_its_mode():
    module, ones = aa.to_torch(DROPOUT), np.ones(64, np.float32)
    assert set(module(ones, seed=0)[0].tolist()) == {0, 2}
    assert set(module.eval()(ones)[0].tolist()) == {1}
    assert set(module.train()(ones, seed=0)[0].tolist()) == {0, 2}


@pytest.mark.only("torch")
@pytest.mark.parametrize("compiles", [False, True])
def test_a_module_updates_its_buffers_unless_it_or_their_scope_rests(compiles):
    import torch

    module, x = aa.to_torch(normalizing()), torch.from_numpy(X)
    is_whole = torch.__version__ >= "2.6"
    run = torch.compile(module, backend="aot_eager", fullgraph=is_whole) if compiles else module
    run(x)[0].sum().backward()
    run(2 * x)
    new = after(X, 2 * X)
    for part in (module, module.bn):
        module.train()
        part.eval()
        assert_matches(run(x), [(X - new["bn.mean"]) / np.sqrt(new["bn.var"])])
        assert_statistics(module.state_dict(), new)
    torch.compiler.reset()


@pytest.mark.only("torch")
def test_a_model_exported_for_inference_ignores_the_mode():
    module, expected = aa.to_torch(DIGITS).train(), run_onnxruntime(DIGITS, {"images": IMAGES})
    for _ in range(2):
        assert_matches(module(IMAGES), expected)
