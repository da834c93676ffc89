"""What the Stable Diffusion optimiser writes. onnxruntime runs only the nodes that it replaces."""

import numpy as np
import pytest

import onnx_aa as aa
from tests.kernels.floats import normal
from tests.oracles import runtime
from tests.support import assert_matches

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
X = normal(2, 6, 4, 5)
GAMMA, BETA, BIAS = normal(3, 6)


def last(x):
    return np.moveaxis(x, 1, -1)


@pytest.mark.parametrize("layout", [last, np.asarray])
@pytest.mark.parametrize("skip", [normal(2, 6), normal(2, 6, 1, 1), normal(*X.shape, seed=1)])
@pytest.mark.full_on_jax
def test_skip_group_norm(backend, layout, skip):
    total = X + skip.reshape(*skip.shape, *[1] * (4 - skip.ndim)) + BIAS[:, None, None]
    y = runtime("GroupNormalization", total, GAMMA, BETA, num_groups=3, epsilon=0.1, opset=21)
    options = {"groups": 3, "activation": 0, "epsilon": 0.1, "channels_last": layout is last}
    inputs = layout(X), GAMMA, BETA, layout(skip), BIAS
    actual = backend.run("SkipGroupNorm", *inputs, outputs=2, **options, **MICROSOFT)
    assert_matches(actual, (layout(y), layout(total)), atol=1e-5)


def test_group_norm_of_halves_takes_weights_of_float32(library):
    x = X.astype(np.float16)
    y = runtime("GroupNormalization", np.float32(x), GAMMA, BETA, num_groups=2, opset=21)
    actual = library.run("GroupNorm", last(x), GAMMA, BETA, groups=2, activation=1, **MICROSOFT)
    assert_matches(actual, np.float16(last(y / (1 + np.exp(-y)))), rtol=1e-3)


def test_nhwc_conv_has_the_channels_of_its_weights_last_too(backend):
    w, options = normal(4, 3, 2, 3), {"group": 2, "strides": [2, 1], "pads": [1, 0, 0, 2]}
    expected = runtime("Conv", X, w, BIAS[:4], opset=21, **options)
    y = backend.run("NhwcConv", last(X), last(w), BIAS[:4], **options, **MICROSOFT)
    assert_matches(y, last(expected), atol=1e-5)


def test_biases(backend):
    x, skip = normal(2, 2, 3, 6)
    a, b = np.split(x + BIAS, 2, axis=2)
    y = backend.run("BiasSplitGelu", x, BIAS, **MICROSOFT)
    assert_matches(y, a * runtime("Gelu", b.copy(), opset=20))
    assert_matches(backend.run("BiasAdd", x, BIAS, skip, **MICROSOFT), x + BIAS + skip)


def test_an_odd_width_has_no_halves():
    with pytest.raises(aa.InvalidArgumentError, match=r"Give it the shape \[1, 2, 2\]"):
        aa.dispatch("BiasSplitGelu", normal(1, 2, 3), normal(3), **MICROSOFT)
