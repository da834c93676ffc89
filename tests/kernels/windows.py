"""What the tests of convolutions, pools and recurrent layers share."""

import numpy as np
from hypothesis import strategies as st

from tests.oracles import runtime
from tests.support import assert_matches


def assert_agrees(backend, op_type, *inputs, opset=22, **attributes):
    """Compare a call with onnxruntime's."""
    expected = runtime(op_type, *inputs, opset=opset, **attributes)
    assert_matches(backend.run(op_type, *inputs, opset=opset, **attributes), expected, atol=1e-5)


def noise(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(dtype)


def row(*values, dtype=np.float32):
    """One image with one channel and one spatial axis."""
    return np.array([[values]], dtype=dtype)


@st.composite
def windows(
    draw, ranks=(2, 1, 3), auto_pads=("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
):
    """Spatial sizes, and attributes that place windows on them in ways that onnxruntime takes."""
    rank, auto_pad = draw(st.sampled_from(ranks)), draw(st.sampled_from(auto_pads))
    # Hypothesis starts with the smallest of everything, which would spend examples on 1x1 kernels.
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    kernel, strides = rng.integers(1, 4, (2, rank))
    dilations = rng.integers(1, 3, rank)
    if auto_pad.startswith("SAME"):
        strides, dilations = np.minimum(strides, kernel), np.ones_like(kernel)
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    attributes = {name: values.tolist() for name, values in attributes.items()}
    if auto_pad != "NOTSET":
        attributes["auto_pad"] = auto_pad
    elif rng.integers(2):
        attributes["pads"] = rng.integers(0, kernel).tolist() * 2
    else:
        attributes["pads"] = rng.integers(0, np.tile(kernel, 2)).tolist()
    sizes = (kernel - 1) * dilations + rng.integers(1, 5, rank)
    return sizes.tolist(), attributes
