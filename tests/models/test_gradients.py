"""Real models as functions: gradients against their torch modules, `vmap`, and retyping."""

from functools import cache
from importlib import import_module

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from benchmarks.models import MODELS, distilgpt2_module, relative_error, resnet50_module
from tests.models.test_real_models import check
from tests.oracles import run_onnxruntime
from tests.support import Runner

pytestmark = [pytest.mark.models, pytest.mark.x32, pytest.mark.only("torch", "jax")]
BOUND = 1e-3
RETYPED_IN_CI = {
    "float64": ("resnet50", "distilgpt2", "silero"),
    "bfloat16": ("resnet50", "minilm", "silero"),
    "float16": ("distilgpt2", "minilm", "silero", "forest"),
}


def transforms(library):
    """`grad`, `vmap`, and what compiles them: JAX would otherwise compile every operation."""
    if library.name == "jax":
        jax = import_module("jax")
        return jax.grad, jax.vmap, jax.jit
    func = import_module("torch.func")
    return func.grad, func.vmap, lambda function: function


def direction(shape):
    """The loss is the product of the logits with this."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def backward(module, x):
    import torch

    logits = module(x)
    logits.backward(torch.from_numpy(direction(logits.shape)).to(logits.dtype))
    return tuple(logits.shape)


def gradients(library, name, shape, arguments, **options):
    """The weights, the gradients, and the outputs that follow the logits."""
    grad, _, jit = transforms(library)
    path = MODELS[name].path()
    fn, params = aa.to_function(path, library.backend, fallback="error", **options)
    (x,) = MODELS[name].feeds().values()
    x = library.array(x.astype(options.get("float_dtype", x.dtype)))

    def loss(params, x, along):
        logits, *others = fn(params, x)
        return (logits * along).sum(), others

    gradient = jit(grad(loss, arguments, has_aux=True))
    return aa.to_numpy((params, *gradient(params, x, library.array(direction(shape)))))


def take_the_same_branches(module, relus):
    """Make each ReLU and the pool of the module choose as they did for our `relus`.

    A few of the ten million units lie within rounding of a kink, and one that takes the other side
    moves the gradient by up to 1e-2: the module differs that much from itself in float64.
    """
    import torch

    ours = map(torch.tensor, relus)

    def gate(_, inputs, theirs):
        y = next(ours)
        assert relative_error(y, theirs.detach()) <= MODELS["resnet50"].bound
        return inputs[0] * (y > 0)

    def pool(layer, inputs, _):
        window = (layer.kernel_size, layer.stride, layer.padding)
        _, at = torch.nn.functional.max_pool2d(torch.tensor(relus[0]), *window, return_indices=True)
        return inputs[0].flatten(2).gather(2, at.flatten(2)).reshape(at.shape)

    for layer in module.modules():
        if isinstance(layer, torch.nn.ReLU | torch.nn.MaxPool2d):
            layer.register_forward_hook(gate if isinstance(layer, torch.nn.ReLU) else pool)


def resnet50_reference(module):
    """The input's gradient, and each convolution with its normalisation."""
    import torch

    (x,) = MODELS["resnet50"].feeds().values()
    x = torch.tensor(x, dtype=next(module.parameters()).dtype, requires_grad=True)
    backward(module, x)
    layers = [
        (m.convolution, m.normalization) for m in module.modules() if hasattr(m, "convolution")
    ]
    return x.grad.numpy(), layers, module.model.classifier[1]


@pytest.mark.full_on_jax
def test_resnet50_gradients_match_its_torch_module_in_float64(library):
    with Runner(library.name, library.device, x64=True) as wide:
        params, found, _ = gradients(wide, "resnet50", (1, 1000), (0, 1), float_dtype="float64")
    check_resnet50(resnet50_module().double(), params, *found)


def test_resnet50_gradients_match_in_float32_on_the_same_branches(library):
    graph = onnx.load(MODELS["resnet50"].path()).graph
    outputs = [graph.output[0].name, *(n.output[0] for n in graph.node if n.op_type == "Relu")]
    params, found, relus = gradients(library, "resnet50", (1, 1000), (0, 1), outputs=outputs)
    module = resnet50_module()
    take_the_same_branches(module, relus)
    check_resnet50(module, params, *found)


def check_resnet50(module, params, found, by_input):
    graph = onnx.load(MODELS["resnet50"].path()).graph
    expected_by_input, layers, classifier = resnet50_reference(module)
    errors = {"input": relative_error(by_input, expected_by_input)}
    for name, parameter in classifier.named_parameters("model.classifier.1"):
        errors[name] = relative_error(found[name], parameter.grad)

    # The export has folded each normalisation: w' = w * scale, and b' = beta - mean * scale.
    biases = {node.input[1]: node.input[2] for node in graph.node if node.op_type == "Conv"}
    for convolution, norm in layers:
        scale = aa.to_numpy(norm.weight / (norm.running_var + norm.eps).sqrt())[:, None, None, None]
        folded = aa.to_numpy(convolution.weight) * scale
        alike = (name for name in biases if params[name].shape == folded.shape)
        (name,) = (name for name in alike if relative_error(params[name][0], folded[0]) < 1e-5)
        errors[name] = relative_error(found[name] * scale, convolution.weight.grad)
        errors[biases[name]] = relative_error(found[biases[name]], norm.bias.grad)
    assert errors.keys() == {"input", *params}
    assert max(errors.values()) <= BOUND


@cache
def distilgpt2_reference():
    import torch

    module = distilgpt2_module()
    shape = backward(module, *map(torch.from_numpy, MODELS["distilgpt2"].feeds().values()))
    expected = {name: parameter.grad.numpy() for name, parameter in module.named_parameters()}
    expected["model.lm_head.weight"] = expected.pop("model.transformer.wte.weight")  # It is tied.
    return shape, expected


def test_distilgpt2_gradients_match_its_torch_module(library):
    shape, expected = distilgpt2_reference()
    _, found, _ = gradients(library, "distilgpt2", shape, 0)
    assert found.keys() == expected.keys()
    assert max(relative_error(found[name], expected[name]) for name in expected) <= BOUND


@pytest.mark.parametrize(
    "name", ["resnet50", pytest.param("distilgpt2", marks=pytest.mark.full_on_jax)]
)
def test_a_model_exported_with_batch_1_runs_at_batch_8(library, name):
    _, vmap, jit = transforms(library)
    model = MODELS[name]
    ((key, x),) = model.feeds().items()
    batch = np.stack([np.roll(x, shift, axis=-1) for shift in range(8)])
    fn, params = aa.to_function(model.path(), library.backend, fallback="error")
    assert aa.Session(model.path()).get_inputs()[0].shape[0] == 1
    (found,) = aa.to_numpy(jit(vmap(fn, (None, 0)))(params, library.array(batch)))
    oracle = import_module("onnxruntime").InferenceSession(model.path())
    assert relative_error(found, [oracle.run(None, {key: x})[0] for x in batch]) <= model.bound


@pytest.mark.only("numpy")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[] if name in RETYPED_IN_CI[dtype] else pytest.mark.full)
        for name in MODELS
        for dtype in ("float64", "bfloat16", "float16")
        if name != "minilm_int8"  # Any rounding flips its steps. See below.
    ],
)
def test_a_retyped_model_gives_its_results(name, dtype):
    model = MODELS[name]
    results = aa.Session(model.path(), float_dtype=dtype).run(None, model.feeds())
    for found, expected in zip(results, run_onnxruntime(model.path(), model.feeds()), strict=True):
        assert found.dtype.name == (dtype if expected.dtype.kind == "f" else expected.dtype.name)
        assert np.isfinite(found.astype(np.float64)).all()
        if dtype == "float64":
            assert relative_error(found, expected) <= model.bound
        elif name == "piper":  # Rounding moves its durations, and so every later sample.
            assert found.size == pytest.approx(expected.size, rel=0.05)
        else:
            assert relative_error(found, expected) <= {"bfloat16": 0.1, "float16": 0.02}[dtype]


@pytest.mark.only("numpy")
@pytest.mark.parametrize("optimize", [True, False])
def test_a_quantised_model_in_float16_is_as_near_to_the_float_model(optimize):
    model = MODELS["minilm_int8"]
    session = aa.Session(model.path(), float_dtype="float16", optimize=optimize)
    (exact,) = run_onnxruntime(MODELS["minilm"].path(), model.feeds())
    most = 1.25 * relative_error(run_onnxruntime(model.path(), model.feeds())[0], exact)
    assert relative_error(session.run(None, model.feeds())[0], exact) <= most


@pytest.mark.only("numpy")
def test_a_quantised_model_runs_in_float64(library):
    check(library, "minilm_int8", float_dtype="float64")
