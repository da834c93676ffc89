"""Only the kinds of shape that are known to be sound reach oneDNN, on any processor."""

from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

import onnx_aa as aa
from tests.backends import conv_sweep
from tests.kernels.windows import noise
from tests.oracles import runtime
from tests.support import assert_matches, require_compiler

pytestmark = pytest.mark.only("torch")

FAULTY = {
    "one wide": ("Conv", (2, 1, 100, 3), (64, 1, 3, 3), {"strides": [1, 2]}),
    "one wide, with a rest": ("Conv", (2, 1, 100, 6), (64, 1, 5, 5), {"strides": [1, 5]}),
    "one wide, in groups": ("Conv", (2, 2, 90, 4), (64, 1, 3, 3), {"strides": [1, 2], "group": 2}),
    "one wide, many channels": ("Conv", (2, 32, 90, 3), (64, 32, 3, 2), {"strides": [1, 2]}),
    "one wide, padded": ("Conv", (2, 1, 100, 1), (64, 1, 3, 3), {"pads": [1, 2, 1, 0]}),
    "side by side": ("Conv", (2, 1, 50, 17), (64, 1, 3, 4), {"strides": [1, 5]}),
    "volume": ("Conv", (2, 1, 3, 50, 3), (64, 1, 3, 3, 3), {"strides": [1, 1, 2]}),
    "transposed": ("ConvTranspose", (2, 64, 98, 1), (64, 1, 3, 3), {"strides": [1, 2]}),
    "few channels, skipped": ("Conv", (32, 4, 32, 32), (8, 4, 1, 1), {"strides": [2, 2]}),
    "rows skipped": ("Conv", (1, 1, 224, 224), (32, 1, 1, 3), {"strides": [3, 1]}),
    "strided and dilated": ("Conv", (1, 32, 900), (8, 32, 3), {"strides": [2], "dilations": [2]}),
}
SOUND = {
    "depthwise": ("Conv", (1, 32, 7, 7), (32, 1, 5, 5), {"pads": [2] * 4, "group": 32}),
    "depthwise, strided": ("Conv", (1, 32, 9, 9), (32, 1, 3, 3), {"strides": [2, 2], "group": 32}),
    "patches": ("Conv", (1, 3, 64, 64), (32, 3, 16, 16), {"strides": [16, 16]}),
    "dilated": ("Conv", (1, 32, 9), (32, 1, 3), {"dilations": [9], "pads": [9, 9], "group": 32}),
    "image": ("Conv", (1, 3, 60, 60), (64, 3, 7, 7), {"strides": [2, 2]}),
    "grey image": ("Conv", (1, 1, 60, 60), (64, 1, 3, 3), {"strides": [1, 2]}),
    "shortcut": ("Conv", (1, 64, 20, 20), (64, 64, 1, 1), {"strides": [2, 2]}),
    "column": ("Conv", (1, 64, 100, 1), (64, 64, 3, 1), {}),
    "signal": ("Conv", (2, 1, 600), (64, 1, 256), {"strides": [128]}),
    "transposed": ("ConvTranspose", (1, 64, 20, 20), (64, 8, 4, 4), {"strides": [2, 2]}),
}


@pytest.fixture
def convolutions():
    """Runs a function, and gives its result and the convolutions that torch was asked for."""
    from torch.overrides import TorchFunctionMode

    class Watch(TorchFunctionMode):  # Unlike a dispatch mode, this leaves the packed paths on.
        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.names.append(getattr(function, "__name__", ""))
            return function(*args, **(kwargs or {}))

    def run(function):
        watch = Watch()
        watch.names = []
        with watch:
            y = function()
        return y, [name for name in watch.names if "conv" in name]

    return run


def layer(op_type, x_shape, w_shape, attributes):
    """The graph, its input and weight, and the right result."""
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    call = f"{op_type} <{listed}>" if listed else op_type
    graph = onnx.parser.parse_graph(f"g (x, w) => (y) {{ c = {call} (x, w) y = Relu(c) }}")
    x, w = noise(*x_shape), noise(*w_shape)
    return graph, x, w, np.maximum(runtime(op_type, x, w, opset=22, **attributes), 0)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def holding(graph, w):
    del graph.input[1]
    graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    return graph


@pytest.mark.parametrize("is_constant", [True, False], ids=["constant", "fed"])
@pytest.mark.parametrize(
    ("case", "is_faulty"),
    [
        pytest.param(case, cases is FAULTY, id=name)
        for cases in (FAULTY, SOUND)
        for name, case in cases.items()
    ],
)
def test_torch_convolves_only_sound_shapes(library, convolutions, case, is_faulty, is_constant):
    graph, x, w, expected = layer(*case)
    session = library.session(holding(graph, w) if is_constant else graph)
    feeds = {"x": channels_last(library.array(x))} | (
        {} if is_constant else {"w": library.array(w)}
    )
    y, seen = convolutions(lambda: session(feeds)["y"])
    assert_matches(y, expected, atol=1e-4)
    if case[0] == "ConvTranspose":  # A faulty one becomes a plain convolution, judged as any other.
        seen = [name for name in seen if "transpose" in name]
    assert (not seen) == (is_faulty and library.backend.on_cpu)


@pytest.mark.parametrize("name", [*FAULTY, "image", "depthwise"])
def test_layers_follow_the_same_rule(library, name):
    import torch

    graph, x, w, expected = layer(*(SOUND | FAULTY)[name])
    graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    module = aa.to_torch(holding(graph, w), layers=True)
    assert any("Conv" in type(part).__name__ for part in module.modules())
    with torch.profiler.profile() as profile:
        (y,) = module(channels_last(torch.from_numpy(x)))
    assert_matches(y.detach(), expected, atol=1e-4)
    seen = {event.name for event in profile.events()}
    call = "aten::conv_transpose2d" if name == "transposed" else "aten::convolution"
    assert (call in seen) == (name not in FAULTY)


@pytest.mark.full
@pytest.mark.parametrize("isa", conv_sweep.INSTRUCTION_SETS)
def test_random_shapes_are_right_under_each_instruction_set(library, isa):
    child = conv_sweep.sweep_in_child(isa, count=150)
    assert child.returncode == 0, child.stdout[-300:] + child.stderr[-2000:]


@pytest.mark.parametrize("name", FAULTY)
def test_inductor_is_handed_no_faulty_convolution(library, name):
    require_compiler(library)
    from torch.fx.experimental.proxy_tensor import make_fx

    recorded = []

    def record(function, arguments):
        traced = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*arguments)
        recorded.extend(traced.graph.nodes)
        return lambda arrays: list(traced(*arrays))

    backend = replace(library.backend, compiler=replace(library.backend.compiler, compile=record))
    graph, x, w, _ = layer(*FAULTY[name])
    aa.Session(holding(graph, w), backend, compile=True)({"x": library.array(x)})
    assert recorded
    found = [node for node in recorded if "conv" in str(node.target)]
    if name == "transposed":
        found = [node for node in found if node.args[6]]  # `transposed` of `aten.convolution`
    assert bool(found) != backend.on_cpu


@pytest.mark.full
@pytest.mark.parametrize("name", ["one wide", "transposed"])
def test_compiled_results_are_right(library, name):
    require_compiler(library)
    graph, x, w, expected = layer(*FAULTY[name])
    (y,) = library.run_model(holding(graph, w), {"x": x}, compile=True)
    assert_matches(y, expected, atol=1e-4)


def test_the_gradient_of_a_strided_layer_of_few_channels(library):
    x, w = noise(32, 4, 32, 32), library.array(noise(8, 4, 1, 1)).requires_grad_()
    library.call("Conv", channels_last(library.array(x)), w, strides=[2, 2]).sum().backward()
    totals = x[:, :, ::2, ::2].sum((0, 2, 3), np.float64).astype(np.float32)
    assert_matches(w.grad[:, :, 0, 0], np.tile(totals, (8, 1)), atol=1e-3)


def test_rows_are_not_skipped_in_halves(library, convolutions):
    x, w = np.round(4 * noise(1, 32, 67, 5)), np.round(4 * noise(48, 32, 2, 2))
    halves = [library.array(array).bfloat16() for array in (x, w)]
    y, seen = convolutions(lambda: library.call("Conv", *halves, strides=[3, 1]))
    assert_matches(y.float(), runtime("Conv", x, w, opset=22, strides=[3, 1]), rtol=2**-8)
    assert (not seen) == library.backend.on_cpu


def test_quantised_convolutions_are_products(library, convolutions):
    x, w = ((99 * noise(*shape) + 99).astype(np.uint8) for shape in FAULTY["one wide"][1:3])
    y, seen = convolutions(lambda: library.call("ConvInteger", x, w, strides=[1, 2]))
    assert_matches(y, runtime("ConvInteger", x, w, opset=10, strides=[1, 2]))
    assert not seen
