from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from array_api_compat import array_namespace
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import onnx_aa as aa
from onnx_aa.core.context import Context
from onnx_aa.tuned import windows as tuned_windows
from tests.kernels.windows import assert_agrees, noise, row, windows
from tests.oracles import reference, runtime
from tests.support import assert_matches, parse

groupings = st.sampled_from([(2, 2, 3), (1, 3, 2), (3, 1, 1), (2, 1, 2)])
"""The number of groups, and the channels that each takes and gives."""


@given(windows(), groupings, st.booleans())
def test_conv_agrees_with_onnxruntime(backend, placed, grouping, lacks_bias):
    (sizes, attributes), (group, takes, gives) = placed, grouping
    x, w = noise(2, group * takes, *sizes), noise(group * gives, takes, *attributes["kernel_shape"])
    b = None if lacks_bias else noise(group * gives)
    assert_agrees(backend, "Conv", x, w, b, group=group, **attributes)


@given(windows(), groupings, st.booleans())
def test_conv_transpose_agrees_with_onnxruntime(backend, placed, grouping, is_extended):
    (sizes, attributes), (group, takes, gives) = placed, grouping
    x, w = noise(2, group * takes, *sizes), noise(group * takes, gives, *attributes["kernel_shape"])
    extras = [(stride - 1) * is_extended for stride in attributes["strides"]]
    b = noise(group * gives)
    assert_agrees(
        backend, "ConvTranspose", x, w, b, group=group, output_padding=extras, **attributes
    )


@pytest.mark.parametrize(("kernel", "size"), [(1, 7), (1, 23), (3, 7), (3, 23)])
def test_conv_with_few_and_many_windows_agrees_with_onnxruntime(backend, kernel, size):
    inputs = noise(2, 3, size, size), noise(4, 3, kernel, kernel), noise(4)
    assert_agrees(backend, "Conv", *inputs, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1])


def test_depthwise_conv_agrees_with_onnxruntime(backend):
    inputs = noise(2, 3, 7, 6), noise(3, 1, 3, 2), noise(3)
    assert_agrees(
        backend, "Conv", *inputs, group=3, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]
    )


def test_conv_transpose_with_whole_strides_in_its_kernel_agrees_with_onnxruntime(backend):
    inputs = noise(2, 4, 3, 2), noise(4, 3, 4, 3), noise(6)
    attributes = {"strides": [2, 3], "pads": [1, 0, 2, 0], "output_padding": [0, 2]}
    assert_agrees(backend, "ConvTranspose", *inputs, group=2, **attributes)


def test_conv_takes_four_spatial_axes_and_strided_views(backend):
    x, w = noise(1, 1, 3, 6, 3, 4).swapaxes(2, 5)[..., ::-2, :, :], noise(1, 1, 2, 2, 2, 2)
    assert_matches(backend.run("Conv", x, w), signal.correlate(x, w, "valid", "direct"))


@pytest.mark.only("numpy", "torch", "strict")
@pytest.mark.parametrize("shape", [(1, 4, 150, 101), (70, 4, 17, 9)])
def test_conv_in_several_blocks_equals_the_whole(backend, monkeypatch, shape):
    monkeypatch.setattr(tuned_windows, "BLOCK_SIZE", 100_000)
    assert_agrees(backend, "Conv", noise(*shape), noise(3, 4, 5, 3), noise(3), pads=[2, 1, 2, 1])


@pytest.mark.parametrize(("auto_pad", "pads"), [("SAME_UPPER", (1, 2)), ("SAME_LOWER", (2, 1))])
def test_same_padding_spans_the_dilated_kernel_and_places_the_odd_cell(library, auto_pad, pads):
    x = row(1, 2, 3, 4, 5)
    expected = np.correlate(np.pad(x[0, 0], pads), [1, 0, 0, 10])
    y = library.run("Conv", x, row(1, 10), auto_pad=auto_pad, dilations=[3], opset=1)
    assert_matches(y, row(*expected))


def test_same_padding_never_crops(library):
    y = library.run("Conv", row(1, 2, 3, 4, 5, 6), row(1), auto_pad="SAME_UPPER", strides=[6])
    assert_matches(y, row(1))


@pytest.mark.parametrize(
    ("op_type", "x_shape", "w_shape", "y_shape"),
    [
        ("Conv", (0, 2, 4), (3, 2, 2), (0, 3, 3)),
        ("Conv", (1, 0, 4), (3, 0, 2), (1, 3, 3)),
        ("Conv", (1, 2, 0), (3, 2, 2), (1, 3, 0)),
        ("ConvTranspose", (0, 2, 4), (2, 3, 2), (0, 3, 5)),
        ("ConvTranspose", (1, 0, 4), (0, 3, 2), (1, 3, 5)),
    ],
)
def test_an_empty_input_leaves_only_the_bias(library, op_type, x_shape, w_shape, y_shape):
    b = noise(3)
    y = library.run(op_type, noise(*x_shape), noise(*w_shape), b)
    assert_matches(y, np.broadcast_to(b[:, None], y_shape))


@pytest.mark.only("numpy", "torch", "jax")
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_halves_accumulate_in_float32(backend, op_type):
    x = np.ones((1, 1, 512), ml_dtypes.bfloat16)  # A bfloat16 sum of ones stops at 256.
    pads = [511, 511] if op_type == "ConvTranspose" else [0, 0]
    assert_matches(backend.run(op_type, x, x, pads=pads), row(512, dtype=x.dtype))


def test_the_conv_primitive_is_exact_for_integers(backend):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(128, 256, (1, 400, size), dtype=np.int32) for size in (4, 3))
    device = backend.backend if backend.native else backend.backend.portable
    y = Context(device, aa.Limits()).primitives.conv(
        *map(backend.array, (x, w)),
        None,
        strides=[1],
        pads=[(0, 0)],
        dilations=[1],
        group=1,
        bound=255,
    )
    assert_matches(y, signal.correlate(x, w, "valid", "direct"))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"strides": [2], "output_shape": [4]}, [10, 102, 20, 200]),
        ({"strides": [2], "output_shape": [4], "opset": 1}, [10, 102, 20, 200]),
        ({"strides": [2], "output_shape": [4], "auto_pad": "SAME_UPPER"}, [1, 10, 102, 20]),
        ({"strides": [2], "output_shape": [3], "pads": [2, 0]}, [10, 102, 20]),
        ({"strides": [3], "output_shape": [8]}, [1, 10, 100, 2, 20, 200, 0, 0]),
        ({"strides": [4], "auto_pad": "SAME_LOWER"}, [1, 10, 100, 0, 2, 20, 200, 0]),
        ({"strides": [2], "output_shape": [1, 1, 4]}, [10, 102, 20, 200]),
        ({"strides": [2], "pads": [-1, -1]}, [0, 1, 10, 102, 20, 200, 0]),
        ({"strides": [2], "pads": [-2, 1]}, [0, 0, 1, 10, 102, 20]),
        ({"strides": [3], "pads": [6, 0], "output_padding": [2]}, [0, 0]),
    ],
)
def test_conv_transpose_cuts_or_extends_to_the_output_shape(backend, attributes, expected):
    bias = np.float32([0.5])
    y = backend.run("ConvTranspose", row(1, 2), row(1, 10, 100), bias, **attributes)
    assert_matches(y, row(*expected) + bias)


@pytest.mark.parametrize(
    ("activation", "values"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("HardSwish", None),
        ("LeakyRelu", [0.3]),
        ("HardSigmoid", [0.4, 0.3]),
        ("Clip", [-0.2, 0.6]),
    ],
)
def test_fused_conv_adds_z_before_its_activation(library, activation, values):
    inputs = noise(1, 2, 4, 4), noise(3, 2, 3, 3), noise(3), noise(1, 3, 4, 4)
    attributes = {"activation": activation, **({"activation_params": values} if values else {})}
    assert_agrees(
        library, "FusedConv", *inputs, domain="com.microsoft", opset=1, pads=[1] * 4, **attributes
    )


@given(windows(ranks=[2], auto_pads=["NOTSET"]))
@pytest.mark.only("numpy", "torch", "strict")
def test_deform_conv_agrees_with_onnxruntime(library, placed):
    sizes, attributes = placed
    x, w = noise(2, 6, *sizes), noise(4, 3, *attributes["kernel_shape"])
    counts, taps = runtime("Conv", x, w, opset=22, group=2, **attributes).shape[2:], w[0, 0].size
    inputs = x, w, 3 * noise(2, 3 * taps * 2, *counts), noise(4), noise(2, 3 * taps, *counts)
    assert_agrees(library, "DeformConv", *inputs, group=2, offset_group=3, **attributes)


@pytest.mark.only("numpy", "torch", "strict")
def test_deform_conv_in_three_dimensions_interpolates_between_plain_convolutions(library):
    x, w = noise(1, 2, 3, 3, 4), noise(2, 2, 2, 1, 2)
    offset = np.zeros((1, 4, 3, 2, 3, 3), np.float32)
    offset[:, :, 2] = 0.25
    shifted = np.pad(x[..., 1:], [(0, 0)] * 4 + [(0, 1)])
    expected = runtime("Conv", 0.75 * x + 0.25 * shifted, w, opset=22)
    assert_matches(library.run("DeformConv", x, w, offset.reshape(1, 12, 2, 3, 3)), expected)


@pytest.mark.x32
def test_deform_conv_reads_zeros_far_outside(library):
    y = library.run("DeformConv", row(1, 2, 3, 4), row(1), row(np.inf, -1e30, 0.5, 0.5))
    assert_matches(y, row(0, 0, 3.5, 2))


@given(windows(ranks=[2, 3], auto_pads=["NOTSET"]))
def test_col2im_agrees_with_the_reference(backend, placed):
    sizes, attributes = placed
    length = runtime("MaxPool", noise(1, 1, *sizes), opset=22, **attributes).size
    block = attributes.pop("kernel_shape")
    inputs = noise(2, 2 * np.prod(block), length), np.array(sizes), np.array(block)
    expected = reference("Col2Im", *inputs, opset=18, **attributes)
    assert_matches(backend.run("Col2Im", *inputs, **attributes), expected)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (np.int64([[2**60, 1], [1, 5]]), np.int64([2**60, 2, 5])),
        (np.uint8([[1, 200], [100, 5]]), np.uint8([1, 44, 5])),
        (np.complex64([[1, 2j], [3, 4]]), np.complex64([1, 3 + 2j, 4])),
        (np.array([[False, True], [True, False]]), np.array([False, True, False])),
        (np.array([["a", "b"], ["c", "d"]], object), np.array(["a", "bc", "d"], object)),
    ],
)
def test_col2im_adds_in_every_element_type(library, columns, expected):
    y = library.run("Col2Im", columns[None], [1, 3], [1, 2])
    assert_matches(y, expected.reshape(1, 1, 1, 3))


@pytest.mark.only("numpy", "torch", "strict")
@pytest.mark.parametrize("taps", [1, 3])
def test_causal_conv_in_chunks_equals_the_whole(backend, taps):
    x, w, b = noise(2, 3, 7), noise(3, 1, taps), noise(3)
    z = runtime("Conv", x, w, b, opset=22, group=3, dilations=[2], pads=[2 * (taps - 1), 0])
    state, outputs = None, []
    for chunk in np.split(x, [0, 1, 1], axis=2):
        y, state = backend.run(
            "CausalConvWithState", chunk, w, b, state, dilation=2, activation="silu"
        )
        outputs.append(y)
    assert_matches(np.concatenate(outputs, axis=2), z / (1 + np.exp(-z)))
    assert_matches(state, x[..., 7 - 2 * (taps - 1) :])


@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes", "message"),
    [
        ("Conv", [(2, 4), (2, 4)], {}, "at least one spatial axis"),
        ("Conv", [(1, 2, 4), (3, 2, 2, 2)], {}, "same rank"),
        ("Conv", [(1, 4, 4), (3, 2, 2)], {}, "has 4 channels.*takes 2"),
        ("Conv", [(1, 4, 4), (3, 2, 2)], {"group": 2}, "does not divide 3"),
        ("Conv", [(1, 2, 4), (3, 2, 2), (1,)], {}, r'"B" has the shape \[1\]'),
        ("Conv", [(1, 2, 4), (3, 2, 5)], {}, "does not fit"),
        ("Conv", [(1, 2, 4), (3, 2, 2)], {"kernel_shape": [3]}, r"Make it \[2\]"),
        ("Conv", [(1, 2, 4), (3, 2, 2)], {"strides": [0]}, "1 value of at least 1"),
        ("Conv", [(1, 2, 4), (3, 2, 2)], {"pads": [1]}, "2 values of at least 0"),
        ("Conv", [(1, 2, 4), (3, 2, 2)], {"auto_pad": "SAME"}, "SAME_UPPER"),
        ("Conv", [(1, 2, 4), (3, 2, 2)], {"auto_pad": "VALID", "pads": [1, 1]}, "only one"),
        ("ConvTranspose", [(1, 2, 4), (3, 2, 2)], {}, '"W" has the shape'),
        ("ConvTranspose", [(1, 2, 4), (2, 2, 2)], {"output_padding": [1]}, r"below \[1\]"),
        ("ConvTranspose", [(1, 2, 4), (2, 2, 2)], {"pads": [3, 3]}, "cut 6 elements"),
        ("DeformConv", [(1, 2, 4), (3, 2, 2), (1, 2, 4)], {}, r"shape \[1, 2, 3\]"),
        ("Col2Im", [(1, 4, 3)], {"image_shape": [3, 3], "block_shape": [2, 2]}, r"4, 4\]"),
        ("Col2Im", [(1, 5, 4)], {"image_shape": [3, 3], "block_shape": [2, 2]}, "multiple of 4"),
        ("CausalConvWithState", [(1, 2, 4), (2, 1, 3), (2,), (1, 2, 3)], {}, r"\[1, 2, 2\]"),
        ("CausalConvWithState", [(1, 2, 4), (2, 1, 3)], {"activation": "relu"}, "silu"),
    ],
)
def test_bad_arguments_are_refused(library, op_type, shapes, attributes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, *(noise(*shape) for shape in shapes), **attributes)


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("Conv", {"pads": [2**40, 0]}), ("ConvTranspose", {"strides": [2**40]})],
)
def test_a_huge_output_is_refused_before_it_is_made(library, op_type, attributes):
    with pytest.raises(aa.LimitError):
        library.run(op_type, row(1, 2), row(1), **attributes)


@pytest.mark.only("torch")
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_a_constant_weight_serves_inputs_of_changing_size(library, op_type):
    rng = np.random.default_rng(0)
    w = rng.standard_normal((128, 128, 5), np.float32)
    graph = onnx.parser.parse_graph(f"g (x) => (y) {{ y = {op_type}(x, w) }}")
    session = aa.Session(graph, library.backend, weights={"w": w})
    for length in (120, 9, 9, 120, 600, 133, 133, 600):  # Conv packs for the long ones only.
        x = rng.standard_normal((1, 128, length), np.float32)
        assert_matches(session({"x": x})["y"], runtime(op_type, x, w, opset=21), atol=2e-4)


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("taps", "pad", "stride"), [(1, 1, 2), (2, 5, 3)])
def test_windows_that_meet_only_padding_give_the_bias(library, op_type, rank, taps, pad, stride):
    sizes = [1] * rank
    counts = [(2 * pad - 3 * (taps - 1)) // stride + 1] * rank
    extras = [(2 * pad - 3 * (taps - 1)) % stride] * rank
    attributes = {"pads": [pad] * 2 * rank, "strides": [stride] * rank, "dilations": [3] * rank}
    if op_type == "ConvTranspose":
        sizes, counts, attributes["output_padding"] = counts, sizes, extras
    w, b = library.array(noise(64, 64, *[taps] * rank)), noise(64)
    # With the channels last, as the layer before may leave them.
    x = library.array(noise(2, *sizes, 64))
    x = array_namespace(x).moveaxis(x, -1, 1)
    expected = np.broadcast_to(b.reshape(64, *[1] * rank), (2, 64, *counts))
    assert_matches(getattr(aa.ops, op_type)(x, w, library.array(b), **attributes), expected)


@pytest.mark.parametrize("pads", [[0, -1, 1, 0], [-2, 1, -1, -1]])
def test_negative_pads_crop_a_convolutions_input(backend, pads):
    x, w = (np.abs(9 * noise(*shape)).astype(np.uint8) for shape in [(2, 3, 8, 9), (4, 3, 2, 3)])
    top, left, bottom, right = np.maximum(np.negative(pads), 0)
    kept, rest = x[..., top : 8 - bottom, left : 9 - right], np.maximum(pads, 0).tolist()
    expected = runtime("ConvInteger", kept, w, opset=10, pads=rest, strides=[1, 2])
    assert_matches(backend.run("ConvInteger", x, w, pads=pads, strides=[1, 2]), expected)
    y = backend.run("Conv", np.float32(x), np.float32(w), pads=pads, strides=[1, 2])
    assert_matches(y, np.float32(expected))


def test_negative_pads_must_leave_some_input(backend):
    with pytest.raises(aa.InvalidArgumentError, match="cut all of axis 2"):
        backend.run("Conv", row(1, 2), row(1), pads=[-3, 4])


@pytest.mark.only("numpy")
def test_an_override_with_the_released_keywords_of_conv_is_used(library):
    seen = []

    def mine(ctx, x, w, bias, *, strides, pads, dilations, group, bound=None):
        seen.append((strides, pads, dilations, group))
        return NotImplemented

    backend = replace(library.backend, overrides={**library.backend.overrides, "conv": mine})
    model = parse("g (float[1, 1, 2] x) => (y) { c = Conv <pads = [1, 0]> (x, x)  y = Relu(c) }")
    assert_matches(aa.Session(model, backend)({"x": row(1, 2)})["y"], row(2, 5))
    assert seen == [((1,), ((1, 0),), (1,), 1)]
