"""Losses and optimisers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.oracles import reference
from tests.support import assert_matches

TRAINING = {"domain": "ai.onnx.preview.training", "opset": 1}
NLL = "NegativeLogLikelihoodLoss"


@pytest.mark.parametrize(("op_type", "outputs"), [(NLL, 1), ("SoftmaxCrossEntropyLoss", 2)])
@given(
    rest=st.sampled_from([(), (2, 3)]),
    is_weighted=st.booleans(),
    reduction=st.sampled_from(["none", "sum", "mean"]),
    ignored=st.sampled_from([-100, 1, 7]),
)
def test_losses_match_the_reference(
    backend, op_type, outputs, rest, is_weighted, reduction, ignored
):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(4, 3, *rest)), rng.integers(0, 3, (4, *rest)), rng.random(3)]
    inputs[1][0] = ignored
    inputs = inputs[: 2 + is_weighted]
    keywords = {"reduction": reduction, "ignore_index": ignored, "outputs": outputs, "opset": 13}
    assert_matches(
        backend.run(op_type, *inputs, **keywords), reference(op_type, *inputs, **keywords)
    )


@pytest.mark.x32
def test_an_ignored_sample_may_be_impossible(library):
    x, weight = np.array([[-np.inf, 0], [-1, -2]], np.float32), np.ones(2, np.float32)
    y = library.run(NLL, x, np.array([-1, 1]), weight, ignore_index=-1)
    assert_matches(y, np.array(2, np.float32))
    y = library.run(NLL, x, np.array([1, 1], np.int32), ignore_index=2**32 + 1)
    assert_matches(y, np.array(1, np.float32))


@pytest.mark.parametrize(("reduction", "expected"), [("sum", 0), ("mean", np.nan)])
@pytest.mark.parametrize("batch", [0, 4])
def test_a_loss_over_no_samples(library, batch, reduction, expected):
    inputs = np.ones((batch, 3)), np.zeros(batch, np.int64)
    y = library.run(NLL, *inputs, ignore_index=0, reduction=reduction)
    assert_matches(y, np.array(expected, np.float64))


def test_half_losses_add_up_in_float32(library):
    y = library.run(NLL, np.full((70_000, 1), -2, np.float16), np.zeros(70_000, np.int32))
    assert_matches(y, np.array(2, np.float16))


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize(
    ("op_type", "kinds", "attributes"),
    [
        ("Adagrad", 3, {"decay_factor": 0.25, "epsilon": 0.125}),
        ("Adam", 4, {"alpha": 0.75, "beta": 0.5, "norm_coefficient_post": 0.25}),
        ("Momentum", 3, {"alpha": 0.75, "beta": 0.5, "mode": "standard"}),
        ("Momentum", 3, {"alpha": 0.75, "beta": 0.5, "mode": "nesterov"}),
    ],
)
def test_optimizers_update_each_tensor_in_its_own_type(library, op_type, kinds, attributes, count):
    rng = np.random.default_rng(0)
    scalars = np.array(0.125, np.float32), np.array(count)
    keywords = {"norm_coefficient": 0.5, **attributes, **TRAINING}
    tensors = rng.random((kinds, 3), np.float32), rng.random((kinds, 2, 3))
    results = library.run(
        op_type, *scalars, *(x for pair in zip(*tensors, strict=True) for x in pair), **keywords
    )
    for index, inputs in enumerate(tensors):
        expected = reference(op_type, *scalars, *inputs, outputs=kinds - 1, **keywords)
        assert_matches(results[index::2], [y.astype(inputs.dtype) for y in expected])


X, LABELS = np.ones((4, 3)), np.zeros(4, np.int64)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        (NLL, [X[0], LABELS], {}, r"\[batch, classes\]"),
        (NLL, [X, LABELS[:1]], {}, r'"target" has the shape \[1\]'),
        (NLL, [X, LABELS, np.ones(4)], {}, r'"weight" has the shape \[4\]'),
        (NLL, [X, LABELS], {"reduction": "max"}, "none, sum, mean"),
        ("Adam", [0.1, 0, X, X, X], TRAINING, "3 inputs follow R and T. Give 4"),
        ("Adagrad", [X, 0, X, X, X], TRAINING, '"R" has the shape'),
    ],
)
def test_refusals(library, op_type, inputs, attributes, message):
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run(op_type, *inputs, **attributes)


def test_a_label_does_not_count_from_the_end():
    with pytest.raises(aa.InvalidArgumentError, match="index -1 is out of range"):
        aa.ops.SoftmaxCrossEntropyLoss(X, LABELS - 1)
