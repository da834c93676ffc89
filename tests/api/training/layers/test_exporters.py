"""`layers=True` finds the layers, and the paths, of the module that was exported."""

import numpy as np
import onnx
import pytest

import onnx_aa as aa
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse

pytestmark = [
    pytest.mark.only("torch"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:Converting a tensor"),
]
EXPORTERS = [
    pytest.param({"opset_version": 13}, id="opset 13"),
    pytest.param({"opset_version": 17}, id="opset 17"),
    pytest.param({"dynamo": True}, id="dynamo", marks=pytest.mark.libraries),
]


def kinds(module):
    return {
        path: type(layer).__name__
        for path, layer in module.named_modules()
        if type(layer).__module__.startswith("torch") and list(layer.parameters(recurse=False))
    }


@pytest.mark.parametrize("options", EXPORTERS)
@pytest.mark.parametrize("name", ["Text", "Vision"])
def test_torchs_exporters_give_back_the_module(
    torch, name, options, tmp_path, disturb, check_saved
):
    from tests.api.training.layers import networks

    original = getattr(networks, name)().eval()
    x = networks.export(original, path := tmp_path / "model.onnx", **options)
    module = aa.to_torch(path, layers=True)
    assert kinds(module) == kinds(original)
    # Fresh gains and biases are equal, so the file has them merged. They are not tied.
    assert dict(module.named_parameters()).keys() == dict(original.named_parameters()).keys()
    module.load_state_dict(disturb(original).state_dict())
    for each in (module, original):
        y = each(x)
        (y[0] if each is module else y).square().sum().backward()
    for key, weight in original.named_parameters():
        assert_matches(module.get_parameter(key).grad, aa.to_numpy(weight.grad), 1e-3, 1e-2)
    onnx.checker.check_model(check_saved(path, module.train(), x=x), full_check=True)


@pytest.mark.parametrize("options", EXPORTERS)
def test_a_folded_normalisation_leaves_the_convolution_its_path(torch, options, tmp_path):
    from tests.api.training.layers import networks

    networks.export(networks.Folded().eval(), path := tmp_path / "model.onnx", **options)
    assert kinds(aa.to_torch(path, layers=True)) == {"0": "Conv2d", "2": "Conv2d"}


def test_layers_that_were_exported_for_training_follow_the_mode(torch, tmp_path):
    from tests.api.training.layers import networks

    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    for original in (networks.Text(), networks.Vision()):
        x = networks.export(original, path := tmp_path / "model.onnx", **options)
        module = aa.to_torch(path, layers=True)
        module.load_state_dict(original.state_dict())
        for mode in (True, False):
            results = []
            for each in (module, original):
                torch.manual_seed(1)
                results.append(each.train(mode)(x))
            assert_matches(results[0][0], aa.to_numpy(results[1]), atol=1e-4)


def with_weights(text, constants=False, opset=21, **shapes):
    """Node names stand in front of a node, in brackets."""
    model, random = parse(text, opset), np.random.default_rng(0)
    for name, shape in shapes.items():
        tensor = onnx.numpy_helper.from_array(random.uniform(0.5, 1, shape).astype("f4"), name)
        if constants:
            model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=tensor))
        else:
            model.graph.initializer.append(tensor)
    return model


TENSORFLOW = with_weights(
    """g (float[N,2,5,4] x) => (y) <int64[2] rows = {-1, 5}, int64[3] back = {2, -1, 3}> {
        ["net/stem/BiasAdd"] a = Conv<pads = [1, 0, 1, 1], strides = [2, 2]>(
            x, "net/stem/convolution/ReadVariableOp:0", "net/stem/Squeeze:0")
        ["Conv__40"] b = Conv<auto_pad = "SAME_UPPER", strides = [2, 1], group = 4>(
            a, const_fold_opt__51, "net/dw/Squeeze:0")
        ["net/up/BiasAdd"] c = ConvTranspose<pads = [0, 0, 1, 0], strides = [2, 2]>(
            b, "net/up/conv_transpose/ReadVariableOp:0")
        ["net/bn/batchnorm/mul_1"] d = Mul(c, "net/bn/batchnorm/mul:0")
        e = Reshape(d, rows)
        ["net/head/Tensordot/MatMul"] f = MatMul(e, "net/head/Cast/ReadVariableOp:0")
        h = Reshape(f, back)
        ["net/head/BiasAdd"] y = Add(h, "net/head/BiasAdd/ReadVariableOp:0")
    }""",
    **{
        "net/stem/convolution/ReadVariableOp:0": (4, 2, 3, 3),
        "net/stem/Squeeze:0": (4,),
        "const_fold_opt__51": (4, 1, 3, 2),
        "net/dw/Squeeze:0": (4,),
        "net/up/conv_transpose/ReadVariableOp:0": (4, 2, 3, 3),
        "net/bn/batchnorm/mul:0": (1, 2, 1, 1),
        "net/head/Cast/ReadVariableOp:0": (5, 3),
        "net/head/BiasAdd/ReadVariableOp:0": (3,),
    },
)
PADDLE = with_weights(
    """g (float[N,2,5,4] x) => (y) <int64[4] channels = {1, -1, 1, 1}> {
        a = Conv(x, "conv2d_0.w_0")
        shift = Reshape("conv2d_0.b_0", channels)
        b = Identity(a)
        c = Add(b, shift)
        d = BatchNormalization(c, "norm_0.w_0", "norm_0.b_0", "norm_0.w_1", "norm_0.w_2")
        e = MatMul(d, "auto.cast.2")
        y = MatMul(e, "auto.cast.3")
    }""",
    constants=True,
    **{
        "conv2d_0.w_0": (3, 2, 3, 3),
        **dict.fromkeys(["conv2d_0.b_0", "norm_0.w_0", "norm_0.b_0"], (3,)),
        **dict.fromkeys(["norm_0.w_1", "norm_0.w_2"], (3,)),
        **dict.fromkeys(["auto.cast.2", "auto.cast.3"], (2, 2)),
    },
)
# A weight that a layer shares with another node, layers in a branch, and what is no layer.
ODD = with_weights(
    """g (float[N,2,5,4] x) => (y) <bool yes = {1}, int64[5] at = {0, -1, 2, -3, 1},
        int64[1] last = {-1}, float tiny = {1e-6}> {
        a = MatMul(x, "fc.weight")
        b = Einsum<equation = "...i,ji->...j">(a, "fc.weight")
        rows = Gather("table.weight", at)
        c = Add(b, rows)
        square = Mul(c, c)
        mean = ReduceMean(square, last)
        shifted = Add(mean, tiny)
        root = Sqrt(shifted)
        unit = Div(c, root)
        scaled = Mul("rms.weight", unit)
        d = Add(scaled, positions)
        y = If(yes) <then_branch = t () => (r) { r = MatMul(d, "inner.weight") },
            else_branch = e () => (s) { s = Identity(d) }>
    }""",
    **{"fc.weight": (4, 3), "table.weight": (3, 4), "rms.weight": (4,), "inner.weight": (4, 4)},
    positions=(5, 4),
)
SPELLINGS = {
    "tf2onnx": (
        TENSORFLOW,
        {
            "net.stem": "Conv2d",
            "net.dw": "Conv2d",
            "net.up": "ConvTranspose2d",
            "net.head": "Linear",
        },
        ["net.bn.mul_weight"],
    ),
    "Paddle": (
        PADDLE,
        {"conv2d_0": "Conv2d", "norm_0": "BatchNorm2d", "linear": "Linear", "linear_1": "Linear"},
        [],
    ),
    "odd": (
        ODD,
        {"fc": "Linear", "table": "Embedding", "rms": "RMSNorm", "inner": "Linear"},
        ["positions"],
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(torch, name, disturb, check_saved):
    (model, expected, others), x = SPELLINGS[name], torch.randn(2, 2, 5, 4)
    module = aa.to_torch(model, layers=True)
    assert kinds(module) == expected
    assert [
        k for k, _ in module.named_parameters() if k.rpartition(".")[0] not in expected
    ] == others
    assert_matches(module(x), run_onnxruntime(model, {"x": x.numpy()}), atol=1e-4)
    check_saved(model, disturb(module), x=x)
