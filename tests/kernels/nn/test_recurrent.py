import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx_aa as aa
from tests.kernels.windows import assert_agrees, noise
from tests.oracles import runtime
from tests.support import assert_matches

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, INPUTS, HIDDEN = 4, 3, 2, 5
each_layer = pytest.mark.parametrize("op_type", GATES)


def arguments(op_type, direction="bidirectional", lengths=None):
    """The inputs, up to the initial states, and the keywords of a layer."""
    count, rows = 1 + (direction == "bidirectional"), GATES[op_type] * HIDDEN
    states = [noise(count, BATCH, HIDDEN, seed=seed) for seed in range(1 + (op_type == "LSTM"))]
    weights = noise(count, rows, INPUTS), noise(count, rows, HIDDEN), noise(count, 2 * rows)
    lengths = None if lengths is None else np.int32(lengths)
    keywords = {"direction": direction, "hidden_size": HIDDEN, "outputs": 1 + len(states)}
    return [noise(STEPS, BATCH, INPUTS), *weights, lengths, *states], keywords


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})],
)
def test_plain_layers_agree_with_onnxruntime(backend, op_type, attributes):
    inputs, keywords = arguments(op_type)
    assert_agrees(backend, op_type, *inputs, **keywords, **attributes)


@each_layer
@given(
    direction=st.sampled_from(["reverse", "bidirectional", "forward"]),
    lengths=st.lists(st.integers(0, STEPS), min_size=BATCH, max_size=BATCH),
    clip=st.sampled_from([{}, {"clip": 0.7}]),
    option=st.integers(0, 1),
)
def test_options_agree_with_onnxruntime(library, op_type, direction, lengths, clip, option):
    inputs, keywords = arguments(op_type, direction, lengths)
    if op_type == "GRU":
        keywords["linear_before_reset"] = option
    if op_type == "LSTM":
        keywords["input_forget"] = option
        inputs.append(noise(len(inputs[1]), 3 * HIDDEN))
    assert_agrees(library, op_type, *inputs, **keywords, **clip)


@pytest.mark.parametrize(
    ("op_type", "names", "alphas", "betas"),
    [
        ("RNN", "Affine ScaledTanh", [0.5, 0.8], [0.1, 1.5]),
        ("GRU", "HardSigmoid Softsign sigmoid LeakyRelu", [0.3, 0.1], [0.4]),
        ("LSTM", "Sigmoid Elu Softplus HardSigmoid Relu ThresholdedRelu", [0.5, 0.3, 0.1], [0.6]),
    ],
)
def test_activations_take_their_alphas_and_betas_in_turn(library, op_type, names, alphas, betas):
    inputs, keywords = arguments(op_type)
    keywords |= {"activations": names.split(), "activation_alpha": alphas, "activation_beta": betas}
    assert_agrees(library, op_type, *inputs, **keywords)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("ThresholdedRelu", [0, 0, 1]), ("LeakyRelu", [-0.01, 0.5, 1]), ("Affine", [-1, 0.5, 1])],
)
def test_activations_default_as_their_operators_do(library, name, expected):
    x, one = np.float32([-1, 0.5, 1]).reshape(1, 3, 1), np.ones((1, 1, 1), np.float32)
    _, h = library.run("RNN", x, one, one, activations=[name])
    assert_matches(h, np.float32(expected).reshape(1, 3, 1))


@each_layer
@pytest.mark.x32
def test_layout_1_puts_the_batch_first(library, op_type):
    inputs, keywords = arguments(op_type, lengths=[4, 1, 2])
    y, *states = runtime(op_type, *inputs, opset=22, **keywords)
    inputs[0], inputs[5:] = inputs[0].swapaxes(0, 1), [s.swapaxes(0, 1) for s in inputs[5:]]
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert_matches(library.run(op_type, *inputs, layout=1, **keywords), expected, atol=1e-5)


@each_layer
def test_the_first_version_means_the_same(library, op_type):
    inputs, keywords = arguments(op_type, "forward")
    expected = runtime(op_type, *inputs, opset=7, **keywords)
    results = library.run(op_type, *inputs, opset=1, output_sequence=1, outputs=keywords["outputs"])
    assert_matches(results, expected, atol=1e-5)


def test_a_sequence_without_steps_gives_zeros(library):
    (x, *others), keywords = arguments("LSTM")
    state = np.zeros((2, BATCH, HIDDEN), np.float32)
    assert_matches(library.run("LSTM", x[:0], *others, **keywords), [state[None][:0], state, state])


@pytest.mark.only("torch", "jax")
def test_lengths_may_be_traced_and_hide_the_padding_from_gradients(library):
    (x, w, r, b, lengths, h), keywords = arguments("GRU", "reverse", [4, 1, 2])
    if library.name == "jax":
        from jax import grad, vmap
    else:
        from torch.func import grad, vmap

    def total(w, x, lengths):
        return library.call("GRU", x, w, r, b, lengths, h, **keywords)[0].sum()

    spoiled = np.where(np.arange(STEPS)[:, None, None] < lengths[:, None], x, np.nan)
    arrays = map(library.array, (w, np.stack([x, spoiled]), np.stack([lengths, lengths])))
    clean, with_nan = aa.to_numpy(vmap(grad(total), (None, 0, 0))(*arrays))
    assert np.isfinite(clean).all()
    assert clean.any()
    assert_matches(with_nan, clean)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("op_type", "options"), [("LSTM", {}), ("GRU", {"linear_before_reset": 1})]
)
def test_fused_layers_have_the_portable_gradients(op_type, options):
    import torch

    inputs, keywords = arguments(op_type)
    gradients = []
    for native in (True, False):
        leaves = [None if x is None else torch.tensor(x, requires_grad=True) for x in inputs]
        results = aa.EagerContext(native=native).dispatch(op_type, *leaves, **keywords, **options)
        sum(result.square().sum() for result in results).backward()
        gradients.append([aa.to_numpy(leaf.grad) for leaf in leaves if leaf is not None])
    assert_matches(*gradients, atol=1e-5)


@pytest.mark.parametrize(
    ("lengths", "attributes", "message"),
    [
        ([1, 5, 1], {}, "holds 5"),
        ([1, -1, 1], {}, "holds -1"),
        ([1], {}, r'"sequence_lens" has the shape \[1\]'),
        (None, {"direction": "forward"}, '"R" has the shape'),
        (None, {"direction": "both"}, "Choose from: forward"),
        (None, {"hidden_size": 2}, r"\[2, 6, 2\]"),
        (None, {"layout": 1}, '"initial_h" has the shape'),
        (None, {"layout": 2}, "batch first"),
        (None, {"clip": -1.0}, "Make it positive"),
        (None, {"activations": ["Tanh"] * 2}, "4 in all"),
        (None, {"activations": ["Gelu"] * 4}, "not an activation"),
    ],
)
def test_bad_arguments_are_refused(library, lengths, attributes, message):
    inputs, keywords = arguments("GRU", lengths=lengths)
    with pytest.raises(aa.InvalidArgumentError, match=message):
        library.run("GRU", *inputs, **keywords | attributes)
