"""An exported program holds the library's plain operations, and no form that suits only a CPU."""

import re

import numpy as np
import pytest

import onnx_aa as aa
from tests.kernels.windows import noise
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

CONVOLUTIONS = {
    "few windows": ("Conv <pads = [1, 1, 1, 1]>", (32, 16, 3, 3)),
    "pointwise": ("Conv", (32, 16, 1, 1)),
    "depthwise": ("Conv <group = 16, pads = [1, 1, 1, 1]>", (16, 1, 3, 3)),
    "transposed": ("ConvTranspose <strides = [2, 2], pads = [1, 1, 1, 1]>", (16, 8, 4, 4)),
    "transposed, in groups": ("ConvTranspose <strides = [2, 2], group = 2>", (16, 4, 3, 3)),
}
NETWORK = """g (float[1, 16, 260] x, float[16, 16, 3] w, float[1, 16, 8, 8] image) => (a, b) {
    c = Conv(x, w)  r = Relu(c)  e = Erf(r)  a = Gelu(e)
    b = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (image) }"""


def for_a_tpu(model, *inputs):
    """The StableHLO operations of a model, by name."""
    import jax

    fn, params = aa.to_function(model, backend="jax")
    text = jax.export.export(jax.jit(fn), platforms=["tpu"])(params, *inputs).mlir_module()
    return re.findall(r"(?:stablehlo|chlo|mhlo)\.(\w+)", text)


@pytest.mark.only("jax")
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_conv_is_one_convolution_on_a_tpu_and_right_on_a_cpu(library, name):
    import jax

    call, shape = CONVOLUTIONS[name]
    model = parse(f"g (float[2, 16, 4, 4] x, float{list(shape)} w) => (y) {{ y = {call} (x, w) }}")
    x, w = noise(2, 16, 4, 4), noise(*shape)
    operations = for_a_tpu(model, x, w)
    assert operations.count("convolution") == 1
    assert not {"slice", "pad", "dot_general", "gather"} & set(operations)
    fn, params = aa.to_function(model, backend="jax")
    expected = run_onnxruntime(model, {"x": x, "w": w})
    assert_matches(list(jax.jit(fn)(params, x, w)), expected, atol=1e-4)


@pytest.mark.only("jax")
def test_pools_and_activations_are_plain_on_a_tpu(library):
    model = parse(NETWORK.replace("e = Erf(r)  a = Gelu(e)", "a = Neg(r)"))  # StableHLO has no erf.
    operations = for_a_tpu(model, noise(1, 16, 260), noise(16, 16, 3), noise(1, 16, 8, 8))
    assert (
        operations.count("reduce_window") == operations.count("maximum") - 1 == 1
    )  # The pool has one too.
    assert not {"select", "reduce"} & set(operations)


@pytest.mark.only("torch")
def test_torch_exports_one_call_for_each_node(library):
    import torch

    inputs = torch.ones(1, 16, 260), torch.ones(16, 16, 3), torch.ones(1, 16, 8, 8)
    program = torch.export.export(aa.to_torch(parse(NETWORK)).eval(), inputs)
    names = [node.name for node in program.graph.nodes if node.op == "call_function"]
    assert sorted(names) == ["conv1d", "erf", "gelu", "max_pool2d", "relu"]


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(
    ("call", "on_torch", "on_jax"),
    [
        ("Pow(x, x)", ["pow_1"], ["power"]),
        ("Clip(x, low, high)", ["maximum", "minimum"], ["maximum", "minimum"]),
        ("MatMul(x, x)", ["matmul"], ["dot_general"]),
        ("Concat <axis = 0> (x, x)", ["concat"], ["concatenate"]),
    ],
)
def test_a_simple_operator_exports_as_itself(library, call, on_torch, on_jax):
    model = parse(f"g (float[3, 3] x, float low, float high) => (y) {{ y = {call} }}")
    inputs = noise(3, 3), np.float32(0), np.float32(1)
    if library.name == "jax":
        moves = ("broadcast_in_dim", "convert", "num_partitions", "num_replicas")
        assert [name for name in for_a_tpu(model, *inputs) if name not in moves] == on_jax
    else:
        import torch

        program = torch.export.export(aa.to_torch(model), tuple(map(torch.tensor, inputs)))
        assert [n.name for n in program.graph.nodes if n.op == "call_function"] == on_torch


@pytest.mark.only("jax")
def test_a_traced_relu_keeps_nan_and_has_torchs_gradient(library):
    import jax

    fn, params = aa.to_function(parse("g (float[4] x) => (y) { y = Relu(x) }"), backend="jax")
    x = np.float32([-1, 0, 2, np.nan])
    y, slope = jax.jvp(jax.jit(lambda x: fn(params, x)[0]), (x,), (np.ones_like(x),))
    assert_matches([y, slope], [np.float32([0, 0, 2, np.nan]), np.float32([0, 0, 1, 1])])
